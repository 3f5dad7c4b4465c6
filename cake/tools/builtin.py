"""The tools that every session starts with."""

import asyncio
from collections.abc import Callable
from typing import Any

from cake.config.project import Project
from cake.config.settings import Settings
from cake.core.gate.tool import Tool
from cake.core.sandbox.interface import ConnectionAttempt, Sandbox
from cake.tools.bash import Bash
from cake.tools.edit import Edit, Write
from cake.tools.fetch import Fetch
from cake.tools.memory import Remember
from cake.tools.outputs import OutputStore
from cake.tools.read import Read
from cake.tools.search import Glob, Grep


def builtin_tools(
    sandbox: Sandbox,
    project: Project,
    settings: Settings,
    outputs: OutputStore,
    on_connection: Callable[[ConnectionAttempt], None],
) -> list[Tool[Any]]:
    turns = asyncio.Lock()
    return [
        Bash(sandbox, settings, outputs),
        Read(sandbox, settings.limits),
        Edit(sandbox, turns),
        Write(sandbox, turns),
        Grep(sandbox, project, settings),
        Glob(sandbox, project, settings),
        *([] if settings.sandbox.network == "none" else [Fetch(settings, on_connection)]),
        Remember(project),
    ]
