"""Encodes each turn of a conversation once, so that a request's cost does not grow with it."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import groupby
from typing import Any

from cake.providers.conversation import Item, Message, Request, ToolCall, ToolResult
from cake.text import identifier

Json = dict[str, Any]

MAX_CONVERSATIONS = 16
NO_TEXT = "(empty)"
"""Stands where a server would refuse an empty message."""

_BEGIN = Message("user", "Begin.")
_GO_ON = Message("user", "Continue.")
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def encode(value: object) -> bytes:
    """A lone surrogate becomes "?": servers refuse it even as an escape."""
    return _ENCODER.encode(value).encode(errors="replace")


def from_model(item: Item) -> bool:
    return item.role == "assistant" if isinstance(item, Message) else type(item) is not ToolResult


def arrange(request: Request) -> tuple[str, list[Item]]:
    """The one system message that chat templates allow, and turns from the user to the user."""
    texts, items = [request.system], list(request.items)
    while len(items) > 1 and isinstance(first := items[0], Message) and first.role == "developer":
        if from_model(items[1]):
            break
        texts.append(first.content)
        del items[0]
    if items and from_model(items[0]):
        items.insert(0, _BEGIN)
    if items and from_model(items[-1]) and not request.continues:
        items.append(_GO_ON)
    return "\n\n".join(filter(None, texts)), items


def user_text(turn: Iterable[Item]) -> str:
    """A turn's messages as one, since many chat templates take neither two nor a late system."""
    return "\n\n".join(
        item.content if item.role == "user" else f"<system-note>\n{item.content}\n</system-note>"
        for item in turn
        if isinstance(item, Message) and item.content.strip()
    )


def parse_arguments(arguments: str) -> Json | None:
    """None unless they are a JSON object that a server would take back."""
    try:
        parsed = json.loads(arguments)
        json.dumps(parsed, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def replayable_arguments(call: ToolCall) -> str:
    return call.arguments if parse_arguments(call.arguments) else "{}"


def portable_name(call: ToolCall) -> str:
    """A model can call a tool by a name that its own API refuses in the history."""
    return identifier(call.name)[:64] or "unnamed"


def portable_id(call_id: str) -> str:
    """An id from any provider, in the form that the strictest accept."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,40}", call_id):
        return call_id
    return "call_" + sha256(call_id.encode(errors="replace")).hexdigest()[:24]


@dataclass
class Encoded:
    """A conversation up to its last turn, which may still grow."""

    items: list[Item] = field(default_factory=list)
    """With the first item of the last turn, which shows that the turn before it is whole."""
    turns: bytearray = field(default_factory=bytearray)
    call_ids: set[str] = field(default_factory=set)
    measured: tuple[int, int] = (0, 0)
    """The bytes and prompt tokens of the latest request that the server counted."""


class EncodedTurns:
    def __init__(self, translate: Callable[[Sequence[Item]], list[Json]]) -> None:
        """`translate` turns a run of items from one side into wire messages."""
        self._translate = translate
        self._known: dict[int, Encoded] = {}

    def encode(self, items: list[Item]) -> tuple[Encoded, bytes]:
        """The encoded turns before the last, each with a trailing comma, and the last one."""
        key = id(items[0]) if items else 0
        known = self._known.pop(key, None)
        if known is None or items[: len(known.items)] != known.items:
            known = Encoded()
        start = max(len(known.items) - 1, 0)
        turns = [list(run) for _, run in groupby(items[start:], from_model)] or [[]]
        known.call_ids.update(item.call_id for item in items[start:] if type(item) is ToolCall)
        for turn in turns[:-1]:
            known.turns += encode(self._translate(turn))[1:-1] + b","
        known.items += items[len(known.items) : len(items) - len(turns[-1]) + 1]
        if known.turns:  # One-message requests, such as the judge's, must not push sessions out.
            self._known[key] = known
            if len(self._known) > MAX_CONVERSATIONS:
                del self._known[next(iter(self._known))]
        return known, encode(self._translate(turns[-1]))[1:-1]

    def clear(self) -> None:
        self._known.clear()
