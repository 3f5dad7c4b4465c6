"""Lets the user open the servers that commands start, at a loopback address of the session's own.

There a server cannot stand in for one of the user's, and a browser gives it none of their cookies.
"""

import asyncio
import os
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

from cake.core.concurrency import start_in
from cake.core.sandbox.interface import PublishedServer
from cake.core.sandbox.worker import sockets
from cake.core.sandbox.worker.sockets import Endpoint

Connect = Callable[[socket.socket, str, int], None]

MAX_SERVERS = 32
SECONDS_ON_OWN_NUMBER = 10.0
_SHIFT = 10_000
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class _PublishedPort(NamedTuple):
    socket: socket.socket
    task: asyncio.Task[None]

    def stop(self) -> None:
        self.socket.shutdown(socket.SHUT_RDWR)  # Frees the port now; the task closes it later.
        self.task.cancel()


class Publisher:
    """A listener on 127.x.y.z:8000 would keep the user's own server from 0.0.0.0:8000.

    So a server's URL has another number, and it has its own only for a moment after each visit,
    when a page such as webpack's connects to that number for hot reload.
    """

    def __init__(self, on_server: Callable[[PublishedServer], None]) -> None:
        # From 127.128.1.1 up, clear of what systems and people use, and of the names inside.
        first, *rest = os.urandom(3)
        self.address = ".".join(map(str, [127, 128 + first % 127, *(1 + n % 254 for n in rest)]))
        self._on_server = on_server
        self._inside: dict[int, str] = {}
        self._published: dict[int, tuple[PublishedServer, _PublishedPort]] = {}
        self._on_own_number: dict[int, tuple[_PublishedPort, asyncio.TimerHandle]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def update(self, servers: Iterable[Endpoint], connect: Connect) -> None:
        """`servers` is all that listens inside now. Raises `ValueError` for a bad address."""
        # Of two servers on one port, IPv4's is taken.
        ordered = sorted(servers, key=lambda place: -ip_address(place[0]).version)
        self._inside = {port: _ANY_ADDRESS.get(address, address) for address, port in ordered}
        for port in self._published.keys() - self._inside.keys():
            server, listener = self._published.pop(port)
            listener.stop()
            self._leave_own_number(port)
            self._on_server(server._replace(running=False))
        for port in sorted(self._inside.keys() - self._published.keys()):
            if len(self._published) < MAX_SERVERS:
                self._publish(port, connect)

    async def closed(self) -> None:
        """Waits for the listeners of the servers that have ended."""
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _publish(self, port: int, connect: Connect) -> None:
        shifted = port + _SHIFT if port + _SHIFT < 65_536 else 0
        if opened := self._listen(port, shifted, connect) or self._listen(port, 0, connect):
            url = f"http://{self.address}:{opened.socket.getsockname()[1]}"
            self._published[port] = (server := PublishedServer(port, url)), opened
            self._on_server(server)

    def _take_own_number(self, port: int, connect: Connect) -> None:
        listener, timer = self._on_own_number.get(port, (None, None))
        if timer:
            timer.cancel()
        if listener := listener or self._listen(port, port, connect):
            later = asyncio.get_running_loop().call_later
            timer = later(SECONDS_ON_OWN_NUMBER, self._leave_own_number, port)
            self._on_own_number[port] = listener, timer

    def _leave_own_number(self, port: int) -> None:
        if port in self._on_own_number:
            listener, timer = self._on_own_number.pop(port)
            timer.cancel()
            listener.stop()

    def _listen(self, port: int, number: int, connect: Connect) -> _PublishedPort | None:
        with suppress(OSError):  # The number may be taken, or privileged.
            opened = socket.create_server((self.address, number), backlog=128)
            task = start_in(self._tasks, self._serve(opened, port, connect))
            task.add_done_callback(lambda _: opened.close())
            return _PublishedPort(opened, task)
        return None

    async def _serve(self, listener: socket.socket, port: int, connect: Connect) -> None:
        listener.setblocking(False)
        place = listener.getsockname()
        while True:
            try:
                client, origin = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # Out of descriptors, for now.
                await asyncio.sleep(0.1)
                continue
            with client:
                owner = await asyncio.to_thread(sockets.find_client, "tcp", origin, place)
                # Root could enter the sandbox anyway.
                if owner and owner[0] in (os.geteuid(), 0):
                    if place[1] != port:
                        self._take_own_number(port, connect)
                    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    connect(client.dup(), self._inside[port], port)
