"""A session: what every front end holds. It takes tasks and gives events."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from cake.agent import events, plan
from cake.agent.answer import answer_prompt
from cake.agent.attachments import Attachment, load_attachments
from cake.agent.events import Decision, Emit, Event, Json, Returned, Said, TaskComplete
from cake.agent.handle import Status
from cake.agent.inbox import Inbox, WaitingMessage
from cake.agent.outcome import TaskOutcome
from cake.agent.resources import SessionResources, TaskBuilder
from cake.agent.revising import SessionReview
from cake.agent.rewind import Moment
from cake.agent.state import SessionState
from cake.agent.stream import Stream
from cake.agent.task import TaskBudget, conclude, result_or_error
from cake.agent.user_command import run_as_user
from cake.core.changes.results import Revision
from cake.core.changes.review import Review
from cake.core.gate.permissions import Permissions
from cake.core.gate.tool import Output, Tool
from cake.errors import CakeError
from cake.presentation.changes import changes_json, revise, summary_lines
from cake.providers.conversation import ToolCall
from cake.store.images import Image
from cake.store.sessions import SessionInfo, bring_forward, find_session, list_sessions
from cake.tools.jobs import UserAction

Result = TypeVar("Result")
Work = Callable[[TaskBuilder], Coroutine[Any, Any, str]]


class Busy(CakeError):
    def __init__(self) -> None:
        super().__init__("a task is running; wait for it or interrupt it")


class Session:
    """The `Handle` on a session in this process. `cake.agent.start` opens one."""

    def __init__(
        self,
        state: SessionState,
        open_other: Callable[[str | None, str | None], Awaitable[SessionState]],
    ) -> None:
        """`open_other` takes the session to resume and the one to fork."""
        self.busy = False
        self.deadline: float | None = None
        """When the caller will interrupt, on the monotonic clock, so that the model is warned."""
        self.is_kept = True
        """False if the caller will delete it, so that no error advises to resume it."""
        self._state = state
        self._open_other = open_other
        self._closed = False
        self._inbox = Inbox()
        self._task: asyncio.Task[Any] | None = None
        self._working: asyncio.Task[Any] | None = None
        """The part of `_task` that an interrupt may end."""
        self._one_call_at_a_time = asyncio.Lock()
        self._readers: list[asyncio.Queue[Event | None]] = []
        self.subscribe(self._hear)

    @property
    def id(self) -> str:
        return self.stream.session_id

    @property
    def resources(self) -> SessionResources:
        return self._state.resources

    @property
    def stream(self) -> Stream:
        return self._state.stream

    @property
    def permissions(self) -> Permissions:
        return self.resources.permissions

    @property
    def model_name(self) -> str:
        return self._builder().require_provider().model.name

    @property
    def transcript_path(self) -> Path | None:
        return self._state.transcript_path

    @property
    def _resume_flag(self) -> str | None:
        if not (self.is_kept and self.transcript_path and self._state.provider):
            return None
        is_passed_over = self._state.unattended or self.resources.settings.attempt
        return f"--resume {self.id[:8]}" if is_passed_over else "--continue"

    def subscribe(self, listener: Emit) -> None:
        """`listener` hears every event as it happens, so it must not block."""
        self.stream.listeners.append(listener)

    async def events(self) -> AsyncIterator[Event]:
        reader: asyncio.Queue[Event | None] = asyncio.Queue()
        self._readers.append(reader)
        try:
            for past in list(self._state.past or ()):
                yield past
            while (event := await reader.get()) is not None:
                yield event
        finally:
            self._readers.remove(reader)

    async def status(self) -> Status:
        resources, history = self.resources, self.stream.history
        provider = self._builder().require_provider()
        return Status(
            session_id=self.id,
            cwd=str(resources.project.cwd),
            model=provider.model.name,
            models=resources.providers.names,
            walls=resources.walls,
            busy=self.busy,
            pending_changes=await resources.sandbox.pending_changes(),
            context_tokens=history.counted_tokens or history.uncounted_tokens,
            context_window=resources.providers.window(provider),
            skills={skill.name: skill.description for skill in resources.skills},
            extension_tools={tool.name: tool.description for tool in resources.extension_tools},
            commands=resources.slash_commands(),
            rules=[str(rule) for rule in self.permissions.rules()],
            planning=resources.sandbox.planning,
            takes_messages=self._inbox.is_open,
            cost=resources.providers.ledger.session_cost(),
        )

    async def load_images(self, images: Sequence[Attachment]) -> list[Image]:
        return await load_attachments(images, self.resources.sandbox.current) if images else []

    def start(
        self,
        text: str,
        *,
        last: bool = False,
        until: str | None = None,
        images: Sequence[Image] = (),
    ) -> asyncio.Task[TaskComplete]:
        """Begin a task. With `last`, background processes end before the changes are summed up.

        `until` replaces the session's check for this task, and the empty string leaves it out.
        """
        check = self.resources.options.until if until is None else until.strip()
        if self.resources.sandbox.planning:
            check = None  # A plan changes nothing, so it cannot make a check pass.
        outcome = TaskOutcome(check or None, unattended=self._state.unattended)
        work = partial(answer_prompt, self._state, self._inbox, text, images, outcome)
        if self._state.source == "resume":
            bring_forward(self.id)  # To go on with an attempt is to choose it.
        task = self._start(text, work, last, lambda: True, outcome)
        self.resources.sandbox.jobs.is_wanted = self._inbox.has_messages
        self._inbox.is_open = not (last or self._state.unattended)
        return task

    def steer(self, text: str, until: str | None = None, images: Sequence[Image] = ()) -> bool:
        """Add a message to the running task. False if none is running that takes one."""
        if self._inbox.is_open:
            self._inbox.add(WaitingMessage(text, until, images))
        return self._inbox.is_open

    async def send(
        self, prompt: str, until: str | None = None, images: Sequence[Attachment] = ()
    ) -> None:
        loaded = await self.load_images(images)
        if not self.steer(prompt, until, loaded):
            self.start(prompt, until=until, images=loaded)

    async def prompt(
        self, text: str, *, last: bool = False, images: Sequence[Attachment] = ()
    ) -> TaskComplete:
        return await self._wait(self.start(text, last=last, images=await self.load_images(images)))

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
            self.stream.emit(Returned(call.call_id, output.text, output.is_error))

        async def work(task: TaskBuilder) -> str:
            self.stream.emit(task.task_start())
            self.stream.emit(Said("user", label))
            self.stream.emit(events.Called(call.call_id, call.call_id, name, call.arguments))
            task.budget.spend_calls(1)
            await task.gate([tool] if tool else self.resources.tools()).run([call], deliver)
            return outputs[0].summary

        def succeeded() -> bool:
            return not (outputs[0].is_error or outputs[0].exit_code)

        async with self._one_call_at_a_time:
            done = await self._wait(self._start(label, work, last, succeeded))
        if done.is_error:
            error = CakeError(done.error)
            error.exit_code = done.exit_code
            raise error
        return outputs[0]

    async def interrupt(self) -> None:
        """End the running task, and keep the session."""
        self._inbox.hand_back("the task was interrupted", self.stream.emit)
        # Only once, so that the work can end its command in peace.
        working, self._working = self._working, None
        if working:
            working.cancel()

    async def answer(self, question_id: str, decision: Decision, advice: str = "") -> None:
        self.permissions.answer(question_id, decision, advice)

    async def revoke(self, rule_index: int) -> None:
        rules = self.permissions.rules()
        if not 0 <= rule_index < len(rules):
            raise CakeError("there is no such rule")
        self.permissions.revoke(rules[rule_index])

    async def jobs(self, action: UserAction = "list", number: int | None = None) -> list[str]:
        return (await self.resources.sandbox.jobs.for_user(action, number)).split("\n")

    async def use_model(self, name: str) -> None:
        with self._alone():
            resources = self.resources
            self._state.provider = await resources.providers.for_agent(resources.options, name)

    async def compact(self) -> None:
        with self._alone():
            await self._interruptible(self._builder().loop().window.compact())

    async def run_as_user(self, command: str, show: Callable[[bytes], None]) -> int:
        """On the host and unjudged, so only for what the user typed at this machine's terminal."""
        with self._alone():
            work = run_as_user(self.resources, self.stream.emit, command, show)
            return await self._interruptible(work)

    async def set_plan_mode(self, on: bool) -> None:
        async def work() -> None:
            if on != self.resources.sandbox.planning:
                await plan.rebuild(self.resources.sandbox, on)
                plan.announce(on, self.stream.emit)

        await self._uninterrupted(work)

    async def _interruptible(self, work: Coroutine[Any, Any, Result]) -> Result:
        self._working = working = asyncio.create_task(work)
        self._task = task = asyncio.create_task(result_or_error(working))
        ending = await self._wait(task)
        if isinstance(ending, CakeError | asyncio.CancelledError):
            raise ending if isinstance(ending, CakeError) else CakeError("interrupted")
        return ending

    async def inspect(self, reading: Callable[[Review], Result]) -> Result:
        """Read this session's changes, at any time. Use `revise` to change them."""
        return await self._review.inspect(reading)

    async def changes(self) -> Json:
        return await self.inspect(changes_json)

    async def patch(self, paths: Sequence[str] = ()) -> str:
        patch = await self.inspect(lambda review: review.patch(paths))
        return patch.decode(errors="replace")

    async def revise(
        self,
        action: Revision,
        paths: Sequence[str] = (),
        *,
        slash: bool = False,
        commands: int | None = None,
    ) -> list[str]:
        work = partial(self._review.revise, action, paths, slash=slash, commands=commands)
        return await self._uninterrupted(work)

    async def moments(self) -> list[Moment]:
        return [target.moment for target in await self._review.targets()]

    async def rewind(self, moment: str, *, files: bool, conversation: bool) -> list[str]:
        work = partial(self._review.rewind, moment, files=files, conversation=conversation)
        return await self._uninterrupted(work)

    @property
    def _review(self) -> SessionReview:
        return SessionReview(self.resources, self.stream, self._lowered)

    async def _uninterrupted(self, work: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        # A thread cannot be cancelled, and the overlay must not be mounted while it works.
        with self._alone():
            self._task = task = asyncio.create_task(work())
            return await self._wait(task)

    async def sessions(self) -> list[SessionInfo]:
        return await asyncio.to_thread(lambda: list(list_sessions(self.resources.project)))

    async def switch(self, *, resume: str | None = None, fork: str | None = None) -> None:
        # Names are checked first, since pausing ends background processes and ephemeral writes.
        project = self.resources.project
        resume, fork = (name and find_session(project, name) for name in (resume, fork))
        if resume == self.id:
            raise CakeError("that session is already open here")
        # The overlay of a running sandbox could change while a fork copies it.
        async with self.paused():
            state = await self._open_other(resume, fork)
            try:
                await self._release()
            finally:
                self._state = state
                self.subscribe(self._hear)

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Without a sandbox for a moment, so that nothing holds or changes the overlay."""
        with self._alone():
            async with self._lowered():
                yield

    async def aclose(self) -> None:
        self._closed = True
        if self._task:
            await self.interrupt()
            await asyncio.wait([self._task])
        await self._release()

    async def _release(self) -> None:
        try:
            await self._end()
        finally:
            try:
                await self._state.release()
            finally:
                for reader in self._readers:
                    reader.put_nowait(None)

    async def _end(self) -> None:
        if self._state.started:
            self._state.started = False
            await self._builder().hooks().fire("SessionEnd")
        await self.resources.sandbox.end_processes()

    def _hear(self, event: Event) -> None:
        if self._state.past is not None and not isinstance(event, events.TRANSIENT):
            self._state.past.append(event)
        for reader in self._readers:
            reader.put_nowait(event)

    def _builder(self) -> TaskBuilder:
        ledger = self.resources.providers.ledger
        budget = TaskBudget(self.resources.settings.limits, ledger, self.deadline)
        return TaskBuilder(self.resources, self.stream, self._state.provider, budget)

    @asynccontextmanager
    async def _lowered(self) -> AsyncIterator[None]:
        sandbox = self.resources.sandbox
        await sandbox.lower()
        try:
            yield
        finally:
            # After a switch, it belongs to a session that has ended.
            if not self._closed and sandbox is self.resources.sandbox:
                await sandbox.open()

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
        self,
        label: str,
        work: Work,
        last: bool,
        clean: Callable[[], bool],
        outcome: TaskOutcome | None = None,
    ) -> asyncio.Task[TaskComplete]:
        turn = ExitStack()
        turn.enter_context(self._alone())
        turn.callback(self._inbox.close)
        task = self._builder()
        self.resources.sandbox.begin_task(label)
        self.resources.sandbox.jobs.end_with_task |= last
        # Only the work can be interrupted; winding up always runs to its end.
        self._working = working = asyncio.create_task(work(task))

        async def see_through() -> TaskComplete:
            with turn:
                ending = await result_or_error(working)
                succeeded = isinstance(ending, str)
                fault = await result_or_error(self._wind_up(last, succeeded and clean(), outcome))
            if outcome and isinstance(ending, str) and not fault:
                ending = outcome.without_effect(task, ending) or ending
            ending = fault if fault and succeeded else ending
            done = conclude(ending, task.budget, self.id, self._resume_flag)
            if fault and not succeeded:
                self.stream.emit(events.Notice(str(fault)))
            done = outcome.added_to(done) if outcome else done
            self.stream.emit(done)
            if self._closed:
                self._inbox.hand_back("the session was closed", self.stream.emit)
            elif late := self._inbox.take():
                self.start(late.text, until=late.until, images=late.images)
            return done

        self._task = asyncio.create_task(see_through())
        return self._task

    async def _wait(self, task: asyncio.Task[Result]) -> Result:
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            await self.interrupt()
            while not task.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([task])
            raise

    async def _wind_up(self, last: bool, apply: bool, outcome: TaskOutcome | None) -> None:
        for call_id in list(self.stream.history.open_calls):
            message = "Error: the task ended before this call did; it may have partly run."
            self.stream.emit(Returned(call_id, message, is_error=True))
        if last:
            self._closed = True
            await self._end()
        else:
            # An interrupted command never reached the gate's own check.
            await self.resources.sandbox.restore_control_files()
        # Calls without a model come in quick runs, and most of them only look.
        may_rest = not (last or self._state.provider)
        summary = await self.resources.sandbox.snapshots.finish(may_rest=may_rest)
        if outcome:
            masker = self.resources.sandbox.secrets.masker
            await outcome.note_changes(self.resources.project, summary, masker)
        lines, paths = summary_lines(summary), summary.changed
        facts: Json | None = json.loads(json.dumps(summary._asdict()))  # Events hold plain JSON.
        if apply and paths and self.resources.options.apply_on_success:
            lines = await self._review.with_sandbox_lowered(partial(revise, action="apply"))
            facts = None
        if self._state.provider:
            for job in self.resources.sandbox.jobs.running:
                self.resources.sandbox.report_job(job)
        if lines:
            self.stream.emit(events.Changed(lines, paths, facts))
        self.stream.check()
