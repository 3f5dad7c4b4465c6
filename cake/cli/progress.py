"""Renders events as plain lines on stderr, for runs without the interactive terminal."""

from functools import lru_cache
from typing import Protocol

from cake.agent import events
from cake.cli.terminal import say
from cake.presentation.events import changed_lines, done_line, missing_walls, remark, walls_line
from cake.presentation.verdicts import stops, verdict_line
from cake.text import one_line


class Say(Protocol):
    def __call__(self, text: str, color: str | None = None) -> None: ...

    def __hash__(self) -> int: ...


def announce_gaps(walls: events.Json) -> None:
    for warning in missing_walls(walls).values():
        say(f"warning: {warning}", "red")


class ProgressPrinter:
    def __init__(self, say: Say = say) -> None:
        self._say = say
        self._aside = ""
        """The assistant's latest words, which are progress only if a call follows them."""
        self._verdicts: dict[str, events.Verdict] = {}

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.TaskStart(sandbox=dict(walls)):
                model = f"{event.model_name}, " if event.model_name else ""
                limits = walls_line(walls["access"], walls["mode"], walls["network"])
                self._say(f"cake: {model}{limits}, session {event.session_id[:8]}")
                announce_gaps(walls)
            case events.Said(role="assistant"):
                self._aside = event.content.strip()
            case events.Called() if self._aside:
                self._say(self._aside)
                self._aside = ""
            case events.Verdict():
                self._verdicts[event.call_id] = event
                if not stops(event):
                    self._say(_judged_command(event))
            case events.ToolProgress(name="Agent"):
                self._say(f"  | {event.text.rstrip()}")
            case events.ToolFinished():
                self._finished(event)
            case events.TaskComplete():
                self._say(done_line(event))
            case events.Streamed() | events.Compacted() if said := remark(event):
                self._say(said.text, "yellow" if said.is_warning else None)
            case _:
                show_consequences(event, self._say)

    def _finished(self, event: events.ToolFinished) -> None:
        verdict = self._verdicts.pop(event.call_id, None)
        color = "red" if event.is_error else None
        if verdict is None:
            self._say(
                f"{event.name} {one_line(event.subject, 160)} ({one_line(event.summary, 200)})",
                color,
            )
        elif stops(verdict):
            self._say(_judged_command(verdict), color)
        else:
            self._say(f"  {one_line(event.summary, 200)}", color)


def _judged_command(verdict: events.Verdict) -> str:
    return f"$ {one_line(verdict.command, 200)}  [{verdict_line(verdict)}]"


def show_consequences(event: events.Event, say: Say = say) -> None:
    """What the user must hear even when progress is not shown."""
    match event:
        case events.Notice():
            say(f"warning: {event.text}", "yellow")
        case events.Connected() if said := remark(event):
            _warn_once(say, said.text)
        case events.Published() | events.JobState() if said := remark(event):
            say(said.text)
        case events.Changed():
            say("\n".join(changed_lines(event)))


@lru_cache
def _warn_once(say: Say, text: str) -> None:
    say(text, "yellow")
