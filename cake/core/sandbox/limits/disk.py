"""Finds the command that is filling a disk, while there is still room for an undo."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from cake.core.sandbox.limits.bounds import MB
from cake.core.sandbox.limits.processes import CommandTree

_MOST_RESERVED = 1024 * MB
_MOST_SPARE = 16 * MB
_NEAR = 2048 * MB
_FEW_INODES = 100
_MOST_INODES_RESERVED = 20_000
_BYTES_PER_INODE = 16_384
"""What can be written in the time that it takes to make a file."""
_MATCHES_TO_BLAME = 3
_CLOCK_LAG_NS = 20 * 10**6


class _Writing(NamedTuple):
    counted: int
    """Bytes that the command has written to any disk."""
    files: dict[int, os.stat_result]
    """What it has open for writing on this one, by inode."""


def _floor(reserve: int, free: int) -> int:
    """A disk that was short of room before the command still takes modest writes."""
    return max(min(reserve, free // 2), reserve // 4)


def _filling(folder: Path, left: str) -> str:
    return (
        f"it was filling the disk that holds {folder}, where {left}. cake keeps that room for "
        "undo, and no setting lifts this limit. Remove what was written, or ask the user to free "
        "space"
    )


class DiskGauge:
    """One file system. Raises OSError if `folder` cannot be looked at."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.device = folder.stat().st_dev
        disk = os.statvfs(folder)
        self._blocks = disk.f_blocks
        self._reserve = min(disk.f_blocks * disk.f_frsize // 4, _MOST_RESERVED)
        self._writing: dict[int, _Writing] = {}
        self._matches: dict[int, int] = {}
        self._floor = self._free = self._since = self.room = 0

    def free(self) -> int:
        try:
            return shutil.disk_usage(self.folder).free
        except OSError:
            return self._free

    def begin(self) -> None:
        self._free, self._since = self.free(), time.time_ns()
        self._floor = _floor(self._reserve, self._free)
        self.room = self._free - self._floor

    def is_short(self) -> bool:
        with suppress(OSError):
            disk = os.statvfs(self.folder)
            if disk.f_files and disk.f_favail < _FEW_INODES:  # Some file systems count none.
                return True
        return self.free() < self._reserve // 4

    def culprit(self, trees: Sequence[CommandTree]) -> CommandTree | None:
        free = self.free()
        taken, self.room = self._free - free, free - self._floor
        if 0 <= taken < MB:
            return None
        before, since = self._writing, self._since
        self._free, self._since = free, time.time_ns()
        near = trees if self.room < _NEAR else ()
        self._writing = {tree.subreaper: self._sample(tree) for tree in near}
        # Small files are seldom caught open. But counts do not agree again and again by chance.
        self._matches = {
            key: self._matches.get(key, 0) + 1
            for key, now in self._writing.items()
            if key in before and 0.7 * taken < now.counted - before[key].counted < 1.4 * taken
        }
        if self.room >= 0 or taken < 0:
            return None

        def share(tree: CommandTree) -> int:
            now, then = self._writing[tree.subreaper], before.get(tree.subreaper, _Writing(0, {}))
            if self._matches.get(tree.subreaper, 0) >= _MATCHES_TO_BLAME:
                return taken
            grown = 0
            for inode, status in now.files.items():
                if old := then.files.get(inode):
                    grown += max(status.st_blocks - old.st_blocks, 0) * 512
                elif status.st_ctime_ns > since - _CLOCK_LAG_NS:
                    return now.counted - then.counted  # It goes from file to file.
            return grown

        # Whatever else takes the space, a command that takes little of it goes on.
        return max((tree for tree in trees if share(tree) > taken // 4), key=share, default=None)

    def reason(self) -> str:
        return _filling(self.folder, f"{self._free // MB:,} MB are left")

    def _sample(self, tree: CommandTree) -> _Writing:
        files = {}
        for path, status in tree.written_files():
            with suppress(OSError):
                # An overlay has a device number of its own, but the size of the disk behind it.
                if status.st_dev == self.device or os.statvfs(path).f_blocks == self._blocks:
                    files[status.st_ino] = status
        # Only a file system on a block device is sure to count the pages that are dirtied.
        counter = "write_bytes" if os.major(self.device) else "wchar"
        return _Writing(tree.counted("io", counter)[counter], files)


class InodeGauge:
    """How many more files one file system can hold."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ticks: dict[int, int] = {}
        self._floor = self._free = 0
        self.room = _NEAR

    def begin(self) -> None:
        with suppress(OSError):
            disk = os.statvfs(self._folder)
            self._free, self._ticks = disk.f_favail, {}
            self._floor = _floor(min(disk.f_files // 4, _MOST_INODES_RESERVED), self._free)

    def culprit(self, trees: Sequence[CommandTree]) -> CommandTree | None:
        """The kernel does not count who makes files, but making them keeps it busy."""
        if not self._floor:  # Some file systems count none.
            return None
        free = os.statvfs(self._folder).f_favail
        taken, self._free = self._free - free, free
        self.room = (free - self._floor) * _BYTES_PER_INODE
        before, self._ticks = self._ticks, {tree.subreaper: tree.kernel_ticks for tree in trees}
        if self.room >= 0 or taken <= 0:
            return None

        def work(tree: CommandTree) -> int:
            return tree.kernel_ticks - before.get(tree.subreaper, tree.kernel_ticks)

        return max((tree for tree in trees if work(tree) > 0), key=work, default=None)

    def reason(self) -> str:
        return _filling(self._folder, f"only {self._free:,} more files fit (inodes)")


class SpareRoom:
    """Blocks that cake holds on its own disk, since one `fallocate` can take all the others."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None

    def adjust(self) -> None:
        """Gives them up if the disk is full, and takes them again once there is room."""
        if sys.platform != "linux":
            return
        with suppress(OSError):
            total, _, free = shutil.disk_usage(self._folder)
            size = min(total // 32, _MOST_SPARE)
            if free < size:
                self.release()
            # In memory they would cost as much, and a failed `fallocate` keeps nothing there.
            elif not self._file and free > 4 * size and os.major(self._folder.stat().st_dev):
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                os.posix_fallocate(self._file.fileno(), 0, size)

    def release(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
