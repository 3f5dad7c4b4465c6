"""Finds and reads control files on the disk, through descriptors and following no link."""

import os
import stat
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cake.core.control_files.rules import (
    MAX_BYTES,
    is_control_file,
    is_git_dir,
    is_hook_name,
    needs_check,
)
from cake.core.disk import Disk
from cake.core.entries import Entry, from_stat, is_dir, is_file, is_link


class ControlFile(NamedTuple):
    entry: Entry
    """Its `ref` is a file's bytes or a link's text. None for a folder, or past `MAX_BYTES`."""
    hard_linked: bool

    @property
    def content(self) -> bytes | None:
        return self.entry.ref if isinstance(self.entry.ref, bytes) else None

    @property
    def likeness(self) -> object:
        """Equal for two files that git and cake would take for the same."""
        if is_dir(self.entry):
            return stat.S_IFDIR
        return ctime_stamp(self.entry) if self.content is None else (self.entry.mode, self.content)


ControlFiles = dict[Path, ControlFile]


class DiskTree:
    """The disk as it is now, for the rules."""

    def entry(self, path: str) -> Entry | None:
        with Disk() as disk:
            file = read_control_file(disk, Path(path))
        return file.entry if file else None

    def read(self, entry: Entry | None) -> bytes | None:
        return entry.ref if entry and is_file(entry) and isinstance(entry.ref, bytes) else None

    def existed(self, path: str) -> bool:
        return self.entry(path) is not None


def ctime_stamp(entry: Entry) -> tuple[int, int, int, int]:
    # A command can set mtime, which `Entry.stamp` goes by, but not ctime.
    return entry.inode, entry.mode, entry.size, entry.ctime


def read_control_file(disk: Disk, path: Path) -> ControlFile | None:
    with suppress(OSError):
        name, fd = disk.at(str(path))
        status = os.stat(name, dir_fd=fd, follow_symlinks=False)
        entry, content = from_stat(status, None), None
        if is_link(entry):
            content = os.fsencode(os.readlink(name, dir_fd=fd))
        elif is_file(entry) and entry.size <= MAX_BYTES:
            with suppress(PermissionError), disk.open(str(path)) as file:
                content = file.read(MAX_BYTES + 1)
        return ControlFile(entry._replace(ref=content), status.st_nlink > 1 and not is_dir(entry))
    return None


def find_control_files(root: Path, skip: Collection[str] = ()) -> ControlFiles:
    """Searches a whole tree: nested and bare repositories, and `.cake` folders."""
    pending, found = [(str(root), "")], []
    with Disk() as disk:
        while pending:
            folder, prefix = pending.pop()
            kinds = kinds_in(disk, folder)
            if is_git_dir(kinds.__contains__) and not is_control_file(prefix + "HEAD"):
                prefix = ".git/"
            # Dressed up as a repository, a hook folder must not lose its hooks' names.
            may_hold_hooks = folder.endswith("/hooks") and "/modules/" in folder
            dotted = prefix.startswith(".") or "/." in prefix
            for name, kind in kinds.items():
                if kind == stat.S_IFDIR:
                    if (path := f"{folder}/{name}") not in skip:
                        pending.append((path, f"{prefix}{name}/"))
                        # Even an empty one stands in for the project's when cake starts there.
                        if ".cake/" in f"{prefix}{name}/" and is_control_file(prefix + name):
                            found.append(Path(path))
                elif (dotted or name[0] == ".") and (
                    needs_check(prefix + name, link=kind == stat.S_IFLNK)
                    or (may_hold_hooks and is_hook_name(name))
                ):
                    found.append(Path(folder, name))
        return {path: file for path in found if (file := read_control_file(disk, path))}


def kinds_in(disk: Disk, folder: str) -> dict[str, int]:
    """Whether each name is a folder, a link or anything else, also in a locked or deep folder.

    Unlike `Disk.listing`, it asks for no file's status, which makes a search many times quicker.
    """
    with suppress(OSError):
        return _kinds(folder)
    with suppress(OSError), disk.reading_folder(folder) as fd:
        return _kinds(fd)
    return {}


def _kinds(folder: str | int) -> dict[str, int]:
    with os.scandir(folder) as entries:
        return {
            each.name: stat.S_IFLNK if each.is_symlink() else stat.S_IFDIR * each.is_dir()
            for each in entries
        }
