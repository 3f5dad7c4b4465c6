"""One connection through the proxy: read the request, rule on it, carry it.

The client's bytes come from the sandbox and are untrusted.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import h11

from cake.core.sandbox.network.addresses import is_local, split_authority
from cake.core.sandbox.network.peer import (
    CHUNK,
    Destination,
    Peer,
    basic_login,
    copy_body,
    end_to_end,
    join,
    upload,
)
from cake.core.sandbox.network.rules import (
    AllowedHost,
    Grant,
    HostRefused,
    HostRules,
    NotGranted,
    not_granted_note,
    refusal_note,
    to_ask_for,
)
from cake.core.sandbox.network.tokens.connection import LendingConnection
from cake.core.sandbox.network.tokens.lender import Lender
from cake.core.sandbox.worker.wire import RELAY_HOST
from cake.text import authority

HEAD_SECONDS = 30

CONNECT_SECONDS = 10
_CLOSE = (b"Connection", b"close")


def _parse_target(request: h11.Request) -> Destination:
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
    return Destination(host, port or 80, path, _login(request))


def _login(request: h11.Request) -> str | None:
    with suppress(ValueError):
        return basic_login(dict(request.headers).get(b"proxy-authorization", b"")).decode() or None
    return None


class Gateway:
    def __init__(
        self, rules: HostRules, grants: Mapping[str, Grant], lender: Lender | None
    ) -> None:
        """`grants` holds those in force, by login."""
        self._rules = rules
        self._grants = grants
        self._lender = lender
        self.git: (
            Callable[[Peer, h11.Request, Destination, Grant | None], Awaitable[None]] | None
        ) = None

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
            if target.host == RELAY_HOST and self.git:
                await self.git(client, request, target, self._grants.get(target.login or ""))
            else:
                await self._carry(client, request, target)

    async def relay(
        self, target: Destination, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Plain TCP, from a client that knows nothing of the proxy."""
        with suppress(OSError, h11.ProtocolError):
            await self._carry(Peer(h11.SERVER, reader, writer), None, target)

    async def _carry(self, client: Peer, request: h11.Request | None, target: Destination) -> None:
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
                server = await stack.enter_async_context(dial(route, target))
            except HostRefused as refusal:
                status, note = explain(refusal, target, grant)
                if grant and is_local(target.host):
                    grant.proxied_ports.add((target.host, target.port))
                wanted = None
                if isinstance(refusal, NotGranted):
                    wanted = to_ask_for(target.host, target.port, hosts)
            except OSError as error:
                status, note, wanted = 502, f"Could not reach {place}: {error}.", None
            else:
                lending = None
                if self._lender and self._lender.at(target.host, target.port):
                    lending = LendingConnection(self._lender, client, server, target, route, grant)
                if request and target.path is not None:
                    if not (lending and await lending.carry_request(request)):
                        await _forward(client, server, request, target, route)
                    return
                if request:
                    await client.accept_tunnel()
                await (lending.carry_tunnel() if lending else join(client, server))
                return
        if grant:
            grant.report(note, wanted)
        if request:
            await client.refuse(status, note)


def explain(refusal: HostRefused, target: Destination, grant: Grant | None) -> tuple[int, str]:
    host, port = target.host, target.port
    if not isinstance(refusal, NotGranted):
        status, why = 403, str(refusal)
    elif grant:
        return 403, not_granted_note(host, port, to_ask_for(host, port, grant.hosts))
    elif target.login:
        status, why = 403, "the command that started this process has ended, and its grant with it"
    else:
        status, why = 407, "the request lacks the login that is part of $HTTPS_PROXY"
    return status, refusal_note(host, port, why)


@asynccontextmanager
async def dial(route: AllowedHost, target: Destination) -> AsyncIterator[Peer]:
    """The server, or the user's proxy on the way to it. Raises `OSError`."""
    proxy = route.upstream
    hosts = [proxy.host] if proxy else [str(address) for address in route.addresses]
    port, tls = (proxy.port, proxy.tls) if proxy else (target.port, False)
    for host in hosts:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                streams = await asyncio.open_connection(host, port, ssl=tls or None, limit=CHUNK)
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


async def _forward(
    client: Peer, server: Peer, request: h11.Request, target: Destination, route: AllowedHost
) -> None:
    """Pass on exactly one request, framed afresh, so that no second one can ride along."""
    place = authority(target.host, target.port).removesuffix(":80")
    login = route.upstream.headers if route.upstream else []
    headers: list[Any] = [("Host", place), *login, *end_to_end(request.headers.raw_items()), _CLOSE]
    path = f"http://{place}{target.path}" if route.upstream else str(target.path)
    await server.send(h11.Request(method=request.method, target=path, headers=headers))
    sending = asyncio.create_task(upload(client, server))
    try:
        while isinstance(reply := await server.receive(), h11.InformationalResponse):
            if reply.status_code == 100:
                await client.ask_for_body()
        if not isinstance(reply, h11.Response):
            return
        headers = [*end_to_end(reply.headers.raw_items()), _CLOSE]
        await client.send(
            h11.Response(status_code=reply.status_code, reason=reply.reason, headers=headers)
        )
        await copy_body(server, client)
    finally:
        sending.cancel()
