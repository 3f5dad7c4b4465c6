"""Plain `cake`, `cake resume`, `cake continue` and `cake completion`."""

import os
import sys
from dataclasses import replace
from typing import Any

import click

from cake.cli.flags import agent_flags, make_options, sandbox_flags, settings_flags
from cake.cli.launch import launch
from cake.cli.terminal import confirm
from cake.config.options import LATEST, Options
from cake.errors import SetupError


def require_terminal() -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
        raise SetupError(
            "the interactive session needs a terminal that can move its cursor;"
            ' without one, give a task: cake [--continue | --resume ID] "task"'
        )


def interact(options: Options, *, pick: bool = False) -> int:
    """With `pick`, the user first chooses the session to resume."""
    require_terminal()
    return launch(lambda: _interact(options, pick))


async def _interact(options: Options, pick: bool) -> int:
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
        return await run(session, screen, recorded=not options.no_session)


@click.command("resume")
@click.argument("resume", metavar="[ID]", required=False)
@settings_flags
@sandbox_flags
@agent_flags
def resume_command(resume: str | None, **flags: Any) -> int:
    """Carry on a session in the terminal. Without an id, choose one from this project's."""
    return interact(make_options(flags | {"resume": resume or LATEST}), pick=not resume)


@click.command("continue")
@settings_flags
@sandbox_flags
@agent_flags
def continue_command(**flags: Any) -> int:
    """Carry on this project's latest session in the terminal."""
    return interact(make_options(flags | {"latest": True}))


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion_command(context: click.Context, shell: str) -> None:
    """Print the completion script for a shell.

    \b
    bash   eval "$(cake completion bash)"     in ~/.bashrc
    zsh    eval "$(cake completion zsh)"      in ~/.zshrc, after compinit
    fish   cake completion fish | source      in ~/.config/fish/config.fish
    """
    from click.shell_completion import get_completion_class

    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(context.find_root().command, {}, "cake", "_CAKE_COMPLETE").source())
