"""Carries TCP connections between the sandbox's loopback and cake, over the worker's own line."""

import os
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from . import wire
from .sockets import Endpoint
from .wire import Fields, PollLoop

_TOO_MANY = b"HTTP/1.1 503 Too many connections through cake's proxy\r\nConnection: close\r\n\r\n"

Describe = Callable[[Endpoint], Fields]
"""Tells cake where a client's connection is meant to go."""


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _proxy_listener() -> socket.socket:
    """Above the ports that the kernel hands out, since a granted service may have any of those."""
    with suppress(OSError):
        return socket.create_server(("127.0.0.1", 61_000 + os.getpid() % 4000), backlog=1024)
    return socket.create_server(("127.0.0.1", 0), backlog=1024)


class _RelayedClient:
    def __init__(self, client: socket.socket) -> None:
        client.setblocking(False)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.client = client
        self.may_read = True
        self.unsent: bytes | None = None
        """Empty for the end of the input."""


class Relay:
    def __init__(self, loop: PollLoop) -> None:
        self._loop = loop
        self._streams: dict[int, _RelayedClient] = {}
        self._count = 0
        listener = _proxy_listener()
        self.proxy_place: Endpoint = listener.getsockname()
        self.accept_from(listener, None)

    def accept_from(self, listener: socket.socket, describe: Describe | None) -> None:
        """Without `describe`, the clients speak to the proxy."""
        listener.setblocking(False)
        self._loop.watch(listener.fileno(), partial(self._accept, listener, describe))

    def handle(self, kind: int, number: int, data: bytes) -> None:
        if kind == wire.OPENED:
            self._connect(number, wire.unpack(data)[0])
        if not (stream := self._streams.get(number)):
            return
        if kind == wire.CLOSED:
            self._close(number)
            return
        if kind == wire.ACK:
            stream.may_read = True
        elif kind == wire.DATA:
            stream.unsent = data
        self._pump(number)

    def _connect(self, number: int, server: Fields) -> None:
        try:
            client = socket.socket(family_of(server["address"]))
        except OSError:
            self._loop.send(wire.CLOSED, number)
            return
        self._streams[number] = _RelayedClient(client)
        client.connect_ex((server["address"], server["port"]))  # A failure shows when it is read.

    def _accept(self, listener: socket.socket, describe: Describe | None) -> None:
        try:
            client, origin = listener.accept()
        except OSError:
            return
        if len(self._streams) >= wire.MAX_CONNECTIONS:
            # Waiting would hang a client that keeps its other connections open.
            with client, suppress(OSError):
                client.send(b"" if describe else _TOO_MANY)
            return
        self._count += 1
        self._streams[self._count] = _RelayedClient(client)
        target = wire.pack(describe(origin[:2])) if describe else b""
        self._loop.send(wire.OPENED, self._count, target)
        self._pump(self._count)

    def _pump(self, number: int) -> None:
        stream = self._streams[number]
        try:
            if stream.unsent is not None:
                self._write(number, stream, stream.unsent)
            if stream.may_read:
                data = stream.client.recv(wire.CHUNK)
                stream.may_read = False
                self._loop.send(wire.DATA, number, data)
        except BlockingIOError:
            pass
        except OSError:
            self._close(number)
            self._loop.send(wire.CLOSED, number)
            return
        self._loop.forget(stream.client.fileno())
        events = select.POLLIN if stream.may_read else 0
        if stream.unsent is not None:
            events |= select.POLLOUT
        if events:
            self._loop.watch(stream.client.fileno(), partial(self._pump, number), events)

    def _write(self, number: int, stream: _RelayedClient, data: bytes) -> None:
        try:
            # Sending nothing waits for a connection that is still being made.
            stream.unsent = data[stream.client.send(data) :] or None
        except BlockingIOError:
            return
        if not data:
            stream.client.shutdown(socket.SHUT_WR)
        if stream.unsent is None:
            self._loop.send(wire.ACK, number)

    def _close(self, number: int) -> None:
        client = self._streams.pop(number).client
        self._loop.forget(client.fileno())
        client.close()
