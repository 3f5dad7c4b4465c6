"""Turns events into lines: final ones for the scrollback, and those still changing."""

from rich.text import Text

from cake.agent import events
from cake.presentation.events import changed_lines
from cake.text import one_line, plural, visible
from cake.tui.calls import Call
from cake.tui.markdown import MarkdownStream
from cake.tui.screen import Screen

_PROMPT_LINES = 12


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
            case events.Streamed(kind="retry"):
                self._end_reply()
                self._screen.say(f"The reply starts again: {event.text}", "warning")
            case events.Streamed():
                self._streamed[event.kind].append(event.text)
                self._write(event.kind, event.text)
            case events.Said(role="assistant"):
                self._whole("text", event.content)
            case events.Reasoned():
                self._last_thought = "\n".join(part.get("text", "") for part in event.summary or [])
                self._whole("thinking", self._last_thought)
            case events.TurnUsage():
                self._end_reply()
            case events.Connected(allowed=False):
                where = f"{event.host}:{event.port}"
                self._screen.say(f"Refused a connection to {where}: {event.reason}", "warning")
            case events.SkillActivated():
                self._screen.say(f"Using the skill {event.name}.")
            case events.Compacted():
                fate = "summarised" if event.summarised else "dropped"
                self._screen.say(f"Earlier turns were {fate} to make room.")
            case events.Notice():
                self._screen.say(event.text, "warning")
            case events.Changed():
                self._end_reply()
                self._screen.gap()
                self._screen.say("\n".join(changed_lines(event, slash=True)), "none")
            case events.TaskComplete():
                self._complete(event)
            case _:
                self._follow_call(event)

    def _follow_call(self, event: events.Event) -> None:
        match event:
            case events.TaskStart():
                self._calls.clear()  # Those of a task that was killed.
            case events.Called():
                self._end_passage()
                self._calls[event.call_id] = Call.announced(event)
            case events.ToolStarted():
                self._calls[event.call_id] = Call(event.name, event.subject, event.where)
            case events.Verdict() if call := self._calls.get(event.call_id):
                call.verdict = event
            case events.Answered() if call := self._calls.get(event.call_id):
                call.approved |= event.decision != "deny"
            case events.ToolProgress() if call := self._calls.get(event.call_id):
                call.hear(event.text)
            case events.ToolFinished():
                call = self._calls.pop(event.call_id, Call(event.name, event.subject))
                call.where = event.where
                lines = call.finished(self._screen, event.summary, event.is_error, event.diff)
                self._screen.show(lines)
            # Only a stored or an interrupted call is still here when its result comes.
            case events.Returned() if call := self._calls.pop(event.call_id, None):
                summary = "stopped" if call.where else "failed" if event.is_error else ""
                self._screen.show(call.finished(self._screen, summary, event.is_error))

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
        if done.subtype == "interrupted":
            self._screen.say("Interrupted. The session goes on.", "warning")
        elif done.error:
            self._screen.say(one_line(done.error, 2_000), "error")
        else:
            tokens = plural(done.usage.get("total_tokens", 0), "token")
            self._screen.say(f"Done in {done.duration_ms / 1000:.1f} s, {tokens}.")
        self._screen.gap()
