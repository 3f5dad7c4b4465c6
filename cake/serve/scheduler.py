"""Runs schedules when they are due: at most once for each firing, and never beside themselves."""

import asyncio
import time

from cake.agent.outcome import attempt
from cake.errors import CakeError
from cake.serve.pool import Pool
from cake.serve.schedules import RUNNING, Schedule, Schedules
from cake.serve.unattended import WarnOnce, run_unattended

LATE_SECONDS = 300
"""A firing that is older, because the server was down or asleep, is skipped."""


class Scheduler:
    def __init__(self, pool: Pool) -> None:
        self.running: dict[str, asyncio.Task[None]] = {}
        self._pool = pool
        self._schedules = Schedules(pool.project)
        for schedule in self._schedules.all():
            if schedule.last_outcome == RUNNING:
                self._note(schedule, schedule.last_session, "the server stopped")

    async def run_for_ever(self) -> None:
        grumbler = WarnOnce(self._pool.say, "schedules")
        try:
            while True:
                grumbler.about(await attempt(self.tick(time.time())))
                await asyncio.sleep(1)
        finally:
            for task in self.running.values():
                task.cancel()
            await asyncio.gather(*self.running.values(), return_exceptions=True)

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
            self.running[schedule.name] = asyncio.create_task(self._see_through(schedule))

    async def _see_through(self, schedule: Schedule) -> None:
        try:
            if isinstance(fault := await attempt(self._run(schedule)), CakeError):
                self._pool.say(f"schedule {schedule.name}: {fault}")
                self._note(schedule, None, f"could not run: {fault}")
        finally:
            del self.running[schedule.name]

    async def _run(self, schedule: Schedule) -> None:
        terms = self._pool.unattended(schedule.mode, schedule.model)
        seat = await self._pool.create(terms, "unattended", asks=False)
        self._note(schedule, seat.id, RUNNING)
        await run_unattended(
            self._pool,
            seat,
            f"schedule {schedule.name}",
            schedule.prompt,
            schedule.timeout_secs,
            lambda outcome: self._note(schedule, seat.id, outcome.text),
        )

    def _note(self, schedule: Schedule, session_id: str | None, outcome: str) -> None:
        with self._schedules.editing() as schedules:
            for stored in schedules:
                if stored.name == schedule.name:
                    stored.last_session, stored.last_outcome = session_id, outcome


def _due(schedule: Schedule, after: float, now: float) -> bool:
    firing = schedule.next_after(after)
    return firing is not None and firing.timestamp() <= now
