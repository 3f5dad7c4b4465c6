"""The last lines of a task: facts, which stand whatever the model said."""

from cake.agent import events
from cake.core.changes.results import Summary
from cake.presentation.changes import counts_text
from cake.presentation.events import Remark, changed_lines
from cake.text import one_line, plural, some

CHECK_CHANGES = {"changed_tests": "tests", "changed_check": "the check itself"}
"""By their key in a check's record, the changes that could make it pass without the work."""


def closing_lines(done: events.TaskComplete) -> list[Remark]:
    lines = [Remark(_files_line(done.changes))] if done.changes else []
    return lines + (_check_lines(done.check) if done.check else [])


def closing_with_changes(done: events.TaskComplete, changed: events.Changed | None) -> list[Remark]:
    """For a plain stream, where the two would list the changes one after the other."""
    closing = closing_lines(done)
    if not changed:
        return closing
    lines = list(map(Remark, changed_lines(changed)))
    summary = Summary(**changed.summary or {})
    if done.changes and done.changes["total"] and summary.counts and summary.state == "direct":
        return [
            Remark(f"{closing[0].text} ({counts_text(summary.counts)})"),
            *closing[1:],
            *lines[1:],
        ]
    # A summary ends with what to do next.
    return closing + lines if changed.summary else lines + closing


def check_cell(check: events.Json | None) -> str:
    """For a table of tasks."""
    if not (check and check["runs"]):
        return "not run"
    return "passed" if check["passed"] else "failed"


def size_cell(files: int, added: int, removed: int) -> str:
    return f"+{added:,} -{removed:,} in {plural(files, 'file')}" if files else "no change"


def _files_line(changes: events.Json) -> str:
    paths, total = changes["paths"], changes["total"]
    line = f"Files changed: {some(paths, total)}" if total else "No files changed"
    return line + (f"; moved {some(changes['refs'])}" if changes["refs"] else "")


def _check_lines(check: events.Json) -> list[Remark]:
    command, runs = one_line(check["command"], 200), plural(check["runs"], "run")
    if check["passed"]:
        lines = [Remark(f"Check passed: {command} ({runs})")]
    elif check["exit_code"] is None:
        lines = [Remark(f"Check did not pass: {command} ({check['result']})", True)]
    else:
        lines = [Remark(f"Check failed: {command} ({check['result']}; {runs})", True)]
    for key, what in CHECK_CHANGES.items():
        if check[key]:
            lines.append(Remark(f"The run changed {what}: {some(check[key])}", True))
    return lines
