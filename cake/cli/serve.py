"""`cake serve`, `cake ls`, `cake attach` and `cake schedule`: a project's server."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, get_args

import click

from cake.agent.resources import Operator
from cake.cli.flags import (
    json_flag,
    listing_group,
    make_options,
    max_cost_flag,
    model_flag,
    run_flags,
    until_flag,
)
from cake.cli.launch import launch
from cake.cli.terminal import confirmer, require_terminal, say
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


def _seconds_flag(name: str, default: int, text: str, least: int = 1) -> Callable[[Any], Any]:
    seconds = click.IntRange(least, _MAX_SECONDS)
    return click.option(name, type=seconds, default=default, metavar="SECONDS", help=text)


@click.command("serve", context_settings={"show_default": True})
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="0 takes a free one.")
@click.option("--heartbeat", is_flag=True, help="Work through the tasks in HEARTBEAT.md.")
@click.option("--telegram", is_flag=True, help="Answer the users that serve.toml allows.")
@_seconds_flag("--patience", 300, "Deny a question that nobody answers in this time.", least=0)
@_seconds_flag("--idle-timeout", 1800, "End the sandbox of a session that is idle for this long.")
@click.option(
    "--max-sessions",
    type=click.IntRange(min=2),
    default=64,
    metavar="N",
    help="Keep at most this many sessions open.",
)
@run_flags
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
        operator = Operator(say, confirmer())
        async with open_server(
            options, operator, limits, port=port, heartbeat=heartbeat, telegram=telegram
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
            async with aclosing(session):
                return await run(session)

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
@max_cost_flag
@until_flag
@click.option("--sandbox-mode", type=click.Choice(get_args(Mode)), help="Default: overlay.")
@_seconds_flag("--timeout", 3600, "Interrupt a run after this time. Default: 3600.")
def add_schedule(
    task: str, timezone: str | None, sandbox_mode: Mode | None, timeout: int, **fields: Any
) -> None:
    """Add one, as in: cake schedule add nightly "0 3 * * *" "fix the flaky tests" """
    with _serve_extra():
        from cake.serve.schedules import Schedule, Schedules, local_timezone

    Options(max_cost=fields["max_cost"])  # It refuses what is not an amount.
    if model := fields["model"]:
        # Only a name is looked up here. The server checks trust when it runs the task.
        load_trusted(find_project(), Options(trust_project=True)).settings.model_named(model)
    zone = timezone or local_timezone()
    schedule = Schedule(
        prompt=task, timezone=zone, mode=sandbox_mode, timeout_secs=timeout, **fields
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
