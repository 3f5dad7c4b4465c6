"""Copies the harmless part of the user's package settings and version files."""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cake.config.paths import ResolvedPath
from cake.core.sandbox.defaults import defaults, matches
from cake.core.sandbox.paths import inside, read_small
from cake.core.sandbox.toolchains import formats, maven
from cake.core.sandbox.toolchains.formats import FileFormat, Table
from cake.core.sandbox.toolchains.path_tokens import without_path_tokens
from cake.core.sandbox.toolchains.places import USUAL_PNPM_STORE, Places
from cake.core.sandbox.toolchains.registries import (
    Registry,
    logins,
    registries_in,
    with_variables,
    without_credentials,
)
from cake.errors import SetupError
from cake.text import read_typed


class SettingsCopy(NamedTuple):
    tool: str
    format: FileFormat
    inside: str
    """Where the copy goes in the private home."""
    sources: Sequence[str]
    """Later ones win."""


_PIP_FILES = ["~/.pip/pip.conf", "$XDG_CONFIG_HOME/pip/pip.conf", "$PIP_CONFIG_FILE"]
_CARGO_FILES = [f"$CARGO_HOME/{name}" for name in ("config.toml", "config", "credentials.toml")]
_PNPM_FILE = "$XDG_CONFIG_HOME/pnpm/config.yaml"
_COPIES = (
    SettingsCopy("pip", formats.INI, ".config/pip/pip.conf", _PIP_FILES),
    SettingsCopy("uv", formats.TOML, ".config/uv/uv.toml", ["$UV_CONFIG_FILE"]),
    SettingsCopy("npm", formats.ASSIGNMENTS, ".npmrc", ["$NPM_CONFIG_USERCONFIG"]),
    SettingsCopy("npm", formats.ASSIGNMENTS, ".config/pnpm/rc", ["$XDG_CONFIG_HOME/pnpm/rc"]),
    SettingsCopy("npm", formats.YAML, ".config/pnpm/config.yaml", [_PNPM_FILE]),
    SettingsCopy("yarn", formats.YARNRC, ".yarnrc", ["~/.yarnrc"]),
    SettingsCopy("yarn", formats.YAML, ".yarnrc.yml", ["~/.yarnrc.yml"]),
    SettingsCopy("cargo", formats.TOML, ".cargo/config.toml", _CARGO_FILES),
    SettingsCopy("go", formats.ASSIGNMENTS, ".config/go/env", ["$GOENV"]),
    SettingsCopy("maven", formats.MAVEN_XML, ".m2/settings.xml", ["~/.m2/settings.xml"]),
    SettingsCopy("asdf", formats.ASSIGNMENTS, ".asdfrc", ["$ASDF_CONFIG_FILE"]),
    SettingsCopy("mise", formats.TOML, ".config/mise/config.toml", ["$MISE_GLOBAL_CONFIG_FILE"]),
)
_PREFIXES = {"PIP_": "pip", "UV_": "uv", "NPM_CONFIG_": "npm", "PNPM_CONFIG_": "npm"}
_PREFIXES |= {"YARN_": "yarn", "CARGO_": "cargo"}
# The keys that move a cache, with the variable that does the same.
_MOVES = {
    ("pip", "cache-dir"): "PIP_CACHE_DIR",
    ("uv", "cache-dir"): "UV_CACHE_DIR",
    ("npm", "cache"): "NPM_CONFIG_CACHE",
    ("npm", "store-dir"): "PNPM_STORE_DIR",
    ("yarn", "cache-folder"): "YARN_CACHE_FOLDER",
    ("go", "gomodcache"): "GOMODCACHE",
    ("go", "gopath"): "GOPATH",
    ("maven", "local-repository"): "MAVEN_REPOSITORY",
}
_PNPM_STORE_KEYS = (
    (".config/pnpm/rc", formats.ASSIGNMENTS, "store-dir"),
    (".config/pnpm/config.yaml", formats.YAML, "storeDir"),
)
_CERTIFICATE_KEYS = ("cert", "cafile", "http.cainfo", "https-ca-file-path")
_GO_RUNS_A_PROGRAM = re.compile(r"""(["'])?--?(toolexec|exec|vettool)=(?(1).*?\1|\S*)""")
_BARE_LOGIN = re.compile(r"(?:^|(?<=[,| ]))(?=[^/,|\s]*@)")
_MISE_OPTIONS = re.compile(r"\.(postinstall|install-env|.*token.*|.*password.*)(\.|$)")
COPIED_LIST = ".installed/copied"


class PackageSettings:
    """Reading them also tells `places` which caches they move. Nothing in `closed` is read."""

    def __init__(self, places: Places, workspace: Path, closed: Sequence[Path] = ()) -> None:
        self._places = places
        self._closed = closed
        self._copyable: set[str] = set()
        self._registries: dict[tuple[str, str], Registry] = {}
        self.files: dict[str, str] = {}
        """Names and texts for the private home."""
        self.variables: dict[str, str] = {}
        self.certificates: list[ResolvedPath] = []
        """The bundles that the settings name."""
        self.cleaned: dict[Path, bytes] = {}
        """What is to show in place of each of a toolchain's own files that holds a password."""

        for copy in _COPIES:
            self._copy(copy)
        self._copy_version_files(workspace)
        self._copy_variables()
        self._name_moved_pnpm_store()
        self._clean_maven_installations()

    @property
    def registries(self) -> list[Registry]:
        return list(self._registries.values())

    def home_files(self, store: Path | None) -> dict[str, str]:
        """`files`, and an empty one for each earlier copy whose source has gone."""
        earlier = os.fsdecode(read_small(store / COPIED_LIST)).split("\n") if store else []
        stale = dict.fromkeys(self._copyable.intersection(earlier), "")
        files = stale | self.files
        return files | {COPIED_LIST: "\n".join(self.files)} if files else {}

    def _text(self, path: Path | str) -> str | None:
        # A file that a command can write or redirect must not choose what is opened, or lent.
        route = self._places.trusted(path)
        if not route or not os.path.isfile(route.end) or inside(route.end, self._closed):
            return None
        try:
            return read_typed(route.end)
        except SetupError as error:
            logging.getLogger(__name__).warning("not copied into the sandbox: %s", error)
            return None

    def _copy(self, copy: SettingsCopy) -> None:
        self._copyable.add(copy.inside)
        table: Table = {}
        for path in map(self._places.expand, copy.sources):
            try:
                if text := self._text(path):
                    table = _merged(table, copy.format.read(text))
            except (ValueError, RecursionError) as error:
                logging.getLogger(__name__).warning("%s is not copied: %s", path, error)
        if kept := self._harmless(copy.tool, table, ""):
            self.files[copy.inside] = copy.format.write(kept)
        for registry in logins(copy.tool, table):
            self._registries[registry.tool, registry.url] = registry

    def _clean_maven_installations(self) -> None:
        for path in maven.installed_settings(self._places):
            route = self._places.trusted(path)
            if not route or inside(route.end, self._closed):
                continue
            # Latin-1 gives every byte back, whichever encoding the file declares.
            text = read_small(route.end, 1 << 20).decode("latin-1")
            if (shown := maven.without_passwords(text)) is not None:
                self.cleaned[route.end] = shown.encode("latin-1")
                # A login in either file serves a mirror in the other, and the user's own wins.
                both = map(self._text, (path, f"{self._places.home}/.m2/settings.xml"))
                with suppress(ValueError, RecursionError):
                    tables = [formats.MAVEN_XML.read(each) for each in both if each]
                    self._harmless("maven", tables, "")  # It notes the logins in URLs.
                    for registry in logins("maven", tables):
                        self._registries[registry.tool, registry.url] = registry

    def _name_moved_pnpm_store(self) -> None:
        if (store := self._places.pnpm_store()) != USUAL_PNPM_STORE:
            for name, form, key in _PNPM_STORE_KEYS:
                table = form.read(self.files.get(name, ""))
                self.files[name] = form.write(table | {key: f"~/{store}"})

    def _copy_version_files(self, workspace: Path) -> None:
        home = self._places.home
        for folder in {home, *(each for each in workspace.parents if home in each.parents)}:
            start = "" if folder == home else f"{folder.relative_to(home)}/"
            for name in defaults("toolchains")["version_files"]:
                self._copyable.add(start + name)
                path = f"{folder}/{name}"
                # Between the home and the project, a link may be another project's.
                if (folder == home or not os.path.islink(path)) and (text := self._text(path)):
                    self.files[start + name] = text
            for name in ("mise.toml", ".mise.toml"):
                self._copy(SettingsCopy("mise", formats.TOML, start + name, [f"{folder}/{name}"]))

    def _copy_variables(self) -> None:
        for name, value in os.environ.items():
            if name.startswith(("GO", "CGO_")):
                tool, key = "go", _plain(name)
            elif prefix := next(filter(name.upper().startswith, _PREFIXES), None):
                tool, key = _PREFIXES[prefix], _plain(name[len(prefix) :])
            else:
                continue
            if tool == "cargo":  # Its variables have an underscore for both a dot and a dash.
                fits = (each for each in _keys(tool) if matches(key, [each.replace(".", "-")]))
                key = next(fits, "")
            if (kept := self._harmless(tool, value, key)) is not None:
                self.variables[name] = kept

    def _harmless(self, tool: str, value: Any, key: str) -> Any:
        """What may be copied of `value`, which lies at the dotted `key`. None if nothing."""
        if isinstance(value, dict):
            inner = {
                name: self._harmless(tool, each, f"{key}.{_plain(str(name))}".lstrip("."))
                for name, each in value.items()
            }
            return {name: each for name, each in inner.items() if each is not None} or None
        if isinstance(value, list):
            kept = (self._harmless(tool, each, key) for each in value)
            return [each for each in kept if each is not None] or None
        # Each of pip's sections takes the same keys, and so does uv's [pip].
        key = key.rpartition(".")[2] if tool == "pip" else key.removeprefix("pip.")
        if (tool, key) in _MOVES and isinstance(value, str):
            self._places.moved[_MOVES[tool, key]] = re.sub(r"^\$\{(user\.home|HOME)\}", "~", value)
        if not matches(key, _keys(tool)) or (tool == "mise" and _MISE_OPTIONS.search(key)):
            return None
        return self._harmless_text(tool, value, key) if isinstance(value, str) else value

    def _harmless_text(self, tool: str, text: str, key: str) -> str | None:
        if key in _CERTIFICATE_KEYS:
            route = self._places.trusted(os.path.expanduser(text))
            bundle = read_small(route.end, 1 << 23) if route else b""
            if not route or b"BEGIN CERTIFICATE" not in bundle or b"PRIVATE KEY" in bundle:
                return None
            self.certificates.append(route)
            return str(route.end)
        if key == "goflags":
            return _GO_RUNS_A_PROGRAM.sub("", text).strip()
        # A variable inside a URL may be a token. One that is the whole URL can be cleaned.
        if re.fullmatch(r"\$\{[^}]*\}", text) and "://" in with_variables(text):
            text = with_variables(text)
        for registry in registries_in(tool, with_variables(text)):
            if registry.authorization or (tool, registry.url) not in self._registries:
                self._registries[tool, registry.url] = registry
        text = without_credentials(text)
        if tool == "go":  # It reads an address without a scheme as HTTPS, with its login.
            text = without_credentials(_BARE_LOGIN.sub("https://", text))
        text = without_path_tokens(tool, text)
        # These stop at a variable that is not set.
        return None if tool in ("npm", "yarn") and "${" in text else text


def _keys(tool: str) -> list[str]:
    return list(defaults("toolchains")["keys"][tool])


@cache
def _plain(key: str) -> str:
    """One spelling for `index_url`, `INDEX_URL` and `indexUrl`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "-", key).replace("_", "-").lower()


def _merged(first: Table, second: Table) -> Table:
    both = {
        key: _merged(first[key], value)
        for key, value in second.items()
        if isinstance(value, dict) and isinstance(first.get(key), dict)
    }
    return first | second | both
