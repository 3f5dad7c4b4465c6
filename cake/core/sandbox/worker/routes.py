"""Addresses and routes of the sandbox's loopback. These need a new namespace's privileges."""

import os
import socket
import struct

from . import wire
from .relay import family_of

RELAY_MARK = 0x0C
"""The type of service of the packets that may leave a name's address."""

_NEW_ADDRESS, _NEW_ROUTE, _NEW_RULE, _DELETE_RULE = 20, 24, 32, 33
_REQUEST, _ACKNOWLEDGE, _CREATE = 0x1, 0x4, 0x400
_LOCAL_TABLE, _HOST_SCOPE, _LOCAL_ROUTE, _NO_DUPLICATE_CHECK = 255, 254, 2, 2
_LOOK_UP, _DROP = 1, 6
_DESTINATION, _LOCAL_ADDRESS, _SOURCE, _INTERFACE, _PRIORITY, _PROTOCOL = 1, 2, 2, 4, 6, 22


def add_address(address: str) -> None:
    family = family_of(address)
    packed = socket.inet_pton(family, address)
    header = (family, 8 * len(packed), _NO_DUPLICATE_CHECK, _HOST_SCOPE)
    body = struct.pack("4BI", *header, socket.if_nametoindex("lo"))
    _request(_NEW_ADDRESS, body, {_LOCAL_ADDRESS: packed})


def route_to_loopback(address: str) -> None:
    family = family_of(address)
    packed = socket.inet_pton(family, address)
    header = (family, 8 * len(packed), 0, 0, _LOCAL_TABLE, 0, _HOST_SCOPE, _LOCAL_ROUTE, 0)
    interface = struct.pack("I", socket.if_nametoindex("lo"))
    _request(_NEW_ROUTE, struct.pack("8BI", *header), {_DESTINATION: packed, _INTERFACE: interface})


def silence_names() -> None:
    """Drops the TCP that leaves a name's address unmarked, such as a closed port's refusal."""
    names = {_SOURCE: socket.inet_aton(f"{wire.NAMES}0.0"), _PROTOCOL: bytes([socket.IPPROTO_TCP])}
    _rule(_NEW_RULE, 1, _LOOK_UP, names, RELAY_MARK)
    _rule(_NEW_RULE, 2, _DROP, names)
    _rule(_NEW_RULE, 3, _LOOK_UP, {})
    _rule(_DELETE_RULE, 0, _LOOK_UP, {})  # The kernel's own comes first, so none counts until now.


def _rule(kind: int, priority: int, action: int, match: dict[int, bytes], mark: int = 0) -> None:
    table = _LOCAL_TABLE if action == _LOOK_UP else 0
    body = struct.pack("8BI", socket.AF_INET, 0, 16 if match else 0, mark, table, 0, 0, action, 0)
    _request(kind, body, {**match, _PRIORITY: struct.pack("I", priority)})


def _request(kind: int, body: bytes, attributes: dict[int, bytes]) -> None:
    for name, value in attributes.items():
        body += struct.pack("HH", 4 + len(value), name) + value + bytes(-len(value) % 4)
    flags = _REQUEST | _ACKNOWLEDGE | (0 if kind == _DELETE_RULE else _CREATE)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as line:
        line.send(struct.pack("IHHII", 16 + len(body), kind, flags, 0, 0) + body)
        if code := -struct.unpack_from("i", line.recv(4096), 16)[0]:
            raise OSError(code, os.strerror(code))
