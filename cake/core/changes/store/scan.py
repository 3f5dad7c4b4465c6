"""Takes a snapshot, reading only the files whose `stat` differs from the last one's.

Small files come first. Dependency folders and large files are put off until `complete`, so that a
run that only reads does not wait for them, and so that they cannot use up the room of small files.
"""

import errno
import os
import stat
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from cake.core.changes.progress import Progress, Show
from cake.core.changes.store.content import NO_ROOM, SMALL_BYTES, Packer, Store
from cake.core.changes.store.dependencies import CACHE_NAMES, REGENERABLE_NAMES, Regenerable
from cake.core.changes.store.packs import digest_of
from cake.core.changes.store.records import Damaged, changes_dir, encode
from cake.core.changes.store.snapshot import EMPTY, Snapshot, Watch
from cake.core.disk import READ, is_absent
from cake.core.entries import (
    COARSEST_TICK_NS,
    Entry,
    ancestors,
    basename,
    dump_entry,
    from_stat,
    is_dir,
    is_file,
    load_entry,
    parent,
    within,
)

LARGE_BYTES = 16 << 20
"""How much a scan copies of files that are not small, before it puts the others off."""
HUGE_BYTES = 256 << 20
"""A new file above this size is not worth a copy that only has to show that it is new."""

Row = tuple[Any, ...]
"""An `Entry` as a plain tuple, which is what makes the inner loop fast."""


def take_snapshot(
    store: Store,
    roots: Iterable[str],
    last: Snapshot,
    progress: Show,
    watch: Watch,
    must_keep: bool,
    doubted: Collection[str] = (),
) -> Snapshot:
    """Without `must_keep` it only has to show what changed. `doubted` packs may be damaged."""
    taken = time.time_ns()
    with Packer(store, must_keep=False) as packer:
        shown = Progress(progress, "Taking a snapshot")
        scan = _Scan(store, packer, last, shown, watch, must_keep, doubted)
        entries = {root: scan.root(root, last.roots.get(root)) for root in roots}
    return Snapshot(
        entries,
        taken,
        frozenset(scan.packs),
        *(tuple(sorted(paths)) for paths in (scan.left_out, scan.not_kept)),
        *(tuple(sorted(paths)) for paths in (scan.dependencies, scan.deferred)),
    )


def complete(store: Store, snapshot: Snapshot, progress: Show, watch: Watch) -> Snapshot:
    """Copy what the snapshot put off: folders first, then files from the smallest up."""
    live = {path: store.disk.entry(path) for path in snapshot.deferred}
    sizes = {path: entry.size if is_file(entry) else 0 for path, entry in live.items()}
    shown = Progress(progress, "Copying dependencies and large files")
    packs, not_kept = set(snapshot.packs), set(snapshot.not_kept)
    left_out = set(snapshot.left_out) - live.keys()
    entries = {}
    for path in sorted(live, key=sizes.__getitem__):
        try:
            with Packer(store, must_keep=False) as packer:
                scan = _WholeScan(store, packer, EMPTY, shown, watch, True, ())
                entries[path] = scan.root(path, None)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            entries.pop(path, None)
            not_kept.add(path)
            left_out.update([path] if is_dir(live[path]) else ())
        else:
            packs |= scan.packs
            left_out |= scan.left_out
            not_kept |= scan.not_kept
    completed = snapshot._replace(
        packs=frozenset(packs),
        left_out=tuple(sorted(left_out)),
        not_kept=tuple(sorted(not_kept)),
        deferred=(),
    )
    return patched(store, completed, entries)


def patched(store: Store, snapshot: Snapshot, entries: Mapping[str, Entry | None]) -> Snapshot:
    """The snapshot with these paths replaced, at the cost of the listings above them.

    Their content is kept already. A folder whose `ref` is no place in the store keeps what it held.
    """
    roots, packs = dict(snapshot.roots), set(snapshot.packs)
    paths = {
        path
        for changed in entries
        for path in (changed, *ancestors(changed))
        if any(within(path, root) for root in roots)
    }
    now: dict[str, Entry | None] = {}
    listings: dict[str, dict[str, Entry]] = {}
    for path in sorted(paths):
        # Nothing is known below a folder that is left out, and nothing lies below a file.
        if path not in roots and parent(path) not in listings:
            continue
        old = roots[path] if path in roots else listings[parent(path)].get(basename(path))
        entry = entries.get(path, old)
        if is_dir(entry) and isinstance(entry.ref, str) and is_dir(old):
            entry = entry._replace(ref=old.ref)
        if is_dir(entry) and entry.ref is not None:
            listings[path] = dict(store.listing(entry)) if isinstance(entry.ref, tuple) else {}
        now[path] = entry
    with Packer(store) as packer:
        for path, entry in reversed(now.items()):
            if entry and path in listings:
                rows = {name: tuple(each) for name, each in listings.pop(path).items()}
                entry = entry._replace(ref=packer.add(encode(rows)))
            if entry and isinstance(entry.ref, tuple):
                packs.add(entry.ref[0])
            if path in roots:
                roots[path] = entry
            elif entry:
                listings[parent(path)][basename(path)] = entry
            else:
                listings[parent(path)].pop(basename(path), None)
    return snapshot._replace(roots=roots, packs=frozenset(packs))


class _Folder:
    def __init__(self, path: str, row: Row, known: Row | None, siblings: dict[str, Row]) -> None:
        self.path, self.row, self.siblings = path, row, siblings
        self.known_ref = known[7] if known and stat.S_ISDIR(known[0]) else None
        self.is_same_inode = known is not None and known[4] == row[4]
        self.known: dict[str, Row] = {}
        self.rows: dict[str, Row] | None = None


class _Scan:
    def __init__(
        self,
        store: Store,
        packer: Packer,
        last: Snapshot,
        progress: Progress,
        watch: Watch,
        must_keep: bool,
        doubted: Collection[str],
    ) -> None:
        self.packs: set[str] = set()
        self.left_out: set[str] = set()
        self.not_kept: set[str] = set()
        self.dependencies: set[str] = set()
        self.deferred: set[str] = set()
        self._store, self._packer, self._progress, self._watch = store, packer, progress, watch
        self._must_keep, self._doubted = must_keep, doubted
        self._were_dependencies = frozenset(last.dependencies)
        self._were_deferred = frozenset(last.deferred)
        self._were_not_kept = frozenset(last.not_kept)
        self._large_bytes = 0
        self._regenerable = Regenerable(store)
        self._settled = last.taken - COARSEST_TICK_NS
        self._own_data = str(changes_dir().parent)

    def root(self, path: str, known: Entry | None) -> Entry | None:
        entry = self._store.disk.entry(path)
        if not is_dir(entry):
            return entry and load_entry(self._other(path, entry, known))
        top: dict[str, Row] = {}
        # A stack, not recursion: a tree may be thousands of folders deep.
        pending = [_Folder(path, entry[:7], dump_entry(known), top)]
        while pending:
            if pending[-1].rows is not None:
                self._leave(pending.pop())
            elif not self._enter(pending[-1], pending):
                pending.pop()
        return load_entry(next(iter(top.values()), None))

    def _enter(self, folder: _Folder, pending: list[_Folder]) -> bool:
        path = folder.path
        name = basename(path)
        if path == self._own_data:
            return False
        if name in REGENERABLE_NAMES and len(pending) > 1 and self._leaves_out(folder, name):
            self.left_out.add(path)
        else:
            try:
                fd = self._store.disk.open_folder(path)
            except OSError as error:
                if is_absent(error):
                    return False
                self.not_kept.add(path)
            else:
                try:
                    self._list(folder, fd, pending)
                finally:
                    os.close(fd)
                return True
        folder.siblings[name] = (*folder.row, None)
        return False

    def _leaves_out(self, folder: _Folder, name: str) -> bool:
        path, is_new = folder.path, folder.known_ref is None
        was_one = path in self._were_dependencies
        if name in CACHE_NAMES:
            return is_new and path in self._regenerable
        if not self.dependencies.isdisjoint(ancestors(path)):
            return False
        if was_one and not is_new and not self._must_keep:
            self.dependencies.add(path)
            return False
        # A folder that was once kept as work stays work, so that planting a marker cannot hide it.
        if not (is_new or was_one) or path not in self._regenerable:
            return False
        self.dependencies.add(path)
        if folder.is_same_inode and not is_new:
            return False
        if self._must_keep or path in self._were_deferred:
            self.deferred.add(path)
        return True

    def _known_rows(self, folder: _Folder) -> dict[str, Row]:
        rows: dict[str, Row] = {}
        try:
            if folder.known_ref:
                rows = self._store.packs.load(folder.known_ref)
        except Damaged:
            folder.known_ref = None
        if self._doubted:
            folder.known_ref = None
            return {
                n: row for n, row in rows.items() if not row[7] or row[7][0] not in self._doubted
            }
        return rows

    def _list(self, folder: _Folder, fd: int, pending: list[_Folder]) -> None:
        if self._watch:
            self._watch(folder.path, fd)
        known = folder.known = self._known_rows(folder)
        rows = folder.rows = {}
        packs, settled, lstat = self.packs, self._settled, os.lstat
        for name in os.listdir(fd):
            try:
                found = lstat(name, dir_fd=fd)
            except FileNotFoundError:
                continue
            old = known.get(name)
            if (
                old
                and old[3] == found.st_ctime_ns < settled
                and old[2] == found.st_mtime_ns
                and old[1] == found.st_size
                and old[4] == found.st_ino
                and old[0] == found.st_mode >= stat.S_IFREG
                and (ref := old[7])
            ):
                rows[name] = old
                if type(ref) is tuple:
                    packs.add(ref[0])
            elif stat.S_ISDIR(found.st_mode):
                row = from_stat(found, None)[:7]
                pending.append(_Folder(f"{folder.path}/{name}", row, old, rows))
            elif new := self._changed(f"{folder.path}/{name}", name, fd, found, old):
                rows[name] = new
        self._progress.advance(len(rows))

    def _leave(self, folder: _Folder) -> None:
        ref = folder.known_ref
        if ref is None or folder.rows != folder.known:
            ref = self._packer.add(encode(folder.rows))
        self.packs.add(ref[0])
        folder.siblings[basename(folder.path)] = (*folder.row, ref)

    def _changed(
        self, path: str, name: str, fd: int, found: os.stat_result, old: Row | None
    ) -> Row | None:
        size = found.st_size
        small = stat.S_ISREG(found.st_mode) and size <= SMALL_BYTES
        if small and (data := _read_small(name, fd, size)) is not None:
            ref = old[7] if old and old[1] == size else None
            if not (type(ref) is tuple and ref[-1] == digest_of(data)):
                ref = self._packer.add(data) if self._packer.has_room(size) else None
            if ref:
                self.packs.add(ref[0])
            else:
                self._lacks_room(path)
            return tuple(from_stat(found, ref))
        entry = self._store.disk.entry(path)
        self._progress.advance(0)
        return entry and self._other(path, entry, load_entry(old))

    def _lacks_room(self, path: str) -> None:
        self.not_kept.add(path)

    def _other(self, path: str, live: Entry, old: Entry | None) -> Row | None:
        """Everything but a folder or a small file that could be read at once."""
        entry: Entry | None = live
        if live.kind == stat.S_IFIFO:
            entry = live._replace(ref="")
        elif not is_file(live):
            entry = live if live.kind == stat.S_IFLNK else None
        elif live.size > SMALL_BYTES and self._defers(path, live):
            self.deferred.add(path)
            return tuple(live._replace(ref=None))
        elif not self._must_keep and self._needs_no_copy(path, live, old):
            entry = live._replace(ref=None)
        else:
            entry = self._packer.keep(live, self._progress)
        if entry and entry.ref is None:
            self.not_kept.add(path)
        elif entry and isinstance(entry.ref, tuple):
            self.packs.add(entry.ref[0])
        return dump_entry(entry)

    def _defers(self, path: str, live: Entry) -> bool:
        if not self._must_keep:
            return path in self._were_deferred
        total = self._large_bytes + live.size
        if total > LARGE_BYTES or not self._packer.has_room(4 * total):
            return True
        self._large_bytes = total
        return False

    def _needs_no_copy(self, path: str, live: Entry, old: Entry | None) -> bool:
        return live.size > HUGE_BYTES and (old is None or path in self._were_not_kept)


class _WholeScan(_Scan):
    """Copies what another scan put off, and gives up a folder that does not fit."""

    def _leaves_out(self, folder: _Folder, name: str) -> bool:
        return name in CACHE_NAMES and folder.path in self._regenerable

    def _defers(self, path: str, live: Entry) -> bool:
        return False

    def _lacks_room(self, path: str) -> None:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)


def _read_small(name: str, folder: int, size: int) -> bytes | None:
    try:
        fd = os.open(name, READ, dir_fd=folder)
        try:
            data = os.read(fd, size + 1)
        finally:
            os.close(fd)
    except OSError:
        return None
    return data if len(data) == size else None
