"""The `[SESSION] [-- PATH...]` that diff, apply, discard and undo share."""

import os
from typing import NamedTuple

import click

from cake.cli.terminal import say
from cake.config.project import find_project
from cake.core.changes.review import Review
from cake.core.changes.store.history import ChangeHistory, workspace_of
from cake.errors import SetupError

any_author_flag = click.option(
    "--any-author", is_flag=True, help="Include what changed while no command of the run ran."
)


class Selection(NamedTuple):
    session: str | None
    paths: list[str]

    def review(self, any_author: bool = False) -> Review:
        project = find_project()
        if self.session is not None and not any(
            known.id.startswith(self.session) for known in ChangeHistory(project.key).sessions()
        ):
            if elsewhere := workspace_of(self.session):
                raise SetupError(f"session {self.session} ran in {elsewhere}; run cake from there")
            advice = (
                f"to name a path, put `--` before it: `-- {self.session}`"
                if os.path.lexists(self.session)
                else "see `cake sessions list`"
            )
            raise SetupError(f"no session {self.session!r} has changes in {project.root}; {advice}")
        return Review(project, self.session, progress=say, any_author=any_author)


class SelectingCommand(click.Command):
    """Gives its function a `selection`. Click alone cannot tell a session from a path."""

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
