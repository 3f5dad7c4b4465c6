"""The host side of the sandbox's only way out: an HTTP and CONNECT proxy that obeys grants."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from cake.config.settings import SandboxSettings
from cake.core.sandbox.interface import ConnectionAttempt
from cake.core.sandbox.network.grant import Grant

if TYPE_CHECKING:
    from cake.core.sandbox.network.exchange import Gateway
    from cake.core.sandbox.network.rules import Resolver


class EgressProxy:
    """Most sessions never connect, so the rules and the HTTP code load on first use."""

    def __init__(
        self,
        settings: SandboxSettings,
        on_connection: Callable[[ConnectionAttempt], None] | None,
        resolver: "Resolver | None" = None,
    ) -> None:
        """Raises `SetupError` for a bad entry in `allow_hosts` or `deny_hosts`."""
        self._settings = settings
        self._on_connection = on_connection or (lambda connection: None)
        self._resolver = resolver
        self._grants: dict[str, Grant] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._closed = False
        if settings.allow_hosts or settings.deny_hosts:
            from cake.core.sandbox.network.rules import HostRules

            HostRules(settings, self._on_connection)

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
        if self._closed:
            writer.close()
            return
        # A task of its own, so that the end of a grant does not cancel the caller.
        task = asyncio.create_task(self._gateway.serve(reader, writer))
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

    @cached_property
    def _gateway(self) -> "Gateway":
        from cake.core.sandbox.network.exchange import Gateway
        from cake.core.sandbox.network.rules import HostRules

        return Gateway(HostRules(self._settings, self._on_connection, self._resolver), self._grants)
