"""`cake guard`: the judge as another agent's PreToolUse hook."""

import json
import sys
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import click

from cake.cli.flags import make_options, model_flag, project_flags
from cake.cli.judging.protocol import MAX_PAYLOAD_BYTES, Asked, answer, read_payload
from cake.cli.launch import launch
from cake.cli.terminal import report, say
from cake.config.options import Options
from cake.config.project import find_project
from cake.errors import CakeError

REFUSED = 2
"""The one failing status after which Claude Code does not run the command."""
DEADLINE_SECS = 55
"""Claude Code also runs the command if a hook times out, in some versions after 60 s."""


class _FailsClosed(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            error.show()
            ctx.exit(REFUSED)


@click.command(cls=_FailsClosed)
@model_flag
@project_flags
def guard_command(**flags: Any) -> int:
    """Answer the Claude Code PreToolUse payload on stdin. Any failure refuses the command."""
    try:
        if sys.stdin.isatty():
            raise CakeError("guard reads a hook's payload on stdin; by hand, use cake bash check")
        asked = read_payload(sys.stdin.buffer.read(MAX_PAYLOAD_BYTES + 1))
        if asked is None or launch(lambda: _answer(asked, make_options(flags))) == 0:
            return 0
    except Exception as error:
        report(error)
    say("cake: the command was not judged, so it may not run")
    return REFUSED


async def _answer(asked: Asked, options: Options) -> int:
    import asyncio

    from cake.cli.judging.resources import Chambers
    from cake.core.judge.ruling import Ruling

    # The other agent writes directly, whatever mode cake's own runs use.
    options = replace(options, sandbox_mode="bind")
    async with aclosing(Chambers(find_project(asked.cwd), options, None)) as resources:
        try:
            async with asyncio.timeout(DEADLINE_SECS):
                await resources.open()
                ruling = await resources.judge.rule(asked.command, asked.reason, asked.hosts)
        except TimeoutError:
            ruling = Ruling("unavailable", "timeout", f"no answer in {DEADLINE_SECS} s")
        if reply := answer(ruling):
            click.echo(json.dumps(reply))
    return 0
