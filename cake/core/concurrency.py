"""Runs coroutines side by side without letting one outlive a failure of another."""

import asyncio
import resource
import threading
from collections.abc import Callable, Collection, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


async def together(work: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    pending = list(work)
    if len(pending) < 2:
        return [await coroutine for coroutine in pending]
    # Not a TaskGroup, which drops an interrupt that comes together with a failure.
    tasks = [asyncio.create_task(coroutine) for coroutine in pending]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        for task in done:
            task.result()
    finally:
        await cancel_all(tasks)
    return [task.result() for task in tasks]


def start_in(
    tasks: set[asyncio.Task[Any]], work: Coroutine[Any, Any, Result]
) -> asyncio.Task[Result]:
    """A task that is one of `tasks` until it ends."""
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task


async def cancel_all(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Returns once they have ended, however they did."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def allow_descriptors(sessions: int) -> None:
    """A session at work takes up to about 30, and the usual limit is 1,024 or 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 64 * sessions)), hard))


async def to_the_end(work: Callable[[], Result]) -> Result:
    """A thread cannot be cancelled, so an interrupt waits for it."""
    running = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        return await asyncio.shield(running)
    finally:
        await asyncio.wait([running])


def in_daemon_thread(work: Callable[[], Result]) -> asyncio.Future[Result]:
    """Like `to_thread`, but neither an interrupt nor cake's exit waits for it."""
    result: Future[Result] = Future()

    def perform() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=perform, daemon=True).start()
    return asyncio.wrap_future(result)
