"""Runs commands and passes on a bounded part of what they print."""

import fcntl
import os
import signal
from contextlib import suppress
from functools import partial

from . import kernel, wire
from .loop import Loop
from .processes import Keeper, end_descendants
from .wire import Fields

_KILLED = 128 + signal.SIGKILL


class _Job:
    def __init__(self, number: int, request: Fields, keeper: Keeper) -> None:
        self.number = number
        self.keeper = keeper
        self.keep: int | None = request["keep"]
        self.kill_after: int | None = request["kill_after"]
        self.pipes: dict[int, int] = {}
        self.sizes = {wire.STDOUT: 0, wire.STDERR: 0}
        self.tail = b""
        self.finished = False


class Jobs:
    def __init__(self, loop: Loop, setup: Fields) -> None:
        self._loop = loop
        self._setup = setup
        self._running: dict[int, _Job] = {}
        self._idle: list[Keeper] = []
        self._lingering: set[Keeper] = set()
        self._rest(Keeper(setup))

    def start(self, number: int, request: Fields, stdin: bytes) -> None:
        keeper = self._idle.pop() if self._idle else Keeper(self._setup)
        job = self._running[number] = _Job(number, request, keeper)
        # A file in memory, so that a command that never reads its input holds nobody up.
        ends = [kernel.memory_file("stdin") if stdin else os.open(os.devnull, os.O_RDONLY)]
        if stdin:
            wire.write_all(ends[0], stdin)
            os.lseek(ends[0], 0, os.SEEK_SET)
        for kind in [wire.STDOUT] if request["merge_stderr"] else [wire.STDOUT, wire.STDERR]:
            ours, theirs = os.pipe()
            os.set_blocking(ours, False)
            job.pipes[ours] = kind
            ends.append(theirs)
            self._loop.watch(ours, partial(self._hear, job, ours))
        self._loop.watch(keeper.socket.fileno(), partial(self._conclude, job))
        with suppress(ConnectionError):  # A keeper that was just killed is noticed by the loop.
            keeper.start(request, [ends[0], ends[1], ends[-1]])
        for fd in ends:
            os.close(fd)

    def kill(self, number: int) -> None:
        if job := self._running.pop(number, None):
            self._dismiss(job.keeper)
            self._finish(job, _KILLED)

    def _hear(self, job: _Job, pipe: int) -> None:
        self._read(job, pipe, wire.CHUNK)
        if job.kill_after is not None and sum(job.sizes.values()) > job.kill_after:
            self.kill(job.number)

    def _read(self, job: _Job, pipe: int, limit: int) -> None:
        try:
            data = os.read(pipe, limit)
        except BlockingIOError:
            return
        if not data:
            self._loop.forget(pipe)
            os.close(pipe)
            del job.pipes[pipe]
        elif not job.finished:  # Later output is drained, so that a server gets no SIGPIPE.
            kind = job.pipes[pipe]
            room = len(data) if job.keep is None else max(job.keep - job.sizes[kind], 0)
            job.sizes[kind] += len(data)
            if room:
                self._loop.send(kind, job.number, data[:room])
            if kind == wire.STDOUT and room < len(data):
                job.tail = (job.tail + data[room:])[-wire.TAIL :]

    def _conclude(self, job: _Job) -> None:
        outcome = job.keeper.outcome()
        if outcome is None:
            self.kill(job.number)
            return
        del self._running[job.number]
        code, lingering = outcome
        self._rest(job.keeper, lingering=lingering)
        self._finish(job, code)

    def _finish(self, job: _Job, code: int) -> None:
        # One read takes all that the command wrote; a background writer could go on for ever.
        for pipe in list(job.pipes):
            self._read(job, pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
        job.finished = True
        fields = {"code": code, "size": sum(job.sizes.values())}
        self._loop.send(wire.DONE, job.number, wire.pack(fields, job.tail))

    def _rest(self, keeper: Keeper, *, lingering: bool = False) -> None:
        if lingering:
            self._lingering.add(keeper)
            self._loop.send(wire.BUSY, 0)
        else:
            self._idle.append(keeper)
        self._loop.watch(keeper.socket.fileno(), partial(self._bury, keeper))

    def _bury(self, keeper: Keeper) -> None:
        lingered = keeper in self._lingering
        self._lingering.remove(keeper) if lingered else self._idle.remove(keeper)
        self._dismiss(keeper)
        if lingered and not self._lingering:
            self._loop.send(wire.QUIET, 0)

    def _dismiss(self, keeper: Keeper) -> None:
        """End a keeper with all that it kept, also if a command killed the keeper first."""
        self._loop.forget(keeper.socket.fileno())
        keeper.socket.close()
        others = [*self._idle, *self._lingering, *(job.keeper for job in self._running.values())]
        end_descendants(spare={other.pid for other in others})
