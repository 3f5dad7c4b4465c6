"""Speaks git's smart HTTP to one remote, with the user's login."""

import asyncio
import netrc
import os
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import IO
from urllib.parse import quote, urljoin

import h11

from cake.config.proxy import basic
from cake.core.control_files.git_config import Option, config_variables, is_off
from cake.core.sandbox.network.addresses import kind_of, plain_host
from cake.core.sandbox.network.gateway import dial
from cake.core.sandbox.network.peer import Destination, Peer
from cake.core.sandbox.network.remotes.config import Remote, RepositoryGit
from cake.core.sandbox.network.remotes.programs import output_of
from cake.core.sandbox.network.remotes.push import RelayError
from cake.core.sandbox.network.remotes.urls import parse_url, without_login
from cake.core.sandbox.network.rules import AllowedHost
from cake.text import authority

PIECE = 256 << 10
_REDIRECTS = (301, 302, 303, 307, 308)


class HttpRemote:
    """It builds each request itself, so the sandbox chooses no path and no header."""

    def __init__(
        self,
        remote: Remote,
        route: AllowedHost,
        git: RepositoryGit,
        access: Sequence[Option],
        environment: dict[str, str],
    ) -> None:
        self._url, self._route, self._git = remote.url, route, git
        self._access, self._environment = access, environment
        self._address = without_login(remote.address).rstrip("/")
        self._path = quote(remote.url.path, safe="/%~+@:=,")
        self._login: str | None = None
        self._asked_helpers = False
        if remote.url.password is not None:
            self._login = f"{remote.url.user}:{remote.url.password}"
        self._extra: list[tuple[str, str]] = []
        options = git.for_url(access, self._address)
        for value in (value for name, value in options if name == "extraheader"):
            name, _, text = value.partition(":")
            self._extra = [*self._extra, (name.strip(), text.strip())] if value else []
        self._tls = (
            _tls_context(dict(options), environment) if remote.url.scheme == "https" else None
        )
        kinds = set(map(kind_of, route.addresses))
        if not self._tls and kinds != {"loopback"}:
            raise RelayError("a login travels over plain HTTP only to this machine")

    @property
    def secrets(self) -> list[bytes]:
        name, _, password = (self._login or "").partition(":")
        # A mere name is often part of a branch's, which git must find in the server's report.
        token = name if password in ("", "x-oauth-basic") else password
        login = [token, basic(self._login)] if self._login else []
        texts = [*login, *(value for _, value in self._extra)]
        return [os.fsencode(word) for text in texts for word in text.split() if len(word) >= 8]

    async def is_public(self) -> bool:
        async with self._connect() as server:
            reply = await self._send(server, "/info/refs?service=git-upload-pack", [], None)
        return reply.status_code not in (401, 403, 404)

    @asynccontextmanager
    async def request(
        self, service: str, headers: Sequence[tuple[str, str]], body: IO[bytes] | None = None
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """The reply in pieces. Without a body, it asks for the refs."""
        tail = f"/{service}" if body else f"/info/refs?service={service}"
        wanted = f"application/x-{service}-{'result' if body else 'advertisement'}"
        if body:
            size = str(body.seek(0, os.SEEK_END))
            kind = f"application/x-{service}-request"
            headers = [
                *headers,
                ("Content-Type", kind),
                ("Accept", wanted),
                ("Content-Length", size),
            ]
        for _ in range(4):
            async with self._connect() as server:
                reply = await self._send(server, tail, headers, body)
                given = dict(reply.headers)
                if reply.status_code == 200:
                    if not given.get(b"content-type", b"").startswith(wanted.encode()):
                        raise RelayError("the server does not speak git's smart HTTP")
                    yield _pieces(server)
                    return
            if reply.status_code in _REDIRECTS:
                self._follow(given.get(b"location", b"").decode("latin-1"), tail)
            elif reply.status_code != 401:
                raise RelayError(f"the server answered {reply.status_code}")
            elif self._asked_helpers or not await self._find_login():
                had = (
                    "refused the user's login"
                    if self._login
                    else "wants a login that no helper gave"
                )
                raise RelayError(f"the server {had}; the user can try `git fetch` outside cake")
        raise RelayError("the server keeps redirecting")

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[Peer]:
        host = plain_host(self._url.host)
        async with dial(self._route, Destination(host, self._url.port or 0, None, None)) as server:
            if self._tls:
                await server.writer.start_tls(self._tls, server_hostname=host)
            yield server

    async def _send(
        self, server: Peer, tail: str, headers: Sequence[tuple[str, str]], body: IO[bytes] | None
    ) -> h11.Response:
        place = authority(self._url.host, self._url.port or 0)
        place = place.removesuffix(":443" if self._tls else ":80")
        own = [("Host", place), ("User-Agent", "git/2 (cake)"), ("Connection", "close")]
        if self._login and not any(name.lower() == "authorization" for name, _ in self._extra):
            own.append(("Authorization", basic(self._login)))
        try:
            request = h11.Request(
                method="POST" if body else "GET",
                target=self._path + tail,
                headers=[*own, *self._extra, *headers],
            )
        except (h11.ProtocolError, UnicodeError):  # Its message would quote the header.
            raise RelayError("the user's http.extraHeader is not a valid header") from None
        await server.send(request)
        with suppress(ConnectionError):  # A server may answer before the body has ended.
            if body:
                body.seek(0)
                while piece := body.read(PIECE):
                    await server.send(h11.Data(piece))
            await server.send(h11.EndOfMessage())
        while isinstance(reply := await server.receive(), h11.InformationalResponse):
            pass
        if not isinstance(reply, h11.Response):
            raise RelayError("the server gave no answer")
        return reply

    def _follow(self, location: str, tail: str) -> None:
        """Only to another spelling of the same repository, such as the one with `.git`."""
        url = None
        with suppress(ValueError):
            url = parse_url(urljoin(self._address + tail, location).removesuffix(tail))
        if not url or url.repository != self._url.repository:
            raise RelayError(
                "the server redirects to another address, where cake takes no credentials; if"
                " the repository has moved, the user can run `git remote set-url`"
            )
        self._path = url.path

    async def _find_login(self) -> bool:
        self._asked_helpers, url = True, self._url
        options = [option for option in self._access if not option.name.startswith("http.")]
        variables = self._environment | {
            "GIT_DIR": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CONFIG_GLOBAL": os.devnull,
            **config_variables([(option.name, option.value) for option in options]),
        }
        asked = f"url={self._address}\n" + (f"username={url.user}\n" if url.user else "")
        said = await output_of([str(self._git.program), "credential", "fill"], variables, asked)
        fields = dict(line.split("=", 1) for line in (said or "").split("\n") if "=" in line)
        before = self._login
        if "password" in fields:
            self._login = f"{fields.get('username', '')}:{fields['password']}"
        elif entry := await asyncio.to_thread(_netrc_entry, url.host):
            self._login = f"{entry[0]}:{entry[2]}"
        elif url.user:
            self._login = self._login or f"{url.user}:"
        return self._login != before


def _netrc_entry(host: str) -> tuple[str, str | None, str | None] | None:
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        return netrc.netrc(os.path.expanduser("~/.netrc")).authenticators(host)
    return None


async def _pieces(server: Peer) -> AsyncIterator[bytes]:
    while isinstance(event := await server.receive(), h11.Data):
        yield bytes(event.data)


def _tls_context(options: dict[str, str], environment: dict[str, str]) -> ssl.SSLContext:
    def path(name: str) -> str | None:
        value = environment.get(f"GIT_SSL_{name.upper()}") or options.get(f"ssl{name}")
        return os.path.expanduser(value) if value else None

    context = ssl.create_default_context(cafile=path("cainfo"), capath=path("capath"))
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Git takes such company certificates.
    if is_off(options.get("sslverify", "")):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate := path("cert"):
        context.load_cert_chain(certificate, path("key"), password=lambda: "")
    return context
