"""Watches connections on the sandbox's loopback as they open, through raw sockets."""

import ctypes
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress

from . import routes, wire
from .sockets import Endpoint

SYN, SYN_ACK, RST_ACK = 0x02, 0x12, 0x14

_SO_ATTACH_FILTER, _IP_PKTINFO = 26, 8
_PACKETS_AT_ONCE = 256


def watch_answers(family: int) -> socket.socket:
    """A socket that gets a copy of each answer to a new connection, and no other packet."""
    start = 20 if family == socket.AF_INET else 0  # Only IPv4 shows its own header.
    program = [
        (0x30, 0, 0, start + 13),  # Load TCP's flags.
        (0x15, 3, 0, SYN_ACK),
        (0x15, 0, 3, RST_ACK),
        (0x20, 0, 0, start + 4),  # Only the reset of a closed port has sequence number 0.
        (0x15, 0, 1, 0),
        (0x06, 0, 0, start + 20),  # Keep.
        (0x06, 0, 0, 0),  # Drop.
    ]
    return _filtered(family, program)


class HeldConnections:
    """Keeps a client of a name's closed port waiting, so that the port can be opened in time.

    No socket can listen on every port. So the kernel's refusal is dropped, and the client's own
    second try, a second later, finds a listener. Where none is to open, the refusal is sent here.
    """

    def __init__(self, open_port: Callable[[Endpoint], bool]) -> None:
        """Raises `OSError` if the kernel cannot do it, and then connections are not held."""
        self._open_port = open_port
        program = [
            (0x30, 0, 0, 33),  # Load TCP's flags.
            (0x15, 0, 3, SYN),
            (0x28, 0, 0, 16),  # Load the first half of the destination.
            (0x15, 0, 1, int.from_bytes(socket.inet_aton(f"{wire.NAMES}0.0")[:2], "big")),
            (0x06, 0, 0, 40),  # Keep.
            (0x06, 0, 0, 0),  # Drop.
        ]
        self.socket = _filtered(socket.AF_INET, program)
        self.socket.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, routes.RELAY_MARK)
        routes.silence_names()

    def answer(self) -> None:
        with suppress(OSError):  # A client that gets no answer asks again.
            for _ in range(_PACKETS_AT_ONCE):
                packet = self.socket.recv(40).ljust(40)
                client, server, origin, port, sequence = struct.unpack_from("!4s4sHHI", packet, 12)
                if not self._open_port((socket.inet_ntoa(server), port)):
                    reset = (port, origin, 0, (sequence + 1) % (1 << 32), 5 << 4, RST_ACK)
                    self._send(server, client, struct.pack("!HHIIBB2x", *reset))

    def _send(self, source: bytes, target: bytes, header: bytes) -> None:
        summed = source + target + struct.pack("!HH", socket.IPPROTO_TCP, 20) + header
        segment = header + struct.pack("!H2x", -int.from_bytes(summed, "big") % 0xFFFF)
        origin = (socket.IPPROTO_IP, _IP_PKTINFO, bytes(4) + source + bytes(4))
        self.socket.sendmsg([segment], [origin], 0, (socket.inet_ntoa(target), 0))


def _filtered(family: int, program: Sequence[tuple[int, int, int, int]]) -> socket.socket:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    watcher = socket.socket(family, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.IPPROTO_TCP)
    attached = struct.pack("HP", len(program), ctypes.addressof(code))
    watcher.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, attached)
    return watcher
