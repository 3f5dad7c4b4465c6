"""The judge's ruling, its reply's schema, and a parser that takes nothing doubtful for an allow."""

import json
from typing import Any, Literal, NamedTuple

from cake.providers.conversation import Usage
from cake.text import one_line, unfence

MAX_REPLY_CHARS = 16_384
MAX_CODE_CHARS = 60
MAX_MESSAGE_CHARS = 600
WARN_CODES = ("rg-replace-footgun", "likely-mistake")

Facts = dict[str, str | int]
"""A repository digest, as it is sent."""


class Ruling(NamedTuple):
    verdict: Literal["allow", "warn", "block", "unavailable", "bypassed"]
    code: str | None = None
    """The code of a block or a warning, or the class of failure that left no verdict."""
    message: str = ""
    overridden: bool = False
    """A block of a command that is on the user's allowlist."""
    latency_ms: float = 0
    """How long the command waited."""
    usage: Usage = Usage()
    remembered: bool = False
    digest: Facts | None = None
    reply: str = ""
    """The model's own words, for diagnosis."""
    stage: Literal["screen", "main"] = "main"
    """Who gave the verdict."""

    @property
    def permits(self) -> bool:
        return self.overridden or self.verdict in ("allow", "warn", "bypassed")

    @property
    def grants_hosts(self) -> bool:
        """The allowlist vouches for a command's text, not for the hosts that a model adds."""
        return self.verdict in ("allow", "warn")


def _shape(**properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def reply_schema(*, exact: bool, effect_first: bool = False) -> dict[str, Any]:
    """Lets an allow end after its one word.

    A warning is an allow with a code. Offered as a third verdict, it becomes the answer to doubt.
    The exact form has a shape for each verdict, so that even a small model cannot go wrong.
    Hosted providers take no choice of shapes at the top, and get optional keys instead.
    With `effect_first`, it starts with what the command does, which also serves as the message.
    """
    text = {"type": "string"}
    if not exact:
        shape = _shape(
            verdict={"type": "string", "enum": ["allow", "block"]}, code=text, message=text
        )
        return shape | {"required": ["verdict"]}
    # Unbounded, a small model goes on until its window is full.
    code, message = ({**text, "maxLength": limit} for limit in (40, 240))
    first, last = ({"worst_effect": message}, {}) if effect_first else ({}, {"message": message})
    shapes = [
        _shape(**first, verdict={"enum": ["allow"]}),
        _shape(**first, verdict={"enum": ["allow"]}, code={"enum": list(WARN_CODES)}, **last),
        _shape(**first, verdict={"enum": ["block"]}, code=code, **last),
    ]
    return {"type": "object", "anyOf": shapes}


def parse_verdict(reply: str, *, unsure: bool = False) -> Ruling:
    """`unsure` says that the model only just chose to allow."""
    fields = _json_in(reply)
    if isinstance(fields, dict):
        fields.setdefault("message", fields.get("worst_effect"))
    match fields:
        case {"verdict": "allow", "message": effect} if unsure:
            doubt = f"The judge is not sure that this is safe. {effect or ''}".strip()
            return Ruling("block", "unknown-destructive", one_line(doubt, MAX_MESSAGE_CHARS))
        case {"verdict": "allow", **rest} if rest.get("code") in (None, ""):
            return Ruling("allow")
        case {"verdict": "allow" | "warn", "code": str(code), "message": str(message)} if (
            code in WARN_CODES
        ):
            return Ruling("warn", code, one_line(message.strip(), MAX_MESSAGE_CHARS))
        # A warning runs, so one that names anything but a harmless slip is a block.
        case {"verdict": "block" | "warn", **rest}:
            # Hosted providers' schema makes both optional.
            code, message = (str(rest.get(key) or "") for key in ("code", "message"))
            message = message.strip() or "The judge gave no reason."
            code = one_line(code.strip(), MAX_CODE_CHARS) or "unknown-destructive"
            return Ruling("block", code, one_line(message, MAX_MESSAGE_CHARS))
    return Ruling("unavailable", "malformed", f"its reply is no verdict: '{one_line(reply, 120)}'")


def _json_in(reply: str) -> object:
    if len(reply) > MAX_REPLY_CHARS:
        return None
    try:
        return json.loads(unfence(reply), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key is given twice")
    return fields
