"""Says that a variable which a command wants was withheld. It never holds a value."""

import os
import re
from collections.abc import Collection, Mapping, Sequence

from cake.core.sandbox.defaults import matches

# Set by the shell or the sandbox, or about places and terminals that are not there inside.
_BESIDE_THE_POINT = (
    *("_", "PWD", "OLDPWD", "SHLVL", "HOSTNAME", "UID", "COLUMNS", "LINES", "PS1", "BASH*"),
    *("TMPDIR", "XDG_*", "*_PROXY", "*_proxy"),
)
_READ = re.compile(
    r"(?:\$\{?|printenv +|process\.env\.|env *\| *grep +(?:-\w+ +)*['\"^]*"
    r"|(?:environ(?:\.get)?|[gG]etenv|env|ENV)[\[(]\\?['\"])([A-Za-z_]\w*)"
)
_COMPLAINT = re.compile(
    r"not set|unset|missing|required|not defined|undefined|KeyError|must |empty|not found"
    r"|variable|please set|not provided|not configured",
    re.I,
)


class VariableNotes:
    def __init__(self, environment: Mapping[str, str], provider_keys: Collection[str]) -> None:
        self._inside = set(environment)
        self._keys = provider_keys
        self._withheld = os.environ.keys() - self._inside
        self._told: set[str] = set()

    def has(self, name: str) -> bool:
        return name in self._inside

    def is_withheld(self, name: str) -> bool:
        return name in self._withheld

    def about(
        self, text: str, errors: Sequence[str], added: Collection[str], *, failed: bool
    ) -> list[str]:
        """A command that works is told once of each variable."""
        names = _READ.findall(text) if "$" in text or "env" in text or "ENV" in text else []
        for line in filter(_COMPLAINT.search, errors):
            names += re.findall(r"\b[A-Z][A-Z\d_]{3,}\b", line)
        wanted = [
            name
            for name in dict.fromkeys(names)
            if name in self._withheld
            and name not in added
            and (failed or name not in self._told)
            and not matches(name, _BESIDE_THE_POINT)
            and not re.search(rf"\b{name}=|\b(for|read( -\w+)*) {name}\b", text)
        ]
        self._told.update(wanted)
        return [self._note(name) for name in wanted]

    def _note(self, name: str) -> str:
        if name in self._keys:
            return f"{name} holds a provider's key, which the sandbox never gets."
        way = "list it in `[sandbox] env`"
        if name == "SSH_AUTH_SOCK":
            way = 'list "$SSH_AUTH_SOCK" in `[sandbox] sockets`'
        return (
            f"{name} is set in the user's shell and withheld from the sandbox. The user can {way}."
        )
