"""`cake serve`, `cake ls`, `cake attach` and `cake schedule`: a project's server."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

import click

from cake.agent.resources import Operator
from cake.cli.flags import (
    agent_flags,
    json_flag,
    listing_group,
    make_options,
    model_flag,
    sandbox_flags,
    settings_flags,
)
from cake.cli.interactive import require_terminal
from cake.cli.launch import launch
from cake.cli.terminal import confirmer, say
from cake.client import Client
from cake.client.registry import instance_in, running, server_dir
from cake.config.options import LATEST, Mode, Options
from cake.config.project import find_project
from cake.core.trust.config import load_trusted
from cake.errors import SetupError
from cake.presentation.events import walls_line
from cake.text import one_line

_MAX_SECONDS = 10**7
_EXTRA = ("cronsim", "starlette", "uvicorn")


@contextmanager
def _serve_extra() -> Iterator[None]:
    """For imports that need the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (missing := str(error.name).partition(".")[0]) not in _EXTRA:
            raise
        raise SetupError(
            f"this needs {missing}; install cake with its `serve` extra, as cake[serve]"
        ) from error


@click.command("serve", context_settings={"show_default": True})
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="0 takes a free one.")
@click.option("--heartbeat", is_flag=True, help="Work through the tasks in HEARTBEAT.md.")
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
        with _serve_extra():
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
            instance, ceiling = server.instance, server.pool.ceiling
            walls = walls_line(ceiling.access, ceiling.mode, ceiling.network)
            say(f"Serving {instance.workspace} ({walls})")
            say(f"Token: {instance.token_file}")
            if server.heartbeat:
                say(f"Heartbeat tasks: {server.heartbeat.task_file.path}")
            click.echo(instance.url)
            try:
                raise await server.failure
            except asyncio.CancelledError:
                return 0

    return launch(serve)


@click.command("ls")
@json_flag("Print JSON, with each token's file.")
def ls_command(as_json: bool) -> None:
    """List your running servers."""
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


schedule_command = listing_group(
    "schedule", "Add, list or remove the tasks that `cake serve` runs in this project."
)


@schedule_command.command("add")
@click.argument("name")
@click.argument("cron")
@click.argument("task")
@click.option("--timezone", "--tz", metavar="ZONE", help="Default: this machine's.")
@model_flag
@click.option("--sandbox-mode", type=click.Choice(get_args(Mode)), help="Default: overlay.")
@click.option(
    "--timeout",
    type=click.IntRange(1, _MAX_SECONDS),
    default=3600,
    metavar="SECONDS",
    help="Interrupt a run after this time. Default: 3600.",
)
def add_schedule(
    name: str,
    cron: str,
    task: str,
    timezone: str | None,
    model: str | None,
    sandbox_mode: Mode | None,
    timeout: int,
) -> None:
    """Add one, as in: cake schedule add nightly "0 3 * * *" "fix the flaky tests" """
    with _serve_extra():
        from cake.serve.schedules import Schedule, Schedules, local_timezone

    if model:
        # Only a name is looked up here. The server checks trust when it runs the task.
        load_trusted(find_project(), Options(trust_project=True)).settings.model_named(model)
    schedule = Schedule(
        name=name,
        cron=cron,
        timezone=timezone or local_timezone(),
        prompt=task,
        model=model,
        mode=sandbox_mode,
        timeout_secs=timeout,
    )
    Schedules(find_project()).add(schedule)
    click.echo(schedule.describe())
    _say_if_unserved()


@schedule_command.command("list")
@json_flag()
def list_schedules(as_json: bool) -> None:
    """Each schedule, with its next time and how its last run ended."""
    with _serve_extra():
        from cake.serve.schedules import Schedules

    schedules = Schedules(find_project()).all()
    if as_json:
        click.echo(json.dumps([schedule.model_dump() for schedule in schedules]))
    elif schedules:
        click.echo("\n".join(schedule.describe() for schedule in schedules))
        _say_if_unserved()
    else:
        say("This project has no schedules. `cake schedule add` makes one.")


@schedule_command.command("remove")
@click.argument("name")
def remove_schedule(name: str) -> None:
    """Remove one. A run that has begun goes on."""
    with _serve_extra():
        from cake.serve.schedules import Schedules

    Schedules(find_project()).remove(name)
    click.echo(f"Removed {name}")


def _say_if_unserved() -> None:
    if instance_in(server_dir(find_project())) is None:
        say("Schedules run only while `cake serve` does, and it is not running here.")
