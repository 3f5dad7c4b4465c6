"""Plain TCP for one worker: which addresses inside stand for which hosts, and why one was closed.

Each connection still passes the proxy's rules. What the worker reports is untrusted.
"""

import asyncio
import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from cake.core.sandbox.interface import Command
from cake.core.sandbox.network import names
from cake.core.sandbox.network.addresses import (
    LOCALHOST,
    LOOPBACK_ADDRESSES,
    ApprovedHost,
    StandingHost,
    is_local,
    literal_address,
    plain_host,
    split_host,
)
from cake.core.sandbox.network.bridge import Bridge, Send, Serve
from cake.core.sandbox.network.proxy import EgressProxy
from cake.core.sandbox.network.rules import (
    NOT_GRANTED,
    USUAL_PORTS,
    Grant,
    HostRefused,
    not_granted_note,
    refusal_note,
)
from cake.core.sandbox.worker import sockets, wire
from cake.core.sandbox.worker.sockets import Endpoint
from cake.core.sandbox.worker.wire import Fields
from cake.text import authority

_DEFAULT_PORTS = {"psql": 5432, "postgres": 5432, "mysql": 3306, "redis": 6379, "mongo": 27017}
_MAX_GUESSES = 8
_SECONDS_FOR_HANDSHAKES = 1
_MAX_REMEMBERED = 4096
_REFUSED = re.compile(r"(?i)connection refused|ECONNREFUSED")
_IN_USE = re.compile(rb"(?i)(address|port \d+ is) already in use|EADDRINUSE")
_MAX_NAMES = 250 * 250
_LOCAL_PORT = re.compile(r"(localhost|127(?:\.\d{1,3}){3}|::1)\W{1,4}(?:port |-p )?(\d{1,5})\b")
_ANY_ADDRESS = re.compile(r"(?<![\d.])0\.0\.0\.0")


def _relayed(hosts: Iterable[tuple[str, int | None]]) -> dict[Endpoint, str]:
    """Where to listen for the hosts that need no look-up, and the host that each place leads to."""
    exact: dict[Endpoint, str] = {}
    aliases: dict[Endpoint, str] = {}
    for host, port in hosts:
        if port and host in LOCALHOST:
            aliases |= {(address, port): host for address in LOOPBACK_ADDRESSES}
        if (address := literal_address(host)) and not address.is_unspecified:
            usual = () if address.is_loopback else USUAL_PORTS
            exact |= {(host, each): host for each in ([port] if port else usual)}
    return aliases | exact


def _approved(grant: Grant | None, kind: type[str] = ApprovedHost) -> dict[Endpoint, str]:
    hosts = grant.hosts if grant else ()
    return _relayed(split_host(h) for h in hosts if isinstance(h, kind) and is_local(h))


class DirectNetwork:
    def __init__(self, proxy: EgressProxy, send: Send) -> None:
        self._proxy = proxy
        self._rules = proxy.rules
        self._send = send
        self._bridge = Bridge(self._server_for, send)
        self._listed = _relayed(self._rules.listed)
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._tried: dict[str, set[int]] = {}
        """The ports that programs have wanted of each name."""
        self._background: set[Endpoint] = set()
        """Where jobs, and processes that outlived their commands, may have been refused."""
        self.listening: frozenset[int] = frozenset()
        self._served: set[int] = set()
        """The ports on which commands have had servers."""
        self._commands: dict[str, str] = {}
        self._reports: dict[str, Fields] = {}
        self._used: dict[str, set[Endpoint]] = {}
        """The opened ports of 127.0.0.1 and ::1 that each running command has connected to."""

    def setup(self) -> Fields:
        """For a worker that has a network of its own."""
        listed = {host for host, _ in self._rules.listed} - {"localhost"}
        return {
            "listen": list(self._listed),
            "addresses": list({address for address, _ in self._listed if not is_local(address)}),
            "files": {
                "/etc/resolv.conf": names.RESOLVER_FILE,
                "/etc/hosts": names.hosts_file(listed),
            },
        }

    @contextmanager
    def grant(self, command: Command) -> Iterator[tuple[Grant, Fields]]:
        """Also gives the fields to send with the command."""
        text = " ".join(command.argv)
        alone = [name for name, port in map(split_host, command.hosts) if not port]
        # The judge has read these ports in the command.
        seen = [authority(name, port) for name in alone for port in _guessed_ports(name, text)]
        with self._proxy.grant([*command.hosts, *seen]) as grant:
            self._commands[grant.login] = text
            plan = {
                "login": grant.login,
                "is_job": bool(command.on_background),
                "listen": list(_approved(grant)),
                "listen_for_leftovers": list(_approved(grant, StandingHost)),
            }
            try:
                yield grant, {"network": plan}
            finally:
                del self._commands[grant.login]
                self._reports.pop(grant.login, None)
                self._used.pop(grant.login, None)

    async def notes_so_far(self, grant: Grant, output: bytearray) -> list[str]:
        """For a job that still runs, or was stopped."""
        await self.explain(grant, bytes(output))
        return list(grant.notes)

    async def explain(self, grant: Grant, output: bytes) -> None:
        """Gives `grant` a note for each closed port that would have answered outside."""
        if grant.handshakes:  # A client that gives up can exit before its last bytes have come.
            await asyncio.wait(grant.handshakes, timeout=_SECONDS_FOR_HANDSHAKES)
        command, report = self._commands.get(grant.login, ""), self._reports.get(grant.login)
        closed = _closed_ports(report, command, output) if report else set()
        if self._background:  # Such a failure shows when a later command prints a log.
            said = output.decode(errors="replace")
            logged = _mentioned(self._background, said) if _REFUSED.search(said) else set()
            closed |= {place for place in logged if place[1] not in self._served}
        for address, port in sorted(closed):
            if address in self._names:
                self._explain_named(grant, self._names[address], port)
        if self._listed and _IN_USE.search(output):
            self._explain_in_use(grant, f"{command}\n{output.decode(errors='replace')}")
        local = {place for place in closed | grant.proxied_ports if is_local(place[0])}
        used = sorted(self._used.get(grant.login, ())) if grant.notes else []
        if not local and not used:
            return
        listening = await asyncio.to_thread(sockets.listeners)
        for address, port in used:
            if not _would_answer(listening, address, port):
                self._explain_other_family(grant, listening, port)
        answering = {
            port: address
            for address, port in sorted(local, reverse=True)
            if address not in self._names and _would_answer(listening, address, port)
        }
        for port, address in answering.items():
            self._explain_local(grant, address, port)

    def handle(self, kind: int, number: int, data: bytes) -> None:
        """Raises `ValueError`, `TypeError` or `KeyError` for what no honest worker sends."""
        if kind != wire.NETWORK:
            self._bridge.handle(kind, number, data)
            return
        message, _ = wire.unpack(data)
        if "query" in message:
            self._answer(message)
        elif "refused" in message:
            if message["login"] in self._commands:
                checked = {"refused": _places(message["refused"]), "served": set(message["served"])}
                self._reports[message["login"]] = checked | {"alone": message["alone"]}
        elif "background" in message:
            if len(self._background) < _MAX_REMEMBERED:
                self._background |= _places(message["background"])
        else:
            servers = _places(message["servers"])
            self.listening = frozenset(port for _, port in servers)
            self._served |= self.listening
            if self._proxy.publisher:
                self._proxy.publisher.update(servers, self._bridge.connect)

    async def aclose(self) -> None:
        if publisher := self._proxy.publisher:
            publisher.update((), self._bridge.connect)
            await publisher.closed()
        await self._bridge.aclose()

    def _server_for(self, description: bytes) -> Serve:
        if not description:
            return self._proxy.serve
        fields, _ = wire.unpack(description)
        (place,), login = _places([(fields["address"], fields["port"])]), str(fields["login"])
        hosts = _approved(self._proxy.grants.get(login)) | self._listed
        host = hosts.get(place) or self._names.get(place[0], place[0])
        if host in LOOPBACK_ADDRESSES and login in self._commands:
            self._used.setdefault(login, set()).add((host, place[1]))
        return partial(self._proxy.serve, direct=(host, place[1], login))

    def _answer(self, message: Fields) -> None:
        query, login = names.Query(bytes.fromhex(message["query"])), str(message["login"])
        name, address = query.name, None
        reply: Fields = {"login": login, "client": message["client"], "any_port": {}}
        reply |= {"listed": [], "granted": []}
        if name and f".{name}".endswith(".localhost"):
            address = "127.0.0.1"
        elif name:
            grant = self._proxy.grants.get(login)
            listed, granted = self._rules.listed_ports(name), grant.ports(name) if grant else set()
            if not listed and not granted:
                self._refuse_name(grant, name)
            elif address := self._address_of(name):
                if None in listed | granted:
                    granted |= _guessed_ports(name, self._commands.get(login, ""))
                for key, ports in (("listed", listed), ("granted", granted)):
                    if None in ports:
                        reply["any_port"][key] = address
                        ports |= {*USUAL_PORTS, *self._tried.get(name, ())}
                    reply[key] = [(address, port) for port in ports if port]
        self._send(wire.NETWORK, 0, wire.pack(reply | {"answer": query.answer(address).hex()}))

    def _address_of(self, name: str) -> str | None:
        if name not in self._addresses and len(self._addresses) < _MAX_NAMES:
            high, low = divmod(len(self._addresses), 250)
            self._addresses[name] = address = f"{wire.NAMES}{high}.{low + 1}"
            self._names[address] = name
        return self._addresses.get(name)

    def _refuse_name(self, grant: Grant | None, name: str) -> None:
        # Programs look these up with no wish to connect.
        if name.endswith(".invalid") or name == socket.gethostname().lower():
            return
        if not self._is_denied(grant, name, 0):
            self._rules.record_refusal(name, 0, NOT_GRANTED)
            if grant and name not in grant.refused:
                grant.report(not_granted_note(name, None, name), name)

    def _explain_named(self, grant: Grant, name: str, port: int) -> None:
        place, ports = authority(name, port), self._rules.listed_ports(name) | grant.ports(name)
        if not ports or self._is_denied(grant, name, port):
            return
        if None not in ports and port not in ports:
            self._rules.record_refusal(name, port, NOT_GRANTED)
            grant.report(not_granted_note(name, port, place), place)
        elif None in ports and port not in self._tried.setdefault(name, set()):
            self._tried[name].add(port)
            grant.report(
                f"The sandbox had not opened port {port} of {name} to programs that ignore the"
                f' proxy. Repeat the call with hosts: ["{place}"].'
            )

    def _explain_local(self, grant: Grant, address: str, port: int) -> None:
        place, publisher = authority(address, port), self._proxy.publisher
        if publisher and address == publisher.address:
            grant.notes[:] = [note for note in grant.notes if place not in note]
            grant.report(f"{place} is for the user. Commands reach their own servers at localhost.")
        elif self._is_denied(grant, address, port) or (address, port) in self._listed:
            return
        elif (address, port) in grant.proxied_ports:
            grant.refused.append(place)  # The proxy has given the note.
        else:
            reason = "it is a port of this machine, and is not in [sandbox] allow_hosts"
            self._rules.record_refusal(address, port, reason)
            why = (
                "its localhost is its own, and what listens there on this machine is outside. Only"
                f' the user can open it, by adding "{place}" to [sandbox] allow_hosts'
            )
            grant.report(refusal_note(address, port, why), place)

    def _explain_in_use(self, grant: Grant, text: str) -> None:
        local = {place for place in self._listed if is_local(place[0])}
        for port in sorted({port for _, port in _mentioned(local, text)}):
            grant.report(
                f"Port {port} is in [sandbox] allow_hosts, so in the sandbox it leads to the user's"
                " machine, and no server here can have it. Use another port."
            )

    def _explain_other_family(self, grant: Grant, listening: set[Endpoint], port: int) -> None:
        for address in LOOPBACK_ADDRESSES:
            if _would_answer(listening, address, port):
                grant.report(
                    f"On this machine port {port} is served only at {address}. The user can put"
                    f' "localhost:{port}" in [sandbox] allow_hosts, which covers both addresses.'
                )

    def _is_denied(self, grant: Grant | None, host: str, port: int) -> bool:
        try:
            self._rules.check_denied(host, port)
        except HostRefused as refusal:
            if grant and (host, port) not in grant.proxied_ports:
                self._rules.record_refusal(host, port, str(refusal))
                grant.report(refusal_note(host, None, str(refusal)))
            return True
        return False


def _guessed_ports(name: str, command: str) -> set[int]:
    """Those that a command suggests beside a host's name, to be open before they are tried."""
    ports: list[int] = []
    for part in re.split(r"[;&|\n]", command.lower()):
        if name in part:
            ports += [port for program, port in _DEFAULT_PORTS.items() if program in part]
            ports += map(int, re.findall(r"(?:(?<![\w.])|(?<=-p))\d{2,5}(?![\w.])", part))
    return {port for port in ports[:_MAX_GUESSES] if 0 < port < 65_536}


def _places(reported: Iterable[tuple[str, int]]) -> set[Endpoint]:
    places = {(plain_host(str(address)), int(port)) for address, port in reported}
    if not all(0 <= port < 65_536 for _, port in places):
        raise ValueError("not a port")
    return places


def _closed_ports(report: Fields, command: str, output: bytes) -> set[Endpoint]:
    """The kernel says that a connection was refused, but not whose it was."""
    said = output.decode(errors="replace")
    text = f"{command}\n{said}"
    refused: set[Endpoint] = report["refused"]
    if not refused:  # In a container it does not even say where to.
        text = _ANY_ADDRESS.sub("127.0.0.1", text)  # That is where a client of it arrives.
        found = ((host, int(port)) for host, port in _LOCAL_PORT.findall(text))
        return {
            (address, port)
            for host, port in found
            for address in (LOOPBACK_ADDRESSES if host == "localhost" else [host])
            if port not in report["served"] and literal_address(address)
        }
    if report["alone"] or _REFUSED.search(said):
        return refused
    return _mentioned(refused, text)


def _mentioned(places: set[Endpoint], text: str) -> set[Endpoint]:
    numbers = set(re.findall(r"\d+", text))
    return {place for place in places if str(place[1]) in numbers}


def _would_answer(listening: set[Endpoint], address: str, port: int) -> bool:
    if address == "localhost":
        return any(_would_answer(listening, each, port) for each in LOOPBACK_ADDRESSES)
    wildcards = ("::",) if ":" in address else ("::", "0.0.0.0")
    return any((each, port) in listening for each in (address, *wildcards))
