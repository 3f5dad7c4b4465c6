"""What a batch still has to do, and doing it on this machine."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cake.agent.resources import check_tool_filters
from cake.batch.results import TaskResult, read_result
from cake.batch.source import has_uncommitted, local_commit
from cake.batch.tasks import BatchTask
from cake.batch.work import clear_work, do_task
from cake.config.load import global_settings, resolve
from cake.config.options import Options
from cake.config.project import Project
from cake.config.settings import ModelSettings, Settings
from cake.core.concurrency import allow_descriptors, together
from cake.errors import SetupError
from cake.providers import embedded
from cake.providers.choose import find_model
from cake.providers.connect import open_provider
from cake.providers.presets import is_embedded
from cake.providers.prices import require_price
from cake.providers.throttle import Throttle


class Batch:
    """Whoever runs `todo`, here or on a cluster, reports to `started` and `finished`."""

    def __init__(
        self, tasks: Sequence[BatchTask], out: Path, *, retry_failed: bool = False
    ) -> None:
        self.tasks, self.out = tasks, out
        self.results: dict[str, TaskResult] = {}
        """By id, with those that stand from earlier runs."""
        self.todo: list[BatchTask] = []
        self.running: dict[str, BatchTask] = {}
        self.stopped: str | None = None
        """Why the rest was not started."""
        self.seconds_to_wait: Callable[[], float] = lambda: 0
        """For a rate limit."""
        self.on_result: Callable[[TaskResult], None] = lambda result: None
        standing = ("passed",) if retry_failed else ("passed", "failed")
        for task in tasks:
            if (result := read_result(out, task)) and result.status in standing:
                self.results[task.id] = _brief(result)
            else:
                self.todo.append(task)

    def started(self, task: BatchTask) -> None:
        self.running[task.id] = task

    def finished(self, result: TaskResult) -> None:
        self.running.pop(result.id, None)
        self.results[result.id] = _brief(result)
        self.on_result(result)

    @property
    def passed(self) -> bool:
        return sum(r.status == "passed" for r in self.results.values()) == len(self.tasks)


def _brief(result: TaskResult) -> TaskResult:
    """Without the answer, which may be long, and is in the task's folder."""
    return result.model_copy(update={"result": None, "usage": None})


async def run_here(batch: Batch, options: Options, jobs: int) -> None:
    """`options.max_cost` covers the whole run. The caller holds the folder's lock."""
    throttle, waiting = Throttle(options.max_cost), iter(batch.todo)
    batch.seconds_to_wait = lambda: throttle.seconds_to_wait
    options = replace(options, max_cost=None)

    async def work() -> None:
        while not throttle.stopped and (task := next(waiting, None)):
            batch.started(task)
            batch.finished(await do_task(task, batch.out, options, throttle))

    allow_descriptors(jobs + 1)
    clear_work(batch.out)
    try:
        await together(work() for _ in range(min(jobs, len(batch.todo))))
    finally:
        batch.stopped = throttle.stopped
        clear_work(batch.out)


def shared_settings(options: Options, say: Callable[[str], None]) -> Settings:
    """Those that every task starts from: the user's own and the flags, without any project's."""
    project = Project(Path.cwd(), Path.cwd())
    settings, _, warnings = resolve(global_settings(project), project, options)
    for warning in warnings:
        say(f"warning: {warning}")
    check_tool_filters(settings)
    return settings


class LocalCheck:
    """Finds what would keep a task from running on this machine. Nothing is fetched."""

    def __init__(self, out: Path, options: Options, say: Callable[[str], None]) -> None:
        self.uncommitted: list[str] = []
        """The repositories with work that their tasks will not see."""
        self._out, self._options, self._say = out, options, say
        self.settings = shared_settings(options, say)
        self._check_unwritable(out)
        self._embedded: list[ModelSettings] = []
        self._faults: dict[object, str | None] = {}
        self._has_checked_default = False

    async def check_models(self) -> None:
        """Those that every task needs, so that a fault in one is not blamed on each line."""
        judge = self.settings.judge
        judges = (judge.model, judge.fast_model) if judge.enabled else ()
        names = {model.name for model in self.settings.models}.intersection(judges)
        for name in filter(None, (self._options.model, *sorted(names))):
            await self._check_model(name)

    async def start_embedded(self) -> None:
        """Here the user sees the progress of a download, which no task would show."""
        for model in self._embedded:
            await embedded.start(model, self._say)

    async def __call__(self, task: BatchTask) -> None:
        faults: list[str | None] = []
        # The default model's fault is told once, and not for each line.
        if task.model or not self._has_checked_default:
            self._has_checked_default |= not task.model
            if fault := await self._once(self._check_model, task.model):
                faults.append(fault if task.model else f"with the default model: {fault}")
        if not task.is_url:
            faults.append(await self._once(self._check_repo, task.repo, task.ref))
        if any(faults):
            raise SetupError("\n".join(filter(None, faults)))

    async def _once(self, check: Callable[..., Awaitable[None]], *asked: str | None) -> str | None:
        if asked not in self._faults:
            try:
                await check(*asked)
                self._faults[asked] = None
            except SetupError as error:
                self._faults[asked] = str(error)
        return self._faults[asked]

    async def _check_model(self, name: str | None) -> None:
        wanted = self.settings.with_default_model(name or self.settings.default_model)
        model = await find_model(wanted, self._say)
        if self.settings.limits.max_cost is not None:
            require_price(model)
        if is_embedded(model):
            self._embedded.append(model)
        elif not model.api_key_command:  # Each task's session runs that.
            await open_provider(model).aclose()  # It wants the key.

    async def _check_repo(self, repo: str, ref: str | None) -> None:
        commit = await local_commit(repo, ref)
        self._check_unwritable(Path(repo))
        with suppress(SetupError):
            is_checked_out = not ref or commit == await local_commit(repo, None)
            if is_checked_out and await has_uncommitted(repo):
                self.uncommitted.append(repo)

    def _check_unwritable(self, path: Path) -> None:
        for grant in (*self.settings.directories, *self.settings.sandbox.writable):
            if path.is_relative_to(grant.resolve()) or grant.resolve().is_relative_to(path):
                raise SetupError(
                    f"your settings let commands write {grant}, so every task could change {path};"
                    " take it out of directories or [sandbox] writable"
                )
