"""The sessions of one server. Each is opened when it is needed and closed when it is idle."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakValueDictionary

from cake.agent.events import Emit, Event, TaskComplete
from cake.agent.local import LocalHandle
from cake.agent.opening import Earlier
from cake.agent.outcome import attempt
from cake.agent.resources import Operator
from cake.agent.session import Busy
from cake.agent.start import Kind
from cake.client.stored import server_dir
from cake.config.options import Mode, Options
from cake.config.project import Project
from cake.config.settings import Settings
from cake.core.changes.results import Revision
from cake.core.changes.store.records import names_in
from cake.core.secrets.keys import key_values
from cake.errors import CakeError, SetupError
from cake.serve.feed import EventFeed
from cake.serve.limits import SessionLimits, can_stage
from cake.serve.recovery import close_killed_task
from cake.serve.refusals import Occupied, Unavailable
from cake.store.sessions import UnknownSession, find_session, read_records, session_path


@dataclass(frozen=True)
class PoolLimits:
    max_sessions: int
    idle_seconds: float
    patience: float


class PooledSession:
    """A stored session's place in the server, whether it is open or not."""

    def __init__(self, session_id: str, terms: SessionLimits) -> None:
        self.id = session_id
        self.terms = terms
        self.feed = EventFeed(session_id)
        self.handle: LocalHandle | None = None
        self.door = asyncio.Lock()
        """Held while the session opens or closes."""
        self.listener: Emit | None = None
        """Whoever started the latest task."""
        self.users = 0
        self.used = time.monotonic()

    @property
    def busy(self) -> bool:
        return bool(self.handle and self.handle.session.busy)

    @property
    def idle(self) -> bool:
        return not (self.users or self.busy or self.door.locked())

    def hear(self, event: Event) -> None:
        self.used = time.monotonic()
        self.feed.hear(event)
        if self.listener:
            self.listener(event)


class Pool:
    def __init__(
        self,
        project: Project,
        options: Options,
        ceiling: SessionLimits,
        settings: Settings,
        limits: PoolLimits,
        say: Callable[[str], None],
    ) -> None:
        self.project = project
        self.ceiling = ceiling
        self.limits = limits
        self.say = say
        self.secrets = key_values(*(model.api_key_env for model in settings.models))
        self.open: set[PooledSession] = set()
        self._options = options
        self._settings = settings
        self._seats: WeakValueDictionary[str, PooledSession] = WeakValueDictionary()
        self._opening = 0
        self._revising = 0
        self._stopping = False
        self._folder = server_dir(project) / "sessions"
        for name in names_in(self._folder):
            if not session_path(Path(name).stem).exists():
                (self._folder / name).unlink()

    def unattended(self, mode: Mode | None, model: str | None) -> SessionLimits:
        """Work that nobody watches is staged unless its own settings say otherwise."""
        if model:
            self._settings.model_named(model)
        staged = "overlay" if self.ceiling.mode == "bind" else None
        terms = self.ceiling.grant(mode=mode or staged, model=model)
        if terms.mode != self.ceiling.mode == "bind" and not can_stage(self._settings):
            raise SetupError(
                "this sandbox cannot stage unattended work; to let it write to the project, set "
                'mode = "bind" in serve.toml, or add the schedule with --sandbox-mode bind'
            )
        return terms

    def seat(self, name: str) -> PooledSession:
        """For an id, a prefix of one, or `latest`. It opens nothing."""
        known = name in self._seats and session_path(name).exists()
        session_id = name if known else find_session(self.project, name)
        if seat := self._seats.get(session_id):
            return seat
        meta = next(read_records(session_id)) or {}
        if meta.get("workspace") != str(self.project.root):
            raise UnknownSession(f"session {session_id} belongs to another project")
        close_killed_task(session_id)
        if (terms := SessionLimits.load(self._terms_file(session_id))) is None:
            mode = Earlier(session_id, self.project).carry_on(Options()).sandbox_mode
            terms = self.ceiling.model_copy(update={"mode": mode or self.ceiling.mode})
        if all(model.name != terms.model for model in self._settings.models):
            terms = terms.model_copy(update={"model": None})
        seat = self._seats[session_id] = PooledSession(session_id, terms.within(self.ceiling))
        return seat

    async def create(
        self,
        terms: SessionLimits,
        kind: Kind = "task",
        *,
        asks: bool = True,
        fork: str | None = None,
    ) -> PooledSession:
        handle = await self._open(terms, kind, asks, fork=fork)
        seat = self._seats[handle.session.id] = PooledSession(handle.session.id, terms)
        self._take_in(seat, handle)
        terms.save(self._terms_file(seat.id))
        return seat

    async def fork(self, parent: PooledSession) -> PooledSession:
        # The overlay of a running sandbox could change while the fork copies it.
        async with self.using(parent) as handle, handle.session.paused():
            return await self.create(parent.terms, fork=parent.id)

    @asynccontextmanager
    async def using(self, seat: PooledSession) -> AsyncIterator[LocalHandle]:
        seat.users += 1
        try:
            async with seat.door:
                if seat.handle is None:
                    self._take_in(seat, await self._open(seat.terms, resume=seat.id))
            assert seat.handle is not None
            yield seat.handle
        finally:
            seat.users -= 1
            seat.used = time.monotonic()

    async def start(
        self, seat: PooledSession, prompt: str, listener: Emit | None = None
    ) -> asyncio.Task[TaskComplete]:
        async with self.using(seat) as handle:
            if _writes_directly(seat):
                self._require_turn(seat)
                if self._revising:
                    raise Occupied("changes are being applied or undone; try again in a moment")
            task = handle.session.start(prompt)
            seat.listener = listener
            return task

    async def revise(
        self, seat: PooledSession, action: Revision, paths: Sequence[str], *, slash: bool
    ) -> list[str]:
        async with self.using(seat) as handle:
            if action != "discard":
                self._require_turn(seat)
            self._revising += 1
            try:
                return await handle.revise(action, paths, slash=slash)
            finally:
                self._revising -= 1

    async def use_model(self, seat: PooledSession, name: str) -> None:
        async with self.using(seat) as handle:
            await handle.use_model(name)
            seat.terms = seat.terms.grant(model=name)
            seat.terms.save(self._terms_file(seat.id))

    async def close(self, seat: PooledSession) -> None:
        """End its sandbox and free its locks. It stays stored, unless it never had a task."""
        if seat.users or seat.busy:
            raise Busy
        await self._shut(seat, keep=False)
        if not session_path(seat.id).exists():
            self._seats.pop(seat.id, None)
            seat.feed.end()

    async def close_idle_for_ever(self) -> None:
        while True:
            await asyncio.sleep(min(self.limits.idle_seconds / 2, 10))
            for seat in list(self.open):
                if seat.idle and time.monotonic() - seat.used > self.limits.idle_seconds:
                    await self._shut(seat)

    async def aclose(self) -> None:
        self._stopping = True
        await asyncio.gather(*map(self._shut, list(self._seats.values())))
        for seat in list(self._seats.values()):
            seat.feed.end()

    def _require_turn(self, seat: PooledSession) -> None:
        """Undo takes back all that changed during a task, so nobody else may write meanwhile."""
        for other in self.open:
            if other is not seat and other.busy and _writes_directly(other):
                raise Occupied(
                    f"session {other.id[:8]} is writing to the project, and its undo would take "
                    "your changes with it; wait for it, or run side by side in overlay mode"
                )

    async def _open(
        self,
        terms: SessionLimits,
        kind: Kind = "task",
        asks: bool = True,
        *,
        resume: str | None = None,
        fork: str | None = None,
    ) -> LocalHandle:
        options = replace(terms.applied_to(self._options), resume=resume, fork=fork)
        operator = Operator(self.say, None, self.limits.patience if asks else 0)
        await self._make_room()
        handle = LocalHandle(options, operator, self.project, keeps_past=False, kind=kind)
        self._opening += 1
        try:
            await handle.open()
        finally:
            self._opening -= 1
        if self._stopping:
            await handle.aclose()
        self._require_running()
        return handle

    def _take_in(self, seat: PooledSession, handle: LocalHandle) -> None:
        seat.handle = handle
        self.open.add(seat)
        handle.session.subscribe(seat.hear)
        seat.feed.begin(self.secrets)

    async def _make_room(self) -> None:
        self._require_running()
        while len(self.open) + self._opening >= self.limits.max_sessions:
            if not (idle := [seat for seat in self.open if seat.idle]):
                raise Unavailable(
                    f"all {self.limits.max_sessions} sessions are at work; wait for one, or raise "
                    "--max-sessions"
                )
            await self._shut(min(idle, key=lambda seat: seat.used))

    def _require_running(self) -> None:
        if self._stopping:
            raise Unavailable("the server is stopping")

    async def _shut(self, seat: PooledSession, keep: bool = True) -> None:
        async def shut() -> None:
            async with seat.door:
                if (seat.users or seat.busy) and not self._stopping:
                    return  # A request got in first.
                handle, seat.handle = seat.handle, None
                self.open.discard(seat)
                if handle and keep:
                    handle.session.keep()
                if handle and isinstance(fault := await attempt(handle.aclose()), CakeError):
                    self.say(f"session {seat.id[:8]} did not close cleanly: {fault}")
                seat.feed.pause()

        # A caller that is cancelled must not leave a sandbox half closed.
        await asyncio.shield(shut())

    def _terms_file(self, session_id: str) -> Path:
        return self._folder / f"{session_id}.json"


def _writes_directly(seat: PooledSession) -> bool:
    return seat.terms.mode == "bind" and seat.terms.access != "read-only"
