"""Turns events into lines: final ones for the scrollback, and those still changing."""

from dataclasses import dataclass

from rich.text import Text

from cake.agent import events
from cake.presentation.closing import closing_lines
from cake.presentation.events import (
    call_subject,
    changed_lines,
    done_line,
    output_lines,
    remark,
    thinking_text,
)
from cake.presentation.verdicts import stops, verdict_outcome
from cake.text import one_line, plural, visible
from cake.tui.markdown import MarkdownStream
from cake.tui.screen import Screen, dotted, fit, hunk_lines

_OUTPUT_CHARACTERS = 4_000
_DIFF_LINES = 16
_VERDICT_STYLES = {"allow": "success", "warn": "warning"}

_PROMPT_LINES = 12


@dataclass
class Call:
    """One line for a tool call, with a little of its output or its diff below."""

    name: str
    subject: str
    where: str = ""
    """Empty until the call starts, and for a call from a stored session."""
    verdict: events.Verdict | None = None
    approved: bool = False
    output: str = ""

    def add_output(self, output: str) -> None:
        self.output = (self.output + output)[-_OUTPUT_CHARACTERS:]

    def running(self, screen: Screen, mark: str) -> list[Text]:
        return [*self._headline(screen, Text(mark, "accent"), Text()), *self._tail(screen, 6)]

    def finished(self, screen: Screen, end: events.ToolFinished) -> list[Text]:
        self.where = end.where
        style = "error" if end.is_error else "warning" if end.exit_code else ""
        summary = "not run" if end.refusal and self.verdict else end.summary
        changes = (Text.assemble("  ", line) for line in hunk_lines(end.diff, _DIFF_LINES))
        return [*self._ended(screen, summary, style), *(fit(c, screen.width) for c in changes)]

    def returned(self, screen: Screen, failed: bool) -> list[Text]:
        """For a stored or an interrupted call, which has no `ToolFinished`."""
        summary = "stopped" if self.where else "failed" if failed else ""
        return self._ended(screen, summary, "error" if failed else "")

    def _ended(self, screen: Screen, summary: str, style: str) -> list[Text]:
        mark = Text("✗" if style else "●", style or "success")
        result = Text(one_line(summary, 400), style or "muted")
        lines = self._headline(screen, mark, result)
        if self.verdict and self.verdict.verdict == "warn":
            warning = Text(one_line(self.verdict.message or "", 400), "warning")
            lines += screen.wrap(warning, Text("  "))
        return lines + self._tail(screen, 6 if style else 3)

    def _headline(self, screen: Screen, mark: Text, result: Text) -> list[Text]:
        where = Text(self.where, "warning" if self.where == "host" else "muted")
        facts = dotted(where, self._ruling(), result)
        head = Text.assemble(mark, " ", (one_line(self.name, 40), "bold"), " ")
        room = screen.width - head.cell_len - facts.cell_len - 2
        subject = Text(one_line(self.subject, screen.width))
        if room >= min(subject.cell_len, 24):
            return [Text.assemble(head, fit(subject, room), "  ", facts)]
        return [fit(head + subject, screen.width), *screen.wrap(facts, Text("  "))]

    def _ruling(self) -> Text:
        if not self.verdict:
            return Text()
        let_through = self.verdict.overridden or (self.approved and stops(self.verdict))
        style = "warning" if let_through else _VERDICT_STYLES.get(self.verdict.verdict, "error")
        return Text(verdict_outcome(self.verdict, approved=self.approved), style)

    def _tail(self, screen: Screen, rows: int) -> list[Text]:
        states = (line.expandtabs(4) for line in output_lines(self.output)[-rows:])
        return [fit(Text(f"  │ {state}", "muted"), screen.width) for state in states if state]


class Feed:
    def __init__(self, screen: Screen) -> None:
        self.shows_thinking = False
        self._screen = screen
        self._markdown = MarkdownStream(screen)
        self._kind = ""
        """What is being written: `text`, `thinking`, or nothing."""
        self._streamed: dict[str, list[str]] = {"text": [], "thinking": []}
        self._last_thought = ""
        self._calls: dict[str, Call] = {}

    @property
    def activity(self) -> str:
        return (
            "thinking" if self._streamed["thinking"] and not self._streamed["text"] else "working"
        )

    def live(self, spinner: str, rows: int) -> list[Text]:
        lines = self._styled(self._markdown.preview(rows))
        for call in self._calls.values():
            if call.where:
                lines += call.running(self._screen, spinner)
        return lines[-rows:]

    def toggle_thinking(self) -> None:
        self.shows_thinking = not self.shows_thinking
        self._end_passage()
        self._screen.say(f"Thinking is {'shown' if self.shows_thinking else 'hidden'}.")
        if under_way := "".join(self._streamed["thinking"]):
            self._write("thinking", under_way)
        elif self._last_thought:
            self._write("thinking", self._last_thought)
            self._end_passage()

    def hear(self, event: events.Event) -> None:
        match event:
            case events.Said(role="user"):
                self._prompt(event.content)
                for image in event.images or ():
                    self._screen.say(f"Image: {image.get('caption')}")
            case events.Streamed(kind="retry"):
                self._end_reply()
            case events.Streamed():
                self._streamed[event.kind].append(event.text)
                self._write(event.kind, event.text)
            case events.Said(role="assistant"):
                self._whole("text", event.content)
            case events.Reasoned():
                self._last_thought = thinking_text(event)
                self._whole("thinking", self._last_thought)
            case events.TurnUsage():
                self._end_reply()
            case events.Changed():
                self._end_reply()
                self._screen.gap()
                self._screen.say("\n".join(changed_lines(event, slash=True)), "none")
            case events.TaskComplete():
                self._complete(event)
            case _:
                self._follow_call(event)
        if said := remark(event):
            self._screen.say(said.text, "warning" if said.is_warning else "muted")

    def _follow_call(self, event: events.Event) -> None:
        match event:
            case events.TaskStart():
                self._calls.clear()  # Those of a task that was killed.
            case events.Called():
                self._end_passage()
                self._calls[event.call_id] = Call(event.name, call_subject(event))
            case events.ToolStarted():
                self._calls[event.call_id] = Call(event.name, event.subject, event.where)
            case events.Verdict() if call := self._calls.get(event.call_id):
                call.verdict = event
            case events.Answered() if call := self._calls.get(event.call_id):
                call.approved |= event.decision != "deny"
            case events.ToolProgress() if call := self._calls.get(event.call_id):
                call.add_output(event.text)
            case events.ToolFinished():
                call = self._calls.pop(event.call_id, Call(event.name, event.subject))
                self._screen.show(call.finished(self._screen, event))
            case events.Returned() if call := self._calls.pop(event.call_id, None):
                self._screen.show(call.returned(self._screen, event.is_error))

    def _prompt(self, text: str) -> None:
        self._end_reply()
        lines = self._screen.wrap(Text(visible(text.strip()), "bold"), Text("> ", "accent"))
        if (more := len(lines) - _PROMPT_LINES) > 1:
            lines[_PROMPT_LINES:] = [Text(f"  … {plural(more, 'more line')}", "muted")]
        self._screen.gap()
        self._screen.show([*lines, Text()])

    def _whole(self, kind: str, text: str) -> None:
        if text.strip() not in "".join(self._streamed[kind]):
            self._end_passage()
            self._write(kind, text)

    def _write(self, kind: str, text: str) -> None:
        if kind == "thinking" and not self.shows_thinking:
            return
        if kind != self._kind:
            if not (text := text.lstrip("\n")):
                return
            self._end_passage()
            self._screen.gap()
            self._kind = kind
        self._screen.show(self._styled(self._markdown.feed(text)))

    def _styled(self, lines: list[Text]) -> list[Text]:
        if self._kind == "thinking":
            for line in lines:
                line.stylize("comment")
        return lines

    def _end_passage(self) -> None:
        if self._kind:
            self._screen.show(self._styled(self._markdown.finish()))
            self._screen.gap()
            self._kind = ""

    def _end_reply(self) -> None:
        self._end_passage()
        self._streamed = {"text": [], "thinking": []}

    def _complete(self, done: events.TaskComplete) -> None:
        self._end_reply()
        self._calls.clear()
        for line in closing_lines(done):
            self._screen.say(line.text, "warning" if line.is_warning else "none")
        if done.subtype == "interrupted":
            self._screen.say("Interrupted. The session goes on.", "warning")
        elif done.error:
            self._screen.say(one_line(done.error, 2_000), "error")
        else:
            self._screen.say(done_line(done))
        self._screen.gap()
