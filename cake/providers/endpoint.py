"""One model's server: its address, its credentials, and the route to it."""

import asyncio
import json
import os
import re
import socket
import ssl
from contextvars import ContextVar
from functools import cache
from typing import Any

import httpx

from cake import __version__
from cake.config.proxy import basic, proxy_for
from cake.config.settings import ModelSettings
from cake.core.secrets.keys import redact
from cake.errors import SetupError
from cake.providers.presets import VARIABLE_NAME

CONNECT_SECONDS = 10
LOOKUP_SECONDS = 5
MAX_DOCUMENT_BYTES = 16 << 20

# A connection is kept for as long as the server keeps it.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=16, keepalive_expiry=None)
# Probes stop a NAT from forgetting a connection during a long command, and reveal a dead one.
_PROBES = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_LOOPBACK = re.compile(r"localhost|::1|0\.0\.0\.0|127(\.\d+){3}")
_REDACTED = "[redacted]"
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[ -~]*")
_HEADER_SPELLINGS = {"http_referer": "http-referer", "x_title": "x-title"}
_FRAMING_HEADERS = ("content-length", "transfer-encoding", "host", "connection", "upgrade")
_MASKED_KEY = re.compile(r"[\w-]{0,40}\*{4,}[\w-]{0,40}")


class Endpoint:
    def __init__(self, model: ModelSettings, key: str = "") -> None:
        self._url = _parse_url(model)
        self.base_path = self._url.path.rstrip("/")
        if model.api_type == "anthropic" and not self.base_path.endswith("/v1"):
            self.base_path += "/v1"  # Anthropic's SDK, and so most guides, leave it out.
        self.root_path = self.base_path.removesuffix("/v1")
        """Where Ollama and llama.cpp have their own API."""
        self.address = f"{self._url.scheme}://{self._url.netloc.decode()}{self.base_path}"
        """Without the user name, password or query, so that it can be shown."""
        self.headers = {"user-agent": f"cake/{__version__}", "content-type": "application/json"}
        self._user_headers = _check_headers(model)
        login = basic(f"{self._url.username}:{self._url.password}")
        if self._url.userinfo:
            self.headers["authorization"] = login
        others = (login, *self._user_headers.values(), *self._url.params.values())
        words = {word for value in others for word in value.split() if len(word) >= 8}
        self._secrets = {self._url.password, *words}
        self.use_key(key or _read_key(model))
        self._transport = _open_transport(self._url)

    def use_key(self, key: str) -> None:
        self.key = key
        self._secrets.add(key)
        if key:
            self.headers["authorization"] = f"Bearer {key}"
        if "x-api-key" in self.headers:
            self.headers["x-api-key"] = key

    def url(self, path: str) -> httpx.URL:
        """`path` from the server's root, keeping a query such as Azure's api-version."""
        return self._url.copy_with(path=path, userinfo=b"")

    async def send(
        self, url: httpx.URL, body: bytes, login: dict[str, str] | None = None
    ) -> httpx.Response:
        """Redirects are not followed, so the key goes to this server only.

        The request goes again at once if a kept connection turns out to be stale.
        """
        while True:
            _attempt.set(attempt := _Attempt())
            request = httpx.Request(
                "POST" if body else "GET",
                url,
                headers=(login or self.headers) | self._user_headers,
                content=body,
                extensions={"timeout": {"connect": CONNECT_SECONDS}, "trace": attempt.trace},
            )
            try:
                response = await self._transport.handle_async_request(request)
            except (httpx.NetworkError, httpx.RemoteProtocolError, ssl.SSLError):
                if not attempt.stale:
                    raise
            else:
                if not attempt.stale:
                    return response
                await response.aclose()  # It came before the request, so it answers nothing.

    async def look_up(
        self, path: str, login: dict[str, str] | None = None, question: object = None
    ) -> Any:
        """The JSON at `path`, or None if the server does not offer it.

        `login` replaces the usual headers. A `question` is posted.
        """
        body = b"" if question is None else json.dumps(question).encode()
        try:
            async with asyncio.timeout(LOOKUP_SECONDS):
                response = await self.send(self.url(path), body, login)
                document = await read_document(response)
            return json.loads(document) if response.status_code == 200 else None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, RecursionError):
            return None

    def redact(self, text: str) -> str:
        """Servers quote the key that they refuse, whole or by its ends."""
        # A dummy key such as "x" counts only as a whole word.
        dummies = {secret for secret in self._secrets if len(secret) < 8 and secret.isalnum()}
        text = redact(text, self._secrets - dummies, _REDACTED)
        for dummy in dummies:
            text = re.sub(rf"\b{dummy}\b", _REDACTED, text)
        return _MASKED_KEY.sub(_REDACTED, text[:4000])

    async def aclose(self) -> None:
        await self._transport.aclose()


class _Attempt:
    """Learns what httpx's errors leave out: was the connection new, and did any byte arrive?"""

    stale = True
    """The request went on a kept connection, and nothing has been read since."""

    async def trace(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith("connect_tcp.started"):
            self.stale = False
        elif event.endswith(("connect_tcp.complete", "start_tls.complete")):
            stream = details["return_value"]
            read = stream.read

            async def watched_read(max_bytes: int, timeout: float | None = None) -> bytes:
                data: bytes = await read(max_bytes, timeout)
                if data:
                    _attempt.get().stale = False
                return data

            stream.read = watched_read


_attempt: ContextVar[_Attempt] = ContextVar("attempt")
"""That of the running task, since a connection outlives the attempt that opened it."""


async def read_document(response: httpx.Response) -> bytes:
    document = bytearray()
    try:
        async for chunk in response.aiter_bytes():
            document += chunk
            if len(document) > MAX_DOCUMENT_BYTES:
                raise httpx.ReadError("the answer is larger than the 16 MiB limit")
    finally:
        await response.aclose()
    return bytes(document)


def _parse_url(model: ModelSettings) -> httpx.URL:
    try:
        url = httpx.URL(model.base_url.strip())
        if (
            url.scheme in ("http", "https")
            and re.fullmatch(rb"[\w.:-]+", url.raw_host)
            and url.raw_host.decode().encode("idna")
            and 0 < (url.port or 1) < 65536
        ):
            return url
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise SetupError(
        f"the base_url of model {model.name!r} is not a URL; "
        "write it like https://llm.example/v1 or http://localhost:11434/v1"
    )


def _read_key(model: ModelSettings) -> str:
    name = model.api_key_env
    if model.api_key_command:
        raise SetupError(f"the api_key_command of model {model.name!r} cannot run here")
    if not name:
        return ""
    key = os.environ.get(name, "").strip()
    if not key and not VARIABLE_NAME.fullmatch(name):
        raise SetupError(
            f"the api_key_env of model {model.name!r} names no variable that is set; "
            "it takes the name of an environment variable, not the key itself"
        )
    if not key:
        raise SetupError(f"model {model.name!r} needs a key: set the {name} environment variable")
    if not _HEADER_VALUE.fullmatch(key):
        raise SetupError(f"{name} holds a line break or a non-ASCII character; copy the key again")
    return key


def _check_headers(model: ModelSettings) -> dict[str, str]:
    headers = {}
    for name, value in model.provider_headers.items():
        valid = _HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)
        if not valid or name.lower() in _FRAMING_HEADERS:
            raise SetupError(
                f"model {model.name!r} cannot send the provider_headers entry {name!r}; "
                f"use one line of ASCII, and none of {', '.join(_FRAMING_HEADERS)}"
            )
        headers[_HEADER_SPELLINGS.get(name, name.lower())] = value.strip()
    return headers


def _open_transport(url: httpx.URL) -> httpx.AsyncHTTPTransport:
    secure = url.scheme == "https"
    port = url.port or (443 if secure else 80)
    found = None if _LOOPBACK.fullmatch(url.host) else proxy_for(url.host, port, tls=secure)
    options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in _PROBES.items()
        if hasattr(socket, name)
    ]
    # Plain HTTP gets a context that trusts nobody, or httpx would read the certificates for it.
    tls = (
        _tls(os.environ.get("SSL_CERT_FILE")) if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    )
    if found is None:
        return httpx.AsyncHTTPTransport(tls, limits=_LIMITS, socket_options=options)
    try:
        return httpx.AsyncHTTPTransport(
            tls, limits=_LIMITS, socket_options=options, proxy=found.url
        )
    except (ImportError, ValueError, httpx.InvalidURL):
        raise SetupError(
            f"cannot use the proxy in {found.variable}; write it like "
            "http://proxy.example:3128 (a socks5:// proxy needs the socksio package)"
        ) from None


@cache
def _tls(authorities: str | None) -> ssl.SSLContext:
    """Reading the certificates is slow, so the agent and the judge share them."""
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise SetupError(f"cannot read the SSL_CERT_FILE {authorities}: {error}") from error
