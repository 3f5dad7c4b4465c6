"""Tells the internet from this machine and the networks around it."""

from functools import cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import Literal

from cake.core.sandbox.network.names import Address

Kind = Literal["public", "private_network", "loopback", "link_local", "cloud_metadata"]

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
    import socket

    import psutil

    return frozenset(
        ip_address(each.address.partition("%")[0])
        for interface in psutil.net_if_addrs().values()
        for each in interface
        if each.family in (socket.AF_INET, socket.AF_INET6)
    )
