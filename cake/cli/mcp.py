"""`cake mcp serve`: offers the judged, sandboxed Bash and file tools to an MCP client."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from cake.cli.flags import FOLDER, judge_flags, make_options, no_session_flag, sandbox_flags
from cake.cli.launch import launch
from cake.cli.terminal import is_pipe, say
from cake.config.options import Options
from cake.errors import SetupError

_OFFERED = ("shell", "fs_read", "fs_write")


@click.group("mcp")
def mcp_command() -> None:
    """Offer the judged, sandboxed tools to an MCP client."""


@mcp_command.command("serve")
@judge_flags
@sandbox_flags
@click.option(
    "--project", "folder", type=FOLDER, help="Work in this folder. Default: the current one."
)
@no_session_flag
def serve_command(folder: Path | None, **flags: Any) -> int:
    """Serve Bash and the file tools over stdin and stdout. The model is the judge's."""
    options = make_options(flags)
    if not find_spec("mcp_types"):
        raise SetupError("this needs the MCP SDK; reinstall cake with its `mcp` extra")
    if not is_pipe(0):
        raise SetupError("this talks over pipes; name `cake mcp serve` in an MCP client's settings")
    return launch(lambda: _serve(options, folder))


async def _serve(options: Options, folder: Path | None) -> int:
    from cake.agent.resources import Operator
    from cake.agent.start import open_session
    from cake.cli.progress import announce_gaps, show_consequences
    from cake.extensions.mcp.server import serve

    async with open_session(options, Operator(say), cwd=folder, kind="exec") as session:
        announce_gaps(session.resources.walls)
        session.subscribe(show_consequences)
        tools = [tool for tool in session.resources.tools() if tool.category in _OFFERED]
        await serve(tools, session.call)
    return 0
