"""Turns what the watcher hears into a step's calls: each write with its content and its author."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby

from cake.core.changes import watch
from cake.core.changes.authorship import SAVE_NS, Authorship, Heard, WriteMoment, author_of_both
from cake.core.changes.git.authors import GitAuthors
from cake.core.changes.git.files import is_object
from cake.core.changes.known_tree import KnownTree, WritingCall
from cake.core.changes.store.content import Packer, Store
from cake.core.changes.store.dependencies import REGENERABLE_NAMES, Regenerable
from cake.core.changes.store.records import changes_dir
from cake.core.changes.store.scan import HUGE_BYTES
from cake.core.changes.store.snapshot import View
from cake.core.changes.store.steps import Author, PathWrite
from cake.core.changes.usage import UsageSample
from cake.core.entries import Change, Entry, basename, is_dir, is_file, restorable

MAX_READ_BYTES = 4 << 20
MAX_READS = 20
"""A larger or busier file, such as a download or a log, is read only when a call starts or ends."""
MAX_HELD_BYTES = 64 << 20


class Observer:
    def __init__(
        self,
        watcher: watch.Watcher[WriteMoment],
        authorship: Authorship,
        git: GitAuthors,
        sample: Callable[[], Mapping[int, UsageSample]],
    ) -> None:
        self.lost: Author | None = None
        """Set while events are lost, to the author of what a scan will find."""
        self.postponed: dict[str, tuple[WritingCall, Author]] = {}
        self._watcher, self._authorship, self._git, self._sample = watcher, authorship, git, sample
        self._reads: Counter[str] = Counter()
        self._no_call = WritingCall("", "", "", 0)
        self._held = 0
        self._unfinished: dict[str, Heard] = {}
        """What was heard of files that were read between their opening and their first write."""

    def look(self, store: Store, tree: KnownTree) -> set[str]:
        """Take in all that was heard, and return the paths."""
        heard = self._hear(store, tree)
        known, batch = tree.view(store), []
        for path, events in heard.items():
            old, new = known.entry(path), self._read(store, tree, path)
            if _is_live(new) or not store.same(old, new):
                batch.append((Change(path, old, new), events))
            elif new != old and is_file(new):
                tree.learn([Change(path, old, old and new._replace(ref=old.ref))])
        is_needed = any(e.moment.usage or (e.is_open and e.moment.could_write) for _, e in batch)
        usage = self._sample() if is_needed else {}
        authors = self._authorship.attribute(known, batch, usage) if batch else {}
        self._unfinished = {
            change.path: events
            for change, events in batch
            if authors[change.path] == "uncertain" and _was_read_too_soon(store, change)
        }
        batch = [pair for pair in batch if pair[0].path not in self._unfinished]
        for call, group in groupby(batch, lambda pair: self._call_of(pair[1].moment)):
            pairs, writes = list(group), []
            for change, _ in pairs:
                earlier = self.postponed.pop(change.path, (call, None))[1]
                author = author_of_both(earlier, authors[change.path])
                if _is_live(change.new):
                    self.postponed[change.path] = call, author
                else:
                    writes.append(PathWrite(change, self._repaired(store, tree, change, author)))
            if call.command is not None or (not call.label and pairs[0][1].moment.lingers):
                writes = self._attributed_by_git(known, writes, call)
            tree.add(call, writes)
        if self._held > MAX_HELD_BYTES:
            self.save(store, tree)
        return set(heard)

    def read_postponed(self, store: Store, tree: KnownTree, *, all_of_them: bool) -> None:
        """The user's database is copied when the step ends, and not for each call."""
        self._reads.clear()
        known = tree.view(store)
        for path, (call, author) in list(self.postponed.items()):
            old, new = known.entry(path), restorable(store.disk.entry(path))
            is_large = is_file(new) and new.size > MAX_READ_BYTES
            is_theirs = author == "other" and self._authorship.is_held_outside(path)
            if is_large and is_theirs and not all_of_them:
                continue
            del self.postponed[path]
            if new and new.size > HUGE_BYTES and not old and author != "other":
                new = new._replace(ref=None)
            with Packer(store, must_keep=False) as packer:
                new = packer.keep(new)
            if not store.same(old, new):
                tree.add(call, [PathWrite(Change(path, old, new), author)])

    def save(self, store: Store, tree: KnownTree) -> None:
        tree.save(store)
        self._held = 0

    def _attributed_by_git(
        self, known: View, writes: list[PathWrite], call: WritingCall
    ) -> list[PathWrite]:
        """Git's own evidence is weaker than the proof that nothing in the sandbox ran."""
        others = {write.change.path for write in writes if write.author == "other"}
        judged = self._git.attribute(known, writes, call.command or "")
        return [w._replace(author="other") if w.change.path in others else w for w in judged]

    def _repaired(self, store: Store, tree: KnownTree, change: Change, author: Author) -> Author:
        """cake itself takes out what the run planted in a control file."""
        path = change.path
        if (
            author == "other"
            and tree.authors.get(path) == "run"
            and tree.step.roots.is_control(path)
        ):
            return "run" if store.same(tree.view(store).kept(path), change.new) else "uncertain"
        return author

    def _call_of(self, moment: WriteMoment) -> WritingCall:
        if moment.calls:
            self._no_call = WritingCall("", "", "", 0)
            return moment.calls[-1]
        self._no_call.time = self._no_call.time or time.time_ns()
        return self._no_call

    def _hear(self, store: Store, tree: KnownTree) -> dict[str, Heard]:
        heard, self._unfinished = self._unfinished, {}
        moved: dict[int, tuple[str, Heard]] = {}
        folders: dict[str, Heard] = {}
        for moment, event in self._watcher.take():
            path, mask, cookie, when = event
            if not path:
                self.lost = author_of_both(
                    self.lost, "uncertain" if moment.could_write else "other"
                )
                continue
            events = heard.setdefault(path, Heard(moment))
            if moment.could_write != events.moment.could_write and mask != watch.CLOSE_WRITE:
                events.is_mixed = True
                events.moment = moment if moment.could_write else events.moment
            if events.until and when > events.until + SAVE_NS // 2 and moment.could_write:
                events.is_mixed |= mask != watch.CLOSE_WRITE
            events.until = when
            events.mask |= mask
            if mask & watch.MOVED_FROM:
                moved[cookie] = path, Heard(moment, events.mask, events.is_fresh)
            if mask & watch.MOVED_TO:
                events.source, left = moved.pop(cookie, (None, Heard(moment)))
                events.is_fresh = left.is_fresh and left.moment.usage is events.moment.usage
                events.mask |= left.mask & watch.MODIFY
            elif mask & (watch.CREATE | watch.DELETE | watch.MOVED_FROM):
                # A new name for an old file is created too, but not written.
                events.is_fresh, events.source = bool(mask & watch.CREATE), None
                events.mask &= ~watch.MODIFY
            if mask & (watch.MODIFY | watch.CLOSE_WRITE | watch.DELETE | watch.MOVED_FROM):
                events.is_open = bool(mask & watch.MODIFY)
            if event.places_folder:
                folders[path] = events
        for folder, events in folders.items():
            # Files can be moved into a folder that has no watch yet.
            is_fresh = events.is_fresh and not moved
            unseen = Heard(events.moment, watch.MODIFY, is_fresh, is_mixed=events.is_mixed)
            unseen.until = events.until
            for path in (*self._walk(store, tree, folder), *tree.below(store, folder)):
                heard.setdefault(path, unseen)
        return heard

    def _walk(self, store: Store, tree: KnownTree, top: str) -> Iterator[str]:
        """Watches each folder before it lists it, so that no file falls between the two."""
        pending = [top]
        while pending:
            folder = pending.pop()
            if not is_dir(store.disk.entry(folder)) or _is_left_out(store, tree, folder):
                continue
            with (
                suppress(FileNotFoundError, PermissionError),
                store.disk.reading_folder(folder) as fd,
            ):
                self._watcher.inotify.watch(folder, fd)
                with os.scandir(fd) as listing:
                    found = {f"{folder}/{e.name}": e.is_dir(follow_symlinks=False) for e in listing}
                pending += [path for path, is_folder in found.items() if is_folder]
                yield from found

    def _read(self, store: Store, tree: KnownTree, path: str) -> Entry | None:
        """A file that is not read now keeps its path as its `ref`."""
        entry = restorable(store.disk.entry(path))
        if is_dir(entry):
            return entry._replace(ref=None if _is_left_out(store, tree, path) else "")
        if not is_file(entry):
            return entry
        self._reads[path] += 1
        # Who wrote an index or a ref is told from its content, so those never wait.
        inner = tree.step.roots.in_git(path)
        limit = HUGE_BYTES if inner and not is_object(inner) else MAX_READ_BYTES
        if self._reads[path] <= MAX_READS or inner:
            with suppress(OSError):
                if (content := store.read(entry, limit)) is not None:
                    self._held += len(content)
                    return entry._replace(size=len(content), ref=content)
        return entry


def _is_live(entry: Entry | None) -> bool:
    return is_file(entry) and isinstance(entry.ref, str)


def _was_read_too_soon(store: Store, change: Change) -> bool:
    """Whether an empty file has moved on. Only the write that follows shows who opened it."""
    if not is_file(change.new) or change.new.size:
        return False
    now = store.disk.entry(change.path)
    return not is_file(now) or now.size > 0


def _is_left_out(store: Store, tree: KnownTree, folder: str) -> bool:
    """A cache or dependency folder that the snapshot does not hold is recorded as a whole."""
    if basename(folder) not in REGENERABLE_NAMES:
        return basename(folder) == "cake" and folder == str(changes_dir().parent)
    known = tree.now.get(folder) or tree.view(store).kept(folder)
    is_kept = is_dir(known) and known.ref is not None and not _is_live_folder(known)
    return not is_kept and folder in Regenerable(store)


def _is_live_folder(entry: Entry) -> bool:
    return isinstance(entry.ref, str) and entry.ref != ""
