"""Reads where a proxy request wants to go. The bytes come from the sandbox and are untrusted."""

import base64
import re
from contextlib import suppress
from typing import NamedTuple

import h11

from cake.core.sandbox.network.names import split_authority


class Target(NamedTuple):
    host: str
    port: int
    path: str | None
    """`None` asks for a tunnel."""
    login: str | None


def parse_target(request: h11.Request) -> Target:
    """Raises `ValueError` unless it is `CONNECT host:port` or a request for an http:// URL."""
    target, path = request.target.decode("ascii"), None
    if request.method != b"CONNECT":
        found = re.fullmatch(r"(?i)http://([^/?#]+)([/?][^#]*)?", target)
        if not found:
            raise ValueError(target)
        target, path = found[1], "/" + (found[2] or "").removeprefix("/")
    host, port = split_authority(target)
    if port is None and path is None:
        raise ValueError(target)
    return Target(host, port or 80, path, _login(request))


def _login(request: h11.Request) -> str | None:
    scheme, _, encoded = dict(request.headers).get(b"proxy-authorization", b"").partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(encoded).decode()
    return None
