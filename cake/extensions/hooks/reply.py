"""Reads a hook's exit status and output as a decision."""

import json
from typing import Any, Literal, NamedTuple

from cake.extensions.runner import Ran
from cake.text import one_line

_REFUSALS = ("deny", "block", "ask")


class HookReply(NamedTuple):
    decision: Literal["none", "allow", "deny", "stop", "error"]
    reason: str = ""
    updated_input: object = None
    context: str = ""


def read_reply(ran: Ran, limit: int) -> HookReply:
    stdout = ran.stdout[:limit].decode("utf-8-sig", "replace").strip()
    stderr = ran.stderr[:limit].decode(errors="replace").strip()
    if ran.exit_code is None:
        return HookReply("error", ran.problem)
    if ran.exit_code not in (0, 2):
        said = f": {one_line(stderr[-800:])}" if stderr else ""
        return HookReply("error", f"exited with status {ran.exit_code}{said}")
    try:
        fields = json.loads(stdout) if stdout.startswith("{") else {}
    except (ValueError, RecursionError):
        fields = None
    if ran.exit_code == 2:
        return HookReply("stop", stderr or _text((fields or {}).get("reason")))
    # Broken JSON may have been meant as a denial, so it does not pass as plain text.
    if fields is None and len(ran.stdout) > limit:
        return HookReply("error", f"printed JSON longer than hook_output_limit, {limit:,} bytes")
    return HookReply("error", "printed malformed JSON") if fields is None else _decide(fields)


def _decide(fields: dict[str, Any]) -> HookReply:
    nested = _object(fields.get("hookSpecificOutput"))
    request = _object(nested.get("decision"))
    reason = _text(
        fields.get("reason"),
        nested.get("permissionDecisionReason"),
        fields.get("permissionDecisionReason"),
        nested.get("reason"),
        request.get("message"),
    )
    if fields.get("continue") is False:
        return HookReply("stop", _text(fields.get("stop_reason"), fields.get("stopReason"), reason))
    if not all(isinstance(fields.get(key), str | None) for key in ("permission", "decision")):
        return HookReply("error", 'printed a "permission" or "decision" that is not a string')
    if not isinstance(fields.get("continue"), bool | None):
        return HookReply("error", 'printed a "continue" that is not true or false')
    verdicts = {
        _text(verdict).lower()
        for verdict in (
            fields.get("permission") or fields.get("decision"),
            fields.get("permissionDecision"),
            nested.get("permissionDecision"),
            nested.get("decision"),
            request.get("behavior"),
        )
    }
    if not verdicts.isdisjoint(_REFUSALS):
        return HookReply("deny", reason)
    context = _text(
        fields.get("additional_context"),
        nested.get("additionalContext"),
        fields.get("additionalContext"),
    )
    updated = fields.get("updated_input", nested.get("updatedInput"))
    return HookReply("allow" if "allow" in verdicts else "none", reason, updated, context)


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(*candidates: object) -> str:
    texts = (each.strip() for each in candidates if isinstance(each, str))
    return next(filter(None, texts), "").encode(errors="replace").decode()
