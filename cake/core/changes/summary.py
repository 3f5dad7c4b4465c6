"""What a run says about its changes when it ends."""

from collections import Counter

from cake.core.changes.changeset import ChangeSet
from cake.core.changes.flags import flags_of
from cake.core.changes.results import Summary
from cake.core.entries import is_dir
from cake.text import MAX_NAMED, one_line, plural, some


def summarize(changes: ChangeSet) -> Summary:
    if not changes.count:
        return Summary(0, ())
    if changes.state == "ephemeral":
        return Summary(changes.count, [f"Not kept, since this run is ephemeral: {tally(changes)}."])
    shown, name = changes.roots.shown, changes.session_id[:8]
    staged = changes.state == "staged"
    lines = [f"{'Staged, not yet in the project' if staged else 'Changed'}: {tally(changes)}."]
    if gone := _deleted_uncommitted(changes):
        verb = "Applying would delete" if staged else "Deleted"
        lines.append(f"{verb} {plural(len(gone), 'file')} that no commit holds: {some(gone)}")
    if risky := [shown(change.path) for change in changes.files if flags_of(changes, change)]:
        lines.append(f"Can run code later: {some(risky)}")
    if lost := [shown(c.path) for c in changes.files if c.old and not changes.store.intact(c.old)]:
        lines.append(f"Undo cannot restore the contents of: {some(lost)}")
    # Pasted whole into a shell, the line must not run each of them.
    choices = f"cake apply {name} or cake discard {name}" if staged else f"cake undo {name}"
    lines += [*changes.caveats, f"Next: cake diff {name}, {choices}"]
    return Summary(changes.count, lines)


def tally(changes: ChangeSet) -> str:
    counts = Counter(
        "modified" if change.old and change.new else "deleted" if change.old else "added"
        for change in changes.files
    )
    parts = [
        f"{counts[word]:,} {word}" for word in ("added", "modified", "deleted") if counts[word]
    ]
    for git_dir in changes.git_dirs[:MAX_NAMED]:
        was, stays = (is_dir(view.entry(git_dir)) for view in (changes.before, changes.after))
        word = "updated" if was and stays else "deleted" if was else "created"
        parts.append(f"repository {one_line(changes.roots.shown(git_dir), 80)} {word}")
    return ", ".join(parts)


def _deleted_uncommitted(changes: ChangeSet) -> list[str]:
    deleted = [
        change
        for change in changes.files
        if change.old
        and not is_dir(change.old)
        and (change.new is None or is_dir(change.new))
        and not changes.in_dependency(change.path)
    ]
    if not deleted:
        return []
    from cake.core.changes.git.commits import in_no_commit

    return [changes.roots.shown(change.path) for change in in_no_commit(changes, deleted)]
