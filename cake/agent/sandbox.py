"""A session's sandbox with its change tracker, which can be lowered and raised again."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from cake.agent.events import Connected, Emit, JobState, Notice, Published
from cake.agent.snapshots import Snapshots
from cake.agent.steps import DirectSteps, StagedSteps
from cake.config.project import Project
from cake.config.settings import Settings
from cake.core.changes.staged.calls import StagedCalls
from cake.core.changes.store.history import ChangeHistory
from cake.core.changes.tracker import Tracker
from cake.core.judge.digest import Digest
from cake.core.judge.refs import stamp_refs
from cake.core.masking.secrets import ProjectSecrets
from cake.core.sandbox.interface import (
    Command,
    ConnectionAttempt,
    Finished,
    PublishedServer,
    Sandbox,
)
from cake.core.sandbox.launch import open_sandbox
from cake.core.sandbox.policy import closed_git_folders, dropped_grants, writable_roots
from cake.core.secrets.keys import key_values
from cake.presentation.control_files import closed_git_folder_sentence, repair_sentence
from cake.tools.builtin import builtin_tools
from cake.tools.jobs import Job, Jobs
from cake.tools.outputs import OutputStore
from cake.tools.seen import SeenContent
from cake.tools.undo import OwnCalls, UndoTool

MAX_RECORDED_REFUSALS = 10_000
MAX_NAMED_SERVERS = 5


@dataclass(eq=False)
class TrackedSandbox:
    """Usable once `open` has returned, and again after each `lower` and `open`."""

    project: Project
    settings: Settings
    session_id: str
    outputs: OutputStore
    protected: Sequence[Path]
    say: Callable[[str], None]
    warn: Callable[[str], None]
    confirm: Callable[[str], bool] | None
    emit: Emit = lambda event: None
    readable: Sequence[Path] = ()
    has_agent: bool = False
    publishes: bool = False
    """Whether somebody is there to open the servers that commands start."""
    planning: bool = False
    """Takes effect at the next `open`."""
    current: Sandbox = field(init=False, repr=False)
    """Do not keep it, since lowering ends it. `run` always reaches the current one."""

    def __post_init__(self) -> None:
        staged = self.settings.sandbox.mode != "bind"
        self.digest = Digest(
            self.run,
            staged=staged,
            ahead=self.has_agent,
            heard=lambda: self._tracker.recorder.heard(),
            stamp_refs=lambda names, since: stamp_refs(
                self.project, self._tracker.layers, self.current.git_settings, names, since
            ),
        )
        self._refusals = 0
        self._user_is_writing = self._has_used_home = False
        self._new_servers: dict[int, PublishedServer] = {}
        self._seen = SeenContent()
        keys = key_values(*self.settings.key_variables)
        self.secrets = ProjectSecrets(keys)
        self.jobs = Jobs(self.settings.limits, self.outputs, self.secrets, self.report_job)

    async def open(self, fork_of: str | None = None) -> Self:
        project, settings = self.project, self.in_force
        sandbox: Sandbox | None = None
        async with AsyncExitStack() as stack:
            tracker = await asyncio.to_thread(
                Tracker,
                project,
                self.session_id,
                settings.sandbox.mode,
                writable_roots(project, settings),
                fork_of=fork_of,
                progress=self.say,
                lingers=lambda: bool(sandbox and sandbox.lingers and not self._user_is_writing),
            )
            stack.push_async_callback(asyncio.to_thread, tracker.close)
            snapshots = Snapshots(tracker, writable=settings.access != "read-only", warn=self.warn)
            stack.push_async_callback(snapshots.settle)
            for path in dropped_grants(project, settings):
                self.warn(f"the grant on {path} is ignored, since cake keeps its own files there")
            if settings.access != "danger-full-access":
                for path, key in closed_git_folders(project, settings).items():
                    self.warn(closed_git_folder_sentence(path, key))
            for warning in tracker.warnings:
                self.warn(warning)
            sandbox = await open_sandbox(
                project,
                settings,
                layers=tracker.layers,
                readable=[self.outputs.folder, *self.readable],
                protected=self.protected,
                keep_home=self._has_used_home,
                on_connection=self._record,
                on_server=self._on_server if self.publishes else None,
                confirm=self.confirm,
                progress=self.say,
            )
            self._has_used_home |= settings.access != "read-only"
            recorder = tracker.recorder
            sandbox.on_quiet, sandbox.on_write = recorder.note_writers, tracker.will_write
            recorder.authorship.sandbox, recorder.git.marks = sandbox, sandbox.git_marks
            self.staged: StagedSteps | None = None
            if tracker.layers and (
                staging := ChangeHistory(project.key).session(self.session_id).overlay()
            ):
                self.staged = StagedSteps(tracker, StagedCalls(self.session_id, staging), sandbox)
                stack.push_async_callback(asyncio.to_thread, self.staged.calls.close)
            steps: OwnCalls | None = self.staged
            if settings.sandbox.mode == "bind" and settings.access != "read-only":
                steps = DirectSteps(tracker)
            self.task_tools = [UndoTool(sandbox, steps, self._seen)] if steps else []
            """Those that need the earlier calls of a task, which a lone call has none of."""
            processes = await stack.enter_async_context(AsyncExitStack())
            processes.push_async_callback(self._close, sandbox)
            # Who wrote is told from the sandbox's processes, so that comes before they end.
            processes.push_async_callback(snapshots.catch_up)
            if settings.secrets.mask:
                self._watch_secrets(sandbox, tracker)
                stack.push_async_callback(self.secrets.aclose)
            self.tools = builtin_tools(
                sandbox, project, settings, self.outputs, self._record, self._seen, steps, self.jobs
            )
            self.current, self._tracker, self.snapshots = sandbox, tracker, snapshots
            self._processes, self._everything = processes, stack.pop_all()
        return self

    @property
    def in_force(self) -> Settings:
        """The settings, as plan mode tightens them."""
        if self.planning:
            return self.settings.model_copy(update={"access": "read-only"})
        return self.settings

    @property
    def backend(self) -> str:
        return self.current.backend

    async def run(self, command: Command) -> Finished:
        return await self.current.run(command)

    async def pending_changes(self) -> int:
        return await asyncio.to_thread(self._tracker.pending)

    def begin_task(self, label: str) -> None:
        self._refusals = 0
        self.digest.invalidate()
        self.snapshots.label = label
        if self.staged:
            self.staged.begin_prompt()

    async def before_write(self, *, on_host: bool) -> None:
        await self.snapshots.taken()
        if on_host:
            await self.clear_for_host()

    @asynccontextmanager
    async def step(
        self, call_id: str, caller: str, label: str, command: str | None
    ) -> AsyncIterator[None]:
        async with (
            self.staged.writing(call_id, caller, label) if self.staged else nullcontext(),
            self.snapshots.writing(call_id, caller, label, command),
        ):
            yield

    @asynccontextmanager
    async def user_writing(self) -> AsyncIterator[None]:
        """Between tasks. What changes meanwhile is the user's, even beside a background process."""
        await self.snapshots.catch_up()
        self._user_is_writing = True
        self._tracker.recorder.note_writers()
        try:
            yield
        finally:
            await self.snapshots.catch_up()
            self._user_is_writing = False
            self._tracker.recorder.note_writers()

    def after_write(self) -> None:
        self.digest.invalidate()

    async def restore_control_files(self) -> list[str]:
        sentences = list(map(repair_sentence, await self.current.restore_control_files()))
        for sentence in sentences:
            self.emit(Notice(sentence))
        return sentences

    def new_servers(self) -> list[str]:
        servers = sorted(self._new_servers.values(), key=lambda server: server.running)
        self._new_servers.clear()
        return [
            f"Commands reach the server at localhost:{server.port}. The user opens {server.url}"
            if server.running
            else f"The server on port {server.port} has ended. The user had it at {server.url}"
            for server in servers[-MAX_NAMED_SERVERS:]
        ]

    def report_job(self, job: Job) -> None:
        self.digest.invalidate()
        self.emit(JobState(job.number, job.text, job.state))

    async def clear_for_host(self) -> None:
        """Before a program runs outside the sandbox, where it would obey a planted control file."""
        await self.digest.idle()  # The sandbox puts its check off while anything runs in it.
        await self.restore_control_files()

    async def end_processes(self) -> None:
        """End the sandbox and all that runs in it. The tracker can still sum up."""
        await self._processes.aclose()

    async def lower(self) -> None:
        await self._everything.aclose()

    def _watch_secrets(self, sandbox: Sandbox, tracker: Tracker) -> None:
        root = self.project.root
        folders = {
            str(path): str(path) for path in map(Path.resolve, (root, *self.settings.directories))
        }
        folders |= {str(layer.upper.resolve()): str(layer.lower) for layer in tracker.layers}
        self.secrets.watch(folders, sandbox, self.settings.sandbox.hide, root)
        if self.has_agent:
            self.secrets.start()

    async def _close(self, sandbox: Sandbox) -> None:
        await self.jobs.stop_all("stopped unfinished, as the sandbox closed")
        for repaired in await sandbox.aclose():
            self.emit(Notice(repair_sentence(repaired)))

    def _on_server(self, server: PublishedServer) -> None:
        if server.running:
            self.emit(Published(server.port, server.url))
        if server.running or server.port in self._new_servers:
            self._new_servers[server.port] = server

    def _record(self, made: ConnectionAttempt) -> None:
        # A refusal costs a command nothing, so a loop of them could fill the disk.
        self._refusals += not made.allowed
        if made.allowed or self._refusals <= MAX_RECORDED_REFUSALS:
            self.emit(Connected(made.host, made.port, made.allowed, made.reason))
        elif self._refusals == MAX_RECORDED_REFUSALS + 1:
            self.emit(Notice("further refused connections in this task are not recorded"))
