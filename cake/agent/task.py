"""What one task has used, its subagents included, the limits on that, and how it ended."""

import asyncio
import time
import uuid
from collections.abc import Awaitable
from typing import TypeVar

from cake.agent.events import Subtype, TaskComplete
from cake.config.settings import Limits
from cake.core.gate.permissions import TaskRulings
from cake.errors import CakeError, CheckFailed, LimitError, NotDone, SchemaUnmet, Stuck
from cake.providers.conversation import Usage
from cake.store.log import logged

Result = TypeVar("Result")


class CutOff(CakeError):
    def __init__(self, partial: str) -> None:
        super().__init__("the reply hit the output limit; raise --max-tokens and use --continue")
        self.partial = partial


Ending = str | CakeError | asyncio.CancelledError
"""The answer, or what came in its place."""


class TaskBudget:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._started = time.monotonic()
        self.task_id = str(uuid.uuid4())
        self.turns = 0
        self.calls = 0
        self.usage = Usage()
        self.rulings = TaskRulings()

    def spend_turn(self) -> None:
        limit = self._limits.max_turns
        if limit is not None and self.turns >= limit:
            raise _reached("max_turns", limit)
        self.turns += 1

    def spend_calls(self, count: int) -> None:
        limit = self._limits.max_tool_calls
        if limit is not None and self.calls + count > limit:
            raise _reached("max_tool_calls", limit)
        self.calls += count

    @property
    def duration_ms(self) -> int:
        return round((time.monotonic() - self._started) * 1000)


def _reached(name: str, limit: int) -> LimitError:
    return LimitError(
        name, f"reached [limits] {name} = {limit}; raise it, or go on with cake --continue"
    )


async def attempt(work: Awaitable[Result]) -> Result | CakeError | asyncio.CancelledError:
    """Even a fault in cake ends as a value, so that every task gets its closing record."""
    try:
        return await work
    except (CakeError, asyncio.CancelledError) as error:
        return error
    except Exception as error:
        return logged(error)


def conclude(ending: Ending, budget: TaskBudget, session_id: str) -> TaskComplete:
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
        permission_denials=budget.rulings.denials or None,
    )
    if isinstance(ending, str):
        return done._replace(result=ending)
    if isinstance(ending, asyncio.CancelledError):
        return done._replace(
            subtype="interrupted", is_error=True, error="interrupted", exit_code=130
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
        error=str(ending),
        exit_code=ending.exit_code,
        limit=ending.limit if isinstance(ending, LimitError) else None,
        result=ending.partial or None if isinstance(ending, CutOff | NotDone) else None,
    )
