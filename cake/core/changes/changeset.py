"""A session's changes as a person thinks of them: files, and moves of branches."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Literal

from cake.core.changes import overlay
from cake.core.changes.git import files as gitfiles
from cake.core.changes.results import Note, State
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import Overlay
from cake.core.changes.store.scan import looks_regenerable
from cake.core.changes.store.snapshot import View, compose
from cake.core.changes.store.steps import Step
from cake.core.control_files.rules import ChangedTree, ControlFileRules
from cake.core.entries import Change, ancestors, is_dir, parent

Status = Literal["added", "deleted", "modified", "mode", "type"]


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
        self._dependencies: dict[str, bool] = {}
        self.before = base.under({change.path: change.old for change in changes})
        self.after = base.under({change.path: change.new for change in changes})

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
        changes = compose(store, (step.remaining(any_author) for step in steps))
        caveats: list[Note] = []
        for step in steps:
            caveats += [note for note in step.caveats if note not in caveats]
        base = View(store, steps[0].before, {})
        return ChangeSet(session_id, "direct", steps[-1].roots, changes, base, caveats)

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
        """Whether it is regenerable. One that the snapshot holds is work, whatever is put in it."""
        if folder not in self._dependencies:
            self._dependencies[folder] = folder in self.before.snapshot.left_out or (
                looks_regenerable(self.after.entry, folder) and not self.before.entry(folder)
            )
        return self._dependencies[folder]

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


def under(changes: list[Change], paths: Collection[str]) -> list[Change]:
    """The changes at or below `paths`; all of them if there are no paths."""
    chosen = set(paths)
    return [
        change
        for change in changes
        if not chosen or change.path in chosen or not chosen.isdisjoint(ancestors(change.path))
    ]


def with_parents(changes: list[Change], paths: Collection[str]) -> list[Change]:
    """Like `under`, with the changes that make the folders which the others need."""
    chosen = under(changes, paths)
    needed = {above for change in chosen if change.new for above in ancestors(change.path)}
    needed -= {change.path for change in chosen}
    made = [c for c in changes if c.path in needed and is_dir(c.new) and not is_dir(c.old)]
    return sorted(chosen + made)
