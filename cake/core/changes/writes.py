"""A step's writes that are not yet undone, and what taking some of them out of a file leaves."""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from cake.core.changes import lines
from cake.core.changes.git.files import is_noise
from cake.core.changes.results import Note, note, note_about
from cake.core.changes.store.content import Store
from cake.core.changes.store.steps import Author, Step
from cake.core.entries import Change, Entry, is_file, parent

MAX_CACHE_FILES = 5000
"""Looked at in all, so that a prompt which wrote nothing ends quickly."""

Place = tuple[int, int]
"""The index of a call in its step, and of a write in that call."""


class StepWrite(NamedTuple):
    place: Place
    change: Change
    author: Author


class Reversal(NamedTuple):
    """Takes back writes to one path that followed each other with nothing in between."""

    change: Change
    places: tuple[Place, ...] = ()


def not_undone(step: Step, any_author: bool = True) -> list[StepWrite]:
    """Oldest first."""
    taken = {place for undo in step.undos for place in undo.taken}
    return [
        StepWrite((number, index), change, author)
        for number, call in enumerate(step.calls)
        for index, (change, author) in enumerate(call.writes)
        if (number, index) not in taken and (any_author or author != "other")
    ]


def reversals(store: Store, writes: Iterable[StepWrite]) -> dict[str, list[Reversal]]:
    """For each path, newest first."""
    stretches: dict[str, list[list[StepWrite]]] = {}
    for write in writes:
        known = stretches.setdefault(write.change.path, [])
        last = known[-1][-1].change if known else None
        if last and (last.new == write.change.old or store.same(last.new, write.change.old)):
            known[-1].append(write)
        else:
            known.append([write])
    return {
        path: [
            Reversal(
                Change(path, stretch[-1].change.new, stretch[0].change.old),
                tuple(write.place for write in stretch),
            )
            for stretch in reversed(known)
        ]
        for path, known in stretches.items()
    }


def net_changes(
    store: Store, chosen: Iterable[StepWrite], among: Iterable[StepWrite] = ()
) -> list[Change]:
    """From each path without the `chosen` writes, to how the last of `among` left it."""
    ends = {write.change.path: write.change.new for write in among}
    changes = []
    for path, found in reversals(store, chosen).items():
        end = entry = ends.get(path, found[0].change.old)
        for change, _ in found:
            if (carried := carry_over(store, change, entry)) is None:
                # Undo would leave this path, so show the writes as they were made.
                entry, end = found[-1].change.new, found[0].change.old
                break
            entry = carried.new
        if not store.same(entry, end):
            changes.append(Change(path, entry, end))
    return sorted(changes)


def carry_over(store: Store, change: Change, current: Entry | None) -> Change | None:
    """`change` made to `current`, which may hold someone else's edits. None for a conflict."""
    path, old, new = change
    if current == old or store.same(current, old):
        return Change(path, current, new)
    if store.same(current, new) or store.same(old, new):
        return Change(path, current, current)
    both = merged_file(store, change, current)
    return both and Change(path, current, both)


def merged_file(
    store: Store, change: Change, current: Entry | None, *, mark: bool = False
) -> Entry | None:
    """None for a conflict. With `mark`, clashing lines are both kept, between markers."""
    _, old, new = change
    if not (is_file(current) and is_file(new) and (is_file(old) or (mark and old is None))):
        return None
    old_mode = old.mode if old else new.mode
    if len({old_mode, current.mode, new.mode}) == 3 and not mark:
        return None
    mode = current.mode if new.mode == old_mode else new.mode
    if store.same_content(old, current):
        return new._replace(mode=mode)
    if store.same_content(old, new) or store.same_content(current, new):
        return current._replace(mode=mode)
    texts = [store.read(side, lines.MAX_TEXT_BYTES) for side in (old, current, new)]
    if not all(map(lines.is_text, texts)):
        return None
    base, ours, theirs = (text or b"" for text in texts)
    content = lines.merge(base, ours, theirs, mark=mark)
    return None if content is None else current._replace(mode=mode).holding(content)


def written_by(store: Store, steps: Sequence[Step], author: Author) -> list[str]:
    """Shown paths with such a write still in them. A repository is one path."""
    return sorted(
        {
            path
            for step in steps
            for path in shown_paths(
                store, step, [w for w in not_undone(step) if w.author == author]
            )
        }
    )


def shown_paths(store: Store, step: Step, writes: Collection[StepWrite]) -> list[str]:
    """What the writes changed, without git's housekeeping and the folders above other paths."""
    roots = step.roots
    changes = [c for c in net_changes(store, writes) if not is_noise(store, roots, c)]
    parents = {parent(change.path) for change in changes}
    paths = (c.path for c in changes if not (c.is_folder and c.path in parents))
    return sorted({roots.shown(roots.git_dir(path) or path) for path in paths})


def changed_without_copy(step: Step) -> list[str]:
    """The folders that had no room in the snapshot, and have been written since it was taken."""
    folders = () if step.idle else filter(os.path.isdir, step.before.not_kept)
    return [step.roots.shown(f) for f in folders if _is_written_since(f, step.before.taken)]


def changed_caches(step: Step) -> list[str]:
    """Never worth naming, unless they are all that a prompt changed."""
    folders = () if step.idle else step.before.left_out
    most = MAX_CACHE_FILES // max(1, len(folders)) + 1
    return [step.roots.shown(f) for f in folders if _is_written_since(f, step.before.taken, most)]


def _is_written_since(top: str, time_ns: int, most: int | None = None) -> bool:
    paths = (f"{folder}/{name}" for folder, _, files in os.walk(top) for name in (".", *files))
    for path in islice(paths, most):
        with suppress(OSError):
            if os.lstat(path).st_ctime_ns >= time_ns:
                return True
    return False


def caveats(store: Store, steps: Sequence[Step]) -> list[Note]:
    return [
        *([note("interrupted")] if any(step.interrupted for step in steps) else []),
        *note_about("uncertain", written_by(store, steps, "uncertain")),
        *note_about("changed_by_others", written_by(store, steps, "other")),
    ]
