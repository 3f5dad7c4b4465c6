"""The host side of the sandbox's only way out: an HTTP and CONNECT proxy that obeys grants."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from cake.config.settings import SandboxSettings
from cake.core.sandbox.interface import ConnectionAttempt
from cake.core.sandbox.network.rules import Grant, HostRules, Resolver
from cake.core.sandbox.worker import wire

Serve = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class EgressProxy:
    def __init__(
        self,
        settings: SandboxSettings,
        on_connection: Callable[[ConnectionAttempt], None] | None,
        resolver: Resolver | None = None,
    ) -> None:
        """Raises `SetupError` for a bad entry in `allow_hosts` or `deny_hosts`."""
        self._rules = HostRules(settings, on_connection or (lambda _: None), resolver)
        self._grants: dict[str, Grant] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._closed = False

    @contextmanager
    def grant(self, hosts: Iterable[str]) -> Iterator[Grant]:
        """`hosts` are in the form that `plain_host` gives."""
        grant = Grant(hosts)
        self._grants[grant.login] = grant
        try:
            yield grant
        finally:
            del self._grants[grant.login]
            for task in grant.connections:
                task.cancel()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Handles one connection from the sandbox to its end, and closes it."""
        from cake.core.sandbox.network.gateway import Gateway  # Most sessions never need h11.

        if self._closed:
            writer.close()
            return
        # A task of its own, so that the end of a grant does not cancel the caller.
        task = asyncio.create_task(Gateway(self._rules, self._grants).serve(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        try:
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()
        finally:
            task.cancel()
            writer.close()

    async def aclose(self) -> None:
        self._closed = True
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)


class _BridgedStream:
    def __init__(self) -> None:
        self.incoming: asyncio.Queue[bytes] = asyncio.Queue(1)
        self.acknowledged = asyncio.Event()


class Bridge:
    """Hands the connections that a worker relays to the proxy."""

    def __init__(self, serve: Serve, send: Callable[[int, int, bytes], None]) -> None:
        self._serve = serve
        self._send = send
        self._streams: dict[int, tuple[_BridgedStream, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def handle(self, kind: int, number: int, data: bytes) -> None:
        """Raises ValueError for what no honest worker sends."""
        if kind == wire.OPENED:
            if number in self._streams or len(self._streams) >= wire.MAX_CONNECTIONS:
                raise ValueError("too many connections")
            try:
                ends = socket.socketpair()
            except OSError:  # Out of descriptors. The client must not be left waiting.
                self._send(wire.CLOSED, number, b"")
                return
            stream = _BridgedStream()
            task = asyncio.create_task(self._carry(number, stream, *ends))
            self._streams[number] = stream, task
            self._tasks.add(task)
            task.add_done_callback(partial(self._release, ends))
        elif kind not in (wire.DATA, wire.ACK, wire.CLOSED):
            raise ValueError("unknown frame")
        elif number in self._streams:
            stream, task = self._streams[number]
            if kind == wire.CLOSED:
                del self._streams[number]
                task.cancel()
            elif kind == wire.ACK:
                stream.acknowledged.set()
            elif stream.incoming.full() or len(data) > wire.CHUNK:
                raise ValueError("data without an acknowledgement")
            else:
                stream.incoming.put_nowait(data)

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _release(self, ends: tuple[socket.socket, ...], task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        for end in ends:
            end.close()

    async def _carry(
        self, number: int, stream: _BridgedStream, ours: socket.socket, theirs: socket.socket
    ) -> None:
        ours.setblocking(False)
        loop = asyncio.get_running_loop()
        helpers = [
            asyncio.create_task(self._to_proxy(theirs)),
            asyncio.create_task(self._upload(number, stream, ours)),
        ]
        try:
            with suppress(OSError):
                while data := await loop.sock_recv(ours, wire.CHUNK):
                    stream.acknowledged.clear()
                    self._send(wire.DATA, number, data)
                    await stream.acknowledged.wait()
        finally:
            if self._streams.pop(number, None):
                self._send(wire.CLOSED, number, b"")
            for helper in helpers:
                helper.cancel()
            await asyncio.gather(*helpers, return_exceptions=True)

    async def _to_proxy(self, end: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=end)
        try:
            await self._serve(reader, writer)
        except asyncio.CancelledError:
            writer.transport.abort()
            raise
        finally:
            writer.close()

    async def _upload(self, number: int, stream: _BridgedStream, end: socket.socket) -> None:
        while data := await stream.incoming.get():
            await asyncio.get_running_loop().sock_sendall(end, data)
            self._send(wire.ACK, number, b"")
        end.shutdown(socket.SHUT_WR)
