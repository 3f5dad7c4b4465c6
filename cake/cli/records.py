"""The output formats: the plain answer, and the two that machines read."""

import json
from pathlib import Path

import click

from cake.agent import events
from cake.cli.terminal import print_text

STREAMED = (
    "task_start",
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "hook_event",
    "task_complete",
)
REPLAYED = (*STREAMED, "session_meta", "prompt_context", "skill_activated")
_STREAMED_EVENTS = tuple(events.RECORD_TYPES[name] for name in STREAMED)


def print_record(record: events.Json) -> None:
    click.echo(json.dumps({name: value for name, value in record.items() if name != "opaque"}))


def stream_event(event: events.Event, **more: object) -> None:
    if isinstance(event, _STREAMED_EVENTS):
        print_record(events.to_record(event) | more)


def print_answer(done: events.TaskComplete) -> None:
    if done.result:
        print_text(done.result.replace("\r\n", "\n"))


def result_record(done: events.TaskComplete, transcript: Path | None, cwd: Path) -> events.Json:
    record = {
        "result": None if done.is_error else done.result,
        "session_id": done.session_id,
        "session_file": transcript and str(transcript),
        "cwd": str(cwd),
        "turns": done.turn_count,
        "elapsed_time": done.duration_ms,
        "usage": done.usage,
        "judge": done.judge,
        "cost": done.cost,
        "changes": done.changes,
        "check": done.check,
    }
    if done.is_error:
        record["error"] = done.error
    if done.subtype in ("cut_off", "limit_exceeded", "check_failed", "stuck"):
        record["subtype"] = done.subtype
    return record
