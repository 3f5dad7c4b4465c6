"""A project's `.mcp.json` and `.claude/commands`, which were written for another agent.

Each counts only while it is approved as it stands. Otherwise it is left out, and stops nothing.
"""

import hashlib
import os
from pathlib import Path

from cake.config.project import Project
from cake.core.trust import programs
from cake.core.trust.files import TrustedFile, TrustedFiles
from cake.core.trust.named import add_program_files
from cake.core.trust.record import pending_changes
from cake.errors import SetupError
from cake.store.trust import AS_SERVERS, COMMANDS, SERVERS
from cake.text import one_line


class ClaudeFiles:
    def __init__(self, files: TrustedFiles, warnings: list[str]) -> None:
        self._files = files
        self._warnings = warnings
        self.servers: dict[str, programs.McpServer | None] = {}
        self.commands: dict[Path, bytes] = {}
        """By their path below the folder."""
        self.paths: list[Path] = []
        """Those of the two that count."""

    def read(self, *, unapproved_too: bool) -> None:
        project = self._files.project
        waiting = []
        for name in self._present():
            part = ClaudeFiles(TrustedFiles(project), [])
            try:
                part._read_part(name)
                usable = unapproved_too or not pending_changes(part._files)
            except SetupError as error:
                usable = False
                if unapproved_too:
                    self._warnings.append(f"{name} is left out: {one_line(str(error))}")
            if usable:
                self._files.include(part._files)
                self._warnings += part._warnings
                self.servers |= part.servers
                self.commands |= part.commands
                self.paths.append(project.root / name)
            elif not unapproved_too:
                waiting.append(name)
        if waiting:
            self._warnings.append(
                f"cake uses this project's {' and '.join(waiting)} only after `cake trust`"
            )

    def _present(self) -> list[str]:
        root = self._files.project.root
        if not self._files.inside(root):
            return []
        found = {
            SERVERS: os.path.lexists(root / SERVERS),
            COMMANDS: any(names for _, _, names in os.walk(root / COMMANDS)),
        }
        return [name for name in found if found[name]]

    def _read_part(self, name: str) -> None:
        files = self._files
        path = files.project.root / name
        if not files.inside(files.add_links(path)):
            raise _leads_out(path, files.project)
        if name == COMMANDS:
            for each, entry in files.add_folder(path).items():
                if not entry:
                    self._warnings.append(str(_leads_out(each, files.project)))
                elif each.suffix == ".md":
                    self.commands[each.relative_to(path)] = entry.data
            return
        if not (entry := files.add_file(path)):
            raise SetupError(f"{path} is not a file")
        digest = hashlib.sha256(entry.data).digest()
        files.entries[files.project.root / AS_SERVERS] = TrustedFile("folder", digest)
        self.servers = programs.claude_servers(path, entry.data, self._warnings)
        add_program_files(files, [server for server in self.servers.values() if server])


def _leads_out(path: Path, project: Project) -> SetupError:
    name = one_line(str(path.relative_to(project.root)))
    return SetupError(f"{name} is a link to no file of the project's; put a copy there")
