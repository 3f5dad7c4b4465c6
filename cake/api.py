"""cake's judge, sandbox and change set, for programs. See docs/api.md."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

from cake.agent.attachments import attach
from cake.agent.command import DirectCommand
from cake.agent.events import TaskComplete
from cake.agent.session import Session
from cake.agent.start import open_session
from cake.config.options import Options
from cake.core.changes.results import Conflict
from cake.core.judge.verdict import Ruling
from cake.errors import CakeError, LimitError, SetupError

__all__ = [
    "Blocked",
    "CakeError",
    "Conflict",
    "JudgeUnavailable",
    "LimitError",
    "Options",
    "Result",
    "Ruling",
    "SetupError",
    "TaskComplete",
    "Workspace",
    "open_workspace",
    "run_task",
]

MAX_OUTPUT_BYTES = 64 << 20
MAX_STDIN_BYTES = 256 << 20


class Blocked(CakeError):
    """The judge or a hook refused the command, and it did not run."""


class JudgeUnavailable(CakeError):
    """There was no verdict, so the command did not run."""


class Result(NamedTuple):
    exit_code: int
    stdout: bytes
    stderr: bytes
    timed_out: bool
    truncated: bool
    """Whether a stream went past `MAX_OUTPUT_BYTES`, where it was cut."""
    notes: Sequence[str]
    """The walls that the command hit, with the settings that open them."""


class Workspace:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.session_id = session.id

    async def check(
        self, command: str, *, reason: str | None = None, hosts: Sequence[str] = ()
    ) -> Ruling:
        """The judge's ruling. Nothing runs."""
        self._check_cost()
        return await self._session.resources.judge.rule(command, reason, hosts)

    async def run(
        self,
        command: str | Sequence[str],
        *,
        reason: str | None = None,
        hosts: Sequence[str] = (),
        stdin: bytes = b"",
        timeout: float | None = None,
    ) -> Result:
        """Judge a shell string or an argument vector, and run it in the sandbox."""
        if len(stdin) > MAX_STDIN_BYTES:
            raise CakeError(f"stdin is over {MAX_STDIN_BYTES >> 20} MiB; put it in a file instead")
        self._check_cost()
        streams = {1: bytearray(), 2: bytearray()}

        def keep(stream: int, data: bytes) -> None:
            streams[stream] += data[: MAX_OUTPUT_BYTES + 1 - len(streams[stream])]

        direct = DirectCommand(self._session, command, stdin=stdin, timeout=timeout, on_output=keep)
        output = await direct.submit(hosts=hosts, reason=reason)
        if (done := direct.finished) is None:
            kinds = {"blocked": Blocked, "unjudged": JudgeUnavailable, None: CakeError}
            raise kinds[output.refusal](output.cause)
        stdout, stderr = (bytes(data[:MAX_OUTPUT_BYTES]) for data in streams.values())
        truncated = max(map(len, streams.values())) > MAX_OUTPUT_BYTES
        return Result(done.exit_code, stdout, stderr, done.timed_out, truncated, done.notes)

    def cost(self) -> float | None:
        """What the judge has cost so far in US dollars, or `None` if that is unknown."""
        total: float | None = self._session.resources.providers.ledger.session_cost()["total"]
        return total

    def _check_cost(self) -> None:
        """Each call is a task of its own, so here the limit is on them all."""
        resources = self._session.resources
        resources.providers.ledger.check(resources.settings.limits.max_cost)

    async def changes(self) -> dict[str, Any]:
        """What `cake diff --json` prints."""
        return await self._session.changes()

    async def patch(self, *paths: str) -> bytes:
        return await self._session.inspect(lambda review: review.patch(paths))

    async def apply(self, *paths: str) -> list[str]:
        return await self._session.revise("apply", paths)

    async def discard(self, *paths: str) -> list[str]:
        return await self._session.revise("discard", paths)

    async def undo(self, *paths: str, commands: int | None = None) -> list[str]:
        return await self._session.revise("undo", paths, commands=commands)

    async def redo(self, *paths: str) -> list[str]:
        return await self._session.revise("redo", paths)


@asynccontextmanager
async def open_workspace(
    path: str | Path = ".", options: Options | None = None
) -> AsyncIterator[Workspace]:
    """One sandbox on the project at `path`, under the user's settings."""
    async with open_session(options or Options(), cwd=Path(path), kind="exec") as session:
        yield Workspace(session)


async def run_task(
    task: str,
    path: str | Path = ".",
    options: Options | None = None,
    *,
    images: Sequence[str | Path] = (),
) -> TaskComplete:
    """Have the agent do one task, as `cake "task"` does. A task that fails raises nothing."""
    if not task.strip():
        raise SetupError("there is no task; say what the agent should do")
    async with open_session(options or Options(), cwd=Path(path)) as session:
        attached = [attach(image, session.resources.project.root) for image in images]
        return await session.prompt(task, last=True, images=attached)
