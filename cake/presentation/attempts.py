"""The table of attempts, and what to do next."""

from cake.agent.attempts import Attempts, TaskAttempt
from cake.presentation.closing import check_cell, size_cell
from cake.presentation.cost import amount
from cake.text import columns, one_line, plural, some


def table(attempts: Attempts) -> list[str]:
    """A heading, then a line for each attempt."""
    rows = [("#", "SESSION", "MODEL", "CHECK", "DIFF", "COST", "RESULT")]
    for each in attempts.all:
        work, cost = each.work, each.done and each.done.cost
        rows.append(
            (
                str(each.number),
                (each.session_id or "-")[:8],
                each.model or "-",
                check_cell(each.done and each.done.check),
                size_cell(work.files, work.added, work.removed) if work else "-",
                amount(cost) if cost else "-",
                one_line(reason(each), 100),
            )
        )
    return columns(rows, 2)


def reason(each: TaskAttempt) -> str:
    match each.standing:
        case "won":
            return "winner"
        case "larger":
            return "a larger change"
        case "tied":
            return "as small, but a later attempt"
        case "no_change":
            return "changed nothing"
        case "changed_tests" if each.work:
            return f"changed tests: {some(each.work.changed_tests)}"
        case "changed_check" if each.work:
            return f"changed the check: {some(each.work.changed_check)}"
        case "not_started":
            return f"did not start: {each.error}"
    if each.error or not each.done:
        return str(each.error)
    if each.done.subtype == "check_failed" and each.done.check:
        return f"the check: {each.done.check['result']}"
    return f"reached {each.done.limit}" if each.done.limit else each.done.error or ""


def others_line(attempts: Attempts) -> str | None:
    staged = [each for each in attempts.all if each.changed and each is not attempts.winner]
    if not staged:
        return None
    counted = plural(len(staged), "other attempt" if attempts.winner else "attempt")
    return (
        f"Still staged: {counted}. Give a session to `cake diff`, `cake apply` or `cake discard`,"
        " or drop them all with `cake discard --attempts`."
    )
