"""Commands that go on after their call, and the tool that looks after them."""

import asyncio
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Literal

from pydantic import Field

from cake.config.settings import Limits
from cake.core.gate.tool import CallContext, Output
from cake.core.masking.secrets import MaskedProgress, ProjectSecrets
from cake.core.sandbox.interface import Command, Finished, NotesSoFar, Sandbox
from cake.errors import SandboxError, ToolError
from cake.text import one_line
from cake.tools.arguments import Arguments, TypedTool
from cake.tools.command_result import outcome, result_text
from cake.tools.outputs import OutputStore

MAX_RUNNING, MAX_KEPT = 10, 30
START_BYTES, END_BYTES = 2 << 20, 256 << 10
FIRST_LOOK_SECONDS = 1.0
"""A command that fails at once says so in the result of the call that started it."""
LONGEST_WAIT_SECONDS = 2 * 3600
SERVER_QUIET_SECONDS = (2.0, 600.0)
"""The silence of a job with a server that ends the first wait, and any later one."""
_LOOK_SECONDS = 0.25
_BY_USER = "stopped by the user"

UserAction = Literal["list", "output", "stop"]


class Job:
    def __init__(self, number: int, text: str, owner: str, sandbox: Sandbox) -> None:
        self.number, self.text, self.owner = number, text, owner
        self.sandbox = sandbox
        self.ports_before = sandbox.listening
        self.state = "running"
        self.done: Finished | None = None
        """Stays empty for a job that was stopped."""
        self.notes_so_far: NotesSoFar | None = None
        self.task: asyncio.Task[None]
        self.stop_reason = "stopped"
        self.told: set[str] = set()
        """The callers that know of its end."""
        self.watchers: list[MaskedProgress] = []
        self.was_left_serving = False
        self.was_reminded = False
        self.began = self.last_output = time.monotonic()
        self.ended: float | None = None
        self._start, self._end, self._size = bytearray(), bytearray(), 0

    @property
    def is_running(self) -> bool:
        return self.ended is None

    @property
    def status(self) -> str:
        seconds = round((self.ended or time.monotonic()) - self.began)
        return f"{self.state}, {timedelta(seconds=seconds)!s:0>8}"

    def hear(self, stream: int, data: bytes) -> None:
        room = START_BYTES - len(self._start)
        self._start += data[:room]
        self._end += data[room:]
        del self._end[:-END_BYTES]
        self._size += len(data)
        self.last_output = time.monotonic()
        for watcher in self.watchers:
            watcher.hear(stream, data)

    def get_notes_from(self, source: NotesSoFar) -> None:
        self.notes_so_far = source

    def so_far(self) -> Finished:
        done = self.done or Finished(0, b"")
        return done._replace(output=bytes(self._start), tail=bytes(self._end), size=self._size)


class Jobs:
    """Those of one session and its subagents. They are remembered when the sandbox is replaced."""

    def __init__(
        self,
        limits: Limits,
        outputs: OutputStore,
        secrets: ProjectSecrets,
        on_end: Callable[[Job], None] = lambda job: None,
    ) -> None:
        """`on_end` hears of each job that ends while no call waits for it."""
        self.end_with_task = False
        """Whether the session closes as soon as the model has answered."""
        self.is_wanted: Callable[[], bool] = lambda: False
        """Whether the user has something to say, which ends a wait."""
        self._limits, self._outputs, self._secrets = limits, outputs, secrets
        self._on_end = on_end
        self._jobs: dict[int, Job] = {}

    @property
    def running(self) -> list[Job]:
        return [job for job in self._jobs.values() if job.is_running]

    async def start(
        self, sandbox: Sandbox, text: str, command: Command, call: CallContext
    ) -> Output:
        if len(self.running) >= MAX_RUNNING:
            raise ToolError(f"{MAX_RUNNING} jobs are running; wait for one or stop one first")
        job = Job(max(self._jobs, default=0) + 1, text, call.caller, sandbox)
        self._jobs[job.number] = job
        if len(self._jobs) > MAX_KEPT:
            del self._jobs[next(n for n, old in self._jobs.items() if not old.is_running)]
        started = asyncio.Event()
        command = command._replace(
            keep=None, on_output=job.hear, on_background=started.set, on_notes=job.get_notes_from
        )
        job.task = asyncio.create_task(self._run(job, command))
        job.task.add_done_callback(lambda _: started.set())
        job.watchers.append(progress := MaskedProgress(call.secrets, call.on_output))
        try:
            # From then on the sandbox counts it as a writer, as it does this call until then.
            await started.wait()
            await asyncio.wait([job.task], timeout=FIRST_LOOK_SECONDS)
        except asyncio.CancelledError:
            job.told.add(call.caller)
            await self.stop(job)  # The model never learns its id.
            raise
        finally:
            job.watchers.remove(progress)
        advice = "You will hear when it ends; Job can wait for it."
        if self.end_with_task:
            advice += " Your final answer stops it."
        if command.timeout:
            advice += f" Its `timeout` kills it after {command.timeout:g} s."
        return await self.result(job, call.caller, advice)

    def find(self, number: int | None, caller: str = "") -> Job:
        if not self._jobs:
            raise ToolError("there are no jobs; a job ends with the cake that started it")
        if number is None:
            own = [job for job in self._jobs.values() if job.owner == caller]
            return (own or list(self._jobs.values()))[-1]
        if number not in self._jobs:
            raise ToolError(f"there is no job {number}; use {', '.join(map(str, self._jobs))}")
        return self._jobs[number]

    def listing(self) -> str:
        rows = (f"{n}  {job.status}  {one_line(job.text, 200)}" for n, job in self._jobs.items())
        return "\n".join(rows) or "There are no jobs."

    async def wait(self, job: Job, call: CallContext) -> str:
        """Says why, if it returns before the job has ended."""
        began = time.monotonic()
        job.watchers.append(progress := MaskedProgress(call.secrets, call.on_output))
        try:
            while not (await asyncio.wait([job.task], timeout=_LOOK_SECONDS))[0]:
                now = time.monotonic()
                if self.is_wanted():
                    return "The wait ended for a message from the user."
                if now - began > LONGEST_WAIT_SECONDS:
                    return "That was the longest wait. Wait again, or stop it."
                quiet = now - max(job.last_output, began if job.was_left_serving else 0)
                if quiet > SERVER_QUIET_SECONDS[job.was_left_serving] and (
                    ports := self._ports(job)
                ):
                    job.was_left_serving = True
                    return (
                        f"A server listens on port {min(ports)}, so it may never end. If it"
                        " will, wait again."
                    )
        finally:
            job.watchers.remove(progress)
        return ""

    async def stop(self, job: Job, reason: str = "stopped") -> None:
        if job.is_running and not job.task.cancelling():
            job.stop_reason = reason
            await asyncio.sleep(0)  # A task that is cancelled before its first step never runs.
            job.task.cancel()
        await asyncio.wait([job.task])

    async def stop_all(self, reason: str) -> None:
        await asyncio.gather(*(self.stop(job, reason) for job in self.running))

    async def result(self, job: Job, caller: str = "", if_running: str = "") -> Output:
        masker = await self._secrets.refresh()
        walls = await job.notes_so_far() if job.notes_so_far and not job.done else ()
        done = job.so_far()
        notes = list(done.notes or walls)
        if not job.is_running:
            job.told.add(caller)
        elif if_running:
            notes.append(if_running)
        notes.append(f"job {job.number}: {job.status}")
        is_cut = job.done is None or done.timed_out
        return Output(
            result_text(done, notes, masker, self._outputs, self._limits, is_cut=is_cut),
            f"job {job.number}: {job.state}",
            is_error=done.timed_out,
            exit_code=job.done.exit_code if job.done else None,
            refused_hosts=done.refused_hosts,
        )

    async def for_user(self, action: UserAction, number: int | None) -> str:
        if action == "list":
            return self.listing()
        job = self.find(number)
        if action == "stop":
            await self.stop(job, _BY_USER)
            return f"Job {job.number}: {job.status}"
        return (await self.result(job)).text

    def news(self, caller: str, *, of_all: bool) -> str:
        """For the model, once for each job. It holds no output, which is not to be obeyed."""
        lines = []
        for job in self._jobs.values():
            if not job.is_running and caller not in job.told and (of_all or job.owner == caller):
                job.told.add(caller)
                lines.append(f"Job {job.number} has ended ({job.status}). Job has its output.")
        return "\n".join(lines)

    def before_answer(self, caller: str) -> str:
        """What the model must hear before an answer that closes the session can stand."""
        if not self.end_with_task:
            return ""
        lines = [self.news(caller, of_all=True)]
        for job in self.running:
            if not (job.was_reminded or self._ports(job)):
                job.was_reminded = True
                lines.append(
                    f"Job {job.number} is still running, and your answer would stop it. Wait for"
                    " it if its result matters."
                )
        text = "\n".join(filter(None, lines))
        return text and f"{text}\nThen give your whole answer again."

    def _ports(self, job: Job) -> frozenset[int]:
        """Those that came up after it began, and before a later job that still runs."""
        ports = job.sandbox.listening - job.ports_before
        later = (other.ports_before for other in self.running if other.number > job.number)
        return ports.intersection(*later)

    async def _run(self, job: Job, command: Command) -> None:
        try:
            job.done = await job.sandbox.run(command)
            job.state = outcome(job.done, command.timeout)
        except asyncio.CancelledError:
            job.state = job.stop_reason
        except (SandboxError, OSError) as error:
            job.state = f"lost: {error}"
        finally:
            job.ended = time.monotonic()
        if not job.watchers and job.state not in ("stopped", _BY_USER):
            self._on_end(job)


class JobArgs(Arguments):
    action: Literal["list", "output", "wait", "stop"]
    id: int | None = Field(default=None, description="Default: the latest.")


class JobTool(TypedTool[JobArgs]):
    name = "Job"
    description = "Manage background jobs. `wait` returns when one ends, so do not poll."
    arguments = JobArgs
    category = "shell"
    usable_read_only = True
    writes = False

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    def describe(self, args: JobArgs) -> str:
        return args.action if args.id is None else f"{args.action} {args.id}"

    async def run(self, args: JobArgs, call: CallContext) -> Output:
        jobs = self._jobs
        if args.action == "list":
            return Output(jobs.listing(), f"{len(jobs.running)} running")
        job = jobs.find(args.id, call.caller)
        if args.action == "stop":
            await jobs.stop(job)
        why = await jobs.wait(job, call) if args.action == "wait" else ""
        return await jobs.result(job, call.caller, why)
