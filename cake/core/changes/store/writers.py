"""Finds the programs that would lose their writes if a file were replaced or removed."""

import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cake.core.procfs import listed_processes, written_files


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
    for pid in listed_processes() if wanted and sys.platform == "linux" else ():
        if pid != os.getpid():
            opened = {(found.st_dev, found.st_ino) for _, found in written_files(pid)}
            with suppress(OSError):
                for file in wanted.keys() & {*opened, *_mapped(pid, inodes)}:
                    name = os.fsdecode(Path(f"/proc/{pid}/comm").read_bytes().strip())
                    holders.update(dict.fromkeys(wanted[file], Holder(name, pid)))
    return holders


def _mapped(pid: int, inodes: set[int]) -> Iterator[tuple[int, int]]:
    for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
        _, rights, _, device, inode, *path = line.split(maxsplit=5)
        if rights[1::2] == b"ws" and int(inode) in inodes:
            yield os.makedev(*(int(part, 16) for part in device.split(b":"))), int(inode)
            # On btrfs, `stat` reports another device than this list does.
            with suppress(OSError):
                yield os.stat(b"".join(path)).st_dev, int(inode)
