"""Which of git's settings and hooks a session gets a version of its own of, as plain data."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cake.config.paths import data_dir, trace
from cake.core.control_files.rules import MAX_BYTES
from cake.core.control_files.settings import SETTINGS_FILES
from cake.core.sandbox.paths import inside

_MAX_FILES = 500


class CopyPlan(NamedTuple):
    folder: Path
    """Holds the session's copies."""
    mode: str
    settings: Sequence[Path]
    """Each is covered by a link to its copy, which git can lock and replace."""
    hook_folders: Sequence[Path]
    """Each is covered by its copy."""
    hook_files: Sequence[Path]
    """Git could not replace a file under a mount, so these are lent to it and then taken back."""
    staged_hooks: Sequence[Path]
    """The same in an overlay, where they can simply be written, since apply withholds them."""
    covered_files: Sequence[Path] = ()
    """The `hook_files` that are covered by a read-only copy whenever they are not lent."""

    @property
    def copies(self) -> dict[Path, Path]:
        """The folder for each covered path."""
        covered = (*self.settings, *self.hook_folders, *self.covered_files)
        return {path: self.folder / str(number) for number, path in enumerate(covered)}

    def for_docker(self) -> "CopyPlan":
        """An engine follows a link that it is to mount, and renews no mount in a container."""
        return self._replace(settings=(), hook_files=(), covered_files=())

    def without_mounts(self) -> "CopyPlan":
        hooks = [*self.hook_files, *self.hook_folders]
        return self._replace(settings=(), hook_folders=(), hook_files=hooks, covered_files=())


def plan_copies(
    mode: str,
    control: Sequence[Path],
    hooks: Sequence[Path],
    closed: Sequence[Path],
    git_dirs: Sequence[Path],
) -> CopyPlan:
    """`hooks` are the paths that git would run. Nothing at or around a `closed` one is copied."""
    free = {
        path
        for path in control
        if not (trace(path).links or inside(path, closed))
        and not any(other.is_relative_to(path) for other in closed)
    }
    settings = [folder / name for folder in git_dirs for name in SETTINGS_FILES]
    places = sorted(path for path in free.intersection(hooks) if _is_small(path))
    files = [path for path in places if not os.path.isdir(path) and not inside(path, git_dirs)]
    return CopyPlan(
        trace(data_dir()).end / "git" / "copies" / os.urandom(8).hex(),
        mode,
        [path for path in settings if path in free and os.path.isfile(path) and _is_small(path)],
        list(filter(os.path.isdir, places)),
        files if mode == "bind" else (),
        () if mode == "bind" else files,
        list(filter(os.path.isfile, files)) if mode == "bind" else (),
    )


def _is_small(place: Path) -> bool:
    paths = [place]
    for path in paths:
        if os.path.islink(path) or not os.path.exists(path):
            continue
        if len(paths) > _MAX_FILES or not os.access(path, os.R_OK):
            return False
        if os.path.isdir(path):
            paths += path.iterdir()
        elif not os.path.isfile(path) or os.path.getsize(path) > MAX_BYTES:
            return False
    return True
