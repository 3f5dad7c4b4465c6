"""What the kernel holds commands to, in case they outrun cake's watch on them."""

import os
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .supervisor import reap


class KillOrder:
    """Makes the kernel end a command before the worker or cake when memory runs out."""

    def __init__(self) -> None:
        """Comes before the walls, which close /proc to writes."""
        self._file: int | None = None
        with suppress(OSError):
            self._file = os.open("/proc/self/oom_score_adj", os.O_RDWR)
            self._usual = os.read(self._file, 16)

    @contextmanager
    def first(self) -> Iterator[None]:
        """For children that are forked meanwhile."""
        self._set(b"1000")
        try:
            yield
        finally:
            if self._file is not None:
                self._set(self._usual)

    def _set(self, score: bytes) -> None:
        if self._file is not None:
            with suppress(OSError):
                os.write(self._file, score)


def fork_when_free() -> int:
    """A runaway in the background may hold every process until cake has ended it."""
    for _ in range(100):
        with suppress(BlockingIOError):
            return os.fork()
        time.sleep(0.05)
        reap()
    return os.fork()


def limit_processes(ceiling: int | None, *, own_namespace: bool) -> None:
    """From Linux 5.14 a user namespace has its own count. Otherwise the user's other threads
    count too, so room is made for all that exist."""
    if ceiling:
        with suppress(OSError, ValueError), open("/proc/loadavg", "rb") as file:
            if not own_namespace or os.uname().release.startswith("5.13."):
                ceiling += int(file.read().split()[3].partition(b"/")[2])
            soft, hard = (
                ceiling if limit == resource.RLIM_INFINITY else min(limit, ceiling)
                for limit in resource.getrlimit(resource.RLIMIT_NPROC)
            )
            resource.setrlimit(resource.RLIMIT_NPROC, (soft, hard))
