"""The frames that cake and its worker exchange: a header, then JSON, a newline and raw bytes."""

import json
import os
import select
import struct
import time
from collections.abc import Callable
from typing import Any

HEADER = struct.Struct("!BII")
"""Kind, call or connection number, payload size."""

CHUNK = 1 << 18
TAIL = 1 << 16
MAX_REPLY = 1 << 24
MAX_CONNECTIONS = 256  # Each takes three of cake's descriptors, of which 1,024 are usual.

# Requests. Each but KILL is answered by one DONE or FAILED.
SETUP, RUN, KILL, READ, WRITE, LIST, REMOUNT, LOCATE = range(1, 9)
# Replies. BUSY and QUIET tell whether any process has outlived its command.
DONE, FAILED, STDOUT, STDERR, BUSY, QUIET = range(10, 16)
# Relayed connections. Each DATA waits for its ACK; an empty one ends that direction.
OPENED, DATA, ACK, CLOSED = range(20, 24)
# Look-ups and their answers, refused connections, and the servers inside.
NETWORK = 30

NAMES = "127.77."
"""How the addresses begin that stand for hosts' names inside."""

RELAY_HOST = "git.cake.invalid"
"""What git inside asks the proxy for, to reach the user's remotes."""

Fields = dict[str, Any]


def pack(fields: Fields, data: bytes = b"") -> bytes:
    return json.dumps(fields).encode() + b"\n" + data


def unpack(payload: bytes) -> tuple[Fields, bytes]:
    text, _, data = payload.partition(b"\n")
    fields = json.loads(text)
    if not isinstance(fields, dict):
        raise ValueError("not an object")
    return fields, data


def frame(kind: int, number: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, number, len(payload)) + payload


def receive(fd: int) -> tuple[int, int, bytes]:
    kind, number, size = HEADER.unpack(_read_exactly(fd, HEADER.size))
    return kind, number, _read_exactly(fd, size)


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]


def _read_exactly(fd: int, size: int) -> bytes:
    parts = []
    while size:
        parts.append(os.read(fd, min(size, CHUNK)))
        if not parts[-1]:
            raise EOFError
        size -= len(parts[-1])
    return b"".join(parts)


class PollLoop:
    """The worker's event loop, and its end of the line."""

    def __init__(self, outgoing: int) -> None:
        self._outgoing = outgoing
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._timers: dict[Callable[[], None], float] = {}

    def send(self, kind: int, number: int, payload: bytes = b"") -> None:
        write_all(self._outgoing, frame(kind, number, payload))

    def watch(self, fd: int, handler: Callable[[], None], events: int = select.POLLIN) -> None:
        self._handlers[fd] = handler
        self._poll.register(fd, events)

    def forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poll.unregister(fd)

    def call_later(self, seconds: float, handler: Callable[[], None]) -> None:
        """A handler that is already waiting keeps its time."""
        self._timers.setdefault(handler, time.monotonic() + seconds)

    def run(self) -> None:
        while True:
            for handler in [h for h, due in self._timers.items() if due <= time.monotonic()]:
                del self._timers[handler]
                handler()
            waits = (1000 * max(due - time.monotonic(), 0) for due in self._timers.values())
            ready = self._poll.poll(min(waits, default=None))
            for fd, handler in [(fd, self._handlers[fd]) for fd, _ in ready]:
                # An earlier handler may have closed this descriptor and reused its number.
                if self._handlers.get(fd) is handler:
                    handler()
