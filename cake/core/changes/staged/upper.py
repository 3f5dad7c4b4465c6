"""An overlay's upper layers as they are on disk: what changed there, and putting it back.

Paths are the project's. An entry is the upper layer's own, so a whiteout is a character device.
A folder's `size` is 1 if it hides the host's folder, and 0 if the two are merged.
"""

import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from cake.core.changes.overlay import is_opaque, is_whiteout, set_opaque
from cake.core.changes.store.content import Packer, Store
from cake.core.changes.store.history import Overlay
from cake.core.changes.store.snapshot import Watch
from cake.core.disk import Disk, is_absent
from cake.core.entries import (
    Change,
    Entry,
    ancestors,
    basename,
    is_dir,
    is_file,
    is_link,
    parent,
    restorable,
    within,
)

_TICK_NS = 20_000_000
"""A second write within one tick of the clock may leave `stat` as it was."""

NewEntries = Mapping[str, Entry | None]


class Upper:
    """The layers as last recorded, with each file's content in a store."""

    def __init__(self, staging: Overlay) -> None:
        self.entries: dict[str, Entry] = {}
        self._names: dict[str, set[str]] = {}
        self._layers = [(str(lower), str(upper), work) for lower, upper, work in staging.layers]
        self._files: dict[str, str] = {}
        """Where each regular file lies."""
        self._scanned = 0

    def follow(self, changes: Iterable[Change]) -> None:
        for path, _, new in changes:
            names = self._names.setdefault(parent(path), set())
            self._files.pop(path, None)
            if is_file(new):
                self._files[path] = self._place(path)
            if new:
                self.entries[path] = new
                names.add(basename(path))
            else:
                self.entries.pop(path, None)
                names.discard(basename(path))

    def inside(self, folder: str) -> list[str]:
        return [f"{folder}/{name}" for name in self._names.get(folder, ())]

    def maybe_rewritten(self) -> Iterator[str]:
        """The files that may have been written in place, at the cost of one `stat` for each."""
        settled = self._scanned - _TICK_NS
        for path, place in self._files.items():
            try:
                if not os.lstat(place).st_ctime_ns == self.entries[path].ctime < settled:
                    yield path
            except OSError:
                yield path

    def scan(self, store: Store, heard: Mapping[str, bool] | None, watch: Watch) -> list[Change]:
        """What differs from the record: at the `heard` paths, or with None anywhere."""
        disk, found = store.disk, dict[str, Change]()
        tops = {lower: True for lower, _, _ in self._layers}
        settled, self._scanned = (self._scanned or time.time_ns()) - _TICK_NS, time.time_ns()
        pending = list((tops if heard is None else heard).items())
        with Packer(store, must_keep=False) as packer:
            while pending:
                path, deep = pending.pop()
                old, place = self.entries.get(path), self._place(path)
                new = _as_held(disk, place)
                if (
                    is_file(old)
                    and new
                    and heard is None
                    and old[:7] == new[:7]
                    and old.ctime < settled
                ):
                    continue
                if path not in found and not same(store, old, new):
                    found[path] = Change(path, old, packer.keep(new))
                elif path not in found and is_file(old) and new:
                    self.entries[path] = new._replace(ref=old.ref)
                if deep or is_dir(old) != is_dir(new):
                    below = {
                        *self.inside(path),
                        *(_listed(disk, place, path, watch) if is_dir(new) else ()),
                    }
                    pending += [(child, True) for child in below]
        return sorted(change for change in found.values() if change.old or change.new)

    def as_seen(self, disk: Disk, changes: list[Change]) -> Iterator[Change]:
        """What changes that are yet to be followed do to the merged view. Sides may be alike."""
        after = {path: new for path, _, new in changes}
        pending, done = list(after), set(after)
        while pending:
            path = pending.pop()
            host = disk.entry(path)
            hid_before, hid_after = (self._hides(path, changed) for changed in ({}, after))
            old, new = (self._shown(path, host, changed) for changed in ({}, after))
            yield Change(path, old, new)
            if hid_before != hid_after and is_dir(host):
                below = {f"{path}/{name}" for name in disk.listing(path)} - done
                pending += below
                done |= below

    def write(self, store: Store, changes: list[Change]) -> None:
        """The overlay must not be mounted. `changes` are sorted, and repeating them is harmless."""
        disk = store.disk
        for path, old, new in reversed(changes):
            if new is None or is_dir(old) != is_dir(new):
                disk.remove_tree(self._place(path))
        twins: dict[tuple[int, ...], str] = {}
        for path, _, new in changes:
            place = self._place(path)
            if is_dir(new):
                name, fd = disk.writable_at(place)
                with suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=fd)
                set_opaque(disk, place, bool(new.size))
            elif new:
                spare = self._place(path, spare=True)
                disk.remove_tree(spare)
                if is_file(new) and new.stamp in twins:
                    disk.link(twins[new.stamp], spare)
                else:
                    _make(store, spare, new)
                    twins[new.stamp] = place
                disk.rename(spare, place)
        for path, _, new in reversed(changes):
            if is_dir(new):
                disk.chmod(self._place(path), new.mode)

    def _place(self, path: str, *, spare: bool = False) -> str:
        lower, upper, work = next(each for each in self._layers if within(path, each[0]))
        return f"{work}/spare" if spare else upper + path.removeprefix(lower)

    def _hides(self, path: str, changed: NewEntries) -> bool:
        """Whether the host's files below `path` are out of sight."""
        places = (path, *ancestors(path))
        return any(hides(changed.get(place, self.entries.get(place))) for place in places)

    def _shown(self, path: str, host: Entry | None, changed: NewEntries) -> Entry | None:
        own = changed.get(path, self.entries.get(path))
        return restorable(own or (None if self._hides(parent(path), changed) else host))


def hides(entry: Entry | None) -> bool:
    return entry is not None and (not is_dir(entry) or entry.size == 1)


def same(store: Store, one: Entry | None, other: Entry | None) -> bool:
    if is_whiteout(one) and is_whiteout(other):
        return True
    return hides(one) == hides(other) and store.same(one, other)


def _as_held(disk: Disk, place: str) -> Entry | None:
    entry = disk.entry(place)
    if is_dir(entry):
        try:
            return entry._replace(size=int(is_opaque(disk, place)), ref="")
        except OSError as error:
            if is_absent(error):  # A background process has removed it.
                return None
            raise
    return entry if is_whiteout(entry) else restorable(entry)


def _listed(disk: Disk, place: str, path: str, watch: Watch) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError), disk.reading_folder(place) as fd:
        if watch:
            watch(path, fd)
        return [f"{path}/{name}" for name in os.listdir(fd)]
    return []


def _make(store: Store, place: str, entry: Entry) -> None:
    disk = store.disk
    name, fd = disk.writable_at(place)
    if is_link(entry):
        os.symlink(str(entry.ref), name, dir_fd=fd)
    elif is_file(entry):
        with disk.create(place) as file:
            store.write_to(entry, file.fileno())
    else:
        os.mknod(name, stat.S_IFMT(entry.mode), dir_fd=fd)
    if not is_link(entry):
        disk.chmod(place, entry.mode)
