"""Finds the user's own proxy, which cake's connections must go through as well."""

import base64
import os
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from cake.text import authority


class ProxyVariable(NamedTuple):
    variable: str
    url: str
    """It may hold a password."""


class Upstream(NamedTuple):
    host: str
    port: int
    tls: bool
    headers: list[tuple[str, str]]
    """Its credentials, which never enter the sandbox or a message."""

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{authority(self.host, self.port)}"


def proxy_for(host: str, port: int, *, tls: bool) -> ProxyVariable | None:
    """The proxy that the environment names for this host, unless `NO_PROXY` exempts it."""
    if proxy_bypass_environment(host) or proxy_bypass_environment(authority(host, port)):
        return None
    for lower in ("https_proxy" if tls else "http_proxy", "all_proxy"):
        for name in (lower, lower.upper()):
            if os.environ.get(name):
                value = os.environ[name].strip()
                return ProxyVariable(name, value if "://" in value else f"http://{value}")
    return None


def upstream_for(host: str, port: int, *, tls: bool) -> Upstream | None:
    """For the sandbox. Raises `OSError` for a proxy that it cannot use, rather than going round."""
    if (found := proxy_for(host, port, tls=tls)) is None:
        return None
    name = found.variable
    try:
        url = urlsplit(found.url)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError(name)
        url.hostname.encode("idna")
        secure = url.scheme == "https"
        login = unquote(f"{url.username}:{url.password or ''}")
        headers = [("Proxy-Authorization", basic(login))] if url.username else []
        return Upstream(url.hostname, url.port or (443 if secure else 80), secure, headers)
    except ValueError:
        raise OSError(f"the user's {name} is not an http:// or https:// proxy URL") from None


def basic(login: str) -> str:
    return "Basic " + base64.b64encode(os.fsencode(login)).decode()
