"""cake's end of the TCP connections that cross the worker's line, in either direction."""

import asyncio
import itertools
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from cake.core.concurrency import cancel_all
from cake.core.sandbox.worker import wire

Send = Callable[[int, int, bytes], None]
Serve = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

_FIRST_INWARD = 1 << 31  # The worker counts its own from 1.


class _BridgedStream:
    def __init__(self) -> None:
        self.incoming: asyncio.Queue[bytes] = asyncio.Queue(1)
        self.acknowledged = asyncio.Event()


class Bridge:
    def __init__(self, server_for: Callable[[bytes], Serve], send: Send) -> None:
        """`server_for` is given what the worker says about a new connection."""
        self._server_for = server_for
        self._inward = itertools.count(_FIRST_INWARD)
        self._send = send
        self._streams: dict[int, tuple[_BridgedStream, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def handle(self, kind: int, number: int, data: bytes) -> None:
        """Raises ValueError for what no honest worker sends."""
        if kind == wire.OPENED:
            outward = sum(each < _FIRST_INWARD for each in self._streams)
            if (
                number in self._streams
                or number >= _FIRST_INWARD
                or outward >= wire.MAX_CONNECTIONS
            ):
                raise ValueError("too many connections")
            serve = self._server_for(data)
            try:
                ends = socket.socketpair()
            except OSError:  # Out of descriptors. The client must not be left waiting.
                self._send(wire.CLOSED, number, b"")
                return
            self._start(number, ends, serve)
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

    def connect(self, client: socket.socket, address: str, port: int) -> None:
        """Joins a client of the host's to a server inside, and closes it in the end."""
        if len(self._streams) >= wire.MAX_CONNECTIONS:
            client.close()
            return
        number = next(self._inward)
        self._send(wire.OPENED, number, wire.pack({"address": address, "port": port}))
        self._start(number, (client,), None)

    async def aclose(self) -> None:
        await cancel_all(self._tasks)

    def _start(self, number: int, ends: tuple[socket.socket, ...], serve: Serve | None) -> None:
        stream = _BridgedStream()
        task = asyncio.create_task(self._carry(number, stream, ends, serve))
        self._streams[number] = stream, task
        self._tasks.add(task)
        task.add_done_callback(partial(self._release, ends))

    def _release(self, ends: tuple[socket.socket, ...], task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        for end in ends:
            end.close()

    async def _carry(
        self,
        number: int,
        stream: _BridgedStream,
        ends: tuple[socket.socket, ...],
        serve: Serve | None,
    ) -> None:
        ours = ends[0]
        ours.setblocking(False)
        loop = asyncio.get_running_loop()
        helpers = [asyncio.create_task(self._upload(number, stream, ours))]
        if serve:
            helpers.append(asyncio.create_task(self._to_proxy(serve, ends[1])))
        try:
            with suppress(OSError):
                while data := await loop.sock_recv(ours, wire.CHUNK):
                    stream.acknowledged.clear()
                    self._send(wire.DATA, number, data)
                    await stream.acknowledged.wait()
                self._send(wire.DATA, number, b"")
                await helpers[-1]  # The other direction may still be open.
        finally:
            if self._streams.pop(number, None):
                self._send(wire.CLOSED, number, b"")
            await cancel_all(helpers)

    async def _to_proxy(self, serve: Serve, end: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=end)
        try:
            await serve(reader, writer)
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
