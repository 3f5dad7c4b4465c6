"""Reads from /proc how much a sandbox's processes have computed and written."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

_COUNTING_FILE_SYSTEMS = ("ext2", "ext3", "ext4")
"""They have no reflinks, which fill a file without dirtying a page."""
_STATE, _PARENT, _CHILD_FAULTS, _IGNORED_SIGNALS = 0, 1, 8, 30
_WORKER = b"cake-worker"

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
        # The inode tells a process from an earlier one with its number.
        with os.scandir("/proc") as found:
            keys = [(int(each.name), each.inode()) for each in found if each.name.isdigit()]
        alive = {pid for pid, _ in keys}
        parents, children = {}, dict[int, list[int]]()
        for key in keys:
            parent = self._parents.get(key)
            if parent != 0 and parent not in alive:
                try:
                    parent = int(_status(key[0])[1][_PARENT])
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
        name, status = _status(pid)
        workers += name == _WORKER
        # The supervisor and the worker wake by themselves, as to look for ports, and write nothing
        # then. A command can take their name, but not their place at the top.
        is_ours = name == _WORKER and workers <= 2
        # The clock that `clock_getcpuclockid` gives, which counts every thread.
        cpu[pid] = 0 if is_ours else time.clock_gettime_ns(~pid << 3 | 2)
        collected += int(status[_CHILD_FAULTS])
        is_running |= status[_STATE] in (b"R", b"D") and not is_ours
        # The children of a process that ignores them take their counts with them.
        is_complete &= not int(status[_IGNORED_SIGNALS]) >> signal.SIGCHLD - 1 & 1
        try:
            counts = Path(f"/proc/{pid}/io").read_bytes().split()
            written += int(counts[3])
            dirtied += int(counts[11])
        except PermissionError:
            # cake's own processes only pass output on, but they collect the commands.
            hidden[pid] = int(status[_CHILD_FAULTS]), 0 if name == _WORKER else cpu[pid]
    unread = hidden if is_complete else None
    return UsageSample(time.time_ns(), cpu, is_running, dirtied, written, unread, collected)


def _status(pid: int) -> tuple[bytes, list[bytes]]:
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        start, _, rest = file.read().rpartition(b")")
    return start.partition(b"(")[2], rest.split()


def counts_dirty_pages(folder_fd: int) -> bool:
    """Whether writing a small file there shows in the counts. The file never has a name."""
    with suppress(OSError):
        device = os.fstat(folder_fd).st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        mounts = os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines()
        kinds = {m.partition(" - ")[2].split()[0] for m in mounts if m.split()[2] == number}
        if sys.platform == "linux" and not kinds.isdisjoint(_COUNTING_FILE_SYSTEMS):
            flags = os.O_TMPFILE | os.O_WRONLY
            with open(os.open(".", flags, 0o600, dir_fd=folder_fd), "wb", buffering=0) as file:
                before = _own_dirtied()
                file.write(b".")
                return _own_dirtied() > before
    return False


def _own_dirtied() -> int:
    return int(Path("/proc/thread-self/io").read_bytes().split()[11])
