"""The host side of the sandbox's only way out: an HTTP and CONNECT proxy that obeys grants."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from cake.config.settings import SandboxSettings
from cake.core.sandbox.interface import ConnectionAttempt, PublishedServer
from cake.core.sandbox.network.addresses import StandingHost, is_local
from cake.core.sandbox.network.publish import Publisher
from cake.core.sandbox.network.remotes.access import RemoteAccess
from cake.core.sandbox.network.rules import Grant, HostRules, Resolver

if TYPE_CHECKING:
    from cake.core.sandbox.network.tokens.lender import Lender


class EgressProxy:
    def __init__(
        self,
        settings: SandboxSettings,
        on_connection: Callable[[ConnectionAttempt], None] | None,
        resolver: Resolver | None = None,
        *,
        on_server: Callable[[PublishedServer], None] | None = None,
        lender: "Lender | None" = None,
    ) -> None:
        """Raises `SetupError` for a bad entry in `allow_hosts` or `deny_hosts`."""
        self.rules = HostRules(settings, on_connection or (lambda _: None), resolver)
        self.publisher = Publisher(on_server) if on_server else None
        self.remotes: RemoteAccess | None = None
        self.grants: dict[str, Grant] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._closed = False
        self._lender = lender

    @contextmanager
    def grant(self, hosts: Iterable[str]) -> Iterator[Grant]:
        """`hosts` are in the form that `plain_grant` gives."""
        grant = Grant(hosts)
        if self._lender:
            listed = (host for host, _ in self.rules.listed)
            grant.variables |= self._lender.trust_variables(grant.hosts, listed)
        self.grants[grant.login] = grant
        try:
            yield grant
        finally:
            del self.grants[grant.login]
            grant.ask = None
            for task in grant.connections:
                task.cancel()
            # A server that the command left running keeps the ports that the user opened for good.
            if kept := [h for h in grant.hosts if isinstance(h, StandingHost) and is_local(h)]:
                self.grants[grant.login] = Grant(kept)

    async def serve(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        direct: tuple[str, int, str] | None = None,
    ) -> None:
        """Handles one connection from the sandbox to its end, and closes it.

        `direct` holds the host, port and login of a client that speaks plain TCP.
        """
        from cake.core.sandbox.network.gateway import Gateway  # Most never need h11.
        from cake.core.sandbox.network.peer import Target

        if self._closed:
            writer.close()
            return
        gateway = Gateway(self.rules, self.grants, self._lender)
        gateway.git = partial(self.remotes.serve, self.rules) if self.remotes else None
        if direct:
            host, port, login = direct
            work = gateway.relay(Target(host, port, None, login), reader, writer)
        else:
            work = gateway.serve(reader, writer)
        # A task of its own, so that the end of a grant does not cancel the caller.
        task = asyncio.create_task(work)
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
