"""`cake diff`."""

import os
import sys
from collections.abc import Iterable

import click

from cake.cli.selection import SelectingCommand, Selection, any_author_flag
from cake.cli.terminal import say
from cake.core.changes.report import Report, empty_summary
from cake.presentation import diff as render


@click.command(cls=SelectingCommand)
@click.option("--stat", is_flag=True, help="Count the lines added and removed in each file.")
@click.option("--name-status", is_flag=True, help="List each path after a letter for its change.")
@click.option("--json", "as_json", is_flag=True, help="Print the changes as one JSON object.")
@click.option("--last", is_flag=True, help="Show only what one `cake undo` would revert.")
@any_author_flag
def diff_command(
    selection: Selection, stat: bool, name_status: bool, as_json: bool, last: bool, any_author: bool
) -> int:
    """Show what a run changed or staged. When piped, the output is a patch for `git apply`."""
    if stat + name_status + as_json > 1:
        raise click.UsageError("choose one of --stat, --name-status and --json")
    with selection.review(any_author).report(selection.paths, last=last) as report:
        if as_json:
            import json

            click.echo(json.dumps(report.summary() if report else empty_summary(), indent=2))
        elif report is None:
            say("No changes.")
        else:
            _show(report, stat, name_status)
    return 0


def _show(report: Report, stat: bool, name_status: bool) -> None:
    summary = report.summary(counts=stat)
    listing = render.stat if stat else render.name_status if name_status else None
    if sys.stdout.isatty():
        body = listing(summary) if listing else render.unified(report, summary)
        # Less quits by itself if the text fits the screen.
        os.environ.setdefault("LESS", "FRX")
        click.echo_via_pager(coloured([*render.overview(summary), *body]))
        return
    if listing:
        click.echo("".join(f"{line.text}\n" for line in listing(summary)), nl=False)
    else:
        sys.stdout.buffer.writelines(report.patch())
        sys.stdout.buffer.flush()
    for line in render.overview(summary):
        say(line.text)


def coloured(lines: Iterable[render.Line]) -> str:
    plain = os.environ.get("NO_COLOR")
    return "\n".join(
        click.style(text, fg=color) if color and not plain else text for text, color in lines
    )
