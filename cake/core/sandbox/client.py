"""A `Sandbox` made of a worker, however that was launched."""

import asyncio
import errno
import os
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from cake.core.control_files.monitor import ControlFileMonitor
from cake.core.control_files.repair import Repaired
from cake.core.sandbox.channel import Channel, WorkerReply, WorkerStreams
from cake.core.sandbox.git_log import git_log_file
from cake.core.sandbox.interface import Command, FileChanged, Finished
from cake.core.sandbox.limits.bounds import Bounds
from cake.core.sandbox.limits.watcher import LimitWatcher
from cake.core.sandbox.network.direct import DirectNetwork
from cake.core.sandbox.network.proxy import EgressProxy
from cake.core.sandbox.network.remotes.access import RemoteAccess
from cake.core.sandbox.network.rules import Grant
from cake.core.sandbox.notes import LAST_BYTES, WallNotes
from cake.core.sandbox.policy import Policy
from cake.core.sandbox.prestart import take_worker
from cake.core.sandbox.worker import wire
from cake.core.sandbox.worker.wire import Fields
from cake.errors import SandboxError

_SECONDS_TO_ANSWER = 60.0
_SECONDS_TO_KILL = 10.0
_ENGINES = ("docker", "podman", "containerd")
_READ_PIECE = wire.MAX_REPLY // 2


class WallError(SandboxError):
    """The worker could not build a wall."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(f"cannot build the sandbox: {cause.filename}: {cause.strerror}")
        self.step = str(cause.filename)
        self.reason = f"{cause.filename}: {cause.strerror}"


class WorkerSandbox:
    """`connect` starts a worker, and is called again whenever one is lost.

    `setup` is the worker's SETUP request. It enforces `policy`, if there is one, and `mounted` says
    that it does so with mounts.
    """

    def __init__(
        self,
        backend: str,
        connect: Callable[[], Awaitable[WorkerStreams]],
        setup: Fields,
        *,
        policy: Policy | None = None,
        mounted: bool = True,
        proxy: EgressProxy | None = None,
        limits: LimitWatcher | None = None,
    ) -> None:
        self.backend = backend
        self.python = os.path.realpath(sys.executable)
        self.lingers = False
        self._has_leftovers = False
        self._jobs = 0
        self.top_pid: int | None = None
        self.on_write: Callable[[str, int], None] = lambda path, size: None
        # Through an engine's socket, a command that only waits can have files written.
        self._writes_alone = bool(
            policy
            and policy.access != "danger-full-access"
            and not any(name in str(path) for path in policy.sockets for name in _ENGINES)
        )
        self._lent: Sequence[Path] = ()
        self.on_quiet: Callable[[], None] = lambda: None
        self.renewal: Callable[[], Fields | None] = lambda: None
        """Asked before each call. What it returns goes into the setup of a new worker."""
        self.resources = ExitStack()
        """Closed after the last worker."""
        self._connect = connect
        self._setup = setup | {"relay": proxy is not None}
        self.git_marks: Path | None = None
        if log := git_log_file(setup, policy):
            self.git_marks = log.on_host
            self._setup["environment"] = setup["environment"] | log.variables
        self.git_settings: Sequence[Path] = ()
        if plan := policy and policy.git_copies:
            self.git_settings = [plan.copies[file] / file.name for file in plan.settings]
        self._monitor = None
        if policy and policy.access != "danger-full-access":
            self._monitor = ControlFileMonitor(policy, mounted=mounted)
        self._walls = WallNotes(policy, backend, setup["environment"]) if policy else None
        self._proxy = proxy
        self._limits = limits
        self.remotes: RemoteAccess | None = None
        self._channel: Channel | None = None
        self._network: DirectNetwork | None = None
        self._own_network = mounted and bool(proxy and proxy.own_network)
        self._port = 0
        self._starting = asyncio.Lock()
        self._closed = False

    @property
    def read_only_mounts(self) -> Sequence[Path]:
        mounted = list(self._monitor.mounts.inodes) if self._monitor else []
        return [] if self._lent else mounted

    @property
    def listening(self) -> frozenset[int]:
        return self._network.listening if self._network else frozenset()

    def use_remotes(self, remotes: RemoteAccess) -> None:
        """Also without a proxy, since a later session must know what commands did in this one."""
        self.remotes = remotes
        if self._proxy:
            self._proxy.remotes = remotes

    def wrote_for_git(self, path: str, ctime: int | None) -> bool:
        return bool(self._monitor and self._monitor.wrote_for_git(path, ctime))

    async def start(self) -> None:
        try:
            await self._worker()
        except BaseException:
            await self.aclose()
            raise

    async def run(self, command: Command) -> Finished:
        last = bytearray()
        with self._limits.watching() if self._limits else nullcontext() as call:
            finished = await self._run_within_walls(command, last)
        if self._limits:
            return self._limits.explain(call, command, finished, bytes(last) + finished.tail)
        return finished

    async def _run_within_walls(self, command: Command, last: bytearray) -> Finished:
        if command.on_background:
            writing = self._as_job(command.on_background)
        else:
            writing = self._writing(() if command.host_git else command.argv)
        async with writing as channel:
            since = self._walls.begin() if self._walls else 0
            if command.host_git and self._monitor:
                env = {**command.env, **self._monitor.host_git_environment()}
                command = command._replace(env=env)
            if network := self._network:
                with network.grant(command) as (grant, fields):
                    fields["env"] = {**grant.environment(self._port), **command.env}
                    grant.ask = command.ask
                    if command.on_notes:
                        command.on_notes(partial(network.notes_so_far, grant, last))
                    with self._remotes_watched(not command.host_git) as remotes:
                        fields["git_relay"] = remotes and remotes.plan(self.python)
                        finished = await self._run(channel, command, fields, last, grant)
                    await network.explain(grant, bytes(last) + finished.tail)
            else:
                grant = None
                with self._remotes_watched(not command.host_git):
                    finished = await self._run(channel, command, {"env": dict(command.env)}, last)
        notes = list(grant.notes) if grant else []
        if self._walls and not notes:
            output = bytes(last) + finished.tail
            failed = finished.exit_code != 0
            notes = self._walls.after_command(command, output, failed=failed, since=since)
        return finished._replace(notes=notes, refused_hosts=list(grant.refused) if grant else [])

    async def read(self, path: str, *, limit: int, offset: int = 0) -> bytes:
        channel, data = await self._worker(), bytearray()
        while True:
            piece = min(limit - len(data), _READ_PIECE)
            request = {"path": path, "offset": offset + len(data), "limit": piece}
            reply = await self._on_file(channel, wire.READ, request)
            data += reply.data[:piece]
            if len(reply.data) < piece or len(data) >= limit:
                return bytes(data)

    async def locate(self, path: str) -> tuple[str, str]:
        channel = await self._worker()
        reply = await self._on_file(channel, wire.LOCATE, {"path": path})
        return channel.field(reply, "path", str), channel.field(reply, "stamp", str)

    async def write(self, path: str, data: bytes, *, stamp: str | None = None) -> bool:
        async with self._writing() as channel:
            self.on_write(os.path.join(str(self._setup["cwd"]), path), len(data))
            with self._remotes_watched():
                reply = await self._on_file(
                    channel, wire.WRITE, {"path": path, "stamp": stamp}, data
                )
            return channel.field(reply, "new", bool)

    async def list_dir(self, path: str) -> list[str]:
        reply = await self._on_file(await self._worker(), wire.LIST, {"path": path})
        return os.fsdecode(reply.data).split("\0") if reply.data else []

    def wall_note(self, path: str, *, written: bool) -> str | None:
        return self._walls.after_file_tool(path, written=written) if self._walls else None

    @asynccontextmanager
    async def stopped(self) -> AsyncIterator[None]:
        async with self._starting:
            await self._retire()
            yield

    async def restore_control_files(self) -> list[Repaired]:
        return self._monitor.report() if self._monitor else []

    async def aclose(self) -> list[Repaired]:
        self._closed = True
        await self._retire()
        if self.git_marks:
            with suppress(OSError):
                self.git_marks.unlink()
        self.resources.close()
        if self._proxy:
            await self._proxy.aclose()
        return await self._monitor.finish() if self._monitor else []

    async def _run(
        self,
        channel: Channel,
        command: Command,
        fields: Fields,
        last: bytearray,
        grant: Grant | None = None,
    ) -> Finished:
        """`last` collects the end of both streams, also of a command that keeps nothing."""
        kept = {1: bytearray(), 2: bytearray()}
        trouble: list[Exception] = []

        def collect(stream: int, data: bytes) -> None:
            last[:] = (last + data[-LAST_BYTES:])[-LAST_BYTES:]
            if command.keep is not None:
                if len(kept[stream]) + len(data) > command.keep:
                    raise ValueError("more output than was asked for")
                kept[stream] += data
            if command.on_output and not trouble:
                try:
                    command.on_output(stream, data)
                except Exception as error:  # The caller's, such as a closed pipe.
                    trouble.append(error)
                    channel.send(wire.KILL, number)

        request = {
            "argv": list(command.argv),
            **fields,
            "merge_stderr": command.merge_stderr,
            "keep": command.keep,
            "kill_after": command.kill_after,
        }
        number, pending = channel.request(wire.RUN, request, command.stdin, collect)
        try:
            in_time = await _ends_in_time(pending, command.timeout, grant)
        finally:
            if not pending.done():
                channel.send(wire.KILL, number)
                with suppress(SandboxError, OSError):
                    await channel.wait(pending, _SECONDS_TO_KILL)
        if trouble:
            raise trouble[0]
        if isinstance(pending.exception(), OSError):
            raise SandboxError(channel.abandon("answered with nonsense"))
        reply = pending.result()
        return Finished(
            exit_code=channel.field(reply, "code", int) & 0xFF,
            output=bytes(kept[1]),
            tail=reply.data[-wire.TAIL :],
            size=channel.field(reply, "size", int),
            stderr=bytes(kept[2]),
            timed_out=not in_time,
        )

    async def _on_file(
        self, channel: Channel, kind: int, request: Fields, data: bytes = b""
    ) -> WorkerReply:
        path = request["path"]
        try:
            return await channel.wait(channel.request(kind, request, data)[1], _SECONDS_TO_ANSWER)
        except OSError as error:
            wall = self._walls and self._walls.after_error(error, path, writing=kind == wire.WRITE)
            text = f"{error.strerror}. {wall.removesuffix('.')}" if wall else error.strerror
            failure = FileChanged if error.errno == errno.ESTALE else OSError
            raise failure(error.errno, text, path) from None

    @asynccontextmanager
    async def _writing(self, argv: Sequence[str] = ()) -> AsyncIterator[Channel]:
        channel = await self._worker()
        if not self._monitor:
            yield channel
            return
        await self._monitor.ready()
        if (mounts := self._monitor.mounts).to_renew and not self._monitor.lent:
            pending = self._monitor.renewal = channel.request(wire.REMOUNT, {})[1]
            reply = await channel.wait(pending, _SECONDS_TO_ANSWER)
            mounts.renewed(worked="root" in self._setup and channel.field(reply, "mounted", bool))
        with self._monitor.watching(argv):
            self._lent = self._monitor.lent
            try:
                yield channel
            finally:
                if channel.lost:
                    await channel.aclose()

    @asynccontextmanager
    async def _as_job(self, on_start: Callable[[], None]) -> AsyncIterator[Channel]:
        """A job writes between calls and prompts, so it is watched as a background process."""
        with ExitStack() as stack:
            async with self._writing() as channel:
                self._count_jobs(1)
                stack.callback(self._count_jobs, -1)
            try:
                on_start()
                yield channel
            finally:
                if channel.lost:
                    await channel.aclose()

    def _count_jobs(self, change: int) -> None:
        self._jobs += change
        self._update_lingering()

    def _update_lingering(self) -> None:
        self.lingers = self._has_leftovers or bool(self._jobs)
        if self._limits:
            self._limits.lingers = self.lingers
        if self.remotes:
            self.remotes.set_background(self.lingers)
        if self._monitor:
            self._monitor.set_background(self.lingers)
        if not self.lingers:
            self.on_quiet()

    def _remotes_watched(
        self, may_write: bool = True
    ) -> AbstractContextManager[RemoteAccess | None]:
        return self.remotes.watching() if self.remotes and may_write else nullcontext()

    def _renew_mounts_early(self) -> asyncio.Future[WorkerReply] | None:
        """Nothing relies on its success, since the next call renews them again."""
        if "root" in self._setup and self._channel and not self._channel.lost:
            _, reply = self._channel.request(wire.REMOUNT, {})
            reply.add_done_callback(asyncio.Future.exception)
            return reply
        return None

    async def _worker(self) -> Channel:
        async with self._starting:
            if self._closed:
                raise SandboxError("the sandbox is closed")
            if (changes := self.renewal()) is not None:
                self._setup |= changes
                if self._channel:
                    self._channel.abandon("was replaced, to cover a file in [sandbox] hide")
            if self._channel and not self._channel.lost:
                return self._channel
            await self._retire()
            line = await self._connect()
            channel = self._channel = Channel(line, self._on_event)
            if self._limits:
                self._limits.attach(line.pid, is_child=self.backend != "docker")
            self.top_pid = line.pid if self._writes_alone else None
            if self._monitor:
                self._monitor.process = line.pid
                self._monitor.on_dropped = self._renew_mounts_early
            self._network = DirectNetwork(self._proxy, channel.send) if self._proxy else None
            if self._network and self._own_network:
                self._setup["network"] = self._network.setup()
            try:
                _, pending = channel.request(wire.SETUP, self._setup)
                if self._monitor:  # Only now, or its thread would hold the request up.
                    self._monitor.refresh_approved()
                reply = await channel.wait(pending, _SECONDS_TO_ANSWER)
            except BaseException as error:
                channel.abandon("did not start")
                if isinstance(error, OSError):
                    raise WallError(error) from None
                raise
            self._port = channel.field(reply, "port", int) if self._proxy else 0
            return channel

    async def _retire(self) -> None:
        if self._channel:
            await self._channel.aclose()
            self._on_event(wire.QUIET, 0, b"")
        if self._limits:
            self._limits.detach()
        if self._network:
            await self._network.aclose()

    def _on_event(self, kind: int, number: int, data: bytes) -> None:
        if kind in (wire.BUSY, wire.QUIET):
            self._has_leftovers = kind == wire.BUSY
            self._update_lingering()
        elif self._network:
            self._network.handle(kind, number, data)
        else:
            raise ValueError("unknown frame")


async def _ends_in_time(
    pending: asyncio.Future[WorkerReply], timeout: float | None, grant: Grant | None
) -> bool:
    """The clock stands still while the user is being asked."""
    started, left = time.monotonic(), timeout
    while not (await asyncio.wait([pending], timeout=left))[0]:
        left = (timeout or 0) + started + (grant.waited if grant else 0) - time.monotonic()
        if left <= 0:
            return False
        left = max(left, 0.05)
    return True


async def open_on_host(
    backend: str,
    setup: Fields,
    bounds: Bounds,
    policy: Policy | None = None,
    proxy: EgressProxy | None = None,
) -> WorkerSandbox:
    """A sandbox whose worker is a child of this process, and builds the walls itself."""
    setup |= {"temporary_bytes": bounds.temporary, "process_ceiling": bounds.process_ceiling}
    limits = LimitWatcher(bounds, setup, policy)
    sandbox = WorkerSandbox(
        backend, _connect, setup, policy=policy, mounted="root" in setup, proxy=proxy, limits=limits
    )
    await sandbox.start()
    return sandbox


async def _connect() -> WorkerStreams:
    try:
        process, line = take_worker()
    except OSError as error:
        raise SandboxError(f"cannot start the sandbox's worker: {error}") from error
    reader, writer = await asyncio.open_connection(sock=line, limit=1 << 20)

    async def stop() -> None:
        # The closed line is the signal. The process ends last, after all that ran under it.
        for _ in range(10_000):
            if process.poll() is not None:
                return
            await asyncio.sleep(0.001)
        process.kill()

    return WorkerStreams(reader, writer, stop, process.pid)
