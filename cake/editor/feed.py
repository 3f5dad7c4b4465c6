"""Turns a session's events into the protocol's updates."""

import asyncio
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acp import schema

from cake.agent import events
from cake.core.gate.events import FileEdit
from cake.core.gate.permissions import Permissions
from cake.editor.diffs import as_diff
from cake.editor.thread import EditorThread, Speaker, decision_of, escaped, fenced, text_content
from cake.errors import CakeError
from cake.presentation.closing import closing_lines
from cake.presentation.events import (
    call_arguments,
    call_subject,
    changed_lines,
    output_lines,
    remark,
    thinking_text,
)
from cake.presentation.verdicts import (
    question_heading,
    question_title,
    stops,
    verdict_line,
    ways_to_allow,
)
from cake.text import one_line, plural, spelled_out, visible

_KINDS = {
    "Bash": "execute",
    "Read": "read",
    "Edit": "edit",
    "Write": "edit",
    "Grep": "search",
    "Glob": "search",
    "Fetch": "fetch",
    "Agent": "think",
}
_SHOWN_CHARACTERS = 4_000
_TITLE_WIDTH = 200
_PROGRESS_SECONDS = 0.2


@dataclass
class _ShownCall:
    id: str
    """Unique in the session, which a model's own ids need not be."""
    name: str
    subject: str
    verdict: events.Verdict | None = None
    approved: bool = False
    output: str = ""
    end: events.ToolFinished | None = None
    refresh: asyncio.TimerHandle | None = None

    @property
    def title(self) -> str:
        text = self.subject if self.name == "Bash" else f"{self.name} {self.subject}"
        return one_line(text, _TITLE_WIDTH).strip() or self.name

    def drop_refresh(self) -> None:
        if self.refresh:
            self.refresh.cancel()
            self.refresh = None

    def content(self) -> list[Any]:
        parts = []
        if self.name == "Bash" and self.title != self.subject:
            parts.append(fenced(_clipped(self.subject), "sh"))
        if self.verdict:
            parts.append(escaped(f"Judge: {verdict_line(self.verdict, approved=self.approved)}"))
        diff = self.end and self.end.edit and as_diff(self.end.edit)
        if self.end and self.end.diff and not diff:
            parts.append(fenced(_clipped(self.end.diff), "diff"))
        if self.output.strip():
            parts.append(fenced("\n".join(output_lines(_clipped(self.output)))))
        return [*([diff] if diff else ()), *map(text_content, parts)]


def _clipped(text: str) -> str:
    if (spare := len(text) - 2 * _SHOWN_CHARACTERS) <= 0:
        return text
    gap = f"\n[{plural(spare, 'character')} not shown]\n"
    return text[:_SHOWN_CHARACTERS] + gap + text[-_SHOWN_CHARACTERS:]


class EditorFeed:
    def __init__(self, thread: EditorThread, cwd: Path) -> None:
        self.thread = thread
        self.has_changes = False
        """Whether a task has changed files since `show_new_changes`."""
        self.shown: dict[str, int] = {}
        """By path, a hash of the content that the latest diff ended with."""
        self._cwd = cwd
        self._calls: dict[str, _ShownCall] = {}
        self._ids: set[str] = set()
        self._streamed: set[str] = set()
        self._asking: dict[str, asyncio.Task[events.Decision]] = {}

    def replay(self, past: Iterable[events.Event]) -> None:
        self._ids.clear()
        for event in past:
            if isinstance(event, events.Said) and event.role == "user":
                images = (f"[Image: {image.get('caption')}]" for image in event.images or ())
                self.thread.write("user", "\n".join([event.content, *images]))
            # Servers and jobs ended with the process that had them.
            elif not isinstance(event, events.Published | events.JobState):
                self.hear(event)
            if isinstance(event, events.TaskComplete) and event.error:
                self.thread.say(f"Stopped: {event.error}")
        self._end_calls()
        self.has_changes = False

    def hear(self, event: events.Event) -> None:
        match event:
            case events.TaskStart():
                self._end_calls()  # Those of a task that was killed.
                if (event.sandbox or {}).get("mode") == "bind":
                    self.shown.clear()
            case events.Streamed(kind="retry") | events.TurnUsage():
                self._streamed.clear()
            case events.Streamed(kind="text" | "thinking" as kind):
                self._streamed.add(kind)
                self.thread.write(kind, event.text)
            case events.Said(role="assistant"):
                self._whole("text", event.content)
            case events.Reasoned():
                self._whole("thinking", thinking_text(event))
            case events.Changed():
                self.has_changes |= bool(event.paths)
                self.thread.say("\n".join(changed_lines(event, slash=True)))
            case events.TaskComplete():
                self._streamed.clear()
                self._end_calls()
                for line in closing_lines(event._replace(changes=None)):
                    self.thread.say(line.text)
            case _:
                self._follow_call(event)
        if said := remark(event):
            self.thread.say(said.text)

    def ask(self, question: events.Question, permissions: Permissions) -> None:
        def answer(asked: asyncio.Task[events.Decision]) -> None:
            with suppress(CakeError):  # Its command may have ended meanwhile.
                permissions.answer(question.question_id, decision_of(asked))

        call = self._calls.get(question.call_id)
        if not call or call.subject != question.command:  # A subagent's.
            call = self._begin(question.question_id, "Bash", question.command, {})
        lines = [
            f"{question_heading(question)}. {question_title(question)}",
            fenced("\n".join(map(spelled_out, question.command.split("\n"))), "sh"),
            escaped(one_line(question.reason)),
        ]
        if question.hosts:
            lines.append(escaped(one_line(f"Hosts: {', '.join(question.hosts)}")))
        call.drop_refresh()
        request = schema.ToolCallUpdate(
            tool_call_id=call.id,
            title=call.title,
            kind="execute",
            content=[text_content("\n\n".join(filter(None, lines)))],
            raw_input={"command": visible(question.command)},
        )
        is_lasting = question.kind == "remote"
        asking = self.thread.ask(request, ways_to_allow(question), is_lasting=is_lasting)
        asking.add_done_callback(answer)
        self._asking[question.question_id] = asking

    def show_new_changes(self, edits: Iterable[FileEdit]) -> None:
        self.has_changes = False
        self.show_changes([edit for edit in edits if self.shown.get(edit.path) != hash(edit.new)])

    def show_changes(self, edits: Iterable[FileEdit]) -> None:
        for edit in edits:
            self.shown[edit.path] = hash(edit.new)
            if diff := as_diff(edit):
                self.thread.send(
                    schema.ToolCallStart(
                        tool_call_id=uuid.uuid4().hex,
                        title=one_line(f"Changed {os.path.relpath(edit.path, self._cwd)}"),
                        kind="edit",
                        status="completed",
                        content=[diff],
                        locations=[schema.ToolCallLocation(path=diff.path)],
                    )
                )

    def _whole(self, speaker: Speaker, text: str) -> None:
        if speaker not in self._streamed:
            self.thread.write(speaker, text)

    def _follow_call(self, event: events.Event) -> None:
        call = self._calls.get(getattr(event, "call_id", ""))
        match event:
            case events.Called():
                is_small = len(event.arguments) < _SHOWN_CHARACTERS
                arguments = call_arguments(event)
                self._begin(event.call_id, event.name, call_subject(event), arguments, is_small)
            case events.ToolStarted() if call:
                call.subject = event.subject  # A hook may have rewritten it.
                if call.name != "Bash":  # That waits for its verdict.
                    self._update(call, "in_progress")
            case events.Verdict() if call:
                call.verdict, call.subject = event, event.command
                self._update(call, "pending" if stops(event) else "in_progress")
            case events.Answered():
                self._answered(event, call)
            case events.ToolProgress() if call:
                call.output = (call.output + event.text)[-_SHOWN_CHARACTERS:]
                # Each update replaces the last, so few are sent, and none over an open question.
                if not (call.refresh or self._asking):
                    later = asyncio.get_running_loop().call_later
                    call.refresh = later(_PROGRESS_SECONDS, self._update, call, "in_progress")
            case events.ToolFinished() if call:
                call.end = event
                if event.edit:
                    self.shown[event.edit.path] = hash(event.edit.new)
            case events.Returned() if call:
                call.output = event.output
                failed = event.is_error or (call.end and call.end.exit_code)
                self._update(self._calls.pop(event.call_id), "failed" if failed else "completed")

    def _answered(self, answer: events.Answered, call: _ShownCall | None) -> None:
        if asking := self._asking.pop(answer.question_id, None):
            asking.cancel()
        allowed = answer.decision != "deny"
        if own := self._calls.pop(answer.question_id, None):
            self._update(own, "completed" if allowed else "failed")
        elif call and allowed:
            call.approved = True
            self._update(call, "in_progress")

    def _begin(
        self, call_id: str, name: str, subject: str, arguments: events.Json, raw: bool = False
    ) -> _ShownCall:
        unique = uuid.uuid4().hex if call_id in self._ids else one_line(call_id)
        self._ids.add(call_id)
        call = self._calls[call_id] = _ShownCall(unique, name, subject)
        fields: Any = {"kind": _KINDS.get(name, "other"), "status": "pending"}
        # Half a character, which JSON can spell, would make an editor drop the whole update.
        if raw and "\\ud" not in repr(arguments):
            fields["raw_input"] = arguments
        if fields["kind"] in ("read", "edit") and isinstance(path := arguments.get("path"), str):
            path = one_line(os.path.normpath(self._cwd / path), 4096)
            fields["locations"] = [schema.ToolCallLocation(path=path)]
        self.thread.send(schema.ToolCallStart(tool_call_id=call.id, title=call.title, **fields))
        return call

    def _update(self, call: _ShownCall, status: Any) -> None:
        call.drop_refresh()
        self.thread.send(
            schema.ToolCallProgress(
                tool_call_id=call.id, title=call.title, status=status, content=call.content()
            )
        )

    def _end_calls(self) -> None:
        while self._calls:
            self._update(self._calls.popitem()[1], "failed")
