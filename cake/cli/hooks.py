"""`cake hooks list`: each hook, where it comes from, and whether it may run."""

import json
from typing import Any

import click

from cake.cli.terminal import say
from cake.config.options import Options
from cake.config.project import find_project
from cake.core.trust.hook_files import Hook
from cake.core.trust.record import trust_state
from cake.core.trust.scan import TrustScan
from cake.text import one_line


@click.group("hooks")
def hooks_command() -> None:
    """List hooks with their source and trust state."""


@hooks_command.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")
def list_hooks(as_json: bool) -> int:
    """Show every hook in load order. Nothing is run."""
    survey = TrustScan(find_project(), Options())
    for warning in survey.warnings:
        say(f"cake: warning: {warning}")
    state = trust_state(survey.covered)
    records = [
        _record(hook, state if survey.needs_trust(hook) else "user") for hook in survey.hooks
    ]
    if as_json:
        click.echo(json.dumps(records, indent=2))
        return 0
    if not records:
        click.echo("No hooks. `cake init --hooks` writes an example.")
    heading = None
    for record in records:
        if heading != (heading := f"{record['source']} ({record['trust']})"):
            click.echo(one_line(heading))
        where = "sandboxed" if record["sandboxed"] else "outside the sandbox"
        failure = "fails closed" if record["fail_closed"] else "fails open"
        when = one_line(f"{record['event']} {record['matcher']}")
        click.echo(f"  {when}: {where}, {record['timeout']:g} s, {failure}")
        click.echo(f"    {one_line(record['command'])}")
    if any(record["trust"] in ("untrusted", "changed") for record in records):
        say("cake: review and approve this project with `cake trust`")
    return 0


def _record(hook: Hook, trust: str) -> dict[str, Any]:
    return {
        "event": hook.event,
        "matcher": "|".join(hook.matcher) or "*",
        "command": hook.command_line,
        "source": str(hook.source),
        "trust": trust,
        "sandboxed": hook.sandboxed,
        "timeout": hook.timeout,
        "fail_closed": hook.fail_closed,
    }
