"""Tells build output from work, by the project's .gitignore files.

Git is not asked, since the tree in question may be staged or past.
"""

import os
from functools import cached_property

from cake.core.changes.changeset import ChangeSet
from cake.core.changes.git import index as gitindex
from cake.core.changes.git.files import git_dir_of
from cake.core.entries import Change, ancestors, is_dir, within
from cake.core.gitignore import IgnoreRules


class Ignored:
    def __init__(self, changes: ChangeSet) -> None:
        self._changes = changes
        self._workspace = changes.roots.workspace
        self._rules: dict[str, IgnoreRules] = {}
        self._folders: dict[str, bool] = {}

    def output_in(self, change: Change) -> str | None:
        """The ignored folder that holds the change, or its own path if it is a new ignored file.

        An edit to an ignored file such as `.env` is work, not output.
        """
        place = self.place_of(change)
        return None if place and self._is_tracked(change.path) else place

    def place_of(self, change: Change) -> str | None:
        """Like `output_in`, without reading the index for files that git tracks all the same."""
        path = change.path
        if not path.startswith(self._workspace + "/") or self._changes.roots.in_git(path):
            return None
        folders = [path] if is_dir(change.new or change.old) else []
        for folder in reversed([*folders, *self._folders_above(path)[:-1]]):
            if folder not in self._folders:
                is_dependency = self._changes.is_dependency(folder)
                self._folders[folder] = is_dependency or self._is_ignored(folder, True)
            if self._folders[folder]:
                return folder
        return path if change.old is None and self._is_ignored(path, False) else None

    def _folders_above(self, path: str) -> list[str]:
        return [folder for folder in ancestors(path) if within(folder, self._workspace)]

    def _is_ignored(self, path: str, is_folder: bool) -> bool:
        rules = None
        for folder in reversed(self._folders_above(path)):
            if folder not in self._rules:
                private = [".git/info/exclude"] if folder == self._workspace else []
                for name in (*private, ".gitignore"):
                    data = self._changes.after.read(f"{folder}/{name}")
                    self._rules[folder] = rules = IgnoreRules(data, folder + "/", rules)
            rules = self._rules[folder]
        return rules is not None and rules.matches(path, is_folder)

    def _is_tracked(self, path: str) -> bool:
        return (os.fsencode(self._changes.roots.shown(path)), 0) in self._tracked

    @cached_property
    def _tracked(self) -> set[tuple[bytes, int]]:
        before, after = self._changes.before, self._changes.after
        path = f"{git_dir_of(before, self._workspace) or self._workspace + '/.git'}/index"
        texts = {view.read(path, gitindex.MAX_INDEX_BYTES) for view in (before, after)}
        return {key for index in map(gitindex.parse, texts) if index for key in index.entries}
