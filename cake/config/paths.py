"""Where cake keeps things, and where a path leads."""

import os
from pathlib import Path
from typing import NamedTuple

_MAX_LINKS = 40


def config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def config_dir() -> Path:
    return config_home() / "cake"


def data_dir() -> Path:
    """What must last: sessions, overlays, snapshots, trust records."""
    return Path(os.environ.get("CAKE_DATA_DIR") or Path.home() / ".local/share/cake").absolute()


def cache_dir() -> Path:
    """What may be deleted: logs, stored tool output, each project's sandbox home."""
    return Path(os.environ.get("CAKE_DATA_DIR") or Path.home() / ".cache/cake").absolute()


def shipped(name: str) -> Path:
    """A file from rubric/, sandbox/ or hooks/, in a wheel or in a checkout."""
    package = Path(__file__).parent.parent
    bundled = package / "_data"
    return (bundled if bundled.is_dir() else package.parent) / name


class ResolvedPath(NamedTuple):
    end: Path
    """Where the path leads. It may not exist."""
    links: dict[Path, str]
    """Each link on the way, with its target as written."""


def trace(path: Path) -> ResolvedPath:
    """Follows a path one step at a time, to learn which links decide where it ends."""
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
