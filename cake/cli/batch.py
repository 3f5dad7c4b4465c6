"""`cake batch`: many tasks, each on a clone of its own."""

import asyncio
import json
import sys
from collections.abc import Coroutine
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cake.cli.flags import make_options, run_flags
from cake.cli.launch import launch
from cake.cli.terminal import print_text, say
from cake.config.options import Options
from cake.errors import CakeError, SetupError
from cake.text import one_line, some, visible

if TYPE_CHECKING:
    from cake.batch.kubernetes.plan import Planner
    from cake.batch.run import Batch, LocalCheck
    from cake.batch.tasks import BatchTask

LOG_SECONDS = 60
"""How often a log hears what is running."""

_COLORS = {"passed": "green", "failed": "red", "error": "yellow"}
_CLUSTER_FLAGS = {"pod_image": "image", "secret": "secret", "namespace": "namespace"}
_HELP = {
    "max_cost": "Stop once this run has cost this much in all.",
    "until": "The check for tasks that have none.",
    "model": "The [[models]] name for tasks that have none.",
    "trust_project": "Use every repository's .cake folder.",
    "ignore_project": "Use no repository's .cake folder, even a trusted one.",
}


@click.command("batch")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="The folder for the results.",
)
@click.option(
    "-j", "--jobs", type=click.IntRange(min=1), default=4, metavar="N", help="At once. Default: 4."
)
@click.option("--retry-failed", is_flag=True, help="Also do again the tasks that failed.")
@click.option("--kubernetes", is_flag=True, help="Run as a Job in your current context.")
@click.option("--pod-image", metavar="IMAGE", help="The image of the Job's pods.")
@click.option("--secret", metavar="NAME", help="The Secret that holds the pods' keys.")
@click.option("--namespace", metavar="NAME", help="The Job's. Default: the context's.")
@click.option("--dry-run", is_flag=True, help="Print the Job's manifests, and start nothing.")
@run_flags
def batch_command(file: Path, out: Path, jobs: int, retry_failed: bool, **flags: Any) -> int:
    """Do the tasks in FILE, each on a clone of its own, and write a patch for each.

    \b
    FILE has one task a line. `ref`, `until` and `model` are optional:
    {"id": "api", "repo": "../api", "task": "Drop Python 3.9", "until": "make test"}

    Running it again does only what is unfinished. The exit status is 0 if every task passed.
    """
    on_cluster, dry_run = flags.pop("kubernetes"), flags.pop("dry_run")
    named = {key: flags.pop(flag) for flag, key in _CLUSTER_FLAGS.items()}
    if not on_cluster and (dry_run or any(named.values())):
        raise SetupError("--dry-run, --pod-image, --secret and --namespace need --kubernetes")
    flags["overrides"] += tuple(f"kubernetes.{k}={json.dumps(v)}" for k, v in named.items() if v)
    options = make_options(flags)
    # A session takes a relative path from its own folder, which here is the clone.
    options = replace(
        options,
        system_prompt=options.system_prompt and options.system_prompt.absolute(),
        add_dir=tuple(path.absolute() for path in options.add_dir),
        toolbox=tuple(path.absolute() for path in options.toolbox),
    )
    if on_cluster:
        return launch(lambda: _run_job(file, out.resolve(), options, jobs, retry_failed, dry_run))
    return launch(lambda: _run(file, out.resolve(), options, jobs, retry_failed))


# The clone is the staging area, and nothing is ever applied.
batch_command.params = [
    flag for flag in batch_command.params if flag.name not in ("sandbox_mode", "apply_on_success")
]
for _flag in batch_command.params:
    if isinstance(_flag, click.Option) and _flag.name in _HELP:
        _flag.help = _HELP[_flag.name]


async def _read(file: Path, out: Path, checker: "LocalCheck | Planner") -> "list[BatchTask]":
    from cake.batch.results import check_place
    from cake.batch.tasks import read_tasks

    async def check(task: "BatchTask") -> None:
        await checker(task)
        check_place(out, task)

    await checker.check_models()
    return await read_tasks(file, check)


async def _run(file: Path, out: Path, options: Options, jobs: int, retry_failed: bool) -> int:
    from cake.batch.results import locked
    from cake.batch.run import Batch, LocalCheck, run_here
    from cake.cli.progress import announce_gaps

    local = LocalCheck(out, options, say)
    tasks = await _read(file, out, local)
    settings = local.settings
    announce_gaps({"access": "", "judge": settings.judge.enabled})
    if settings.access == "danger-full-access":
        say("warning: danger-full-access, so commands can change the repositories too", "red")
    if local.uncommitted:
        repos = some(dict.fromkeys(local.uncommitted))
        say(f"warning: tasks start from a commit, without what is uncommitted in {repos}", "yellow")
    with locked(out):
        batch = Batch(tasks, out, retry_failed=retry_failed)
        if batch.todo:
            await local.start_embedded()
        return await _watch(batch, jobs, run_here(batch, options, jobs))


async def _run_job(
    file: Path, out: Path, options: Options, jobs: int, retry_failed: bool, dry_run: bool
) -> int:
    from cake.batch.kubernetes.manifests import Manifests
    from cake.batch.kubernetes.plan import Planner
    from cake.batch.results import locked
    from cake.batch.run import Batch
    from cake.cli.progress import announce_gaps

    planner = Planner(options, say)
    tasks = await _read(file, out, planner)
    settings = planner.settings
    announce_gaps({"access": settings.access, "judge": settings.judge.enabled})
    with nullcontext() if dry_run else locked(out):
        batch = Batch(tasks, out, retry_failed=retry_failed)
        manifests = Manifests(planner.plan(batch.todo), settings, out, jobs)
        if dry_run:
            if not batch.todo:
                say(f"cake: every task has its result in {out}, so there would be no Job")
            click.echo(manifests.as_yaml() if batch.todo else "", nl=False)
            return 0
        if not find_spec("kubernetes"):
            raise SetupError("this needs the client; reinstall cake with its `kubernetes` extra")
        from cake.batch.kubernetes.cluster import Cluster
        from cake.batch.kubernetes.run import run_on_cluster

        cluster = Cluster(settings.kubernetes.namespace)
        return await _watch(batch, jobs, run_on_cluster(batch, manifests, cluster, say))


async def _watch(batch: "Batch", jobs: int, work: Coroutine[Any, Any, None]) -> int:
    """Shows the progress of `work` and then the table, however it ends. Gives the exit status."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from cake.batch import display

    console = Console(file=sys.stderr)
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    is_live = sys.stderr.isatty() and console.is_interactive

    def show(line: str, color: str | None = None) -> None:
        if is_live:
            console.print(Text(visible(line), color or ""), soft_wrap=True)
        else:
            say(line, color)

    async def tick() -> None:
        quiet, was_limited = 0.0, False
        while True:
            status, is_limited = display.status_line(batch), bool(batch.seconds_to_wait())
            if is_live:
                live.update(Text(one_line(status), no_wrap=True, overflow="ellipsis"), refresh=True)
            elif quiet >= LOG_SECONDS or (is_limited and not was_limited):
                say(status)
                quiet, was_limited = 0, was_limited or is_limited
            await asyncio.sleep(0.2)
            quiet += 0.2

    say(display.opening_line(batch, jobs))
    batch.on_result = lambda result: show(
        display.result_line(batch, result), _COLORS[result.status]
    )
    ticking = asyncio.create_task(tick())
    try:
        with live if is_live else nullcontext():
            await work
    finally:
        ticking.cancel()
        print_text("\n".join(display.table_lines(batch)))
        if batch.stopped and not batch.passed:
            say(f"cake: the batch stopped early: {batch.stopped}", "red")
        for line in display.advice_lines(batch):
            say(line)
    return 0 if batch.passed else CakeError.exit_code
