"""Chat Completions, in the dialect of each server that offers it."""

import json
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from cake.config.settings import ModelSettings
from cake.providers import history
from cake.providers.adapter import Adapter
from cake.providers.conversation import (
    Item,
    Message,
    ModelItem,
    ProviderError,
    Reasoning,
    Request,
    Stop,
    ToolCall,
    ToolResult,
    ToolSpec,
)
from cake.providers.draft import Draft, openai_usage, string
from cake.providers.exchange import classify
from cake.providers.history import NO_TEXT, Json
from cake.providers.images import WireImage
from cake.providers.presets import is_embedded
from cake.providers.request_writer import ALTERNATIVES, present
from cake.providers.schemas import for_openai

_STOPS: dict[str, Stop] = {
    "length": "cut_off",
    "max_tokens": "cut_off",
    "model_length": "cut_off",
    "content_filter": "refusal",
    "safety": "refusal",
}

_FOREIGN_CALL = {"google": {"thought_signature": "skip_thought_signature_validator"}}


@dataclass
class _Call:
    index: object
    given_id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra_content: object = None
    call_id: str = ""
    reported: bool = False

    @property
    def whole(self) -> bool:
        return bool(self.name) and history.parse_arguments("".join(self.arguments)) is not None


class ChatDraft(Draft):
    def __init__(self, origin: str, taken_ids: Container[str], model: ModelSettings) -> None:
        super().__init__(origin, taken_ids, model)
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._thinking_field: str | None = None
        self._details: list[Json] = []
        self._calls: list[_Call] = []
        self._refused = False

    def take(self, event: Json) -> None:
        self.from_ollama |= event.get("system_fingerprint") == "fp_ollama"
        if usage := event.get("usage"):
            self.usage = openai_usage(usage, "prompt", "completion")
        for choice in (event.get("choices") or [])[:1]:
            # A gateway may go on after a finish reason. The reply is then open until the next.
            stop, self.stop = self.stop, None
            if choice.get("error"):
                raise classify(choice)
            self._take_delta(choice.get("delta") or {})
            if not self._thinking or any(self._text):
                self.take_logprobs((choice.get("logprobs") or {}).get("content"))
            reason = string(choice.get("finish_reason")).lower()
            if reason in ("error", "abort", "insufficient_system_resource"):
                raise ProviderError(f"the server gave up on the reply ({reason})", retryable=True)
            if reason and stop in (None, "end"):
                stop = "refusal" if self._refused else _STOPS.get(reason, "end")
            self.stop = stop
            if stop == "end":
                self._report(self._calls)

    def take_whole(self, document: Json) -> None:
        choice = document["choices"][0]
        message = choice["message"]
        calls = [call | {"index": n} for n, call in enumerate(message.get("tool_calls") or [])]
        self.take(document | {"choices": [choice | {"delta": message | {"tool_calls": calls}}]})

    def items(self) -> list[ModelItem]:
        items: list[ModelItem] = []
        if self._thinking_field or self._details:
            thinking = "".join(self._thinking)
            items.append(
                self.reasoning(thinking, field=self._thinking_field, details=self._details)
            )
        if text := "".join(self._text):
            items.append(Message("assistant", text))
        return [*items, *map(self._finish, self._calls)]

    def _take_delta(self, delta: Json) -> None:
        for name in ("reasoning_content", "reasoning"):
            if delta.get(name):
                self._thinking_field = name
                self._thinking.append(self.show("thinking", delta[name]))
                break
        for detail in delta.get("reasoning_details") or ():
            self._take_detail(detail)
        content = delta.get("content")
        if isinstance(content, list):
            content = "".join(string(part.get("text")) for part in content)
        self._text.append(self.show("text", content))
        if delta.get("refusal"):
            self._refused = True
            self._text.append(self.show("text", delta["refusal"]))
        for entry in delta.get("tool_calls") or ():
            self._take_call(entry)
        if delta.get("function_call"):
            self._take_call({"function": delta["function_call"]})
        if delta.get("extra_content") and self._calls:
            self._calls[-1].extra_content = self._calls[-1].extra_content or delta["extra_content"]

    def _take_detail(self, detail: Json) -> None:
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail["type"])
        last = self._details[-1] if self._details else {}
        if key and all(last.get(name) == detail.get(name) for name in ("type", "index")):
            text = string(last.get(key)) + string(detail.get(key))
            last |= {name: value for name, value in detail.items() if value} | {key: text}
        else:
            self._details.append(detail)

    def _take_call(self, entry: Json) -> None:
        index, given_id = entry.get("index"), string(entry.get("id"))
        function = entry.get("function") or {}
        name, arguments = string(function.get("name")), function.get("arguments")
        if not isinstance(arguments, str | None):
            arguments = json.dumps(arguments)
        call = self._continued(index, given_id, bool(name and arguments), bool(function))
        if call is None:
            self._report([earlier for earlier in self._calls[-1:] if earlier.whole])
            call = _Call(index, given_id)
            self._calls.append(call)
        call.given_id = call.given_id or given_id
        call.name = call.name or name
        call.arguments.append(arguments or "")
        call.extra_content = entry.get("extra_content") or call.extra_content

    def _continued(
        self, index: object, given_id: str, could_open: bool, has_function: bool
    ) -> _Call | None:
        """The call that a delta adds to, or None if it opens one."""
        for call in reversed(self._calls):
            same_place = index is None or call.index == index or not (has_function or given_id)
            if same_place and (not given_id or call.given_id in (given_id, "")):
                # With neither ids nor indexes to go by, a name after whole arguments opens a call.
                return None if could_open and call.whole else call
        return None

    def _finish(self, call: _Call) -> ToolCall:
        call.call_id = call.call_id or self.unique_id(call.given_id)
        opaque = self.opaque(extra_content=call.extra_content) if call.extra_content else None
        return ToolCall(call.call_id, call.name, "".join(call.arguments).strip() or "{}", opaque)

    def _report(self, calls: list[_Call]) -> None:
        for call in calls:
            if not call.reported:
                call.reported = True
                self.report(self._finish(call))


class ChatAdapter(Adapter):
    path = "/chat/completions"
    draft = ChatDraft
    _no_user_after_tool = False

    def translate_settings(self) -> Json:
        model = self.model
        if self.vendor == "ollama" and model.tool_choice != "auto":
            self.refuse("tool_choice", because="Ollama ignores it")
        if self.vendor == "ollama" and not model.parallel_tool_calls:
            self.refuse("parallel_tool_calls", because="Ollama ignores it")
        if self.vendor != "openrouter":
            self.refuse("reasoning_summary", because='it needs api_type = "responses"')
        if self.vendor == "openai":
            self.cap_field = "max_completion_tokens"
        return present(
            temperature=model.temperature,
            top_p=model.top_p,
            stop=model.stop,
            seed=model.seed,
            frequency_penalty=model.frequency_penalty,
            presence_penalty=model.presence_penalty,
            response_format=model.response_format,
            provider=present(only=model.providers),
            **{self.cap_field: model.max_output_tokens},
            **self._reasoning(),
        )

    def _reasoning(self) -> Json:
        effort, budget = self.effort, self.model.reasoning_max_tokens
        if self.vendor in ("openai", "ollama", "deepseek"):
            self.refuse("reasoning_max_tokens", because="this provider takes an effort only")
        if self.vendor in ("openrouter", "gemini") and effort:
            self.refuse("reasoning_max_tokens", because="reasoning_effort is set too")
        thinks = None if effort is None and budget is None else effort != "none"
        if thinks is None and is_embedded(self.model):
            thinks = False  # On a processor, thinking first would outlast the judge's deadline.
        template = {"chat_template_kwargs": present(enable_thinking=thinks)}
        fields: Json = {"reasoning_effort": effort}
        match self.vendor:
            case "openrouter":
                summary = self.model.reasoning_summary
                return {"reasoning": present(effort=effort, max_tokens=budget, summary=summary)}
            case "gemini" if budget:
                return {"extra_body": {"google": {"thinking_config": {"thinking_budget": budget}}}}
            case "deepseek" if effort == "none":
                return {"thinking": {"type": "disabled"}}
            case "deepseek" if effort:
                fields["thinking"] = {"type": "enabled"}
            case "llama.cpp":
                fields |= template | {"reasoning_budget_tokens": budget}
            case "vllm":
                fields |= template | {"thinking_token_budget": budget}
            case None if budget:  # There is no common name: gateways', llama.cpp's and vLLM's.
                fields["reasoning"] = {"max_tokens": budget}
                fields |= {"reasoning_budget_tokens": budget, "thinking_token_budget": budget}
        return fields

    def translate_request(self, system: str, schema: Json | None) -> Json:
        fields: Json = {"messages": [{"role": "system", "content": system}] if system else []}
        if self.vendor == "openrouter" and system and self._marks_cache():
            block = {"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}
            fields["messages"][0]["content"] = [block]
        if schema is not None:
            fields["response_format"] = {"type": "json_schema", "json_schema": for_openai(schema)}
        return fields

    def extras(self, request: Request) -> Json:
        fields: Json = {"stream_options": {"include_usage": True}}
        key = request.cache_key if self.model.prompt_caching else None
        if self.vendor == "openai":
            fields["prompt_cache_key"] = key
        elif self.vendor == "llama.cpp":
            fields["cache_prompt"] = self.model.prompt_caching
        elif self.vendor == "openrouter":
            fields["session_id"] = key
            # Otherwise a small endpoint cuts the middle out of a long prompt without a word.
            fields["plugins"] = [{"id": "context-compression", "enabled": False}]
            if self._marks_cache() and request.tools:
                fields["cache_control"] = {"type": "ephemeral"}
        return present(**fields)

    def ask_for_first_token(self) -> Json:
        return {} if self.vendor == "gemini" else {"logprobs": True, "top_logprobs": ALTERNATIVES}

    def _marks_cache(self) -> bool:
        return self.model.prompt_caching and "claude" in self.model.model

    def translate_tool(self, tool: ToolSpec) -> Json:
        return {"type": "function", "function": tool._asdict()}

    def translate_model_turn(self, turn: Sequence[Item]) -> list[Json]:
        text = "\n\n".join(item.content for item in turn if isinstance(item, Message))
        calls = [self._call(item) for item in turn if isinstance(item, ToolCall)]
        message: Json = {"role": "assistant", "content": text if text or calls else NO_TEXT}
        if calls:
            message["tool_calls"] = calls
            if self.vendor == "gemini":
                calls[0].setdefault("extra_content", _FOREIGN_CALL)
        if self.vendor == "deepseek":
            message["reasoning_content"] = ""
        for item in turn:
            if isinstance(item, Reasoning) and (own := self.own(item)):
                if own.get("details"):
                    message.setdefault("reasoning_details", []).extend(own["details"])
                elif name := own.get("field"):
                    message[name] = message.get(name, "") + own.get("text", item.text)
        return [message]

    def _call(self, call: ToolCall) -> Json:
        return present(
            id=self._id(call.call_id),
            type="function",
            function={
                "name": history.portable_name(call),
                "arguments": history.replayable_arguments(call),
            },
            extra_content=self.own(call).get("extra_content"),
        )

    def _id(self, call_id: str) -> str:
        # Some models read meaning from their own ids, so only OpenAI's limit changes one.
        return history.portable_id(call_id) if self.vendor == "openai" else call_id

    def translate_image(self, image: WireImage) -> Json:
        return {"type": "image_url", "image_url": {"url": image.url}}

    def translate_user_turn(self, turn: Sequence[Item]) -> list[Json]:
        messages: list[Json] = []
        parts: list[Json] = []
        for item in turn:
            if isinstance(item, ToolResult):
                output, shown = self.images.split(item)
                call_id = self._id(item.call_id)
                messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
                # A tool message takes only text, so its images follow in a user message.
                parts += self.captioned(shown, f"Image from call {call_id}, not from the user")
        text, attached = self.user_parts(turn)
        parts += attached
        if parts and text:
            parts.append(self.translate_text(text))
        if text or parts or not messages:
            if messages and self._no_user_after_tool:
                messages.append({"role": "assistant", "content": NO_TEXT})
            messages.append({"role": "user", "content": parts or text or NO_TEXT})
        return messages

    def meet_complaint(self, complaint: str, request: Request) -> bool:
        if "max_completion_tokens" in complaint and self.cap_field == "max_tokens":
            self.cap_field = "max_completion_tokens"
            self.settings |= present(max_completion_tokens=self.settings.pop("max_tokens", None))
        elif (
            re.search(r"function tools.*reasoning_effort", complaint)
            and "reasoning_effort" not in self.settings
        ):
            self.settings["reasoning_effort"] = "none"
        elif (
            re.search(r"must alternate|after role 'tool'", complaint)
            and not self._no_user_after_tool
        ):
            self._no_user_after_tool = True
            self.history.clear()
        else:
            return super().meet_complaint(complaint, request)
        return True
