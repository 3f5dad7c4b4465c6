"""Moves bytes once a connection has been allowed."""

import asyncio
import os
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any

import h11

from cake.core.sandbox.network.names import authority
from cake.core.sandbox.network.request import Target
from cake.core.sandbox.network.rules import AllowedHost

CONNECT_SECONDS = 10
MAX_HEAD_BYTES = 64 << 10
_CHUNK = 256 << 10
_THIS_HOP = {b"connection", b"keep-alive", b"te", b"upgrade", b"host"}


class Peer:
    """One side of the proxy."""

    def __init__(
        self, role: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)
        self.reader = reader
        self.writer = writer

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.reader.read(MAX_HEAD_BYTES))
        return event

    async def send(self, event: h11.Event) -> None:
        await self.write(self.http.send(event) or b"")

    async def write(self, data: bytes) -> None:
        if data:
            self.writer.write(data)
            await self.writer.drain()

    async def refuse(self, status: int, message: str) -> None:
        body = f"cake: {message}\n".encode(errors="replace")
        challenge = 'Proxy-Authenticate: Basic realm="cake"\r\n' if status == 407 else ""
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{challenge}Connection: close\r\n"
            f"Content-Type: text/plain; charset=utf-8\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        await self.write(head.encode() + body)


@asynccontextmanager
async def dial(route: AllowedHost, target: Target) -> AsyncIterator[Peer]:
    """The server, or the user's proxy on the way to it. Raises `OSError`."""
    proxy = route.upstream
    hosts = [proxy.host] if proxy else [str(address) for address in route.addresses]
    port, tls = (proxy.port, proxy.tls) if proxy else (target.port, False)
    for host in hosts:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                streams = await asyncio.open_connection(host, port, ssl=tls or None, limit=_CHUNK)
            break
        except OSError as error:
            plain = type(error).__module__ == "builtins" and error.errno
            cause = os.strerror(plain) if plain else str(error) or "no answer"
    else:
        raise OSError(f"the user's proxy cannot be reached: {cause}" if proxy else cause)
    server = Peer(h11.CLIENT, *streams)
    try:
        if proxy and target.path is None:
            await _ask_for_tunnel(server, authority(target.host, target.port), proxy.headers)
        yield server
    except BaseException:
        server.writer.transport.abort()  # Closing would still send what is buffered.
        raise
    server.writer.close()


async def _ask_for_tunnel(proxy: Peer, place: str, headers: list[tuple[str, str]]) -> None:
    await proxy.send(
        h11.Request(method="CONNECT", target=place, headers=[("Host", place), *headers])
    )
    await proxy.send(h11.EndOfMessage())
    try:
        async with asyncio.timeout(3 * CONNECT_SECONDS):
            reply = await proxy.receive()
    except (TimeoutError, h11.ProtocolError):
        reply = None
    if not isinstance(reply, h11.Response):
        raise OSError("the user's proxy gave no answer")
    if not 200 <= reply.status_code < 300:
        raise OSError(f"the user's proxy answered {reply.status_code}")


async def tunnel(client: Peer, server: Peer) -> None:
    await client.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
    await _together(_pipe(client, server), _pipe(server, client))


async def _pipe(source: Peer, sink: Peer) -> None:
    await sink.write(source.http.trailing_data[0])
    while data := await source.reader.read(_CHUNK):
        await sink.write(data)
    if not sink.writer.can_write_eof():
        sink.writer.close()
    elif not sink.writer.is_closing():
        sink.writer.write_eof()


async def _together(*work: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def forward(
    client: Peer, server: Peer, request: h11.Request, target: Target, route: AllowedHost
) -> None:
    """Pass on exactly one request, framed afresh, so that no second one can ride along."""
    place = authority(target.host, target.port).removesuffix(":80")
    login = route.upstream.headers if route.upstream else []
    headers: list[Any] = [("Host", place), *login, *_end_to_end(request.headers.raw_items())]
    path = f"http://{place}{target.path}" if route.upstream else str(target.path)
    await server.send(h11.Request(method=request.method, target=path, headers=headers))
    upload = asyncio.create_task(_upload(client, server))
    try:
        while isinstance(reply := await server.receive(), h11.InformationalResponse):
            if reply.status_code == 100 and client.http.they_are_waiting_for_100_continue:
                await client.send(h11.InformationalResponse(status_code=100, headers=[]))
        if not isinstance(reply, h11.Response):
            return
        headers = _end_to_end(reply.headers.raw_items())
        await client.send(
            h11.Response(status_code=reply.status_code, reason=reply.reason, headers=headers)
        )
        await _copy_body(server, client)
    finally:
        upload.cancel()


async def _upload(client: Peer, server: Peer) -> None:
    try:
        await _copy_body(client, server)
    except h11.ProtocolError:
        server.writer.transport.abort()
    except OSError:
        pass  # A server may answer and hang up before the body has ended.


async def _copy_body(source: Peer, sink: Peer) -> None:
    while isinstance(event := await source.receive(), h11.Data):
        await sink.send(event)
    await sink.send(h11.EndOfMessage())


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    kept = [(n, v) for n, v in headers if n.lower() not in _THIS_HOP and n[:6].lower() != b"proxy-"]
    # With both, the next hop might end the body at another place than we do.
    if any(name.lower() == b"transfer-encoding" for name, _ in kept):
        kept = [(name, value) for name, value in kept if name.lower() != b"content-length"]
    return [*kept, (b"Connection", b"close")]
