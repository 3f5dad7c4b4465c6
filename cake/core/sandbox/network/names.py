"""What a name means inside the sandbox: its hosts file, and answers to its DNS queries."""

import socket
import struct
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from cake.core.sandbox.network.addresses import is_local, plain_host

RESOLVER_FILE = "nameserver 127.0.0.1\nsearch .\n"
HOSTS_FILE = Path("/etc/hosts")

_HEADER = 12
_ADDRESS_QUESTION = b"\0\0\1\0\1"  # The end of the name, type A, class IN.
_ANSWERED, _NO_SUCH_NAME = 0x8580, 0x8583


def hosts_file(listed: Container[str]) -> str:
    """The machine's names for its loopback. Every other name must get as far as a DNS query."""
    lines = []
    with suppress(OSError):
        for line in HOSTS_FILE.read_text(errors="replace").splitlines():
            with suppress(ValueError):
                address, *names = line.partition("#")[0].split()
                names = [name for name in map(plain_host, names) if name not in listed]
                if names and is_local(address):
                    lines.append(f"{address} {' '.join(names)}\n")
    return "".join(lines)


class Query:
    """Its bytes come from the sandbox and are untrusted."""

    def __init__(self, packet: bytes) -> None:
        labels, end = [], _HEADER
        while size := int.from_bytes(packet[end : end + 1]):
            labels.append(packet[end + 1 : end + 1 + size])
            end += 1 + size
        self._id = packet[:2]
        self._question = packet[_HEADER : end + len(_ADDRESS_QUESTION)]
        self.name: str | None = None
        """Set only if it asks for a host's IPv4 address."""
        if packet[end:].startswith(_ADDRESS_QUESTION):
            with suppress(ValueError):
                self.name = plain_host(b".".join(labels).decode())

    def answer(self, address: str | None) -> bytes:
        flags = _NO_SUCH_NAME if self.name and not address else _ANSWERED
        reply = self._id + struct.pack("!5H", flags, 1, bool(address), 0, 0) + self._question
        if address:
            # It points back at the name, and is not to be cached.
            reply += struct.pack("!3HIH", 0xC000 | _HEADER, 1, 1, 0, 4) + socket.inet_aton(address)
        return reply
