"""What a run changed, and what an apply or an undo did, in words.

With `slash`, advice names slash commands, since shell commands cannot touch an open session.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any, Final

from cake.core.changes.apply.transaction import recover_all
from cake.core.changes.results import (
    ChangeCounts,
    Conflict,
    Note,
    NoteKind,
    PathStatus,
    Recovery,
    Revised,
    Revision,
    Stopped,
    Summary,
    fold_paths,
)
from cake.core.changes.review import Review
from cake.errors import CakeError
from cake.text import one_line, plural, some

LETTERS = {"added": "A", "deleted": "D", "modified": "M", "mode": "M", "type": "T"}
MAX_LISTED = 40

_NOTES: dict[NoteKind, str] = {
    "deleted_uncommitted": "Deleted {files} that no commit holds: {paths}",
    "would_delete_uncommitted": "Applying would delete {files} that no commit holds: {paths}",
    "runs_code": "Can run code later: {paths}",
    "unrestorable": "Undo cannot restore the contents of: {paths}",
    "interrupted": "The run was cut short, so this may include changes made just after it.",
    "changed_by_others": "Changed by someone else, so undo needs --any-author: {paths}",
    "uncertain": "May be yours, and undo would take them (`{redo}` brings one back): {paths}",
    "took_uncertain": "May have been yours (`{redo}` brings one back): {paths}",
    "maybe_the_users": "Left as they are, since the user may have written them: {paths}",
    "marked": "Both versions are in the file, between <<<<<<< and >>>>>>> lines: {paths}",
    "set_aside": "{0} had changed since; the other version is {1}",
    "conflict": "Left as they are, since they have changed since: {paths}",
    "built_on": "Left as they are, since you have built on them: {paths}",
    "no_room": "Left as they are, since no copy could be made to bring them back: {paths}",
    "open": "Left as they are, since a program has them open for writing: {paths}",
    "merged": "Merged with your edits: {paths}",
    "withheld": "Left as they are, since git or cake would obey them: {paths}",
    "without_set_id": "Applied without set-user-id and set-group-id bits: {paths}",
    "lost": "Could not restore, since no sound copy was kept: {paths}",
    "changed_meanwhile": "{0} changed meanwhile and stays; the other version is {1}",
    "refused_by_git": "Not in the patch, since git would refuse it: {0}",
    "too_large_for_patch": "Not in the patch, as too large or lost: {0}",
}
_LINGERS = (
    "A process still runs in the background. What it changes before the next prompt is undone "
    "only with --any-author."
)


class Incomplete(Conflict):
    """An undo or a redo left `paths`, and did the rest. The message is its whole report."""

    def __init__(self, report: str, paths: Sequence[str] = ()) -> None:
        super().__init__(paths)
        self.args = (report,)


def summary_lines(summary: Summary, *, slash: bool = False) -> list[str]:
    if summary.error:
        return [f"Cannot list the changes: {summary.error}. Try `cake diff`."]
    if summary.counts is None:
        return []
    counted = counts_text(summary.counts)
    if summary.state == "ephemeral":
        return [f"Not kept, since this run is ephemeral: {counted}."]
    diff, apply, discard, undo = (
        _command(name, summary.session, slash) for name in ("diff", "apply", "discard", "undo")
    )
    staged = summary.state == "staged"
    return [
        f"{'Staged, not yet in the project' if staged else 'Changed'}: {counted}.",
        *note_lines(summary.notes, slash=slash),
        # Pasted whole into a shell, the line must not run each of them.
        f"Next: {diff}, {apply} or {discard}" if staged else f"Next: {diff}, {undo}",
        *([_LINGERS] if summary.lingers else []),
    ]


def note_lines(notes: Iterable[Note], *, slash: bool = False) -> list[str]:
    lines = []
    for note in notes:
        kind, paths, total = note["kind"], note["paths"], note["total"]
        listed = some(paths, total)
        fields = {"paths": listed, "files": plural(total, "file"), "redo": _redo_path(slash)}
        lines.append(_NOTES[kind].format(*map(one_line, paths), **fields))
    return lines


def changes_json(
    review: Review, paths: Sequence[str] = (), *, last: bool = False
) -> dict[str, Any]:
    """What `cake diff --json` prints."""
    summary = review.summary(paths, last=last)
    return summary | {"notes": note_lines(summary["notes"])}


def revise(
    review: Review,
    action: Revision,
    paths: Sequence[str] = (),
    *,
    slash: bool = False,
    commands: int | None = None,
) -> list[str]:
    """Carry out `action`, and say what it did or why it could not."""
    if commands is not None and action != "undo":
        raise CakeError(f"{action} takes no number of commands")
    try:
        done = review.undo(paths, commands) if action == "undo" else getattr(review, action)(paths)
    except Conflict as conflict:
        raise Conflict(conflict.paths, conflict.attempt, _way_out(conflict, slash)) from None
    except Stopped as stop:
        raise CakeError(_why_stopped(stop, slash)) from stop
    return complete_lines(done, slash=slash)


def complete_lines(done: Revised, *, slash: bool = False) -> list[str]:
    """The report, which is raised if something was left."""
    lines = revised_lines(done, slash=slash)
    if not done.is_complete:
        paths = [path for part in (done, *done.earlier) for path in part.left_paths]
        raise Incomplete("\n".join([f"the {done.attempt.action} is not complete.", *lines]), paths)
    return lines


def undo_arguments(words: Sequence[str]) -> tuple[list[str], int | None]:
    """The paths and the number in `/undo [--commands N] [PATH...]`."""
    if not words or words[0] != "--commands":
        return list(words), None
    if not (words[1:] and words[1].isdecimal() and len(words[1]) < 10):
        raise CakeError("--commands needs a number, as in `/undo --commands 2`")
    return list(words[2:]), int(words[1])


def folders_above(declined: Iterable[str]) -> set[str]:
    """A folder stands for all that is in it, so applying it would bring these paths along."""
    return {str(folder) for path in declined for folder in PurePath(path).parents}


def recover() -> list[str]:
    """Finish or roll back each revision that was cut short, and say so."""
    lines = []
    for outcome in recover_all():
        lines += _recovery_lines(outcome) if isinstance(outcome, Recovery) else [str(outcome)]
    return lines


def revised_lines(done: Revised, *, slash: bool = False) -> list[str]:
    lines = _recovery_lines(done.recovery) if done.recovery else []
    action, session, _ = done.attempt
    parts = [done, *done.earlier]
    for part in parts:
        lines += outcome_lines(part, slash=slash)
    changed = any(part.counts and counts_text(part.counts) for part in parts)
    if action == "apply":
        lines.append(f"`{_command('undo', session, slash)}` takes it back.")
    if not done.is_complete:
        lines.append(_what_next(action, {n["kind"] for part in parts for n in part.left}, slash))
    if action == "undo" and changed:
        redo = "/redo" if slash else "cake undo --redo"
        whole = "takes this back, a prompt at a time" if done.earlier else "takes this back"
        lines.append(f"`{redo}` {whole}, and `{_redo_path(slash)}` one path.")
    return lines


def outcome_lines(done: Revised, *, slash: bool = False) -> list[str]:
    """What happened to one prompt's changes, without advice."""
    if done.counts is None:
        return ["Discarded a damaged overlay."]
    action, _, label = done.attempt
    counted = counts_text(done.counts)
    heads = {
        "apply": "Applied",
        "discard": "Discarded",
        "undo": f'Undid "{label}"' if label else "Undid",
        "redo": f'Redid "{label}"',
    }
    head = f"{heads[action]}: {counted or 'nothing was left to change'}."
    if done.left and not counted:
        head = f'Could not {action} "{label}".'
    notes = note_lines([*done.notes, *done.left], slash=slash)
    return [head, *_path_lines(done.paths, action), *notes]


def _path_lines(rows: Sequence[PathStatus], action: Revision) -> list[str]:
    named = {row.path: row for row in rows}
    files = [row.path for row in rows if row.status != "ref"]
    folded = [path for path, _ in fold_paths(files, MAX_LISTED)]
    folders = {path for path in folded if path not in named}
    inside: dict[str, Counter[str]] = {folder: Counter() for folder in folders}
    for row in rows if folders else ():
        above = (f"{folder}/" for folder in PurePath(row.path).parents)
        if folder := next((folder for folder in above if folder in folders), None):
            inside[folder][_letter(row)] += row.files
    lines = []
    for path in folded[:MAX_LISTED]:
        if letters := inside.get(path):
            letter, source = next(iter(letters)) if len(letters) == 1 else "M", ""
            count = letters.total()
        else:
            letter, source, count = _letter(named[path]), named[path].old_path, named[path].files
        name = " -> ".join(one_line(each, 200) for each in (source, path) if each)
        lines.append(f"  {letter} {name}{f' ({count:,} files)' if count > 1 else ''}")
    if len(folded) > MAX_LISTED:
        lines.append(f"  and {len(folded) - MAX_LISTED:,} more")
    if refs := [row.path for row in rows if row.status == "ref"]:
        lines.append(f"  Moved {some(refs)}")
    if action == "undo" and any(ref.startswith("refs/remotes/") for ref in refs):
        lines.append("Undo does not reach a remote, so anything that was pushed is still there.")
    if len(folded) > MAX_LISTED or folders or any(row.files > 1 for row in rows):
        flag = "--undone" if action == "undo" else "--last"
        lines.append(f"`cake diff {flag} --name-status` has the full list.")
    return lines


def _letter(row: PathStatus) -> str:
    return LETTERS.get(row.status, "R")


def _what_next(action: Revision, reasons: set[NoteKind], slash: bool) -> str:
    advice = ["Close the program, then try again."] if "open" in reasons else []
    if action == "redo":
        if "conflict" in reasons:
            advice.append(f"`{_redo_path(slash)}` brings a file back and keeps your edit too.")
        return " ".join(advice) or "The rest was done."
    if "conflict" in reasons:
        diff = "/diff" if slash else "cake diff"
        advice.append(f"`{diff}` shows what is left; take it out by hand, or move your edit aside.")
    return " ".join([*advice, f"What was left can be undone later; {_further(slash)}."])


def _why_stopped(stop: Stopped, slash: bool) -> str:
    if stop.damage:
        return f"{stop}\nThat was the latest prompt; {_further(slash)}."
    return (
        f'nothing was undone: all that changed during "{stop.label}" seems to be someone else\'s: '
        f"{some(stop.others)}\n`cake undo --any-author` reverts that, and {_further(slash)}."
    )


def _further(slash: bool) -> str:
    return f"`{'/rewind' if slash else 'cake undo --skip'}` goes further back"


def _redo_path(slash: bool) -> str:
    return "/redo PATH" if slash else "cake undo --redo -- PATH"


def _recovery_lines(recovery: Recovery) -> list[str]:
    outcome = "Finished" if recovery.finished else "Rolled back"
    head = f"{outcome} an interrupted {recovery.action} in {recovery.workspace}."
    return [head, *note_lines(recovery.notes)]


def _way_out(conflict: Conflict, slash: bool) -> str:
    session = conflict.attempt.session if conflict.attempt else ""
    diff, discard = _command("diff", session, slash), _command("discard", session, slash)
    return (
        f"Yours are in the project, the staged ones in `{diff}`. Make them agree, or drop the "
        f"staged side with `{discard} {'PATH' if slash else '-- PATH'}`, then apply again."
    )


def _command(name: str, session: str, slash: bool) -> str:
    return f"/{name}" if slash else f"cake {name} {session[:8]}"


def counts_text(counts: ChangeCounts) -> str:
    words: Final = "added", "modified", "deleted", "renamed"
    parts = [f"{number:,} {word}" for word in words if (number := counts.get(word))]
    for name, fate in counts["repositories"].items():
        parts.append(f"repository {one_line(name, 80)} {fate}")
    return ", ".join(parts)
