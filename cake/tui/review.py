"""The commands that show, apply, discard, undo and rewind, and staged changes on leaving."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rich.cells import cell_len, chop_cells
from rich.text import Text

from cake.agent import slash
from cake.agent.events import Json
from cake.agent.handle import Handle
from cake.core.changes.results import Revision
from cake.errors import CakeError
from cake.presentation.changes import folders_above, undo_arguments
from cake.presentation.diff import listed_files
from cake.text import one_line, plural, split_paths
from cake.tui.chooser import Chooser
from cake.tui.screen import Screen, diff_lines, fit, hunk_lines
from cake.tui.view import LiveArea

MAX_DIFF_LINES = 5_000
_STYLES = {"A": "added", "D": "removed"}
_SIDE_BY_SIDE_COLUMNS = 70
_MAX_LISTED = 200


class ChangedPath(NamedTuple):
    """A path that can be applied by itself."""

    path: str
    letter: str
    about: str
    flags: Sequence[str] = ()
    """Why it could run code later."""
    details: Sequence[str] = ()
    has_diff: bool = False
    renamed_from: str | None = None

    @property
    def name(self) -> str:
        return f"{self.renamed_from} -> {self.path}" if self.renamed_from else self.path

    def line(self) -> Text:
        words = f"{self.letter} {self.name}  {self.about}".rstrip()
        if self.flags:
            return Text(one_line(f"{words}  ! {', '.join(self.flags)}"), "warning")
        return Text(one_line(words), _STYLES.get(self.letter, ""))


def items(summary: Json) -> list[ChangedPath]:
    ignored = (
        ChangedPath(place["path"], "I", f"{plural(place['changes'], 'change')} that git ignores")
        for place in summary["ignored"]
    )
    # A rename is one row, and applying its new path takes the old one away too.
    return [*map(_file, listed_files(summary)), *_repositories(summary), *ignored]


def _file(change: Json) -> ChangedPath:
    about = f"+{change['added']} -{change['removed']}"
    if change["binary"] or change["kind"] != "file":
        about = "binary" if change["binary"] else change["kind"]
    if (old := change["old_mode"]) and (new := change["new_mode"]) and old != new:
        about += f", mode {old} to {new}"
    source = change.get("renamed_from")
    letter = "R" if source else change["status"][0].upper()
    has_diff = not change["binary"] and change["kind"] != "folder"
    return ChangedPath(change["path"], letter, about, change["flags"], (), has_diff, source)


def _repositories(summary: Json) -> Iterator[ChangedPath]:
    commits = [f"{commit['id'][:8]} {commit['subject']}" for commit in summary["commits"]]
    for path in summary["repositories"]:
        moves = [
            f"{ref['name']}: {(ref['old'] or 'new')[:8]} to {(ref['new'] or 'deleted')[:8]}"
            for ref in summary["refs"]
            if ref["repository"] == path
        ]
        yield ChangedPath(path, "G", "git's own records", details=moves + commits)
        commits = []


class ApplyPicker(Chooser):
    """Chooses which staged paths to apply, with each one's diff beside it."""

    def __init__(
        self,
        screen: Screen,
        items: Sequence[ChangedPath],
        patch: Callable[[Sequence[str]], Awaitable[str]],
        redraw: Callable[[], None],
    ) -> None:
        super().__init__(screen, "", [item.path for item in items])
        self._items = items
        self._patch = patch
        self._redraw = redraw
        self._left_out: set[int] = set()
        self._diff: list[Text] = []
        self._shown: dict[str, str] = {}
        self._scrolled = 0
        self._loading: asyncio.Task[None] | None = None
        self.hint = "↑↓ move · Space tick · a all · PgUp/PgDn diff · Enter apply · Esc cancel"
        self.chosen.add_done_callback(lambda _: self._loading and self._loading.cancel())
        self.move(0)

    @property
    def everything(self) -> bool:
        return not self._left_out

    @property
    def paths(self) -> list[str]:
        declined = [self._items[row] for row in self._left_out]
        ends = (path for item in declined for path in (item.path, item.renamed_from) if path)
        holders = folders_above(ends)
        ticked = (path for row, path in enumerate(self.rows) if row not in self._left_out)
        return [path for path in ticked if path not in holders]

    async def outdated(self) -> bool:
        """Whether a diff that the user was shown has changed since."""
        return any([await self._patch([path]) != patch for path, patch in self._shown.items()])

    def bind(self) -> None:
        super().bind()
        self.keys.add(" ")(lambda _: self._toggle())
        self.keys.add("a")(lambda _: self._toggle_all())

    def _toggle(self) -> None:
        path = self.rows[self.index]
        inside = {row for row, other in enumerate(self.rows) if f"{other}/".startswith(f"{path}/")}
        if self.index in self._left_out:
            self._left_out -= inside
        else:
            self._left_out |= inside

    def _toggle_all(self) -> None:
        self._left_out = set() if self._left_out else set(range(len(self.rows)))

    def move(self, rows: int) -> None:
        super().move(rows)
        self._diff, self._scrolled = [], 0
        if self._loading:
            self._loading.cancel()
        self._loading = asyncio.create_task(self._load(self._items[self.index]))

    def turn_page(self, pages: int) -> None:
        self._scrolled = max(self._scrolled + pages * (self._diff_rows - 1), 0)

    async def _load(self, item: ChangedPath) -> None:
        lines = [item.line(), *(Text(one_line(detail)) for detail in item.details)]
        try:
            patch = await self._patch([item.path]) if item.has_diff else ""
            if patch:
                self._shown[item.path] = patch
            lines += hunk_lines(patch, MAX_DIFF_LINES)
        except CakeError as error:
            lines.append(Text(one_line(str(error)), "error"))
        self._diff = lines
        self._redraw()

    def label(self, row: int, width: int) -> str:
        item = self._items[row]
        name, room = one_line(item.name), max(width - 7, 2)
        if cell_len(name) > room:
            name = "…" + chop_cells(name[::-1], room - 1)[0][::-1]
        box = " " if row in self._left_out else "x"
        return f"[{box}] {item.letter}{'!' if item.flags else ' '} {name}"

    def lines(self) -> list[Text]:
        ticked = len(self.rows) - len(self._left_out)
        self.title = f"Apply {ticked:,} of {plural(len(self.rows), 'staged path')}"
        return super().lines()

    @property
    def _beside(self) -> bool:
        return self.screen.width >= _SIDE_BY_SIDE_COLUMNS

    @property
    def _diff_rows(self) -> int:
        return self.page if self._beside else max(self.page - 5, 2)

    def body(self) -> list[Text]:
        width = self.screen.width
        if not self._beside:
            return [*self.listing(width, 4), *self._diff_page(width)]
        left = min(max(len(item.name) for item in self._items) + 10, width * 2 // 5)
        pairs = zip_longest(
            self.listing(left, self.page), self._diff_page(width - left - 3), fillvalue=Text()
        )
        return [Text.assemble(fit(a, left, pad=True), (" │ ", "muted"), b) for a, b in pairs]

    def _diff_page(self, width: int) -> list[Text]:
        """Long lines are folded, never cut: their ends are applied too."""
        rows, wanted = list[Text](), self._scrolled + self._diff_rows
        for line in self._diff:
            pieces = chop_cells(line.plain[: (wanted + 1) * width], width) or [""]
            rows += [Text(piece, line.style) for piece in pieces]
            if len(rows) > wanted:
                return [*rows[self._scrolled : wanted - 1], Text("… PgDn for more", "muted")]
        self._scrolled = max(len(rows) - self._diff_rows, 0)
        return rows[self._scrolled :]


class ReviewCommands:
    def __init__(self, handle: Handle, view: LiveArea) -> None:
        self._handle = handle
        self._view = view
        self._screen = view.screen

    async def overlay(self, _: str) -> None:
        self._list(await self._handle.changes())

    def _list(self, summary: Json) -> None:
        found = items(summary)
        heading = {"staged": "Staged, not yet in the project", "ephemeral": "Not kept"}
        self._screen.say(heading.get(summary["state"], "Changed") + ":" if found else "No changes.")
        for item in found[:_MAX_LISTED]:
            self._screen.show(self._screen.wrap(item.line(), Text("  ")))
            self._screen.show(Text(f"    {one_line(line)}", "muted") for line in item.details)
        if found[_MAX_LISTED:]:
            self._screen.say(f"  and {len(found) - _MAX_LISTED:,} more")
        for note in summary["notes"]:
            self._screen.say(note, "warning")

    async def diff(self, argument: str) -> None:
        wanted = paths = self._paths(argument)
        if not paths:
            self._list(summary := await self._handle.changes())
            # Encoding a large binary file takes seconds, and none of it would be shown.
            if any(file["binary"] for file in summary["files"]):
                wanted = [item.path for item in items(summary) if item.has_diff][:MAX_DIFF_LINES]
                if not wanted:
                    return
        lines = diff_lines(await self._handle.patch(wanted), MAX_DIFF_LINES)
        self._screen.gap()
        self._screen.show(lines)
        if len(lines) > MAX_DIFF_LINES:
            self._screen.say("/diff PATH shows one path, and `cake diff` in a shell shows all.")
        elif paths and not lines:
            self._screen.say("No changes there. Paths start at the top of the project.")

    async def apply(self, argument: str) -> None:
        if paths := self._paths(argument):
            await self._revise("apply", paths)
            return
        summary = await self._handle.changes()
        if summary["state"] != "staged" or not (found := items(summary)):
            raise CakeError("nothing is staged; only --sandbox-mode overlay stages changes")
        picker = ApplyPicker(self._screen, found, self._handle.patch, self._view.app.invalidate)
        if await self._view.choose(picker) is None or not picker.paths:
            self._screen.say("Nothing was applied.")
            return
        now = await self._handle.changes()
        if any(now[key] != summary[key] for key in ("files", "refs")) or await picker.outdated():
            raise CakeError("a background process changed the staged files; /apply again")
        await self._revise("apply", [] if picker.everything else picker.paths)

    async def discard(self, argument: str) -> None:
        if not (pending := self._view.status.pending_changes):
            raise CakeError(slash.NOTHING_TO_DISCARD)
        paths = self._paths(argument)
        chooser = Chooser(self._screen, slash.discard_question(pending, paths), ["Keep", "Discard"])
        if await self._view.choose(chooser):
            await self._revise("discard", paths)

    async def undo(self, argument: str) -> None:
        words, commands = undo_arguments(split_paths(argument))
        await self._revise("undo", slash.resolved_paths(words, self._view.status.cwd), commands)

    async def redo(self, argument: str) -> None:
        await self._revise("redo", self._paths(argument))

    async def rewind(self, _: str) -> None:
        if not (moments := await self._handle.moments()):
            raise CakeError(slash.NO_MOMENT)
        rows = [
            one_line(f"{'> ' if each.is_prompt else '    '}{each.text}", 300) for each in moments
        ]
        chooser = Chooser(self._screen, "Go back to just before", rows, len(rows) - 1)
        if (row := await self._view.choose(chooser)) is None:
            return
        moment = moments[row]
        ways = {"Conversation only": (False, True)}
        if moment.calls:
            ways = {"Files and conversation": (True, True), "Files only": (True, False)} | ways
        since = plural(moment.calls, "writing call") if moment.calls else "no call to take back"
        title = f'Rewind to before "{one_line(moment.text, 60)}" ({since})'
        if (way := await self._view.choose(Chooser(self._screen, title, list(ways)))) is None:
            return
        files, conversation = list(ways.values())[way]
        if lines := await self._handle.rewind(moment.id, files=files, conversation=conversation):
            self._screen.say("\n".join(lines), "success")
        if conversation and moment.is_prompt:
            self._view.composer.give_back([moment.text])

    async def before_leaving(self) -> bool:
        """Whether the user still wants to leave."""
        status = await self._handle.status()
        if not status.pending_changes or status.walls["mode"] != "overlay":
            return True
        title = f"{plural(status.pending_changes, 'staged change')} not yet in the project"
        rows = ["Keep for later", "Apply", "Discard"]
        choice = await self._view.choose(Chooser(self._screen, title, rows))
        if choice == 0:
            name = status.session_id[:8]
            self._screen.say(f"Kept. Next: cake diff {name}, cake apply {name}")
        elif choice is not None:
            await self._revise("apply" if choice == 1 else "discard", [])
        return choice is not None

    def _paths(self, argument: str) -> list[str]:
        return slash.resolved_paths(split_paths(argument), self._view.status.cwd)

    async def _revise(
        self, action: Revision, paths: list[str], commands: int | None = None
    ) -> None:
        lines = await self._handle.revise(action, paths, slash=True, commands=commands)
        self._screen.say("\n".join(lines), "success")
