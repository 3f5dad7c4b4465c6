"""`cake schedule`: the tasks that this project's server runs on a timetable."""

import json
from typing import TYPE_CHECKING, get_args

import click

from cake.cli.flags import model_flag
from cake.cli.serve import serve_extra
from cake.cli.terminal import say
from cake.config.options import Mode, Options
from cake.config.project import find_project

if TYPE_CHECKING:
    from cake.serve.schedules import Schedules


def _schedules() -> "Schedules":
    with serve_extra():
        from cake.serve.schedules import Schedules
    return Schedules(find_project())


def _say_if_unserved() -> None:
    from cake.client.registry import instance_in
    from cake.client.stored import server_dir

    if instance_in(server_dir(find_project())) is None:
        say("Schedules run only while `cake serve` does, and it is not running here.")


@click.group("schedule", invoke_without_command=True)
@click.pass_context
def schedule_command(context: click.Context) -> None:
    """Add, list or remove the tasks that `cake serve` runs in this project."""
    if context.invoked_subcommand is None:
        context.invoke(list_command)


@schedule_command.command("add")
@click.argument("name")
@click.argument("cron")
@click.argument("task")
@click.option("--timezone", "--tz", metavar="ZONE", help="Default: this machine's.")
@model_flag
@click.option("--sandbox-mode", type=click.Choice(get_args(Mode)), help="Default: overlay.")
@click.option(
    "--timeout",
    type=click.IntRange(1, 10**7),
    default=3600,
    metavar="SECONDS",
    help="Interrupt a run after this time. Default: 3600.",
)
def add_command(
    name: str,
    cron: str,
    task: str,
    timezone: str | None,
    model: str | None,
    sandbox_mode: Mode | None,
    timeout: int,
) -> None:
    """Add one, as in: cake schedule add nightly "0 3 * * *" "fix the flaky tests" """
    schedules = _schedules()
    from cake.serve.schedules import Schedule, local_timezone

    if model:
        from cake.core.trust.check import admit

        # Only a name is looked up here. The server checks trust when it runs the task.
        admit(find_project(), Options(trust_project=True), None).settings.model_named(model)
    schedule = Schedule(
        name=name,
        cron=cron,
        timezone=timezone or local_timezone(),
        prompt=task,
        model=model,
        mode=sandbox_mode,
        timeout_secs=timeout,
    )
    schedules.add(schedule)
    click.echo(schedule.describe())
    _say_if_unserved()


@schedule_command.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_command(as_json: bool) -> None:
    """Each schedule, with its next time and how its last run ended."""
    schedules = _schedules().all()
    if as_json:
        click.echo(json.dumps([schedule.model_dump() for schedule in schedules]))
    elif schedules:
        click.echo("\n".join(schedule.describe() for schedule in schedules))
        _say_if_unserved()
    else:
        say("This project has no schedules. `cake schedule add` makes one.")


@schedule_command.command("remove")
@click.argument("name")
def remove_command(name: str) -> None:
    """Remove one. A run that has begun goes on."""
    _schedules().remove(name)
    click.echo(f"Removed {name}")
