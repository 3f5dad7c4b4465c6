"""One connection through the proxy: read the request, rule on it, carry it.

The client's bytes come from the sandbox and are untrusted.
"""

import asyncio
import base64
import os
import re
from collections.abc import AsyncIterator, Coroutine, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any, NamedTuple

import h11

from cake.core.sandbox.network.addresses import is_local, split_authority
from cake.core.sandbox.network.rules import (
    AllowedHost,
    Grant,
    HostRefused,
    HostRules,
    NotGranted,
    not_granted_note,
)
from cake.text import authority

HEAD_SECONDS = 30

CONNECT_SECONDS = 10
MAX_HEAD_BYTES = 64 << 10
_CHUNK = 256 << 10
_THIS_HOP = {b"connection", b"keep-alive", b"te", b"upgrade", b"host"}


class Target(NamedTuple):
    host: str
    port: int
    path: str | None
    """`None` asks for a tunnel."""
    login: str | None


def _parse_target(request: h11.Request) -> Target:
    """Raises `ValueError` unless it is `CONNECT host:port` or a request for an http:// URL."""
    target, path = request.target.decode("ascii"), None
    if request.method != b"CONNECT":
        found = re.fullmatch(r"(?i)http://([^/?#]+)([/?][^#]*)?", target)
        if not found:
            raise ValueError(target)
        target, path = found[1], "/" + (found[2] or "").removeprefix("/")
    host, port = split_authority(target)
    if port is None and path is None:
        raise ValueError(target)
    return Target(host, port or 80, path, _login(request))


def _login(request: h11.Request) -> str | None:
    scheme, _, encoded = dict(request.headers).get(b"proxy-authorization", b"").partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(encoded).decode()
    return None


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


class Gateway:
    def __init__(self, rules: HostRules, grants: Mapping[str, Grant]) -> None:
        """`grants` holds those in force, by login."""
        self._rules = rules
        self._grants = grants

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = Peer(h11.SERVER, reader, writer)
        # Either side may hang up or talk nonsense; the other then sees the connection close.
        with suppress(OSError, h11.ProtocolError):
            try:
                async with asyncio.timeout(HEAD_SECONDS):
                    request = await client.receive()
                if not isinstance(request, h11.Request):
                    return
                target = _parse_target(request)
            except (ValueError, h11.ProtocolError):
                await client.refuse(400, "this proxy takes CONNECT host:port, or an http:// URL")
                return
            await self._carry(client, request, target)

    async def relay(
        self, target: Target, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Plain TCP, from a client that knows nothing of the proxy."""
        with suppress(OSError):
            await self._carry(Peer(h11.SERVER, reader, writer), None, target)

    async def _carry(self, client: Peer, request: h11.Request | None, target: Target) -> None:
        grant = self._grants.get(target.login or "")
        place = authority(target.host, target.port)
        task = asyncio.current_task()
        assert task
        async with AsyncExitStack() as stack:
            if grant:
                # Before the look-up, so that a grant that ends meanwhile opens nothing.
                grant.connections.add(task)
                stack.callback(grant.connections.discard, task)
            try:
                hosts, tls = grant.hosts if grant else (), target.path is None
                route = await self._rules.route(target.host, target.port, hosts, tls=tls)
                if grant and route.listed:
                    grant.connections.discard(task)
                server = await stack.enter_async_context(_dial(route, target))
            except HostRefused as refusal:
                status, note = _explain(refusal, target, grant)
                if grant and is_local(target.host):
                    grant.proxied_ports.add((target.host, target.port))
                wanted = target.host if isinstance(refusal, NotGranted) else None
            except OSError as error:
                status, note, wanted = 502, f"Could not reach {place}: {error}.", None
            else:
                if request and target.path is not None:
                    await _forward(client, server, request, target, route)
                    return
                if request:
                    await client.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
                await _run_both(_pipe(client, server), _pipe(server, client))
                return
        if grant:
            grant.report(note, wanted)
        if request:
            await client.refuse(status, note)


def _explain(refusal: HostRefused, target: Target, grant: Grant | None) -> tuple[int, str]:
    place = authority(target.host, target.port)
    if not isinstance(refusal, NotGranted):
        status, why = 403, str(refusal)
    elif grant:
        return 403, not_granted_note(place, target.host)
    elif target.login:
        status, why = 403, "the command that started this process has ended, and its grant with it"
    else:
        status, why = 407, "the request lacks the login that is part of $HTTPS_PROXY"
    return status, f"The sandbox refused {place}: {why}."


@asynccontextmanager
async def _dial(route: AllowedHost, target: Target) -> AsyncIterator[Peer]:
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


async def _pipe(source: Peer, sink: Peer) -> None:
    await sink.write(source.http.trailing_data[0])
    while data := await source.reader.read(_CHUNK):
        await sink.write(data)
    if not sink.writer.can_write_eof():
        sink.writer.close()
    elif not sink.writer.is_closing():
        sink.writer.write_eof()


async def _run_both(*work: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _forward(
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
