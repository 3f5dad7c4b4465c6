"""Rules on commands. A verdict may be fetched early, but counts only for an identical request."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from cake.config.settings import JudgeSettings
from cake.core.concurrency import cancel_all, start_in
from cake.core.judge.asking import as_data
from cake.core.judge.client import TOO_LONG, JudgeClient, JudgeRequest
from cake.core.judge.digest import FRESH_SECS, Digest, at_worst
from cake.core.judge.verdict import Facts, Ruling
from cake.providers.conversation import Usage

MAX_REMEMBERED = 256
MAX_EARLY = 16
"""Requests under way past which a verdict waits for its command's turn."""
MAX_DIGESTS = 3
"""Digests tried for one command before the repository is taken to be changing without pause."""
FAILURE_SECS = 5.0
"""How long an early failure waits for its command, so that fetching early adds no retries."""


@dataclass(slots=True)
class _Fetch:
    request: JudgeRequest
    task: asyncio.Task[tuple[Ruling, float]]
    """The ruling, and when it came."""
    used: bool = False
    counted: bool = False

    @property
    def allows(self) -> bool:
        return self.task.done() and not self.task.cancelled() and self.task.result()[0].permits

    @property
    def blocks(self) -> bool:
        is_answered = self.task.done() and not self.task.cancelled()
        return is_answered and self.task.result()[0].verdict == "block"

    @property
    def is_stale(self) -> bool:
        if not self.task.done():
            return False
        ruling, came = self.task.result()
        return ruling.verdict == "unavailable" and (self.used or monotonic() - came > FAILURE_SECS)


class Judge:
    def __init__(
        self, settings: JudgeSettings, client: JudgeClient | None, cwd: Path, digest: Digest
    ) -> None:
        self._settings = settings
        self._cwd = str(cwd)
        self._digest = digest
        self._fetches: dict[str, _Fetch] = {}
        """By all that the model was shown."""
        self._early: set[JudgeRequest] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self.client = client if settings.enabled else None
        if self.client is None:
            digest.stop()

    def request(self, command: str, reason: str | None, hosts: Sequence[str]) -> JudgeRequest:
        return JudgeRequest(command, self._cwd, reason, tuple(hosts))

    @property
    def fetching(self) -> int:
        """How many requests are under way."""
        return len(self._tasks)

    def prefetch(self, command: str, reason: str | None = None, hosts: Sequence[str] = ()) -> None:
        request = self.request(command, reason, hosts)
        is_wanted = request not in self._early and not request.too_long
        if self.client and is_wanted and self.fetching < MAX_EARLY:
            self._early.add(request)
            task = start_in(self._tasks, self._fetch_early(self.client, request))
            task.add_done_callback(lambda _: self._early.discard(request))

    async def rule(
        self, command: str, reason: str | None = None, hosts: Sequence[str] = ()
    ) -> Ruling:
        """Never raises: every failure is an `unavailable` ruling, which does not permit."""
        request = self.request(command, reason, hosts)
        if not self._settings.enabled:
            return Ruling("bypassed", message="the judge is off")
        if self.client is None:
            return Ruling("unavailable", "config", "it has no model; set [tools.bash.judge] model")
        if request.too_long:
            return Ruling("unavailable", "too-long", TOO_LONG)
        started = monotonic()
        fetch, facts = await self._settle(self.client, request)
        if fetch.task.cancelled():
            return Ruling("unavailable", "internal", "the judge was shut down")
        ruling, _ = fetch.task.result()
        remembered, fetch.used = fetch.used, True
        return ruling._replace(
            overridden=ruling.verdict == "block" and command in self._settings.allowlist,
            latency_ms=(monotonic() - started) * 1000,
            usage=self._new_usage(request),
            remembered=remembered,
            digest=facts,
        )

    async def aclose(self) -> None:
        """Ends the digest too. The provider stays open, since the agent may share it."""
        self.client = None
        self._fetches.clear()
        await cancel_all(self._tasks)
        await self._digest.aclose()

    async def _settle(
        self, client: JudgeClient, request: JudgeRequest
    ) -> tuple[_Fetch, Facts | None]:
        """A finished fetch, and the digest it was for, which still holds."""
        if passed := await self._screen(client, request):
            await self._digest.idle()
            return passed, None
        facts, exact = await self._digest.latest(), False
        for _ in range(MAX_DIGESTS):
            fetch, shown = await self._choose(client, request, asked := facts)
            # Keeping the digest fresh during the wait hides git's time behind the model's.
            while facts == asked:
                if is_answered := fetch.task.done():
                    await self._digest.idle()
                exact = exact or fetch.blocks  # No block rests on a guess.
                facts = await self._digest.current(exact=exact)
                if facts == asked and is_answered:
                    return fetch, shown
                if facts == asked:
                    await asyncio.wait([fetch.task], timeout=FRESH_SECS)
        fetch = self._ask(client, request, self._digest.unknown)
        await asyncio.wait([fetch.task])
        await self._digest.idle()
        return fetch, self._digest.unknown

    async def _fetch_early(self, client: JudgeClient, request: JudgeRequest) -> None:
        if not await self._screen(client, request):
            await self._choose(client, request, await self._digest.latest())

    async def _screen(self, client: JudgeClient, request: JudgeRequest) -> _Fetch | None:
        """The screen's allow, if it gives one. That holds under any digest, since it saw none."""
        if client.screen is None or not client.screens(request):
            return None
        ask = partial(client.screen.ask, request.command)
        fetch = self._fetch(request, as_data(request.command), ask)
        await asyncio.wait([fetch.task])
        return fetch if fetch.allows or fetch.task.cancelled() else None

    async def _choose(
        self, client: JudgeClient, request: JudgeRequest, facts: Facts
    ) -> tuple[_Fetch, Facts]:
        """The fetch that decides under `facts`, and the digest that it shows.

        A command that comes back after edits is first asked about with everything to lose. An
        allow then holds through all further edits, as does one that was given on a guess.
        """
        past = [fetch for fetch in self._fetches.values() if fetch.request == request]
        worst = at_worst(facts)
        if request.message(facts) not in self._fetches and (
            request.message(worst) in self._fetches or any(f.used and f.allows for f in past)
        ):
            fetch = self._ask(client, request, worst)
            await asyncio.wait([fetch.task])
            if not fetch.blocks:
                return fetch, worst
        return self._ask(client, request, facts), facts

    def _ask(self, client: JudgeClient, request: JudgeRequest, facts: Facts) -> _Fetch:
        return self._fetch(request, request.message(facts), partial(client.ask, request, facts))

    def _fetch(
        self, request: JudgeRequest, shown: str, ask: Callable[[], Awaitable[Ruling]]
    ) -> _Fetch:
        async def timed() -> tuple[Ruling, float]:
            return await ask(), monotonic()

        fetch = self._fetches.pop(shown, None)
        if fetch is None or fetch.is_stale:
            fetch = _Fetch(request, start_in(self._tasks, timed()))
        self._fetches[shown] = fetch
        if len(self._fetches) > MAX_REMEMBERED:
            del self._fetches[next(iter(self._fetches))]
        return fetch

    def _new_usage(self, request: JudgeRequest) -> Usage:
        """What this command has cost, with the screen and the verdicts that went unused."""
        usage = Usage()
        for fetch in self._fetches.values():
            if not fetch.counted and fetch.request == request and fetch.task.done():
                fetch.counted = True
                usage += fetch.task.result()[0].usage
        return usage
