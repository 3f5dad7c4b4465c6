"""`cake bash check`: the judge's verdict on a command, which is never run."""

import json
import shlex
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

import click

from cake.cli.exec import BLOCKED, CANNOT_JUDGE_OR_CONFINE
from cake.cli.flags import json_flag, judge_flags, make_options
from cake.cli.launch import launch
from cake.cli.terminal import confirmer, say
from cake.config.options import Options
from cake.config.project import find_project
from cake.errors import CakeError, SetupError
from cake.text import visible

if TYPE_CHECKING:
    from cake.core.judge.verdict import Ruling


@click.group()
def bash_command() -> None:
    """Ask the judge about a command without running it."""


@bash_command.command(context_settings={"allow_interspersed_args": False})
@json_flag("Print one JSON object.")
@click.option("--diagnostic", is_flag=True, help="Also show the request and the reply.")
@click.option("--reason", help="The reason that an agent would give.")
@click.option("--host", "hosts", multiple=True, help="A host that the command asks for.")
@judge_flags
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
def check(
    words: tuple[str, ...],
    as_json: bool,
    diagnostic: bool,
    reason: str | None,
    hosts: tuple[str, ...],
    **flags: Any,
) -> int:
    """Judge COMMAND here and now. Exits 0 if it would run, 126 if blocked, 125 with no verdict."""
    command = words[0] if len(words) == 1 else shlex.join(words)
    if not command.strip():
        raise SetupError('the command is empty; write it like: cake bash check -- "git status"')
    options = make_options(flags)

    async def judge() -> int:
        from cake.core.judge.verdict import Ruling

        try:
            ruling, exchange = await _ask(options, command, reason, hosts)
        except CakeError as error:
            ruling, exchange = Ruling("unavailable", "config", str(error)), {}
        show = _as_json if as_json else _as_text
        click.echo(show(ruling, exchange if diagnostic else {}))
        if ruling.permits:
            return 0
        return BLOCKED if ruling.verdict == "block" else CANNOT_JUDGE_OR_CONFINE

    return launch(judge)


async def _ask(
    options: Options, command: str, reason: str | None, hosts: tuple[str, ...]
) -> tuple["Ruling", dict[str, Any]]:
    from cake.agent.resources import Operator
    from cake.cli.judging.standalone import open_judge
    from cake.providers.conversation import Message

    async with AsyncExitStack() as stack:
        judge = await open_judge(find_project(), options, Operator(say, confirmer()), stack)
        ruling = await judge.rule(command, reason, hosts)
        if (client := judge.client) and client.screen and ruling.stage == "screen":
            request, model = client.screen.request(command), client.screen.model
        elif client and ruling.digest:
            request = client.request(judge.request(command, reason, hosts), ruling.digest)
            model = client.model
        else:
            return ruling, {}
        return ruling, {
            "model": f"{model.name} ({model.model})",
            "system": request.system,
            "user": [item.content for item in request.items if isinstance(item, Message)][-1],
            "schema": request.schema,
            "reply": ruling.reply,
        }


def _as_json(ruling: "Ruling", exchange: dict[str, Any]) -> str:
    report = {
        "verdict": ruling.verdict,
        "code": ruling.code,
        "overridden": ruling.overridden,
        "message": ruling.message,
        "latency_ms": round(ruling.latency_ms, 1),
        "usage": ruling.usage.as_record(),
        "digest": ruling.digest,
        "stage": ruling.stage,
    }
    return json.dumps(report | ({"diagnostic": exchange} if exchange else {}))


def _as_text(ruling: "Ruling", exchange: dict[str, Any]) -> str:
    fields = {
        "Verdict": ruling.verdict,
        "Code": ruling.code,
        "Overridden": ruling.overridden and "yes, by the allowlist",
        "Message": ruling.message,
        "Stage": ruling.stage == "screen" and "screen",
        "Latency": ruling.latency_ms and f"{ruling.latency_ms:.0f} ms",
    }
    lines = [f"{name}: {text}" for name, text in fields.items() if text]
    for name, value in exchange.items():
        lines += ["", f"--- {name}", value if isinstance(value, str) else json.dumps(value)]
    return visible("\n".join(lines))
