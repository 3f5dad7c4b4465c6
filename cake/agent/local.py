"""The `Handle` on a session in this process."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from cake.agent.context.prompt import slash_commands
from cake.agent.events import TRANSIENT, Decision, Event, Json
from cake.agent.handle import Status
from cake.agent.resources import Operator
from cake.agent.session import Session
from cake.agent.start import Kind, open_session_in, workplace
from cake.config.options import Options
from cake.config.project import Project
from cake.core.changes.results import Revision
from cake.errors import CakeError
from cake.presentation.changes import revise
from cake.store.sessions import SessionInfo, find_session, list_sessions


class _Held:
    """Keeps a session open in a task of its own, since MCP clients must close where they opened."""

    def __init__(self, opening: AbstractAsyncContextManager[Session]) -> None:
        self.opened: asyncio.Future[Session] = asyncio.get_running_loop().create_future()
        self._done = asyncio.Event()
        self._task = asyncio.create_task(self._hold(opening))

    async def _hold(self, opening: AbstractAsyncContextManager[Session]) -> None:
        try:
            async with opening as session:
                self.opened.set_result(session)
                await self._done.wait()
        except Exception as error:
            if self.opened.done():
                raise
            self.opened.set_exception(error)

    async def release(self) -> None:
        self._done.set()
        if self.opened.cancelled():
            self._task.cancel()
        await asyncio.wait([self._task])
        if not self._task.cancelled():
            self._task.result()


class LocalHandle:
    session: Session

    def __init__(
        self,
        options: Options,
        operator: Operator,
        project: Project,
        *,
        keeps_past: bool = True,
        kind: Kind = "task",
    ) -> None:
        """Without `keeps_past`, `events` gives only what is new, and memory stays flat."""
        self._keeps_past = keeps_past
        self._kind = kind
        self._options = options
        self._operator = operator
        self._project = project
        self._held: _Held | None = None
        self._past: list[Event] = []
        self._commands: dict[str, str] = {}
        self._readers: list[asyncio.Queue[Event | None]] = []

    async def open(self, options: Options | None = None) -> None:
        """The session so far stays open until the next one has opened."""
        options = options or self._options
        held = _Held(open_session_in(self._project, options, self._operator, self._kind))
        try:
            session = await held.opened
        except BaseException:
            await held.release()
            raise
        await self.aclose()
        self._held, self.session = held, session
        self._past, session.past = list(session.past if self._keeps_past else ()), ()
        self._commands = slash_commands(session.resources)
        session.subscribe(self._hear)

    async def aclose(self) -> None:
        held, self._held = self._held, None
        try:
            if held:
                await held.release()
        finally:
            for reader in self._readers:
                reader.put_nowait(None)

    def _hear(self, event: Event) -> None:
        if self._keeps_past and not isinstance(event, TRANSIENT):
            self._past.append(event)
        for reader in self._readers:
            reader.put_nowait(event)

    async def events(self) -> AsyncIterator[Event]:
        reader: asyncio.Queue[Event | None] = asyncio.Queue()
        self._readers.append(reader)
        try:
            for past in list(self._past):
                yield past
            while (event := await reader.get()) is not None:
                yield event
        finally:
            self._readers.remove(reader)

    async def status(self) -> Status:
        session, resources = self.session, self.session.resources
        assert session.provider is not None
        model, history = session.provider.model, session.history
        return Status(
            session_id=session.id,
            cwd=str(resources.project.cwd),
            model=model.name,
            models=[known.name for known in resources.settings.models] or [model.name],
            walls=resources.walls,
            busy=session.busy,
            pending_changes=await asyncio.to_thread(resources.tracker.pending),
            context_tokens=history.counted_tokens or history.uncounted_tokens,
            context_window=resources.windows.get(model.name, model.context_window),
            skills={skill.name: skill.description for skill in session.skills},
            extension_tools={tool.name: tool.description for tool in session.extension_tools},
            commands=self._commands,
            rules=[str(rule) for rule in session.approvals.rules()],
        )

    async def send(self, prompt: str) -> None:
        self.session.start(prompt)

    async def interrupt(self) -> None:
        self.session.interrupt()

    async def answer(self, question_id: str, decision: Decision, advice: str = "") -> None:
        self.session.approvals.answer(question_id, decision, advice)

    async def revoke(self, rule_index: int) -> None:
        rules = self.session.approvals.rules()
        if not 0 <= rule_index < len(rules):
            raise CakeError("there is no such rule")
        self.session.approvals.revoke(rules[rule_index])

    async def changes(self) -> Json:
        return await self.session.inspect(lambda review: review.summary())

    async def patch(self, paths: Sequence[str] = ()) -> str:
        patch = await self.session.inspect(lambda review: review.patch(paths))
        return patch.decode(errors="replace")

    async def revise(
        self, action: Revision, paths: Sequence[str] = (), *, slash: bool = False
    ) -> list[str]:
        return await self.session.revise(lambda review: revise(review, action, paths, slash=slash))

    async def compact(self) -> None:
        await self.session.compact()

    async def use_model(self, name: str) -> None:
        await self.session.use_model(name)

    async def sessions(self) -> list[SessionInfo]:
        return await asyncio.to_thread(lambda: list(list_sessions(self.session.resources.project)))

    async def switch(self, *, resume: str | None = None, fork: str | None = None) -> None:
        # Names are checked first, since pausing ends background processes and ephemeral writes.
        resume, fork = (name and find_session(self._project, name) for name in (resume, fork))
        if resume == self.session.id:
            raise CakeError("that session is already open here")
        options = replace(self._options, resume=resume, fork=fork)
        # The overlay of a running sandbox could change while a fork copies it.
        async with self.session.paused():
            await self.open(options)


@asynccontextmanager
async def open_handle(
    options: Options, operator: Operator, cwd: Path | None = None
) -> AsyncIterator[LocalHandle]:
    # One worktree serves every session that the handle moves through.
    with workplace(options, operator, cwd) as project:
        handle = LocalHandle(replace(options, worktree=None), operator, project)
        await handle.open()
        try:
            yield handle
        finally:
            await handle.aclose()
