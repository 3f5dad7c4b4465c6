import asyncio
import time
from contextlib import contextmanager

import pytest


def wait_until(condition, seconds=60):
    deadline = time.perf_counter() + seconds
    while not condition():
        assert time.perf_counter() < deadline, "the condition never came true"
        time.sleep(0.01)


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


@contextmanager
def stopped_clock():
    """No timeout of this process fires meanwhile. Nor does `asyncio.sleep` end; `until` works."""
    now = time.monotonic()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now)
        yield


async def timed_from(condition, work):
    """Awaits `work`, none of whose timeouts fires before `condition` holds."""
    with stopped_clock():
        task = asyncio.ensure_future(work)
        await until(lambda: task.done() or condition())
    return await task
