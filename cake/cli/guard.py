"""`cake guard`: the judge as a hook of Claude Code, Codex, Gemini CLI or Cursor."""

import json
import os
import sys
import threading
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

import click

from cake.cli.flags import (
    judge_flags,
    make_options,
)
from cake.cli.judging.other_agents import MAX_PAYLOAD_BYTES, Agent, Asked, read_payload, reply
from cake.cli.launch import launch
from cake.cli.terminal import report, say
from cake.config.options import Options
from cake.config.project import find_project
from cake.errors import CakeError

REFUSED = 2
"""The one failing status that stops the command in every agent. Some also need words on stderr."""
DEADLINE_SECS = 55
"""An agent runs the command if its hook times out, which for some is after 60 s."""
GRACE_SECS = 2
_UNJUDGED = "cake: the command was not judged, so it may not run"


class _FailsClosed(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            error.show()
            ctx.exit(REFUSED)


@click.command(cls=_FailsClosed)
@judge_flags
def guard_command(**flags: Any) -> int:
    """Judge the command in another agent's hook payload on stdin. Any failure refuses it."""
    watchdog = threading.Timer(DEADLINE_SECS + GRACE_SECS, _give_up)
    watchdog.start()
    try:
        if sys.stdin.isatty():
            raise CakeError("guard reads a hook's payload on stdin; by hand, use cake bash check")
        agent, asked = read_payload(sys.stdin.buffer.read(MAX_PAYLOAD_BYTES + 1))
        if asked is None:
            _print(reply(agent, None))
            return 0
        if launch(lambda: _answer(agent, asked, make_options(flags))) == 0:
            return 0
    except Exception as error:
        report(error)
    finally:
        watchdog.cancel()
    say(_UNJUDGED)
    return REFUSED


def _give_up() -> None:
    """For a wait that cannot be cancelled, such as a read from a dead network disk."""
    say(_UNJUDGED)
    os._exit(REFUSED)


async def _answer(agent: Agent, asked: Asked, options: Options) -> int:
    import asyncio

    from cake.agent.resources import Operator
    from cake.cli.judging.standalone import open_judge
    from cake.core.judge.verdict import Ruling

    # The other agent writes directly, whatever mode cake's own runs use.
    options = replace(options, sandbox_mode="bind")
    async with AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(DEADLINE_SECS):
                project = find_project(asked.cwd)
                judge = await open_judge(project, options, Operator(say), stack, foreign=True)
                ruling = await judge.rule(asked.command, asked.reason, asked.hosts)
        except TimeoutError:
            ruling = Ruling("unavailable", "timeout", f"no answer in {DEADLINE_SECS} s")
        _print(reply(agent, ruling))
    return 0


def _print(answer: dict[str, Any] | None) -> None:
    if answer is not None:
        click.echo(json.dumps(answer))
