"""The last lines of a task: facts, which stand whatever the model said."""

from cake.agent import events
from cake.presentation.events import Remark
from cake.text import MAX_NAMED, one_line, plural, some


def closing_lines(done: events.TaskComplete) -> list[Remark]:
    lines = [Remark(_files_line(done.changes))] if done.changes else []
    return lines + (_check_lines(done.check) if done.check else [])


def check_cell(check: events.Json | None) -> str:
    """For a table of tasks."""
    if not (check and check["runs"]):
        return "not run"
    return "passed" if check["passed"] else "failed"


def size_cell(files: int, added: int, removed: int) -> str:
    return f"+{added:,} -{removed:,} in {plural(files, 'file')}" if files else "no change"


def _files_line(changes: events.Json) -> str:
    named, total = changes["paths"][:MAX_NAMED], changes["total"]
    rest = f" and {total - len(named):,} more" if total > len(named) else ""
    line = f"Files changed: {some(named)}{rest}" if total else "No files changed"
    return line + (f"; moved {some(changes['refs'])}" if changes["refs"] else "")


def _check_lines(check: events.Json) -> list[Remark]:
    command, runs = one_line(check["command"], 200), plural(check["runs"], "run")
    if check["passed"]:
        lines = [Remark(f"Check passed: {command} ({runs})")]
    elif check["exit_code"] is None:
        lines = [Remark(f"Check did not pass: {command} ({check['result']})", True)]
    else:
        lines = [Remark(f"Check failed: {command} ({check['result']}; {runs})", True)]
    for key, what in (("changed_tests", "tests"), ("changed_check", "the check itself")):
        if check[key]:
            lines.append(Remark(f"The run changed {what}: {some(check[key])}", True))
    return lines
