"""One task in a session of its own, with nobody to ask."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from cake.agent.events import Changed, Event, TaskComplete
from cake.agent.session import Busy
from cake.presentation.closing import closing_lines
from cake.serve.limits import Occupied
from cake.serve.pool import Pool, PooledSession
from cake.text import one_line, plural


async def run_unattended(
    pool: Pool,
    pooled: PooledSession,
    label: str,
    prompt: str,
    timeout: float,
    record: Callable[[bool, str], None],
    until: str | None = None,
) -> None:
    """`record` hears whether the run succeeded and how it ended, even if it is cancelled.

    That text is in cake's words only, since it is kept where later prompts come from.
    """
    succeeded, text = False, "the server stopped"
    lines: list[str] = []

    def hear(event: Event) -> None:
        if isinstance(event, Changed):
            lines.extend(event.lines)

    pool.say(f"{label}: started session {pooled.id[:8]}")
    try:
        done, late = await _run(pool, pooled, prompt, until, timeout, hear)
        text = f"timed out after {timeout:g} s" if late or done is None else done.subtype
        if done and done.permission_denials:
            text += f", {plural(len(done.permission_denials), 'call')} denied"
        succeeded = done is not None and not done.is_error
        if done and done.check and (done.check["changed_tests"] or done.check["changed_check"]):
            text += ", changed tests or the check"
        text = text if succeeded else f"failed: {text}"
        lines += [line.text for line in closing_lines(done)] if done else []
        error = f": {one_line(done.error, 300)}" if done and done.error and not late else ""
        pool.say("\n  ".join([f"{label}: {text}{error}", *lines]))
        # An open overlay is locked, and `cake apply` is what comes next.
        with suppress(Busy):
            await pool.close(pooled)
    except Exception:
        succeeded, text = False, "it could not run"
        raise
    finally:
        record(succeeded, text)


async def _run(
    pool: Pool,
    pooled: PooledSession,
    prompt: str,
    until: str | None,
    timeout: float,
    hear: Callable[[Event], None],
) -> tuple[TaskComplete | None, bool]:
    """The closing record, if the task ever had its turn, and whether time ran out."""
    task = None
    async with pool.using(pooled) as handle:
        handle.resources.sandbox.jobs.end_with_task = True
        handle.deadline = time.monotonic() + timeout
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while task is None:
                    try:
                        task = await pool.start(pooled, prompt, hear, until)
                    except Occupied:
                        await asyncio.sleep(0.5)
                handle.deadline = None  # The task has taken it, and a later one has none.
                return await asyncio.shield(task), False
        await handle.interrupt()
        return (await asyncio.shield(task) if task else None), True


class WarnOnce:
    """Says a lasting problem once, not at every tick."""

    def __init__(self, say: Callable[[str], None], subject: str) -> None:
        self._say = say
        self._subject = subject
        self._last = ""

    def about(self, result: object) -> None:
        if isinstance(result, asyncio.CancelledError):
            raise result
        problem = str(result) if isinstance(result, Exception) else ""
        if problem and problem != self._last:
            self._say(f"{self._subject}: {problem}")
        self._last = problem
