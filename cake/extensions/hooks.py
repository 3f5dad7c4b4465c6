"""Fires the user's hooks for an event, and merges what they say."""

import asyncio
import json
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from cake.config.project import Project
from cake.core.masking.secrets import ProjectSecrets
from cake.core.trust.config import Reread, TrustedConfig
from cake.core.trust.programs import Hook
from cake.extensions.runner import Program, Ran, Runner, RunSandboxed
from cake.text import one_line

_BEFORE_A_CALL = ("PreToolUse", "PermissionRequest")
_BLOCKABLE = ("SessionStart", "UserPromptSubmit", *_BEFORE_A_CALL)
_UNLIMITED = 1 << 30
PROGRAMS_AT_ONCE = 100  # Each takes five descriptors, of which 1,024 are usual.
_REFUSALS = ("deny", "block", "ask")


@dataclass
class HookOutcome:
    blocked: str | None = None
    updated_input: dict[str, Any] | None = None
    context: list[str] = field(default_factory=list)
    runs: list[dict[str, Any]] = field(default_factory=list)
    """The fields of one `hook_event` record for each hook."""
    failures: list[str] = field(default_factory=list)
    """Hooks that failed without stopping anything, for the user to hear of."""


class HookReply(NamedTuple):
    decision: Literal["none", "allow", "deny", "stop", "error"]
    reason: str = ""
    updated_input: object = None
    context: str = ""
    must_block: bool = False
    """For an error that the model may have caused, to be rid of the hook."""


class Hooks:
    def __init__(
        self, trusted: TrustedConfig, common: dict[str, Any], run_sandboxed: RunSandboxed
    ) -> None:
        self._trusted = trusted
        self._common = common
        self._runner = Runner(trusted, run_sandboxed)
        self.slots = asyncio.Semaphore(PROGRAMS_AT_ONCE // max(len(trusted.scan.hooks), 1) or 1)
        """Held around `fire`, since each call of a large batch fires at the same moment."""

    def matches(self, event: str, name: str | None = None) -> bool:
        """Without a name: whether the event has any hook."""
        return bool(self._matching(event, name))

    async def fire(
        self,
        event: str,
        *,
        task_id: str | None,
        match: str | None = None,
        secrets: ProjectSecrets | None = None,
        **fields: Any,
    ) -> HookOutcome:
        """Runs the matching hooks at once, on one payload, and merges in load order."""
        outcome = HookOutcome()
        if not (hooks := self._matching(event, match)):
            return outcome
        when = {"task_id": task_id, "timestamp": datetime.now(UTC).isoformat("T", "milliseconds")}
        payload = self._common | when | {"hook_event_name": event} | fields
        stdin = json.dumps(payload).encode() + b"\n"
        reread = cache(self._trusted.changed_files)
        async with asyncio.TaskGroup() as group:
            running = [group.create_task(self._run(hook, stdin, reread, secrets)) for hook in hooks]
        for hook, task in zip(hooks, running, strict=True):
            reply, run = task.result()
            outcome.runs.append(when | {"event": event} | _subject(fields) | run)
            _merge(outcome, hook, reply)
        if outcome.blocked is not None:
            outcome.updated_input, outcome.context = None, []
        return outcome

    def _matching(self, event: str, name: str | None) -> list[Hook]:
        return [
            hook
            for hook in self._trusted.scan.hooks
            if hook.event == event and (name is None or not hook.matcher or name in hook.matcher)
        ]

    async def _run(
        self, hook: Hook, stdin: bytes, reread: Reread, secrets: ProjectSecrets | None
    ) -> tuple[HookReply, dict[str, Any]]:
        limit = self._trusted.settings.limits.hook_output_limit or _UNLIMITED
        program = Program(
            argv=["/bin/sh", "-c", hook.command_line],
            command_line=hook.command_line,
            cwd=hook.cwd,
            from_project=hook.from_project,
            sandboxed=hook.sandboxed,
            timeout=hook.timeout,
            # A talkative hook is only cut short; a flood is ended.
            max_output=limit + (1 << 20),
            stdin=stdin,
        )
        started = time.monotonic()
        ran = await self._runner.run(program, reread)
        reply = read_reply(ran, limit)
        if secrets and (masker := await secrets.refresh()):
            # Only the words are masked. The decision and a rewritten call stay as they are.
            said = read_reply(ran := ran.masked(masker), limit)
            reply = reply._replace(
                reason=masker.mask_text(said.reason), context=masker.mask_text(said.context)
            )
        if ran.untrusted and hook.event in _BEFORE_A_CALL and not self._trusted.ignores_project:
            reply = reply._replace(must_block=True)
        stderr = ran.stderr[:limit].decode(errors="replace")
        run = {
            "source_file": str(hook.source),
            "command": hook.command_line,
            "exit_code": ran.exit_code,
            "duration_ms": round((time.monotonic() - started) * 1000),
            "decision": "none" if reply.decision == "allow" else reply.decision,
            "resolved_decision": reply.decision,
            "fail_closed": hook.fail_closed,
            "status_message": hook.status_message,
            "stdout": ran.stdout[:limit].decode(errors="replace"),
            "stderr": "\n".join(filter(None, (stderr, ran.problem))),
        }
        return reply, {key: value for key, value in run.items() if value is not None}


def load_hooks(
    trusted: TrustedConfig,
    project: Project,
    *,
    session_id: str,
    transcript_path: Path | str | None,
    model: str | None,
    run_sandboxed: RunSandboxed,
) -> Hooks:
    common = {
        "version": 1,
        "session_id": session_id,
        "transcript_path": transcript_path and str(transcript_path),
        "cwd": str(project.cwd),
        "model": model,
    }
    return Hooks(trusted, common, run_sandboxed)


def _merge(outcome: HookOutcome, hook: Hook, reply: HookReply) -> None:
    name = f"the {hook.event} hook `{one_line(hook.command_line, 120)}`"
    refusal = None
    if reply.decision == "error":
        fails_closed = hook.fail_closed or reply.must_block
        refusal = f"{name} {reply.reason}" if fails_closed else None
        if not (fails_closed and hook.event in _BLOCKABLE):
            outcome.failures.append(f"{name} {reply.reason}")
    elif reply.decision in ("deny", "stop"):
        refusal = reply.reason or f"{name} refused it"
    elif hook.event == "PreToolUse" and reply.updated_input is not None:
        if not isinstance(reply.updated_input, dict):
            refusal = f"{name} gave an updated_input that is not an object"
        elif outcome.updated_input is None:
            outcome.updated_input = reply.updated_input
    outcome.blocked = outcome.blocked or refusal
    if reply.context:
        outcome.context.append(reply.context)


def _subject(fields: dict[str, Any]) -> dict[str, Any]:
    arguments = fields.get("tool_input") or {}
    summary = arguments.get("command") or arguments.get("path") or fields.get("tool_input_json")
    subject = {
        "source": fields.get("source"),
        "call_id": fields.get("tool_use_id"),
        "tool_name": fields.get("tool_name"),
        "tool_input_summary": summary and one_line(str(summary), 200),
    }
    return {key: value for key, value in subject.items() if value is not None}


def read_reply(ran: Ran, limit: int) -> HookReply:
    """A hook's exit status and output as a decision."""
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
