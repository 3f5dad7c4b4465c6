"""Carries connections from a loopback port to cake's proxy, over the worker's own line."""

import select
import socket
from contextlib import suppress
from functools import partial

from . import wire
from .wire import PollLoop

_TOO_MANY = b"HTTP/1.1 503 Too many connections through cake's proxy\r\nConnection: close\r\n\r\n"


class _RelayedClient:
    def __init__(self, client: socket.socket) -> None:
        self.client = client
        self.may_read = True
        self.unsent = b""


class Relay:
    def __init__(self, loop: PollLoop, listener: socket.socket) -> None:
        self._loop = loop
        self._listener = listener
        self._streams: dict[int, _RelayedClient] = {}
        self._count = 0
        listener.setblocking(False)
        loop.watch(listener.fileno(), self._accept)

    def handle(self, kind: int, number: int, data: bytes) -> None:
        if not (stream := self._streams.get(number)):
            return
        if kind == wire.CLOSED:
            self._close(number)
            return
        if kind == wire.ACK:
            stream.may_read = True
        else:
            stream.unsent = data
        self._pump(number)

    def _accept(self) -> None:
        try:
            client, _ = self._listener.accept()
        except OSError:
            return
        if len(self._streams) >= wire.MAX_CONNECTIONS:
            # Waiting would hang a client that keeps its other connections open.
            with client, suppress(OSError):
                client.send(_TOO_MANY)
            return
        client.setblocking(False)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._count += 1
        self._streams[self._count] = _RelayedClient(client)
        self._loop.send(wire.OPENED, self._count)
        self._pump(self._count)

    def _pump(self, number: int) -> None:
        stream = self._streams[number]
        try:
            if stream.unsent:
                self._write(number, stream)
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
        if events := select.POLLIN * stream.may_read | select.POLLOUT * bool(stream.unsent):
            self._loop.watch(stream.client.fileno(), partial(self._pump, number), events)

    def _write(self, number: int, stream: _RelayedClient) -> None:
        try:
            stream.unsent = stream.unsent[stream.client.send(stream.unsent) :]
        except BlockingIOError:
            return
        if not stream.unsent:
            self._loop.send(wire.ACK, number)

    def _close(self, number: int) -> None:
        client = self._streams.pop(number).client
        self._loop.forget(client.fileno())
        client.close()
