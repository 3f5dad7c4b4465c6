"""Decides what happens inside a git directory that both the run and the user have used."""

import os
import re
import stat
import time
from collections.abc import Collection

from cake.core.changes.git import files as gitfiles
from cake.core.changes.git import index as gitindex
from cake.core.changes.git.files import is_index, is_object
from cake.core.changes.lines import MAX_TEXT_BYTES
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Store
from cake.core.changes.store.snapshot import EMPTY, View, compare
from cake.core.entries import Change, Entry, basename, is_dir, is_file

# Each git command overwrites these, and no later one depends on them.
_SCRATCH = frozenset({"COMMIT_EDITMSG", "ORIG_HEAD", "FETCH_HEAD", "AUTO_MERGE", "gc.log"})


def is_dispensable(inner: str) -> bool:
    """Whether the user's version may simply stay when both sides changed it."""
    return is_object(inner) or inner == "info/refs" or _is_log(inner) or basename(inner) in _SCRATCH


def merge(store: Store, inner: str, change: Change, current: Entry | None) -> bytes | None:
    sides = change.old, current, change.new
    if is_index(inner) and all(map(is_file, sides)):
        return gitindex.merge(*(store.read(side, gitindex.MAX_INDEX_BYTES) for side in sides))[0]
    if _is_log(inner) and is_file(current) and is_file(change.new):
        base, ours, theirs = (store.read(side, MAX_TEXT_BYTES) or b"" for side in sides)
        if ours and theirs.startswith(base):
            return ours + theirs[len(base) :]
    return None


class UserActivity:
    """What the user has done to each repository since the host was as `base` shows it."""

    def __init__(self, store: Store, roots: Roots, base: View) -> None:
        self._store, self._roots, self._base = store, roots, base
        self._live = View(store, EMPTY, {})
        self._used: dict[str, bool] = {}

    def may_need_objects(self, git_dir: str) -> bool:
        """New commits and staged files can rest on any object, so none may then be removed."""
        if git_dir not in self._used:
            self._used[git_dir] = self._has_changed(git_dir)
        return self._used[git_dir]

    def _has_changed(self, git_dir: str) -> bool:
        store = self._store
        then, now = store.listing(self._base.kept(git_dir)), store.disk.listing(git_dir)
        names = (then.keys() | now.keys()) - {"objects"}
        tops = (Change(f"{git_dir}/{name}", then.get(name), now.get(name)) for name in names)
        paths = {change.path for change in compare(store, tops)}
        paths.update(path for path in self._base.on_top if path.startswith(git_dir + "/"))
        for path in paths:
            if is_dispensable(path[len(git_dir) + 1 :]):
                continue
            change = Change(path, self._base.entry(path), self._live.entry(path))
            if not (
                store.same(change.old, change.new)
                or is_dir(change.old or change.new)
                or gitfiles.is_noise(store, self._roots, change)
            ):
                return True
        return False


def _is_log(inner: str) -> bool:
    # The stash's log is the only record of its older entries.
    first = inner.startswith("logs/") or (not inner.startswith("refs/") and "/logs/" in inner)
    return first and not inner.endswith("logs/refs/stash")


def is_ref(roots: Roots, path: str) -> bool:
    """Whether `reconcile_refs` has the last word on this file."""
    name = gitfiles.ref_at(roots, path)[1]
    return name.startswith(("refs/", "packed-refs")) and not name.endswith(".lock")


def reconcile_refs(
    roots: Roots, changes: Collection[Change], base: View, effects: dict[str, Change]
) -> list[str]:
    """Amend `effects` so that each ref ends as its one mover left it. Returns the conflicts.

    Refs are compared by value, since `git gc` moves them from file to file.
    """
    live, conflicts = View(base.store, EMPTY, {}), []
    target = base.under({path: new for path, _, new in changes})
    planned = live.under({path: new for path, _, new in effects.values()})
    for git_dir, names in gitfiles.refs_in(roots, changes).items():
        values = [gitfiles.Refs(view, git_dir) for view in (base, target, live, planned)]
        dropped = []
        for name in names | values[0].repacked_in(values[1]):
            if not is_ref(roots, path := f"{git_dir}/{name}"):
                continue
            old, new, now, result = (refs[name] for refs in values)
            wanted = now if old == new else new
            if now not in (old, wanted):
                conflicts.append(path)
            elif result == wanted:
                continue
            elif not wanted and name in values[3].packed:
                dropped.append(name)
            elif is_dir(current := live.entry(path)):
                conflicts.append(path)
            elif gitfiles.is_object_id(wanted):
                file = Entry(stat.S_IFREG | 0o644, 0, time.time_ns(), 0, 0, -1, -1, None)
                effects[path] = Change(path, current, file.holding(f"{wanted}\n".encode()))
        # Even unchanged it is an effect, or taking this back would misread a ref without a file.
        path = f"{git_dir}/packed-refs"
        packed = planned.entry(path)
        if packed and dropped:
            either = b"|".join(re.escape(os.fsencode(name)) for name in dropped)
            text = planned.read(path, gitfiles.MAX_PACKED_REFS_BYTES)
            packed = packed.holding(re.sub(rb"(?m)^\w+ (%s)\n(\^.*\n)?" % either, b"", text))
        if is_dir(planned.entry(git_dir)):
            effects[path] = Change(path, live.entry(path), packed)
    return conflicts
