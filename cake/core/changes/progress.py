"""Tells the user about an operation only once it turns out to be long."""

import time
from collections.abc import Callable

EVERY_SECONDS = 1.0

Show = Callable[[str], None] | None


class Progress:
    def __init__(self, show: Show, doing: str) -> None:
        self._show, self._doing = show, doing
        self._count = 0
        self._next = time.monotonic() + EVERY_SECONDS

    def advance(self, files: int = 1) -> None:
        self._count += files
        if self._show and time.monotonic() >= self._next:
            self._next = time.monotonic() + EVERY_SECONDS
            self._show(f"{self._doing}: {self._count:,} files so far")
