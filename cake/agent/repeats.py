"""Notices a model that goes round in circles: calls that bring nothing it has not had before."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cake.core.gate.gate import parse_arguments
from cake.core.gate.tool import Output
from cake.errors import Stuck, ToolError
from cake.providers.conversation import ToolCall
from cake.text import one_line


class Tries(NamedTuple):
    warned_at: int
    ended_at: int


REPEATING = Tries(4, 10)
POLLING = Tries(60, 120)

# What differs between two runs of the same thing: durations, clock times, addresses and ids.
_NOISE = re.compile(
    r"(?<![\w.])\d++(?:\.\d++)? ?(?:[mµn]?s|secs?|seconds?)\b|\b\d\d:\d\d:\d\d(?:[.,]\d+)?"
    r"|\b0x[0-9a-f]{6,}|\bpytest-\d+|/tmp\w{8}\b|/outputs/\S+"
)
_WAITS = re.compile(r"\bsleep[ (]|\bwait\b|--retry\b")


class _Exchange(NamedTuple):
    name: str
    arguments: str
    result_digest: bytes
    waits: bool


class Repeats:
    def __init__(self) -> None:
        self._known: set[_Exchange] = set()
        self._since_news: Counter[_Exchange] = Counter()

    def weigh(self, turn: Sequence[tuple[ToolCall, Output]]) -> str | None:
        """A warning for the model if one is due. Raises `Stuck` once warnings have not helped."""
        exchanges = dict.fromkeys(_exchange(*pair) for pair in turn).keys()
        # A new edit, or a new result of an old call, is progress.
        if not exchanges <= self._known:
            self._known.update(exchanges)
            self._since_news.clear()
        self._since_news.update(exchanges)
        is_polling = any(exchange.waits for exchange in self._since_news)
        warning = None
        for exchange in exchanges:
            # No amount of waiting changes what an edit does.
            tries = POLLING if is_polling and exchange.name not in ("Edit", "Write") else REPEATING
            count = self._since_news[exchange]
            fact = (
                f"{one_line(exchange.name, 40)} {one_line(exchange.arguments, 120)}"
                f" gave the same result {count} times"
            )
            if count >= tries.ended_at:
                raise Stuck(
                    f"the model is stuck: {fact}",
                    resume_advice="; give it a hint with cake {}, or try another model",
                )
            if count == tries.warned_at:
                warning = f"{fact}, and the task ends at {tries.ended_at}."
        return warning


def _exchange(call: ToolCall, output: Output) -> _Exchange:
    arguments: dict[str, Any] = {"text": call.arguments}
    with suppress(ToolError):
        arguments = parse_arguments(call.arguments)
    waits = False
    if call.name == "Bash":
        arguments.pop("reason", None)
        waits = bool(_WAITS.search(str(arguments.get("command"))))
    elif call.name == "Job":
        waits = arguments.get("action") != "stop" and not output.is_error
    result = _NOISE.sub("", output.text) + "".join(image.file for image in output.images)
    digest = hashlib.sha256(result.encode(errors="replace")).digest()
    return _Exchange(call.name, json.dumps(arguments, sort_keys=True), digest, waits)
