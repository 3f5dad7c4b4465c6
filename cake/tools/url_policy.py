"""`[url_policy]`: the user's rules on whole URLs. They narrow what Fetch may reach, never widen."""

import re
from fnmatch import fnmatchcase
from posixpath import normpath
from typing import get_args
from urllib.parse import unquote

from cake.config.settings import UrlPolicy
from cake.core.sandbox.network.addresses import Kind
from cake.errors import SetupError

_RANKING = ("deny_override", "allow_override", "deny", "allow")
# Fetch refuses an unparseable URL before any rule is asked, so that preset never matches.
_PRESETS = sorted({*get_args(Kind), "unparseable"} - {"public"})


def check_presets(policy: UrlPolicy) -> None:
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
    decoded = normpath("/" + file.lstrip("/")).rstrip("/") + "/" * file.endswith("/") or "/"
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
