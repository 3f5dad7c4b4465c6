"""Decides whether a host may be reached, and at which addresses. The proxy and Fetch share it."""

import asyncio
import os
import socket
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple, get_args

from cake.config.proxy import Upstream, upstream_for
from cake.config.settings import SandboxSettings
from cake.core.sandbox.interface import AskUser, ConnectionAttempt, UserAnswer, UserQuestion
from cake.core.sandbox.network.addresses import (
    LOCALHOST,
    LOOPBACK_ADDRESSES,
    Address,
    ApprovedHost,
    Kind,
    StandingHost,
    is_local,
    kind_of,
    literal_address,
    plain_host,
    split_authority,
    split_host,
    unwrapped,
)
from cake.errors import SetupError
from cake.text import authority

Resolver = Callable[[str], Awaitable[Sequence[str]]]
"""A name's addresses. Raises `OSError` if it has none."""
Veto = Callable[[Kind], str | None]
"""A further rule's reason to refuse an address of this kind."""

USUAL_PORTS = (22, 80, 443)
"""Those that the judge's grant of a name alone covers."""
RESOLVE_SECONDS = 10
_LOCAL_SUFFIXES = (".localhost", ".local", ".localdomain", ".internal", ".home.arpa", ".lan")

_MAX_NOTES = 10
NOT_GRANTED = "it was not granted, and is not in [sandbox] allow_hosts"


class HostRefused(Exception):
    """A rule forbids the connection. The message names the setting that decides."""


class NotGranted(HostRefused):
    """Asking for the host would help."""


class AllowedHost(NamedTuple):
    addresses: Sequence[Address]
    """Checked; connect to these and never resolve again. Empty if only `upstream` knows them."""
    upstream: Upstream | None
    listed: bool
    """The user's own list allows it, so it outlives a grant."""


class HostPattern(NamedTuple):
    host: str
    """A name, an address, `*.name` or `*`."""
    port: int | None

    def covers(self, host: str, port: int) -> bool:
        if self.port not in (None, port):
            return False
        if self.host.startswith("*."):
            return host.endswith(self.host[1:]) and not literal_address(host)
        return self.host in ("*", host)

    def opens(self, kind: Kind) -> bool:
        """Whoever runs a name's DNS picks its address, so a vaguer entry opens less."""
        if self.host == "*":
            return kind == "public"
        if self.host.startswith("*."):
            return kind in ("public", "private_network")
        return kind != "cloud_metadata" or literal_address(self.host) is not None


def granted_ports(granted: Iterable[str], host: str) -> set[int | None]:
    """`None` stands for every port, which only the user can grant."""
    ports: set[int | None] = set()
    for each in granted:
        name, port = split_host(each)
        if name == host:
            # On this machine the address rules decide, and say more of the way out.
            is_exact = port or isinstance(each, ApprovedHost) or is_local(name)
            ports.update([port] if is_exact else USUAL_PORTS)
    return ports


def to_ask_for(host: str, port: int, granted: Iterable[str]) -> str:
    return authority(host, port) if granted_ports(granted, host) else host


class HostRules:
    def __init__(
        self,
        settings: SandboxSettings,
        on_connection: Callable[[ConnectionAttempt], None],
        resolver: Resolver | None = None,
    ) -> None:
        self._on_connection = on_connection
        self._allow = [
            parse_pattern(text, "[sandbox] allow_hosts") for text in settings.allow_hosts
        ]
        self._deny = [parse_pattern(text, "[sandbox] deny_hosts") for text in settings.deny_hosts]
        self._resolver = resolver or _resolve

    @property
    def listed(self) -> list[tuple[str, int | None]]:
        return [(entry.host, entry.port) for entry in self._allow]

    def listed_ports(self, host: str) -> set[int | None]:
        """`None` stands for every port."""
        return {entry.port for entry in self._allow if entry.covers(host, entry.port or 0)}

    def record_refusal(self, host: str, port: int, reason: str) -> None:
        self._on_connection(ConnectionAttempt(host, port, False, reason))

    async def route(
        self,
        host: str,
        port: int,
        granted: Collection[str],
        *,
        tls: bool,
        veto: Veto = lambda kind: None,
    ) -> AllowedHost:
        """Records the attempt. Raises `HostRefused`, or `OSError` if the host is not found."""
        allowed, reason = False, "it ended during the look-up"
        try:
            # What is forbidden at every kind of address is not even looked up.
            if all(veto(kind) for kind in get_args(Kind)):
                raise HostRefused(veto("public"))
            route = await self._route(host, port, granted, tls)
            kinds: list[Kind] = [kind_of(address) for address in route.addresses] or ["public"]
            if objection := next(filter(None, map(veto, kinds)), None):
                raise HostRefused(objection)
            allowed, reason = True, "in [sandbox] allow_hosts" if route.listed else "granted"
            return route
        except (HostRefused, OSError) as error:
            reason = str(error)
            raise
        finally:
            self._on_connection(ConnectionAttempt(host, port, allowed, reason))

    async def _route(
        self, host: str, port: int, granted: Collection[str], tls: bool
    ) -> AllowedHost:
        self.check_denied(host, port)
        entries = [entry for entry in self._allow if entry.covers(host, port)]
        named = [each for each in granted if each in (host, authority(host, port))]
        listed = bool(entries)
        # The judge can grant the same words, and they open nothing on this machine.
        for each in named:
            if isinstance(each, ApprovedHost) and each != host and is_local(host):
                entries.append(HostPattern(host, port))
                listed |= isinstance(each, StandingHost)
        if not entries and host == "localhost":
            raise _only_the_user_opens(host, port, "loopback")
        # This comes before the look-up, since a DNS query carries data out too.
        if not entries and not {None, port} & granted_ports(named, host):
            if address := literal_address(host):  # Asking for an inner one would not help.
                self._check_address(address, port, entries)
            raise NotGranted(NOT_GRANTED)
        upstream = upstream_for(host, port, tls=tls)
        try:
            found = await self._addresses(host)
        except OSError:
            # Behind a company's proxy, outside names often resolve only there.
            local = "." not in host or host.endswith(_LOCAL_SUFFIXES)
            if not upstream or (local and not any(e.opens("private_network") for e in entries)):
                raise
            return AllowedHost((), upstream, listed)
        for address in found:
            self._check_address(address, port, entries)
        # Another proxy's loopback is not this machine's.
        direct = kind_of(found[0]) == "loopback"
        return AllowedHost(found, None if direct else upstream, listed)

    def _check_address(self, address: Address, port: int, entries: list[HostPattern]) -> None:
        plain, kind = str(unwrapped(address)), kind_of(address)
        self.check_denied(plain, port)
        entries = entries + [entry for entry in self._allow if entry.covers(plain, port)]
        if kind != "public" and not any(entry.opens(kind) for entry in entries):
            raise _only_the_user_opens(plain, port, kind)

    def check_denied(self, host: str, port: int) -> None:
        if any(entry.covers(host, port) for entry in self._deny):
            raise HostRefused(f"[sandbox] deny_hosts forbids {host}")

    async def _addresses(self, host: str) -> list[Address]:
        if address := literal_address(host):
            return [address]
        try:
            async with asyncio.timeout(RESOLVE_SECONDS):
                found = dict.fromkeys(map(ip_address, await self._resolver(host)))
        except OSError:
            found = {}
        if not found:
            raise OSError("its name was not found")
        # A missing IPv4 route fails at once, whereas broken IPv6 tends to hang.
        return sorted(found, key=lambda address: address.version)


def _only_the_user_opens(host: str, port: int, kind: Kind) -> HostRefused:
    return HostRefused(
        f"{host} is a {kind.replace('_', ' ')} address, which only the user can open, by"
        f' adding "{authority(host, port)}" to [sandbox] allow_hosts'
    )


async def _resolve(host: str) -> list[str]:
    if host == "localhost":  # A hosts file may name only one, and a service may be on either.
        return list(LOOPBACK_ADDRESSES)
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]


def parse_pattern(text: str, key: str) -> HostPattern:
    entry = text.strip()
    if entry == "*":
        return HostPattern(entry, None)
    with suppress(ValueError):
        return HostPattern(plain_host(entry), None)
    with suppress(ValueError):
        host, port = split_authority(entry.removeprefix("*."))
        if not entry.startswith("*."):
            return HostPattern(host, port)
        if not literal_address(host):
            return HostPattern(f"*.{host}", port)
    raise SetupError(
        f"{key} has {text!r}; write name, *.name or address, each with an optional"
        " :port and without scheme or path"
    )


class Grant:
    """One command's permission to reach the hosts that the judge allowed for it."""

    def __init__(self, hosts: Iterable[str]) -> None:
        self.hosts = tuple(hosts)
        self.login = f"cake:{os.urandom(16).hex()}"
        """Sent with each request. What an earlier command left running holds an older one."""
        self.variables: dict[str, str] = {}
        """What the command needs to reach those hosts, besides the proxy's address."""
        self.refused: list[str] = []
        """The hosts that this command wanted and that a grant could open."""
        self.notes: list[str] = []
        """Why connections failed, and the way out, for the model and the user."""
        self.handshakes: set[asyncio.Future[None]] = set()
        """Those for TLS that are under way, and may yet end in a note."""
        self.connections: set[asyncio.Task[None]] = set()
        """Those that end with the command."""
        self.proxied_ports: set[tuple[str, int]] = set()
        """This machine's ports that the proxy has refused it."""
        self.ask: AskUser | None = None
        self._waited = 0.0
        self._asking_since: float | None = None
        self._one_question = asyncio.Lock()
        self._denial: UserAnswer | None = None

    @property
    def waited(self) -> float:
        """The seconds spent on questions so far, which do not count against the timeout."""
        return self._waited + (time.monotonic() - self._asking_since if self._asking_since else 0)

    async def question(self, kind: UserQuestion, reason: str) -> UserAnswer | None:
        """None if nobody is there. After one no, a loop cannot wear the user down."""
        async with self._one_question:
            if self._denial or not self.ask:
                return self._denial
            self._asking_since = time.monotonic()
            try:
                answer = await self.ask(kind, reason)
            finally:
                self._waited, self._asking_since = self.waited, None
            self._denial = None if answer and answer.allowed else answer
            return answer

    def ports(self, host: str) -> set[int | None]:
        return granted_ports(self.hosts, host)

    def environment(self, port: int) -> dict[str, str]:
        url = f"http://{self.login}@127.0.0.1:{port}"
        lower = {"http_proxy": url, "https_proxy": url, "no_proxy": ",".join(LOCALHOST)}
        # Otherwise git first tries without the login, which would go on record as a refusal.
        git = {"GIT_HTTP_PROXY_AUTHMETHOD": "basic"}
        return lower | {name.upper(): value for name, value in lower.items()} | git | self.variables

    def report(self, note: str, refused_host: str | None = None) -> None:
        if note not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes.append(note)
            if refused_host and refused_host not in self.refused:
                self.refused.append(refused_host)


class RefusalNote(str):
    """A note about a refused connection, which a front end may have shown as it happened."""

    host: str


def refusal_note(host: str, port: int | None, why: str) -> RefusalNote:
    note = RefusalNote(f"The sandbox refused {authority(host, port) if port else host}: {why}.")
    note.host = host
    return note


def not_granted_note(host: str, port: int | None, wanted: str) -> RefusalNote:
    why = f'{NOT_GRANTED}. To ask for it, repeat the call with hosts: ["{wanted}"]'
    return refusal_note(host, port, why)
