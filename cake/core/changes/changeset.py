"""A session's changes as a person thinks of them: files, and moves of branches."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property

from cake.core.changes import overlay, writes
from cake.core.changes.git import files as gitfiles
from cake.core.changes.renames import find_renames
from cake.core.changes.results import Note, State, Status
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Store
from cake.core.changes.store.dependencies import looks_regenerable
from cake.core.changes.store.history import Overlay
from cake.core.changes.store.snapshot import View
from cake.core.changes.store.steps import Step
from cake.core.control_files.rules import ChangedTree, ControlFileRules
from cake.core.entries import Change, ancestors, is_dir, parent, within
from cake.errors import CakeError
from cake.text import some

_SQLITE_SUFFIXES = ("-wal", "-shm", "-journal")


class ChangeSet:
    def __init__(
        self,
        session_id: str,
        state: State,
        roots: Roots,
        changes: list[Change],
        base: View,
        caveats: Sequence[Note] = (),
    ) -> None:
        self.session_id, self.state, self.roots = session_id, state, roots
        self.changes, self.caveats, self.store = changes, caveats, base.store
        self.steps: Sequence[Step] = ()
        """Those that it was made from."""
        self.any_author = False
        self._dependencies: dict[str, bool] = {}
        self.before = base.with_on_top({change.path: change.old for change in changes})
        self.after = base.with_on_top({change.path: change.new for change in changes})

    @staticmethod
    def staged_in(store: Store, session_id: str, staging: Overlay) -> "ChangeSet":
        state: State = "ephemeral" if staging.ephemeral else "staged"
        base = View(store, staging.base, staging.pins)
        return ChangeSet(session_id, state, staging.roots, overlay.staged(store, staging), base)

    @staticmethod
    def made_in(
        store: Store, session_id: str, steps: Sequence[Step], any_author: bool = False
    ) -> "ChangeSet":
        """`steps` are oldest first."""
        every = [write for step in steps for write in writes.not_undone(step)]
        chosen = [write for write in every if any_author or write.author != "other"]
        changes = writes.net_changes(store, chosen, every)
        base, caveats = View(store, steps[0].before, {}), writes.caveats(store, steps)
        made = ChangeSet(session_id, "direct", steps[-1].roots, changes, base, caveats)
        made.steps, made.any_author = steps, any_author
        return made

    @staticmethod
    def of_writes(store: Store, step: Step, chosen: Sequence[writes.StepWrite]) -> "ChangeSet":
        changes = writes.net_changes(store, chosen)
        return ChangeSet("", "direct", step.roots, changes, View(store, step.before, {}))

    @cached_property
    def files(self) -> list[Change]:
        """All but git's own files, and folders that come or go with their contents."""
        parents = {parent(change.path) for change in self.changes}
        return [
            change
            for change in self.changes
            if not (change.is_folder and change.path in parents and not (change.old and change.new))
            and not self._is_gits_own(change)
        ]

    @cached_property
    def renames(self) -> dict[str, str]:
        """The old path of each file that moved within the workspace."""
        files = self.files
        if all(change.old for change in files) or all(change.new for change in files):
            return {}
        return find_renames(
            self.store,
            (
                change
                for change in files
                if within(change.path, self.roots.workspace)
                and ".git" not in self.roots.shown(change.path).casefold().split("/")
                and not self.in_dependency(change.path)
            ),
        )

    def with_renames(self, paths: Collection[str]) -> list[str]:
        """`paths`, the other end of each rename in them, and the folders which that empties."""
        if not paths:
            return []
        tops = set(paths)
        pairs = (pair for pair in self.renames.items() if any(is_under(p, tops) for p in pair))
        ends = {path for pair in pairs for path in pair if not is_under(path, tops)}
        tops |= ends
        in_use = {a for c in self.files if not is_under(c.path, tops) for a in ancestors(c.path)}
        above = {folder for path in ends for folder in ancestors(path)} - in_use
        tops.update(c.path for c in self.changes if c.path in above and not (c.old and c.new))
        return sorted(tops)

    @cached_property
    def git_dirs(self) -> list[str]:
        """The repositories that changed."""
        store, roots = self.store, self.roots
        found: set[str] = set()
        for change in self.changes:
            git_dir = roots.git_dir(change.path)
            if git_dir and git_dir not in found and not gitfiles.is_noise(store, roots, change):
                found.add(git_dir)
        return sorted(found)

    @cached_property
    def rules(self) -> ControlFileRules:
        return control_file_rules(self.store, self.roots, self.changes)

    @cached_property
    def moves(self) -> list[gitfiles.Move]:
        return gitfiles.moves(self.roots, self.changes, self.before, self.after)

    @property
    def count(self) -> int:
        """A repository counts as one path."""
        return len(self.files) + len(self.git_dirs)

    def status(self, change: Change) -> Status:
        _, old, new = change
        if old is None or new is None:
            return "deleted" if old else "added"
        if old.kind != new.kind:
            return "type"
        only_mode = old.mode != new.mode and self.store.same_content(old, new)
        return "mode" if only_mode else "modified"

    def is_dependency(self, folder: str) -> bool:
        """One that the snapshot holds as work stays work, whatever is put in it."""
        if folder not in self._dependencies:
            snapshot = self.before.snapshot
            self._dependencies[folder] = (
                folder in snapshot.dependencies
                or folder in snapshot.left_out
                or (looks_regenerable(self.after.entry, folder) and not self.before.entry(folder))
            )
        return self._dependencies[folder]

    def holds_dependencies(self, folder: str) -> bool:
        """Also if it only looks that way, which is enough to list it in one line."""
        return within(folder, self.roots.workspace) and (
            self.is_dependency(folder) or looks_regenerable(self.before.entry, folder)
        )

    def in_dependency(self, path: str) -> bool:
        return any(map(self.is_dependency, ancestors(path)))

    def _is_gits_own(self, change: Change) -> bool:
        if not self.roots.in_git(change.path):
            return False
        written = change.new is not None and not is_dir(change.new)
        return not (written and self.rules.forbids(change))


def control_file_rules(store: Store, roots: Roots, changes: list[Change]) -> ControlFileRules:
    tree = ChangedTree(store.disk, store.read, changes)
    return ControlFileRules(tree, roots.workspace, roots.paths, roots.git_dirs)


def is_under(path: str, tops: Collection[str]) -> bool:
    """Whether it is at or below one of `tops`, or there are none."""
    return not tops or path in tops or any(folder in tops for folder in ancestors(path))


def under(changes: list[Change], paths: Collection[str]) -> list[Change]:
    tops = set(paths)
    return [change for change in changes if is_under(change.path, tops)]


def database_files(path: str) -> list[str]:
    """The files that SQLite would keep together with this one, the database first."""
    database = re.sub(f"({'|'.join(_SQLITE_SUFFIXES)})$", "", path)
    return [database, *(database + suffix for suffix in _SQLITE_SUFFIXES)]


def require_all(roots: Roots, changes: list[Change], paths: Collection[str]) -> None:
    """A mistyped path must not pass for done."""
    touched = {
        p for change in (changes if paths else ()) for p in (change.path, *ancestors(change.path))
    }
    if missing := [roots.shown(path) for path in paths if path not in touched]:
        raise CakeError(f"nothing was done: there is no change at {some(missing)}")


def with_parents(changes: list[Change], paths: Collection[str]) -> list[Change]:
    """Like `under`, with the changes that make the folders which the others need."""
    chosen = under(changes, paths)
    needed = {above for change in chosen if change.new for above in ancestors(change.path)}
    needed -= {change.path for change in chosen}
    made = [c for c in changes if c.path in needed and is_dir(c.new) and not is_dir(c.old)]
    return sorted(chosen + made)
