"""A batch in words: its progress, and its closing table."""

from collections import Counter
from collections.abc import Iterator

from cake.batch.results import TaskResult
from cake.batch.run import Batch
from cake.presentation.closing import CHECK_CHANGES, check_cell, size_cell
from cake.presentation.cost import amount
from cake.text import columns, dollars, one_line, plural, some


def opening_line(batch: Batch, jobs: int) -> str:
    earlier = f"; {len(batch.results):,} finished in an earlier run" if batch.results else ""
    if not batch.todo:
        return f"cake: nothing to do{earlier}"
    at_once = min(jobs, len(batch.todo))
    return f"cake: {plural(len(batch.todo), 'task')} to do, {at_once} at a time{earlier}"


def result_line(batch: Batch, result: TaskResult) -> str:
    facts = f"{_change(result)}, {_cost(result)}, {_time(result.seconds)}"
    line = f"[{len(batch.results)}/{len(batch.tasks)}] {result.id} {result.status} ({facts})"
    return f"{line}: {one_line(result.error, 300)}" if result.error else line


def status_line(batch: Batch) -> str:
    wait = batch.seconds_to_wait()
    limit = f"; rate limit, waiting {_time(wait)}" if wait else ""
    running = f"; running {some(batch.running)}" if batch.running else ""
    return f"{len(batch.results)}/{len(batch.tasks)} done{limit}{running}"


def table_lines(batch: Batch) -> list[str]:
    """What needs a look comes last, where it stays on the screen."""
    results = [batch.results[task.id] for task in batch.tasks if task.id in batch.results]
    rows = [
        [r.id, r.status, _check(r), _change(r), _cost(r), _time(r.seconds), _note(r)]
        for r in sorted(results, key=lambda result: result.status != "passed")
    ]
    heading = ["TASK", "STATUS", "CHECK", "DIFF", "COST", "TIME", "NOTE"]
    return [*(columns([heading, *rows], 2) if rows else ()), _totals(batch)]


def advice_lines(batch: Batch) -> Iterator[str]:
    statuses = Counter(result.status for result in batch.results.values())
    if unfinished := len(batch.tasks) - statuses["passed"] - statuses["failed"]:
        yield f"Run the same command again for {plural(unfinished, 'unfinished task')}."
    if statuses["failed"]:
        yield "A task that failed is tried again if you change its line, or add --retry-failed."


def _totals(batch: Batch) -> str:
    results = batch.results.values()
    statuses = Counter(result.status for result in results)
    counts = [f"{statuses['passed']:,} of {len(batch.tasks):,} passed"]
    for count, words in (
        (statuses["failed"], "failed"),
        (statuses["error"], "ended in an error"),
        (len(batch.tasks) - len(results), "not done"),
    ):
        counts += [f"{count:,} {words}"] if count else []
    costs = [result.cost["total"] for result in results if result.cost]
    cost = "cost unknown" if None in costs else dollars(sum(costs))
    return f"{', '.join(counts)}; {cost}. The results are in {one_line(str(batch.out))}"


def _check(result: TaskResult) -> str:
    return check_cell(result.check) if result.check else "-"


def _change(result: TaskResult) -> str:
    return size_cell(result.files, result.added, result.removed)


def _cost(result: TaskResult) -> str:
    return amount(result.cost or {"total": 0})


def _time(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes else f"{seconds:.1f}s"


def _note(result: TaskResult) -> str:
    check = result.check or {}
    notes = [result.error] if result.error else []
    notes += [f"changed {what}" for key, what in CHECK_CHANGES.items() if check.get(key)]
    return one_line("; ".join([*notes, *result.warnings]), 100)
