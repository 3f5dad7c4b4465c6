"""What one task has used, its subagents included, the limits on that, and how it ended."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Iterator
from typing import TypeVar

from cake.agent.cost import Ledger, Spender
from cake.agent.events import Json, Subtype, TaskComplete
from cake.config.settings import Limits, ModelSettings
from cake.core.gate.permissions import TaskRulings
from cake.errors import INTERRUPTED, CakeError, CheckFailed, LimitError, NotDone, SchemaUnmet, Stuck
from cake.providers.conversation import Usage
from cake.store.log import logged
from cake.text import dollars, plural

Result = TypeVar("Result")

_NEARLY_SPENT = 0.8


class CutOff(CakeError):
    def __init__(self, partial: str) -> None:
        super().__init__(
            "the reply hit the output limit; raise --max-tokens", resume_advice=" and use {}"
        )
        self.partial = partial


Ending = str | CakeError | asyncio.CancelledError
"""The answer, or what came in its place."""


class TaskBudget:
    def __init__(self, limits: Limits, ledger: Ledger, deadline: float | None = None) -> None:
        """`deadline` is when the task will be interrupted, on the monotonic clock."""
        self._ledger = ledger
        self._first_charge = ledger.position
        self._deadline = deadline
        self._told: set[tuple[str, str]] = set()
        self._limits = limits
        self._started = time.monotonic()
        self.task_id = str(uuid.uuid4())
        self.turns = 0
        self.calls = 0
        self.usage = Usage()
        self.rulings = TaskRulings()

    @property
    def cost(self) -> Json:
        return self._ledger.cost_since(self._first_charge)

    def charge(self, spender: Spender, model: ModelSettings, usage: Usage) -> None:
        self.usage += usage
        self._ledger.add(spender, model, usage)

    def warning_for(self, session_id: str) -> str:
        """What is nearly spent, as a turn begins. Each agent of the task hears of each once."""
        news = {k: left for k, left in self._nearly_spent() if (session_id, k) not in self._told}
        if not news:
            return ""
        self._told |= {(session_id, budget) for budget in news}
        return (
            f"The budget for this task is nearly spent. Left: {'; '.join(news.values())}. Then"
            " the task is stopped. Finish what matters most, and answer with what is done and"
            " what is not."
        )

    def _nearly_spent(self) -> Iterator[tuple[str, str]]:
        limits, done = self._limits, self.turns - 1
        if not done:
            return

        def is_low(used: float, limit: float) -> bool:
            # A small budget can go from under the mark to nothing in one turn.
            return used >= limit * _NEARLY_SPENT or limit - used <= 2 * used / done

        if limits.max_turns and is_low(done, limits.max_turns):
            yield "turns", f"{plural(limits.max_turns - done, 'turn')}, counting this one"
        if limits.max_tool_calls and is_low(self.calls, limits.max_tool_calls):
            yield "calls", plural(limits.max_tool_calls - self.calls, "tool call")
        if limits.max_cost:
            spent = self._ledger.against_limit(self._first_charge)["total"]
            if is_low(spent, limits.max_cost):
                yield "cost", f"{dollars(limits.max_cost - spent)} of {dollars(limits.max_cost)}"
        now = time.monotonic()
        if self._deadline and is_low(now - self._started, self._deadline - self._started):
            yield "time", plural(max(round(self._deadline - now), 0), "second")

    def spend_turn(self) -> None:
        self._ledger.check(self._limits.max_cost, self._first_charge)
        limit = self._limits.max_turns
        if limit is not None and self.turns >= limit:
            raise _reached("max_turns", limit)
        self.turns += 1

    def spend_calls(self, count: int) -> None:
        self._ledger.check(self._limits.max_cost, self._first_charge)
        limit = self._limits.max_tool_calls
        if limit is not None and self.calls + count > limit:
            raise _reached("max_tool_calls", limit)
        self.calls += count

    @property
    def duration_ms(self) -> int:
        return round((time.monotonic() - self._started) * 1000)


def _reached(name: str, limit: int) -> LimitError:
    return LimitError(
        name, f"reached [limits] {name} = {limit}; raise it", ", or go on with cake {}"
    )


async def result_or_error(work: Awaitable[Result]) -> Result | CakeError | asyncio.CancelledError:
    """Even a fault in cake ends as a value, so that every task gets its closing record."""
    try:
        return await work
    except (CakeError, asyncio.CancelledError) as error:
        return error
    except Exception as error:
        return logged(error)


def conclude(
    ending: Ending, budget: TaskBudget, session_id: str, resume_flag: str | None
) -> TaskComplete:
    denials = [f"{each.tool}({each.call_id}): {each.why}" for each in budget.rulings.denials]
    done = TaskComplete(
        "success",
        False,
        budget.duration_ms,
        budget.turns,
        budget.calls,
        session_id,
        budget.task_id,
        budget.usage.as_record(),
        budget.rulings.as_record(),
        permission_denials=denials or None,
        # A lone command does not wait for the price list to load.
        cost=budget.cost if budget.turns else None,
    )
    if isinstance(ending, str):
        return done._replace(result=ending)
    if isinstance(ending, asyncio.CancelledError):
        return done._replace(
            subtype="interrupted", is_error=True, error="interrupted", exit_code=INTERRUPTED
        )
    subtypes: dict[type, Subtype] = {
        LimitError: "limit_exceeded",
        CutOff: "cut_off",
        CheckFailed: "check_failed",
        Stuck: "stuck",
        NotDone: "not_done",
        SchemaUnmet: "error_output_schema",
    }
    return done._replace(
        subtype=subtypes.get(type(ending), "error_during_execution"),
        is_error=True,
        error=ending.with_advice(resume_flag),
        exit_code=ending.exit_code,
        limit=ending.limit if isinstance(ending, LimitError) else None,
        result=ending.partial or None if isinstance(ending, CutOff | NotDone) else None,
    )
