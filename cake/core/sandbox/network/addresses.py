"""Spells each host one way, and tells the internet from this machine and the networks near it."""

import re
import socket
from functools import cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import Literal

from cake.text import authority

Address = IPv4Address | IPv6Address

Kind = Literal["public", "private_network", "loopback", "link_local", "cloud_metadata"]

LOOPBACK_ADDRESSES = ("127.0.0.1", "::1")
LOCALHOST = ("localhost", *LOOPBACK_ADDRESSES)

# Credential services of cloud machines and containers. One of them looks public.
_METADATA = {
    "169.254.169.254",
    "169.254.170.2",
    "169.254.170.23",
    "100.100.100.200",
    "168.63.129.16",
    "192.0.0.192",
    "fd00:ec2::254",
    "fd00:ec2::23",
    "fd20:ce::254",
}


class ApprovedHost(str):
    """A host that the user allowed in answer to a question. No other opens a local port."""


class StandingHost(ApprovedHost):
    """One that was allowed for the session or the project."""


def plain_host(text: str) -> str:
    """The one spelling of a name or address, so that no other dodges a rule, or `ValueError`."""
    if not text.isascii() or "%" in text:
        raise ValueError(text)
    if ":" in text:
        address = IPv6Address(text[1:-1] if text[0] + text[-1] == "[]" else text)
        return str(address.ipv4_mapped or address)
    name = text.lower().removesuffix(".")
    if len(name) > 253 or not re.fullmatch(r"(\w[\w-]{0,62}\.)*\w[\w-]{0,62}", name):
        raise ValueError(text)
    try:
        # Resolvers read `127.1` and `0x7f000001` as addresses too.
        return socket.inet_ntoa(socket.inet_aton(name))
    except OSError:
        return name


def literal_address(host: str) -> Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def split_authority(text: str) -> tuple[str, int | None]:
    """Host and port of `name`, `name:port` or `[address]:port`. Raises `ValueError`."""
    found = re.fullmatch(r"(\[[^\]]*:[^\]]*\]|[^:]+)(?::([0-9]{1,5}))?", text)
    if not found or (found[2] and not 0 < int(found[2]) < 65_536):
        raise ValueError(text)
    return plain_host(found[1]), int(found[2]) if found[2] else None


def split_host(text: str) -> tuple[str, int | None]:
    """Like `split_authority`, but an IPv6 address without a port needs no brackets."""
    try:
        return plain_host(text), None
    except ValueError:
        return split_authority(text)


def plain_grant(text: str) -> str:
    """The one spelling of `name` or `name:port`, or `ValueError`."""
    host, port = split_host(text)
    return authority(host, port) if port else host


def is_local(text: str) -> bool:
    """Whether a host, with or without a port, is `localhost` or a loopback address."""
    host, _ = split_host(text)
    address = literal_address(host)
    return address.is_loopback if address else host == "localhost"


def kind_of(address: Address) -> Kind:
    address = unwrapped(address)
    if str(address) in _METADATA:
        return "cloud_metadata"
    if address.is_loopback or address.is_unspecified:
        return "loopback"
    if address.is_link_local:
        return "link_local"
    site_local = isinstance(address, IPv6Address) and address.is_site_local
    if not address.is_global or address.is_multicast or address.is_reserved or site_local:
        return "private_network"
    # A server's own public address leads to its ports from behind the firewall.
    return "loopback" if address in own_addresses() else "public"


def unwrapped(address: Address) -> Address:
    """The IPv4 address that an IPv6 one stands for, if it does."""
    if isinstance(address, IPv4Address):
        return address
    if address in IPv6Network("64:ff9b::/96"):
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


@cache
def own_addresses() -> frozenset[Address]:
    import psutil  # Most sessions never connect.

    return frozenset(
        ip_address(each.address.partition("%")[0])
        for interface in psutil.net_if_addrs().values()
        for each in interface
        if each.family in (socket.AF_INET, socket.AF_INET6)
    )
