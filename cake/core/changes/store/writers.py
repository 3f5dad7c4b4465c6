"""Finds the programs that would lose their writes if a file were replaced or removed."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cake.core.changes.store.records import names_in


class Holder(NamedTuple):
    name: str
    pid: int


def open_for_writing(paths: Iterable[str]) -> dict[str, Holder]:
    """Those of `paths` that another process can write through a descriptor or a mapping.

    Files are matched by inode, so any of their names counts. Only Linux tells, and only about
    processes that the user may inspect.
    """
    wanted: dict[tuple[int, int], list[str]] = {}
    for path in paths:
        with suppress(OSError):
            found = os.lstat(path)
            if stat.S_ISREG(found.st_mode):
                wanted.setdefault((found.st_dev, found.st_ino), []).append(path)
    inodes = {inode for _, inode in wanted}
    holders = {}
    for pid in names_in(Path("/proc")) if wanted else ():
        if pid.isdigit() and int(pid) != os.getpid():
            with suppress(OSError):
                for file in wanted.keys() & {*_opened(pid), *_mapped(pid, inodes)}:
                    name = os.fsdecode(Path(f"/proc/{pid}/comm").read_bytes().strip())
                    holders.update(dict.fromkeys(wanted[file], Holder(name, int(pid))))
    return holders


def _opened(pid: str) -> Iterator[tuple[int, int]]:
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError):
            # The link's own mode tells how the file was opened.
            if os.lstat(link := f"/proc/{pid}/fd/{fd}").st_mode & stat.S_IWUSR:
                found = os.stat(link)
                yield found.st_dev, found.st_ino


def _mapped(pid: str, inodes: set[int]) -> Iterator[tuple[int, int]]:
    for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
        _, rights, _, device, inode, *path = line.split(maxsplit=5)
        if rights[1::2] == b"ws" and int(inode) in inodes:
            yield os.makedev(*(int(part, 16) for part in device.split(b":"))), int(inode)
            # On btrfs, `stat` reports another device than this list does.
            with suppress(OSError):
                yield os.stat(b"".join(path)).st_dev, int(inode)
