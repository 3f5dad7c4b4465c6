"""A session: what every front end holds. It takes tasks and gives events."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from cake.agent import events
from cake.agent.agent import Agent
from cake.agent.budget import TaskBudget
from cake.agent.dialogue import Dialogue
from cake.agent.outcome import attempt, conclude
from cake.core.gate.tool import Output, Tool
from cake.errors import CakeError
from cake.presentation.changes import revise, summary_lines
from cake.providers.conversation import Provider, ToolCall

if TYPE_CHECKING:
    from cake.core.changes.review import Review

Result = TypeVar("Result")
Work = Callable[[TaskBudget], Coroutine[Any, Any, str]]


class Busy(CakeError):
    def __init__(self) -> None:
        super().__init__("a task is running; wait for it or interrupt it")


class Session:
    def __init__(self, agent: Agent, dialogue: Dialogue, past: Sequence[events.Event]) -> None:
        self.id = agent.stream.session_id
        self.resources = agent.resources
        self.approvals = agent.approvals
        self.history = agent.stream.history
        self.transcript_path: Path | None = agent.transcript_path
        self.skills = dialogue.skills
        self.past = past
        """The events of the session that this one resumed or forked."""
        self.busy = False
        self._agent = agent
        self._emit = agent.stream.emit
        self._dialogue = dialogue
        self._closed = False
        self._task: asyncio.Task[Any] | None = None
        self._working: asyncio.Task[Any] | None = None
        """The part of `_task` that an interrupt may end."""
        self._one_call_at_a_time = asyncio.Lock()

    def subscribe(self, listener: events.Emit) -> None:
        """`listener` hears every event as it happens, so it must not block."""
        self._agent.stream.listeners.append(listener)

    def keep(self) -> None:
        """Keep the transcript even if no task starts."""
        self._agent.stream.disposable = False

    @property
    def provider(self) -> Provider | None:
        return self._agent.provider

    @property
    def extension_tools(self) -> Sequence[Tool[Any]]:
        return self._agent.extension_tools

    @property
    def tools(self) -> list[Tool[Any]]:
        return self._agent.tools()

    def start(self, text: str, *, last: bool = False) -> asyncio.Task[events.TaskComplete]:
        """Begin a task. With `last`, background processes end before the changes are summed up."""
        return self._start(text, partial(self._dialogue.answer, text), last, lambda: True)

    async def prompt(self, text: str, *, last: bool = False) -> events.TaskComplete:
        return await self._wait(self.start(text, last=last))

    async def call(
        self,
        name: str,
        arguments: dict[str, Any],
        *,
        tool: Tool[Any] | None = None,
        last: bool = False,
    ) -> Output:
        """Send one call through the gate, as a task of its own and without a model."""
        call = ToolCall(f"call_{uuid.uuid4().hex}", name, json.dumps(arguments))
        label = str(arguments.get("command") or f"{name} {arguments.get('path', '')}")
        outputs: list[Output] = []

        async def deliver(_: ToolCall, output: Output) -> None:
            outputs.append(output)
            self._emit(events.Returned(call.call_id, output.text, output.is_error))

        async def work(budget: TaskBudget) -> str:
            self._agent.begin(budget)
            self._emit(events.Said("user", label))
            self._emit(events.Called(call.call_id, call.call_id, name, call.arguments))
            budget.spend_calls(1)
            await self._agent.gate(budget, [tool] if tool else self.tools).run([call], deliver)
            return outputs[0].summary

        async with self._one_call_at_a_time:
            done = await self._wait(self._start(label, work, last, lambda: _succeeded(outputs)))
        if done.is_error:
            error = CakeError(done.error)
            error.exit_code = done.exit_code
            raise error
        return outputs[0]

    def interrupt(self) -> None:
        """End the running task, and keep the session."""
        # Only once, so that the work can end its command in peace.
        working, self._working = self._working, None
        if working:
            working.cancel()

    async def use_model(self, name: str) -> None:
        with self._alone():
            self._agent.provider = await self.resources.agent_provider(name)

    async def compact(self) -> None:
        with self._alone():
            window = self._agent.loop(TaskBudget(self.resources.settings.limits)).window
            self._working = asyncio.create_task(window.compact())
            self._task = asyncio.create_task(attempt(self._working))
            if fault := await self._wait(self._task):
                raise fault if isinstance(fault, CakeError) else CakeError("interrupted")

    async def inspect(self, reading: Callable[["Review"], Result]) -> Result:
        """Read this session's changes, at any time. Use `revise` to change them."""
        from cake.core.changes.review import Review

        await self.resources.snapshots.settle()
        return await asyncio.to_thread(lambda: reading(Review(self.resources.project, self.id)))

    async def revise(self, action: Callable[["Review"], list[str]]) -> list[str]:
        """Apply, discard or undo, and tell the model."""
        if self.resources.settings.sandbox.mode == "ephemeral":
            raise CakeError("ephemeral writes are dropped at the end; to keep any, use an overlay")

        async def work() -> list[str]:
            async with self._lowered():
                lines = await self.inspect(action)
            report = "\n".join(lines)
            self._emit(events.Said("developer", f"The user reviewed your changes:\n{report}"))
            return lines

        # A thread cannot be cancelled, and the overlay must not be mounted while it works.
        with self._alone():
            self._task = task = asyncio.create_task(work())
            return await self._wait(task)

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Without a sandbox for a moment, so that nothing holds or changes the overlay."""
        with self._alone():
            async with self._lowered():
                yield

    @asynccontextmanager
    async def _lowered(self) -> AsyncIterator[None]:
        await self.resources.lower_walls()
        try:
            yield
        finally:
            if not self._closed:
                await self.resources.raise_walls()

    async def aclose(self) -> None:
        self._closed = True
        if self._task:
            self.interrupt()
            await asyncio.wait([self._task])
        await self._end()

    async def _end(self) -> None:
        self._closed = True
        await self._dialogue.end()
        await self.resources.close_sandbox()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if self.busy:
            raise Busy
        if self._closed:
            raise CakeError("this session is closed")
        self.busy = True
        try:
            yield
        finally:
            self.busy = False

    def _start(
        self, label: str, work: Work, last: bool, clean: Callable[[], bool]
    ) -> asyncio.Task[events.TaskComplete]:
        turn = ExitStack()
        turn.enter_context(self._alone())
        budget = TaskBudget(self.resources.settings.limits)
        self.resources.begin_task(label)
        # Only the work can be interrupted; winding up always runs to its end.
        self._working = working = asyncio.create_task(work(budget))

        async def see_through() -> events.TaskComplete:
            with turn:
                ending = await attempt(working)
                succeeded = isinstance(ending, str)
                fault = await attempt(self._wind_up(last, apply=succeeded and clean()))
            done = conclude(fault if fault and succeeded else ending, budget, self.id)
            if fault and not succeeded:
                self._emit(events.Notice(str(fault)))
            self._emit(done)
            return done

        self._task = asyncio.create_task(see_through())
        return self._task

    async def _wait(self, task: asyncio.Task[Result]) -> Result:
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self.interrupt()
            while not task.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([task])
            raise

    async def _wind_up(self, last: bool, apply: bool) -> None:
        for call_id in list(self.history.open_calls):
            message = "Error: the task ended before this call did; it may have partly run."
            self._emit(events.Returned(call_id, message, is_error=True))
        if last:
            await self._end()
        else:
            # An interrupted command never reached the gate's own check.
            await self.resources.restore_control_files()
        # Calls without a model come in quick runs, and most of them only look.
        summary = await self.resources.snapshots.finish(may_rest=not (last or self.provider))
        lines, paths = summary_lines(summary), summary.changed
        facts: events.Json | None = summary._asdict()
        if apply and paths and self.resources.options.apply_on_success:
            async with self._lowered():
                lines, facts = await self.inspect(lambda review: revise(review, "apply")), None
        if lines:
            self._emit(events.Changed(lines, paths, facts))
        self._agent.stream.check()


def _succeeded(outputs: Sequence[Output]) -> bool:
    return not any(output.is_error or output.exit_code for output in outputs)
