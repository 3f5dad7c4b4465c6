"""Reads the addresses of git remotes, and takes logins out of them."""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from cake.core.sandbox.network.addresses import is_local, plain_host

_PORTS = {"http": 80, "https": 443}
_SCP_STYLE = re.compile(r"(?:([^@/:]+)@)?(\[[^\]/]+\]|[^:/]+):(?!//|:)(.+)")
_LOGIN = re.compile(r"(?i)(https?://)[^/\s\"]*@")
_SECRET_LINE = re.compile(
    r"(?im)(^|\])[ \t]*(extraheader[ \t]*=|helper[ \t]*=(?=.*password=))(?:.*\\\r?\n)*.*"
)


class RemoteUrl(NamedTuple):
    scheme: str
    """`http`, `https` or `ssh`."""
    host: str
    """As written, since ssh looks it up in the user's aliases."""
    port: int | None
    path: str
    user: str | None = None
    password: str | None = None

    @property
    def repository(self) -> tuple[object, ...]:
        """Equal for the usual spellings of one repository."""
        path = self.path.rstrip("/").removesuffix(".git")
        if self.scheme == "ssh":
            return self.scheme, self.host.lower(), self.port or 22, path, self.user
        return self.scheme, self.host.lower(), self.port, path


def parse_url(text: str) -> RemoteUrl | None:
    """None for what the relay does not carry, such as a folder or plain HTTP to another machine."""
    try:
        url = _split(text)
        host = plain_host(url.host)
    except ValueError:
        return None
    words = (url.user or "", url.host, url.path)
    if any(word.startswith("-") for word in words) or not text.isprintable():
        return None  # ssh or the remote's git would take it for an option.
    if url.scheme == "ssh" and not re.fullmatch(r"[\w.@+-]*", url.user or ""):
        return None  # ssh hands it to the shell of a ProxyCommand.
    return url if url.scheme in ("ssh", "https") or is_local(host) else None


def _split(text: str) -> RemoteUrl:
    if found := _SCP_STYLE.fullmatch(text):
        return RemoteUrl("ssh", found[2].strip("[]"), None, found[3], found[1])
    parts = urlsplit(text)
    user, password = (each and unquote(each) for each in (parts.username, parts.password))
    if not parts.hostname:
        raise ValueError(text)
    if parts.scheme in _PORTS:
        port = parts.port or _PORTS[parts.scheme]
        return RemoteUrl(parts.scheme, parts.hostname, port, parts.path.rstrip("/"), user, password)
    if parts.scheme not in ("ssh", "git+ssh", "ssh+git"):
        raise ValueError(text)
    start = parts.netloc.rpartition("@")[2].lower().find(parts.hostname)
    host = parts.netloc.rpartition("@")[2][start : start + len(parts.hostname)]
    return RemoteUrl("ssh", host, parts.port, re.sub("^/~", "~", unquote(parts.path)), user)


def submodule_address(base: str, address: str) -> str:
    """A submodule's address, which may be relative to that of a remote."""
    if not address.startswith(("./", "../")):
        return address
    base, joint = base.rstrip("/"), "/"
    while step := re.match(r"(\.\.?)/", address):
        address = address[step.end() :]
        if step[1] == "..":
            base, joint, _ = base.rpartition("/" if "/" in base else ":")
    return base + joint + address.removesuffix("/")


def without_login(text: str) -> str:
    """The name goes too, since a token often stands in its place."""
    return _LOGIN.sub(r"\1", text)


def without_secrets(config: bytes) -> bytes:
    """The text of a git configuration without logins in URLs, headers or inline helpers."""
    return _SECRET_LINE.sub(r"\1", without_login(config.decode("latin-1"))).encode("latin-1")
