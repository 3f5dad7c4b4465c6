"""`cake acp`: be an editor's agent, over the Agent Client Protocol."""

import json
import os
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, BinaryIO

import click

from cake.cli.flags import make_options, plan_flag, run_flags
from cake.cli.launch import launch
from cake.cli.terminal import is_pipe
from cake.config.options import Options
from cake.errors import SetupError


@click.command("acp")
@run_flags
@plan_flag
def acp_command(**flags: Any) -> int:
    """Be an editor's agent over stdin and stdout. The flags hold for every session."""
    if not (is_pipe(0) and is_pipe(1)):
        raise SetupError("this talks over pipes; name `cake acp` in an editor's agent settings")
    incoming, outgoing = _take_pipes()
    try:
        options = make_options(flags)
        if not find_spec("acp"):
            raise SetupError("this needs the ACP package; reinstall cake with its `acp` extra")
    except SetupError as error:
        _refuse(incoming, outgoing, error)
        raise
    return launch(lambda: _serve(options, incoming, outgoing))


def _take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """From here on, whatever prints goes to stderr, and no child can read or hold either pipe."""
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return pipes


def _refuse(incoming: BinaryIO, outgoing: BinaryIO, error: SetupError) -> None:
    """Answers the first request, since few editors show stderr."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        reply = {"jsonrpc": "2.0", "id": json.loads(incoming.readline())["id"]}
        reply["error"] = {"code": -32603, "message": f"cake: {error}"}
        outgoing.write(f"{json.dumps(reply)}\n".encode())


async def _serve(options: Options, incoming: BinaryIO, outgoing: BinaryIO) -> int:
    editor = os.getppid()  # Before the imports, during which it might die.
    from cake.editor.server import serve

    await serve(options, incoming, outgoing, editor)
    return 0
