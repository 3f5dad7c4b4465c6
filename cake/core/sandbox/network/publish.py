"""Lets the user open the servers that commands start, at a loopback address of the session's own.

There a server cannot stand in for one of the user's, and a browser gives it none of their cookies.
"""

import asyncio
import os
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from ipaddress import ip_address

from cake.core.sandbox.interface import PublishedServer
from cake.core.sandbox.worker import sockets
from cake.core.sandbox.worker.sockets import Endpoint

Connect = Callable[[socket.socket, str, int], None]

MAX_SERVERS = 32
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Publisher:
    def __init__(self, on_server: Callable[[PublishedServer], None]) -> None:
        # From 127.128.1.1 up, clear of what systems and people use, and of the names inside.
        first, *rest = os.urandom(3)
        self.address = ".".join(map(str, [127, 128 + first % 127, *(1 + n % 254 for n in rest)]))
        self._on_server = on_server
        self._inside: dict[int, str] = {}
        self._published: dict[int, tuple[PublishedServer, socket.socket, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def update(self, servers: Iterable[Endpoint], connect: Connect) -> None:
        """`servers` is all that listens inside now. Raises `ValueError` for a bad address."""
        # Of two servers on one port, IPv4's is taken.
        ordered = sorted(servers, key=lambda place: -ip_address(place[0]).version)
        self._inside = {port: _ANY_ADDRESS.get(address, address) for address, port in ordered}
        for port in self._published.keys() - self._inside.keys():
            server, listener, task = self._published.pop(port)
            listener.shutdown(socket.SHUT_RDWR)  # Frees the port now; the task closes it later.
            task.cancel()
            self._on_server(server._replace(running=False))
        for port in sorted(self._inside.keys() - self._published.keys()):
            if len(self._published) < MAX_SERVERS and (opened := self._listen(port)):
                self._publish(port, opened, connect)

    async def closed(self) -> None:
        """Waits for the listeners of the servers that have ended."""
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _publish(self, port: int, listener: socket.socket, connect: Connect) -> None:
        server = PublishedServer(port, f"http://{self.address}:{listener.getsockname()[1]}")
        task = asyncio.create_task(self._serve(listener, port, connect))
        self._published[port] = server, listener, task
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: listener.close())
        self._on_server(server)

    def _listen(self, port: int) -> socket.socket | None:
        for choice in (port, 0):  # The same number may be taken, or privileged.
            with suppress(OSError):
                return socket.create_server((self.address, choice), backlog=128)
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
                    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    connect(client.dup(), self._inside[port], port)
