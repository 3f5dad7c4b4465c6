"""One connection through the proxy: read the request, rule on it, carry it."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress

import h11

from cake.core.sandbox.network.grant import Grant
from cake.core.sandbox.network.names import authority
from cake.core.sandbox.network.request import Target, parse_target
from cake.core.sandbox.network.rules import HostRefused, HostRules, NotGranted
from cake.core.sandbox.network.transport import Peer, dial, forward, tunnel

HEAD_SECONDS = 30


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
                target = parse_target(request)
            except (ValueError, h11.ProtocolError):
                await client.refuse(400, "this proxy takes CONNECT host:port, or an http:// URL")
                return
            await self._carry(client, request, target)

    async def _carry(self, client: Peer, request: h11.Request, target: Target) -> None:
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
                status, why = _explain(refusal, target, grant)
                note = f"The sandbox refused {place}: {why}."
                wanted = target.host if isinstance(refusal, NotGranted) else None
            except OSError as error:
                status, note, wanted = 502, f"Could not reach {place}: {error}.", None
            else:
                if target.path is None:
                    await tunnel(client, server)
                else:
                    await forward(client, server, request, target, route)
                return
        if grant:
            grant.report(note, wanted)
        await client.refuse(status, note)


def _explain(refusal: HostRefused, target: Target, grant: Grant | None) -> tuple[int, str]:
    if not isinstance(refusal, NotGranted):
        return 403, str(refusal)
    if grant:
        return 403, f'{refusal}. To ask for it, repeat the call with hosts: ["{target.host}"]'
    if target.login:
        return 403, "the command that started this process has ended, and its grant with it"
    return 407, "the request lacks the login that is part of $HTTPS_PROXY"
