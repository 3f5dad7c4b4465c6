"""Which registries the user's package settings name, and with which credentials."""

import base64
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from cake.config.proxy import basic
from cake.core.sandbox.toolchains.formats import Table

# A comma or a bar separates Go's proxies, but either may also be part of a password.
_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]*://)(?:(?P<login>(?:(?!://)\S)*)@(?<!/@))?"
    r"(?P<rest>[^\s,|?#]*)(?:[?#][^\s,|]*)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Registry:
    tool: str
    url: str
    """Without credentials."""
    authorization: str | None = field(default=None, repr=False)
    """The value of the Authorization header that the user's tool would send. It stays outside."""


def without_credentials(text: str) -> str:
    """`text` with the login and the query taken out of each URL in it."""

    def cleaned(url: re.Match[str]) -> str:
        # `ssh://git@` names an account and no secret, and caches are filed under the whole URL.
        account = url["scheme"].endswith("ssh://") and url["login"] and ":" not in url["login"]
        return url["scheme"] + (f"{url['login']}@" if account else "") + url["rest"]

    return _URL.sub(cleaned, text)


def registries_in(tool: str, text: str) -> Iterator[Registry]:
    for url in _URL.finditer(text):
        user, _, password = unquote(url["login"] or "").partition(":")
        login = basic(f"{user}:{password}") if url["login"] else None
        yield Registry(tool, url["scheme"].removeprefix("sparse+") + url["rest"], login)


def with_variables(text: str) -> str:
    """`${NAME}` as npm and yarn read it, and Maven's `${env.NAME}`."""
    return re.sub(
        r"\$\{(?:env\.)?(\w+)(?::?-([^}]*))?\}",
        lambda found: os.environ.get(found[1]) or found[2] or "",
        text,
    )


def cargo_token_variable(registry: str) -> str:
    return f"CARGO_REGISTRIES_{registry.upper().replace('-', '_')}_TOKEN"


def logins(tool: str, table: Any) -> Iterator[Registry]:
    """The credentials that a tool keeps beside a registry's URL, and not in it."""
    readers = {"npm": _npm, "yarn": _yarn, "cargo": _cargo, "maven": _maven, "uv": _uv}
    for url, authorization in readers[tool](table) if tool in readers else ():
        for registry in registries_in(tool, str(url)):
            yield Registry(tool, registry.url, authorization)


def _tables(value: object, *keys: str) -> list[Table]:
    """The tables at `keys`, where each level may be a list, and `*` is every key."""
    if isinstance(value, list):
        return [table for each in value for table in _tables(each, *keys)]
    if not isinstance(value, dict) or not keys:
        return [value] if isinstance(value, dict) else []
    return _tables(list(value.values()) if keys[0] == "*" else value.get(keys[0]), *keys[1:])


def _npm(table: Table) -> Iterator[tuple[Any, str]]:
    for key, value in table.items():
        place, _, kind = str(key).rpartition(":")
        scheme = {"_authToken": "Bearer", "_auth": "Basic", "_password": "Basic"}.get(kind)
        if scheme and place.startswith("//") and (token := with_variables(str(value))):
            if kind == "_password":
                user = os.fsencode(with_variables(str(table.get(f"{place}:username", ""))))
                with suppress(ValueError):
                    token = base64.b64encode(user + b":" + base64.b64decode(token)).decode()
            plain = any(str(url).startswith(f"http:{place.rstrip('/')}") for url in table.values())
            yield f"{'http' if plain else 'https'}:{place}", f"{scheme} {token}"


def _yarn(table: Table) -> Iterator[tuple[Any, str]]:
    for each in (table, *_tables(table, "npmScopes", "*")):
        if token := with_variables(str(each.get("npmAuthToken", ""))):
            yield each.get("npmRegistryServer"), f"Bearer {token}"


def _cargo(table: Table) -> Iterator[tuple[Any, str]]:
    for registries in _tables(table, "registries"):
        for name, each in registries.items():
            variable = cargo_token_variable(name)
            if isinstance(each, dict) and (token := os.environ.get(variable) or each.get("token")):
                yield each.get("index"), str(token)


def _uv(table: Table) -> Iterator[tuple[Any, str]]:
    for index in _tables(table, "index"):
        prefix = "UV_INDEX_" + re.sub(r"\W", "_", str(index.get("name"))).upper()
        if password := os.environ.get(f"{prefix}_PASSWORD"):
            user = os.environ.get(f"{prefix}_USERNAME", "")
            yield index.get("url"), basic(f"{user}:{password}")


def _maven(table: Table) -> Iterator[tuple[Any, str]]:
    places = _tables(table, "mirrors", "mirror") + _tables(table, "profiles", "profile", "*", "*")
    for server in _tables(table, "servers", "server"):
        user, password = (with_variables(str(server.get(k, ""))) for k in ("username", "password"))
        for place in places:
            if password and place.get("id") == server.get("id"):
                yield place.get("url"), basic(f"{user}:{password}")
