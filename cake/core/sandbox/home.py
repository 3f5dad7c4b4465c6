"""Keeps the settings that commands leave in the private home from steering a later session."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import filter as matching
from pathlib import Path

from cake.core.disk import Disk
from cake.core.entries import is_dir
from cake.core.sandbox.defaults import defaults
from cake.errors import SandboxError, explained


@contextmanager
def fresh_home(store: Path, *, keep: bool) -> Iterator[None]:
    """Removes the start-up files in `store`, unless this session or another is using them."""
    action = f"remove the start-up files in {store}"
    with explained(action, SandboxError), Disk() as disk:
        lock = disk.open_folder(str(store))
    try:
        with explained(action, SandboxError):
            if not keep:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove_startup_files(str(store))
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield
    finally:
        os.close(lock)


def _remove_startup_files(store: str) -> None:
    with Disk() as disk:
        for name, entry in disk.listing(store).items():
            if name.startswith(".") and not is_dir(entry):
                disk.unlink(f"{store}/{name}")
        for pattern in defaults("environment")["startup_files"]:
            _remove(disk, store, *pattern.split("/"))


def _remove(disk: Disk, folder: str, pattern: str, *rest: str) -> None:
    entries = disk.listing(folder)
    for name in matching(entries, pattern):
        if rest and is_dir(entries[name]):
            _remove(disk, f"{folder}/{name}", *rest)
        elif not rest or stat.S_ISLNK(entries[name].mode):  # A link could lead to such a file.
            disk.remove_tree(f"{folder}/{name}")
