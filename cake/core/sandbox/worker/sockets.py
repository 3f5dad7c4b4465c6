"""Reads the kernel's tables of sockets, for the network namespace of the calling process."""

import os
import socket
import struct
from collections.abc import Container, Iterator
from contextlib import suppress

Endpoint = tuple[str, int]

_LISTENING = "0A"


def listeners() -> set[Endpoint]:
    return {place for place, _ in listeners_and_users()}


def listeners_and_users() -> Iterator[tuple[Endpoint, int]]:
    for table in ("tcp", "tcp6"):
        for row in _rows(table):
            if row[3] != _LISTENING:
                break  # Listeners come first.
            yield _endpoint(row[1]), int(row[7])


def count_tcp() -> int:
    """Far quicker than the tables, which cost a walk over every socket of the machine."""
    rows = (row for table in ("sockstat", "sockstat6") for row in _rows(table, skip=0))
    return sum(int(row[2]) for row in rows if row[0].startswith("TCP"))


def count_failed_connections() -> int:
    rows = [row for row in _rows("snmp") if row[0] == "Tcp:"]
    return int(rows[1][rows[0].index("AttemptFails")]) if rows else 0


def find_client(protocol: str, client: Endpoint, server: Endpoint) -> tuple[int, str] | None:
    """The user and the inode of the socket at `client`, unless it has been closed."""
    port = f":{client[1]:04X}"
    for table in (protocol, f"{protocol}6"):
        for row in _rows(table):
            # A closed socket has no inode, and is listed as root's.
            if not row[1].endswith(port) or row[9] == "0":
                continue
            if protocol == "udp" or (_endpoint(row[1]), _endpoint(row[2])) == (client, server):
                return int(row[7]), row[9]
    return None


def ancestor_of_holder(inode: str, ancestors: Container[int]) -> int | None:
    """The one of `ancestors` that has a descendant with this socket open."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):
            if f"socket:[{inode}]" in _open_files(name):
                pid = int(name)
                while pid not in ancestors:
                    pid = parent_of(pid)
                return pid
    return None


def parent_of(pid: int) -> int:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[1])


def _open_files(pid: str) -> Iterator[str]:
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            yield os.readlink(f"/proc/{pid}/fd/{fd}")


def _rows(table: str, skip: int = 1) -> Iterator[list[str]]:
    with suppress(FileNotFoundError), open(f"/proc/net/{table}") as file:  # IPv6 may be off.
        for number, line in enumerate(file):
            if number >= skip:
                yield line.split()


def _endpoint(text: str) -> Endpoint:
    words, _, port = text.partition(":")
    packed = b"".join(struct.pack("I", int(words[n : n + 8], 16)) for n in range(0, len(words), 8))
    address = socket.inet_ntop(socket.AF_INET6 if packed[4:] else socket.AF_INET, packed)
    return address.removeprefix("::ffff:"), int(port, 16)
