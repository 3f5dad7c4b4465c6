"""A `Sandbox` made of a worker, however that was launched."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

from cake.core.control_files.monitor import ControlFileMonitor
from cake.core.control_files.repaired import Repaired
from cake.core.control_files.watch import Guard
from cake.core.sandbox.channel import Channel, Line, WorkerReply
from cake.core.sandbox.interface import Command, Finished
from cake.core.sandbox.network.bridge import Bridge
from cake.core.sandbox.notes import LAST_BYTES, Walls
from cake.core.sandbox.worker import wire
from cake.core.sandbox.worker.wire import Fields
from cake.errors import SandboxError

if TYPE_CHECKING:
    from cake.core.sandbox.network.proxy import EgressProxy

_SECONDS_TO_ANSWER = 60.0
_SECONDS_TO_KILL = 10.0
_READ_PIECE = wire.MAX_REPLY // 2


class WallError(SandboxError):
    """The worker could not build a wall."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(f"cannot build the sandbox: {cause.filename}: {cause.strerror}")
        self.step = str(cause.filename)
        self.reason = f"{cause.filename}: {cause.strerror}"


class WorkerSandbox:
    """`connect` starts a worker, and is called again whenever one is lost.

    `setup` is the worker's SETUP request. Without `guard` and `walls` nothing is confined.
    """

    def __init__(
        self,
        backend: str,
        connect: Callable[[], Awaitable[Line]],
        setup: Fields,
        *,
        guard: Guard | None = None,
        walls: Walls | None = None,
        proxy: "EgressProxy | None" = None,
    ) -> None:
        self.backend = backend
        self.python = os.path.realpath(sys.executable)
        self.lingers = False
        self.on_quiet: Callable[[], None] = lambda: None
        self._connect = connect
        self._setup = setup | {"relay": proxy is not None}
        self._patrol = ControlFileMonitor(guard) if guard else None
        self._walls = walls
        self._proxy = proxy
        self._channel: Channel | None = None
        self._bridge: Bridge | None = None
        self._port = 0
        self._starting = asyncio.Lock()
        self._closed = False

    async def start(self) -> None:
        try:
            await self._worker()
        except BaseException:
            await self.aclose()
            raise

    async def run(self, command: Command) -> Finished:
        last = bytearray()
        async with self._writing() as channel:
            with self._proxy.grant(command.hosts) if self._proxy else nullcontext() as grant:
                env = {**(grant.environment(self._port) if grant else {}), **command.env}
                finished = await self._run(channel, command, env, last)
        notes = list(grant.notes) if grant else []
        if self._walls and not notes:
            output = bytes(last) + finished.tail
            notes = self._walls.hit_by_output(output, failed=finished.exit_code != 0)
        return finished._replace(notes=notes, refused_hosts=list(grant.refused) if grant else [])

    async def read(self, path: str, *, limit: int, offset: int = 0) -> bytes:
        channel, data = await self._worker(), bytearray()
        while True:
            piece = min(limit - len(data), _READ_PIECE)
            request = {"path": path, "offset": offset + len(data), "limit": piece}
            reply = await self._on_file(channel, wire.READ, request)
            data += reply.data[:piece]
            if len(reply.data) < piece or len(data) >= limit:
                return bytes(data)

    async def write(self, path: str, data: bytes) -> bool:
        async with self._writing() as channel:
            reply = await self._on_file(channel, wire.WRITE, {"path": path}, data)
            return channel.field(reply, "new", bool)

    async def list_dir(self, path: str) -> list[str]:
        reply = await self._on_file(await self._worker(), wire.LIST, {"path": path})
        return os.fsdecode(reply.data).split("\0") if reply.data else []

    async def restore_control_files(self) -> list[Repaired]:
        return self._patrol.report() if self._patrol else []

    async def aclose(self) -> list[Repaired]:
        self._closed = True
        await self._retire()
        if self._proxy:
            await self._proxy.aclose()
        return await self._patrol.finish() if self._patrol else []

    async def _run(
        self, channel: Channel, command: Command, env: dict[str, str], last: bytearray
    ) -> Finished:
        """`last` collects the end of both streams, also of a command that keeps nothing."""
        kept = {1: bytearray(), 2: bytearray()}
        trouble: list[Exception] = []

        def hear(stream: int, data: bytes) -> None:
            last[:] = (last + data[-LAST_BYTES:])[-LAST_BYTES:]
            if command.keep is not None:
                if len(kept[stream]) + len(data) > command.keep:
                    raise ValueError("more output than was asked for")
                kept[stream] += data
            if command.on_output and not trouble:
                try:
                    command.on_output(stream, data)
                except Exception as error:  # The caller's, such as a closed pipe.
                    trouble.append(error)
                    channel.send(wire.KILL, number)

        request = {
            "argv": list(command.argv),
            "env": env,
            "merge_stderr": command.merge_stderr,
            "keep": command.keep,
            "kill_after": command.kill_after,
        }
        number, pending = channel.request(wire.RUN, request, command.stdin, hear)
        try:
            in_time, _ = await asyncio.wait([pending], timeout=command.timeout)
        finally:
            if not pending.done():
                channel.send(wire.KILL, number)
                with suppress(SandboxError, OSError):
                    await channel.wait(pending, _SECONDS_TO_KILL)
        if trouble:
            raise trouble[0]
        if isinstance(pending.exception(), OSError):
            raise SandboxError(channel.abandon("answered with nonsense"))
        reply = pending.result()
        return Finished(
            exit_code=channel.field(reply, "code", int) & 0xFF,
            output=bytes(kept[1]),
            tail=reply.data[-wire.TAIL :],
            size=channel.field(reply, "size", int),
            stderr=bytes(kept[2]),
            timed_out=not in_time,
        )

    async def _on_file(
        self, channel: Channel, kind: int, request: Fields, data: bytes = b""
    ) -> WorkerReply:
        path = request["path"]
        try:
            return await channel.wait(channel.request(kind, request, data)[1], _SECONDS_TO_ANSWER)
        except OSError as error:
            wall = self._walls and self._walls.hit_by_error(error, path, writing=kind == wire.WRITE)
            text = f"{error.strerror}. {wall.removesuffix('.')}" if wall else error.strerror
            raise OSError(error.errno, text, path) from None

    @asynccontextmanager
    async def _writing(self) -> AsyncIterator[Channel]:
        channel = await self._worker()
        if not self._patrol:
            yield channel
            return
        await self._patrol.ready()
        if (seals := self._patrol.guard.seals).to_renew:
            reply = await channel.wait(channel.request(wire.RESEAL, {})[1], _SECONDS_TO_ANSWER)
            seals.renewed(worked="root" in self._setup and channel.field(reply, "sealed", bool))
        with self._patrol.watching():
            try:
                yield channel
            finally:
                if channel.lost:
                    await channel.aclose()

    async def _worker(self) -> Channel:
        async with self._starting:
            if self._closed:
                raise SandboxError("the sandbox is closed")
            if self._channel and not self._channel.lost:
                return self._channel
            await self._retire()
            channel = self._channel = Channel(await self._connect(), self._on_event)
            self._bridge = Bridge(self._proxy.serve, channel.send) if self._proxy else None
            try:
                _, pending = channel.request(wire.SETUP, self._setup)
                if self._patrol:  # Only now, or its thread would hold the request up.
                    self._patrol.take_stock()
                reply = await channel.wait(pending, _SECONDS_TO_ANSWER)
            except BaseException as error:
                channel.abandon("did not start")
                if isinstance(error, OSError):
                    raise WallError(error) from None
                raise
            self._port = channel.field(reply, "port", int) if self._proxy else 0
            return channel

    async def _retire(self) -> None:
        if self._channel:
            await self._channel.aclose()
            self._on_event(wire.QUIET, 0, b"")
        if self._bridge:
            await self._bridge.aclose()

    def _on_event(self, kind: int, number: int, data: bytes) -> None:
        if kind in (wire.BUSY, wire.QUIET):
            self.lingers = kind == wire.BUSY
            if self._patrol:
                self._patrol.set_background(self.lingers)
            if not self.lingers:
                self.on_quiet()
        elif self._bridge:
            self._bridge.handle(kind, number, data)
        else:
            raise ValueError("unknown frame")
