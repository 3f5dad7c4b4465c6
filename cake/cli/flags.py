"""The flags that several commands share, and their way into `Options`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from cake.config.options import LATEST, Access, Backend, Effort, Mode, Network, Options
from cake.errors import SetupError

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_ATTEMPTS = 32

# Not resolved here: whoever uses a path checks the links on the way to it.
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_COUNT = click.IntRange(min=1)
POSITIVE = click.FloatRange(min=0, min_open=True)


def _choice(literal: object) -> click.Choice[str]:
    return click.Choice(get_args(literal))


def _together(*flags: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for flag in reversed(flags):
            function = flag(function)
        return function

    return decorate


def _switch(name: str, text: str) -> Callable[[Function], Function]:
    return click.option(name, is_flag=True, help=text)


def _optional(*names: str, bare: str, metavar: str, text: str) -> Callable[[Any], Any]:
    return click.option(*names, is_flag=False, flag_value=bare, metavar=metavar, help=text)


def json_flag(text: str = "Print JSON.") -> Callable[[Function], Function]:
    return click.option("--json", "as_json", is_flag=True, help=text)


def listing_group(name: str, text: str) -> click.Group:
    """A group that runs its `list` when no subcommand is given."""

    @click.group(name, help=text, invoke_without_command=True)
    @click.pass_context
    def group(context: click.Context) -> None:
        if context.invoked_subcommand is None:
            context.invoke(group.commands["list"])

    return group


project_flags = _together(
    click.option("--profile", metavar="NAME", help="A [profiles] name."),
    click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="One setting."),
    _switch("--trust-project", "Use this project's .cake folder for this run."),
    _switch("--ignore-project", "Leave this project's .cake folder out of this run."),
)

model_flag = click.option("--model", metavar="NAME", help="A [[models]] name.")
max_cost_flag = click.option(
    "--max-cost", type=POSITIVE, metavar="USD", help="End a task that has cost this much."
)
no_session_flag = _switch("--no-session", "Keep no transcript.")
judge_flags = _together(model_flag, project_flags)
"""For the commands whose only model is the judge."""

tuning_flags = _together(
    click.option("--max-tokens", type=_COUNT, metavar="N", help="Cap each reply."),
    click.option("--reasoning-effort", type=_choice(Effort)),
    click.option("--reasoning-budget", type=_COUNT, metavar="N", help="Cap reasoning tokens."),
    max_cost_flag,
    project_flags,
)

settings_flags = _together(model_flag, tuning_flags)

attempt_flags = _together(
    click.option(
        "--attempts",
        type=click.IntRange(1, MAX_ATTEMPTS),
        metavar="N",
        help="Try N times side by side, and keep the smallest change that passes --until.",
    ),
    click.option(
        "--model",
        "models",
        metavar="NAME",
        multiple=True,
        help="A [[models]] name. Attempts take several in turn.",
    ),
)

sandbox_flags = _together(
    click.option("-s", "--sandbox", type=_choice(Access), help="Default: workspace-write."),
    click.option("--sandbox-mode", type=_choice(Mode), help="Write directly, stage, or drop."),
    click.option("--sandbox-backend", type=_choice(Backend)),
    click.option("--sandbox-network", type=_choice(Network), help="Default: judged."),
    click.option("--sandbox-image", metavar="IMAGE", help="Run in this Docker image."),
    click.option("--sandbox-memory", metavar="SIZE", help="Docker memory limit, such as 2g."),
    click.option("--sandbox-cpus", type=POSITIVE, metavar="N", help="Docker CPU limit."),
    _switch("--sandbox-strict", "Refuse the weaker Landlock-only backend."),
    _switch("--apply-on-success", "Apply the overlay after a clean finish."),
    click.option("--add-dir", type=FOLDER, multiple=True, help="Let commands read this folder."),
)

until_flag = click.option("--until", metavar="CMD", help="Go on until this check passes.")

agent_flags = _together(
    until_flag,
    click.option("--system-prompt", type=_FILE, help="Replace the system prompt."),
    click.option("--toolbox", type=FOLDER, multiple=True, help="Load tools from this folder."),
    click.option("--skills", metavar="A,B", help="Offer only these skills."),
    _switch("--no-skills", "Offer no skills."),
    _switch("--no-tools", "Offer no tools."),
    click.option(
        "--max-subagent-depth",
        type=click.IntRange(min=0),
        metavar="N",
        help=f"Default: {Options.max_subagent_depth}.",
    ),
    _switch("--no-subagents", "Leave out the Agent tool."),
)

run_flags = _together(settings_flags, sandbox_flags, agent_flags)

plan_flag = _switch("--plan", "Stay read-only until you accept a plan.")

session_flags = _together(
    plan_flag,
    click.option("-c", "--continue", "latest", is_flag=True, help="Resume the latest session."),
    click.option("--resume", metavar="ID", help="Resume this session."),
    _optional("--fork", bare=LATEST, metavar="[ID]", text="Start from a copy of a session."),
    click.option("--name", metavar="NAME", help="Name the session, for use in place of its id."),
    no_session_flag,
    _optional(
        "-w", "--worktree", bare="", metavar="[NAME]", text="Work in a git worktree of its own."
    ),
    click.option("--output-schema", type=_FILE, help="A JSON Schema that the answer must meet."),
)

_RIVALS = (
    ("latest", "resume"),
    ("latest", "fork"),
    ("resume", "fork"),
    ("latest", "no_session"),
    ("resume", "no_session"),
    ("name", "no_session"),
    ("trust_project", "ignore_project"),
    ("skills", "no_skills"),
    ("no_tools", "toolbox"),
    ("no_tools", "skills"),
    ("no_subagents", "max_subagent_depth"),
    ("latest", "system_prompt"),
    ("resume", "system_prompt"),
    ("fork", "system_prompt"),
)


def check_attempts(count: int | None, models: tuple[str, ...], options: Options) -> None:
    if len(models) > (count or 1):
        raise SetupError(
            f"each --model needs an attempt of its own; give --attempts {len(models)}, or fewer"
            " models"
        )
    if count is None:
        return
    if not options.until:
        raise SetupError('--attempts needs a check to choose by, as in --until "make test"')
    mode = options.sandbox_mode
    for given, flag, why in (
        (options.resume, "--continue or --resume", "use --fork to start each from that session"),
        (options.name, "--name", "each is a session of its own"),
        (options.plan, "--plan", "a plan changes nothing"),
        (options.no_tools, "--no-tools", "they could change nothing"),
        (options.worktree is not None, "--worktree", "each has an overlay instead"),
        (mode not in (None, "overlay"), f"--sandbox-mode {mode}", "each needs an overlay"),
    ):
        if given:
            raise SetupError(f"--attempts cannot go with {flag}: {why}")


def make_options(flags: dict[str, Any]) -> Options:
    given = {name: value for name, value in flags.items() if value is not None}
    given = {name: value for name, value in given.items() if value is not False and value != ()}
    for pair in _RIVALS:
        if all(name in given for name in pair):
            first, second = (name.replace("latest", "continue").replace("_", "-") for name in pair)
            raise SetupError(f"--{first} and --{second} cannot both take effect; drop one")
    if given.pop("latest", False):
        given["resume"] = LATEST
    if given.pop("no_subagents", False):
        given["max_subagent_depth"] = 0
    if "toolbox" in given and given.get("sandbox") == "read-only":
        raise SetupError("no --toolbox runs under --sandbox read-only; drop one")
    return Options(**given)
