"""Gathers everything that a run would take from the workspace, without acting on any of it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cake.config.layers import SettingsFile, absolute, parse_settings
from cake.config.load import FILE_KEYS, global_settings
from cake.config.options import Options
from cake.config.paths import trace
from cake.config.project import Project
from cake.config.settings import ModelSettings
from cake.core.sandbox.paths import is_exposed
from cake.core.trust import programs
from cake.core.trust.claude_files import ClaudeFiles
from cake.core.trust.files import TrustedFiles
from cake.core.trust.named import add_command_files, add_program_files
from cake.core.trust.programs import Hook, McpServer
from cake.errors import SetupError
from cake.text import decode_typed

_GUARDS = (".cake/settings.toml", ".cake/hooks.json", ".cake/hooks.local.json", ".cake/hooks")


class KeyCommand(NamedTuple):
    """The `api_key_command` of a model."""

    model: str
    command_line: str
    from_project: bool = False
    cwd: Path = Path("/")
    """In the project, `az` or `npx` would obey settings that the model can write."""

    @property
    def sandboxed(self) -> bool:
        return False


class TrustScan:
    def __init__(self, project: Project, options: Options, *, to_approve: bool = False) -> None:
        """`to_approve` takes in the files that a run leaves out until they are approved."""
        self.files = TrustedFiles(project)
        self.warnings: list[str] = []
        self.project_settings: SettingsFile | None = None
        self.settings_files = global_settings(project)
        self.tools: list[Path] = []
        self.workspace_tools: list[Path] = []
        self.toolboxes = programs.toolbox_folders(project.cwd, options)
        self.seen = TrustedFiles(project) if options.ignore_project else self.files
        """All that programs name. Of an ignored project, none of it counts as approved."""
        self.claude = ClaudeFiles(self.files, self.warnings)
        if options.ignore_project:
            self._forget_workspace_files()
        else:
            self.claude.read(unapproved_too=to_approve)
            self.files.add_cake_dir()
            self._read_settings()
            self._compare_with_origin()
        self.hooks = programs.find_hooks(self.files, self.warnings)
        # Even when none will start, or approving mcp.json would not show what it runs.
        self.servers = programs.find_servers(
            self.files, self.warnings, self.claude.servers, options
        )
        on_host = [hook for hook in self.hooks if not hook.sandboxed]
        add_program_files(self.seen, [*on_host, *self.servers])
        self.key_commands = {each.command_line: each for each in self._find_key_commands()}
        for each in self.key_commands.values():
            add_command_files(self.seen, each.command_line, each.cwd)
        if options.sandbox != "read-only":
            self._find_tools(options)

    def needs_trust(self, program: Hook | McpServer | KeyCommand) -> bool:
        """Whether it is the project's, or runs a file of the project's outside the sandbox."""
        probe = TrustedFiles(self.files.project)
        if not program.from_project and not program.sandboxed:
            add_command_files(probe, program.command_line, program.cwd)
        return program.from_project or bool(probe.entries)

    def _find_key_commands(self) -> Iterator[KeyCommand]:
        for file in self.settings_files:
            for model in (value for layer in file.layers for value in layer.values.values()):
                if isinstance(model, ModelSettings) and model.api_key_command:
                    found = KeyCommand(model.name, model.api_key_command)
                    if file is self.project_settings:
                        found = found._replace(from_project=True, cwd=file.top.base)
                    yield found

    def _forget_workspace_files(self) -> None:
        for layer in (layer for file in self.settings_files for layer in file.layers):
            for key in layer.values.keys() & FILE_KEYS:
                path = absolute(layer.values[key], layer.base)
                if is_exposed(trace(path), [self.files.workspace]):
                    del layer.values[key]
                    self.warnings.append(f"--ignore-project leaves out {key}, which is {path}")

    def _read_settings(self) -> None:
        folder = self.files.project.cake_dir
        if entry := self.files.cake_files.get("settings.toml"):
            path = folder / "settings.toml"
            # From the folder that holds `.cake/`, so a grant means the same in every subfolder.
            text = decode_typed(entry.data, path)
            self.project_settings = parse_settings(text, path, folder.parent, from_project=True)
            self.settings_files.append(self.project_settings)
        for layer in (layer for file in self.settings_files for layer in file.layers):
            for key in layer.values.keys() & FILE_KEYS:
                self.files.add_file(absolute(layer.values[key], layer.base))

    def _compare_with_origin(self) -> None:
        _, root, origin = self.files.project
        for name in _GUARDS:
            if origin and os.path.lexists(origin / name) and not os.path.lexists(root / name):
                self.warnings.append(
                    f"this worktree runs without {name}; commit it or list it in .worktreeinclude"
                )

    def _find_tools(self, options: Options) -> None:
        project = self.files.project
        for folder in options.toolbox:
            if not os.path.isdir(absolute(folder, project.cwd)):
                raise SetupError(f"--toolbox {folder} is not a folder")
        for folder in self.toolboxes:
            route = trace(folder)
            # Every program in a toolbox is run, so a repository's link must not choose the folder.
            if not self.files.inside(route.end) and any(map(self.files.inside, route.links)):
                raise SetupError(
                    f"the toolbox {folder} is a link out of the project; "
                    f"if you mean {route.end}, name it in full"
                )
            if route.end == project.root:
                raise SetupError(f"the toolbox {folder} is the whole project; use a subfolder")
            if not options.ignore_project:
                self.files.add_folder(folder)
            for path in programs.candidates(folder):
                if not os.access(path, os.X_OK):
                    self._warn_if_script(path)
                    continue
                self.tools.append(path)
                if self.seen.add_file(path) or self.files.inside(route.end):
                    self.workspace_tools.append(path)

    def _warn_if_script(self, path: Path) -> None:
        """Other files may be a tool's data."""
        with suppress(OSError), path.open("rb") as file:
            if file.read(2) == b"#!":
                self.warnings.append(f"{path} is no tool until you run chmod +x on it")
