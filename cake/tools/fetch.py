"""Reads a web page under the same grants and address rules as a command.

It checks every hop, connects to the address that it checked, and caps the body. The user's
`[url_policy]` rules on whole URLs narrow what it may reach, and never widen it.
"""

import asyncio
import re
import shlex
import ssl
import zlib
from collections.abc import Callable, Collection
from contextlib import aclosing
from fnmatch import fnmatchcase
from functools import cached_property, partial
from posixpath import normpath
from typing import Any, get_args
from urllib.parse import unquote

import httpx
from pydantic import Field

from cake import __version__
from cake.config.settings import Settings, UrlPolicy
from cake.core.gate.tool import CallContext, JudgedCommand, Output
from cake.core.sandbox.interface import ConnectionAttempt
from cake.core.sandbox.network.addresses import Kind, is_local, plain_host
from cake.core.sandbox.network.rules import (
    AllowedHost,
    HostRefused,
    HostRules,
    NotGranted,
    to_ask_for,
)
from cake.core.secrets.mask import Masker
from cake.errors import SetupError, ToolError
from cake.text import authority, one_line, visible
from cake.tools.arguments import Arguments, TypedTool

MAX_BODY_BYTES = 5 << 20
MAX_REDIRECTS = 10
MAX_SECONDS = 30
_HEADERS = {
    "User-Agent": f"cake/{__version__}",
    "Accept": "text/markdown, text/html;q=0.9, text/*;q=0.8, */*;q=0.5",
    "Accept-Encoding": "gzip",
}
_NOT_THE_SANDBOX = (
    "Fetch runs outside the sandbox, where localhost is the user's machine. For a server that your"
    " commands started, use curl in Bash."
)
_RANKING = ("deny_override", "allow_override", "deny", "allow")
# Fetch refuses an unparseable URL before any rule is asked, so that preset never matches.
_PRESETS = sorted({*get_args(Kind), "unparseable"} - {"public"})


def parse_url(text: str) -> httpx.URL:
    """The URL in canonical form. Raises `ToolError` unless it is a plain web address."""
    try:
        url = httpx.URL(text.strip())
        if url.scheme in ("http", "https") and not url.userinfo and 0 < _port_of(url) < 65_536:
            return url.copy_with(host=host_of(url), fragment=None)
    except (httpx.InvalidURL, ValueError):
        pass
    raise ToolError(f"{one_line(text, 200)} is not an http:// or https:// URL without a login")


def host_of(url: httpx.URL) -> str:
    return plain_host(url.raw_host.decode())


def _port_of(url: httpx.URL) -> int:
    return {"http": 80, "https": 443}[url.scheme] if url.port is None else url.port


class FetchArgs(Arguments):
    url: str = Field(min_length=1, max_length=4096)


class Fetch(TypedTool[FetchArgs]):
    name = "Fetch"
    description = "Get a web page or text file as readable text, once a judge allows the URL."
    arguments = FetchArgs
    category = "network"
    usable_read_only = True
    writes = False
    concurrent = True
    where = "host"

    def __init__(
        self, settings: Settings, on_connection: Callable[[ConnectionAttempt], None]
    ) -> None:
        self._settings = settings
        self._on_connection = on_connection
        _check_presets(settings.url_policy)

    def parse(self, arguments: dict[str, Any]) -> FetchArgs:
        # The judge sees the URL exactly as it will be requested.
        return FetchArgs(url=str(parse_url(super().parse(arguments).url)))

    def describe(self, args: FetchArgs) -> str:
        return args.url

    def to_judge(self, args: FetchArgs) -> JudgedCommand:
        # Quoted, so that a verdict or approval for this text does not cover commands in a URL.
        return JudgedCommand(
            f"Fetch {shlex.quote(args.url)}", hosts=(host_of(parse_url(args.url)),)
        )

    async def run(self, args: FetchArgs, call: CallContext) -> Output:
        rules = HostRules(self._settings.sandbox, self._on_connection)
        asked = url = parse_url(args.url)
        granted = list(call.hosts)
        if host_of(url) in granted:  # The judge has read the port in the URL.
            granted.append(authority(host_of(url), _port_of(url)))
        try:
            async with asyncio.timeout(MAX_SECONDS):
                for _ in range(MAX_REDIRECTS + 1):
                    route = await self._route(url, rules, granted)
                    response, body = await _get(url, route, self._tls)
                    if not response.has_redirect_location:
                        masker = await call.secrets.refresh()
                        return await asyncio.to_thread(_present, asked, url, response, body, masker)
                    url = parse_url(str(url.join(response.headers["location"])))
        except HostRefused as refusal:
            text = f"{url} was refused: {refusal}."
            place = to_ask_for(host_of(url), _port_of(url), granted)
            wanted = [place] if isinstance(refusal, NotGranted) else []
            if url != asked:
                advice = " Fetch that URL to ask for it." if wanted else ""
                text = f"The redirect to {text}{advice}"
            elif self._means_another_localhost(url):
                text = f"{_NOT_THE_SANDBOX} For one of the user's: {text}"
            return Output(text, "refused", is_error=True, refused_hosts=wanted)
        except TimeoutError as error:
            raise ToolError(f"{url} did not finish within {MAX_SECONDS} s") from error
        except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL, zlib.error) as error:
            cause = one_line(str(error) or type(error).__name__, 300)
            hint = f". {_NOT_THE_SANDBOX}" if self._means_another_localhost(url) else ""
            raise ToolError(f"could not fetch {url}: {cause}{hint}") from error
        raise ToolError(f"{asked} redirects more than {MAX_REDIRECTS} times")

    def _means_another_localhost(self, url: httpx.URL) -> bool:
        return self._settings.sandbox.network != "host" and is_local(host_of(url))

    async def _route(
        self, url: httpx.URL, rules: HostRules, granted: Collection[str]
    ) -> AllowedHost:
        host, port = host_of(url), _port_of(url)
        origin = f"{url.scheme}://{authority(host, port)}"
        veto = partial(denial, self._settings.url_policy, origin, url.raw_path.decode())
        tls = url.scheme == "https"
        return await rules.route(host, port, granted, tls=tls, veto=veto)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()


async def _get(
    url: httpx.URL, route: AllowedHost, tls: ssl.SSLContext
) -> tuple[httpx.Response, bytes]:
    if not (upstream := route.upstream):
        *others, last = (url.copy_with(host=str(address)) for address in route.addresses)
        for pinned in others:
            try:
                return await _request(url, pinned, tls)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                continue
        return await _request(url, last, tls)
    context = tls if upstream.tls else None
    proxy = httpx.Proxy(upstream.url, headers=upstream.headers, ssl_context=context)
    return await _request(url, url, tls, proxy)


async def _request(
    url: httpx.URL, pinned: httpx.URL, tls: ssl.SSLContext, proxy: httpx.Proxy | None = None
) -> tuple[httpx.Response, bytes]:
    """A bare transport: no cookies, no .netrc and no redirects of its own."""
    request = httpx.Request(
        "GET",
        pinned,
        headers=_HEADERS | {"Host": url.netloc.decode()},
        extensions={"timeout": {"connect": 10}} | ({} if proxy else {"sni_hostname": host_of(url)}),
    )
    async with (
        httpx.AsyncHTTPTransport(verify=tls, proxy=proxy) as transport,
        aclosing(await transport.handle_async_request(request)) as response,
    ):
        body = bytearray()
        if not response.has_redirect_location:
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    break
    return response, bytes(body)


def _present(
    asked: httpx.URL, url: httpx.URL, response: httpx.Response, body: bytes, masker: Masker
) -> Output:
    cut = len(body) > MAX_BODY_BYTES
    if response.headers.get("content-encoding", "").lower() == "gzip":
        # Bounded, since a few kilobytes can unpack to gigabytes.
        body = zlib.decompressobj(wbits=31).decompress(body, MAX_BODY_BYTES + 1)
    cut |= len(body) > MAX_BODY_BYTES
    body = masker.mask_start(body[:MAX_BODY_BYTES]) if cut else masker.mask(body)
    media = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    try:
        text = body.decode(response.encoding or "utf-8", "replace")
    except LookupError as error:
        raise ValueError("its charset is not a text encoding") from error
    if "\0" in text[:8192] or media == "application/pdf":
        raise ToolError(
            f"{url} is {one_line(media, 80) or 'binary'}, not text; download it with curl in Bash"
        )
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if media in ("text/html", "application/xhtml+xml"):
        from cake.tools.html_text import html_to_text  # Most tasks fetch no page.

        text = html_to_text(text, str(url))
    status = f"HTTP {response.status_code}"
    lines = [f"[{status} from {url}]"] if url != asked or not response.is_success else []
    lines.append(visible(text) or "[The page is empty.]")
    if cut:
        lines.append("[Only the first 5 MiB were read.]")
    return Output("\n".join(lines), status, is_error=not response.is_success)


def _check_presets(policy: UrlPolicy) -> None:
    for key in _RANKING:
        for rule in map(str.strip, getattr(policy, key)):
            if rule.startswith("preset:") and rule.removeprefix("preset:") not in _PRESETS:
                raise SetupError(
                    f"[url_policy] {key} has {rule!r}; the presets are {', '.join(_PRESETS)}"
                )


def denial(policy: UrlPolicy, origin: str, path: str, kind: Kind) -> str | None:
    """Names the rule that forbids a URL at an address of this kind, if one does.

    `origin` is `scheme://host:port` in canonical form, and `path` includes the query.
    """
    # Servers differ on what `%61`, `//` and `%2e%2e` mean, so both readings must pass.
    file, mark, query = path.partition("?")
    file = unquote(file).replace("\\", "/")
    decoded = normpath("/" + file.lstrip("/"))
    if file.endswith("/") and decoded != "/":
        decoded += "/"
    for reading in (path, decoded + mark + unquote(query)):
        if rule := _denial(policy, origin, reading, kind):
            return f"the user's [url_policy] {rule}"
    return None


def _denial(policy: UrlPolicy, origin: str, path: str, kind: Kind) -> str | None:
    for key in _RANKING:
        denies = key.startswith("deny")
        for rule in map(str.strip, getattr(policy, key)):
            if rule == f"preset:{kind}" or _matches(rule, origin, path, broadly=denies):
                return f"{key} has {rule!r}" if denies else None
    return 'default is "deny"' if policy.default == "deny" else None


def _matches(rule: str, origin: str, path: str, *, broadly: bool) -> bool:
    bare = origin.rpartition(":")[0]
    usual_port = origin.endswith(":443" if origin.startswith("https:") else ":80")
    origins = [origin, bare] if usual_port or broadly else [origin]
    if broadly and any(_glob(rule, each + path) for each in origins):
        return True
    # Host and path are matched apart, or https://*.docs.example/* would also allow
    # https://other.example/.docs.example/.
    scheme, _, rest = (rule if "://" in rule else f"*://{rule}").partition("://")
    host, slash, path_rule = rest.partition("/")
    return any(_glob(f"{scheme}://{host}".lower(), each) for each in origins) and (
        not slash or _glob(slash + path_rule, path)
    )


def _glob(rule: str, text: str) -> bool:
    """Only `*` and `?` are special, and a backslash makes them plain."""
    return fnmatchcase(text, re.sub(r"\\([*?])|(\[)", r"[\1\2]", rule))
