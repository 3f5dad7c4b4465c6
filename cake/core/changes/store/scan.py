"""Takes a snapshot, reading only the files whose `stat` differs from the last one's."""

import os
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from cake.core.changes.git import index as gitindex
from cake.core.changes.git.files import git_dir_of
from cake.core.changes.progress import Progress, Show
from cake.core.changes.store.content import SMALL_BYTES, Packer, Store
from cake.core.changes.store.records import changes_dir, encode
from cake.core.changes.store.snapshot import EMPTY, Snapshot, View, Watch
from cake.core.disk import READ, is_absent
from cake.core.entries import (
    Entry,
    ancestors,
    basename,
    dump_entry,
    from_stat,
    is_dir,
    is_file,
    load_entry,
)

# A write in the same tick of the file system's clock as the last scan leaves `stat` unchanged.
COARSEST_TICK_NS = 2 * 10**9

Row = tuple[Any, ...]
"""An `Entry` as a plain tuple, which is what makes the inner loop fast."""

# Dependency and build folders are left out, since a tool can make them again.
_CACHES = ("__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".tox", ".nox")
_VENVS = (".venv", "venv", "env")
_IN_A_VENV = frozenset(
    {"bin", "etc", "include", "lib", "lib64", "man", "share"}
    | {"pyvenv.cfg", "CACHEDIR.TAG", ".gitignore", ".lock"}
)

# A name alone proves little, so most need a file that their tool writes or reads.
_PROOF: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_CACHES, ()),
    **dict.fromkeys(_VENVS, ("pyvenv.cfg",)),
    **dict.fromkeys(("node_modules", ".next", ".nuxt", ".turbo"), ("../package.json",)),
    "target": ("CACHEDIR.TAG", "../Cargo.toml"),
}


def take_snapshot(
    store: Store,
    roots: Iterable[str],
    last: Snapshot,
    progress: Show,
    watch: Watch,
    must_keep: bool,
) -> Snapshot:
    taken = time.time_ns()
    with Packer(store, must_keep=must_keep) as packer:
        scan = _Scan(store, packer, last, Progress(progress, "Taking a snapshot"), watch)
        entries = {root: scan.root(root, last.roots.get(root)) for root in roots}
    left_out, not_kept = tuple(sorted(scan.left_out)), tuple(sorted(scan.not_kept))
    return Snapshot(entries, taken, frozenset(scan.packs), left_out, not_kept)


class _Folder:
    def __init__(self, path: str, row: Row, known: Row | None, siblings: dict[str, Row]) -> None:
        self.path, self.row, self.siblings = path, row, siblings
        self.known_ref = known[7] if known and stat.S_ISDIR(known[0]) else None
        self.known: dict[str, Row] = {}
        self.rows: dict[str, Row] | None = None


class _Scan:
    def __init__(
        self, store: Store, packer: Packer, last: Snapshot, progress: Progress, watch: Watch
    ) -> None:
        self.packs: set[str] = set()
        self.left_out: list[str] = []
        self.not_kept: list[str] = []
        self._store, self._packer, self._progress, self._watch = store, packer, progress, watch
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
        # A folder that was once kept stays kept, so that planting a marker cannot expose it.
        if (
            name in _PROOF
            and folder.known_ref is None
            and len(pending) > 1
            and path in self._regenerable
        ):
            self.left_out.append(path)
        else:
            try:
                fd = self._store.disk.open_folder(path)
            except OSError as error:
                if is_absent(error):
                    return False
                self.not_kept.append(path)
            else:
                try:
                    self._list(folder, fd, pending)
                finally:
                    os.close(fd)
                return True
        folder.siblings[name] = (*folder.row, None)
        return False

    def _list(self, folder: _Folder, fd: int, pending: list[_Folder]) -> None:
        if self._watch:
            self._watch(folder.path, fd)
        known = folder.known = self._store.rows(folder.known_ref) if folder.known_ref else {}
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
        may_be_same = old and old[1] == size
        small = stat.S_ISREG(found.st_mode) and size <= SMALL_BYTES and self._packer.copies(size)
        if small and not may_be_same and (data := _read_small(name, fd, size)) is not None:
            self.packs.add(self._packer.name)
            return tuple(from_stat(found, self._packer.add(data)))
        entry = self._store.disk.entry(path)
        self._progress.advance(0)
        return entry and self._other(path, entry, load_entry(old))

    def _other(self, path: str, live: Entry, old: Entry | None) -> Row | None:
        """Everything but a folder or a small new file."""
        entry: Entry | None = live
        if live.kind == stat.S_IFIFO:
            entry = live._replace(ref="")
        elif is_file(live):
            with suppress(OSError):
                if old and old.ref and self._store.same_content(old, live):
                    entry = live._replace(ref=old.ref)
            entry = self._packer.keep(entry)
        elif live.kind != stat.S_IFLNK:
            return None
        if entry and entry.ref is None:
            self.not_kept.append(path)
        elif entry and isinstance(entry.ref, tuple):
            self.packs.add(entry.ref[0])
        return dump_entry(entry)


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


def looks_regenerable(entry_at: Callable[[str], Entry | None], path: str) -> bool:
    proofs = _PROOF.get(basename(path))
    return proofs is not None and all(entry_at(os.path.normpath(f"{path}/{p}")) for p in proofs)


class Regenerable:
    """Tests live folders. One that git tracks, or that holds more than its tool made, is work."""

    def __init__(self, store: Store) -> None:
        self._disk, self._live = store.disk, View(store, EMPTY, {})
        self._indexes: dict[str, Callable[[str], bool] | None] = {}

    def __contains__(self, path: str) -> bool:
        try:
            return (
                looks_regenerable(self._disk.entry, path)
                and (basename(path) not in _VENVS or self._disk.listing(path).keys() <= _IN_A_VENV)
                and not self._is_tracked(path)
            )
        except OSError:
            return False

    def _is_tracked(self, path: str) -> bool:
        for top in ancestors(path):
            if top not in self._indexes:
                git_dir = git_dir_of(self._live, top)
                index = git_dir and self._live.read(f"{git_dir}/index", gitindex.MAX_INDEX_BYTES)
                self._indexes[top] = gitindex.folder_test(index) if index else None
            if tracks := self._indexes[top]:
                return tracks(path[len(top) + 1 :])
        return False
