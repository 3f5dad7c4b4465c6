"""A project's schedules, kept where no sandbox shows them, and run when they are due."""

import asyncio
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from pydantic import BaseModel, Field

from cake.agent.task import result_or_error
from cake.client.registry import server_dir
from cake.config.options import Mode, Options
from cake.config.project import Project
from cake.core.changes.store.records import Lock
from cake.core.concurrency import cancel_all
from cake.errors import CakeError, SetupError, explained
from cake.serve.pool import Pool
from cake.serve.unattended import WarnOnce, run_unattended
from cake.store.records import Stored
from cake.text import dollars, one_line

MAX_SCHEDULES = 200
MAX_PROMPT_CHARS = 20_000
RUNNING = "running"
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
LATE_SECONDS = 300
"""A firing that is older, because the server was down or asleep, is skipped."""


class Schedule(BaseModel):
    name: str
    cron: str
    timezone: str
    prompt: str
    model: str | None = None
    mode: Mode | None = None
    until: str | None = None
    timeout_secs: int = 3600
    max_cost: float | None = None
    settled: float = Field(default_factory=time.time)
    """Every firing up to this time has been run or skipped."""
    last_session: str | None = None
    last_outcome: str | None = None

    def next_after(self, moment: float) -> datetime | None:
        start = datetime.fromtimestamp(moment, ZoneInfo(self.timezone))
        firings = CronSim(_NICKNAMES.get(self.cron, self.cron), start)
        # In the hour that repeats when clocks go back, the first answer may lie in the past.
        return next((firing for firing in firings if firing.timestamp() > moment), None)

    def describe(self) -> str:
        coming = self.next_after(time.time())
        parts = [
            f"{self.name}: {self.cron} ({self.timezone})",
            f"next {coming:%Y-%m-%d %H:%M}" if coming else "never again",
            *filter(None, [self.mode, self.model, self.until and f"until `{self.until}`"]),
            *([f"at most {dollars(self.max_cost)}"] if self.max_cost else []),
        ]
        if self.last_outcome:
            session = f" (session {self.last_session[:8]})" if self.last_session else ""
            parts.append(f"last: {self.last_outcome}{session}")
        return f"{one_line(', '.join(parts))}\n  {one_line(self.prompt, 200)}"


class _File(Stored):
    schedules: list[Schedule]


class Schedules:
    def __init__(self, project: Project) -> None:
        self._path = server_dir(project) / "schedules.json"

    def all(self) -> list[Schedule]:
        stored = _File.load(self._path)
        return stored.schedules if stored else []

    @contextmanager
    def editing(self) -> Iterator[list[Schedule]]:
        with explained("change the schedules"), Lock(self._path.with_suffix(".lock")):
            schedules = self.all()
            yield schedules
            _File(schedules=schedules).save(self._path)

    def add(self, schedule: Schedule) -> None:
        schedule.cron = " ".join(schedule.cron.lower().split())
        _check(schedule)
        with self.editing() as schedules:
            if any(other.name == schedule.name for other in schedules):
                raise SetupError(f"there is a schedule {schedule.name!r} already; remove it first")
            if len(schedules) >= MAX_SCHEDULES:
                raise SetupError(f"a project can have {MAX_SCHEDULES} schedules; remove one")
            schedules.append(schedule)

    def remove(self, name: str) -> None:
        with self.editing() as schedules:
            names = [schedule.name for schedule in schedules]
            if name not in names:
                known = ", ".join(names) or "none"
                raise SetupError(f"there is no schedule {name!r}; this project has: {known}")
            del schedules[names.index(name)]


def local_timezone() -> str:
    named = os.environ.get("TZ", "").lstrip(":")
    if named and not named.startswith("/"):
        return named
    _, found, name = os.path.realpath(named or "/etc/localtime").rpartition("/zoneinfo/")
    return name if found else "UTC"


def _check(schedule: Schedule) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,63}", schedule.name):
        raise SetupError("a schedule's name has up to 64 letters, digits, dots and dashes")
    if not 0 < len(schedule.prompt.strip()) <= MAX_PROMPT_CHARS:
        raise SetupError(f"a schedule needs a task of up to {MAX_PROMPT_CHARS:,} characters")
    Options(until=schedule.until)  # It refuses an empty check.
    try:
        ZoneInfo(schedule.timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise SetupError(
            f"unknown time zone {schedule.timezone!r}; give a name such as Europe/Berlin. If that "
            "is one, install tzdata"
        ) from None
    try:
        if len(_NICKNAMES.get(schedule.cron, schedule.cron).split()) != 5:
            raise CronSimError("Wrong number of fields")
        if len(schedule.cron) > 500:
            raise CronSimError("Longer than 500 characters")
        if schedule.next_after(schedule.settled) is None:
            raise CronSimError("It never comes")
    except (CronSimError, ValueError) as error:
        raise SetupError(
            f"{one_line(schedule.cron, 80)!r} is no cron expression ({str(error).lower()}); write "
            f'"MINUTE HOUR DAY MONTH WEEKDAY", as in "30 9 * * mon-fri", or {", ".join(_NICKNAMES)}'
        ) from None


class Scheduler:
    """Runs each schedule at most once for a firing, and never beside itself."""

    def __init__(self, pool: Pool) -> None:
        self.running: dict[str, asyncio.Task[None]] = {}
        self._pool = pool
        self._schedules = Schedules(pool.project)
        for schedule in self._schedules.all():
            if schedule.last_outcome == RUNNING:
                self._note(schedule, schedule.last_session, "the server stopped")

    async def run_for_ever(self) -> None:
        problems = WarnOnce(self._pool.say, "schedules")
        try:
            while True:
                problems.about(await result_or_error(self.tick(time.time())))
                await asyncio.sleep(1)
        finally:
            await cancel_all(self.running.values())

    async def tick(self, now: float) -> None:
        if not any(_due(each, each.settled, now) for each in self._schedules.all()):
            return
        starting = []
        # A firing is on disk as taken before it starts, so no restart can repeat it.
        with self._schedules.editing() as schedules:
            for schedule in (each for each in schedules if _due(each, each.settled, now)):
                if schedule.name in self.running:
                    self._pool.say(f"schedule {schedule.name}: skipped, since it is still running")
                elif _due(schedule, max(schedule.settled, now - LATE_SECONDS), now):
                    schedule.last_session, schedule.last_outcome = None, RUNNING
                    starting.append(schedule)
                else:
                    schedule.last_session, schedule.last_outcome = None, "missed"
                    self._pool.say(f"schedule {schedule.name}: missed while the server was down")
                schedule.settled = now
        for schedule in starting:
            self.running[schedule.name] = asyncio.create_task(self._run_and_report(schedule))

    async def _run_and_report(self, schedule: Schedule) -> None:
        try:
            if isinstance(fault := await result_or_error(self._run(schedule)), CakeError):
                self._pool.say(f"schedule {schedule.name}: {fault}")
                self._note(schedule, None, f"could not run: {fault}")
        finally:
            del self.running[schedule.name]

    async def _run(self, schedule: Schedule) -> None:
        limits = self._pool.unattended(schedule.mode, schedule.model)
        limits = limits.grant(max_cost=schedule.max_cost)
        pooled = await self._pool.create(limits, "unattended", asks=False)
        self._note(schedule, pooled.id, RUNNING)
        await run_unattended(
            self._pool,
            pooled,
            f"schedule {schedule.name}",
            schedule.prompt,
            schedule.timeout_secs,
            lambda _, text: self._note(schedule, pooled.id, text),
            schedule.until,
        )

    def _note(self, schedule: Schedule, session_id: str | None, outcome: str) -> None:
        with self._schedules.editing() as schedules:
            for stored in schedules:
                if stored.name == schedule.name:
                    stored.last_session, stored.last_outcome = session_id, outcome


def _due(schedule: Schedule, after: float, now: float) -> bool:
    firing = schedule.next_after(after)
    return firing is not None and firing.timestamp() <= now
