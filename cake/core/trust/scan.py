"""Gathers everything that a run would take from the workspace, without acting on any of it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from cake.config.layers import SettingsFile, absolute, parse_settings
from cake.config.links import trace
from cake.config.load import FILE_KEYS, global_settings
from cake.config.options import Options
from cake.config.paths import config_dir
from cake.config.project import Project
from cake.core.trust.files import TrustedFiles
from cake.core.trust.sources import candidates, toolbox_folders
from cake.errors import SetupError
from cake.text import decode_typed

if TYPE_CHECKING:
    from cake.core.trust.hook_files import Hook
    from cake.core.trust.mcp_files import McpServer

MAX_COMMAND_TEXT = 64_000
_GUARDS = (".cake/settings.toml", ".cake/hooks.json", ".cake/hooks.local.json", ".cake/hooks")


class TrustScan:
    def __init__(self, project: Project, options: Options) -> None:
        self.covered = TrustedFiles(project)
        self.warnings: list[str] = []
        self.project_settings: SettingsFile | None = None
        self.settings_files = global_settings(project)
        self.hooks: list[Hook] = []
        self.servers: list[McpServer] = []
        self.tools: list[Path] = []
        self.workspace_tools: list[Path] = []
        self.toolboxes = toolbox_folders(project.cwd, options)
        self.seen = TrustedFiles(project) if options.ignore_project else self.covered
        """All that programs name. Of an ignored project, none of it counts as approved."""
        if options.ignore_project:
            self._forget_workspace_files()
        else:
            self.covered.add_cake_dir()
            self._read_settings()
            self._compare_with_origin()
        self._find_hooks()
        # Even when none will start, or approving mcp.json would not show what it runs.
        self._find_servers()
        self._cover([*(hook for hook in self.hooks if not hook.sandboxed), *self.servers])
        if options.sandbox != "read-only":
            self._find_tools(options)

    def needs_trust(self, program: "Hook | McpServer") -> bool:
        """Whether it is the project's, or runs a file of the project's outside the sandbox."""
        probe = TrustedFiles(self.covered.project)
        if not program.from_project and not program.sandboxed:
            cover_command(probe, program.command_line, program.cwd)
        return program.from_project or bool(probe.entries)

    def _forget_workspace_files(self) -> None:
        for layer in (layer for file in self.settings_files for layer in file.layers):
            for key in layer.values.keys() & FILE_KEYS:
                end, links = trace(path := absolute(layer.values[key], layer.base))
                if any(map(self.covered.inside, (end, *links))):
                    del layer.values[key]
                    self.warnings.append(f"--ignore-project leaves out {key}, which is {path}")

    def _read_settings(self) -> None:
        folder = self.covered.project.cake_dir
        if entry := self.covered.cake_files.get("settings.toml"):
            path = folder / "settings.toml"
            # From the folder that holds `.cake/`, so a grant means the same in every subfolder.
            text = decode_typed(entry.data, path)
            self.project_settings = parse_settings(text, path, folder.parent)
            self.settings_files.append(self.project_settings)
        for layer in (layer for file in self.settings_files for layer in file.layers):
            for key in layer.values.keys() & FILE_KEYS:
                self.covered.add_file(absolute(layer.values[key], layer.base))

    def _compare_with_origin(self) -> None:
        _, root, origin = self.covered.project
        for name in _GUARDS:
            if origin and os.path.lexists(origin / name) and not os.path.lexists(root / name):
                self.warnings.append(
                    f"this worktree runs without {name}; commit it or list it in .worktreeinclude"
                )

    def _has(self, *names: str) -> bool:
        return any(os.path.lexists(config_dir() / name) for name in names) or any(
            name.startswith(names) for name in self.covered.cake_files
        )

    def _find_hooks(self) -> None:
        if self._has("hooks", "hooks.json"):
            from cake.core.trust.hook_files import find_hooks

            self.hooks = find_hooks(self.covered, self.warnings)

    def _find_servers(self) -> None:
        if self._has("mcp.json"):
            from cake.core.trust.mcp_files import find_servers

            self.servers = find_servers(self.covered, self.warnings)

    def _cover(self, programs: "list[Hook | McpServer]") -> None:
        if sum(len(program.command_line) for program in programs) > MAX_COMMAND_TEXT:
            raise SetupError(
                f"the commands of hooks and MCP servers pass {MAX_COMMAND_TEXT:,} characters in "
                "all; move long ones into scripts, or use --ignore-project"
            )
        for program in programs:
            cover_command(self.seen, program.command_line, program.cwd)

    def _find_tools(self, options: Options) -> None:
        project = self.covered.project
        for folder in options.toolbox:
            if not os.path.isdir(absolute(folder, project.cwd)):
                raise SetupError(f"--toolbox {folder} is not a folder")
        for folder in self.toolboxes:
            route = trace(folder)
            # Every program in a toolbox is run, so a repository's link must not choose the folder.
            if not self.covered.inside(route.end) and any(map(self.covered.inside, route.links)):
                raise SetupError(
                    f"the toolbox {folder} is a link out of the project; "
                    f"if you mean {route.end}, name it in full"
                )
            if route.end == project.root:
                raise SetupError(f"the toolbox {folder} is the whole project; use a subfolder")
            if not options.ignore_project:
                self.covered.add_folder(folder)
            for path in candidates(folder):
                if not os.access(path, os.X_OK):
                    self._warn_if_script(path)
                    continue
                self.tools.append(path)
                if self.seen.add_file(path) or self.covered.inside(route.end):
                    self.workspace_tools.append(path)

    def _warn_if_script(self, path: Path) -> None:
        """Other files may be a tool's data."""
        with suppress(OSError), path.open("rb") as file:
            if file.read(2) == b"#!":
                self.warnings.append(f"{path} is no tool until you run chmod +x on it")


def cover_command(covered: TrustedFiles, command: str, cwd: Path) -> None:
    """Covers the workspace files that a command line names."""
    from cake.core.trust.named import named_paths

    inputs, outputs = named_paths(command, cwd, covered.project)
    for path in inputs:
        covered.add_file(path)
    # A log that became a link would let the model's text be appended to ~/.bashrc.
    for path in outputs:
        covered.add_links(path)
