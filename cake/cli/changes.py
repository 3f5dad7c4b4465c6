"""`cake diff`, `cake apply`, `cake discard` and `cake undo`."""

import json
import os
import sys
from collections.abc import Iterable
from typing import NamedTuple

import click

from cake.cli.flags import json_flag
from cake.cli.terminal import coloured, confirmer, say
from cake.config.project import find_project
from cake.core.changes.report import Report
from cake.core.changes.results import Revision
from cake.core.changes.review import Review
from cake.core.changes.store.history import ChangeHistory, workspace_of
from cake.errors import CakeError, SetupError
from cake.presentation import diff as render
from cake.presentation.changes import changes_json, folders_above, revise
from cake.store.sessions import session_named
from cake.text import one_line, plural

any_author_flag = click.option(
    "--any-author", is_flag=True, help="Include what others changed during the prompt."
)


class Selection(NamedTuple):
    session: str | None
    paths: list[str]

    def review(self, **options: bool) -> Review:
        project = find_project()
        session = self.session and (session_named(project, self.session) or self.session)
        if session is not None and not any(
            known.id.startswith(session) for known in ChangeHistory.of(project).sessions()
        ):
            if elsewhere := workspace_of(session):
                raise SetupError(f"session {self.session} ran in {elsewhere}; run cake from there")
            advice = (
                f"to name a path, put `--` before it: `-- {self.session}`"
                if os.path.lexists(session)
                else "see `cake sessions list`"
            )
            raise SetupError(f"no session {self.session!r} has changes in {project.root}; {advice}")
        return Review(project, session, progress=say, **options)

    def revise(self, action: Revision, commands: int | None = None, **options: bool) -> None:
        for line in revise(self.review(**options), action, self.paths, commands=commands):
            say(line)


class SelectingCommand(click.Command):
    """Reads `[SESSION] [-- PATH...]` as `selection`. Click cannot tell a session from a path."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.allow_extra_args = True
        extra = super().parse_args(ctx, args[:cut])
        if len(extra) > 1:
            ctx.fail("name one session at most, and put `--` before paths")
        if "" in (*extra, *args[cut + 1 :]):
            ctx.fail("a session or path is empty; leave it out to mean everything")
        paths = [os.path.abspath(path) for path in args[cut + 1 :]]
        ctx.params["selection"] = Selection(extra[0] if extra else None, paths)
        return []

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[SESSION] [-- PATH...]"]


@click.command(cls=SelectingCommand)
@click.option("--stat", is_flag=True, help="Count the lines added and removed in each file.")
@click.option("--name-status", is_flag=True, help="List each path after a letter for its change.")
@json_flag("Print the changes as one JSON object.")
@click.option("--last", is_flag=True, help="Show only what one `cake undo` would revert.")
@click.option("--undone", is_flag=True, help="Show what the latest undo took.")
@any_author_flag
def diff_command(
    selection: Selection, stat: bool, name_status: bool, as_json: bool, last: bool, **options: bool
) -> None:
    """Show what a run changed or staged. When piped, the output is a patch for `git apply`."""
    if stat + name_status + as_json > 1:
        raise click.UsageError("choose one of --stat, --name-status and --json")
    review = selection.review(**options)
    if as_json:
        click.echo(json.dumps(changes_json(review, selection.paths, last=last), indent=2))
        return
    with review.report(selection.paths, last=last) as report:
        if report is None:
            say("No changes.")
        else:
            _show(report, stat, name_status)


def _show(report: Report, stat: bool, name_status: bool) -> None:
    summary = report.summary(counts=stat)
    listing = render.stat if stat else render.name_status if name_status else None
    if sys.stdout.isatty():
        body = listing(summary) if listing else render.unified(report, summary)
        # Less quits by itself if the text fits the screen.
        os.environ.setdefault("LESS", "FRX")
        click.echo_via_pager(_coloured([*render.overview(summary), *body]))
        return
    if listing:
        click.echo("".join(f"{line.text}\n" for line in listing(summary)), nl=False)
    else:
        sys.stdout.buffer.writelines(report.patch())
        sys.stdout.buffer.flush()
    for line in render.overview(summary):
        say(line.text)


def _coloured(lines: Iterable[render.Line]) -> str:
    return "\n".join(coloured(*line) for line in lines)


@click.command(cls=SelectingCommand)
@click.option("-i", "--interactive", is_flag=True, help="Show each change and ask about it.")
def apply_command(selection: Selection, interactive: bool) -> None:
    """Bring staged changes into the project. If any conflicts with yours, none is applied."""
    if interactive:
        selection = _pick(selection.review(), selection.paths)
        if not selection.paths:
            say("Nothing was applied.")
            return
    selection.revise("apply")


@click.command(cls=SelectingCommand)
@click.option("--attempts", is_flag=True, help="Drop every attempt that did not win.")
def discard_command(selection: Selection, attempts: bool) -> None:
    """Drop staged changes for good."""
    if not attempts:
        selection.revise("discard")
        return
    if selection.session or selection.paths:
        raise click.UsageError("--attempts takes no session and no paths")
    from cake.core.changes.tracker import has_pending  # Slow to load, and rarely needed.

    project = find_project()
    unchosen = [each for each in ChangeHistory.of(project).sessions() if each.is_unchosen_attempt]
    # An attempt that has ended may yet win, for as long as its rivals run.
    if any(each.lock.is_held() for each in unchosen):
        raise CakeError("attempts are still running; wait for them, or interrupt them")
    for each in unchosen:
        if has_pending(project, each.id):
            Review(project, each.id).discard()
        else:
            each.remove()
    say(f"Discarded {plural(len(unchosen), 'attempt')}.")


@click.command(cls=SelectingCommand)
@click.option(
    "--commands",
    type=click.IntRange(min=1),
    metavar="N",
    help="Go back N commands or edits instead of one prompt.",
)
@click.option("--redo", is_flag=True, help="Take back the latest undo, or bring back each PATH.")
@click.option("--skip", is_flag=True, help="Pass over what an earlier undo stopped at or left.")
@any_author_flag
def undo_command(selection: Selection, commands: int | None, redo: bool, **options: bool) -> None:
    """Revert what the latest prompt or apply changed. Repeat it to go further back."""
    if redo and (commands or any(options.values())):
        raise click.UsageError("--redo takes paths, but no --commands, --skip or --any-author")
    selection.revise("redo" if redo else "undo", commands, **options)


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
            if described["renamed_to"]:
                continue
            click.echo(_coloured(render.one_file(report, change, described)), err=True)
            path = described["path"]
            ends = filter(None, [path, described["renamed_from"]])
            (picked if confirm(f"Apply {one_line(path)}?") else declined).extend(ends)
        click.echo(_coloured(render.overview(summary)), err=True)
        wholes = [(path, "the commits and other changes in") for path in summary["repositories"]]
        wholes += [(place["path"], "the ignored") for place in summary["ignored"]]
        picked += [path for path, what in wholes if confirm(f"Apply {what} {one_line(path)}?")]
    holders = folders_above(declined)
    for path in holders.intersection(picked):
        say(f"{one_line(path)} stays staged, since it holds a change that you declined.")
    return Selection(summary["session"], [path for path in picked if path not in holders])
