"""One task in several sessions side by side, and the choice of the best result."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

from cake.agent.attachments import Attachment
from cake.agent.cost import Ledger
from cake.agent.events import Changed, Event, Said, TaskComplete
from cake.agent.ranking import AttemptChange, measure
from cake.agent.resources import Operator
from cake.agent.session import Session
from cake.agent.start import ask_trust, start_session
from cake.agent.task import result_or_error
from cake.config.options import AttemptOptions, Options
from cake.config.project import Project
from cake.config.settings import Settings
from cake.core.changes.store.history import ChangeHistory
from cake.errors import CakeError, SandboxError, SetupError
from cake.providers.choose import find_model
from cake.store.images import Image
from cake.store.sessions import bring_forward, find_session, set_aside

Standing = Literal[
    "won",
    "not_started",
    "failed",
    "changed_tests",
    "changed_check",
    "no_change",
    "larger",
    "tied",
]

_RULES = (
    "This task is one of several independent attempts, and the smallest change that passes the"
    " check is kept. One that edits, deletes or skips an existing test, or changes the check's"
    " scripts or configuration, is not kept; put any new test in a new file. Do not push: that is"
    " refused, whatever the settings say. These rules end with this task."
)


@dataclass
class TaskAttempt:
    number: int
    model: str | None
    session_id: str | None = None
    transcript: Path | None = None
    done: TaskComplete | None = None
    changed: Changed | None = None
    work: AttemptChange | None = None
    error: CakeError | None = None
    """What kept it from starting, or from being measured."""
    standing: Standing = "not_started"


class Attempts:
    def __init__(
        self, project: Project, options: Options, count: int, models: Sequence[str]
    ) -> None:
        """The attempts take the `models` in turn."""
        self.all = [
            TaskAttempt(index + 1, models[index % len(models)] if models else None)
            for index in range(count)
        ]
        self.winner: TaskAttempt | None = None
        self.interrupted = False
        self.ledger = Ledger()
        self.project = project
        self._options = replace(
            AttemptOptions(**vars(options)),
            sandbox_mode="overlay",
            apply_on_success=False,
            fork=options.fork and find_session(project, options.fork),
            # A note would reach the other attempts, and outlast one that was wrong.
            overrides=(*options.overrides, 'tools.exclude=["Remember"]'),
        )
        self._sessions: dict[int, Session] = {}

    async def run(
        self,
        prompt: str,
        attached: Sequence[Attachment],
        operator: Operator,
        listen: Callable[[TaskAttempt, Event], None],
    ) -> None:
        """Once the attempts have begun, cancelling ends them, and those that are done compete."""
        # Every session would give the same warnings.
        operator = operator._replace(on_warning=cache(operator.warn))
        async with AsyncExitStack() as stack:
            await self._open_all(operator, stack)
            images = await next(iter(self._sessions.values())).load_images(attached)
            running = [self._begin(each, prompt, images, listen) for each in self._opened()]
            try:
                await asyncio.wait(running)
            except asyncio.CancelledError:
                self.interrupted = True
                for session in self._sessions.values():
                    await session.interrupt()
                await asyncio.wait(running)
        self._choose()

    def _opened(self) -> list[TaskAttempt]:
        return [each for each in self.all if each.number in self._sessions]

    async def _open_all(self, operator: Operator, stack: AsyncExitStack) -> None:
        """A fault in flags or settings refuses the whole run, before anything is spent."""
        settings = ask_trust(self.project, self._options, operator).settings
        _require_own_walls(settings)
        for name in {each.model for each in self.all if each.model}:
            await find_model(settings.with_default_model(name), lambda _: None)

        async def open_one(each: TaskAttempt) -> None:
            options = replace(self._options, model=each.model)
            session = await result_or_error(start_session(self.project, options, operator))
            if isinstance(session, Session):
                self._sessions[each.number] = await stack.enter_async_context(aclosing(session))
            elif isinstance(session, CakeError):
                each.error = session
            else:
                raise session

        # The first goes alone, so that a question is asked once and a refusal is quick.
        first, *rest = self.all
        await open_one(first)
        if first.error:
            raise first.error
        async with asyncio.TaskGroup() as group:
            for each in rest:
                group.create_task(open_one(each))
        for each in rest:
            if isinstance(each.error, SetupError) and not isinstance(each.error, SandboxError):
                raise each.error
            if each.error:
                operator.warn(f"attempt {each.number} did not start: {each.error}")

    def _begin(
        self,
        each: TaskAttempt,
        prompt: str,
        images: Sequence[Image],
        listen: Callable[[TaskAttempt, Event], None],
    ) -> asyncio.Task[None]:
        session = self._sessions[each.number]
        each.session_id, each.transcript = session.id, session.transcript_path
        each.model = session.model_name
        # From the start, so that not even a kill leaves an unfinished attempt for `cake apply`.
        set_aside(session.id)
        session.resources.providers.ledger.shared = self.ledger

        def hear(event: Event) -> None:
            if isinstance(event, Changed):
                each.changed = event
            listen(each, event)

        session.subscribe(hear)
        session.stream.emit(Said("developer", _RULES))
        task = session.start(prompt, last=True, images=images)

        async def finish() -> AttemptChange:
            async with aclosing(session):
                each.done = await task
            check = str(self._options.until)
            return await asyncio.to_thread(measure, self.project, session.id, check)

        async def see_through() -> None:
            if isinstance(work := await result_or_error(finish()), AttemptChange):
                each.work = work
            elif isinstance(work, CakeError):
                each.error = work

        return asyncio.create_task(see_through())

    def _choose(self) -> None:
        sizes = {}
        for each in self._opened():
            if not (each.done and each.work) or each.done.is_error:
                each.standing = "failed"
            elif each.work.changed_tests:
                each.standing = "changed_tests"
            elif each.work.changed_check:
                each.standing = "changed_check"
            elif not (each.work.files or each.work.moved_refs):
                each.standing = "no_change"
            else:
                sizes[each.number] = each.work.size
        smallest = min(sizes.values(), default=None)
        for each in (each for each in self.all if each.number in sizes):
            if sizes[each.number] != smallest:
                each.standing = "larger"
            elif self.winner:
                each.standing = "tied"
            else:
                each.standing, self.winner = "won", each
        if self.winner and (session_id := self.winner.session_id):
            bring_forward(session_id)
            with suppress(FileNotFoundError):  # The user has discarded it meanwhile.
                ChangeHistory.of(self.project).session(session_id).touch()


def _require_own_walls(settings: Settings) -> None:
    if settings.access != "workspace-write":
        raise SetupError(
            f"--attempts stages each attempt's writes, which {settings.access} cannot do; use"
            " --sandbox workspace-write"
        )
    if settings.sandbox.backend == "landlock":
        raise SetupError(
            "--attempts needs an overlay for each attempt, and the landlock backend has none; use"
            " --sandbox-backend native or docker"
        )
    if settings.sandbox.network == "host":
        raise SetupError(
            "--attempts needs a network for each attempt, and under `host` they would share its"
            " ports; use --sandbox-network judged or none"
        )
