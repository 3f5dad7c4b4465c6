"""Runs commands so that every descendant can be found again, and passes on what they print."""

import fcntl
import os
import signal
import socket
from contextlib import suppress
from functools import partial

from . import git_programs, kernel, wire
from .limits import KillOrder, fork_when_free, limit_processes
from .loopback import Loopback
from .supervisor import end_descendants, reap
from .wire import Fields, PollLoop

_KILLED = 128 + signal.SIGKILL


class _Subreaper:
    """A process that runs one command at a time and adopts whatever that command orphans.

    A daemon therefore stays below the subreaper of the command that started it. One that is
    left without children takes the next command, so the usual command costs no fork.
    """

    def __init__(self, setup: Fields, order: KillOrder) -> None:
        self.socket, theirs = socket.socketpair()
        with order.first():
            self.pid = fork_when_free()
            if not self.pid:
                try:
                    os.closerange(3, theirs.fileno())
                    os.closerange(theirs.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
                    _run_commands(theirs, setup)
                finally:
                    os._exit(0)
        theirs.close()

    def start(self, request: Fields, streams: list[int]) -> None:
        socket.send_fds(self.socket, [b"."], streams)
        self.socket.sendall(wire.frame(wire.RUN, 0, wire.pack(request)))

    def outcome(self) -> tuple[int, bool] | None:
        """The exit code and whether anything still runs, or None if the subreaper is gone."""
        with suppress(OSError):
            if report := self.socket.recv(2):
                return report[0], bool(report[1])
        return None


def _run_commands(worker: socket.socket, setup: Fields) -> None:
    os.setsid()  # Here, since Pythons built for an old libc cannot spawn into a new session.
    kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
    limit_processes(setup.get("process_ceiling"), own_namespace="root" in setup)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while streams := socket.recv_fds(worker, 1, 3)[1]:
        request, _ = wire.unpack(wire.receive(worker.fileno())[2])
        code = _run(request, streams, setup)
        lingering = reap()
        worker.send(bytes([code, lingering]))
        while lingering:
            os.wait()  # Raises when the last child has gone, which ends the subreaper.


def _run(request: Fields, streams: list[int], setup: Fields) -> int:
    argv, environment = request["argv"], setup["environment"] | request["env"]
    if plan := request.get("git_relay"):
        environment |= git_programs.variables(plan, environment, setup["workspace"])
    try:
        for fd in streams:
            os.set_inheritable(fd, False)
        os.chdir(setup["cwd"] if os.path.isdir(setup["cwd"]) else setup["workspace"])
        os.putenv("PATH", environment.get("PATH", os.defpath))
        pid = os.posix_spawnp(
            argv[0],
            argv,
            environment,
            file_actions=[(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(streams)],
            setpgroup=0,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        os.write(streams[2], f"{argv[0][:200]}: {reason}\n".encode(errors="replace"))
        return 127 if isinstance(error, FileNotFoundError) else 126
    finally:
        for fd in streams:
            os.close(fd)
    while (ended := os.wait())[0] != pid:
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    return code if code >= 0 else 128 - code


class _Command:
    def __init__(self, number: int, request: Fields, subreaper: _Subreaper) -> None:
        self.number = number
        self.subreaper = subreaper
        self.keep: int | None = request["keep"]
        self.kill_after: int | None = request["kill_after"]
        self.pipes: dict[int, int] = {}
        self.sizes = {wire.STDOUT: 0, wire.STDERR: 0}
        self.tail = b""
        self.finished = False


class CommandRunner:
    def __init__(
        self, loop: PollLoop, setup: Fields, loopback: Loopback | None, order: KillOrder
    ) -> None:
        self._order = order
        self._loop = loop
        self._loopback = loopback
        if loopback:
            loopback.subreapers = self._busy_subreapers
        self._setup = setup
        self._running: dict[int, _Command] = {}
        self._idle: list[_Subreaper] = []
        self._lingering: set[_Subreaper] = set()
        self._release(_Subreaper(setup, order))

    def start(self, number: int, request: Fields, stdin: bytes) -> None:
        subreaper = self._idle.pop() if self._idle else _Subreaper(self._setup, self._order)
        command = self._running[number] = _Command(number, request, subreaper)
        if self._loopback:
            self._loopback.before_command(subreaper.pid, request["network"])
        # A file in memory, so that a command that never reads its input holds nobody up.
        ends = [kernel.memory_file("stdin") if stdin else os.open(os.devnull, os.O_RDONLY)]
        if stdin:
            wire.write_all(ends[0], stdin)
            os.lseek(ends[0], 0, os.SEEK_SET)
        for kind in [wire.STDOUT] if request["merge_stderr"] else [wire.STDOUT, wire.STDERR]:
            ours, theirs = os.pipe()
            os.set_blocking(ours, False)
            command.pipes[ours] = kind
            ends.append(theirs)
            self._loop.watch(ours, partial(self._on_output, command, ours))
        self._loop.watch(subreaper.socket.fileno(), partial(self._on_exit, command))
        with suppress(ConnectionError):  # A subreaper that was just killed is noticed by the loop.
            subreaper.start(request, [ends[0], ends[1], ends[-1]])
        for fd in ends:
            os.close(fd)

    def kill(self, number: int) -> None:
        if command := self._running.pop(number, None):
            self._end_tree(command.subreaper)
            self._finish(command, _KILLED)

    def _busy_subreapers(self) -> set[int]:
        running = (command.subreaper for command in self._running.values())
        return {subreaper.pid for subreaper in (*running, *self._lingering)}

    def _on_output(self, command: _Command, pipe: int) -> None:
        self._read(command, pipe, wire.CHUNK)
        if command.kill_after is not None and sum(command.sizes.values()) > command.kill_after:
            self.kill(command.number)

    def _read(self, command: _Command, pipe: int, limit: int) -> None:
        try:
            data = os.read(pipe, limit)
        except BlockingIOError:
            return
        if not data:
            self._loop.forget(pipe)
            os.close(pipe)
            del command.pipes[pipe]
        elif not command.finished:  # Later output is drained, so that a server gets no SIGPIPE.
            kind = command.pipes[pipe]
            room = len(data) if command.keep is None else max(command.keep - command.sizes[kind], 0)
            command.sizes[kind] += len(data)
            if room:
                self._loop.send(kind, command.number, data[:room])
            if kind == wire.STDOUT and room < len(data):
                command.tail = (command.tail + data[room:])[-wire.TAIL :]

    def _on_exit(self, command: _Command) -> None:
        outcome = command.subreaper.outcome()
        if outcome is None:
            self.kill(command.number)
            return
        del self._running[command.number]
        code, lingering = outcome
        self._release(command.subreaper, lingering=lingering)
        self._finish(command, code)

    def _finish(self, command: _Command, code: int) -> None:
        # One read takes all that the command wrote; a background writer could go on for ever.
        for pipe in list(command.pipes):
            self._read(command, pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
        command.finished = True
        if self._loopback:
            self._loopback.after_command(command.subreaper.pid)
        fields = {"code": code, "size": sum(command.sizes.values())}
        self._loop.send(wire.DONE, command.number, wire.pack(fields, command.tail))

    def _release(self, subreaper: _Subreaper, *, lingering: bool = False) -> None:
        if lingering:
            self._lingering.add(subreaper)
            self._loop.send(wire.BUSY, 0)
        else:
            self._idle.append(subreaper)
        self._loop.watch(subreaper.socket.fileno(), partial(self._on_subreaper_gone, subreaper))

    def _on_subreaper_gone(self, subreaper: _Subreaper) -> None:
        lingered = subreaper in self._lingering
        if lingered:
            self._lingering.remove(subreaper)
        else:
            self._idle.remove(subreaper)
        self._end_tree(subreaper)
        if lingered and not self._lingering:
            self._loop.send(wire.QUIET, 0)

    def _end_tree(self, subreaper: _Subreaper) -> None:
        """End a subreaper with all below it, also if a command killed the subreaper first."""
        self._loop.forget(subreaper.socket.fileno())
        subreaper.socket.close()
        others = [
            *self._idle,
            *self._lingering,
            *(command.subreaper for command in self._running.values()),
        ]
        end_descendants(spare={other.pid for other in others})
