"""Events in words, for every front end."""

import json
import re
from typing import NamedTuple

from cake.agent import events
from cake.core.changes.results import Summary
from cake.presentation.changes import summary_lines
from cake.presentation.cost import amount
from cake.presentation.wall_notes import to_the_user
from cake.text import authority, one_line, plural, visible

_SUBJECT_KEYS = ("command", "pattern", "path", "url", "task", "text")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")


class Remark(NamedTuple):
    text: str
    is_warning: bool = False


def remark(event: events.Event) -> Remark | None:
    """The sentence for an event that needs no more than one."""
    match event:
        case events.Notice():
            return Remark(event.text, True)
        case events.Streamed(kind="retry"):
            return Remark(f"The reply failed, retrying: {event.text}", True)
        case events.Connected(allowed=False):
            where = authority(event.host, event.port) if event.port else event.host
            reason = to_the_user(event.reason)
            return Remark(f"The sandbox refused a connection to {where}: {reason}", True)
        case events.Published():
            return Remark(f"The server on the sandbox's port {event.port} is at {event.url}")
        case events.JobState():
            job = f"Job {event.id} ({one_line(event.command, 80)})"
            if event.state == "running":
                return Remark(f"{job} goes on until the session closes; /jobs shows or stops it.")
            return Remark(f"{job}: {one_line(event.state)}", event.state != "exit 0")
        case events.SkillActivated():
            return Remark(f"Using the skill {event.name}.")
        case events.Compacted():
            fate = "summarised" if event.summarised else "dropped"
            return Remark(f"Earlier turns were {fate} to make room.")
        case events.Unsent():
            return Remark(f'"{one_line(event.content, 60)}" was not sent: {event.reason}', True)
        case events.PlanMode(on=True):
            return Remark("Plan mode is on: the project is read-only until you accept a plan.")
        case events.PlanMode():
            return Remark("Plan mode is off.")
        case events.Rewound():
            return Remark(f'The conversation went back to before "{event.label}".')
    return None


def thinking_text(event: events.Reasoned) -> str:
    return "\n".join(part.get("text", "") for part in event.summary or ())


def call_arguments(call: events.Called) -> events.Json:
    try:
        return dict(json.loads(call.arguments))
    except (ValueError, TypeError, RecursionError):
        return {}


def call_subject(call: events.Called) -> str:
    """For a call that has not started, or a stored one."""
    arguments = call_arguments(call)
    return next((str(arguments[key]) for key in _SUBJECT_KEYS if key in arguments), call.arguments)


def output_lines(output: str) -> list[str]:
    lines = _COLOUR_CODE.sub("", output).rstrip().split("\n")
    # A progress bar redraws itself after a carriage return; its last state is what counts.
    return [visible(line.rstrip("\r").rpartition("\r")[2]) for line in lines]


def walls_line(access: str, mode: str, network: str) -> str:
    return f"{access}, {mode} mode, network {network}"


def missing_walls(walls: events.Json) -> dict[str, str]:
    """A short label and a warning for each protection that is off."""
    missing = {}
    if not walls["judge"]:
        missing["JUDGE OFF"] = "the judge is OFF, so commands run unjudged"
    if walls.get("backend") == "none":
        missing["NO SANDBOX"] = "the sandbox is OFF, so commands can do all that you can"
    elif walls["access"] == "danger-full-access":
        missing["NO SANDBOX"] = "danger-full-access, so only the container confines commands"
    return missing


def done_line(done: events.TaskComplete) -> str:
    """What a task took, and the judge's share of it."""
    line = (
        f"{'Stopped after' if done.is_error else 'Done in'} {done.duration_ms / 1000:.1f} s,"
        f" {plural(done.turn_count, 'turn')}, {plural(done.usage.get('total_tokens', 0), 'token')}"
    )
    if done.cost:
        line += f", {amount(done.cost)}{' in all' if done.cost.get('judge') else ''}"
    if done.judge and done.judge["verdicts"]:
        line += (
            f"; judge: {done.judge['latency_ms'] / 1000:.1f} s,"
            f" {plural(done.judge['verdicts'], 'verdict')},"
            f" {plural(done.judge['usage']['total_tokens'], 'token')}"
        )
        if done.cost:
            line += f", {amount(done.cost, 'judge')}"
    return line


def changed_lines(event: events.Changed, *, slash: bool = False) -> list[str]:
    return summary_lines(Summary(**event.summary), slash=slash) if event.summary else event.lines
