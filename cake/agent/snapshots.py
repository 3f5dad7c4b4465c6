"""Decides when the tracker scans the project, and keeps those scans off the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from cake.core.changes.known_tree import WritingCall
from cake.core.changes.results import Summary
from cake.core.changes.tracker import Tracker
from cake.errors import CakeError
from cake.text import some

REST_SECS = 1.0
"""How long the scan for writes that nobody heard waits for another call."""

Result = TypeVar("Result")


class Snapshots:
    def __init__(self, tracker: Tracker, *, writable: bool, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._warned: set[str] = set()
        self.label = ""
        self._tracker = tracker
        self._writable = writable
        self._one_scan_at_a_time = asyncio.Lock()
        self._taking: asyncio.Task[None] | None = None
        self._rest: asyncio.TimerHandle | None = None
        self._rests_until = 0.0
        """For an overlay, which has no scan to make when the rest ends."""
        self._settling: asyncio.Task[Summary] | None = None

    def start(self) -> None:
        """Begin this task's snapshot, behind other work."""
        if self._writable and self._taking is None:
            label, is_resting = self.label, bool(self._rest) or time.monotonic() < self._rests_until
            self._wake()
            self._taking = self._scan(
                lambda: self._tracker.begin(label, quick=True, may_skip_scan=is_resting)
            )

    async def taken(self) -> None:
        """Nothing may be written before this returns."""
        self.start()
        if self._taking:
            await asyncio.shield(self._taking)
            if not self._tracker.is_complete:
                await asyncio.shield(self._scan(self._tracker.complete))
            if lacking := sorted(set(self._tracker.not_kept()) - self._warned):
                self._warned.update(lacking)
                self._warn(
                    f"no copy could be made of {some(lacking)}, so undo cannot restore what is "
                    "there; it is unreadable, or cake's data folder has no room for it"
                )

    @asynccontextmanager
    async def writing(
        self, call_id: str, caller: str, label: str, command: str | None
    ) -> AsyncIterator[None]:
        """`Tracker.writing` for an event loop. A call that writes nothing needs no thread."""
        recorder = self._tracker.recorder
        await self.catch_up()
        recorder.start_call(call := WritingCall(call_id, caller, label, time.time_ns(), command))
        try:
            yield
        finally:
            recorder.end_call(call)
            await self.catch_up()

    async def catch_up(self) -> None:
        if self._tracker.recorder.is_behind():
            await asyncio.shield(self._scan(self._tracker.recorder.catch_up))

    async def tried(self) -> None:
        """Wait for all of a snapshot that is under way, whether or not it succeeds."""
        if self._taking:
            with suppress(CakeError):
                await self.taken()

    async def finish(self, *, may_rest: bool) -> Summary:
        """With `may_rest`, a run of calls costs two scans in all."""
        taking, self._taking = self._taking, None
        if taking is None:
            return Summary()
        await taking
        summary = Summary()
        if not (may_rest and self._tracker.is_untouched()):
            summary = await self._scan(lambda: self._tracker.finish(may_skip_scan=may_rest))
        if may_rest and self._tracker.recorder.is_watching:
            self._rest = asyncio.get_running_loop().call_later(REST_SECS, self._end_rest)
        elif may_rest and self._tracker.layers:
            self._rests_until = time.monotonic() + REST_SECS
        return summary

    async def settle(self) -> None:
        """Close a resting snapshot now."""
        self._end_rest()
        if self._settling:
            await asyncio.wait([self._settling])

    def _end_rest(self) -> None:
        if self._rest:
            self._wake()
            self._settling = self._scan(self._tracker.finish)

    def _wake(self) -> None:
        if self._rest:
            self._rest.cancel()
        self._rest = None

    def _scan(self, scan: Callable[[], Result]) -> asyncio.Task[Result]:
        async def in_turn() -> Result:
            async with self._one_scan_at_a_time:
                return await asyncio.to_thread(scan)

        return asyncio.create_task(in_turn())
