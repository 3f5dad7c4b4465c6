"""A reply while it streams in. Each adapter fills one from its own events."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Container
from typing import Any, Literal

from cake.config.settings import ModelSettings
from cake.providers.conversation import Delta, ModelItem, Reasoning, Reply, Stop, ToolCall, Usage
from cake.providers.history import Json, parse_arguments


def string(value: object) -> str:
    """A field that should be text, where null counts as empty."""
    if value is None or isinstance(value, str):
        return value or ""
    raise TypeError("expected a string")


def token_count(usage: Any, *path: str) -> int:
    """A count that may be absent or null at any level."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return usage if isinstance(usage, int) and usage > 0 else 0


def openai_usage(usage: Any, read: str, written: str) -> Usage:
    """OpenAI's two APIs differ only in their words for the prompt and the reply."""
    return Usage(
        token_count(usage, f"{read}_tokens"),
        token_count(usage, f"{read}_tokens_details", "cached_tokens"),
        token_count(usage, f"{written}_tokens"),
        token_count(usage, f"{written}_tokens_details", "reasoning_tokens"),
        token_count(usage, f"{read}_tokens_details", "cache_write_tokens"),
        charged(usage),
    )


def charged(usage: Any) -> float | None:
    """OpenRouter's figure. Under the user's own upstream key, `cost` is only its fee."""
    match usage:
        case {"is_byok": True, "cost": fee, "cost_details": {"upstream_inference_cost": upstream}}:
            parts = [fee, upstream]
        case {"cost": cost} if not usage.get("is_byok"):
            parts = [cost]
        case _:
            return None
    is_money = all(type(part) in (int, float) and 0 <= part < math.inf for part in parts)
    return sum(parts) if is_money else None


class Draft(ABC):
    def __init__(self, origin: str, taken_ids: Container[str], model: ModelSettings) -> None:
        self.news: list[Delta | ToolCall] = []
        """What the listener has yet to hear."""
        self.stop: Stop | None = None
        """Set by the terminal signal. Without one the reply counts for nothing."""
        self.over = False
        """No further event is due, not even the usage."""
        self.usage = Usage()
        self.paused = False
        self.from_ollama = False
        self._first_token: dict[str, float] | None = None
        self._tokens: list[tuple[str, float]] = []
        self._items: list[ModelItem] = []
        self._origin = origin
        self._taken_ids = taken_ids
        self._ids: set[str] = set()
        self._hide_thinking = model.reasoning_exclude

    @abstractmethod
    def take(self, event: Json) -> None:
        """Take in one event of the stream."""

    @abstractmethod
    def take_whole(self, document: Json) -> None:
        """Take in the answer of a server that did not stream."""

    def items(self) -> list[ModelItem]:
        return self._items

    def reply(self, stop: Stop) -> Reply:
        items = [item for item in self.items() if stop == "end" or type(item) is not ToolCall]
        return Reply(items, self.usage, stop, self._first_token, tuple(self._tokens))

    def take_logprobs(self, entries: list[Json] | None) -> None:
        """Both of OpenAI's APIs give one entry for each token."""
        if entries and self._first_token is None:
            choices = [entries[0], *(entries[0].get("top_logprobs") or ())]
            self._first_token = dict(_chances(choices))
        self._tokens += _chances(entries or [])

    def show(self, kind: Literal["text", "thinking"], value: object) -> str:
        text = string(value)
        if text and not (kind == "thinking" and self._hide_thinking):
            self.news.append(Delta(kind, text))
        return text

    def report(self, call: ToolCall) -> None:
        """A block also ends where the output cap cuts it, and that is no call to act on."""
        if parse_arguments(call.arguments) is not None:
            self.news.append(call)

    def add_call(self, given_id: object, name: object, arguments: str) -> None:
        call = ToolCall(self.unique_id(string(given_id)), string(name), arguments)
        self._items.append(call)
        self.report(call)

    def opaque(self, **fields: Any) -> Json:
        return {"origin": self._origin, **fields}

    def reasoning(self, text: str, **fields: Any) -> Reasoning:
        """Hidden reasoning moves to the opaque part, since the server may need it back."""
        if self._hide_thinking:
            return Reasoning("", self.opaque(text=text, **fields))
        return Reasoning(text, self.opaque(**fields))

    def unique_id(self, call_id: str) -> str:
        """Some servers give no id, or count from zero in every reply."""
        if not call_id or call_id in self._ids or call_id in self._taken_ids:
            call_id = f"call_{os.urandom(12).hex()}"
        self._ids.add(call_id)
        return call_id


def _chances(entries: list[Json]) -> list[tuple[str, float]]:
    return [
        (string(entry.get("token")), math.exp(min(entry["logprob"], 0)))
        for entry in entries
        if isinstance(entry.get("logprob"), int | float)
    ]
