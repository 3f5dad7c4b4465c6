"""What other agents send to a hook before a tool runs, and the answers that each obeys."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from urllib.parse import urlsplit

from cake.errors import CakeError

if TYPE_CHECKING:
    from cake.core.judge.verdict import Ruling

MAX_PAYLOAD_BYTES = 10 << 20

Agent = Literal["claude", "gemini", "cursor"]
"""Codex speaks as Claude Code does."""

_EVENTS: dict[str, Agent] = {
    "PreToolUse": "claude",
    "BeforeTool": "gemini",
    "preToolUse": "cursor",
    "beforeShellExecution": "cursor",
}
_SHELLS = ("Bash", "Monitor", "PowerShell", "Shell", "run_shell_command")
_FETCHERS = ("WebFetch", "web_fetch")


class Asked(NamedTuple):
    cwd: Path
    command: str
    reason: str | None = None
    hosts: tuple[str, ...] = ()


def read_payload(data: bytes) -> tuple[Agent, Asked | None]:
    """Nothing is asked about a tool that neither runs a command nor fetches a page."""
    if len(data) > MAX_PAYLOAD_BYTES:
        raise CakeError("the hook's input is over the 10 MiB limit")
    try:
        payload = json.loads(data)
        if not isinstance(payload, dict):
            raise ValueError("it is no JSON object")
        event = str(payload.get("hook_event_name", "PreToolUse"))
        if event not in _EVENTS:
            raise ValueError(f"register cake guard only for {', '.join(_EVENTS)}")
        if event == "beforeShellExecution":
            payload |= {"tool_name": "Shell", "tool_input": {"command": payload.get("command")}}
        return _EVENTS[event], _asked(payload)
    except (ValueError, RecursionError) as error:
        raise CakeError(f"stdin is not a PreToolUse payload, or its like: {error}") from error


def _asked(payload: dict[str, Any]) -> Asked | None:
    match payload:
        case {"tool_name": "apply_patch"}:
            return None  # Codex's editor, which calls its patch a command.
        case {"tool_input": {"command": str(command), **rest}}:
            reason = rest.get("description")
            return Asked(_cwd(payload), command, reason if isinstance(reason, str) else None)
        case {"tool_name": "Monitor", "tool_input": {"ws": {"url": str(url)}}}:
            urls = [url]
        case {"tool_name": "WebFetch" | "web_fetch", "tool_input": {"url": str(url)}}:
            urls = [url]
        case {"tool_name": "web_fetch", "tool_input": {"prompt": str(prompt)}} if "://" in prompt:
            urls = [word for word in prompt.split() if "://" in word]
        case {"tool_name": str(tool)} if tool not in (*_SHELLS, *_FETCHERS):
            return None
        case _:
            raise ValueError("it needs tool_name, and tool_input with the command or the URL")
    # These agents parse URLs as browsers do, where a backslash ends the host.
    hosts = filter(None, (urlsplit(url.replace("\\", "/")).hostname for url in urls))
    return Asked(_cwd(payload), shlex.join(["Fetch", *urls]), hosts=tuple(dict.fromkeys(hosts)))


def _cwd(payload: dict[str, Any]) -> Path:
    """Where the command will run, since the digest must be of that repository."""
    match payload:
        case {"cwd": str(start)} if start:
            pass
        case {"workspace_roots": [str(start), *_]}:
            pass  # Cursor leaves cwd empty for a command at the root.
        case _:
            raise ValueError("it names no cwd")
    # Only a shell tool's own key counts: another could pass off a clean repository as this one.
    match payload["tool_input"] | {"tool": payload.get("tool_name")}:
        case {"tool": "run_shell_command", "dir_path": str(folder)}:
            return Path(start, folder)
        case {"tool": "Shell", "working_directory": str(folder)} if folder:
            return Path(start, folder)
        case {"tool": "Shell", "cwd": str(folder)}:
            return Path(start, folder)
    return Path(start)


def reply(agent: Agent, ruling: "Ruling | None") -> dict[str, Any] | None:
    """Never says "allow" if it can help it: that could skip the user's own prompts and rules."""
    kind, text = _outcome(ruling)
    match agent, kind:
        case "claude", "pass":
            return None
        case "claude", "warn":
            return _specific(additionalContext=text)
        case "claude", "deny":
            return _specific(permissionDecision="deny", permissionDecisionReason=text)
        case "gemini", "pass":
            return {}  # With nothing on stdout, it would show stderr as the answer.
        case "gemini", "deny":
            return {"decision": "deny", "reason": text}
        case "cursor", _:  # It takes silence for a failure.
            messages = {"user_message": text, "agent_message": text} if text else {}
            return {"permission": "deny" if kind == "deny" else "allow", **messages}
    return {"systemMessage": text}


def _outcome(ruling: "Ruling | None") -> tuple[Literal["pass", "notice", "warn", "deny"], str]:
    if ruling is None or ruling.verdict == "allow":
        return "pass", ""
    said = f"({ruling.code}): {ruling.message}"
    if ruling.verdict == "bypassed":
        return "notice", "cake's judge is off, so this command was not judged"
    if ruling.overridden:
        return "notice", f"your allowlist overrode a block by cake's judge {said}"
    if ruling.verdict == "warn":
        return "warn", f"cake's judge warns {said}"
    if ruling.verdict == "block":
        return "deny", f"cake's judge blocked this as unsafe {said}"
    return "deny", f"cake's judge is unavailable, so this did not run {said}"


def _specific(**fields: str) -> dict[str, Any]:
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **fields}}
