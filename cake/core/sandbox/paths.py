"""Compares and reads paths on the host without trusting a link that the model could have made."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from cake.config.paths import ResolvedPath


def planted_link(path: ResolvedPath, writable: Sequence[Path]) -> Path | None:
    """A link on the way that lies in a writable folder, so leads wherever an earlier run wanted."""
    return next((link for link in path.links if inside(link, writable)), None)


def is_exposed(path: ResolvedPath, writable: Sequence[Path]) -> bool:
    """Whether a command can write what it leads to, or make it lead elsewhere."""
    return inside(path.end, writable) or planted_link(path, writable) is not None


def inside(path: Path, folders: Iterable[Path]) -> bool:
    """Whether `path` is one of `folders` or lies in one."""
    text = f"{path}/"
    return any(text.startswith(f"{folder}".rstrip("/") + "/") for folder in folders)


def outermost(paths: Iterable[Path]) -> list[Path]:
    kept: list[Path] = []
    for path in sorted(set(paths), key=lambda path: path.parts):
        if not inside(path, kept[-1:]):
            kept.append(path)
    return kept


def read_small(path: Path | str, limit: int = 1 << 20) -> bytes:
    """The start of a file that the model could have made. Nothing for a link, pipe or device."""
    careful = os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | careful)) as file:
            return file.read(limit) or b""
    except (OSError, ValueError):
        return b""
