"""The relay for a sandbox on the host's network, where nothing else needs the proxy."""

from collections.abc import Collection, Iterable

from cake.config.settings import SandboxSettings
from cake.core.sandbox.network.addresses import Address
from cake.core.sandbox.network.proxy import EgressProxy
from cake.core.sandbox.network.rules import AllowedHost, Grant, HostPattern, HostRules


class GitOnlyProxy(EgressProxy):
    """Commands are not told of it as a proxy, and it opens no host to them."""

    own_network = False

    def __init__(self) -> None:
        super().__init__(SandboxSettings(), None)
        self._git_rules = _OpenRules(SandboxSettings(), lambda attempt: None)

    def _new_grant(self, hosts: Iterable[str]) -> Grant:
        return _GitOnlyGrant(())


class _GitOnlyGrant(Grant):
    def environment(self, port: int) -> dict[str, str]:
        return {"CAKE_GIT_RELAY": super().environment(port)["http_proxy"]}


class _OpenRules(HostRules):
    """The user has opened every address to commands already."""

    async def _route(
        self, host: str, port: int, granted: Collection[str], tls: bool
    ) -> AllowedHost:
        return await super()._route(host, port, [host], tls)

    def _check_address(self, address: Address, port: int, entries: list[HostPattern]) -> None:
        return
