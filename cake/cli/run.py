"""`cake "task"`, and the interactive session: plain `cake`, `cake resume` and `cake continue`."""

import shlex
import sys
from dataclasses import replace
from typing import Any

import click

from cake.cli.flags import (
    agent_flags,
    attempt_flags,
    check_attempts,
    make_options,
    plan_flag,
    run_flags,
    sandbox_flags,
    session_flags,
    tuning_flags,
)
from cake.cli.launch import launch
from cake.cli.terminal import confirm, confirmer, piped_input, require_terminal, say
from cake.config.options import LATEST, Options
from cake.errors import SetupError


@click.command("run")
@click.argument("task", nargs=-1, metavar='["TASK" | -]')
@attempt_flags
@tuning_flags
@sandbox_flags
@session_flags
@agent_flags
@click.option("--image", "images", metavar="FILE", multiple=True, help="Show the model this image.")
@click.option("--output-format", type=click.Choice(["text", "json", "stream-json"]))
def run_command(
    task: tuple[str, ...],
    images: tuple[str, ...],
    output_format: str | None,
    attempts: int | None,
    models: tuple[str, ...],
    **flags: Any,
) -> int:
    """Do one task, then exit. Piped input is added to the task, or is the task."""
    if len(task) > 1:
        raise SetupError(f'the task is one argument, so quote it: cake "{" ".join(task)}"')
    # In `cake --fork "fix it"` the task landed in the flag, whose real values have no spaces.
    for name, bare in (("fork", LATEST), ("worktree", "")):
        if not task and len((flags[name] or "").split()) > 1:
            task, flags[name] = (flags[name],), bare
    options = make_options(flags | {"model": models[0] if models else None})
    check_attempts(attempts, models, options)
    if not (task or attempts) and sys.stdin.isatty() and sys.stdout.isatty():
        if output_format or options.output_schema:
            raise SetupError("--output-format and --output-schema need a task")
        if images:
            raise SetupError("--image needs a task; in the terminal, write @FILE in a message")
        return _interact(options)
    prompt = _prompt(task[0] if task else "-")
    if options.plan and (options.until or options.apply_on_success):
        raise SetupError("--plan changes nothing; keep --until and --apply-on-success for the work")
    # To give a stored session a task without --plan is to accept its plan.
    options = replace(options, plan=bool(options.plan))
    if attempts:
        return launch(
            lambda: _run_attempts(
                prompt, images, options, output_format or "text", attempts, models
            )
        )
    return launch(lambda: _run(prompt, images, options, output_format or "text"))


async def _run_attempts(*arguments: Any) -> int:
    from cake.cli.attempts import run_attempts

    return await run_attempts(*arguments)


def _prompt(task: str) -> str:
    piped = piped_input().decode("utf-8-sig", errors="replace")
    if task != "-" and piped.strip():
        return f"User request:\n{task}\n\nStdin:\n{piped}"
    if not (prompt := piped if task == "-" else task).strip():
        raise SetupError('there is no task; give one, as in cake "fix the failing test"')
    return prompt


async def _run(prompt: str, images: tuple[str, ...], options: Options, output_format: str) -> int:
    from cake.agent.attachments import attach
    from cake.agent.events import Changed, Event, TaskComplete
    from cake.agent.resources import Operator
    from cake.agent.start import open_session
    from cake.cli.progress import ProgressPrinter
    from cake.cli.records import print_answer, print_record, result_record, stream_event
    from cake.presentation.closing import closing_with_changes

    async with open_session(options, Operator(say, confirmer())) as session:
        show_progress = ProgressPrinter()
        changed: Changed | None = None

        def progress(event: Event) -> None:
            nonlocal changed
            if isinstance(event, Changed):
                changed = event
            else:
                show_progress(event)

        def finish(done: Event) -> None:
            if not isinstance(done, TaskComplete):
                return
            if output_format == "json":
                cwd = session.resources.project.cwd
                print_record(result_record(done, session.transcript_path, cwd))
            elif output_format == "text":
                print_answer(done)
            for line in closing_with_changes(done, changed):
                say(line.text, "yellow" if line.is_warning else None)
            if done.error:
                say(f"cake: {done.error}", "red")
            elif options.plan:
                say(_after_plan(options, session.id, session.resources.project.root.name))

        session.subscribe(progress)
        if output_format == "stream-json":
            session.subscribe(stream_event)
        session.subscribe(finish)
        attached = [attach(image, session.resources.project.root) for image in images]
        return (await session.prompt(prompt, last=True, images=attached)).exit_code


def _after_plan(options: Options, session_id: str, folder: str) -> str:
    if options.no_session:
        return "This is only a plan. To carry it out, give it to cake as a task, without --plan."
    flags = ["--resume", session_id[:8]]
    if options.worktree is not None:
        flags += ["--worktree", folder]
    return (
        f'This is only a plan. To carry it out: cake {shlex.join(flags)} "Carry out the plan"\n'
        "To revise it, add --plan and say what to change."
    )


def _interact(options: Options, *, pick: bool = False) -> int:
    """With `pick`, the user first chooses the session to resume."""
    require_terminal()
    return launch(lambda: _open_terminal(options, pick))


async def _open_terminal(options: Options, pick: bool) -> int:
    from cake.agent.resources import Operator
    from cake.agent.start import open_session
    from cake.config.project import find_project
    from cake.store.sessions import list_sessions
    from cake.tui.app import run
    from cake.tui.chooser import SessionPicker
    from cake.tui.screen import Screen

    screen = Screen()

    def ask(text: str) -> bool:
        with screen.released():
            return confirm(text)

    if pick:
        picker = SessionPicker(screen, list(list_sessions(find_project())))
        if (row := await picker.alone()) is None:
            return 0
        options = replace(options, resume=picker.ids[row])
    operator = Operator(screen.say, ask, patience=None, on_warning=screen.warn)
    async with open_session(options, operator, keeps_past=True) as session:
        return await run(
            session, screen, recorded=not options.no_session, shell=session.run_as_user
        )


@click.command("resume")
@click.argument("resume", metavar="[ID]", required=False)
@run_flags
@plan_flag
def resume_command(resume: str | None, **flags: Any) -> int:
    """Carry on a session in the terminal. Without an id, choose one from this project's."""
    return _interact(make_options(flags | {"resume": resume or LATEST}), pick=not resume)


@click.command("continue")
@run_flags
@plan_flag
def continue_command(**flags: Any) -> int:
    """Carry on this project's latest session in the terminal."""
    return _interact(make_options(flags | {"latest": True}))
