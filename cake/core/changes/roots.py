"""The places that a run can write, and what a path inside them means."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cake.core.control_files.rules import is_control_file
from cake.core.entries import within


class Roots(NamedTuple):
    paths: tuple[str, ...]
    """None lies inside another."""
    workspace: str
    git_dirs: tuple[str, ...]
    """The roots that are git directories, whatever they are called."""

    @staticmethod
    def of(workspace: os.PathLike[str], given: Iterable[os.PathLike[str]]) -> "Roots":
        real = list(dict.fromkeys(os.path.realpath(path) for path in given))
        outer = [p for p in real if not any(p != other and within(p, other) for other in real)]
        marks = ("HEAD", "objects", "refs")
        git_dirs = [
            path
            for path in real
            if path != str(workspace) and all(os.path.lexists(f"{path}/{m}") for m in marks)
        ]
        return Roots(tuple(outer), str(workspace), tuple(git_dirs))

    def shown(self, path: str) -> str:
        """Relative to the workspace if it is inside it."""
        return "." if path == self.workspace else path.removeprefix(self.workspace + "/")

    def git_dir(self, path: str) -> str | None:
        """The outermost git directory that `path` is inside."""
        for git_dir in self.git_dirs:
            if path.startswith(git_dir + "/"):
                return git_dir
        found = path.find("/.git/", len(self.workspace) if within(path, self.workspace) else 0)
        return None if found < 0 else path[: found + len("/.git")]

    def in_git(self, path: str) -> str | None:
        """The part of `path` after its git directory."""
        git_dir = self.git_dir(path)
        return git_dir and path[len(git_dir) + 1 :]

    def is_control(self, path: str) -> bool:
        inner = self.in_git(path)
        return is_control_file(f".git/{inner}" if inner else self.shown(path))


class Layer(NamedTuple):
    """One overlayfs mount, placed over `lower` with the `userxattr` option."""

    lower: Path
    upper: Path
    work: Path

    def in_upper(self, path: Path) -> Path:
        """Where a write to `path`, which lies in `lower`, is staged."""
        return self.upper / path.relative_to(self.lower)
