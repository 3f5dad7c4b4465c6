"""The frames that cake and its worker exchange: a header, then JSON, a newline and raw bytes."""

import json
import os
import struct
from typing import Any

HEADER = struct.Struct("!BII")
"""Kind, call or connection number, payload size."""

CHUNK = 1 << 18
TAIL = 1 << 16
MAX_REPLY = 1 << 24
MAX_CONNECTIONS = 256  # Each takes three of cake's descriptors, of which 1,024 are usual.

# Requests. Each but KILL is answered by one DONE or FAILED.
SETUP, RUN, KILL, READ, WRITE, LIST, RESEAL = range(1, 8)
# Replies. BUSY and QUIET tell whether any process has outlived its command.
DONE, FAILED, STDOUT, STDERR, BUSY, QUIET = range(10, 16)
# Relayed connections. Each DATA waits for its ACK; an empty one ends the client's input.
OPENED, DATA, ACK, CLOSED = range(20, 24)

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
