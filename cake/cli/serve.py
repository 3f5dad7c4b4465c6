"""`cake serve`, `cake ls` and `cake attach`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from cake.cli.flags import agent_flags, make_options, sandbox_flags, settings_flags
from cake.cli.launch import launch
from cake.cli.terminal import confirmer, say
from cake.config.options import LATEST
from cake.errors import SetupError
from cake.text import one_line

_MAX_SECONDS = 10**7


@contextmanager
def serve_extra() -> Iterator[None]:
    """For imports that need the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (missing := str(error.name).partition(".")[0]) not in (
            "cronsim",
            "starlette",
            "uvicorn",
        ):
            raise
        raise SetupError(
            f"this needs {missing}; install cake with its `serve` extra, as cake[serve]"
        ) from error


@click.command("serve", context_settings={"show_default": True})
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="0 takes a free one.")
@click.option("--heartbeat", is_flag=True, help="Work through the HEARTBEAT.md ledger.")
@click.option("--telegram", is_flag=True, help="Answer the users that serve.toml allows.")
@click.option(
    "--patience",
    type=click.IntRange(0, _MAX_SECONDS),
    default=300,
    metavar="SECONDS",
    help="Deny a question that nobody answers in this time.",
)
@click.option(
    "--idle-timeout",
    type=click.IntRange(1, _MAX_SECONDS),
    default=1800,
    metavar="SECONDS",
    help="End the sandbox of a session that is idle for this long.",
)
@click.option(
    "--max-sessions",
    type=click.IntRange(min=2),
    default=64,
    metavar="N",
    help="Keep at most this many sessions open.",
)
@settings_flags
@sandbox_flags
@agent_flags
def serve_command(
    port: int,
    heartbeat: bool,
    telegram: bool,
    patience: int,
    idle_timeout: int,
    max_sessions: int,
    **flags: Any,
) -> int:
    """Run this project's sessions and schedules behind an HTTP API on loopback.

    The sandbox flags are the most that any session gets. The default mode is overlay.
    """
    options = make_options(flags)

    async def serve() -> int:
        import asyncio

        from cake.agent.resources import Operator

        with serve_extra():
            from cake.serve.pool import PoolLimits
            from cake.serve.server import open_server

        limits = PoolLimits(max_sessions, idle_timeout, patience)
        async with open_server(
            options,
            Operator(say, confirmer()),
            limits,
            port=port,
            heartbeat=heartbeat,
            telegram=telegram,
        ) as server:
            instance, terms = server.instance, server.pool.ceiling
            walls = f"{terms.access}, {terms.mode} mode, network {terms.network}"
            say(f"Serving {instance.workspace} ({walls})")
            say(f"Token: {instance.token_file}")
            if server.heartbeat:
                say(f"Ledger: {server.heartbeat.ledger.path}")
            click.echo(instance.url)
            try:
                raise await server.failure
            except asyncio.CancelledError:
                return 0

    return launch(serve)


@click.command("ls")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each token's file.")
def ls_command(as_json: bool) -> None:
    """List your running servers."""
    from cake.client.registry import running

    servers = running()
    if as_json:
        click.echo(json.dumps([server.model_dump() for server in servers]))
        return
    for server in servers:
        click.echo(
            f"{server.pid:<8} {server.url:<23} {server.started}  {one_line(server.workspace)}"
        )
    if not servers:
        say("No server is running. `cake serve` starts one.")


@click.command("attach")
@click.argument("server", required=False, metavar="[PID | URL | FOLDER]")
@click.option("-c", "--continue", "latest", is_flag=True, help="Join the latest session.")
@click.option("--resume", metavar="ID", help="Join this session.")
def attach_command(server: str | None, latest: bool, resume: str | None) -> int:
    """Open the interactive terminal on a server, by default this project's."""
    from cake.cli.interactive import require_terminal
    from cake.client import Client

    if latest and resume:
        raise SetupError("--continue and --resume cannot both take effect; drop one")

    async def attach() -> int:
        async with Client(server) as client:
            require_terminal()
            from cake.tui.app import run

            name = LATEST if latest else resume
            session = await (client.resume(name) if name else client.create())
            try:
                return await run(session)
            finally:
                await session.aclose()

    return launch(attach)
