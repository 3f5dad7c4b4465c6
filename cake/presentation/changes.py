"""What a run changed, and what an apply or an undo did, in words.

With `slash`, advice names slash commands, since shell commands cannot touch an open session.
"""

from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any, Final

from cake.core.changes.apply.transaction import recover_all
from cake.core.changes.results import (
    Attempt,
    ChangeCounts,
    Conflict,
    MixedAuthors,
    Note,
    NoteKind,
    Recovery,
    Revised,
    Revision,
    Summary,
)
from cake.core.changes.review import Review
from cake.errors import CakeError
from cake.text import one_line, plural, some

_NOTES: dict[NoteKind, str] = {
    "deleted_uncommitted": "Deleted {files} that no commit holds: {paths}",
    "would_delete_uncommitted": "Applying would delete {files} that no commit holds: {paths}",
    "runs_code": "Can run code later: {paths}",
    "unrestorable": "Undo cannot restore the contents of: {paths}",
    "interrupted": "The run was cut short, so this may include changes made just after it.",
    "changed_by_others": "Changed while no command ran, so undo needs --any-author: {paths}",
    "shared": "Another cake wrote here; what it did during these commands is included.",
    "merged": "Merged with your edits: {paths}",
    "withheld": "Left as they are, since git or cake would obey them: {paths}",
    "lost": "Could not restore, since no copy was kept: {paths}",
    "not_in_snapshot": "Not in the snapshot, so left as they are: {paths}",
    "changed_meanwhile": "{0} changed meanwhile and stays; the other version is {1}",
    "refused_by_git": "Not in the patch, since git would refuse it: {0}",
    "too_large_for_patch": "Not in the patch, as too large or lost: {0}",
}
_LINGERS = (
    "A process still runs in the background. What it changes before the next prompt is undone "
    "only with --any-author."
)


def summary_lines(summary: Summary, *, slash: bool = False) -> list[str]:
    if summary.error:
        return [f"Cannot list the changes: {summary.error}. Try `cake diff`."]
    if summary.counts is None:
        return []
    counted = _counted(summary.counts)
    if summary.state == "ephemeral":
        return [f"Not kept, since this run is ephemeral: {counted}."]
    diff, apply, discard, undo = (
        _command(name, summary.session, slash) for name in ("diff", "apply", "discard", "undo")
    )
    staged = summary.state == "staged"
    return [
        f"{'Staged, not yet in the project' if staged else 'Changed'}: {counted}.",
        *note_lines(summary.notes),
        # Pasted whole into a shell, the line must not run each of them.
        f"Next: {diff}, {apply} or {discard}" if staged else f"Next: {diff}, {undo}",
        *([_LINGERS] if summary.lingers else []),
    ]


def note_lines(notes: Iterable[Note]) -> list[str]:
    lines = []
    for note in notes:
        kind, paths, total = note["kind"], note["paths"], note["total"]
        listed = some(paths) + (f" and {total - len(paths):,} more" if total > len(paths) else "")
        text = _NOTES[kind].format(*map(one_line, paths), paths=listed, files=plural(total, "file"))
        lines.append(text)
    return lines


def changes_json(
    review: Review, paths: Sequence[str] = (), *, last: bool = False
) -> dict[str, Any]:
    """What `cake diff --json` prints."""
    summary = review.summary(paths, last=last)
    return summary | {"notes": note_lines(summary["notes"])}


def revise(
    review: Review, action: Revision, paths: Sequence[str] = (), *, slash: bool = False
) -> list[str]:
    """Carry out `action`, and say what it did or why it could not."""
    if action == "redo" and paths:
        raise CakeError("redo takes no paths")
    try:
        done: Revised = review.redo() if action == "redo" else getattr(review, action)(paths)
    except Conflict as conflict:
        raise Conflict(conflict.paths, conflict.attempt, _way_out(conflict, slash)) from None
    earlier = _recovery_lines(done.recovery) if done.recovery else []
    return earlier + _revised_lines(done, slash)


def folders_above(declined: Iterable[str]) -> set[str]:
    """A folder stands for all that is in it, so applying it would bring these paths along."""
    return {str(folder) for path in declined for folder in PurePath(path).parents}


def recover() -> list[str]:
    """Finish or roll back each revision that was cut short, and say so."""
    lines = []
    for outcome in recover_all():
        lines += _recovery_lines(outcome) if isinstance(outcome, Recovery) else [str(outcome)]
    return lines


def _revised_lines(done: Revised, slash: bool) -> list[str]:
    if done.counts is None:
        return ["Discarded a damaged overlay."]
    action, session, label = done.attempt
    counted, notes = _counted(done.counts) or "nothing was left to change", note_lines(done.notes)
    match action:
        case "apply":
            undo = _command("undo", session, slash)
            return [f"Applied: {counted}.", *notes, f"`{undo}` takes it back."]
        case "discard":
            return [f"Discarded: {counted}."]
        case "undo":
            redo = "/redo" if slash else "cake undo --redo"
            return [f'Undid "{label}": {counted}.', *notes, f"`{redo}` takes this back."]
        case "redo":
            return [f'Redid "{label}": {counted}.', *notes]


def _recovery_lines(recovery: Recovery) -> list[str]:
    outcome = "Finished" if recovery.finished else "Rolled back"
    head = f"{outcome} an interrupted {recovery.action} in {recovery.workspace}."
    return [head, *note_lines(recovery.notes)]


def _way_out(conflict: Conflict, slash: bool) -> str:
    if isinstance(conflict, MixedAuthors):
        return "They were edited between commands; `cake undo --any-author` reverts both."
    path = "PATH" if slash else "-- PATH"
    match conflict.attempt:
        case Attempt("apply", session):
            diff, discard = _command("diff", session, slash), _command("discard", session, slash)
            return (
                f"Yours are in the project, the staged ones in `{diff}`. Make them agree, or "
                f"drop the staged side with `{discard} {path}`, then apply again."
            )
        case Attempt("undo", session, label):
            diff, undo = _command("diff", session, slash), _command("undo", session, slash)
            return (
                f'This would undo "{label}". Yours are in the project, the earlier ones in '
                f"`{diff}`. Undo other paths with `{undo} {path}`, or put yours back as the run "
                "left them."
            )
        case Attempt("redo", _, label):
            return f'This would redo "{label}". To do so, move your versions aside first.'
    return ""


def _command(name: str, session: str, slash: bool) -> str:
    return f"/{name}" if slash else f"cake {name} {session[:8]}"


def _counted(counts: ChangeCounts) -> str:
    words: Final = "added", "modified", "deleted"
    parts = [f"{counts[word]:,} {word}" for word in words if counts[word]]
    for name, fate in counts["repositories"].items():
        parts.append(f"repository {one_line(name, 80)} {fate}")
    return ", ".join(parts)
