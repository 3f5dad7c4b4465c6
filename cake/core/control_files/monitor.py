"""Decides when the guard looks, and whether a change can be the sandbox's doing."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from cake.core.control_files.disk import Entries
from cake.core.control_files.watch import Guard

if TYPE_CHECKING:
    from cake.core.control_files.crash_cleanup import CrashCleanup

_PAUSE_BEFORE_SEARCH = 2.0
_REST_PER_SECOND_SEARCHED = 20


class ControlFileMonitor:
    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self._calls = 0
        self._background = False
        self._suspect = False
        self._unsearched = False
        self._sentences: list[str] = []
        self._rest = _PAUSE_BEFORE_SEARCH
        self._searched_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._janitor: CrashCleanup | None = None
        self._closed = False
        self._baseline: asyncio.Future[None] = asyncio.Future()
        self._baseline.set_result(None)
        self._search = self._baseline

    def take_stock(self) -> None:
        """If nothing has run since the last search, all that is there now is the user's own."""
        quiet = self._search.done() and not self._unsearched
        if quiet and time.monotonic() > self._searched_at + self._rest:
            self._baseline = self._search = asyncio.create_task(asyncio.to_thread(self._prepare))

    async def ready(self) -> None:
        self.take_stock()
        await asyncio.shield(self._baseline)
        self._unsearched = True
        if not self._calls:
            self._check()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds whatever can write, after `ready`."""
        self._calls += 1
        self._suspect = self._unsearched = True
        self._brief_janitor()
        try:
            yield
        finally:
            self._calls -= 1
            self._step_ended()

    def set_background(self, running: bool) -> None:
        """Whether a process has outlived its command, and may write at any time."""
        ended, self._background = self._background and not running, running
        if ended:
            self.guard.doubt_stamps()
            self._step_ended()

    def report(self) -> list[str]:
        if self._baseline.done() and not self._closed:
            self._check()
        sentences, self._sentences = self._sentences, []
        return sentences

    async def finish(self) -> list[str]:
        """Call it once every process has ended."""
        if not self._closed:
            self._closed = True
            if self._timer:
                self._timer.cancel()
            await asyncio.shield(self._search)
            self._check()
            if self._unsearched:
                self._sentences += self.guard.review(self.guard.search())
            self.guard.seals.close()
            if self._janitor:
                self._janitor.dismiss()
        return self.report()

    def _prepare(self) -> None:
        from cake.core.control_files.crash_cleanup import CrashCleanup

        self.guard.approve(self._timed_search())
        if self.guard.has_work:
            self._janitor = self._janitor or CrashCleanup(self.guard)

    def _timed_search(self) -> Entries:
        started, found = time.monotonic(), self.guard.search()
        self._searched_at = time.monotonic()
        spent = self._searched_at - started
        self._rest = max(_PAUSE_BEFORE_SEARCH, spent * _REST_PER_SECOND_SEARCHED)
        return found

    def _check(self) -> None:
        self._sentences += self.guard.check(suspect=self._suspect, busy=bool(self._calls))
        self._suspect = self._background or bool(self._calls)
        self._brief_janitor()

    def _brief_janitor(self) -> None:
        if self._janitor:
            self._janitor.remember(self.guard)
            searching = not self._search.done()
            self._janitor.note(suspect=self._suspect, unsearched=self._unsearched or searching)

    def _step_ended(self) -> None:
        if not self._calls and not self._closed:
            self._check()
            if self._unsearched and not self._timer:
                self._timer = asyncio.get_running_loop().call_later(self._rest, self._start_search)

    def _start_search(self) -> None:
        self._timer = None
        if self._search.done() and not self._calls:
            self._search = asyncio.create_task(self._search_while_idle())
            self._search.add_done_callback(lambda _: self._step_ended())
        else:
            self._step_ended()

    async def _search_while_idle(self) -> None:
        self._unsearched = self._background
        found = await asyncio.to_thread(self._timed_search)
        if not self._calls:
            self._sentences += self.guard.review(found)
