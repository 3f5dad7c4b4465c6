"""The folders behind a warm cache's overlay: one hides parts of it, and one takes the writes."""

import fcntl
import itertools
import os
import stat
from contextlib import suppress


def take_slot(store: str) -> tuple[str, int]:
    """A folder for upper layers that no running session uses, and the descriptor that holds it.

    Two overlays must never share an upper layer.
    """
    for number in itertools.count():
        os.makedirs(slot := f"{store}/{number}", 0o700, exist_ok=True)
        lock = os.open(f"{slot}/lock", os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
        else:
            break
    return slot, lock


def make_whiteouts(folder: str, omitted: list[str]) -> None:
    """As a layer above a cache, `folder` then makes those paths absent."""
    os.makedirs(folder, exist_ok=True)
    for name in sorted(omitted):
        with suppress(FileExistsError, NotADirectoryError):  # It, or a folder above, is omitted.
            os.makedirs(os.path.dirname(path := f"{folder}/{name}"), exist_ok=True)
            os.mknod(path, stat.S_IFCHR)


def unlock(work: str) -> None:
    """The kernel closes the folders that a mount makes here, and the user could not delete them."""
    for name in ("work", "work/incompat", "work/incompat/volatile"):
        os.chmod(f"{work}/{name}", 0o700)


def make_upper(folder: str) -> tuple[str, str]:
    """The upper and the work folder."""
    upper, work = f"{folder}/upper", f"{folder}/work"
    for path in (upper, work):
        os.makedirs(path, exist_ok=True)
    # A `volatile` mount leaves this mark, and the kernel refuses the next one until it has gone.
    with suppress(OSError):
        os.unlink(f"{work}/work/incompat/volatile/dirty")
        os.rmdir(f"{work}/work/incompat/volatile")
    return upper, work
