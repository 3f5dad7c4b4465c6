"""Ends the command that passes a limit, and says so in its result or in the next one.

It runs in cake, where no command can stop it, and only while something runs for long.
"""

import asyncio
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from cake.config.paths import data_dir
from cake.core.sandbox.interface import Command, Finished, Resource
from cake.core.sandbox.limits.bounds import MB, Bounds
from cake.core.sandbox.limits.cgroup import Cgroup, delegated_folder
from cake.core.sandbox.limits.disk import DiskGauge, InodeGauge, SpareRoom
from cake.core.sandbox.limits.memory import MemoryGauge
from cake.core.sandbox.limits.processes import CommandTree, TreeFinder
from cake.core.sandbox.policy import Policy
from cake.core.sandbox.worker.wire import Fields
from cake.text import one_line

_KILLED = 128 + signal.SIGKILL
_SHORTEST_PAUSE, _USUAL_PAUSE, _LONGEST_PAUSE = 0.01, 0.1, 1.0
_FASTEST_GROWTH = 4096 * MB
"""Bytes a second, of memory or of disk."""
_PAUSE_PER_WORK = 20


class _Kill(NamedTuple):
    limit: Resource
    reason: str
    program: str
    calls: frozenset[object]
    """Those that ran at the time. If none of them ends by it, it hit a background process."""


class LimitWatcher:
    def __init__(
        self, bounds: Bounds, setup: Fields, policy: Policy | None, *, engine_memory: bool = False
    ) -> None:
        """`engine_memory` says that a container engine enforces the memory limit."""
        self.bounds = bounds
        self._scratch: str | None = setup.get("scratch")
        self._private = ["/tmp", "/var/tmp", "/dev/shm"] if policy and not self._scratch else []
        self._measures_memory = bool(bounds.memory) and not engine_memory
        self._disks = _disks(setup, policy)
        self._gauges: list[DiskGauge | InodeGauge] = [*self._disks]
        self._gauges += [InodeGauge(disk.folder) for disk in self._disks]
        self._spare = SpareRoom(data_dir())
        self._finder: TreeFinder | None = None
        self._memory: MemoryGauge | None = None
        self._cgroup: Cgroup | None = None
        self._calls: frozenset[object] = frozenset()
        self._kills: list[_Kill] = []
        self._killed: set[int] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._lock = threading.Lock()
        self._is_watching = False
        self.lingers = False

    def attach(self, supervisor: int | None, *, is_child: bool) -> None:
        """A new worker has started, and has not forked yet if it `is_child` of cake."""
        self.detach()
        if not supervisor or sys.platform != "linux":
            return
        self._finder = TreeFinder(supervisor)
        self._spare.adjust()
        memory = self.bounds.memory
        if self._measures_memory:
            self._memory = MemoryGauge(self.bounds, self._private, self._scratch)
        if is_child and (parent := delegated_folder()):
            # Above the limit, since the kernel picks the largest process, not the one to blame.
            ceilings = {
                "memory.max": memory and memory + memory // 8 + 32 * MB,
                "pids.max": self.bounds.process_ceiling,
            }
            with suppress(OSError):
                self._cgroup = Cgroup(parent, supervisor, ceilings)

    def detach(self) -> None:
        self._finder = None
        self._spare.release()
        if self._cgroup:
            self._cgroup.remove()
            self._cgroup = None

    @contextmanager
    def watching(self) -> Iterator[object]:
        """Surrounds a command, and gives the token for `explain`."""
        call = object()
        if not self._calls:
            for gauge in self._gauges:
                gauge.begin()
        self._calls |= {call}
        self._timer = self._timer or asyncio.get_running_loop().call_later(
            _SHORTEST_PAUSE, self._start
        )
        try:
            yield call
        finally:
            self._calls -= {call}
            if self._finder:
                self._spare.adjust()
            if self._timer and not self._is_needed():
                self._timer.cancel()
                self._timer = None

    def explain(self, call: object, command: Command, finished: Finished, last: bytes) -> Finished:
        """Adds what the limits did to a command that has ended. Its output ended with `last`."""
        notes = []
        for kill in list(self._kills):
            if finished.exit_code == _KILLED and call in kill.calls:
                notes.append(f"Killed: {kill.reason}.")
                finished = finished._replace(limit=kill.limit)
            elif command.is_shown and kill.calls.isdisjoint(self._calls):
                notes.append(f"A background process ({kill.program}) was killed: {kill.reason}.")
            else:
                continue
            self._kills.remove(kill)
        if command.is_shown and self._cgroup and self._cgroup.has_killed():
            notes.append(f"A process was killed: {self.bounds.memory_reason()}.")
        return finished._replace(notes=[*(notes or self._refusal_notes(last)), *finished.notes])

    def _refusal_notes(self, output: bytes) -> list[str]:
        if b"fork: retry: Resource temporarily unavailable" in output and self.bounds.processes:
            return [f"A process could not start: {self.bounds.process_reason()}."]
        if b"no space left on device" not in output.lower():
            return []
        if short := next((disk for disk in self._disks if disk.is_short()), None):
            return [f"The disk that holds {short.folder} is full. Remove what is not needed."]
        if not (self._private and self.bounds.temporary):
            return []
        return [
            "If that was /tmp or another temporary folder: they are in memory, and hold at most "
            f"{self.bounds.temporary // MB:,} MB together. Remove files there, write to the "
            f"project, or the user can raise {self.bounds.memory_setting}."
        ]

    def _is_needed(self) -> bool:
        return bool(self._finder and (self._calls or self.lingers))

    def _start(self) -> None:
        self._timer = None
        with self._lock:
            if not self._is_watching and self._is_needed():
                self._is_watching = True
                threading.Thread(target=self._watch, name="limits", daemon=True).start()

    def _watch(self) -> None:
        while True:
            with self._lock:
                self._is_watching = self._is_needed()
                if not self._is_watching:
                    return
            started = time.thread_time()
            with suppress(OSError):  # Such as no free descriptor, or a worker that has just gone.
                self._check()
            work = time.thread_time() - started
            gauges = (self._memory, *self._gauges)
            room = min((gauge.room for gauge in gauges if gauge), default=_FASTEST_GROWTH)
            pause = min(max(room / _FASTEST_GROWTH, _SHORTEST_PAUSE), _USUAL_PAUSE)
            time.sleep(
                min(max(pause, work * _PAUSE_PER_WORK * pause / _USUAL_PAUSE), _LONGEST_PAUSE)
            )

    def _check(self) -> None:
        finder = self._finder
        found = finder.find() if finder else []
        # What a dying command still holds must not cost a second one its life.
        self._killed &= {tree.subreaper for tree in found}
        trees = [tree for tree in found if tree.subreaper not in self._killed]
        most = self.bounds.processes
        if most and sum(tree.threads for tree in trees) > most:
            large = [tree for tree in trees if tree.threads > most // 10] or trees
            newest = max(large, key=lambda tree: tree.started)
            self._kill(newest, "process", self.bounds.process_reason())
        elif self._memory and (tree := self._memory.culprit(trees)):
            self._kill(tree, "memory", self.bounds.memory_reason())
        else:
            for gauge in self._gauges:
                if tree := gauge.culprit(trees):
                    self._kill(tree, "disk", gauge.reason())
                    return

    def _kill(self, tree: CommandTree, limit: Resource, reason: str) -> None:
        largest = max(tree.members, key=lambda member: member.resident)
        self._kills.append(_Kill(limit, reason, one_line(largest.name), self._calls))
        self._killed.add(tree.subreaper)
        tree.kill()


def _disks(setup: Fields, policy: Policy | None) -> Sequence[DiskGauge]:
    folders = [Path(setup["workspace"]), Path.home(), Path("/tmp")]
    if policy:
        staged = {layer.lower: layer.upper for layer in policy.layers}
        folders = [staged.get(path, path) for path in policy.writable]
        folders += [policy.home_store] if policy.home_store else []
    if scratch := setup.get("scratch"):
        folders += [Path(scratch).parent, Path("/dev/shm")]
    disks: dict[int, DiskGauge] = {}
    for folder in filter(os.path.isdir, folders):
        with suppress(OSError):
            disk = DiskGauge(folder)
            disks.setdefault(disk.device, disk)
    return list(disks.values())
