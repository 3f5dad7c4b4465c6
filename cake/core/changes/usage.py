"""Reads from /proc how much a sandbox's processes have computed and written."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from cake.core.procfs import file_system_kinds, listed_processes, process_status

_COUNTING_FILE_SYSTEMS = ("ext2", "ext3", "ext4")
"""They have no reflinks, which fill a file without dirtying a page."""
_WORKER = "cake-worker"

Activity = Literal["ran", "spawned", "wrote", "dirtied"]


class UsageSample(NamedTuple):
    time: int
    cpu: dict[int, int]
    is_running: bool
    dirtied: int
    """Bytes of disk pages. A process's count includes the children that it has collected."""
    written: int
    """Bytes given to write calls, also those to pipes and to pages that were dirty already."""
    hidden: dict[int, tuple[int, int]] | None
    """Changes when a process whose counts cannot be read may have added to them."""
    collected: int
    """Grows with each child that has ended, also one that no sample saw."""

    def activities_since(self, earlier: "UsageSample") -> set[Activity]:
        found: dict[Activity, bool] = {
            "ran": not self.is_idle_since(earlier),
            "spawned": self._has_spawned(earlier),
            "wrote": self.written != earlier.written,
            "dirtied": self.dirtied_since(earlier) != 0,
        }
        return {activity for activity, happened in found.items() if happened}

    def is_idle_since(self, earlier: "UsageSample") -> bool:
        return not self.is_running and self.cpu == earlier.cpu and not self._has_spawned(earlier)

    def _has_spawned(self, earlier: "UsageSample") -> bool:
        return self.cpu.keys() != earlier.cpu.keys() or self.collected != earlier.collected

    def dirtied_since(self, earlier: "UsageSample") -> int | None:
        """None if it is not known."""
        is_known = self.hidden is not None and self.hidden == earlier.hidden
        return (
            self.dirtied - earlier.dirtied if is_known and self.dirtied >= earlier.dirtied else None
        )


class UsageMeter:
    def __init__(self) -> None:
        self._parents: dict[tuple[int, int], int] = {}

    def sample(self, top: int) -> UsageSample | None:
        """Of `top` and all below it. None if processes come and go too fast to be counted."""
        for _ in range(3):
            with suppress(OSError, IndexError):
                return _usage(self._tree(top))
        return None

    def _tree(self, top: int) -> list[int]:
        alive = listed_processes()
        parents, children = {}, dict[int, list[int]]()
        for key in alive.items():
            parent = self._parents.get(key)
            if parent != 0 and parent not in alive:
                try:
                    parent = process_status(key[0]).parent
                except OSError:
                    continue  # It has ended, so its parent has its counts.
            parents[key] = parent or 0
            children.setdefault(parent or 0, []).append(key[0])
        self._parents = parents
        tree = [top]
        for pid in tree:
            tree += children.pop(pid, [])
        return tree


def _usage(pids: list[int]) -> UsageSample:
    cpu, hidden, is_running, is_complete = {}, {}, False, True
    dirtied = written = collected = workers = 0
    for pid in pids:
        status = process_status(pid)
        is_worker = status.name == _WORKER
        workers += is_worker
        # The supervisor and the worker wake by themselves, as to look for ports, and write nothing
        # then. A command can take their name, but not their place at the top.
        is_ours = is_worker and workers <= 2
        # The clock that `clock_getcpuclockid` gives, which counts every thread.
        cpu[pid] = 0 if is_ours else time.clock_gettime_ns(~pid << 3 | 2)
        collected += status.child_faults
        is_running |= status.is_running and not is_ours
        # The children of a process that ignores them take their counts with them.
        is_complete &= not status.ignored_signals >> signal.SIGCHLD - 1 & 1
        try:
            counts = Path(f"/proc/{pid}/io").read_bytes().split()
            written += int(counts[3])
            dirtied += int(counts[11])
        except PermissionError:
            # cake's own processes only pass output on, but they collect the commands.
            hidden[pid] = status.child_faults, 0 if is_worker else cpu[pid]
    unread = hidden if is_complete else None
    return UsageSample(time.time_ns(), cpu, is_running, dirtied, written, unread, collected)


def counts_dirty_pages(folder_fd: int) -> bool:
    """Whether writing a small file there shows in the counts. The file never has a name."""
    with suppress(OSError):
        kind = file_system_kinds().get(os.fstat(folder_fd).st_dev)
        if sys.platform == "linux" and kind in _COUNTING_FILE_SYSTEMS:
            flags = os.O_TMPFILE | os.O_WRONLY
            with open(os.open(".", flags, 0o600, dir_fd=folder_fd), "wb", buffering=0) as file:
                before = _own_dirtied()
                file.write(b".")
                return _own_dirtied() > before
    return False


def _own_dirtied() -> int:
    return int(Path("/proc/thread-self/io").read_bytes().split()[11])
