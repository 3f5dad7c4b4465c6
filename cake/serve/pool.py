"""The sessions of one server. Each is opened when it is needed and closed when it is idle."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakValueDictionary

from cake.agent.events import Emit, Event, TaskComplete
from cake.agent.resources import Operator
from cake.agent.session import Busy, Session
from cake.agent.start import Kind, start_session
from cake.agent.stream import EarlierSession
from cake.agent.task import result_or_error
from cake.client.registry import server_dir
from cake.config.options import Mode, Options
from cake.config.project import Project
from cake.config.settings import Settings
from cake.core.changes.results import Revision
from cake.core.changes.store.records import names_in
from cake.core.secrets.keys import key_values
from cake.errors import CakeError, SetupError
from cake.serve.feed import EventFeed, close_killed_task
from cake.serve.limits import Occupied, SessionLimits, Unavailable, can_stage
from cake.store.images import Image
from cake.store.sessions import UnknownSession, find_session, read_records, session_path


@dataclass(frozen=True)
class PoolLimits:
    max_sessions: int
    idle_seconds: float
    patience: float


class PooledSession:
    """A stored session's place in the server, whether it is open or not."""

    def __init__(self, session_id: str, limits: SessionLimits) -> None:
        self.id = session_id
        self.limits = limits
        self.feed = EventFeed(session_id)
        self.handle: Session | None = None
        self.lock = asyncio.Lock()
        """Held while the session opens or closes."""
        self.listener: Emit | None = None
        """Whoever started the latest task."""
        self.users = 0
        self.used = time.monotonic()

    @property
    def busy(self) -> bool:
        return bool(self.handle and self.handle.busy)

    @property
    def has_jobs(self) -> bool:
        return bool(self.handle and self.handle.resources.sandbox.jobs.running)

    @property
    def idle(self) -> bool:
        return not (self.users or self.busy or self.lock.locked())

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
        operator: Operator,
    ) -> None:
        self.project = project
        self.ceiling = ceiling
        self.limits = limits
        self.say = operator.say
        self._operator = operator
        self.secrets = key_values(*settings.key_variables)
        self.open: set[PooledSession] = set()
        self._options = options
        self._settings = settings
        self.known: WeakValueDictionary[str, PooledSession] = WeakValueDictionary()
        """Those that are open, or that somebody still holds."""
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
        limits = self.ceiling.grant(mode=mode or staged, model=model)
        if limits.mode != self.ceiling.mode == "bind" and not can_stage(self._settings):
            raise SetupError(
                "this sandbox cannot stage unattended work; to let it write to the project, set "
                'mode = "bind" in serve.toml, or add the schedule with --sandbox-mode bind'
            )
        return limits

    def find(self, name: str) -> PooledSession:
        """For a name, an id, a prefix of one, or `latest`. It opens nothing."""
        known = name in self.known and session_path(name).exists()
        session_id = name if known else find_session(self.project, name)
        if pooled := self.known.get(session_id):
            return pooled
        meta = next(read_records(session_id)) or {}
        if meta.get("workspace") != str(self.project.root):
            raise UnknownSession(f"session {session_id} belongs to another project")
        close_killed_task(session_id)
        if (limits := SessionLimits.load(self._limits_file(session_id))) is None:
            mode = EarlierSession(session_id, self.project).carry_on(Options()).sandbox_mode
            limits = self.ceiling.model_copy(update={"mode": mode or self.ceiling.mode})
        if all(model.name != limits.model for model in self._settings.models):
            limits = limits.model_copy(update={"model": None})
        pooled = self.known[session_id] = PooledSession(session_id, limits.within(self.ceiling))
        return pooled

    async def create(
        self,
        limits: SessionLimits,
        kind: Kind = "task",
        *,
        asks: bool = True,
        fork: str | None = None,
        name: str | None = None,
    ) -> PooledSession:
        handle = await self._open(limits, kind, asks, fork=fork, name=name)
        pooled = self.known[handle.id] = PooledSession(handle.id, limits)
        self._attach(pooled, handle)
        limits.save(self._limits_file(pooled.id))
        return pooled

    async def fork(self, parent: PooledSession) -> PooledSession:
        # The overlay of a running sandbox could change while the fork copies it.
        async with self.using(parent) as handle, handle.paused():
            return await self.create(parent.limits, fork=parent.id)

    @asynccontextmanager
    async def using(self, pooled: PooledSession) -> AsyncIterator[Session]:
        pooled.users += 1
        try:
            async with pooled.lock:
                if pooled.handle is None:
                    began_as = (next(read_records(pooled.id)) or {}).get("kind")
                    kind: Kind = "unattended" if began_as == "unattended" else "task"
                    self._attach(pooled, await self._open(pooled.limits, kind, resume=pooled.id))
            assert pooled.handle is not None
            yield pooled.handle
        finally:
            pooled.users -= 1
            pooled.used = time.monotonic()

    async def start(
        self,
        pooled: PooledSession,
        prompt: str,
        listener: Emit | None = None,
        until: str | None = None,
        images: Sequence[Image] = (),
    ) -> asyncio.Task[TaskComplete]:
        async with self.using(pooled) as handle:
            if _writes_directly(pooled):
                self._require_turn(pooled)
                if self._revising:
                    raise Occupied("changes are being applied or undone; try again in a moment")
            task = handle.start(prompt, until=until, images=images)
            pooled.listener = listener
            return task

    async def revise(
        self,
        pooled: PooledSession,
        action: Revision,
        paths: Sequence[str],
        *,
        slash: bool,
        commands: int | None = None,
    ) -> list[str]:
        async with self.revising(pooled, writes=action != "discard") as handle:
            return await handle.revise(action, paths, slash=slash, commands=commands)

    @asynccontextmanager
    async def revising(self, pooled: PooledSession, *, writes: bool) -> AsyncIterator[Session]:
        async with self.using(pooled) as handle:
            if writes:
                self._require_turn(pooled)
            self._revising += 1
            try:
                yield handle
            finally:
                self._revising -= 1

    async def use_model(self, pooled: PooledSession, name: str) -> None:
        async with self.using(pooled) as handle:
            await handle.use_model(name)
            pooled.limits = pooled.limits.grant(model=name)
            pooled.limits.save(self._limits_file(pooled.id))

    async def close(self, pooled: PooledSession) -> None:
        """End its sandbox and free its locks. It stays stored, unless it never had a task."""
        if pooled.users or pooled.busy:
            raise Busy
        await self._close_session(pooled, keep=False)
        if not session_path(pooled.id).exists():
            self.known.pop(pooled.id, None)
            pooled.feed.end()

    async def close_idle_for_ever(self) -> None:
        while True:
            await asyncio.sleep(min(self.limits.idle_seconds / 2, 10))
            for pooled in list(self.open):
                if pooled.has_jobs:
                    pooled.used = time.monotonic()
                if pooled.idle and time.monotonic() - pooled.used > self.limits.idle_seconds:
                    await self._close_session(pooled)

    async def aclose(self) -> None:
        self._stopping = True
        await asyncio.gather(*map(self._close_session, list(self.known.values())))
        for pooled in list(self.known.values()):
            pooled.feed.end()

    def _require_turn(self, pooled: PooledSession) -> None:
        """Undo takes back all that changed during a task, so nobody else may write meanwhile."""
        for other in self.open:
            if other is not pooled and other.busy and _writes_directly(other):
                raise Occupied(
                    f"session {other.id[:8]} is writing to the project, and its undo would take "
                    "your changes with it; wait for it, or run side by side in overlay mode"
                )

    async def _open(
        self,
        limits: SessionLimits,
        kind: Kind = "task",
        asks: bool = True,
        *,
        resume: str | None = None,
        fork: str | None = None,
        name: str | None = None,
    ) -> Session:
        options = replace(limits.applied_to(self._options), resume=resume, fork=fork, name=name)
        if limits.max_cost:
            most = self._settings.limits.max_cost or limits.max_cost
            options = replace(options, max_cost=min(limits.max_cost, most))
        operator = self._operator._replace(
            confirm=None, patience=self.limits.patience if asks else 0
        )
        await self._make_room()
        self._opening += 1
        try:
            handle = await start_session(self.project, options, operator, kind)
        finally:
            self._opening -= 1
        if self._stopping:
            await handle.aclose()
        self._require_running()
        return handle

    def _attach(self, pooled: PooledSession, handle: Session) -> None:
        pooled.handle = handle
        self.open.add(pooled)
        handle.subscribe(pooled.hear)
        pooled.feed.begin(self.secrets)

    async def _make_room(self) -> None:
        self._require_running()
        while len(self.open) + self._opening >= self.limits.max_sessions:
            if not (idle := [pooled for pooled in self.open if pooled.idle]):
                raise Unavailable(
                    f"all {self.limits.max_sessions} sessions are at work; wait for one, or raise "
                    "--max-sessions"
                )
            await self._close_session(min(idle, key=lambda each: (each.has_jobs, each.used)))

    def _require_running(self) -> None:
        if self._stopping:
            raise Unavailable("the server is stopping")

    async def _close_session(self, pooled: PooledSession, keep: bool = True) -> None:
        async def shut() -> None:
            async with pooled.lock:
                if (pooled.users or pooled.busy) and not self._stopping:
                    return  # A request got in first.
                handle, pooled.handle = pooled.handle, None
                self.open.discard(pooled)
                if handle and keep:
                    handle.stream.disposable = False
                if handle and isinstance(
                    fault := await result_or_error(handle.aclose()), CakeError
                ):
                    self.say(f"session {pooled.id[:8]} did not close cleanly: {fault}")
                pooled.feed.pause()

        # A caller that is cancelled must not leave a sandbox half closed.
        await asyncio.shield(shut())

    def _limits_file(self, session_id: str) -> Path:
        return self._folder / f"{session_id}.json"


def _writes_directly(pooled: PooledSession) -> bool:
    return pooled.limits.mode == "bind" and pooled.limits.access != "read-only"
