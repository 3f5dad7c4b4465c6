"""Runs a trusted program outside the sandbox, and ends it with its children when it must."""

import asyncio
import fcntl
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from cake.core.sandbox.interface import Command, Finished

# Output may come through a child such as `tee`, but a daemon must not hold the run up.
_LINGER_SECONDS = 0.5


async def run_on_host(command: Command, cwd: Path, env: Mapping[str, str]) -> Finished:
    """Like `Sandbox.run`, except that output goes to `on_output` alone."""
    spawning = asyncio.create_task(
        asyncio.get_running_loop().subprocess_exec(
            lambda: _Listener(command),
            *command.argv,
            cwd=cwd,
            env={**env, **command.env, "PWD": str(cwd)},
            start_new_session=True,
        )
    )
    try:
        # Cancelled half way, asyncio would kill the program alone and wait for its children.
        await asyncio.shield(spawning)
    except asyncio.CancelledError:
        with suppress(OSError):
            await _close(*await spawning, kill=True)
        raise
    transport, listener = spawning.result()
    stdin = transport.get_pipe_transport(0)
    assert isinstance(stdin, asyncio.WriteTransport)
    finished = False
    try:
        with _dying_with_cake(transport.get_pid()):
            stdin.write(command.stdin)
            stdin.close()
            stopped, _ = await asyncio.wait([listener.stopped], timeout=command.timeout)
        if transport.get_returncode() is not None:
            await asyncio.wait([listener.drained], timeout=_LINGER_SECONDS)
            finished = not listener.flooded
    finally:
        if stdin.get_write_buffer_size():
            stdin.abort()
        await _close(transport, listener, kill=not finished)
    code = transport.get_returncode() or 0
    size = sum(listener.sizes.values())
    return Finished(code if code >= 0 else 128 - code, b"", size=size, timed_out=not stopped)


@contextmanager
def _dying_with_cake(group: int) -> Iterator[None]:
    """Even after `kill -9`: whichever end of this pipe closes first, the other signals `group`."""
    ends = os.pipe() if sys.platform == "linux" else ()
    try:
        for end in ends:
            with suppress(ProcessLookupError):
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        yield
    finally:
        for end in ends:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)
        for end in ends:
            os.close(end)


class _Listener(asyncio.SubprocessProtocol):
    def __init__(self, command: Command) -> None:
        self._command = command
        self._open = {1, 2}
        self.sizes = {1: 0, 2: 0}
        self.flooded = False
        self.exited, self.drained = asyncio.Future[None](), asyncio.Future[None]()
        self.stopped = asyncio.Future[None]()
        """Exited or flooded."""

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        keep, kill_after = self._command.keep, self._command.kill_after
        kept = data if keep is None else data[: max(0, keep - self.sizes[fd])]
        self.sizes[fd] += len(data)
        if kept and self._command.on_output:
            self._command.on_output(fd, kept)
        if kill_after is not None and sum(self.sizes.values()) > kill_after:
            self.flooded = True
            self._stop()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._open.discard(fd)
        if not self._open and not self.drained.done():
            self.drained.set_result(None)

    def process_exited(self) -> None:
        self.exited.set_result(None)
        self._stop()

    def _stop(self) -> None:
        if not self.stopped.done():
            self.stopped.set_result(None)


async def _close(
    transport: asyncio.SubprocessTransport, listener: _Listener, *, kill: bool
) -> None:
    try:
        if kill:
            _kill_family(transport.get_pid())
            await asyncio.wait([listener.exited], timeout=5)
    finally:
        transport.close()


def _kill_family(leader: int) -> None:
    import psutil

    # Stopped first, so that the group cannot fork while those who left it are looked up.
    with suppress(OSError):
        os.killpg(leader, signal.SIGSTOP)
    with suppress(psutil.Error):
        for child in psutil.Process(leader).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)
