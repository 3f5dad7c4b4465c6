"""A session's writing calls, whether they wrote to the project or to an overlay."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

from cake.core.changes.results import CallAccount, Revised
from cake.core.changes.staged.calls import StagedCall, StagedCalls
from cake.core.changes.store.content import Store
from cake.core.changes.tracker import Tracker
from cake.core.concurrency import to_the_end
from cake.core.entries import Change, Entry, is_file
from cake.core.sandbox.interface import Sandbox
from cake.errors import CakeError
from cake.text import plural
from cake.tools.seen import MAX_FILE_BYTES, Rewrite

Result = TypeVar("Result")


class DirectSteps:
    """Bind mode."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    async def report(
        self, call_id: str, paths: Collection[str]
    ) -> tuple[CallAccount, list[Rewrite]]:
        tracker = self._tracker
        if not (call := tracker.call(call_id)):
            return CallAccount(), []
        own = [write.change for write in call.writes if write.author == "run"]
        return await asyncio.to_thread(
            lambda: (tracker.account(call_id), _rewrites(own, paths, tracker.folder))
        )

    async def take_back(self, caller: str, steps: int) -> tuple[Revised, bool]:
        return await to_the_end(lambda: self._tracker.take_back(caller, steps)), False


class StagedSteps:
    """Overlay and ephemeral mode."""

    def __init__(self, tracker: Tracker, calls: StagedCalls, sandbox: Sandbox) -> None:
        self.calls = calls
        self.prompt_began = 0
        self._tracker, self._sandbox = tracker, sandbox
        self._running: list[StagedCall] = []
        self._changed: dict[str, list[Change]] = {}
        self._in_turn = asyncio.Lock()

    def begin_prompt(self) -> None:
        self.prompt_began = time.time_ns()
        self._changed.clear()

    @asynccontextmanager
    async def writing(self, call_id: str, caller: str, label: str) -> AsyncIterator[None]:
        async with self._in_turn:
            await self._record(self._running[0] if self._running else None)
            self._running.append(call := StagedCall(call_id, caller, label, time.time_ns()))
            self._changed.pop(call_id, None)
        try:
            yield
        finally:
            try:
                async with self._in_turn:
                    await self._record(call)
            finally:
                self._running.remove(call)

    async def _record(self, call: StagedCall | None) -> None:
        shared = len(self._running) > 1
        if not self.calls.is_quiet(idle=not (call or self._sandbox.lingers)):
            changes = await to_the_end(lambda: self.calls.record(call, shared=shared))
            if call and changes:
                self._changed.setdefault(call.call_id, []).extend(changes)

    async def report(
        self, call_id: str, paths: Collection[str]
    ) -> tuple[CallAccount, list[Rewrite]]:
        if not (changes := self._changed.pop(call_id, None)):
            return CallAccount(), []
        return await asyncio.to_thread(
            lambda: (self.calls.account(changes), _rewrites(changes, paths, self.calls.folder))
        )

    async def take_back(self, caller: str, steps: int) -> tuple[Revised, bool]:
        async with self._in_turn:
            if len(self._running) > 1:
                raise CakeError("another agent's call is still running; try again after it")
            own = await asyncio.to_thread(self.calls.calls, caller, self.prompt_began)
            if len(own) < steps:
                made = plural(len(own), "writing call")
                raise CakeError(f"nothing was undone: you have {made} to take back in this task")
            lingered = self._sandbox.lingers
            done = await self.unmounted(lambda: self.calls.undo_since(own[-steps].time, caller))
            return done, lingered

    async def unmounted(self, edit: Callable[[], Result]) -> Result:
        """The kernel's view of an overlay goes wrong if a layer is edited behind it."""
        async with self._sandbox.stopped():
            try:
                return await to_the_end(edit)
            finally:
                await to_the_end(self._tracker.finish)  # It counts the staged paths anew.


def _rewrites(changes: list[Change], paths: Collection[str], folder: Path) -> list[Rewrite]:
    with Store(folder) as store:

        def content(entry: Entry | None) -> bytes | None:
            return store.read(entry, MAX_FILE_BYTES) if is_file(entry) else None

        return [(path, content(old), content(new)) for path, old, new in changes if path in paths]
