"""Fires hooks on behalf of one task and puts each run on the event stream."""

from typing import Any

from cake.agent.events import Emit, HookRan, Notice
from cake.agent.resources import SessionResources
from cake.extensions.hooks.fire import HookOutcome, Hooks


class HookRunner:
    def __init__(
        self, resources: SessionResources, hooks: Hooks, emit: Emit, **identity: Any
    ) -> None:
        self._resources = resources
        self._hooks = hooks
        self._identity = identity
        self._emit = emit
        self.matches = hooks.matches

    async def fire(self, event: str, *, match: str | None = None, **fields: Any) -> HookOutcome:
        if not self.matches(event, match):
            return HookOutcome()
        # A hook may write. These two must also hear of a task whose snapshot failed.
        if event in ("ErrorOccurred", "SessionEnd"):
            await self._resources.snapshots.tried()
        else:
            await self._resources.snapshots.taken()
        async with self._hooks.turn:
            await self._resources.clear_for_host()
            with self._resources.tracker.writing():
                outcome = await self._hooks.fire(event, match=match, **self._identity, **fields)
        self._resources.digest.invalidate()
        for run in outcome.runs:
            self._emit(HookRan(run))
        for failure in outcome.failures:
            self._emit(Notice(failure))
        return outcome
