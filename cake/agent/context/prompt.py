"""What the model is told besides the task: the system prompt, and context rebuilt for each run."""

import os
import sys
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path

from cake.agent.context.commands import claude_commands
from cake.agent.context.skills import Skill
from cake.config.options import Options
from cake.config.paths import config_dir, config_home
from cake.config.project import Project
from cake.config.settings import SandboxSettings, Settings
from cake.core.sandbox.interface import Sandbox
from cake.core.trust.config import TrustedConfig
from cake.errors import SetupError
from cake.text import MAX_TYPED_FILE_BYTES, decode_typed, read_typed
from cake.tools.memory import read_notes

_WRITES = {
    "bind": "Writes go straight to the project.",
    "overlay": "Writes are staged for the user to review; you see them as if they were real.",
    "ephemeral": "Writes are thrown away when this run ends.",
}
_NETWORK = {
    "judged": "The network is closed, except for the hosts that a Bash call names in `hosts`.",
    "none": "There is no network beyond the sandbox's own loopback.",
    "host": "The network is open.",
}


def system_prompt(
    trusted: TrustedConfig, project: Project, options: Options, warn: Callable[[str], None]
) -> str:
    if options.system_prompt:
        return trusted.read(options.system_prompt)
    if (data := trusted.project_files.get("system.md")) is not None:
        return decode_typed(data, project.cake_dir / "system.md")
    if trusted.settings.system_prompt:
        try:
            return trusted.read(trusted.settings.system_prompt)
        except SetupError as error:
            warn(f"system_prompt is ignored: {error}")
    users = config_dir() / "system.md"
    return read_typed(users if users.is_file() else Path(__file__).with_name("system_prompt.md"))


async def prompt_context(
    project: Project,
    settings: Settings,
    sandbox: Sandbox,
    skills: Sequence[Skill],
    warn: Callable[[str], None],
) -> str:
    parts = [_environment(project, settings, sandbox.backend)]
    for path, text in await _instructions(project, sandbox, warn):
        if text.strip():
            parts.append(f"# Instructions from {path}\n{text.strip()}")
    if skills:
        listing = "".join(f"\n- {s.name}: {s.description} ({s.path})" for s in skills)
        parts.append(f"# Skills\nRead a skill's file before a task that it covers.{listing}")
    if notes := read_notes(project).strip():
        parts.append(f"# Your notes from earlier sessions, which may be out of date\n{notes}")
    return "\n\n".join(parts)


def _network(sandbox: SandboxSettings, backend: str) -> str:
    text = _NETWORK[sandbox.network]
    if sandbox.network != "judged":
        return text
    if sandbox.allow_hosts:
        text += f" These are open without asking: {', '.join(sandbox.allow_hosts)}."
    if backend != "landlock":
        text += (
            " localhost is the sandbox's own: a port of the user's machine is there only if they"
            " list it with its number."
        )
    return text


def _environment(project: Project, settings: Settings, backend: str) -> str:
    network = _network(settings.sandbox, backend)
    walls = f"{_WRITES[settings.sandbox.mode]} {network}"
    if settings.access == "read-only":
        walls = f"The project is read-only. {network}"
    elif backend == "none":
        walls = "The user has switched the sandbox off: commands act on the real machine."
    elif backend == "landlock":
        walls += " /tmp is closed, so use $TMPDIR; local TCP servers do not work."
    lines = [
        "# Environment",
        f"Working directory: {project.cwd}",
        f"Project root: {project.root}",
        f"Platform: {sys.platform}. Date: {date.today()}.",
        walls,
    ]
    for label, paths in (
        ("Also granted", (*settings.directories, *settings.sandbox.writable)),
        ("Also readable", settings.sandbox.read_only),
    ):
        if paths:
            lines.append(f"{label}: {', '.join(map(str, paths))}")
    if settings.credentials and settings.sandbox.network == "judged" and backend != "none":
        lines += _lent(settings)
    return "\n".join(lines)


def _lent(settings: Settings) -> list[str]:
    lent = [
        f"${entry.env} at {', '.join(entry.hosts)}"
        for entry in settings.credentials
        if os.environ.get(entry.env, "").strip()
    ]
    sentence = (
        f"The user lends these tokens: {'; '.join(lent)}. Each variable holds a placeholder, which"
        " becomes the real token in a request header for those hosts. Name the host in `hosts`."
    )
    return [sentence] if lent else []


def users_instructions() -> list[tuple[Path, str]]:
    folders = [Path.home() / ".cake", config_home(), config_dir()]
    return [(path, read_typed(path)) for f in folders if (path := f / "AGENTS.md").is_file()]


async def _instructions(
    project: Project, sandbox: Sandbox, warn: Callable[[str], None]
) -> list[tuple[Path, str]]:
    """AGENTS.md files, or CLAUDE.md in a folder without one, the most general first."""
    cwd, root = project.cwd, project.root
    found = users_instructions()
    for folder in reversed([f for f in (cwd, *cwd.parents) if f.is_relative_to(root)]):
        path = folder / "AGENTS.md"
        try:
            # Through the sandbox, so that a link cannot send the user's files to the provider.
            data = await sandbox.read(str(path), limit=MAX_TYPED_FILE_BYTES + 1)
        except OSError as error:
            if path.is_symlink() or not isinstance(error, FileNotFoundError):
                warn(f"{path} is ignored: {error.strerror}")
            else:
                found += await _claude_instructions(folder, sandbox, warn)
        else:
            found.append((path, decode_typed(data, path)))
    return found


async def _claude_instructions(
    folder: Path, sandbox: Sandbox, warn: Callable[[str], None]
) -> list[tuple[Path, str]]:
    """These were not written for cake, so a fault in one stops nothing."""
    for path in (folder / "CLAUDE.md", folder / ".claude/CLAUDE.md"):
        try:
            data = await sandbox.read(str(path), limit=MAX_TYPED_FILE_BYTES + 1)
            return [(path, decode_typed(data, path))]
        except OSError as error:
            if os.path.lexists(path):
                warn(f"{path} is ignored: {error.strerror}")
        except SetupError as error:
            warn(f"{error}. Until then it is ignored")
    return []


def slash_commands(trusted: TrustedConfig, warn: Callable[[str], None]) -> dict[str, str]:
    """Those of `.claude/commands`, then the user's, then those of `.cake/`. The last wins."""
    files = trusted.project_files
    projects = [Path(name) for name in files if Path("/", name).match("/commands/*.md")]
    found = claude_commands(trusted.scan.claude.commands, warn)
    for path in [*sorted((config_dir() / "commands").glob("*.md")), *projects]:
        try:
            own = path.is_absolute()
            found[path.stem] = read_typed(path) if own else decode_typed(files[str(path)], path)
        except SetupError as error:
            warn(str(error))
    return found
