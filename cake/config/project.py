"""Finds the project that a directory belongs to."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from cake.errors import SetupError

_ROOT_MARKERS = (".git", ".hg", ".svn", ".bzr", ".pijul", ".jj", ".fslckout", "_FOSSIL_")


class Project(NamedTuple):
    cwd: Path
    """Where commands start."""
    root: Path
    """The workspace: the version-control root above `cwd`, or `cwd` itself."""
    origin: Path | None = None
    """Under `--worktree`, the root of the checkout that cake made this one from."""

    @property
    def key(self) -> str:
        """A file name for what cake keeps per project."""
        return hashlib.sha256(os.fsencode(self.root)).hexdigest()[:24]

    @property
    def cake_dir(self) -> Path:
        """The `.cake/` in force, which may not exist: the working directory's, else the root's."""
        here = self.cwd / ".cake"
        return here if os.path.lexists(here) else self.root / ".cake"


def find_project(cwd: Path | None = None) -> Project:
    cwd = (cwd or Path.cwd()).resolve()
    if not cwd.is_dir():
        raise SetupError(f"{cwd} is not a folder")
    home = Path.home().resolve()
    for folder in (cwd, *cwd.parents):
        # A dotfiles repository must not turn the whole home directory into the workspace.
        if home.is_relative_to(folder):
            break
        if any(os.path.lexists(folder / marker) for marker in _ROOT_MARKERS):
            return Project(cwd, folder)
        # CVS marks every directory, so its root is the highest one.
        if (folder / "CVS/Root").is_file() and not (folder.parent / "CVS/Root").is_file():
            return Project(cwd, folder)
    return Project(cwd, cwd)
