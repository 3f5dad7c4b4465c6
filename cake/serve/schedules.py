"""A project's schedules, kept where no sandbox shows them."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from pydantic import BaseModel, Field

from cake.client.stored import server_dir
from cake.config.options import Mode
from cake.config.project import Project
from cake.core.changes.store.records import Lock
from cake.errors import SetupError, explained
from cake.store.records import Stored
from cake.text import one_line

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


class Schedule(BaseModel):
    name: str
    cron: str
    timezone: str
    prompt: str
    model: str | None = None
    mode: Mode | None = None
    timeout_secs: int = 3600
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
            *filter(None, [self.mode, self.model]),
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
