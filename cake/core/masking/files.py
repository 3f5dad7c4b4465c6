"""Finds the files that may hold secrets: by one walk, and from then on by listening to the kernel.

It runs outside the sandbox on paths that a model chose, so it follows no link.
"""

import os
import stat
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from cake.core.changes.git import index as gitindex
from cake.core.changes.git.files import is_in_index
from cake.core.changes.store.dependencies import CACHE_NAMES
from cake.core.changes.watch import MOVED_FROM, MOVED_TO, FileEvent, Inotify
from cake.core.disk import PASS_THROUGH, READ
from cake.core.entries import FileStamp, ancestors, file_stamp, within
from cake.core.masking.values import GIT_CONFIG, is_named_for_secrets, may_be_a_key

MAX_FILE_BYTES = 1 << 20
_MAX_KEY_BYTES = 16 << 10
_MAX_GUESSES_IN_A_FOLDER = 200
_SKIPPED = {".git", ".hg", ".jj", ".svn", "node_modules", "site-packages", *CACHE_NAMES}
_MADE_BY_A_TOOL = {"pyvenv.cfg", "CACHEDIR.TAG"}


class FoundFile(NamedTuple):
    path: str
    """As commands see it."""
    name: str
    """The one that says what kind of file it is, which it may have had before a rename."""
    data: bytes


class SecretFiles:
    def __init__(self, roots: Mapping[str, str]) -> None:
        """`roots` maps each folder to where commands see it, which differs for an overlay's."""
        self.links: set[str] = set()
        """Those named like a secret file. Only the sandbox may say where they lead."""
        self._roots = roots
        self._inotify: Inotify | None = None
        self._events = b""
        self._stamps: dict[str, FileStamp | None] = {}
        """For what the kernel may not report: a write through an overlay or another name."""
        self._former_names: dict[str, str] = {}
        self._moving: dict[int, str] = {}
        self._listed: dict[str, FileStamp | None] = {}
        self._indexes: dict[str, tuple[FileStamp | None, bytes]] = {}

    def has_news(self) -> bool:
        if self._inotify is None or self._inotify.is_deaf:
            return True
        self._events += self._inotify.read()
        return bool(self._events or self._restamped() or self._index_changed())

    def changed(self) -> Iterator[FoundFile]:
        """Each file that is new or was written since the last time."""
        paths = self._restamped()
        if self._index_changed():
            self._indexes.clear()
            paths.update(self._stamps)
        if self._inotify is None:
            self._inotify = Inotify()
            folders = set(self._roots)
            paths.update(f"{root}/.git/config" for root in self._roots)
        else:
            folders = set()
            events, self._events = self._events + self._inotify.read(), b""
            for event in self._inotify.events(events):
                if not event.path:
                    folders.update(self._roots)
                else:
                    (folders if event.places_folder else paths).add(event.path)
                    self._follow_rename(event)
            if self._inotify.is_deaf:
                folders.update(
                    path for path, old in self._listed.items() if file_stamp(path) != old
                )
        for folder in folders:
            with suppress(OSError, RecursionError):
                yield from self._walk(folder, self._inotify)
        for folder, group in groupby(sorted(map(os.path.split, paths)), itemgetter(0)):
            if names := self._candidates(folder, [name for _, name in group]):
                with suppress(OSError), _opened(folder) as fd:
                    yield from self._look_in(folder, fd, names)

    def is_tracked(self, path: str) -> bool:
        return _lists(*self._index_for(path))

    def is_as_tracked(self, file: FoundFile) -> bool:
        """Whether git's index has it with just this content."""
        index, name = self._index_for(file.path)
        spellings = file.data, file.data.replace(b"\r", b"")
        return _lists(index, name) and any(is_in_index(data, index) for data in spellings)

    def _index_for(self, path: str) -> tuple[bytes, bytes]:
        """The nearest repository's index, empty if it cannot be read, and the path's name in it."""
        for top in ancestors(path):
            if os.path.lexists(git_dir := f"{top}/.git"):
                if pointer := os.fsdecode(_read(git_dir, 4096)).removeprefix("gitdir:").strip():
                    git_dir = os.path.normpath(os.path.join(top, pointer))
                index = f"{git_dir}/index"
                if index not in self._indexes:
                    self._indexes[index] = file_stamp(index), _read(index, gitindex.MAX_INDEX_BYTES)
                return self._indexes[index][1], os.fsencode(path[len(top) + 1 :])
        return b"", b""

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    def _walk(self, top: str, inotify: Inotify) -> Iterator[FoundFile]:
        if top not in self._roots and os.path.basename(top) in _SKIPPED:
            return
        with _opened(top) as fd:
            # The watch comes before the listing, so that no file falls between them.
            listing = os.open(".", os.O_RDONLY, dir_fd=fd)
        try:
            inotify.watch(top, listing)
            self._listed[top] = file_stamp(top)
            entries = list(os.scandir(listing))
            names = sorted(each.name for each in entries if not each.is_dir(follow_symlinks=False))
            below = sorted(each.name for each in entries if each.is_dir(follow_symlinks=False))
            yield from self._look_in(top, listing, self._candidates(top, names))
        finally:
            os.close(listing)
        if top in self._roots or _MADE_BY_A_TOOL.isdisjoint(names):
            for name in below:
                path = f"{top}/{name}"
                if not (inotify.is_deaf and path in self._listed):
                    with suppress(OSError):
                        yield from self._walk(path, inotify)

    def _follow_rename(self, event: FileEvent) -> None:
        """A command may write a file and move it away before it can be read."""
        if event.mask & MOVED_FROM:
            if is_named_for_secrets(name := self._name_of(event.path)):
                self._moving[event.cookie] = name
            self._former_names.pop(event.path, None)
        elif event.mask & MOVED_TO and event.cookie in self._moving:
            self._former_names[event.path] = self._moving.pop(event.cookie)

    def _name_of(self, path: str) -> str:
        name = GIT_CONFIG if path.endswith("/.git/config") else os.path.basename(path)
        return name if is_named_for_secrets(name) else self._former_names.get(path, name)

    def _candidates(self, folder: str, names: list[str]) -> list[str]:
        guesses = list(filter(may_be_a_key, names))
        if len(guesses) > _MAX_GUESSES_IN_A_FOLDER:  # That is a data set.
            guesses = []
        named = [
            n for n in names if is_named_for_secrets(n) or f"{folder}/{n}" in self._former_names
        ]
        if folder.endswith("/.git") and "config" in names:
            named.append("config")
        return list(dict.fromkeys([*named, *guesses]))

    def _look_in(self, folder: str, fd: int, names: list[str]) -> Iterator[FoundFile]:
        for name in names:
            with suppress(OSError):
                yield from self._look_at(f"{folder}/{name}", fd)

    def _look_at(self, path: str, folder: int) -> Iterator[FoundFile]:
        name, kind = os.path.basename(path), self._name_of(path)
        is_named, found = is_named_for_secrets(kind), os.lstat(name, dir_fd=folder)
        root = max((root for root in self._roots if within(path, root)), key=len)
        shown = self._roots[root] + path[len(root) :]
        if is_named and stat.S_ISLNK(found.st_mode):
            self.links.add(shown)
        elif stat.S_ISREG(found.st_mode) and (is_named or found.st_size <= _MAX_KEY_BYTES):
            if is_named:
                self._stamps[path] = file_stamp(path)
            yield FoundFile(shown, kind, _read_in(folder, name, MAX_FILE_BYTES))

    def _restamped(self) -> set[str]:
        changed = {path for path, old in self._stamps.items() if file_stamp(path) != old}
        for path in [path for path in changed if not os.path.lexists(path)]:
            del self._stamps[path]
        return changed

    def _index_changed(self) -> bool:
        return any(file_stamp(path) != old for path, (old, _) in self._indexes.items())


def named_for_secrets_in(folder: str) -> Iterator[FoundFile]:
    """Without a walk. A link has no data, since only the sandbox may follow it."""
    with suppress(OSError):
        for name in filter(is_named_for_secrets, os.listdir(folder)):
            path = f"{folder}/{name}"
            yield FoundFile(path, name, _read(path, MAX_FILE_BYTES))


@contextmanager
def _opened(folder: str) -> Iterator[int]:
    """Not through `Disk`, which changes the mode of a closed folder under a running command."""
    fd = os.open("/", PASS_THROUGH)
    try:
        for name in filter(None, folder.split("/")):
            outer, fd = fd, os.open(name, PASS_THROUGH, dir_fd=fd)
            os.close(outer)
        yield fd
    finally:
        os.close(fd)


def _read_in(folder: int, name: str, limit: int) -> bytes:
    fd = os.open(name, READ, dir_fd=folder)
    try:
        found = os.fstat(fd)
        return os.read(fd, min(found.st_size, limit)) if stat.S_ISREG(found.st_mode) else b""
    finally:
        os.close(fd)


def _read(path: str, limit: int) -> bytes:
    folder, _, name = path.rpartition("/")
    with suppress(OSError), _opened(folder) as fd:
        return _read_in(fd, name, limit)
    return b""


def _lists(index: bytes, name: bytes) -> bool:
    if index[7:8] == b"\4":
        parsed = gitindex.parse(index)
        return parsed is not None and (name, 0) in parsed.entries
    # Before version 4, an entry's flags are its name's length, and a search is much quicker.
    return struct.pack(">H", len(name)) + name + b"\0" in index
