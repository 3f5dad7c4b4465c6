"""Fetch's web client: checks every hop, connects to the address it checked, and caps the body."""

import asyncio
import ssl
import zlib
from collections.abc import Callable, Collection
from contextlib import aclosing
from functools import cache, partial

import httpx

from cake import __version__
from cake.config.settings import Settings
from cake.core.gate.tool import Output
from cake.core.sandbox.interface import ConnectionAttempt
from cake.core.sandbox.network.names import authority, plain_host
from cake.core.sandbox.network.rules import AllowedHost, HostRefused, HostRules, NotGranted
from cake.errors import ToolError
from cake.text import one_line, visible
from cake.tools.html_text import html_to_text
from cake.tools.url_policy import denial

MAX_BODY_BYTES = 5 << 20
MAX_REDIRECTS = 10
MAX_SECONDS = 30
_HEADERS = {
    "User-Agent": f"cake/{__version__}",
    "Accept": "text/markdown, text/html;q=0.9, text/*;q=0.8, */*;q=0.5",
    "Accept-Encoding": "gzip",
}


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


class Visit:
    """One call of Fetch, with its redirects."""

    def __init__(
        self,
        settings: Settings,
        on_connection: Callable[[ConnectionAttempt], None],
        granted: Collection[str],
    ) -> None:
        self._policy = settings.url_policy
        self._rules = HostRules(settings.sandbox, on_connection)
        self._granted = granted

    async def fetch(self, url: httpx.URL) -> Output:
        asked = url
        try:
            async with asyncio.timeout(MAX_SECONDS):
                for _ in range(MAX_REDIRECTS + 1):
                    response, body = await _get(url, await self._route(url))
                    if not response.has_redirect_location:
                        return await asyncio.to_thread(_present, asked, url, response, body)
                    url = parse_url(str(url.join(response.headers["location"])))
        except HostRefused as refusal:
            text = f"{url} was refused: {refusal}."
            wanted = [host_of(url)] if isinstance(refusal, NotGranted) else []
            if url != asked:
                text = f"The redirect to {text}" + " Fetch that URL to ask for it." * bool(wanted)
            return Output(text, "refused", is_error=True, refused_hosts=wanted)
        except TimeoutError as error:
            raise ToolError(f"{url} did not finish within {MAX_SECONDS} s") from error
        except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL, zlib.error) as error:
            cause = one_line(str(error) or type(error).__name__, 300)
            raise ToolError(f"could not fetch {url}: {cause}") from error
        raise ToolError(f"{asked} redirects more than {MAX_REDIRECTS} times")

    async def _route(self, url: httpx.URL) -> AllowedHost:
        host, port = host_of(url), _port_of(url)
        origin = f"{url.scheme}://{authority(host, port)}"
        veto = partial(denial, self._policy, origin, url.raw_path.decode())
        tls = url.scheme == "https"
        return await self._rules.route(host, port, self._granted, tls=tls, veto=veto)


async def _get(url: httpx.URL, route: AllowedHost) -> tuple[httpx.Response, bytes]:
    if not (upstream := route.upstream):
        *others, last = (url.copy_with(host=str(address)) for address in route.addresses)
        for pinned in others:
            try:
                return await _request(url, pinned, None)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                continue
        return await _request(url, last, None)
    context = _tls_context() if upstream.tls else None
    proxy = httpx.Proxy(upstream.url, headers=upstream.headers, ssl_context=context)
    return await _request(url, url, proxy)


async def _request(
    url: httpx.URL, pinned: httpx.URL, proxy: httpx.Proxy | None
) -> tuple[httpx.Response, bytes]:
    """A bare transport: no cookies, no .netrc and no redirects of its own."""
    request = httpx.Request(
        "GET",
        pinned,
        headers=_HEADERS | {"Host": url.netloc.decode()},
        extensions={"timeout": {"connect": 10}} | ({} if proxy else {"sni_hostname": host_of(url)}),
    )
    async with (
        httpx.AsyncHTTPTransport(verify=_tls_context(), proxy=proxy) as transport,
        aclosing(await transport.handle_async_request(request)) as response,
    ):
        body = bytearray()
        if not response.has_redirect_location:
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    break
    return response, bytes(body)


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _present(asked: httpx.URL, url: httpx.URL, response: httpx.Response, body: bytes) -> Output:
    cut = len(body) > MAX_BODY_BYTES
    if response.headers.get("content-encoding", "").lower() == "gzip":
        # Bounded, since a few kilobytes can unpack to gigabytes.
        body = zlib.decompressobj(wbits=31).decompress(body, MAX_BODY_BYTES + 1)
    media = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    try:
        text = body[:MAX_BODY_BYTES].decode(response.encoding or "utf-8", "replace")
    except LookupError as error:
        raise ValueError("its charset is not a text encoding") from error
    if "\0" in text[:8192] or media == "application/pdf":
        raise ToolError(
            f"{url} is {one_line(media, 80) or 'binary'}, not text; download it with curl in Bash"
        )
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if media in ("text/html", "application/xhtml+xml"):
        text = html_to_text(text, str(url))
    status = f"HTTP {response.status_code}"
    lines = [f"[{status} from {url}]"] if url != asked or not response.is_success else []
    lines.append(visible(text) or "[The page is empty.]")
    if cut or len(body) > MAX_BODY_BYTES:
        lines.append("[Only the first 5 MiB were read.]")
    return Output("\n".join(lines), status, is_error=not response.is_success)
