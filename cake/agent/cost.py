"""What a session's requests have cost, and who made them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

from cake.agent.events import Event, Json, TaskComplete
from cake.config.settings import ModelSettings
from cake.errors import LimitError
from cake.providers.conversation import Listener, Provider, Reply, Request, Usage
from cake.providers.prices import price_of
from cake.text import dollars

Spender = Literal["agent", "subagents", "compaction", "judge"]
SPENDERS: tuple[Spender, ...] = get_args(Spender)


@dataclass
class _Charge:
    spender: Spender
    model: ModelSettings
    usage: Usage

    @cached_property
    def price(self) -> float | None:
        """Worked out only when somebody asks, since the price list is slow to load."""
        return price_of(self.model, self.usage)


class Ledger:
    """A cost has dollars under `total` and each spender, or `None` where a price is unknown."""

    def __init__(self) -> None:
        self._charges: list[_Charge] = []
        self._earlier: list[Json] = []
        self.shared: Ledger | None = None
        """That of several sessions which have one limit between them."""

    @property
    def position(self) -> int:
        return len(self._charges)

    def add(self, spender: Spender, model: ModelSettings, usage: Usage) -> None:
        self._charges.append(_Charge(spender, model, usage))
        if self.shared:
            self.shared.add(spender, model, usage)

    def carry_over(self, past: Iterable[Event]) -> None:
        """Take in the tasks of a stored session. One that recorded no cost has an unknown one."""
        for event in past:
            if isinstance(event, TaskComplete) and event.turn_count:
                self._earlier.append(event.cost or {})

    def cost_since(self, position: int) -> Json:
        charges = self._charges[position:]
        shares: Json = {
            spender: _sum(charge.price for charge in charges if charge.spender == spender)
            for spender in SPENDERS
        }
        unpriced = sorted({charge.model.name for charge in charges if charge.price is None})
        return {"total": _sum(shares.values()), **shares, "unpriced": unpriced}

    def against_limit(self, position: int) -> Json:
        return self.shared.cost_since(0) if self.shared else self.cost_since(position)

    def session_cost(self) -> Json:
        now = self.cost_since(0)
        costs = [*self._earlier, now]
        return now | {key: _sum(cost.get(key) for cost in costs) for key in ("total", *SPENDERS)}

    def check(self, limit: float | None, position: int = 0) -> None:
        """Raises `LimitError` unless what was spent since `position` is known to be under it."""
        if limit is None:
            return
        cost = self.against_limit(position)
        if cost["total"] is None:
            raise LimitError(
                "max_cost",
                f"--max-cost cannot hold, since model {cost['unpriced'][0]!r} did not say what its"
                " reply used; bound the task with [limits] max_turns instead",
            )
        if cost["total"] >= limit:
            raise LimitError(
                "max_cost",
                f"spent {dollars(cost['total'])}, which reaches --max-cost {limit:g}; raise it",
                ", or go on with cake {}",
            )


def _sum(amounts: Iterable[object]) -> float | None:
    total = 0.0
    for amount in amounts:
        if not isinstance(amount, int | float):
            return None
        total += amount
    return round(total, 10)


class JudgeProvider:
    """Charges each reply as it comes, so that a verdict fetched early and never used counts too."""

    def __init__(self, provider: Provider, ledger: Ledger) -> None:
        self.model = provider.model
        self._provider = provider
        self._ledger = ledger

    async def complete(
        self, request: Request, listener: Listener | None = None, *, retries: int = 4
    ) -> Reply:
        reply = await self._provider.complete(request, listener, retries=retries)
        self._ledger.add("judge", self.model, reply.usage)
        return reply

    async def context_window(self) -> int | None:
        return await self._provider.context_window()

    async def aclose(self) -> None:
        await self._provider.aclose()
