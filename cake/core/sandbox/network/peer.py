"""One side of a connection through the proxy, and what passes bytes from one to the other."""

import asyncio
import base64
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple

import h11

MAX_HEAD_BYTES = 64 << 10
CHUNK = 256 << 10
_THIS_HOP = {b"connection", b"keep-alive", b"te", b"upgrade", b"host"}

Headers = list[tuple[bytes, bytes]]


class Destination(NamedTuple):
    host: str
    port: int
    path: str | None
    """`None` asks for a tunnel."""
    login: str | None


class Peer:
    """One side of the proxy."""

    def __init__(
        self, role: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)
        self.reader = reader
        self.writer = writer
        self._ahead = b""

    @property
    def is_done(self) -> bool:
        """Whether an exchange has ended so that another can follow."""
        return self.http.our_state is h11.DONE and self.http.their_state is h11.DONE

    def restart(self) -> None:
        """What follows is new traffic inside a tunnel."""
        self._ahead = self.http.trailing_data[0] + self._ahead
        self.http = h11.Connection(self.http.our_role, max_incomplete_event_size=MAX_HEAD_BYTES)

    async def peek(self) -> bytes:
        self._ahead = self._ahead or await self._read()
        return self._ahead

    async def read(self) -> bytes:
        data, self._ahead = await self.peek(), b""
        return data

    async def _read(self) -> bytes:
        return await self.reader.read(
            MAX_HEAD_BYTES if self.http.their_state is h11.IDLE else CHUNK
        )

    async def end_output(self) -> None:
        if not self.writer.can_write_eof():
            self.writer.close()
        elif not self.writer.is_closing():
            self.writer.write_eof()

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.read())
        return event

    async def send(self, event: h11.Event) -> None:
        await self.write(self.http.send(event) or b"")

    async def write(self, data: bytes) -> None:
        if data:
            self.writer.write(data)
            await self.writer.drain()

    async def accept_tunnel(self) -> None:
        await self.write(b"HTTP/1.1 200 Connection established\r\n\r\n")

    async def ask_for_body(self) -> None:
        """Answers `Expect: 100-continue`, if the client sent it."""
        if self.http.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))

    async def refuse(self, status: int, message: str) -> None:
        body = f"cake: {message}\n".encode(errors="replace")
        challenge = 'Proxy-Authenticate: Basic realm="cake"\r\n' if status == 407 else ""
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{challenge}Connection: close\r\n"
            f"Content-Type: text/plain; charset=utf-8\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        await self.write(head.encode() + body)


async def join(first: Peer, second: Peer) -> None:
    """Passes bytes both ways, until both sides have ended."""
    tasks = [asyncio.create_task(_pipe(*ends)) for ends in ((first, second), (second, first))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _pipe(source: Peer, sink: Peer) -> None:
    await sink.write(source.http.trailing_data[0])
    while data := await source.read():
        await sink.write(data)
    await sink.end_output()


async def upload(client: Peer, server: Peer) -> None:
    try:
        await copy_body(client, server)
    except h11.ProtocolError:
        server.writer.transport.abort()
    except OSError:
        pass  # A server may answer and hang up before the body has ended.


async def copy_body(source: Peer, sink: Peer) -> None:
    while isinstance(event := await source.receive(), h11.Data):
        await sink.send(event)
    await sink.send(h11.EndOfMessage())


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    kept = [(n, v) for n, v in headers if n.lower() not in _THIS_HOP and n[:6].lower() != b"proxy-"]
    # With both, the next hop might end the body at another place than we do.
    if any(name.lower() == b"transfer-encoding" for name, _ in kept):
        kept = [(name, value) for name, value in kept if name.lower() != b"content-length"]
    return kept


def basic_login(value: bytes) -> bytes:
    """The name and password in a header's value. Empty for any other scheme."""
    scheme, _, encoded = value.partition(b" ")
    with suppress(ValueError):
        return base64.b64decode(encoded) if scheme.lower() == b"basic" else b""
    return b""
