"""Decides when the tracker scans the project, and keeps those scans off the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from cake.core.changes.results import Summary
from cake.core.changes.tracker import Tracker

REST_SECS = 1.0
"""How long a snapshot in which nothing changed waits for another call to serve."""

Result = TypeVar("Result")


class Snapshots:
    def __init__(self, tracker: Tracker, *, writable: bool) -> None:
        self.label = ""
        self._tracker = tracker
        self._writable = writable
        self._one_scan_at_a_time = asyncio.Lock()
        self._taking: asyncio.Task[None] | None = None
        self._rest: asyncio.TimerHandle | None = None
        self._settling: asyncio.Task[Summary] | None = None

    def start(self) -> None:
        """Begin this task's snapshot, behind other work."""
        if self._writable and self._taking is None:
            self._wake()
            label = self.label
            self._taking = self._scan(lambda: self._tracker.begin(label))

    async def taken(self) -> None:
        """Nothing may be written before this returns."""
        self.start()
        if self._taking:
            await asyncio.shield(self._taking)

    async def tried(self) -> None:
        """Wait for a snapshot that is under way, whether or not it succeeds."""
        if self._taking:
            await asyncio.wait([self._taking])

    def background_ended(self) -> None:
        # During a scan, the tracker belongs to another thread.
        if not self._one_scan_at_a_time.locked() and self._taking:
            self._tracker.end_turn()

    async def finish(self, *, may_rest: bool) -> Summary:
        """With `may_rest`, a run of calls that change nothing costs two scans in all."""
        taking, self._taking = self._taking, None
        if taking is None:
            return Summary()
        await taking
        if may_rest and self._tracker.is_untouched():
            self._rest = asyncio.get_running_loop().call_later(REST_SECS, self._end_rest)
            return Summary()
        return await self._scan(self._tracker.finish)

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
