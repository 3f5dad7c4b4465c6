"""`cake trust` and `cake hooks`: what a project's files would run, and its approval."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from cake.cli.flags import FOLDER, json_flag
from cake.cli.terminal import confirm, say
from cake.config.options import Options
from cake.config.project import find_project
from cake.core.control_files import held
from cake.core.sandbox.network.remotes.record import KnownRemotes
from cake.core.trust import record
from cake.core.trust.programs import Hook
from cake.core.trust.scan import TrustScan
from cake.errors import SetupError
from cake.presentation.held import held_review, remotes_review
from cake.presentation.trust import review
from cake.text import one_line


@click.command("trust")
@click.option("-y", "--yes", is_flag=True, help="Approve without asking.")
@click.option("--check", is_flag=True, help="Only show; exit 3 if approval is needed.")
@click.option("--revoke", is_flag=True, help="Withdraw every approval for this project.")
@click.option("--toolbox", type=FOLDER, multiple=True, help="Also review this toolbox folder.")
@click.option("--git", is_flag=True, help="Review git settings and hooks that commands changed.")
def trust_command(
    yes: bool, check: bool, revoke: bool, toolbox: tuple[Path, ...], git: bool
) -> None:
    """Review and approve this project's .cake folder, .mcp.json and .claude/commands.

    On a terminal it asks first. Without one, only --yes approves.
    """
    if yes + check + revoke > 1 or (revoke and toolbox):
        raise SetupError("give one of --yes, --check and --revoke; --revoke takes no --toolbox")
    project = find_project()
    if git:
        _trust_git(project.root, yes=yes, check=check, revoke=revoke)
        return
    root = one_line(str(project.root))
    if revoke:
        revoked = record.revoke(project)
        click.echo(f"{root} is no longer trusted." if revoked else f"{root} was not trusted.")
        return
    scan = TrustScan(project, Options(toolbox=toolbox), to_approve=True)
    changes = record.pending_changes(scan.files)
    if not changes and not scan.files.entries:
        for warning in scan.warnings:
            say(f"cake: warning: {warning}")
        click.echo(f"{root} has nothing that needs trust.")
        return
    click.echo(review(scan, changes))
    if not changes:
        click.echo(f"{root} is trusted, and nothing has changed.")
        return
    if check and not record.pending_changes(TrustScan(project, Options(toolbox=toolbox)).files):
        click.echo(f"cake runs in {root}, and leaves these changes out until you approve them.")
        return
    if check or not (yes or _agrees(f"Trust {root}?", "cake trust")):
        raise SetupError(f"{root} is not trusted")
    record.approve(scan.files, changes)
    click.echo(f"{root} is trusted until one of these files changes.")


def _agrees(question: str, command: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise SetupError(
            f"nothing was approved, since there is no terminal to ask on; add --yes to `{command}`"
        )
    return confirm(question)


def _trust_git(workspace: Path, *, yes: bool, check: bool, revoke: bool) -> None:
    if revoke:
        held.record_path(workspace).unlink(missing_ok=True)
        click.echo("The sandbox has your own git settings and hooks again.")
        return
    changes = held.pending_changes(workspace)
    remotes = KnownRemotes(workspace, [])
    remotes.refresh()
    if pending := remotes.pending():
        click.echo(remotes_review(pending.values()))
        question = "Are these yours, for cake to use with your credentials?"
        if check or not (yes or _agrees(question, "cake trust --git")):
            raise SetupError("these are not confirmed; remove those that are not yours")
        remotes.confirm(pending)
        click.echo("cake uses these with your credentials now.")
    if not changes.names(workspace):
        click.echo("The sandbox has the same git settings and hooks as you.")
        return
    click.echo(held_review(changes, workspace))
    question = "Let your own git obey these, outside the sandbox?"
    if check or not (yes or _agrees(question, "cake trust --git")):
        raise SetupError("these hold in the sandbox only; `cake trust --git --revoke` drops them")
    before = remotes.config.marks.keys()
    held.approve(workspace, changes)
    remotes.refresh()
    shown = {
        value for keys in changes.settings.values() for key in keys.values() for value in key.values
    }
    remotes.confirm(
        {r.mark for r in remotes.config.remotes if r.mark and r.written in shown} - before
    )
    click.echo("Your own git has these now.")


@click.group("hooks")
def hooks_command() -> None:
    """List hooks with their source and trust state."""


@hooks_command.command("list")
@json_flag("Print a JSON array.")
def list_hooks(as_json: bool) -> None:
    """Show every hook in load order. Nothing is run."""
    scan = TrustScan(find_project(), Options())
    for warning in scan.warnings:
        say(f"cake: warning: {warning}")
    state = record.trust_state(scan.files)
    rows = [_hook_row(hook, state if scan.needs_trust(hook) else "user") for hook in scan.hooks]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
        return
    if not rows:
        click.echo("No hooks. `cake init --hooks` writes an example.")
    heading = None
    for row in rows:
        if heading != (heading := f"{row['source']} ({row['trust']})"):
            click.echo(one_line(heading))
        where = "sandboxed" if row["sandboxed"] else "outside the sandbox"
        failure = "fails closed" if row["fail_closed"] else "fails open"
        when = one_line(f"{row['event']} {row['matcher']}")
        click.echo(f"  {when}: {where}, {row['timeout']:g} s, {failure}")
        click.echo(f"    {one_line(row['command'])}")
    if any(row["trust"] in ("untrusted", "changed") for row in rows):
        say("cake: review and approve this project with `cake trust`")


def _hook_row(hook: Hook, trust: str) -> dict[str, Any]:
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
