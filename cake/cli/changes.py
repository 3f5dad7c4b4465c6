"""`cake apply`, `cake discard` and `cake undo`."""

from pathlib import PurePath

import click

from cake.cli.diff import coloured
from cake.cli.selection import SelectingCommand, Selection, any_author_flag
from cake.cli.terminal import confirmer, say
from cake.core.changes.review import Review
from cake.errors import CakeError, SetupError
from cake.presentation import diff as render
from cake.presentation.changes import revise
from cake.text import one_line


@click.command(cls=SelectingCommand)
@click.option("-i", "--interactive", is_flag=True, help="Show each change and ask about it.")
def apply_command(selection: Selection, interactive: bool) -> int:
    """Bring staged changes into the project. If any conflicts with yours, none is applied."""
    if interactive:
        selection = _pick(selection.review(), selection.paths)
        if not selection.paths:
            return _tell(["Nothing was applied."])
    return _tell(revise(selection.review(), "apply", selection.paths))


@click.command(cls=SelectingCommand)
def discard_command(selection: Selection) -> int:
    """Drop staged changes for good."""
    return _tell(revise(selection.review(), "discard", selection.paths))


@click.command(cls=SelectingCommand)
@click.option("--redo", is_flag=True, help="Take back the latest undo.")
@any_author_flag
def undo_command(selection: Selection, redo: bool, any_author: bool) -> int:
    """Revert what the latest prompt or apply changed. Repeat it to go further back."""
    if redo and (selection.paths or any_author):
        raise click.UsageError(
            "--redo takes back a whole undo, so it takes no paths and no --any-author"
        )
    review = selection.review(any_author)
    return _tell(revise(review, "redo" if redo else "undo", selection.paths))


def _tell(lines: list[str]) -> int:
    for line in lines:
        say(line)
    return 0


def _pick(review: Review, paths: list[str]) -> Selection:
    confirm = confirmer()
    if confirm is None:
        raise SetupError("--interactive needs a terminal; name the paths instead, after `--`")
    with review.report(paths) as report:
        summary = report.summary(counts=False) if report else None
        if not (report and summary and summary["state"] == "staged"):
            raise CakeError("there are no staged changes to pick from")
        picked: list[str] = []
        declined: list[str] = []
        for change, described in zip(report.files, summary["files"], strict=True):
            click.echo(coloured(render.one_file(report, change, described)), err=True)
            path = described["path"]
            (picked if confirm(f"Apply {one_line(path)}?") else declined).append(path)
        click.echo(coloured(render.overview(summary)), err=True)
        wholes = [(path, "the commits and other changes in") for path in summary["repositories"]]
        wholes += [(place["path"], "the ignored") for place in summary["ignored"]]
        picked += [path for path, what in wholes if confirm(f"Apply {what} {one_line(path)}?")]
    # A folder stands for everything in it.
    holders = {str(folder) for path in declined for folder in PurePath(path).parents}
    for path in holders.intersection(picked):
        say(f"{one_line(path)} stays staged, since it holds a change that you declined.")
    return Selection(summary["session"], [path for path in picked if path not in holders])
