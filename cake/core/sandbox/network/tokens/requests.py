"""Decides whether one request gets a token, and puts it in. The request is untrusted."""

import base64
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

import h11

from cake.core.sandbox.network.addresses import split_authority
from cake.core.sandbox.network.peer import Destination, Headers, basic_login, end_to_end
from cake.core.sandbox.network.tokens.loans import (
    REGISTRY_PLACEHOLDER,
    Loan,
    RegistryLoan,
    VariableLoan,
    login_for,
    same_host,
    with_path_tokens,
)
from cake.core.sandbox.toolchains.path_tokens import without_path_tokens
from cake.text import authority, one_line

# A server may store any other header, and serve it later from a place where nothing is masked.
_LOGIN_HEADER = re.compile(
    rb"(?!.*(meta-|idempotency|author(?!iz)|websocket))"
    rb"(.*(auth|token|key|secret|password|credential).*|cookie)"
)
# A server's front may obey these, and pass the request to another host or path.
_REROUTING = re.compile(rb"forwarded|x-(forwarded-.*|original-.*|rewrite-url|(http-)?host.*)")
# A reply in parts would show a token in pieces that cannot be masked.
_PARTIAL = (b"range", b"if-range", b"request-range")
_METHOD_HEADER = re.compile(rb".*method.*")
_METHOD_PARAMETER = re.compile(r"(?i)[?&;][^=&;]*method[^=&;]*=")


class NotLent(Exception):
    """The request is not sent. The message says why, and the way out."""


class Outgoing(NamedTuple):
    path: str
    host: str
    """The name that the server's certificate must have."""
    headers: Headers
    lent: bool = False
    masks: tuple[tuple[bytes, bytes], ...] = ()
    """Each encoded login that was made for this request, and the one that it replaced."""
    if_denied: str | None = None
    """The note for a server that then misses the login."""
    for_reading: bool = False
    """It has a login that is lent only for that."""


def prepare(
    request: h11.Request, target: Destination, loans: Sequence[Loan], *, tls: bool
) -> Outgoing:
    """`loans` are those at `target`, the host that is really connected. Raises `NotLent`."""
    place = authority(target.host, target.port)
    path, named, host = _destination(request, target, tls=tls)
    headers = end_to_end(request.headers.raw_items())
    unlent = Outgoing(path, host or target.host, [(b"Host", named), *headers])
    objection = None
    if not host:
        objection = "the request names another host than the one that it was sent to"
    elif request.method.upper() in (b"TRACE", b"TRACK", b"CONNECT"):
        objection = f"{request.method.decode()} requests never get one"
    if objection:
        if holds_placeholder(headers, loans):
            raise NotLent(f"The sandbox lent no token at {place}: {objection}.")
        return unlent

    if tls and _only_reads(request):
        path = with_path_tokens(loans, path)
    masks: dict[bytes, bytes] = {}
    variables = [loan for loan in loans if isinstance(loan, VariableLoan)]
    sent = [(name, _swapped(name, value, variables, masks)) for name, value in headers]
    logins = [loan for loan in loans if isinstance(loan, RegistryLoan) and loan.tls <= tls]
    given = b"".join(value for name, value in headers if name.lower() == b"authorization")
    asked, note = REGISTRY_PLACEHOLDER.encode() in given, None
    # A login of the command's own is left alone. `${` is a variable that npm found unset.
    wanted = asked or not given or b"${" in given
    login = login_for(logins, path) if wanted else None
    for_reading = path != unlent.path
    if asked or login:
        headers, sent = (_without(each, b"authorization") for each in (headers, sent))
    if login:
        # The same token is in `[[credentials]]`, and so lent whole.
        whole = any(loan.value.encode() in login.secrets() for loan in variables)
        if whole or _only_reads(request):
            sent.append((b"Authorization", login.value.encode()))
            for_reading = not whole
        else:
            note = _only_for_reading(request, path, place, login)
            # A POST may be a query that needs no login, such as npm's audit.
            if asked and request.method != b"POST":
                raise NotLent(note)
    elif wanted and logins:
        url = without_path_tokens(logins[0].tool, logins[0].url)
        note = (
            f"The sandbox lends the user's {logins[0].tool} login at {place} only under "
            f"{url} and for package files. Only the user can lend more, by listing the "
            "token and this host in [[credentials]]."
        )
    if holds_placeholder(sent, variables):
        note = (
            f"The sandbox lends a token at {place} only in a header that is named for a login, "
            "such as Authorization. The user can name another with `header` in [[credentials]]."
        )
    lent = sent != headers or path != unlent.path
    if lent:
        sent = [
            (n, v) for n, v in sent if not (_REROUTING.fullmatch(_key(n)) or _key(n) in _PARTIAL)
        ]
    sent.insert(0, (b"Host", named))
    return Outgoing(path, unlent.host, sent, lent, tuple(masks.items()), note, for_reading)


def holds_placeholder(headers: Headers, loans: Sequence[Loan]) -> bool:
    texts = [text for _, value in headers for text in (value, basic_login(value))]
    return any(loan.placeholder.encode() in text for loan in loans for text in texts)


def _destination(
    request: h11.Request, target: Destination, *, tls: bool
) -> tuple[str, bytes, str | None]:
    """The path, the Host header and, if all that the request names is `target`, the host."""
    usual = 443 if tls else 80
    own = authority(target.host, target.port).removesuffix(f":{usual}")
    if target.path is not None:  # It was sent to the proxy, which went by its URL.
        return target.path, own.encode(), target.host
    path, named = request.target.decode(), dict(request.headers).get(b"host", own.encode())
    places = [named.decode("latin-1")]
    if url := re.fullmatch(r"(?i)https?://([^/?#]*)/?(.*)", path):
        places.append(url[1])
        path = f"/{url[2]}"
    with suppress(ValueError):
        found = list(map(split_authority, places))
        if path.startswith("/") and all(
            host in same_host(target.host) and port in (None, target.port) for host, port in found
        ):
            return path, named, found[0][0]
    return request.target.decode(), named, None


def _key(name: bytes) -> bytes:
    """Many servers read an underscore as a dash."""
    return name.lower().replace(b"_", b"-")


def _without(headers: Headers, key: bytes) -> Headers:
    return [(name, value) for name, value in headers if name.lower() != key]


def _swapped(
    name: bytes, value: bytes, loans: Sequence[VariableLoan], masks: dict[bytes, bytes]
) -> bytes:
    before = after = basic_login(value)
    for loan in loans:
        if not (_LOGIN_HEADER.fullmatch(_key(name)) or name.lower() == loan.header.encode()):
            continue
        placeholder, token = loan.placeholder.encode(), loan.value.encode()
        value, after = value.replace(placeholder, token), after.replace(placeholder, token)
    if after == before:
        return value
    masks[base64.b64encode(after)] = base64.b64encode(before)
    return b"Basic " + base64.b64encode(after)


def _only_reads(request: h11.Request) -> bool:
    """Web frameworks take another method from a header, from the query or from the body."""
    headers = dict(request.headers)
    return (
        request.method in (b"GET", b"HEAD")
        and not any(map(_METHOD_HEADER.fullmatch, headers))
        and not _METHOD_PARAMETER.search(unquote(request.target.decode()))
        and b"transfer-encoding" not in headers
        and not int(headers.get(b"content-length", 0))
    )


def _only_for_reading(request: h11.Request, path: str, place: str, login: RegistryLoan) -> str:
    what = one_line(f"{request.method.decode()} {place}{path.partition('?')[0]}", 120)
    return (
        f"The sandbox did not lend the user's {login.tool} login to {what}: it is lent only for "
        "plain GET and HEAD requests, so that nothing can be published. Only the user can lend "
        "more, by listing the token and this host in [[credentials]]."
    )
