"""Renders events as plain lines on stderr, for runs without the interactive terminal."""

from functools import lru_cache

from cake.agent import events
from cake.cli.terminal import say
from cake.text import one_line, plural


def announce_gaps(walls: events.Json) -> None:
    if not walls["judge"]:
        say("warning: the judge is OFF, so commands run unjudged", "red")
    if walls["backend"] == "none":
        say("warning: the sandbox is OFF, so commands can do all that you can", "red")
    elif walls["access"] == "danger-full-access":
        say("warning: danger-full-access, so only the container confines commands", "red")


class ProgressPrinter:
    def __init__(self) -> None:
        self._remark = ""
        """The assistant's latest words, which are progress only if a call follows them."""
        self._verdicts: dict[str, events.Verdict] = {}

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.TaskStart(sandbox=dict(walls)):
                model = f"{event.model_name}, " if event.model_name else ""
                say(
                    f"cake: {model}{walls['access']}, {walls['mode']} mode,"
                    f" network {walls['network']}, session {event.session_id[:8]}"
                )
                announce_gaps(walls)
            case events.Said(role="assistant"):
                self._remark = event.content.strip()
            case events.Called() if self._remark:
                say(self._remark)
                self._remark = ""
            case events.Verdict():
                self._verdicts[event.call_id] = event
                if event.verdict in ("allow", "warn", "bypassed") or event.overridden:
                    say(f"$ {one_line(event.command, 200)}  [{verdict_words(event)}]")
            case events.ToolProgress(name="Agent"):
                say(f"  | {event.text.rstrip()}")
            case events.ToolFinished():
                self._finished(event)
            case events.Streamed(kind="retry"):
                say(f"retrying: {event.text}", "yellow")
            case events.Compacted():
                say(f"context: old turns {'summarised' if event.summarised else 'dropped'}")
            case events.TaskComplete():
                say(cost_words(event))
            case _:
                show_consequences(event)

    def _finished(self, event: events.ToolFinished) -> None:
        verdict = self._verdicts.pop(event.call_id, None)
        color = "red" if event.is_error else None
        if verdict is None:
            say(
                f"{event.name} {one_line(event.subject, 160)} ({one_line(event.summary, 200)})",
                color,
            )
        elif verdict.verdict in ("block", "unavailable") and not verdict.overridden:
            say(f"$ {one_line(verdict.command, 200)}  [{verdict_words(verdict)}]", color)
        else:
            say(f"  {one_line(event.summary, 200)}", color)


def show_consequences(event: events.Event) -> None:
    """What the user must hear even when progress is not shown."""
    match event:
        case events.Notice():
            say(f"warning: {event.text}", "yellow")
        case events.Connected(allowed=False):
            _warn_once(f"refused a connection to {event.host}:{event.port}: {event.reason}")
        case events.Changed():
            say("\n".join(event.lines))


@lru_cache
def _warn_once(text: str) -> None:
    say(text, "yellow")


def verdict_words(event: events.Verdict) -> str:
    if event.verdict == "bypassed":
        return "not judged"
    word = {"block": "blocked as unsafe", "unavailable": "judge unavailable"}.get(
        event.verdict, event.verdict
    )
    why = f": {one_line(event.message, 400)}" if event.message else ""
    waited = f"in {event.latency_ms / 1000:.2f} s"
    if event.overridden:
        return f"blocked {waited}, but on the allowlist{why}"
    return f"{word} {waited}{why}"


def cost_words(done: events.TaskComplete) -> str:
    words = (
        f"{done.duration_ms / 1000:.1f} s, {plural(done.turn_count, 'turn')},"
        f" {plural(done.usage['total_tokens'], 'token')}"
    )
    if done.judge and done.judge["verdicts"]:
        words += (
            f"; judge: {done.judge['latency_ms'] / 1000:.1f} s,"
            f" {plural(done.judge['verdicts'], 'verdict')},"
            f" {plural(done.judge['usage']['total_tokens'], 'token')}"
        )
    return words
