"""Reads, revises and rewinds the changes of a session while it is open."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from cake.agent.events import Said
from cake.agent.resources import SessionResources
from cake.agent.rewind import RewindableCall, Target, events_for, targets
from cake.agent.stream import Stream
from cake.core.changes.results import Revised, Revision
from cake.core.changes.review import Review
from cake.errors import CakeError
from cake.presentation.changes import Incomplete, complete_lines, revise, revised_lines

Result = TypeVar("Result")


@dataclass(frozen=True)
class SessionReview:
    """Whoever revises or rewinds sees to it that no task runs meanwhile."""

    resources: SessionResources
    stream: Stream
    lowered: Callable[[], AbstractAsyncContextManager[None]]
    """Takes the sandbox down for a moment."""

    async def inspect(self, reading: Callable[[Review], Result]) -> Result:
        await self.resources.sandbox.snapshots.settle()
        project, session_id = self.resources.project, self.stream.session_id
        return await asyncio.to_thread(lambda: reading(Review(project, session_id)))

    async def revise(
        self, action: Revision, paths: Sequence[str], *, slash: bool, commands: int | None
    ) -> list[str]:
        """Apply, discard, undo or redo, and tell the model."""
        by_call = action == "redo" or (action == "undo" and commands is not None and commands > 0)
        count = commands if action == "undo" else None
        staged = self.resources.sandbox.staged
        if by_call and staged and await asyncio.to_thread(staged.calls.offers, count):
            root = self.resources.project.root
            chosen = [os.path.normpath(root / path) for path in paths]

            async def in_place() -> list[str]:
                done = await staged.unmounted(lambda: staged.calls.revise(chosen, count))
                return complete_lines(done, slash=slash)

            return await self._reviewed(in_place)
        if self.resources.settings.sandbox.mode == "ephemeral":
            raise CakeError("ephemeral writes are dropped at the end; to keep any, use an overlay")

        work = partial(revise, action=action, paths=paths, slash=slash, commands=commands)
        return await self._reviewed(partial(self.with_sandbox_lowered, work))

    async def rewind(self, moment: str, *, files: bool, conversation: bool) -> list[str]:
        target = next((t for t in await self.targets() if t.moment.id == moment), None)
        if target is None:
            raise CakeError("that moment is no longer in this session; choose again")
        done = await self._rewind_files(target.time) if files and target.later else None
        for event in events_for(target, done, conversation=conversation):
            self.stream.emit(event)
        self.stream.check()
        return revised_lines(done, slash=True) if done else []

    async def targets(self) -> list[Target]:
        calls: Sequence[RewindableCall]
        if staged := self.resources.sandbox.staged:
            calls = await asyncio.to_thread(staged.calls.calls)
        else:
            points = await self.inspect(Review.points)
            # A prompt stands for what it wrote without a call, as through a hook.
            by_call = {point.step for point in points if point.call_id}
            calls = [point for point in points if point.call_id or point.step not in by_call]
        return targets(self.stream.history, calls)

    async def _rewind_files(self, since: int) -> Revised:
        if staged := self.resources.sandbox.staged:
            return await staged.unmounted(lambda: staged.calls.undo_since(since))
        return await self.with_sandbox_lowered(lambda review: review.rewind_to(since))

    async def with_sandbox_lowered(self, action: Callable[[Review], Result]) -> Result:
        async with self.lowered():
            return await self.inspect(action)

    async def _reviewed(self, work: Callable[[], Awaitable[list[str]]]) -> list[str]:
        def tell(report: object) -> None:
            self.stream.emit(Said("developer", f"The user reviewed your changes:\n{report}"))

        try:
            lines = await work()
        except Incomplete as partly:
            tell(partly)
            raise
        tell("\n".join(lines))
        return lines
