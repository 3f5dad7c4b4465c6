"""Which tokens are lent at which hosts, and what stands for them inside the sandbox."""

import base64
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from cake.config.settings import Settings
from cake.core.sandbox.network.addresses import LOCALHOST, plain_host
from cake.core.sandbox.network.rules import HostPattern, parse_pattern
from cake.core.sandbox.toolchains.path_tokens import path_tokens, placeholder_for
from cake.core.sandbox.toolchains.registries import Registry
from cake.errors import SetupError

REGISTRY_PLACEHOLDER = "cake-lent-registry-placeholder"

_FITS_A_HEADER = re.compile(r"[!-~]([ -~]*[!-~])?")
# A shorter password is likely to be a word, and masking that would spoil downloads.
_SHORTEST_PASSWORD = 8
_SHORTEST_TOKEN_AS_USER = 20
# Downloads often lie outside the index's folder, and a lock file names them without asking it.
_TARBALL = re.compile(r".*/-/(@[^/]+/)?[^/]+-\d[^/]*\.tgz")
_DISTRIBUTION = re.compile(r".*/[^/]+-\d[^/]*\.(whl|egg|zip|tgz|tar\.(gz|bz2|xz))(\.metadata)?")
_CRATE = re.compile(r".*/[\w-]+(/\d+\.\d+\.\d[^/]*/download|-\d[^/]*\.crate)")
_DOWNLOADS = {
    "npm": _TARBALL,
    "yarn": _TARBALL,
    "pip": _DISTRIBUTION,
    "uv": _DISTRIBUTION,
    "cargo": _CRATE,
}
_PACKAGE_AREA = re.compile(r"(?i)/(-|\+[ef]|pypi|packages|_packaging|pulp|crates)/")
# A forge serves a whole repository under any file name, to the same token.
_SOURCE_AREA = re.compile(r"(?i)/(archive|raw|media|(tar|zip)ball|_?codeload|snapshot|artifacts)/")


def same_host(host: str) -> Sequence[str]:
    """A listed port answers inside under each name of this machine."""
    return LOCALHOST if host in LOCALHOST else (host,)


@dataclass(frozen=True)
class Loan:
    hosts: Sequence[HostPattern]
    placeholder: str
    value: str = field(repr=False)

    def covers(self, host: str, port: int) -> bool:
        return any(each.covers(name, port) for each in self.hosts for name in same_host(host))

    def secrets(self) -> list[bytes]:
        """What a reply must not show."""
        return [self.value.encode()]


@dataclass(frozen=True)
class VariableLoan(Loan):
    """An entry of `[[credentials]]`."""

    name: str
    header: str = ""
    """One that takes the token although its name does not say so, in lower case."""


@dataclass(frozen=True)
class RegistryLoan(Loan):
    """A login from the user's package settings. Its `value` is a whole Authorization header."""

    tool: str
    url: str
    tls: bool
    folder: str

    def secrets(self) -> list[bytes]:
        scheme, _, token = self.value.encode().rpartition(b" ")
        found = [token]
        if scheme == b"Basic":
            with suppress(ValueError):
                found.append(login := base64.b64decode(token))
                user, _, password = login.partition(b":")
                found += [password] if len(password) >= _SHORTEST_PASSWORD else []
                found += [user] if not password or len(user) >= _SHORTEST_TOKEN_AS_USER else []
        return found

    def holds(self, path: str) -> bool:
        return f"{path}/".startswith(self.folder)

    def downloads(self, path: str) -> bool:
        """Whether `path` is a package's file, in a place where registries keep those."""
        shape = _DOWNLOADS.get(self.tool)
        # A server may end the path at one of these marks, and ignore the name after it.
        if not (shape and shape.fullmatch(path)) or re.search(r"[;#?\\\0]", unquote(path)):
            return False
        parent = self.folder[:-1].rpartition("/")[0] + "/"
        if parent != "/" and path.startswith(parent):
            return not _SOURCE_AREA.search(path, len(parent) - 1)
        is_near = parent == "/" or _PACKAGE_AREA.search(path)
        return bool(is_near) and not _SOURCE_AREA.search(path)


@dataclass(frozen=True)
class PathLoan(Loan):
    """A token in the path of a registry's URL."""

    before: str
    """The part of the path that leads up to it."""


def variable_loans(settings: Settings) -> list[VariableLoan]:
    """Those whose variable is set. Raises `SetupError` for a bad entry."""
    loans = []
    for entry in settings.credentials:
        key = f"[[credentials]] hosts for {entry.env}"
        hosts = [parse_pattern(text, key) for text in entry.hosts]
        if any(each.host == "*" for each in hosts):
            raise SetupError(f"{key} has '*', which lets any server have the token; name the hosts")
        if not (value := os.environ.get(entry.env, "").strip()):
            continue
        if not _FITS_A_HEADER.fullmatch(value):
            raise SetupError(
                f"{entry.env} holds a line break or a character that no HTTP header can carry; "
                "correct its value, or take it out of [[credentials]]"
            )
        # The same in each session, since sessions share the private home and what is saved there.
        placeholder = f"cake-lent-{entry.env}-placeholder"
        loans.append(VariableLoan(hosts, placeholder, value, entry.env, entry.header.lower()))
    return loans


def registry_loans(registries: Iterable[Registry]) -> Iterator[RegistryLoan]:
    for registry in registries:
        value = (registry.authorization or "").strip()
        with suppress(ValueError):  # The tool could not use such a URL either.
            url = urlsplit(registry.url)
            if url.scheme in ("http", "https") and _FITS_A_HEADER.fullmatch(value):
                tls = url.scheme == "https"
                host = HostPattern(plain_host(url.hostname or ""), url.port or (443 if tls else 80))
                folder = unquote(url.path).rstrip("/") + "/"
                yield RegistryLoan(
                    [host], REGISTRY_PLACEHOLDER, value, registry.tool, registry.url, tls, folder
                )


def path_loans(registries: Iterable[Registry]) -> Iterator[PathLoan]:
    for registry in registries:
        for token in path_tokens(registry.tool, registry.url):
            with suppress(ValueError):
                url = urlsplit(registry.url)
                host = HostPattern(plain_host(url.hostname or ""), url.port or 443)
                yield PathLoan([host], placeholder_for(token), token, url.path.partition(token)[0])


def with_path_tokens(loans: Iterable[Loan], target: str) -> str:
    """Only at its own place, since a server may store or repeat the rest of a path."""
    for loan in () if _climbs(target) else loans:
        if isinstance(loan, PathLoan) and target.startswith(loan.before + loan.placeholder):
            target = target.replace(loan.placeholder, loan.value, 1)
    return target


def _climbs(target: str) -> bool:
    """The server would resolve these, and so leave the registry's folder."""
    return bool(re.search(r"[/\\]\.\.([/\\;#]|$)", unquote(unquote(target.partition("?")[0]))))


def login_for(loans: Iterable[Loan], target: str) -> RegistryLoan | None:
    """The login that the user's own tool would send with a request for `target`."""
    if _climbs(target):
        return None
    path = unquote(target.partition("?")[0])
    fitting = [
        loan
        for loan in loans
        if isinstance(loan, RegistryLoan)
        and (loan.holds(path) or ("?" not in target and loan.downloads(path)))
    ]
    return max(
        fitting,
        key=lambda loan: (loan.holds(path), len(os.path.commonpath([loan.folder, path]))),
        default=None,
    )
