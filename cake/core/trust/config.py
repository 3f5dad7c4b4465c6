"""Loads a run's settings and extensions. Nothing of the project's counts until it is approved."""

import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

from cake.config.layers import absolute
from cake.config.load import resolve
from cake.config.options import Options
from cake.config.paths import config_dir, trace
from cake.config.project import Project
from cake.core.sandbox.environment import without_provider_keys
from cake.core.sandbox.paths import inside, is_exposed
from cake.core.trust.files import TrustedFiles
from cake.core.trust.named import add_command_files
from cake.core.trust.record import TrustChange, approve, pending_changes
from cake.core.trust.scan import TrustScan
from cake.errors import SetupError
from cake.text import decode_typed, one_line, plural, read_typed

_OWN_FILES = ("", "settings.toml", "hooks.json", "mcp.json", "system.md", "hooks")

AskTrust = Callable[[TrustScan, list[TrustChange]], bool]
"""Puts the changes to the user, and says whether they approve."""
Reread = Callable[[], set[Path]]
"""`TrustedConfig.changed_files`, cached for programs that start together."""


class TrustedConfig:
    """The settings and extensions of one run, from the very bytes that were approved."""

    def __init__(self, scan: TrustScan, options: Options) -> None:
        self.scan = scan
        self._files = scan.files
        self._options = options
        self.ignores_project = options.ignore_project
        self._project = self._files.project
        self.settings, self.origins, warnings = resolve(scan.settings_files, self._project, options)
        self.warnings: list[str] = warnings + scan.warnings + self._withheld_keys()
        self.warnings += self._idle_credentials()
        self.project_files: Mapping[str, bytes] = {
            name: entry.data for name, entry in self._files.cake_files.items()
        }
        grants = (*self.settings.directories, *self.settings.sandbox.writable)
        self.writable = [self._files.workspace, *(trace(path).end for path in grants)]
        """The trees that the model can write."""
        self.approved_folders = self._files.folders
        """The trees within those where nothing can appear without the user's approval."""
        self.protected: list[Path] = self._find_protected()
        """Existing paths beyond `.cake/` that the sandbox must make read-only."""

    def model_can_write(self, path: Path) -> bool:
        """Whether `path`, or a link on the way to it, lies in the workspace or a writable grant."""
        return is_exposed(trace(path), self.writable)

    def read(self, path: Path) -> str:
        """The text of a file that settings or `--system-prompt` name."""
        path = absolute(path, self._project.cwd)
        if entry := self._files.named.get(path):
            return decode_typed(entry.data, path)
        if not is_exposed(trace(path), [self._files.workspace]):
            return read_typed(path)
        probe = TrustedFiles(self._project)
        if not (entry := probe.add_file(path)):
            problem = "there is no such file" if probe.absent else "a link leads out of the project"
            raise SetupError(f"cannot read {path}: {problem}")
        flagged = self._options.system_prompt
        if not flagged or path != absolute(flagged, self._project.cwd):
            raise SetupError(f"{path} is in the project and is not trusted; run `cake trust`")
        return decode_typed(entry.data, path)

    def changed_files(self) -> set[Path]:
        """Reads all that was approved again."""
        now = TrustedFiles(self._project)
        now.add_same(self._files)
        return {path for path, _ in now.entries.items() ^ self._files.entries.items()}

    def recheck(
        self, command: str, cwd: Path, *, from_project: bool, reread: Reread | None = None
    ) -> None:
        """Raises `SetupError` if the model could have changed anything that `command` names."""
        now, then = TrustedFiles(self._project), self._files
        add_command_files(now, command, cwd)
        for path, _ in now.beyond.items() - self.scan.seen.beyond.items():
            if self._is_writable(path):
                raise SetupError(
                    f"{one_line(str(path))} is new since this run began, and commands can write "
                    "there; check it and run again"
                )
        # One trusted script may load another, so then every covered file counts.
        if from_project or now.entries or not now.absent.isdisjoint(then.entries):
            unapproved = {
                path for path in now.entries if now.entries[path] != then.entries.get(path)
            }
            if differing := unapproved | (reread or self.changed_files)():
                path = min(differing)
                name = one_line(str(path.relative_to(self._project.root)))
                state = "changed during this run" if path in then.entries else "is not trusted"
                raise SetupError(
                    f"{name} {state}; review it with `cake trust` and run again. If a hook writes "
                    "it, give it a name that ends in .log, or let the script keep it in .cake/logs/"
                )

    def _withheld_keys(self) -> list[str]:
        listed = {name: os.environ.get(name, "") for name in self.settings.sandbox.env}
        passed = without_provider_keys(listed, self.settings)
        return [
            f"[sandbox] env lists {name}, but no command gets a provider's key"
            for name in listed
            if name not in passed
        ]

    def _idle_credentials(self) -> list[str]:
        names = dict.fromkeys(entry.env for entry in self.settings.credentials)
        if names and self.settings.sandbox.network == "host":
            return ['[[credentials]] lends nothing, since the network "host" bypasses the proxy']
        return [
            f"{name} is not set, so its entry in [[credentials]] lends nothing"
            for name in names
            if not os.environ.get(name, "").strip()
        ]

    def _is_writable(self, path: Path) -> bool:
        return inside(path, self.writable)

    def _find_protected(self) -> list[Path]:
        files = self._files
        # The user's own files may be links into a dotfiles repository that is the workspace.
        named = [*self.scan.toolboxes, *(config_dir() / name for name in _OWN_FILES)]
        ends = [trace(path).end for path in named]
        paths = set(filter(self._is_writable, [*ends, *self.scan.seen.beyond])) | files.folders
        paths |= {
            path
            for path, entry in files.entries.items()
            if entry.kind != "link" and path.parent not in files.folders
        }
        paths.update(self.scan.claude.paths)
        outer = paths | {self._project.cake_dir}
        return sorted(
            path
            for path in paths - {self._project.cake_dir}
            if os.path.exists(path) and outer.isdisjoint(path.parents)
        )


def load_trusted(project: Project, options: Options, ask: AskTrust | None = None) -> TrustedConfig:
    """Checks trust, through `ask` if there is anybody to ask, and loads the settings."""
    if options.trust_project and options.ignore_project:
        raise SetupError("--trust-project and --ignore-project exclude each other; give one")
    scan = TrustScan(project, options)
    if not options.trust_project and (changes := pending_changes(scan.files)):
        if not (ask and ask(scan, changes)):
            raise _not_trusted(changes, options)
        approve(scan.files, changes)
    return TrustedConfig(scan, options)


def _not_trusted(changes: list[TrustChange], options: Options) -> SetupError:
    first = f"{one_line(changes[0].name, 200)} is {changes[0].what}"
    others = f", and {plural(len(changes) - 1, 'other file')}" if len(changes) > 1 else ""
    flags = "".join(f" --toolbox {shlex.quote(str(folder))}" for folder in options.toolbox)
    return SetupError(
        f"this project is not trusted: {first}{others}. Review and approve it with "
        f"`cake trust{flags}`, or pass --trust-project or --ignore-project for this run"
    )
