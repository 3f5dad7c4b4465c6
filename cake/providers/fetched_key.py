"""A short-lived key, fetched again when it has expired or a server refuses it."""

import asyncio
import base64
import json
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress

from cake.core.secrets.keys import remember_key

LIFE_SECONDS = 1800
"""For a key that does not say. The clouds' own last an hour or more."""
MARGIN_SECONDS = 60


class FetchedKey:
    def __init__(self, fetch: Callable[[], Coroutine[None, None, str]]) -> None:
        self.latest = ""
        self._fetch = fetch
        self._expires = 0.0
        self._fetching: asyncio.Task[str] | None = None

    async def get(self, refused: str | None = None) -> str:
        """Raises `SetupError`. Callers that come together share one fetch."""
        if refused == self.latest:
            self._expires = 0
        if time.time() < self._expires:  # The wall clock goes on while a laptop sleeps.
            return self.latest
        if self._fetching is None or self._fetching.done():
            self._fetching = asyncio.create_task(self._renew())
            # Its failure is no news if every caller has given up.
            self._fetching.add_done_callback(lambda task: task.cancelled() or task.exception())
        # The judge's deadline must not end a fetch that the agent waits for too.
        return await asyncio.shield(self._fetching)

    async def aclose(self) -> None:
        if self._fetching is not None and self._fetching.cancel():
            await asyncio.wait([self._fetching])

    async def _renew(self) -> str:
        self.latest = await self._fetch()
        remember_key(self.latest)
        self._expires = _expiry(self.latest)
        return self.latest


def _expiry(key: str) -> float:
    """A JSON Web Token, such as Azure's, states it."""
    with suppress(ValueError, LookupError, TypeError, OverflowError):
        claims = json.loads(base64.urlsafe_b64decode(key.split(".")[1] + "=="))
        left = float(claims["exp"]) - time.time()
        return time.time() + max(left - MARGIN_SECONDS, left / 2)
    return time.time() + LIFE_SECONDS
