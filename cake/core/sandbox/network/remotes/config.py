"""A repository's remotes, and the settings that the user's git would reach them with."""

import hashlib
import os
import re
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from cake.config.paths import trace
from cake.core.control_files.git_config import HostGit, Option, config_text, values_of
from cake.core.sandbox.defaults import matches
from cake.core.sandbox.network.remotes.urls import (
    RemoteUrl,
    parse_url,
    submodule_address,
    without_login,
)
from cake.core.sandbox.paths import is_exposed

_ACCESS = (
    *("credential.*", "core.askpass", "core.sshcommand", "http.*extraheader"),
    *("http.*sslcainfo", "http.*sslcapath", "http.*sslcert", "http.*sslkey", "http.*sslverify"),
)
_PLAIN = ("credential.*username", "credential.*usehttppath", "http.*extraheader")
_STOCK_HELPER = re.compile(
    r"|osxkeychain|libsecret|manager(-core)?|(store|cache)( --(file|timeout)[= ][\w./~-]+)?"
)
_PASSWORD = re.compile(r"(?<=password=)[\w-]+(?![^\s;'\"])")
_MAX_SUBMODULES = 500
_PROGRAMS = ("credential.*helper", "core.askpass", "core.sshcommand")


class Remote(NamedTuple):
    """One address of one remote, for one direction."""

    name: str
    push: bool
    written: str
    address: str
    """After `insteadOf`. It may hold a password."""
    rewritten_by: str | None
    url: RemoteUrl
    mark: str | None
    """Stands for what the repository's own files say about it. None if they say nothing."""

    @property
    def label(self) -> str:
        return f"{self.name} ({without_login(self.address)})"


class RepositoryGit(HostGit):
    """Reads one repository's configuration from outside its tree."""

    def __init__(self, git_dir: Path, writable: Sequence[Path]) -> None:
        super().__init__(writable)
        self._git_dir, self._writable = git_dir, writable

    def read(self) -> list[Option]:
        """The user's own file counts as the repository's if it lies there, as dotfiles do."""
        options = self.options(Path("/"), [self._git_dir])
        files = {option.origin for option in options}
        exposed = {file for file in files if is_exposed(trace(file), self._writable)}
        return [o._replace(scope="local") if o.origin in exposed else o for o in options]

    def for_url(self, options: Sequence[Option], url: str) -> list[tuple[str, str]]:
        """The `http` options that hold for a URL, by their last word. Git does the matching."""
        numbered = [
            (f"{name}-{number}" if name.endswith(".extraheader") else name, value)
            for number, (_, _, name, value) in enumerate(options, 100_000)
            if name.startswith("http.")
        ]
        asking = ("config", "-z", "--file", "-", "--get-urlmatch", "http", url)
        found = numbered and self._run(Path("/"), *asking, text=os.fsencode(config_text(numbered)))
        entries = (entry.partition("\n") for entry in os.fsdecode(found or b"").split("\0")[:-1])
        return [(name.removeprefix("http.").partition("-")[0], value) for name, _, value in entries]

    def _run(self, folder: Path, *arguments: str | Path, text: bytes = b"") -> bytes | None:
        return super()._run(folder, "--git-dir", self._git_dir, *arguments, text=text)


class RemoteConfig:
    def __init__(self, options: Sequence[Option], modules: Sequence[Option] = ()) -> None:
        """`modules` are those of `.gitmodules`."""
        self.files = {option.origin for option in options if option.is_local}
        self._options = options
        self._access = [option for option in options if matches(option.name, _ACCESS)]
        self._local_access = [option for option in self._access if option.is_local]
        names = (re.fullmatch(r"remote\.(.+)\.(?:push)?url", option.name) for option in options)
        self.remotes = [
            remote
            for name in dict.fromkeys(found[1] for found in names if found)
            for remote in self._addresses(
                name, self._named(f"remote.{name}.url"), self._named(f"remote.{name}.pushurl")
            )
        ]
        self.submodules = self._submodules([*modules, *options])
        """Never the user's unasked: a stranger or the model can name any repository there."""

    @property
    def marks(self) -> dict[str, str]:
        """All that the repository's own files decide, each in words without a secret."""
        return {r.mark: r.label for r in self.remotes if r.mark} | self.setting_marks

    @property
    def setting_marks(self) -> dict[str, str]:
        return {
            _mark(name, value): without_login(
                name if "extraheader" in name else f"{name} = {_PASSWORD.sub('…', value)}"
            )
            for _, _, name, value in self._local_access
        }

    @property
    def risky_marks(self) -> set[str]:
        """Marks of what runs a program or weakens TLS. The repository may come from an archive."""
        return {
            _mark(option.name, option.value)
            for option in self._local_access
            if not matches(option.name, _PLAIN) and not _is_stock_helper(option)
        }

    def access(self, confirmed: Collection[str], writable: Sequence[Path]) -> list[Option]:
        """The settings that cake may use outside the sandbox."""
        return [
            option
            for option in self._access
            if not option.is_local or _mark(option.name, option.value) in confirmed
            if _is_stock_helper(option)
            or not (matches(option.name, _PROGRAMS) and runs_any(option.value, writable))
        ]

    def rewrites(self) -> list[str]:
        """The user's `insteadOf`, as options for these remotes alone: others get no credentials."""
        rules = (
            f"url.{without_login(r.address)}.{r.rewritten_by}={without_login(r.written)}"
            for r in (*self.remotes, *self.submodules)
            if r.rewritten_by and "=" not in without_login(r.address)
        )
        return list(dict.fromkeys(rules))

    def _named(self, name: str) -> list[Option]:
        return [option for option in self._options if option.name == name]

    def _submodules(self, options: Sequence[Option]) -> list[Remote]:
        urls = [option for option in options if matches(option.name, ["submodule.*.url"])]
        bases = [remote.written for remote in self.remotes if not remote.push]
        found = (
            remote
            for url in urls[-_MAX_SUBMODULES:]
            for address in dict.fromkeys(
                submodule_address(base, url.value) for base in bases or [""]
            )
            for remote in self._addresses(
                _submodule_name(url), [url._replace(scope="local", value=address)], []
            )
        )
        return list(dict.fromkeys(found))

    def _addresses(self, name: str, urls: list[Option], push_urls: list[Option]) -> list[Remote]:
        wanted = [(False, url, self._rule(url, "insteadof")) for url in urls]
        wanted += [(True, url, self._rule(url, "insteadof")) for url in push_urls]
        if not push_urls:
            rules = [(url, self._rule(url, "pushinsteadof")) for url in urls]
            special = [(True, url, rule) for url, rule in rules if rule]
            wanted += special or [(True, url, rule) for _, url, rule in wanted]
        remotes = []
        for push, option, rule in wanted:
            address = written = option.value
            if rule:
                address = rule.name[4:].rpartition(".")[0] + written.removeprefix(rule.value)
            said = [part for each in (option, rule) if each and each.is_local for part in each[2:]]
            if url := parse_url(address):
                mark = _mark(name, push, *map(without_login, said)) if said else None
                key = rule.name.rpartition(".")[2] if rule else None
                remotes.append(Remote(name, push, written, address, key, url, mark))
        return remotes

    def _rule(self, url: Option, key: str) -> Option | None:
        rules = (option for option in self._options if matches(option.name, [f"url.*.{key}"]))
        fitting = (rule for rule in rules if url.value.startswith(rule.value))
        return max(fitting, key=lambda rule: len(rule.value), default=None)


def host_environment(writable: Sequence[Path], access: Sequence[Option] = ()) -> dict[str, str]:
    """For the user's helpers and ssh: nothing in it leads to a file that a command can write."""
    kept = ("GIT_ASKPASS", "GIT_SSH", "GIT_SSH_COMMAND", "GIT_SSL_CAINFO", "GIT_SSL_CAPATH")
    variables = {
        name: value
        for name, value in os.environ.items()
        if (name in kept or not name.startswith("GIT_")) and not _names_any(value, writable)
    }
    variables.pop("SSH_ASKPASS", None)
    if commands := values_of("core.sshcommand", access):
        variables.setdefault("GIT_SSH_COMMAND", commands[-1])
    return variables | {
        "PATH": _safe_path(writable),
        "GIT_TERMINAL_PROMPT": "0",
        "GCM_INTERACTIVE": "never",
        "SSH_ASKPASS_REQUIRE": "never",
    }


def runs_any(command: str, writable: Sequence[Path]) -> bool:
    """Whether it names a file that commands can write, by its path or through a link on PATH."""
    path, words = _safe_path(writable), re.findall(r"[\w.+-]+", command)[:20]
    names = (start + word for word in words for start in ("", "git-credential-"))
    programs = filter(None, (shutil.which(name, path=path) for name in names))
    return _names_any(command, writable) or any(
        is_exposed(trace(Path(p)), writable) for p in programs
    )


def _safe_path(writable: Sequence[Path]) -> str:
    folders = filter(os.path.isabs, os.get_exec_path())
    return (
        os.pathsep.join(f for f in folders if not is_exposed(trace(Path(f)), writable))
        or os.defpath
    )


def _names_any(text: str, folders: Sequence[Path]) -> bool:
    text = re.sub(r"~(?=/)|\$HOME|\$\{HOME\}", lambda _: str(Path.home()), text)
    paths = re.findall(r"/[^\s:;'\"=]*", text[:4096])
    return any(f"{folder}/" in text for folder in folders) or any(
        is_exposed(trace(Path(path)), folders) for path in paths
    )


def _submodule_name(url: Option) -> str:
    """One word, or in a question it could pass for another address."""
    return "submodule " + re.sub(r"[^\w./-]", "?", url.name[10:-4], flags=re.ASCII)[:60]


def _is_stock_helper(option: Option) -> bool:
    return option.name.endswith(".helper") and bool(_STOCK_HELPER.fullmatch(option.value))


def _mark(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
