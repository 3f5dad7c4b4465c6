"""Lets many sessions share one rate limit and one budget. Outside `Throttle.applied`, none does."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic

from cake.config.settings import ModelSettings
from cake.providers.conversation import Delta, Listener, ProviderError, Reply
from cake.providers.prices import price_of
from cake.text import dollars

FIRST_PAUSE_SECONDS = 0.5
MAX_PAUSE_SECONDS = 60
PATIENCE_SECONDS = 3600
"""A limit that lasts longer is a spent quota."""

Send = Callable[[], Awaitable[Reply]]


class RateLimited(ProviderError):
    """The server wants fewer requests."""


class NoAccess(ProviderError):
    """The key is wrong or its credit is spent, so no other request will fare better."""


@dataclass
class _Pace:
    resume_at: float = 0
    pause: float = FIRST_PAUSE_SECONDS
    answered_at: float = 0


class Throttle:
    def __init__(self, max_cost: float | None = None) -> None:
        self.spent = 0.0
        """Counted only under `max_cost`."""
        self.stopped: str | None = None
        """Why no more requests are sent."""
        self._max_cost = max_cost
        self._paces: defaultdict[str, _Pace] = defaultdict(_Pace)
        self._stopping = asyncio.Event()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """To the requests of this task, and of those that it starts."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @property
    def seconds_to_wait(self) -> float:
        return max([0, *(pace.resume_at - monotonic() for pace in self._paces.values())])

    def stop(self, reason: str) -> None:
        self.stopped = self.stopped or reason
        self._stopping.set()

    async def send(self, model: ModelSettings, send: Send, listener: Listener | None) -> Reply:
        pace, began = self._paces[model.base_url], monotonic()
        while True:
            await self._wait(pace)
            try:
                reply = await send()
            except NoAccess:
                self.stop(f"model {model.name!r} refuses the key, or its quota is spent")
                raise
            except RateLimited as error:
                pause = max(error.retry_after or pace.pause, FIRST_PAUSE_SECONDS)
                if monotonic() + pause > began + PATIENCE_SECONDS:
                    if pace.answered_at < began or pause > PATIENCE_SECONDS:
                        self.stop(f"the rate limit of model {model.name!r} lasts over an hour")
                    error.retryable = False
                    raise
                # Requests that are refused together double the pause only once.
                if pace.resume_at <= monotonic():
                    pace.pause = min(pace.pause * 2, MAX_PAUSE_SECONDS)
                pace.resume_at = max(pace.resume_at, monotonic() + pause)
                if listener:
                    listener(Delta("retry", f"rate limit; trying again in {pause:.1f} s"))
            else:
                pace.pause, pace.answered_at = FIRST_PAUSE_SECONDS, monotonic()
                self._charge(model, reply)
                return reply

    async def _wait(self, pace: _Pace) -> None:
        while not self.stopped and (left := pace.resume_at - monotonic()) > 0:
            with suppress(TimeoutError):  # Spread out, so that they do not all come back at once.
                await asyncio.wait_for(self._stopping.wait(), left * random.uniform(1, 1.25))
        if self.stopped:
            raise ProviderError(self.stopped)

    def _charge(self, model: ModelSettings, reply: Reply) -> None:
        if self._max_cost is None:
            return
        price = price_of(model, reply.usage)
        self.spent += price or 0
        if price is None:
            self.stop(f"--max-cost cannot hold, since model {model.name!r} reports no usage")
        elif self.spent >= self._max_cost:
            self.stop(f"spent {dollars(self.spent)}, which reaches --max-cost {self._max_cost:g}")


_current: ContextVar[Throttle | None] = ContextVar("throttle", default=None)
_sender: ContextVar[object] = ContextVar("sender", default=None)


async def paced(model: ModelSettings, send: Send, listener: Listener | None = None) -> Reply:
    """Calls may nest, and the outermost does the waiting. So put a timeout inside `send`."""
    throttle, task = _current.get(), asyncio.current_task()
    # By task, since a verdict that is fetched while a reply streams in is a request of its own.
    if throttle is None or _sender.get() is task:
        return await send()
    token = _sender.set(task)
    try:
        return await throttle.send(model, send, listener)
    finally:
        _sender.reset(token)
