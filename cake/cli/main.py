"""The `cake` program: finds the subcommand, and turns errors into messages and exit codes."""

import gc
import sys
from contextlib import suppress
from difflib import get_close_matches
from importlib import import_module

import click
from click.shell_completion import CompletionItem, get_completion_class

from cake import __version__
from cake.cli.terminal import report, say, standard_streams
from cake.core.sandbox.installation import narrow_import_path
from cake.errors import INTERRUPTED, SetupError

# Name, module and summary. A module is imported only when its command runs, to keep start-up short.
COMMANDS = {
    "run": ("run", "Do one task, then exit."),
    "resume": ("run", "Carry on a session in the terminal."),
    "continue": ("run", "Carry on the latest session in the terminal."),
    "batch": ("batch", "Do a file of tasks, and write a patch for each."),
    "exec": ("exec", "Judge one command and run it in the sandbox."),
    "bash": ("bash", "Ask the judge about a command without running it."),
    "diff": ("changes", "Show what a run changed or staged."),
    "apply": ("changes", "Bring staged changes into the project."),
    "discard": ("changes", "Drop staged changes."),
    "undo": ("changes", "Revert what a run changed."),
    "sessions": ("sessions", "List, show, search or remove sessions."),
    "replay": ("sessions", "Print a stored session as it happened."),
    "memory": ("memory", "List or edit the agent's notes on this project."),
    "rules": ("memory", "List or revoke remembered approvals."),
    "init": ("init", "Write a settings file."),
    "trust": ("trust", "Review and approve this project's .cake folder."),
    "config": ("config", "Show each setting in force and where it came from."),
    "models": ("config", "List the configured models."),
    "hooks": ("trust", "List hooks with their source and trust state."),
    "mcp": ("mcp", "Offer the judged, sandboxed tools to an MCP client."),
    "acp": ("acp", "Be an editor's agent, over the Agent Client Protocol."),
    "serve": ("serve", "Serve sessions over HTTP, and run schedules and Telegram."),
    "ls": ("serve", "List running servers."),
    "attach": ("serve", "Open the terminal on a running server."),
    "schedule": ("serve", "Add, list or remove scheduled tasks."),
    "judge": ("judge", "Score the judge, or list its past verdicts."),
    "guard": ("guard", "Be the PreToolUse hook of another agent."),
    "sandbox": ("sandbox", "Build the Docker image."),
    "completion": ("main", "Print the completion script for a shell."),
    "doctor": ("doctor", "Try each wall and model on this machine."),
}
_GUESSES = {"help": "--help", "version": "--version", "status": "doctor", "login": "init --guided"}


def _load(name: str) -> click.Command:
    module = import_module(f"cake.cli.{COMMANDS[name][0]}")
    command: click.Command = getattr(module, f"{name}_command")
    return command


class _Cake(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        if incomplete.startswith("-"):
            run = _load("run")
            return run.shell_complete(click.Context(run), incomplete)
        names = (name for name in COMMANDS if name.startswith(incomplete))
        return [CompletionItem(name, help=COMMANDS[name][1]) for name in names]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # While the shell completes, only a leading flag says that this is a task.
        if not ctx.resilient_parsing or (args and args[0].startswith("-")):
            args = _subcommand_first(args, completing=ctx.resilient_parsing)
        return super().parse_args(ctx, args)


def _subcommand_first(args: list[str], *, completing: bool) -> list[str]:
    """`cake FLAGS "task"` means `cake run FLAGS "task"`, and flags may precede any subcommand."""
    if args and args[0] in (*COMMANDS, "-h", "--help", "--version"):
        return args
    flags = [flag for flag in _load("run").params if isinstance(flag, click.Option)]
    takes_value = {name for flag in flags if not flag.is_flag for name in flag.opts}
    for index, word in enumerate(args):
        if word == "--":
            break
        if word.startswith("-") or (index and args[index - 1] in takes_value):
            continue
        if word in COMMANDS:
            flags_before, rest = args[:index], args[index + 1 :]
            depth = int(isinstance(_load(word), click.Group))
            return [word, *rest[:depth], *flags_before, *rest[depth:]]
        if not completing:
            _refuse_near_miss(word)
        break
    return ["run", *args]


def _refuse_near_miss(word: str) -> None:
    if word.isalpha():
        close = get_close_matches(word.lower(), COMMANDS, 1, 0.75)
        if meant := _GUESSES.get(word) or next(iter(close), None):
            raise SetupError(f"did you mean `cake {meant}`? As a task, it is `cake run {word}`")


@click.group(cls=_Cake, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="cake")
def cake() -> None:
    """A coding agent whose every command is judged, then confined by the kernel.

    \b
    cake "task"        do one task; `cake run --help` lists its flags
    cake               talk to the agent in the terminal
    """
    from cake.core.changes.store.records import journal_names  # Not needed by `cake --help`.

    if journal_names():
        from cake.presentation.changes import recover

        for sentence in recover():
            say(f"cake: {sentence}")


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion_command(shell: str) -> None:
    """Print the completion script for a shell.

    \b
    bash   eval "$(cake completion bash)"     in ~/.bashrc
    zsh    eval "$(cake completion zsh)"      in ~/.zshrc, after compinit
    fish   cake completion fish | source      in ~/.config/fish/config.fish
    """
    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(cake, {}, "cake", "_CAKE_COMPLETE").source())


def main() -> None:
    gc.set_threshold(20_000)  # By default it searches all that is imported, again and again.
    narrow_import_path()
    with standard_streams():
        try:
            status = cake.main(prog_name="cake", standalone_mode=False)
        except click.ClickException as error:
            with suppress(OSError):
                error.show()
            status = SetupError.exit_code
        except (click.Abort, KeyboardInterrupt):
            status = INTERRUPTED
        except Exception as error:
            status = report(error)
    gc.freeze()  # All is closed by now, so Python need not search for cycles as it exits.
    sys.exit(status or 0)
