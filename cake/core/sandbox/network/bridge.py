"""Hands the connections that a worker relays to the egress proxy."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from cake.core.sandbox.worker import wire

Serve = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class _Stream:
    def __init__(self) -> None:
        self.incoming: asyncio.Queue[bytes] = asyncio.Queue(1)
        self.acknowledged = asyncio.Event()


class Bridge:
    def __init__(self, serve: Serve, send: Callable[[int, int, bytes], None]) -> None:
        self._serve = serve
        self._send = send
        self._streams: dict[int, tuple[_Stream, asyncio.Task[None]]] = {}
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
            stream = _Stream()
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
        self, number: int, stream: _Stream, ours: socket.socket, theirs: socket.socket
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

    async def _upload(self, number: int, stream: _Stream, end: socket.socket) -> None:
        while data := await stream.incoming.get():
            await asyncio.get_running_loop().sock_sendall(end, data)
            self._send(wire.ACK, number, b"")
        end.shutdown(socket.SHUT_WR)
