"""`cake "task"`: one task, then exit. Without a task, on a terminal, the interactive session."""

import sys
from typing import Any

import click

from cake.cli.flags import agent_flags, make_options, sandbox_flags, session_flags, settings_flags
from cake.cli.launch import launch
from cake.cli.terminal import confirmer, piped_input, say
from cake.config.options import LATEST, Options
from cake.errors import SetupError
from cake.text import visible


@click.command("run")
@click.argument("task", nargs=-1, metavar='["TASK" | -]')
@settings_flags
@sandbox_flags
@session_flags
@agent_flags
@click.option("--output-format", type=click.Choice(["text", "json", "stream-json"]))
def run_command(task: tuple[str, ...], output_format: str | None, **flags: Any) -> int:
    """Do one task, then exit. Piped input is added to the task, or is the task."""
    if len(task) > 1:
        raise SetupError(f'the task is one argument, so quote it: cake "{" ".join(task)}"')
    # In `cake --fork "fix it"` the task landed in the flag, whose real values have no spaces.
    for name, bare in (("fork", LATEST), ("worktree", "")):
        if not task and len((flags[name] or "").split()) > 1:
            task, flags[name] = (flags[name],), bare
    options = make_options(flags)
    if not task and sys.stdin.isatty() and sys.stdout.isatty():
        if output_format or options.output_schema:
            raise SetupError("--output-format and --output-schema need a task")
        from cake.cli.interactive import interact

        return interact(options)
    prompt = _prompt(task[0] if task else "-")
    return launch(lambda: _run(prompt, options, output_format or "text"))


def _prompt(task: str) -> str:
    piped = piped_input().decode("utf-8-sig", errors="replace")
    if task != "-" and piped.strip():
        return f"User request:\n{task}\n\nStdin:\n{piped}"
    if not (prompt := piped if task == "-" else task).strip():
        raise SetupError('there is no task; give one, as in cake "fix the failing test"')
    return prompt


async def _run(prompt: str, options: Options, output_format: str) -> int:
    from cake.agent.events import Event, TaskComplete
    from cake.agent.resources import Operator
    from cake.agent.start import open_session
    from cake.cli.progress import ProgressPrinter
    from cake.cli.records import print_result, stream_event

    async with open_session(options, Operator(say, confirmer())) as session:

        def finish(done: Event) -> None:
            if not isinstance(done, TaskComplete):
                return
            if output_format == "json":
                print_result(done, session.transcript_path, session.resources.project.cwd)
            elif output_format == "text" and done.result:
                answer = visible(done.result.replace("\r\n", "\n"))
                click.echo(answer.encode(sys.stdout.encoding, "backslashreplace"))
            if done.error:
                say(f"cake: {done.error}", "red")

        session.subscribe(ProgressPrinter())
        if output_format == "stream-json":
            session.subscribe(stream_event)
        session.subscribe(finish)
        return (await session.prompt(prompt, last=True)).exit_code
