"""Knows which read-only mounts over control files still stand."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cake.core.disk import READ

_MAX_HELD = 200


class ReadOnlyMounts:
    """Tracks which mounts still stand: replacing a path from outside removes its mount."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.inodes = {path: _inode(path) for path in paths}
        self.to_renew: set[Path] = set()
        self._held: dict[Path, int] = {}
        self.unbroken = set(filter(self._hold, list(self.inodes)[:_MAX_HELD]))
        """No command can have written these."""

    def update(self, *, suspect: bool) -> None:
        for path, inode in self.inodes.items():
            if (now := _inode(path)) != inode:
                self.inodes[path] = now
                self.to_renew.add(path)
                # A running process may have opened it for writing while its mount was gone.
                if suspect or path not in self.unbroken or not self._hold(path):
                    self.unbroken.discard(path)

    def renewed(self, *, worked: bool) -> None:
        self.unbroken -= set() if worked else self.to_renew
        self.to_renew = set()

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])

    def __getstate__(self) -> object:
        return self.__dict__ | {"_held": {}}

    def _hold(self, path: Path) -> bool:
        """While it is open, no replacement can be given the same inode number and pass for it."""
        if path in self._held:
            os.close(self._held.pop(path))
        with suppress(OSError):
            self._held[path] = os.open(path, READ)
            return os.fstat(self._held[path]).st_ino == self.inodes[path]
        return False


def _inode(path: Path) -> int | None:
    try:
        return os.lstat(path).st_ino
    except OSError:
        return None
