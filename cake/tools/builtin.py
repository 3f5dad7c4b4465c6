"""The tools that every session starts with.

To add one, write its class (`arguments.py` shows how) and add it to both lists here.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from cake.config.project import Project
from cake.config.settings import Settings
from cake.core.gate.tool import Tool
from cake.core.sandbox.interface import ConnectionAttempt, Sandbox
from cake.tools.bash import Bash
from cake.tools.fetch import Fetch
from cake.tools.files import Edit, Read, Write
from cake.tools.jobs import Jobs, JobTool
from cake.tools.memory import Remember
from cake.tools.outputs import OutputStore
from cake.tools.search import Glob, Grep
from cake.tools.seen import SeenContent
from cake.tools.undo import OwnCalls

BUILTIN_NAMES = tuple(
    tool.name for tool in (Bash, JobTool, Read, Edit, Write, Grep, Glob, Fetch, Remember)
)


def builtin_tools(
    sandbox: Sandbox,
    project: Project,
    settings: Settings,
    outputs: OutputStore,
    on_connection: Callable[[ConnectionAttempt], None],
    content: SeenContent | None = None,
    calls: OwnCalls | None = None,
    jobs: Jobs | None = None,
) -> list[Tool[Any]]:
    write_lock, content = asyncio.Lock(), content or SeenContent()
    return [
        Bash(sandbox, settings, outputs, calls, content, jobs),
        *([JobTool(jobs)] if jobs else []),
        Read(sandbox, settings.limits, content),
        Edit(sandbox, write_lock, content),
        Write(sandbox, write_lock, content),
        Grep(sandbox, project, settings),
        Glob(sandbox, project, settings),
        *([] if settings.sandbox.network == "none" else [Fetch(settings, on_connection)]),
        Remember(project),
    ]
