"""Reads one SETUP from stdin, builds the walls it describes, then serves requests.

SETUP holds `cwd`, `workspace`, `environment`, `home_files` and `relay`. With `root` the worker
enters namespaces and builds a new root, and with `landlock` it applies those rules. Without
either it adds no wall, as in a container that is the wall already. `scratch` names a folder that
is to last as long as the worker, and `network` is the plan for a loopback of its own.
`temporary_bytes` sizes the folders in memory, and `process_ceiling` is where forks begin to fail.
"""

import errno
import os
from collections.abc import Callable
from contextlib import suppress

from . import files, kernel, mounts, wire
from .commands import CommandRunner
from .copies import protect_control_files
from .limits import KillOrder
from .loopback import Loopback, prepare_namespace, replace_name_files
from .relay import Relay
from .supervisor import end_descendants, split_off_supervisor
from .wire import Fields, PollLoop

with suppress(ImportError):  # A container needs no `landlock` package.
    from . import rules


def main() -> None:
    # No command may inherit the line to cake.
    incoming, outgoing = os.dup(0), os.dup(1)
    for fd in (0, 1):
        os.dup2(2, fd)
    kernel.prctl(kernel.PR_SET_NAME, b"cake-worker")
    loop = PollLoop(outgoing)
    with suppress(EOFError, ConnectionError):
        _, number, payload = wire.receive(incoming)
        setup, _ = wire.unpack(payload)
        try:
            server = _Server(loop, incoming, setup)
        except OSError as error:
            loop.send(wire.FAILED, number, _failure(error))
        else:
            loop.send(wire.DONE, number, wire.pack({"port": server.port}))
            loop.run()
    os._exit(0)


class _Server:
    def __init__(self, loop: PollLoop, incoming: int, setup: Fields) -> None:
        self._loop = loop
        self._incoming = incoming
        self._cwd: str = setup["cwd"]
        root, landlock = setup.get("root"), setup.get("landlock")
        network = setup.get("network")
        if root:
            mounts.enter_namespaces(own_network=root["own_network"])
        if root and network:
            prepare_namespace(network)
        self._supervisor = split_off_supervisor(incoming, root, setup.get("scratch"))
        order = KillOrder()
        if root:
            mounts.build_root(root, setup.get("temporary_bytes"))
            protect_control_files(root)
        if root and network:
            replace_name_files(network)
        self.port = None
        if setup["relay"]:
            self._relay = Relay(loop)
            self.port = self._relay.proxy_place[1]
        self._loopback = Loopback(loop, self._relay, network) if network else None
        if landlock:
            kernel.leave_session_keyring()
            kernel.drop_privileges()
            rules.restrict(landlock, min(rules.running_abi(), landlock["abi"]), self.port)
        kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
        kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
        files.write_home_files(setup["home_files"])
        self._commands = CommandRunner(loop, setup, self._loopback, order)
        loop.watch(incoming, self._serve)
        loop.watch(self._supervisor.fileno(), self._on_supervisor_gone)

    def _on_supervisor_gone(self) -> None:
        end_descendants()
        raise EOFError

    def _serve(self) -> None:
        kind, number, payload = wire.receive(self._incoming)
        if kind == wire.RUN:
            self._commands.start(number, *wire.unpack(payload))
        elif kind == wire.KILL:
            self._commands.kill(number)
        elif kind == wire.NETWORK and self._loopback:
            self._loopback.handle(wire.unpack(payload)[0])
        elif kind in (wire.OPENED, wire.DATA, wire.ACK, wire.CLOSED):
            self._relay.handle(kind, number, payload)
        else:
            self._answer(number, lambda: self._perform(kind, *wire.unpack(payload)))

    def _answer(self, number: int, work: Callable[[], bytes]) -> None:
        try:
            kind, payload = wire.DONE, work()
        except OSError as error:
            kind, payload = wire.FAILED, _failure(error)
        except (ValueError, OverflowError, RecursionError) as error:
            kind, payload = wire.FAILED, _failure(OSError(errno.EINVAL, str(error)))
        self._loop.send(kind, number, payload)

    def _perform(self, kind: int, request: Fields, data: bytes) -> bytes:
        if kind == wire.REMOUNT:
            self._supervisor.send(b".")
            return wire.pack({"mounted": self._supervisor.recv(1) == b"y"})
        path = os.path.join(self._cwd, request["path"])
        if kind == wire.READ:
            return wire.pack({}, files.read(path, request["offset"], request["limit"]))
        if kind == wire.LOCATE:
            return wire.pack({"path": os.path.realpath(path), "stamp": files.stamp(path)})
        if kind == wire.WRITE:
            if request["stamp"] not in (None, files.stamp(path)):
                raise OSError(errno.ESTALE, "It changed meanwhile")
            return wire.pack({"new": files.write(path, data)})
        return wire.pack({}, files.list_dir(path))


def _failure(error: OSError) -> bytes:
    step = str(error.filename or "")[:4096]
    return wire.pack({"errno": error.errno or errno.EIO, "text": error.strerror, "step": step})
