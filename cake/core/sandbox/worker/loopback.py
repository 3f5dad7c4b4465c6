"""The sandbox's own loopback: relayed ports, name look-ups, refused connections and servers.

Nothing is decided here. cake says where to listen, and rules on each connection.
"""

import os
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from . import kernel, routes, sockets, wire
from .handshakes import SYN_ACK, HeldConnections, watch_answers
from .relay import Relay, family_of
from .sockets import Endpoint
from .wire import Fields, PollLoop

_SECONDS_BETWEEN_SCANS = 0.4
_MAX_LISTENERS = 384
_MAX_ANSWERS = 4096
_FOR_SESSION = "session"
_NAME_SERVER = ("127.0.0.1", 53)
# With only 127.0.0.1 and ::1, glibc resolves no name for a program that asks for one family with
# AI_ADDRCONFIG. With one of these alone, it would drop the other family from every answer.
_FURTHER_ADDRESSES = ("fe80::1", "127.0.0.2")


def prepare_namespace(plan: Fields) -> None:
    """Needs the privileges of a new network namespace, and the host's /proc."""
    # This holds for the namespace alone, so low ports need no capability.
    with suppress(OSError), open("/proc/sys/net/ipv4/ip_unprivileged_port_start", "w") as file:
        file.write("0")
    for address in plan["addresses"]:
        with suppress(OSError):  # IPv6 may be off.
            routes.route_to_loopback(address)
    for address in _FURTHER_ADDRESSES:
        with suppress(OSError):
            routes.add_address(address)


def replace_name_files(plan: Fields) -> None:
    """Needs the new root, and the privilege to mount."""
    for path, text in plan["files"].items():
        if os.path.isfile(path):
            with open(draft := "/dev/shm/draft", "x") as file:
                file.write(text)
            kernel.bind(draft, os.path.realpath(path), kernel.READ_ONLY)
            os.unlink(draft)


class _RunningCommand:
    def __init__(self, login: str, *, alone: bool, is_job: bool) -> None:
        self.login = login
        self.is_job = is_job
        self.alone = alone
        """No other command's process has run beside it."""
        self.refused: set[Endpoint] = set()
        self.accepted: set[int] = set()


class Loopback:
    """Made before privileges are dropped. A listener stays while one of its holders does."""

    def __init__(self, loop: PollLoop, relay: Relay, plan: Fields) -> None:
        self.subreapers: Callable[[], set[int]] = set
        """Those that have a command or its leftovers below them."""
        self._loop = loop
        self._relay = relay
        self._running: dict[int, _RunningCommand] = {}
        self._logins: dict[int, str] = {}
        self._listeners: dict[Endpoint, tuple[socket.socket, set[str]]] = {}
        self._servers: set[Endpoint] = set()
        self._refused_in_background: set[Endpoint] = set()
        self._sockets_seen = 0
        self._failures_seen = 0
        self._watchers: list[socket.socket] = []
        for family in (socket.AF_INET, socket.AF_INET6):
            with suppress(OSError):  # A container has no raw sockets.
                self._watchers.append(watch_answers(family))
                loop.watch(self._watchers[-1].fileno(), self._read_handshakes)
        self._any_port: dict[str, set[str]] = {}
        """For a name's address, the holders that may have each of its ports."""
        with suppress(OSError):
            held = HeldConnections(self._open_port)
            loop.watch(held.socket.fileno(), held.answer)
        self._names = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        with suppress(PermissionError):
            self._names.bind(_NAME_SERVER)
            loop.watch(self._names.fileno(), self._on_query)
        self._listen(plan["listen"], _FOR_SESSION)

    def before_command(self, subreaper: int, request: Fields) -> None:
        self._read_handshakes()
        self._forget_ended(self.subreapers() - {subreaper})
        for other in self._running.values():
            other.alone = False
        login = request["login"]
        self._running[subreaper] = _RunningCommand(
            login, alone=not self._logins, is_job=request["is_job"]
        )
        self._logins[subreaper] = login
        self._listen(request["listen"], login)
        self._listen(request["listen_for_leftovers"], f"{login}+")
        self._loop.call_later(_SECONDS_BETWEEN_SCANS, self._on_timer)

    def after_command(self, subreaper: int) -> None:
        """Whatever this sends reaches cake before the command's result."""
        self._read_handshakes()
        command = self._running.pop(subreaper)
        self._release(command.login)
        if (alive := self.subreapers()) or self._servers:
            self._scan(thorough=subreaper in alive or bool(command.refused))
        served = command.accepted | {port for _, port in self._servers}
        refused = [place for place in command.refused if place[1] not in served]
        if refused or (not self._watchers and self._something_failed()):
            fields = {"refused": refused, "served": list(served), "alone": command.alone}
            self._tell(login=command.login, **fields)

    def handle(self, message: Fields) -> None:
        """cake's answer to a look-up, with the ports to open first."""
        holders = {"listed": _FOR_SESSION}
        if any(command.login == message["login"] for command in self._running.values()):
            holders["granted"] = message["login"]
        for key, holder in holders.items():
            self._listen(message[key], holder)
            if address := message["any_port"].get(key):
                self._any_port.setdefault(address, set()).add(holder)
        with suppress(OSError):
            self._names.sendto(bytes.fromhex(message["answer"]), tuple(message["client"]))

    def _tell(self, **fields: object) -> None:
        self._loop.send(wire.NETWORK, 0, wire.pack(fields))

    def _listen(self, places: Iterable[Endpoint], holder: str) -> None:
        for address, port in places:
            if (place := (address, port)) not in self._listeners:
                if len(self._listeners) >= _MAX_LISTENERS:
                    # The name's next look-up opens it again.
                    named = (old for old in self._listeners if old[0].startswith(wire.NAMES))
                    self._close(next(named, next(iter(self._listeners))))
                try:
                    listener = socket.create_server(place, family=family_of(address), backlog=1024)
                except OSError:  # A command's own server has the port, or IPv6 is off.
                    continue
                if address.startswith(wire.NAMES):
                    listener.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, routes.RELAY_MARK)
                self._relay.accept_from(listener, partial(self._describe, place))
                self._listeners[place] = listener, set()
            self._listeners[place][1].add(holder)

    def _open_port(self, place: Endpoint) -> bool:
        for holder in self._any_port.get(place[0], ()) if place[1] else ():
            self._listen([place], holder)
        return place in self._listeners

    def _release(self, holder: str) -> None:
        for holders in self._any_port.values():
            holders.discard(holder)
        for place, (_, holders) in list(self._listeners.items()):
            holders.discard(holder)
            if not holders:
                self._close(place)

    def _close(self, place: Endpoint) -> None:
        listener, _ = self._listeners.pop(place)
        self._loop.forget(listener.fileno())
        listener.close()

    def _forget_ended(self, alive: set[int]) -> None:
        for subreaper in self._logins.keys() - alive:
            self._release(f"{self._logins.pop(subreaper)}+")

    def _describe(self, place: Endpoint, client: Endpoint) -> Fields:
        return {"address": place[0], "port": place[1], "login": self._login("tcp", client, place)}

    def _login(self, protocol: str, client: Endpoint, server: Endpoint) -> str:
        """That of the command whose process is the client. Nothing, where that is in doubt."""
        alive = self.subreapers()
        if len(alive) == 1 and all(command.alone for command in self._running.values()):
            return self._logins[alive.pop()]
        found = sockets.find_client(protocol, client, server)
        subreaper = found and sockets.ancestor_of_holder(found[1], alive)
        return self._logins[subreaper] if subreaper else ""

    def _on_query(self) -> None:
        with suppress(BlockingIOError):
            query, client = self._names.recvfrom(512)
            self._tell(
                query=query.hex(), client=client, login=self._login("udp", client, _NAME_SERVER)
            )

    def _read_handshakes(self) -> None:
        for watcher in self._watchers:
            with suppress(BlockingIOError):
                for _ in range(_MAX_ANSWERS):
                    packet, sender = watcher.recvfrom(64)
                    self._on_handshake(sender[0], packet[-20:])

    def _on_handshake(self, address: str, header: bytes) -> None:
        port = int.from_bytes(header[:2], "big")
        if header[13:14] == bytes([SYN_ACK]):
            for command in () if address.startswith(wire.NAMES) else self._running.values():
                command.accepted.add(port)
            return
        for command in self._running.values():
            if len(command.refused) < _MAX_ANSWERS:
                command.refused.add((address, port))
        told = self._refused_in_background
        has_leftovers = len(self._logins) > len(self._running)
        has_jobs = any(command.is_job for command in self._running.values())
        if (has_leftovers or has_jobs) and (address, port) not in told and len(told) < _MAX_ANSWERS:
            told.add((address, port))
            self._tell(background=[(address, port)])

    def _something_failed(self) -> bool:
        before, self._failures_seen = self._failures_seen, sockets.count_failed_connections()
        return self._failures_seen > before

    def _on_timer(self) -> None:
        self._forget_ended(self.subreapers())
        self._scan(thorough=True)
        if self._logins:
            self._loop.call_later(_SECONDS_BETWEEN_SCANS, self._on_timer)

    def _scan(self, *, thorough: bool) -> None:
        others = sockets.count_tcp() - len(self._listeners) - 1  # One is the proxy's.
        if others == self._sockets_seen and not thorough:
            return
        self._sockets_seen = others
        ours = {*self._listeners, self._relay.proxy_place}
        servers = sockets.listeners() - ours if others else set()
        if servers != self._servers:
            self._tell(servers=sorted(servers)[:_MAX_ANSWERS])
        self._servers = servers
