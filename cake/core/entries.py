"""What one path holds, and a change to it. Paths are absolute and pass through no link."""

import os
import stat
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeGuard

Blob = tuple[str, int, int, bytes]
"""A pack, an offset in it, a length and a checksum."""
Ref = Blob | tuple[str, int, int] | str | bytes | None
FileStamp = tuple[int, int, int]
"""An inode, a size and a time of change."""
CLOCK_TICK_NS = 10**7
"""How far the clock that stamps files may be behind."""
COARSEST_TICK_NS = 2 * 10**9
"""On some file systems, a second write within this time leaves `stat` unchanged."""

_RESTORABLE = frozenset({stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO})


class Entry(NamedTuple):
    mode: int
    size: int
    mtime: int
    ctime: int
    inode: int
    uid: int
    gid: int
    ref: Ref
    """A place in the store, a link's target, a live path, content, or None if not kept."""

    @property
    def kind(self) -> int:
        return stat.S_IFMT(self.mode)

    @property
    def permissions(self) -> int:
        return stat.S_IMODE(self.mode)

    @property
    def stamp(self) -> tuple[int, int, int, int]:
        """Tells a file from its successor. The change time is out: hard links move it."""
        return self.mode, self.size, self.mtime, self.inode

    def holding(self, content: bytes) -> "Entry":
        return self._replace(size=len(content), inode=0, ref=content)


class Change(NamedTuple):
    path: str
    old: Entry | None
    new: Entry | None

    def reversed(self) -> "Change":
        return Change(self.path, self.new, self.old)

    @property
    def is_folder(self) -> bool:
        """Whether no side is anything but a folder."""
        return all(side is None or is_dir(side) for side in (self.old, self.new))


def from_stat(found: os.stat_result, ref: Ref) -> Entry:
    times = found.st_mtime_ns, found.st_ctime_ns
    return Entry(
        found.st_mode, found.st_size, *times, found.st_ino, found.st_uid, found.st_gid, ref
    )


def file_stamp(path: str | os.PathLike[str], *, follow: bool = False) -> FileStamp | None:
    """Changes when the file is written or replaced. None for one that cannot be reached."""
    try:
        return stamp_of(os.stat(path, follow_symlinks=follow))
    except OSError:
        return None


def stamp_of(found: os.stat_result) -> FileStamp:
    return found.st_ino, found.st_size, found.st_ctime_ns


def is_dir(entry: Entry | None) -> TypeGuard[Entry]:
    return entry is not None and entry.kind == stat.S_IFDIR


def is_file(entry: Entry | None) -> TypeGuard[Entry]:
    return entry is not None and entry.kind == stat.S_IFREG


def is_link(entry: Entry | None) -> TypeGuard[Entry]:
    return entry is not None and entry.kind == stat.S_IFLNK


def restorable(entry: Entry | None) -> Entry | None:
    """Sockets, devices and overlay whiteouts count as nothing."""
    return entry if entry and entry.kind in _RESTORABLE else None


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def basename(path: str) -> str:
    return path.rpartition("/")[2]


def ancestors(path: str) -> Iterator[str]:
    """Nearest first, without the file system's root."""
    while path := parent(path):
        yield path


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def dump_entry(entry: Entry | None) -> tuple[Any, ...] | None:
    return entry and tuple(entry)


def load_entry(fields: tuple[Any, ...] | None) -> Entry | None:
    return Entry._make(fields) if fields else None


def dump_changes(changes: Iterable[Change]) -> list[tuple[Any, ...]]:
    return [(path, dump_entry(old), dump_entry(new)) for path, old, new in changes]


def load_changes(rows: Iterable[tuple[Any, ...]]) -> list[Change]:
    return [Change(path, load_entry(old), load_entry(new)) for path, old, new in rows]
