"""The host side of the sandbox's only way out: an HTTP and CONNECT proxy that obeys grants."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from cake.config.settings import SandboxSettings
from cake.core.concurrency import cancel_all, start_in
from cake.core.sandbox.interface import ConnectionAttempt, PublishedServer
from cake.core.sandbox.network.addresses import StandingHost, is_local
from cake.core.sandbox.network.publish import Publisher
from cake.core.sandbox.network.remotes.access import RemoteAccess
from cake.core.sandbox.network.rules import Grant, HostRules, Resolver
from cake.text import authority

if TYPE_CHECKING:
    import h11

    from cake.core.sandbox.network.peer import Destination, Peer
    from cake.core.sandbox.network.tokens.lender import Lender


class EgressProxy:
    own_network = True
    """Whether the sandbox has no other way out."""

    def __init__(
        self,
        settings: SandboxSettings,
        on_connection: Callable[[ConnectionAttempt], None] | None,
        resolver: Resolver | None = None,
        *,
        on_server: Callable[[PublishedServer], None] | None = None,
        lender: "Lender | None" = None,
        registries: Sequence[tuple[str, int]] = (),
    ) -> None:
        """Raises `SetupError` for a bad entry in `allow_hosts` or `deny_hosts`."""
        self.rules = HostRules(settings, on_connection or (lambda _: None), resolver)
        self._git_rules = self.rules
        self._logins: set[str] = set()
        self.publisher = Publisher(on_server) if on_server else None
        self.remotes: RemoteAccess | None = None
        self.grants: dict[str, Grant] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._closed = False
        self._lender = lender
        self._registries = registries
        """A grant of a name also covers the ports that it has here."""

    @contextmanager
    def grant(self, hosts: Iterable[str]) -> Iterator[Grant]:
        """`hosts` are in the form that `plain_grant` gives."""
        hosts = list(hosts)
        hosts += [authority(name, port) for name, port in self._registries if name in hosts]
        grant = self._new_grant(hosts)
        self._logins.add(grant.login)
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
        from cake.core.sandbox.network.peer import Destination

        if self._closed:
            writer.close()
            return
        gateway = Gateway(self.rules, self.grants, self._lender)
        gateway.git = self._serve_git if self.remotes else None
        if direct:
            host, port, login = direct
            work = gateway.relay(Destination(host, port, None, login), reader, writer)
        else:
            work = gateway.serve(reader, writer)
        # A task of its own, so that the end of a grant does not cancel the caller.
        task = start_in(self._connections, work)
        try:
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()
        finally:
            task.cancel()
            writer.close()

    def _new_grant(self, hosts: Iterable[str]) -> Grant:
        return Grant(hosts)

    async def _serve_git(
        self, client: "Peer", request: "h11.Request", target: "Destination", grant: Grant | None
    ) -> None:
        # On the host's network and under Landlock alone, every user of the machine finds the port.
        if self.remotes and target.login in self._logins:
            await self.remotes.serve(self._git_rules, client, request, target, grant)
        else:
            await client.refuse(407, "the git relay serves only this sandbox's commands")

    async def aclose(self) -> None:
        self._closed = True
        await cancel_all(self._connections)
