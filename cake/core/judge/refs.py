"""Tells without git whether the branch, or its distance from its upstream, may have changed.

It takes the status of a few files, so it needs no watcher, and reads nothing that a model wrote.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cake.config.project import Project
from cake.core.changes.roots import Layer
from cake.core.control_files.layout import named_git_dir, way_to_git_dir
from cake.core.entries import CLOCK_TICK_NS, FileStamp, file_stamp

LARGE_INDEX_BYTES = 100_000
"""About a thousand files. Among fewer, git takes no longer than any other command."""
_OWN = ("HEAD", "commondir", "config.worktree", "reftable/tables.list")
_SHARED = ("config", "packed-refs", "shallow", "reftable/tables.list")


class RefStamps(NamedTuple):
    stamps: dict[str, FileStamp | None]
    """None for a file that is missing."""
    is_large: bool

    def hold(self) -> bool:
        return all(
            file_stamp(path, follow=True) == stamp if stamp else not os.access(path, os.F_OK)
            for path, stamp in self.stamps.items()
        )


def stamp_refs(
    project: Project,
    layers: Sequence[Layer],
    settings_copies: Sequence[Path],
    names: Sequence[str],
    since: int,
) -> RefStamps | None:
    """For the refs with these short names. None unless all is as it was at the time `since`."""
    own, shared = way_to_git_dir(project.root).end, named_git_dir(project.root)
    below_root = (project.cwd, *project.cwd.parents)[: -len(project.root.parts)]
    nested = _with_staged([folder / ".git" for folder in below_root], layers)
    if any(map(os.path.lexists, nested)) or not os.path.isfile(own / "HEAD"):
        return None  # Git has read another repository than the project's.
    files = [project.root / ".git/HEAD", *(own / name for name in _OWN), *settings_copies]
    files += [shared / name for name in _SHARED]
    files += [shared / "refs" / kind / name for kind in ("heads", "remotes") for name in names]
    paths = {_nearest(path) for path in (*nested, *_with_staged(files, layers))}
    stamps = {path: file_stamp(path, follow=True) for path in paths}
    if any(stamp and stamp[2] > since - CLOCK_TICK_NS for stamp in stamps.values()):
        return None
    try:
        return RefStamps(stamps, os.path.getsize(own / "index") > LARGE_INDEX_BYTES)
    except OSError:
        return RefStamps(stamps, False)


def _with_staged(paths: Sequence[Path], layers: Sequence[Layer]) -> list[Path]:
    staged = [
        layer.in_upper(path)
        for layer in layers
        for path in paths
        if path.is_relative_to(layer.lower)
    ]
    return [*paths, *staged]


def _nearest(path: Path) -> str:
    """For a missing file, the first name on the way to it that is no folder."""
    while not os.path.isdir(path.parent):
        path = path.parent
    return str(path)
