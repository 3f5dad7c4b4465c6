"""Claude Code's PreToolUse protocol: what it asks, and how a ruling answers it."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from cake.errors import CakeError

if TYPE_CHECKING:
    from cake.core.judge.ruling import Ruling

MAX_PAYLOAD_BYTES = 10 << 20


class Asked(NamedTuple):
    cwd: Path
    command: str
    reason: str | None = None
    hosts: tuple[str, ...] = ()


def read_payload(data: bytes) -> Asked | None:
    """`None` for a tool that neither runs a command nor fetches a page."""
    if len(data) > MAX_PAYLOAD_BYTES:
        raise CakeError("the hook's input is over the 10 MiB limit")
    try:
        return _asked(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise CakeError(f"stdin is not a PreToolUse payload: {error}") from error


def _asked(payload: object) -> Asked | None:
    match payload:
        case {"hook_event_name": event} if event != "PreToolUse":
            raise ValueError("register cake guard for that event only")
        case {"cwd": str(cwd), "tool_input": {"command": str(command), **rest}}:
            reason = rest.get("description")
            return Asked(Path(cwd), command, reason if isinstance(reason, str) else None)
        case {"cwd": str(cwd), "tool_name": "WebFetch", "tool_input": {"url": str(url)}}:
            host = urlsplit(url).hostname
            return Asked(Path(cwd), f"Fetch {shlex.quote(url)}", hosts=(host,) if host else ())
        case {"cwd": str(), "tool_name": str(tool)} if tool not in ("Bash", "WebFetch"):
            return None
    raise ValueError("it needs cwd, tool_name, and tool_input with the command")


def answer(ruling: "Ruling") -> dict[str, Any]:
    """Never says "allow", which would skip the prompts and rules that the user has there."""
    said = f"({ruling.code}): {ruling.message}"
    if ruling.verdict == "allow":
        return {}
    if ruling.verdict == "bypassed":
        return {"systemMessage": "cake's judge is off, so this command was not judged"}
    if ruling.overridden:
        return {"systemMessage": f"your allowlist overrode a block by cake's judge {said}"}
    if ruling.verdict == "warn":
        return _specific(additionalContext=f"cake's judge warns {said}")
    if ruling.verdict == "block":
        return _deny(f"cake's judge blocked this as unsafe {said}")
    return _deny(f"cake's judge is unavailable, so this did not run {said}")


def _deny(reason: str) -> dict[str, Any]:
    return _specific(permissionDecision="deny", permissionDecisionReason=reason)


def _specific(**fields: str) -> dict[str, Any]:
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **fields}}
