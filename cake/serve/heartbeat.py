"""Works through the ledger, one task at each beat."""

import asyncio
import time

from cake.agent.outcome import attempt
from cake.client.stored import server_dir
from cake.serve.ledger import Ledger
from cake.serve.pool import Pool
from cake.serve.settings import HeartbeatSettings
from cake.serve.unattended import UnattendedResult, WarnOnce, run_unattended
from cake.store.records import Stored
from cake.text import one_line


class _LastBeat(Stored):
    time: float


class Heartbeat:
    def __init__(self, pool: Pool, settings: HeartbeatSettings) -> None:
        self.settings = settings
        self.ledger = Ledger(server_dir(pool.project) / "HEARTBEAT.md")
        self._pool = pool
        self._terms = pool.unattended(settings.mode, settings.model)
        self._stamp = server_dir(pool.project) / "heartbeat.json"
        self._ending: dict[str, tuple[str, str]] = {}
        """The last task's, in case the ledger was half edited then, or an editor saves over it."""
        self._settle()

    async def run_for_ever(self) -> None:
        grumbler = WarnOnce(self._pool.say, "heartbeat")
        interval = self.settings.interval_secs
        last = _LastBeat.load(self._stamp)
        # A restart keeps the rhythm; it does not add a beat.
        await asyncio.sleep(min(interval, last.time + interval - time.time()) if last else 0)
        while True:
            grumbler.about(await attempt(self.beat()))
            await asyncio.sleep(interval)

    async def beat(self) -> None:
        _LastBeat(time=time.time()).save(self._stamp)
        self._settle()
        pending = self.ledger.tasks("pending")
        if not pending and not self.settings.prompt.strip():
            return
        # The session opens first, so that broken settings leave a task pending.
        seat = await self._pool.create(self._terms, "unattended", asks=False)
        task = self.ledger.move(pending[0].id, "in-progress") if pending else None
        if pending and task is None:
            await self._pool.close(seat)
            return

        def record(outcome: UnattendedResult) -> None:
            if task:
                state = "done" if outcome.succeeded else "failed"
                self._ending = {task.id: (state, f"{outcome.text}, session {seat.id[:8]}")}
                self._settle()

        await run_unattended(
            self._pool,
            seat,
            f"heartbeat {one_line(task.id, 80)}" if task else "heartbeat",
            task.prompt if task else self.settings.prompt,
            self.settings.timeout_secs,
            record,
        )

    def _settle(self) -> None:
        """No run is under way, so no task is in progress. One cut short may have done half."""
        for task in self.ledger.tasks("in-progress"):
            ending = self._ending.get(task.id, ("failed", "the server stopped"))
            self.ledger.move(task.id, *ending)
