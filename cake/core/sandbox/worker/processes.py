"""Starts commands so that every descendant can be found again, and ends them."""

import os
import signal
import socket
import time
from collections.abc import Container
from contextlib import suppress

from . import kernel, wire
from .wire import Fields


class Keeper:
    """A process that runs one command at a time and adopts whatever that command orphans.

    A daemon therefore stays below the keeper of the command that started it. A keeper that is
    left without children takes the next command, so the usual command costs no fork.
    """

    def __init__(self, setup: Fields) -> None:
        self.socket, theirs = socket.socketpair()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.closerange(3, theirs.fileno())
                os.closerange(theirs.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
                _keep(theirs, setup)
            finally:
                os._exit(0)
        theirs.close()

    def start(self, request: Fields, streams: list[int]) -> None:
        socket.send_fds(self.socket, [b"."], streams)
        self.socket.sendall(wire.frame(wire.RUN, 0, wire.pack(request)))

    def outcome(self) -> tuple[int, bool] | None:
        """The exit code and whether anything still runs, or None if the keeper is gone."""
        with suppress(OSError):
            if report := self.socket.recv(2):
                return report[0], bool(report[1])
        return None


def _keep(worker: socket.socket, setup: Fields) -> None:
    os.setsid()  # Here, since Pythons built for an old libc cannot spawn into a new session.
    kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while streams := socket.recv_fds(worker, 1, 3)[1]:
        request, _ = wire.unpack(wire.receive(worker.fileno())[2])
        code = _run(request, streams, setup)
        lingering = reap()
        worker.send(bytes([code, lingering]))
        while lingering:
            os.wait()  # Raises when the last child has gone, which ends the keeper.


def _run(request: Fields, streams: list[int], setup: Fields) -> int:
    argv, environment = request["argv"], setup["environment"] | request["env"]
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


def reap() -> bool:
    """Collect the children that have ended. True if others still run."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def end_descendants(spare: Container[int] = ()) -> None:
    """Kill everything below this process, which adopts orphans, but the trees of `spare`."""
    while doomed := _descendants(spare):
        for pid in doomed:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.001)
        reap()


def _descendants(spare: Container[int]) -> list[int]:
    if not reap():
        return []
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            parent = int(file.read().rpartition(b")")[2].split()[1])
            os.kill(int(name), 0)  # One that became another user's cannot be waited out.
            children.setdefault(parent, []).append(int(name))
    found = [pid for pid in children.pop(os.getpid(), []) if pid not in spare]
    for pid in found:
        found += children.pop(pid, [])
    return found
