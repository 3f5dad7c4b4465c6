"""Finds the user's own proxy, which cake's connections must go through as well."""

import base64
import os
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from cake.core.sandbox.network.names import authority


class Upstream(NamedTuple):
    host: str
    port: int
    tls: bool
    headers: list[tuple[str, str]]
    """Its credentials, which never enter the sandbox or a message."""

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{authority(self.host, self.port)}"


def upstream_for(host: str, port: int, *, tls: bool) -> Upstream | None:
    """Raises `OSError` for a proxy that cake cannot use, rather than going round it."""
    names = ("https_proxy" if tls else "http_proxy", "all_proxy")
    name = next((n for lower in names for n in (lower, lower.upper()) if os.environ.get(n)), None)
    if name is None or _exempt(host, port):
        return None
    value = os.environ[name].strip()
    try:
        url = urlsplit(value if "://" in value else f"http://{value}")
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
    return "Basic " + base64.b64encode(login.encode()).decode()


def _exempt(host: str, port: int) -> bool:
    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    return bool(proxy_bypass_environment(host) or proxy_bypass_environment(authority(host, port)))
