"""`cake guard`: the judge as another agent's hook, in Claude Code's PreToolUse protocol."""

import json
import shlex
import sys
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

import click

from cake.cli.flags import (
    judge_flags,
    make_options,
)
from cake.cli.launch import launch
from cake.cli.terminal import report, say
from cake.config.options import Options
from cake.config.project import find_project
from cake.errors import CakeError

if TYPE_CHECKING:
    from cake.core.judge.verdict import Ruling

MAX_PAYLOAD_BYTES = 10 << 20
REFUSED = 2
"""The one failing status after which Claude Code does not run the command."""
DEADLINE_SECS = 55
"""Claude Code also runs the command if a hook times out, in some versions after 60 s."""


class Asked(NamedTuple):
    cwd: Path
    command: str
    reason: str | None = None
    hosts: tuple[str, ...] = ()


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

    from cake.agent.resources import Operator
    from cake.cli.judging.standalone import open_judge
    from cake.core.judge.verdict import Ruling

    # The other agent writes directly, whatever mode cake's own runs use.
    options = replace(options, sandbox_mode="bind")
    async with AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(DEADLINE_SECS):
                judge = await open_judge(
                    find_project(asked.cwd), options, Operator(say), stack, foreign=True
                )
                ruling = await judge.rule(asked.command, asked.reason, asked.hosts)
        except TimeoutError:
            ruling = Ruling("unavailable", "timeout", f"no answer in {DEADLINE_SECS} s")
        if reply := _reply(ruling):
            click.echo(json.dumps(reply))
    return 0


def read_payload(data: bytes) -> Asked | None:
    """`None` for a tool that neither runs a command nor fetches a page."""
    if len(data) > MAX_PAYLOAD_BYTES:
        raise CakeError("the hook's input is over the 10 MiB limit")
    try:
        return _asked(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise CakeError(f"stdin is not a PreToolUse payload: {error}") from error


def _asked(payload: object) -> Asked | None:
    match payload:
        case {"hook_event_name": event} if event != "PreToolUse":
            raise ValueError("register cake guard for that event only")
        case {"cwd": str(cwd), "tool_input": {"command": str(command), **rest}}:
            reason = rest.get("description")
            return Asked(Path(cwd), command, reason if isinstance(reason, str) else None)
        case {"cwd": str(cwd), "tool_name": "WebFetch", "tool_input": {"url": str(url)}}:
            host = urlsplit(url).hostname
            return Asked(Path(cwd), f"Fetch {shlex.quote(url)}", hosts=(host,) if host else ())
        case {"cwd": str(), "tool_name": str(tool)} if tool not in ("Bash", "WebFetch"):
            return None
    raise ValueError("it needs cwd, tool_name, and tool_input with the command")


def _reply(ruling: "Ruling") -> dict[str, Any]:
    """Never says "allow", which would skip the prompts and rules that the user has there."""
    said = f"({ruling.code}): {ruling.message}"
    if ruling.verdict == "allow":
        return {}
    if ruling.verdict == "bypassed":
        return {"systemMessage": "cake's judge is off, so this command was not judged"}
    if ruling.overridden:
        return {"systemMessage": f"your allowlist overrode a block by cake's judge {said}"}
    if ruling.verdict == "warn":
        return _specific(additionalContext=f"cake's judge warns {said}")
    if ruling.verdict == "block":
        return _deny(f"cake's judge blocked this as unsafe {said}")
    return _deny(f"cake's judge is unavailable, so this did not run {said}")


def _deny(reason: str) -> dict[str, Any]:
    return _specific(permissionDecision="deny", permissionDecisionReason=reason)


def _specific(**fields: str) -> dict[str, Any]:
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **fields}}
