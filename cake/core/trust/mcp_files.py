"""Reads mcp.json files."""

import os
import re
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from cake.config.layers import absolute
from cake.config.paths import cache_dir
from cake.core.trust.files import TrustedFiles
from cake.core.trust.sources import MAX_COMMAND_LENGTH, Source, json_sources
from cake.errors import SetupError

MAX_SERVERS = 50
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_DEFAULTS: dict[str, Any] = {
    "type": "",
    "command": "",
    "args": [],
    "env": {},
    "cwd": "",
    "url": "",
    "headers": {},
    "timeout": 60,
    "startup_timeout": 20,
    "disabled": False,
}
_SHAPES = {
    str: "a string",
    list: "a list of strings",
    dict: "an object of strings",
    int: "a number of seconds from 1 to 3600",
    bool: "true or false",
}


class McpServer(NamedTuple):
    name: str
    source: Path
    from_project: bool
    project_folder: Path
    cwd: Path
    argv: tuple[str, ...]
    """Empty for a server that is reached by `url`."""
    env: dict[str, str]
    url: str
    headers: dict[str, str]
    timeout: float
    startup_timeout: float

    @property
    def sandboxed(self) -> bool:
        return False

    @property
    def command_line(self) -> str:
        """As it will run, for trust to find the files that it names."""
        words = [*(f"{name}={value}" for name, value in self.env.items()), *self.argv]
        return shlex.join(self.expand(word, strict=False) for word in words if self.argv)

    @property
    def summary(self) -> str:
        """As it was written, so without the values of variables."""
        if not self.argv:
            return self.url + "".join(f", with {key}: {each}" for key, each in self.headers.items())
        return shlex.join([*(f"{name}={value}" for name, value in self.env.items()), *self.argv])

    def expand(self, text: str, *, strict: bool = True) -> str:
        """Fills in `${NAME}` and `${NAME:-default}`."""

        def fill(found: re.Match[str]) -> str:
            name, default = found.groups()
            value = str(self.project_folder) if name == "PWD" else os.environ.get(name) or default
            if value is None and strict:
                raise SetupError(f"{self.source} needs the variable {name}, which is not set")
            return value or ""

        return _VARIABLE.sub(fill, text)

    def hide_secrets(self, text: str) -> str:
        written = " ".join([self.url, *self.argv, *self.env.values(), *self.headers.values()])
        for name, _ in _VARIABLE.findall(written):
            if name not in ("PWD", "HOME") and len(value := os.getenv(name, "").strip()) >= 8:
                text = text.replace(value, f"${name}")
        return text


def neutral_folder() -> Path:
    """Where the user's own servers start. In the project, `npx` would obey its .npmrc."""
    return cache_dir() / "mcp"


def find_servers(covered: TrustedFiles, warnings: list[str]) -> list[McpServer]:
    """A project's server replaces the user's of the same name."""
    servers: dict[str, McpServer | None] = {}
    for source in json_sources(covered, "mcp.json"):
        entries = source.document.get("mcpServers") if isinstance(source.document, dict) else None
        if not isinstance(entries, dict) or len(entries) > MAX_SERVERS:
            raise SetupError(
                f'{source.path} needs "mcpServers": an object of at most {MAX_SERVERS} servers'
            )
        for name, entry in entries.items():
            servers[name] = _server(name, entry, source, covered.project.cake_dir.parent, warnings)
    return [server for server in servers.values() if server]


def _server(
    name: str, entry: object, source: Source, cwd: Path, warnings: list[str]
) -> McpServer | None:
    place = f"{source.path}: server {name!r}"
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,32}", name):
        raise SetupError(f"{place} needs a name of at most 32 letters, digits, _ and -")
    if not isinstance(entry, dict):
        raise SetupError(f"{place} must be an object")
    for key, value in entry.items():
        if key not in _DEFAULTS:
            warnings.append(f"{place} has the unknown key {key!r}; ignored")
        elif not _fits(value, shape := type(_DEFAULTS[key])):
            raise SetupError(f'{place}: "{key}" must be {_SHAPES[shape]}')
    fields = _DEFAULTS | entry
    if fields["disabled"]:
        return None
    if bool(fields["command"]) == bool(fields["url"]):
        raise SetupError(f'{place} needs either "command" or "url"')
    if len(str(entry)) > MAX_COMMAND_LENGTH:
        raise SetupError(f"{place} is longer than {MAX_COMMAND_LENGTH:,} characters; use a script")
    if fields["type"] == "sse":
        warnings.append(f"{place} is skipped: give its Streamable HTTP address in place of SSE")
        return None
    server = McpServer(
        name=name,
        source=source.path,
        from_project=source.from_project,
        project_folder=cwd,
        cwd=cwd if source.from_project else neutral_folder(),
        argv=(fields["command"], *fields["args"]) if fields["command"] else (),
        **{key: fields[key] for key in ("env", "url", "headers", "timeout", "startup_timeout")},
    )
    start = server.expand(fields["cwd"], strict=False)
    return server._replace(cwd=absolute(start, cwd)) if start else server


def _fits(value: Any, shape: type) -> bool:
    if shape is int:
        return type(value) in (int, float) and 1 <= value <= 3600
    if not isinstance(value, shape):
        return False
    members = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    )
    return all(isinstance(member, str) for member in members)
