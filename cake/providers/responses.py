"""OpenAI's Responses API, used statelessly: nothing is stored with the provider."""

from collections.abc import Container, Sequence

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
    ToolCall,
    ToolResult,
    ToolSpec,
)
from cake.providers.draft import Draft, openai_usage, string
from cake.providers.exchange import classify
from cake.providers.history import NO_TEXT, Json
from cake.providers.images import WireImage
from cake.providers.request_writer import ALTERNATIVES, present
from cake.providers.schemas import for_openai


class ResponsesDraft(Draft):
    def __init__(self, origin: str, taken_ids: Container[str], model: ModelSettings) -> None:
        super().__init__(origin, taken_ids, model)
        self._unfinished_text: list[str] = []
        self._done = 0
        self._cap = model.max_output_tokens
        self._refused = self._cut = False

    def take(self, event: Json) -> None:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                self._unfinished_text.append(self.show("text", event["delta"]))
                self.take_logprobs(event.get("logprobs"))
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self.show("thinking", event["delta"])
            case "response.reasoning_summary_part.added" if event.get("summary_index"):
                self.show("thinking", "\n\n")
            case "response.output_item.done":
                self._take_item(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed" as kind:
                self.take_whole({"status": kind.removeprefix("response.")} | event["response"])

    def take_whole(self, document: Json) -> None:
        if document.get("error"):
            raise classify(document)
        if document["status"] not in ("completed", "incomplete"):
            raise ProviderError("the server gave up on the reply", retryable=True)
        for item in (document.get("output") or [])[self._done :]:
            self._take_item(item)
        self.usage = openai_usage(document.get("usage"), "input", "output")
        if self._cap and self.usage.output_tokens >= self._cap:
            self._cut = True  # llama.cpp calls such a reply completed.
        reason = (document.get("incomplete_details") or {}).get("reason")
        if self._refused or reason == "content_filter":
            self.stop = "refusal"
        else:
            self.stop = "cut_off" if self._cut or document["status"] == "incomplete" else "end"
        self.over = True

    def items(self) -> list[ModelItem]:
        text = "".join(self._unfinished_text)
        return [*self._items, Message("assistant", text)] if text else self._items

    def _take_item(self, item: Json) -> None:
        self._done += 1
        match item["type"]:
            case "message":
                parts = item["content"]
                self.take_logprobs(parts[0].get("logprobs") if parts else None)
                self._refused |= any(part["type"] == "refusal" for part in parts)
                text = "".join(string(part.get("text") or part.get("refusal")) for part in parts)
                if not self._unfinished_text:
                    self.show("text", text)
                self._unfinished_text.clear()
                opaque = self.opaque(phase=item["phase"]) if item.get("phase") else None
                if text:
                    self._items.append(Message("assistant", text, opaque))
            case "reasoning":
                parts = item.get("summary") or item.get("content") or []
                text = "\n\n".join(string(part.get("text")) for part in parts)
                kept = present(**{key: item.get(key) for key in _REASONING_FIELDS})
                self._items.append(self.reasoning(text, item={"summary": []} | kept))
            case "function_call" if item.get("status") == "incomplete":
                self._cut = True
            case "function_call":
                arguments = string(item.get("arguments")).strip() or "{}"
                self.add_call(item.get("call_id"), item["name"], arguments)


_REASONING_FIELDS = ("type", "id", "summary", "content", "encrypted_content", "signature", "format")


class ResponsesAdapter(Adapter):
    path = "/responses"
    history_field = b"input"
    draft = ResponsesDraft
    cap_field = "max_output_tokens"
    least_cap = 16

    def translate_settings(self) -> Json:
        model = self.model
        self.refuse(
            *("stop", "seed", "frequency_penalty", "presence_penalty"),
            because="the Responses API has no such field",
        )
        if self.vendor not in ("openrouter", None):
            self.refuse("reasoning_max_tokens", because="the Responses API takes an effort only")
        shape = dict(model.response_format or {})
        shape |= shape.pop("json_schema", {})  # Chat Completions nests what is flat here.
        return present(
            store=False,
            temperature=model.temperature,
            top_p=model.top_p,
            max_output_tokens=model.max_output_tokens,
            text=present(format=shape),
            provider=present(only=model.providers),
            reasoning=present(
                effort=self.effort,
                summary=model.reasoning_summary,
                max_tokens=model.reasoning_max_tokens,
            ),
        )

    def translate_request(self, system: str, schema: Json | None) -> Json:
        fields: Json = {"instructions": system or None}
        if schema is not None:
            fields["text"] = {"format": {"type": "json_schema", **for_openai(schema)}}
            if self.vendor == "llama.cpp":  # It reads the Chat Completions field only.
                fields["response_format"] = {
                    "type": "json_schema",
                    "json_schema": {"schema": schema},
                }
        return fields

    def extras(self, request: Request) -> Json:
        return present(
            include=["reasoning.encrypted_content"],
            prompt_cache_key=request.cache_key if self.model.prompt_caching else None,
        )

    def ask_for_first_token(self) -> Json:
        return {"include": ["message.output_text.logprobs"], "top_logprobs": ALTERNATIVES}

    def translate_tool(self, tool: ToolSpec) -> Json:
        # Left out, `strict` would make optional arguments mandatory.
        return {"type": "function", **tool._asdict(), "strict": False}

    def translate_model_turn(self, turn: Sequence[Item]) -> list[Json]:
        # Messages and calls go without their item ids, which would demand their reasoning too.
        wire: list[Json] = []
        for item in turn:
            if isinstance(item, Message):
                wire.append(_assistant(item.content) | present(phase=self.own(item).get("phase")))
            elif isinstance(item, ToolCall):
                call = {"type": "function_call", "call_id": history.portable_id(item.call_id)}
                arguments = history.replayable_arguments(item)
                wire.append(call | {"name": history.portable_name(item), "arguments": arguments})
            elif isinstance(item, Reasoning):
                kept = self.own(item).get("item", {})
                if kept.get("encrypted_content") or kept.get("content"):
                    wire.append(kept)
        while wire and wire[-1]["type"] == "reasoning":  # Refused without what it led to.
            wire.pop()
        return wire or [_assistant(NO_TEXT)]

    def translate_text(self, text: str) -> Json:
        return {"type": "input_text", "text": text}

    def translate_image(self, image: WireImage) -> Json:
        return {"type": "input_image", "image_url": image.url, "detail": "auto"}

    def translate_user_turn(self, turn: Sequence[Item]) -> list[Json]:
        wire: list[Json] = [
            {
                "type": "function_call_output",
                "call_id": history.portable_id(item.call_id),
                "output": self.result_content(item),
            }
            for item in turn
            if isinstance(item, ToolResult)
        ]
        text, images = self.user_parts(turn)
        if text or images or not wire:
            text = text or NO_TEXT
            content = [*images, self.translate_text(text)] if images else text
            wire.append({"type": "message", "role": "user", "content": content})
        return wire


def _assistant(text: str) -> Json:
    return {"type": "message", "role": "assistant", "content": text or NO_TEXT}
