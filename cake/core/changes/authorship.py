"""Tells what others change during a prompt from what the run changes.

The kernel says what was written, not by whom. So a change is someone else's only if it came while
nothing of the session could write, and every doubt makes it the run's.
"""

import os
from collections.abc import Iterator
from itertools import chain, islice

from cake.core.changes.apply.plan import merged
from cake.core.changes.git.files import is_index, is_noise, is_object
from cake.core.changes.git.merge import is_dispensable
from cake.core.changes.store.content import Packer, Store
from cake.core.changes.store.scan import Regenerable
from cake.core.changes.store.snapshot import Snapshot, View, compare
from cake.core.changes.store.steps import Author, CallStep, PathWrite, Step
from cake.core.changes.watch import Inotify
from cake.core.entries import Change, Entry, ancestors, is_dir, is_file, restorable, within

MAX_RUN_PATHS = 500
"""Looked at after one command, which bounds what this adds to its cost."""
MAX_RUN_BYTES = 8 << 20
MAX_OTHER_PATHS = 20_000
MAX_HELD_BYTES = 64 << 20


class Authorship:
    def __init__(self) -> None:
        self.inotify = Inotify()
        self._now: dict[str, Entry | None] = {}
        """What each path that was written holds."""
        self._unknown: set[str] = set()
        """Written, with all below them, but not looked at."""
        self._without_run: dict[str, Entry | None] = {}
        """What each path that others changed would hold if the run had done nothing."""
        self._contested: set[str] = set()
        self._held = 0

    @property
    def is_blank(self) -> bool:
        return not (self._now or self._unknown or self.inotify.is_deaf)

    def look(self, store: Store, step: Step, paths: dict[str, bool], *, by_run: bool) -> None:
        """Take in `paths`, which were all written by the run or all by others."""
        before = View(store, step.before, {})
        paths_left = MAX_RUN_PATHS if by_run else MAX_OTHER_PATHS
        most_held = min(MAX_HELD_BYTES, self._held + MAX_RUN_BYTES) if by_run else MAX_HELD_BYTES
        for top, whole in paths.items():
            if not self._unknown.isdisjoint((top, *ancestors(top))):
                self._contested.update(() if by_run else [top])
                continue
            below = self._below(before, top) if whole else ()
            found = list(islice(chain([top], below), paths_left + 1))
            if len(found) > paths_left:
                self._unknown.add(top)
                continue
            paths_left -= len(found)
            for path in found:
                is_needed = not (by_run and is_object(step.roots.in_git(path) or ""))
                now = self._read(store, path, most_held - self._held if is_needed else -1)
                if not by_run:
                    self._credit(store, step, path, now)
                if (last := self._now.get(path)) and isinstance(last.ref, bytes):
                    self._held -= last.size
                self._now[path] = now

    def divide(self, store: Store, step: Step, after: Snapshot) -> Step:
        """The step with each change either the run's, from where others left off, or theirs."""
        roots, changes = step.roots, {change.path: change for change in step.changes or ()}
        others, end = set(), View(store, after, {})
        with Packer(store) as packer:
            for path, old in self._without_run.items():
                if store.same(old, new := restorable(end.entry(path))):
                    others.add(path)
                # An older copy is better than none.
                elif not (old and old.ref is None and path in changes and changes[path].old):
                    changes[path] = Change(path, packer.keep(old), packer.keep(new))
        # Their commit may rest on an object that the run happened to write first.
        used = {roots.git_dir(path) for path in (*self._without_run, *self._contested)}
        others.update(
            path
            for path, old, _ in changes.values()
            if not old and is_object(roots.in_git(path) or "") and roots.git_dir(path) in used
        )
        authors: dict[str, Author] = {
            path: "uncertain" for path in self._contested if not _is_routine(roots.in_git(path))
        }
        authors.update(dict.fromkeys(others, "other"))
        ordered = sorted(changes.values())
        writes = [PathWrite(change, authors.get(change.path, "run")) for change in ordered]
        return step._replace(changes=ordered, calls=[CallStep("", "", "", step.time, writes)])

    def _credit(self, store: Store, step: Step, path: str, theirs: Entry | None) -> None:
        """Carry someone else's edit over to the tree without the run's changes."""
        base = View(store, step.before, self._without_run).entry(path)
        edit = Change(path, self._now.get(path, base), theirs)
        if store.same(edit.old, theirs) or is_noise(store, step.roots, edit):
            return
        if store.same(edit.old, base) or is_dispensable(step.roots.in_git(path) or ""):
            self._without_run[path] = theirs
        elif store.same(base, theirs) or step.roots.is_control(path) or edit.is_folder:
            # Such as the sandbox taking out what the run planted.
            return
        elif both := merged(store, step.roots, Change(path, edit.old, base), theirs):
            self._without_run[path] = both
        else:
            self._contested.add(path)

    def _below(self, before: View, top: str) -> Iterator[str]:
        """What a folder holds now or held before. Those that it holds now are watched."""
        store = before.store
        pending, regenerable = [top], Regenerable(store)
        while pending:
            folder = pending.pop()
            if is_dir(store.disk.entry(folder)) and folder not in regenerable:
                with store.disk.reading_folder(folder) as fd:
                    self.inotify.watch(folder, fd)
                    paths = [f"{folder}/{name}" for name in os.listdir(fd)]
                pending += paths
                yield from paths
        if (old := before.entry(top)) and isinstance(old.ref, tuple):
            yield from (change.path for change in compare(store, [Change(top, old, None)]))
        if top in self._now:
            yield from (path for path in self._now if within(path, top))

    def _read(self, store: Store, path: str, limit: int) -> Entry | None:
        entry = restorable(store.disk.entry(path))
        if not is_file(entry):
            return entry and (entry._replace(ref="") if is_dir(entry) else entry)
        content = store.read(entry, limit)
        if content is None or len(content) != entry.size:
            return entry._replace(ref=None)
        self._held += entry.size
        return entry._replace(ref=content)


def _is_routine(inner: str | None) -> bool:
    """An editor's `git status` rewrites the index all day, which must not stop an undo."""
    return bool(inner and (is_index(inner) or is_dispensable(inner) or inner.endswith(".lock")))
