"""Measures the memory that commands hold, and picks the one to end when it is too much.

Only pages that the kernel cannot drop count: reserved addresses and mapped files do not.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from cake.core.procfs import file_system_kinds
from cake.core.sandbox.limits.bounds import MB, Bounds
from cake.core.sandbox.limits.processes import CommandTree, read_counts

_BYTES_PER_INODE = 1024


class MemoryGauge:
    """`private` are the sandbox's own file systems in memory, by their paths inside.

    Without mounts, commands have the folder `scratch`, and share the host's /dev/shm.
    """

    def __init__(self, bounds: Bounds, private: Sequence[str], scratch: str | None) -> None:
        self._limit, self._temporary = bounds.memory or 0, bounds.temporary or 0
        self._private, self._scratch = private, scratch
        self._shared_files: set[str] = set()
        self._shared_memory = self._held = 0
        self._resident: dict[int, int] = {}
        self._written: dict[int, int] = {}
        self.room = self._limit

    def culprit(self, trees: Sequence[CommandTree]) -> CommandTree | None:
        before, self._resident = self._resident, {tree.subreaper: tree.resident for tree in trees}
        system = read_counts("/proc/meminfo")
        shared = system.get("Shmem", 0)
        swapped = system.get("SwapTotal", 0) - system.get("SwapFree", 0)
        if not self._private and abs(shared - self._shared_memory) > MB:
            self._shared_memory = shared
            self._note_shared_files(trees)
        # This sum is cheap and too high, so the exact one is seldom needed.
        self.room = self._limit - sum(self._resident.values()) - shared - swapped
        if self.room >= 0 or not trees:
            return None

        own = {tree.subreaper: _own_memory(tree) for tree in trees}
        earlier, self._held = self._held, self._in_folders(trees)
        written = {tree.subreaper: tree.counted("io", "wchar")["wchar"] for tree in trees}
        had_written, self._written = self._written, written
        wrote = sum(max(count - had_written.get(key, 0), 0) for key, count in written.items())
        is_filling = 0 < self._held - earlier <= 2 * wrote
        # Files that merely lie there must leave room for the command that removes them.
        held = self._held if is_filling else min(self._held, self._temporary)
        # A mapped page of shared memory is usually a page of one of those files.
        mapped = sum(each for _, each in own.values())
        self.room = self._limit - sum(each for each, _ in own.values()) - max(held, mapped)
        if self.room >= 0:
            return None

        def blame(tree: CommandTree) -> tuple[bool, bool, int]:
            """A large command that grows goes before a server that has long been as it is."""
            key = tree.subreaper
            size = sum(own[key]) + min(written[key], held)
            growth = tree.resident - before.get(key, 0)
            growth += min(written[key] - had_written.get(key, 0), max(self._held - earlier, 0))
            is_large = size > self._limit // 10
            return is_large, is_large and growth > MB, tree.started if is_large else size

        return max(trees, key=blame)

    def _in_folders(self, trees: Sequence[CommandTree]) -> int:
        used = {}
        for folder in self._private:
            for member in (member for tree in trees for member in tree.members):
                with suppress(OSError):
                    disk = os.statvfs(path := f"/proc/{member.pid}/root{folder}")
                    inodes = (disk.f_files - disk.f_ffree) * _BYTES_PER_INODE
                    if (device := os.stat(path).st_dev) not in self._host_devices:
                        used[device] = (disk.f_blocks - disk.f_bfree) * disk.f_frsize + inodes
                    break
        files = set(self._shared_files)
        if self._scratch and self._host_devices.get(os.stat(self._scratch).st_dev) == "tmpfs":
            files |= {f"{top}/{name}" for top, _, names in os.walk(self._scratch) for name in names}
        sizes = {}
        for path in files:
            with suppress(OSError):
                status = os.lstat(path)
                sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
        for path, status in (each for tree in trees for each in tree.written_files()):
            with suppress(OSError):
                if not status.st_nlink and os.readlink(path).startswith("/memfd:"):
                    sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
        return sum(used.values()) + sum(sizes.values())

    def _note_shared_files(self, trees: Sequence[CommandTree]) -> None:
        """Other programs write to /dev/shm too, so only files that a command had open count."""
        self._shared_files = set(filter(os.path.lexists, self._shared_files))
        for path, _ in (each for tree in trees for each in tree.written_files()):
            with suppress(OSError):
                if (name := os.readlink(path)).startswith("/dev/shm/"):
                    self._shared_files.add(name)

    @cached_property
    def _host_devices(self) -> dict[int, str]:
        """The kind of each of the host's file systems. A grant may put one in a private place."""
        return file_system_kinds()


def _own_memory(tree: CommandTree) -> tuple[int, int]:
    """Anonymous and shared memory, with each page divided among the processes that have it."""
    anonymous = shared = 0
    for member in tree.members:
        if counts := read_counts(f"/proc/{member.pid}/smaps_rollup"):
            anonymous += counts.get("Pss_Anon", 0) + counts.get("SwapPss", 0)
            shared += counts.get("Pss_Shmem", 0)
        else:  # A process can close that file to others, but not this one.
            counts = read_counts(f"/proc/{member.pid}/status")
            anonymous += counts.get("RssAnon", 0) + counts.get("VmSwap", 0)
            shared += counts.get("RssShmem", 0)
    return anonymous, shared
