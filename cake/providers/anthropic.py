"""Anthropic's Messages API, and the servers that copy it."""

import json
import re
from collections.abc import Container, Sequence

from cake.config.settings import ModelSettings
from cake.errors import SetupError
from cake.providers import history
from cake.providers.adapter import Adapter
from cake.providers.conversation import (
    ContextOverflow,
    Item,
    Message,
    ProviderError,
    Reasoning,
    Request,
    Stop,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
)
from cake.providers.draft import Draft, charged, string, token_count
from cake.providers.history import NO_TEXT, Json
from cake.providers.images import WireImage
from cake.providers.request_writer import present
from cake.providers.scaling import ANTHROPIC_BOUNDS
from cake.providers.schemas import for_anthropic

_STOPS: dict[str, Stop] = {"max_tokens": "cut_off", "refusal": "refusal"}

MIN_THINKING_TOKENS = 1024

_CACHE = {"type": "ephemeral"}
_OLDER_CLAUDE = re.compile(r"claude-(3|[a-z]+-4(?![-.][7-9]))")
"""Those up to 4.6, which still take a temperature."""
_THINKING_OFF = {"none": "disabled", "between_tools": "between_tools"}


class AnthropicDraft(Draft):
    def __init__(self, origin: str, taken_ids: Container[str], model: ModelSettings) -> None:
        super().__init__(origin, taken_ids, model)
        self._open: dict[int, tuple[Json, list[str]]] = {}
        self._counts: Json = {}
        self._ending: Json = {}

    def take(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                self._count(event["message"].get("usage"))
            case "content_block_start":
                self._start(event["index"], event["content_block"])
            case "content_block_delta":
                self._extend(event["index"], event["delta"])
            case "content_block_stop":
                self._close(event["index"])
            case "message_delta":
                self._ending |= {key: value for key, value in event["delta"].items() if value}
                self._count(event.get("usage"))
            case "message_stop":
                self._end()

    def take_whole(self, document: Json) -> None:
        for index, block in enumerate(document["content"]):
            self._start(index, block)
            self._close(index)
        self._count(document.get("usage"))
        self._ending = document
        self._end()

    def _count(self, usage: Json | None) -> None:
        # The counts are running totals, and the prompt's leaves out whatever touched the cache.
        self._counts |= {key: value for key, value in (usage or {}).items() if value is not None}
        cached = token_count(self._counts, "cache_read_input_tokens")
        written = token_count(self._counts, "cache_creation_input_tokens")
        self.usage = Usage(
            token_count(self._counts, "input_tokens") + cached + written,
            cached,
            token_count(self._counts, "output_tokens"),
            token_count(self._counts, "output_tokens_details", "thinking_tokens"),
            written,
            charged(self._counts),
        )

    def _start(self, index: int, block: Json) -> None:
        first = self.show("text", block.get("text")) + self.show("thinking", block.get("thinking"))
        self._open[index] = block, [first]

    def _extend(self, index: int, delta: Json) -> None:
        block, pieces = self._open[index]
        match delta["type"]:
            case "text_delta":
                pieces.append(self.show("text", delta["text"]))
            case "thinking_delta":
                pieces.append(self.show("thinking", delta["thinking"]))
            case "input_json_delta":
                pieces.append(string(delta["partial_json"]))
            case "signature_delta":
                block["signature"] = string(block.get("signature")) + string(delta["signature"])

    def _close(self, index: int) -> None:
        block, pieces = self._open.pop(index)
        text = "".join(pieces)
        match block["type"]:
            case "text" if text:
                self._items.append(Message("assistant", text))
            case "thinking":
                self._items.append(self.reasoning(text, signature=string(block.get("signature"))))
            case "redacted_thinking":
                self._items.append(self.reasoning("", data=string(block["data"])))
            case "tool_use":
                arguments = text.strip() or json.dumps(block.get("input") or {})
                self.add_call(block.get("id"), block["name"], arguments)

    def _end(self) -> None:
        reason = string(self._ending.get("stop_reason"))
        if reason == "model_context_window_exceeded":
            raise ContextOverflow("the reply ran into the end of the context window")
        if reason == "schema_enforcement_failed":
            raise ProviderError("the reply did not keep to its schema", retryable=True)
        for index in list(self._open):
            self._close(index)
        explanation = (self._ending.get("stop_details") or {}).get("explanation")
        if reason == "refusal" and explanation:
            self._items.append(Message("assistant", self.show("text", explanation)))
        self.paused = reason == "pause_turn"
        self.stop = _STOPS.get(reason, "end")
        self.over = True


class AnthropicAdapter(Adapter):
    path = "/messages"
    draft = AnthropicDraft
    image_bounds = ANTHROPIC_BOUNDS
    low_efforts = ("none", "between_tools", "low")
    _takes_budget = True

    def __init__(self, model: ModelSettings, key: str = "") -> None:
        super().__init__(model, key)
        # The current version refuses sampling fields, and gateways may know only the first.
        sets_sampling = model.temperature is not None or model.top_p is not None
        samples = sets_sampling or _OLDER_CLAUDE.search(model.model)
        current = self.vendor == "anthropic" and not samples
        self.endpoint.headers["anthropic-version"] = "2026-10-21" if current else "2023-06-01"
        # Older gateways know only this header, and Bedrock refuses a request that has both.
        is_token = (
            model.api_key_env == "ANTHROPIC_AUTH_TOKEN" or ".api.aws/" in self.endpoint.address
        )
        if self.vendor != "anthropic" and self.endpoint.key and not is_token:
            self.endpoint.headers["x-api-key"] = self.endpoint.key

    def translate_settings(self) -> Json:
        model, budget = self.model, self.model.reasoning_max_tokens
        self.refuse(
            *("seed", "frequency_penalty", "presence_penalty"),
            because="the Messages API has no such field",
        )
        if self.effort == "minimal":
            self.refuse("reasoning_effort", because='the lowest of the Messages API is "low"')
        usual = 32_000 if self._is_claude() else 8192
        cap = model.max_output_tokens or usual + (budget or 0)
        if budget and not MIN_THINKING_TOKENS <= budget < cap:
            raise SetupError(
                f"model {model.name!r} needs a reasoning budget of at least {MIN_THINKING_TOKENS} "
                f"and below max_output_tokens ({cap}), which includes it"
            )
        return present(
            max_tokens=cap,
            temperature=model.temperature,
            top_p=model.top_p,
            stop_sequences=model.stop,
            provider=present(only=model.providers),
            thinking=self._thinking(),
            output_config=present(
                effort=None if self.effort in _THINKING_OFF else self.effort, format=self._format()
            ),
        )

    def _is_claude(self) -> bool:
        return self.vendor == "anthropic" or "claude" in self.model.model

    def takes_temperature(self) -> bool:
        thinks = self.settings.get("thinking", {}).get("type") not in (None, "disabled")
        return not thinks and (
            not self._is_claude() or bool(_OLDER_CLAUDE.search(self.model.model))
        )

    def _thinking(self) -> Json | None:
        model = self.model
        if self.effort in _THINKING_OFF:
            return {"type": _THINKING_OFF[self.effort]}
        display = "omitted" if model.reasoning_exclude else "summarized"
        if (budget := model.reasoning_max_tokens) and self._takes_budget:
            return {"type": "enabled", "budget_tokens": budget, "display": display}
        wanted = self.effort or budget or model.reasoning_summary
        return {"type": "adaptive", "display": display} if wanted else None

    def _format(self) -> Json | None:
        shape = self.model.response_format or {"type": "text"}
        nested = shape.get("json_schema")
        schema = (nested if isinstance(nested, dict) else shape).get("schema")
        if isinstance(schema, dict):
            return _format(schema)
        if shape.get("type") != "text":
            self.refuse("response_format", because="the Messages API needs a JSON Schema")
        return None

    def translate_request(self, system: str, schema: Json | None) -> Json:
        fields: Json = {}
        if system.strip():
            mark = _CACHE if self.model.prompt_caching else None
            fields["system"] = [present(type="text", text=system, cache_control=mark)]
        if schema is not None:
            effort = self.settings.get("output_config", {})
            fields["output_config"] = effort | {"format": _format(schema)}
        return fields

    def translate_tool_choice(self) -> Json:
        choice, parallel = self.model.tool_choice, self.model.parallel_tool_calls
        if not choice and parallel is None:
            return {}
        wire: Json = {"type": "any" if choice == "required" else choice or "auto"}
        if parallel is not None and choice != "none":
            wire["disable_parallel_tool_use"] = not parallel
        return {"tool_choice": wire}

    def extras(self, request: Request) -> Json:
        # Writing to the cache costs more, so a question that is asked once is not written.
        goes_on = request.tools or len(request.items) > 1
        return {"cache_control": _CACHE} if self.model.prompt_caching and goes_on else {}

    def translate_tool(self, tool: ToolSpec) -> Json:
        return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}

    def translate_model_turn(self, turn: Sequence[Item]) -> list[Json]:
        blocks: list[Json] = []
        for item in turn:
            if isinstance(item, Message) and item.content.strip():
                blocks.append({"type": "text", "text": item.content})
            elif isinstance(item, ToolCall):
                call = {"type": "tool_use", "id": history.portable_id(item.call_id)}
                arguments = history.parse_arguments(item.arguments) or {}
                blocks.append(call | {"name": history.portable_name(item), "input": arguments})
            elif isinstance(item, Reasoning) and (own := self.own(item)):
                if "data" in own:
                    blocks.append({"type": "redacted_thinking", "data": own["data"]})
                elif own.get("signature") or self.vendor != "anthropic":
                    thought = {"type": "thinking", "thinking": own.get("text", item.text)}
                    blocks.append(thought | {"signature": own.get("signature", "")})
        if not blocks or "thinking" in blocks[-1]["type"]:
            blocks.append({"type": "text", "text": NO_TEXT})
        return [{"role": "assistant", "content": blocks}]

    def translate_image(self, image: WireImage) -> Json:
        source = {"type": "base64", "media_type": image.media_type, "data": image.base64}
        return {"type": "image", "source": source}

    def translate_user_turn(self, turn: Sequence[Item]) -> list[Json]:
        blocks: list[Json] = [
            {
                "type": "tool_result",
                "tool_use_id": history.portable_id(item.call_id),
                "content": self.result_content(item, NO_TEXT),
                "is_error": item.is_error,
            }
            for item in turn
            if isinstance(item, ToolResult)
        ]
        text, images = self.user_parts(turn)
        blocks += images
        if text or not blocks:
            blocks.append({"type": "text", "text": text or NO_TEXT})
        return [{"role": "user", "content": blocks}]

    def meet_complaint(self, complaint: str, request: Request) -> bool:
        limit = re.search(r"max_tokens: \d+ > (\d{1,9})", complaint)
        is_our_guess = not self.model.max_output_tokens
        thinking = self.settings.get("thinking", {})
        if limit and is_our_guess and int(limit[1]) < (self.own_cap or self.settings["max_tokens"]):
            self.own_cap = int(limit[1])
        elif "thinking.type.enabled" in complaint and "budget_tokens" in thinking:
            self._takes_budget = False  # Current models choose how long to think.
            self.settings["thinking"] = self._thinking()
        else:
            return super().meet_complaint(complaint, request)
        return True


def _format(schema: Json) -> Json:
    return {"type": "json_schema", "schema": for_anthropic(schema)}
