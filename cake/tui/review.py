"""`/diff`, `/overlay`, `/apply`, `/discard`, `/undo`, `/redo`, and staged changes on leaving."""

import os
import shlex

from rich.text import Text

from cake.agent.events import Json
from cake.agent.handle import Handle
from cake.core.changes.results import Revision
from cake.errors import CakeError
from cake.text import one_line, plural
from cake.tui.apply_picker import ApplyPicker
from cake.tui.calls import diff_lines
from cake.tui.changes import MAX_DIFF_LINES, items
from cake.tui.chooser import Chooser
from cake.tui.view import View

_MAX_LISTED = 200


class Reviewing:
    def __init__(self, handle: Handle, view: View) -> None:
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
            raise CakeError("nothing is staged; /undo reverts what is already in the project")
        paths = self._paths(argument)
        what = one_line(", ".join(paths), 200) or plural(pending, "staged change")
        chooser = Chooser(
            self._screen, f"Discard {what}? It cannot be undone.", ["Keep", "Discard"]
        )
        if await self._view.choose(chooser):
            await self._revise("discard", paths)

    async def undo(self, argument: str) -> None:
        await self._revise("undo", self._paths(argument))

    async def redo(self, _: str) -> None:
        await self._revise("redo", [])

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
        """Plain paths are as `/overlay` lists them; an `@path` is as it was completed."""
        try:
            words = shlex.split(argument)
        except ValueError as error:
            raise CakeError(f"cannot read those paths ({error}); quote each one whole") from error
        cwd = self._view.status.cwd
        return [os.path.join(cwd, word[1:]) if word.startswith("@") else word for word in words]

    async def _revise(self, action: Revision, paths: list[str]) -> None:
        lines = await self._handle.revise(action, paths, slash=True)
        self._screen.say("\n".join(lines), "success")
