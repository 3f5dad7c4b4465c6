"""The tools that every session starts with.

To add one, write its class (`arguments.py` shows how) and give it a line in `_TOOLS`.
"""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from cake.config.project import Project
from cake.config.settings import Settings
from cake.core.gate.tool import Tool
from cake.core.sandbox.interface import ConnectionAttempt, Sandbox
from cake.tools.bash import Bash
from cake.tools.fetch import Fetch
from cake.tools.files import Edit, Read, Write
from cake.tools.memory import Remember
from cake.tools.outputs import OutputStore
from cake.tools.search import Glob, Grep


class _ToolParts(NamedTuple):
    sandbox: Sandbox
    project: Project
    settings: Settings
    outputs: OutputStore
    on_connection: Callable[[ConnectionAttempt], None]
    write_lock: asyncio.Lock


_TOOLS: dict[type[Tool[Any]], Callable[[_ToolParts], Tool[Any]]] = {
    Bash: lambda parts: Bash(parts.sandbox, parts.settings, parts.outputs),
    Read: lambda parts: Read(parts.sandbox, parts.settings.limits),
    Edit: lambda parts: Edit(parts.sandbox, parts.write_lock),
    Write: lambda parts: Write(parts.sandbox, parts.write_lock),
    Grep: lambda parts: Grep(parts.sandbox, parts.project, parts.settings),
    Glob: lambda parts: Glob(parts.sandbox, parts.project, parts.settings),
    Fetch: lambda parts: Fetch(parts.settings, parts.on_connection),
    Remember: lambda parts: Remember(parts.project),
}
BUILTIN_NAMES = tuple(tool.name for tool in _TOOLS)


def builtin_tools(
    sandbox: Sandbox,
    project: Project,
    settings: Settings,
    outputs: OutputStore,
    on_connection: Callable[[ConnectionAttempt], None],
) -> list[Tool[Any]]:
    parts = _ToolParts(sandbox, project, settings, outputs, on_connection, asyncio.Lock())
    offline = settings.sandbox.network == "none"
    return [
        make(parts) for tool, make in _TOOLS.items() if not (offline and tool.category == "network")
    ]
