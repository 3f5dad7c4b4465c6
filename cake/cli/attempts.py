"""`cake --attempts N --until CMD "task"`: its progress, its table and its exit status."""

import time
from collections.abc import Sequence
from functools import cache, partial

from cake.agent import events
from cake.agent.attachments import attach
from cake.agent.attempts import Attempts, TaskAttempt
from cake.agent.resources import Operator
from cake.cli.progress import ProgressPrinter, announce_gaps
from cake.cli.records import print_answer, print_record, result_record, stream_event
from cake.cli.terminal import confirmer, say
from cake.config.options import Options
from cake.config.project import find_project
from cake.core.changes.review import Review
from cake.core.concurrency import allow_descriptors
from cake.errors import INTERRUPTED, CakeError, LimitError
from cake.presentation import attempts as words
from cake.presentation.changes import revise
from cake.presentation.closing import closing_lines
from cake.presentation.cost import amount
from cake.presentation.events import changed_lines


async def run_attempts(
    prompt: str,
    images: Sequence[str],
    options: Options,
    output_format: str,
    count: int,
    models: Sequence[str],
) -> int:
    started, project = time.monotonic(), find_project()
    allow_descriptors(count + 1)
    attempts = Attempts(project, options, count, models)
    attached = [attach(image, project.root) for image in images]
    progress = _Progress(count, streams=output_format == "stream-json")
    await attempts.run(prompt, attached, Operator(say, confirmer()), progress)

    heading, *rows = words.table(attempts)
    say(f"\n{heading}")
    for each, row in zip(attempts.all, rows, strict=True):
        say(row, "green" if each is attempts.winner else None)
    seconds, cost = time.monotonic() - started, attempts.ledger.cost_since(0)
    say(f"In all: {seconds:.1f} s, {amount(cost)}\n")
    error, status = None, 0
    try:
        _conclude(attempts, options.apply_on_success, prints_answer=output_format == "text")
    except CakeError as failure:
        error, status = str(failure), failure.exit_code
    if attempts.interrupted:
        error, status = "interrupted", INTERRUPTED
    if line := words.others_line(attempts):
        say(line)
    if error:
        say(f"cake: {error}", "red")
    if output_format != "text":
        record = _record(attempts, error) | {"cost": cost, "elapsed_time": round(seconds * 1000)}
        if output_format == "stream-json":
            record = {"type": "attempts_complete", "timestamp": events.now(), **record}
        print_record(record)
    return status


def _conclude(attempts: Attempts, apply: bool, *, prints_answer: bool) -> None:
    winner = attempts.winner
    if not (winner and winner.done):
        message = "no attempt won, so the project is unchanged"
        if limit := next((e.done.limit for e in attempts.all if e.done and e.done.limit), None):
            raise LimitError(limit, f"{message}; {limit} was reached")
        raise CakeError(message)
    if prints_answer:
        print_answer(winner.done)
    say(f"Attempt {winner.number} won.")
    for line in closing_lines(winner.done):
        if not line.is_warning:  # The table has ruled on tests, and allows new ones.
            say(line.text)
    if apply and not attempts.interrupted:
        say("\n".join(revise(Review(attempts.project, winner.session_id), "apply")))
    elif winner.changed:
        say("\n".join(changed_lines(winner.changed)))


def _record(attempts: Attempts, error: str | None) -> events.Json:
    """The winner's record, as a single run would print it, with a row for each attempt."""
    cwd, winner = attempts.project.cwd, attempts.winner

    def own(each: TaskAttempt | None) -> events.Json:
        if each and each.done:
            return result_record(each.done, each.transcript, cwd)
        return {"result": None, "session_id": None, "cwd": str(cwd)}

    rows = [
        {
            "attempt": each.number,
            "model": each.model,
            "standing": each.standing,
            "reason": words.reason(each),
            "diff": each.work
            and {key: getattr(each.work, key) for key in ("files", "added", "removed")},
            **own(each),
        }
        for each in attempts.all
    ]
    failure = {"result": None, "error": error} if error else {}
    return own(winner) | failure | {"winner": winner and winner.number, "attempts": rows}


class _Progress:
    """A single run's progress, with the attempt's number before each line."""

    def __init__(self, count: int, *, streams: bool) -> None:
        self._count, self._streams = count, streams
        self._printer = cache(lambda number: ProgressPrinter(partial(self._say, number)))
        self._ended = 0
        self._has_begun = False

    def __call__(self, each: TaskAttempt, event: events.Event) -> None:
        if self._streams:
            stream_event(event, attempt=each.number)
        match event:
            case events.TaskStart(sandbox=dict(walls)):
                if not self._has_begun:
                    self._has_begun = True
                    announce_gaps(walls)
                self._say(each.number, f"{event.model_name}, session {event.session_id[:8]}")
            case events.Changed():
                pass  # Only the winner's is worth acting on.
            case _:
                self._printer(each.number)(event)
        if isinstance(event, events.TaskComplete):
            self._ended += 1
            ending = event.error or "the check passed"
            tally = f"({self._ended} of {self._count} ended)"
            self._say(each.number, f"{ending} {tally}", "red" if event.is_error else "green")

    def _say(self, number: int, text: str, color: str | None = None) -> None:
        label = f"[{number:>{len(str(self._count))}}]"
        say("\n".join(f"{label} {line}" for line in text.split("\n")), color)
