"""One spelling for each host, so that a rule cannot be dodged by writing the host differently."""

import re
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address

Address = IPv4Address | IPv6Address


def plain_host(text: str) -> str:
    """The canonical form of a host name or address. Raises `ValueError` for anything else."""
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


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
