"""Follows a path one step at a time, to learn which links decide where it ends."""

import os
from pathlib import Path
from typing import NamedTuple

_MAX_LINKS = 40


class ResolvedPath(NamedTuple):
    end: Path
    """Where the path leads. It may not exist."""
    links: dict[Path, str]
    """Each link on the way, with its target as written."""


def trace(path: Path) -> ResolvedPath:
    links: dict[Path, str] = {}
    here, ahead, followed = "/", list(reversed(path.absolute().parts[1:])), 0
    while ahead:
        step = os.path.normpath(os.path.join(here, ahead.pop()))
        target = _target(step) if followed < _MAX_LINKS else None
        if target is None:
            here = step
        else:
            followed += 1
            links[Path(step)] = target
            ahead += reversed(target.split("/"))
            here = "/" if target.startswith("/") else here
    return ResolvedPath(Path(here), links)


def _target(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None
