"""Git's options, and what they would make it run.

All of git's configuration is read here, by asking git, so quoting and escapes mean what they mean
to git. What a run may have written goes through `HostGit.parse`, which follows no include.
"""

import os
import re
import shlex
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cake.config.paths import config_home, data_dir, trace
from cake.core.sandbox.defaults import defaults, matches
from cake.core.sandbox.paths import inside, is_exposed, planted_link, read_small
from cake.errors import SandboxError
from cake.store.files import private_dir

_TIME_LIMIT = 10
_MAX_EDITS = 20
# A partial clone would otherwise fetch an object that it is asked about.
OFFLINE = {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1"}
_COMMAND_OPTIONS = (
    *("alias.*", "core.askpass", "core.editor", "core.fsmonitor", "core.pager", "core.sshcommand"),
    *("credential.*helper", "diff.*.textconv", "diff.external", "*.command", "filter.*", "pager.*"),
    *("gpg.*program", "merge.*.driver", "sequence.editor"),
)
# As in `uv run tools/strip.py`. Other late words are data, which commands must be able to edit.
_SCRIPT = re.compile(r"(?<![\w./+-])[\w./+-]+\.(?:py|(?:ba|z)?sh|[cm]?[jt]s|rb|pl|php|awk|sed)\b")
# A hook manager's hook runs whatever this file of the project says.
_HOOK_MANAGERS = {
    b".pre-commit-config.yaml": (".pre-commit-config.yaml",),
    b"lefthook": ("lefthook.yml", ".lefthook.yml", "lefthook-local.yml", "lefthook.toml"),
}


class Option(NamedTuple):
    scope: str
    origin: Path
    name: str
    value: str

    @property
    def is_local(self) -> bool:
        """Whether it is the repository's own."""
        return self.scope not in ("system", "global")


Values = dict[str, list[str]]
"""The values of each key, in order."""


def values_of(name: str, options: Iterable[Option]) -> list[str]:
    return [option.value for option in options if option.name == name]


def is_off(value: str) -> bool:
    return value.lower() in ("false", "no", "off", "0")


def config_variables(options: Collection[tuple[str, str]], first: int = 0) -> dict[str, str]:
    """Variables that give git these options, after the `first` ones that it is given already."""
    variables = {"GIT_CONFIG_COUNT": str(first + len(options))}
    for number, (name, value) in enumerate(options, first):
        variables |= {f"GIT_CONFIG_KEY_{number}": name, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def names_a_program(value: str) -> bool:
    """`ext::` and other remote helpers are programs, and a URL may pass for an option."""
    return bool(re.match(r"-|[\w+.-]*::", value))


def without_filters(names: Iterable[str]) -> dict[str, str]:
    """Settings that switch off the filters among these options, and Git LFS's own."""
    return {name: "" for name in names if name.startswith(("filter.", "lfs.extension."))}


def with_settings(environment: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, str]:
    """As variables, since `git -c` would split a name at an `=` in it."""
    if not settings:
        return dict(environment)
    first = int(environment.get("GIT_CONFIG_COUNT") or 0)
    return {**environment, **config_variables(settings.items(), first)}


class HostGit:
    """Git on the host, used only for what runs nothing, such as reading configuration."""

    def __init__(self, writable: Sequence[Path]) -> None:
        self.program = None
        for folder in filter(os.path.isabs, [*os.get_exec_path(), *os.defpath.split(":")]):
            found = shutil.which("git", path=folder)
            if found and not is_exposed(trace(Path(found)), writable):
                self.program = found
                break

    def options(self, folder: Path, git_dirs: Sequence[Path]) -> list[Option]:
        """Every option in force in `folder`, or that would be if its repository were whole."""
        options = _parse(self._list(folder) or self._list(Path("/")) or b"", folder)
        # An earlier run may have broken the repository, so that its hooks go unnoticed in this one.
        files = {top / name for top in git_dirs[:1] for name in ("config", "config.worktree")}
        for file in filter(os.path.isfile, files - {option.origin for option in options}):
            options += self.options_of(file)
        return options

    def options_of(self, file: Path) -> list[Option]:
        return _parse(self._list(Path("/"), "--includes", "--file", file) or b"", file.parent)

    def parse(self, text: bytes) -> list[Option] | None:
        """The options in one file's text, in order, or None if git cannot read it."""
        listing = self._list(Path("/"), "--no-includes", "--file", "-", text=text)
        return None if listing is None else _parse(listing, Path("/"))

    def edit(self, text: bytes, wanted: Values) -> bytes | None:
        """`text` with these keys' values replaced, or None if git cannot read it."""
        if not wanted:
            return text
        if (options := self.parse(text)) is None:
            return None
        pairs = [(each.name, each.value) for each in options if each.name not in wanted]
        added = [(name, value) for name, values in wanted.items() for value in values]
        if len(wanted) + len(added) <= _MAX_EDITS:  # Git keeps the comments, at a process each.
            import tempfile

            with tempfile.TemporaryDirectory(dir=private_dir(data_dir())) as folder:
                (file := Path(folder, "config")).write_bytes(text)
                for name in wanted.keys() & {each.name for each in options}:
                    self._run(Path("/"), "config", "--file", file, "--unset-all", "--", name)
                for name, value in added:
                    self._run(Path("/"), "config", "--file", file, "--add", "--", name, value)
                edited = file.read_bytes()
            if sorted(each[2:] for each in self.parse(edited) or []) == sorted(pairs + added):
                return edited
        return os.fsencode(config_text(pairs + added))

    def has_a_commit(self, git_dir: Path, names: Sequence[bytes]) -> bool:
        no_programs = ("-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}")
        asking = (*no_programs, "--git-dir", git_dir, "cat-file", "--batch-check")
        return b" commit " in (self._run(Path("/"), *asking, text=b"\n".join(names)) or b"")

    def _list(self, folder: Path, *arguments: str | Path, text: bytes = b"") -> bytes | None:
        listing = ("config", "-lz", "--show-scope", "--show-origin")
        return self._run(folder, *listing, *arguments, text=text)

    def _run(self, folder: Path, *arguments: str | Path, text: bytes = b"") -> bytes | None:
        if not self.program or not os.path.isdir(folder):
            return None
        import subprocess  # Every cake command loads this file, and few of them ask git.

        kept = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM")
        try:
            done = subprocess.run(
                [self.program, *arguments],
                cwd=folder,
                env={name: os.environ[name] for name in kept if name in os.environ} | OFFLINE,
                input=text,
                capture_output=True,
                timeout=_TIME_LIMIT,
            )
        except OSError:  # Such as a value too long for a command line.
            return None
        except subprocess.TimeoutExpired as error:
            raise SandboxError(
                f"git took over {_TIME_LIMIT} s to read its configuration in {folder}; "
                "see what `git config --list` waits for"
            ) from error
        return None if done.returncode else done.stdout


def _parse(listing: bytes, base: Path) -> list[Option]:
    fields = os.fsdecode(listing).split("\0")
    options = []
    for scope, origin, entry in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        name, has_value, value = entry.partition("\n")
        file = base / origin.removeprefix("file:")
        options.append(Option(scope, file, name, value if has_value else "true"))
    return options


def global_files() -> list[Path]:
    """The user's own settings, which may link into a project of dotfiles."""
    named = filter(None, [os.environ.get("GIT_CONFIG_GLOBAL")])
    return [Path.home() / ".gitconfig", config_home() / "git/config", *map(Path, named)]


def hook_paths(
    workspace: Path, git_dirs: Sequence[Path], options: Sequence[Option], host_git: HostGit
) -> list[Path]:
    """All that a repository's hooks and options would make git run or read."""
    paths = list(reached_by(options, workspace))
    for folder in git_dirs:
        paths += [folder / "hooks", *reached_by_hooks(folder / "hooks", workspace)]
        paths += reached_by_submodule(folder, host_git)
    return paths


def reached_by(options: Sequence[Option], worktree: Path) -> Iterator[Path]:
    """The paths that these options make git read as configuration, or run."""
    for _, origin, name, value in options:
        if name == "core.hookspath" and value:
            hooks = worktree / os.path.expanduser(value)
            # Husky's `_` folder holds only stubs that call the scripts one level up.
            yield hooks.parent if hooks.name == "_" else hooks
            yield from reached_by_hooks(hooks, worktree)
        elif matches(name, ("include.path", "includeif.*.path")) and value:
            yield origin.parent / os.path.expanduser(value)
        elif matches(name, _COMMAND_OPTIONS) and (value[:1] == "!" or "alias." not in name):
            try:
                words = shlex.split(value.removeprefix("!"))
            except ValueError:
                continue
            named = (*words[:2], *_SCRIPT.findall(value))
            yield from filter(os.path.isfile, (worktree / word for word in named))


def reached_by_submodule(git_dir: Path, host_git: HostGit) -> Iterator[Path]:
    # Git is asked only where it may matter, since a project can have hundreds of submodules.
    config = read_small(git_dir / "config").lower()
    if "modules" in git_dir.parts and (b"hookspath" in config or b"[include" in config):
        options = host_git.options_of(git_dir / "config")
        for worktree in values_of("core.worktree", options):
            yield from reached_by(options, git_dir / worktree)


def reached_by_hooks(hooks: Path, worktree: Path) -> Iterator[Path]:
    """The scripts that hooks link to, and the settings of a hook manager."""
    for name in next(os.walk(hooks), ("", [], []))[2]:
        if not name.endswith(".sample"):
            if os.path.islink(hooks / name):
                yield hooks / name
            script = read_small(hooks / name, 8192)
            for mark, files in _HOOK_MANAGERS.items():
                if mark in script:
                    yield from (worktree / file for file in files)


def identity_files(
    options: Sequence[Option], writable: Sequence[Path], *, signing: bool
) -> dict[str, str]:
    """`.gitconfig` and the global ignore list for the private home, without credentials."""
    grants = defaults("grants")
    wanted = grants["git_options"] + (grants["git_signing_options"] if signing else [])
    ignore = config_home() / "git/ignore"
    kept = [("core.excludesfile", "~/.gitignore-global")]
    for _, _, name, value in (option for option in options if not option.is_local):
        if name == "core.excludesfile":
            ignore = Path(os.path.expanduser(value))
        elif matches(name, wanted):
            kept.append((name, _public_key(value) if name == "user.signingkey" else value))
    route = trace(ignore)
    unsafe = planted_link(route, writable) and not inside(route.end, writable)
    ignored = read_small(route.end) if ignore.is_absolute() and not unsafe else b""
    return {".gitconfig": config_text(kept), ".gitignore-global": os.fsdecode(ignored)}


def config_text(options: Iterable[tuple[str, str]]) -> str:
    lines = []
    for name, value in options:
        section, _, key = name.rpartition(".")
        section, dot, subsection = section.partition(".")
        heading = f"{section} {_quoted(subsection)}" if dot else section
        lines.append(f"[{heading}]\n\t{key} = {_quoted(value)}\n")
    return "".join(lines)


def _public_key(value: str) -> str:
    """The key files stay outside, so an SSH key is named by its public half."""
    file = os.path.expanduser(value).removesuffix(".pub") + ".pub"
    text = os.fsdecode(read_small(trace(Path(file)).end)).strip() if os.path.isabs(file) else ""
    return f"key::{text}" if text.startswith(("ssh-", "ecdsa-", "sk-")) else value


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
