"""Reads and replaces files that the model chose, through descriptors and following no link."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cake.core.disk import Disk
from cake.store.files import private_dir

_MAX_COPY = 1 << 22

Stamp = tuple[int, int, int, int]


class Entry(NamedTuple):
    stamp: Stamp
    mode: int
    content: bytes | None
    """A file's bytes or a link's text. None for a folder, or past `_MAX_COPY`."""
    hard_linked: bool

    @property
    def likeness(self) -> object:
        """Equal for two entries that git and cake would take for the same."""
        if stat.S_ISDIR(self.mode):
            return stat.S_IFDIR
        return self.stamp if self.content is None else (self.mode, self.content)


Entries = dict[Path, Entry]


def stamp_of(status: os.stat_result) -> Stamp:
    # A command can set mtime, but not ctime.
    return status.st_ino, status.st_mode, status.st_size, status.st_ctime_ns


def read_entry(disk: Disk, path: Path) -> Entry | None:
    with suppress(OSError):
        name, fd = disk.at(str(path))
        status, content = os.stat(name, dir_fd=fd, follow_symlinks=False), None
        if stat.S_ISLNK(status.st_mode):
            content = os.fsencode(os.readlink(name, dir_fd=fd))
        elif stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_COPY:
            with suppress(PermissionError), disk.open(str(path)) as file:
                content = file.read(_MAX_COPY + 1)
        linked = status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode)
        return Entry(stamp_of(status), status.st_mode, content, linked)
    return None


def kinds_in(disk: Disk, folder: str) -> dict[str, int]:
    """Whether each name is a folder, a link or anything else, also in a locked or deep folder."""
    with suppress(OSError):
        return _kinds(folder)
    with suppress(OSError):
        fd = disk.open_folder(folder)
        try:
            return _kinds(fd)
        finally:
            os.close(fd)
    return {}


def _kinds(folder: str | int) -> dict[str, int]:
    with os.scandir(folder) as entries:
        return {
            each.name: stat.S_IFLNK if each.is_symlink() else stat.S_IFDIR * each.is_dir()
            for each in entries
        }


def take_out(path: Path, entry: Entry, shelter: Path) -> None:
    """Move a file or link to `shelter`. A folder goes only once it is empty."""
    with Disk() as disk:
        if stat.S_ISDIR(entry.mode):
            disk.rmdir(str(path))
            return
        # Renamed first: the threat is gone even if the copy fails, and nothing is lost.
        aside = f"{path.parent}/{os.urandom(6).hex()}.taken-out.sample"
        disk.rename(str(path), aside)
        private_dir(shelter.parent)
        if stat.S_ISLNK(entry.mode):
            os.symlink(entry.content or b"", shelter)
        elif stat.S_ISREG(entry.mode):
            with disk.open(aside) as old, shelter.open("xb") as new:
                shutil.copyfileobj(old, new)
                os.fchmod(new.fileno(), entry.mode & 0o100 | 0o600)
        disk.unlink(aside)


def put(path: Path, entry: Entry) -> None:
    with Disk() as disk:
        for folder in map(str, path.parents[-2::-1]):
            if not disk.entry(folder):
                name, fd = disk.writable_at(folder)
                os.mkdir(name, dir_fd=fd)
        name, fd = disk.writable_at(str(path))
        if stat.S_ISLNK(entry.mode):
            os.symlink(entry.content or b"", name, dir_fd=fd)
        elif stat.S_ISDIR(entry.mode):
            os.mkdir(name, stat.S_IMODE(entry.mode), dir_fd=fd)
        else:
            with disk.create(str(path)) as file:
                file.write(entry.content or b"")
                os.fchmod(file.fileno(), stat.S_IMODE(entry.mode))
