"""What a model is told about its own writing calls, and the tool that takes them back."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Protocol

from pydantic import Field

from cake.core.changes.results import CallAccount, PathStatus, Revised, fold_paths
from cake.core.gate.tool import CallContext, Output
from cake.core.sandbox.interface import Sandbox
from cake.errors import CakeError, ToolError
from cake.text import one_line, plural, some
from cake.tools.arguments import Arguments, TypedTool
from cake.tools.seen import Rewrite, SeenContent, Sightings, load

_MAX_ROWS = 6
_MAX_PATH_CHARS = 100
_WHY_LEFT = {
    "maybe_the_users": "the user may have written them",
    "conflict": "they were changed by someone else",
    "open": "a program has them open",
    "withheld": "git or cake would obey them",
    "lost": "no copy was kept",
    "changed_meanwhile": "they were changed by someone else",
}


class OwnCalls(Protocol):
    """The writing calls of the running prompt."""

    async def report(
        self, call_id: str, paths: Collection[str]
    ) -> tuple[CallAccount, list[Rewrite]]:
        """What a call that has just ended changed, with the content of those of `paths`."""

    async def take_back(self, caller: str, steps: int) -> tuple[Revised, bool]:
        """What was done, and whether that ended background processes."""


def account_notes(account: CallAccount, *, can_undo: bool) -> list[str]:
    """At most two notes for the end of a command's result."""
    doubted = set(account.uncertain)
    lists = {
        "added": [path for path in account.added if path not in doubted],
        "modified": [path for path in account.modified if path not in doubted],
        "deleted": [path for path in account.deleted if path not in doubted],
        "renamed": [f"{old} to {new}" for old, new in account.renamed],
        "git moved": account.refs,
        "by this command or by the user:": account.uncertain,
    }
    parts = [
        f"{verb} {_listed(paths, fold=verb != 'renamed')}" for verb, paths in lists.items() if paths
    ]
    notes = [f"Changed: {'; '.join(parts)}"] if parts else []
    if account.uncommitted:
        hint = ". If that was a mistake, Undo takes this call back" if can_undo else ""
        notes.append(f"Deleted, and in no commit: {_listed(account.uncommitted)}{hint}")
    return notes


def _listed(paths: Sequence[str], *, fold: bool = True) -> str:
    rows = fold_paths(paths, _MAX_ROWS) if fold else [(path, 1) for path in paths]
    rows.sort(key=lambda row: (-row[1], not row[0].endswith("/")))
    named = [
        one_line(path, _MAX_PATH_CHARS) + (f" ({plural(count, 'file')})" if count > 1 else "")
        for path, count in rows[:_MAX_ROWS]
    ]
    more = sum(count for _, count in rows[_MAX_ROWS:])
    return ", ".join(named) + (f" and {more:,} more" if more else "")


class UndoArgs(Arguments):
    steps: int = Field(default=1, description="How many calls; default 1.", ge=1)


class UndoTool(TypedTool[UndoArgs]):
    name = "Undo"
    description = "Take back your latest calls that changed files in this task, Bash included."
    arguments = UndoArgs
    category = "fs_write"

    def __init__(self, sandbox: Sandbox, calls: OwnCalls, content: SeenContent) -> None:
        self._sandbox = sandbox
        self._calls = calls
        self._content = content

    def describe(self, args: UndoArgs) -> str:
        return plural(args.steps, "call")

    async def run(self, args: UndoArgs, call: CallContext) -> Output:
        before = {path: await self._digest(path) for path in call.seen}
        try:
            done, ended_processes = await self._calls.take_back(call.caller, args.steps)
        except CakeError as error:
            raise ToolError(str(error)) from error
        # Whatever the model was up to date with, it is up to date with now.
        seen: Sightings = {}
        for path in (path for path, digest in call.seen.items() if before[path] == digest):
            if (digest := await self._digest(path)) != before[path]:
                seen[path] = digest
        lines = [f'Took back "{done.attempt.label}": {_outcome(done.paths)}.']
        left = [note for note in (*done.left, *done.notes) if note["kind"] in _WHY_LEFT]
        for note in left:
            paths = some(note["paths"], note["total"])
            lines.append(f"Left as they are, since {_WHY_LEFT[note['kind']]}: {paths}")
        if ended_processes:
            lines.append("Background processes have ended; start them again if you need them.")
        summary = plural(sum(row.files for row in done.paths), "path")
        summary += ", some left" if left else ""
        return Output("\n".join(lines), summary, is_error=bool(left and not done.paths), seen=seen)

    async def _digest(self, path: str) -> str | None:
        with suppress(OSError):
            now = await load(self._sandbox, path)
            self._content.keep(now.data)
            return now.digest
        return None


def _outcome(rows: Sequence[PathStatus]) -> str:
    verbs = {"added": "brought back", "deleted": "removed", "renamed": "moved back"}
    lists: dict[str, list[str]] = {}
    for row in rows:
        lists.setdefault(verbs.get(row.status, "restored"), []).append(row.path)
    return "; ".join(f"{verb} {_listed(paths)}" for verb, paths in lists.items()) or "no change"
