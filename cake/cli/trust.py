"""`cake trust`: shows what a project's files would do, and records the approval."""

import sys
from pathlib import Path

import click

from cake.cli.terminal import confirm
from cake.config.options import Options
from cake.config.project import find_project
from cake.core.trust import record as approvals
from cake.core.trust.scan import TrustScan
from cake.errors import SetupError
from cake.presentation.trust import review
from cake.text import one_line


@click.command("trust")
@click.option("-y", "--yes", is_flag=True, help="Approve without asking.")
@click.option("--check", is_flag=True, help="Only show; exit 3 if approval is needed.")
@click.option("--revoke", is_flag=True, help="Withdraw every approval for this project.")
@click.option(
    "--toolbox",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    multiple=True,
    help="Also review this toolbox folder.",
)
def trust_command(yes: bool, check: bool, revoke: bool, toolbox: tuple[Path, ...]) -> int:
    """Review and approve this project's .cake folder.

    On a terminal it asks first. In a script, running it is the approval.
    """
    if yes + check + revoke > 1 or (revoke and toolbox):
        raise SetupError("give one of --yes, --check and --revoke; --revoke takes no --toolbox")
    project = find_project()
    root = one_line(str(project.root))
    if revoke:
        revoked = approvals.revoke(project)
        click.echo(f"{root} is no longer trusted." if revoked else f"{root} was not trusted.")
        return 0
    survey = TrustScan(project, Options(toolbox=toolbox))
    changes = approvals.pending_changes(survey.covered)
    if not changes and not survey.covered.entries:
        click.echo(f"{root} has nothing that needs trust.")
        return 0
    click.echo(review(survey, changes))
    if not changes:
        click.echo(f"{root} is trusted, and nothing has changed.")
        return 0
    if check or (not yes and sys.stdin.isatty() and not confirm(f"Trust {root}?")):
        raise SetupError(f"{root} is not trusted")
    approvals.approve(survey.covered, changes)
    click.echo(f"{root} is trusted until one of these files changes.")
    return 0
