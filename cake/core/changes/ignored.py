"""Tells build output from work, by the project's .gitignore files.

Git is not asked, since the tree in question may be staged or past.
"""

import os
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from cake.core.changes.changeset import ChangeSet
from cake.core.changes.git.files import git_dir_of
from cake.core.entries import Change, ancestors, is_dir, within


class Rule(NamedTuple):
    parts: tuple[str, ...]
    negated: bool
    folders_only: bool

    def matches(self, names: list[str], is_folder: bool) -> bool:
        if self.folders_only and not is_folder:
            return False
        # The numbers of names that the parts so far can account for.
        reached = {0}
        for index, part in enumerate(self.parts, 1):
            if part == "**":
                reached = set(range(min(reached) + (index == len(self.parts)), len(names) + 1))
            else:
                reached = {n + 1 for n in reached if n < len(names) and fnmatchcase(names[n], part)}
            if not reached:
                return False
        return len(names) in reached


def parse(data: bytes) -> list[Rule]:
    rules = []
    for line in os.fsdecode(data).removeprefix("\ufeff").split("\n"):
        line = line.rstrip("\r ")
        pattern = line.removeprefix("!").removeprefix("\\").replace("[^", "[!")
        if pattern.strip("/") and not line.startswith("#"):
            anywhere = () if "/" in pattern.rstrip("/") else ("**",)
            parts = (*anywhere, *pattern.strip("/").split("/"))
            rules.append(Rule(parts, line.startswith("!"), pattern.endswith("/")))
    return rules


class Ignored:
    def __init__(self, changes: ChangeSet) -> None:
        self._changes = changes
        self._workspace = changes.roots.workspace
        self._rules: dict[str, list[Rule]] = {}
        self._folders: dict[str, bool] = {}

    def output_in(self, change: Change) -> str | None:
        """The ignored folder that holds the change, or its own path if it is a new ignored file.

        An edit to an ignored file such as `.env` is work, not output.
        """
        path = change.path
        if not path.startswith(self._workspace + "/") or self._changes.roots.in_git(path):
            return None
        folders = [path] if is_dir(change.new or change.old) else []
        for folder in reversed([*folders, *self._folders_above(path)[:-1]]):
            if folder not in self._folders:
                is_dependency = self._changes.is_dependency(folder)
                self._folders[folder] = is_dependency or self._is_ignored(folder, True)
            if self._folders[folder]:
                return None if self._is_tracked(path) else folder
        if change.old is None and self._is_ignored(path, False) and not self._is_tracked(path):
            return path
        return None

    def _folders_above(self, path: str) -> list[str]:
        return [folder for folder in ancestors(path) if within(folder, self._workspace)]

    def _is_ignored(self, path: str, is_folder: bool) -> bool:
        for folder in self._folders_above(path):
            if folder not in self._rules:
                files = [".gitignore"]
                files += [".git/info/exclude"] if folder == self._workspace else []
                texts = (self._changes.after.read(f"{folder}/{name}") for name in files)
                self._rules[folder] = [rule for text in texts for rule in reversed(parse(text))]
            names = path[len(folder) + 1 :].split("/") if self._rules[folder] else []
            for rule in self._rules[folder]:
                if rule.matches(names, is_folder):
                    return not rule.negated
        return False

    def _is_tracked(self, path: str) -> bool:
        return (os.fsencode(self._changes.roots.shown(path)), 0) in self._tracked

    @cached_property
    def _tracked(self) -> set[tuple[bytes, int]]:
        from cake.core.changes.git import index as gitindex

        before, after = self._changes.before, self._changes.after
        path = f"{git_dir_of(before, self._workspace) or self._workspace + '/.git'}/index"
        texts = {view.read(path, gitindex.MAX_INDEX_BYTES) for view in (before, after)}
        return {key for index in map(gitindex.parse, texts) if index for key in index.entries}
