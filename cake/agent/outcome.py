"""How a task ended, as the record that closes it."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from cake.agent.budget import TaskBudget
from cake.agent.events import Subtype, TaskComplete
from cake.agent.loop import CutOff
from cake.errors import CakeError, LimitError, SchemaUnmet
from cake.store.log import logged

Ending = str | CakeError | asyncio.CancelledError
"""The answer, or what came in its place."""


Result = TypeVar("Result")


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
        budget.judge,
        permission_denials=budget.denials or None,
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
        SchemaUnmet: "error_output_schema",
    }
    return done._replace(
        subtype=subtypes.get(type(ending), "error_during_execution"),
        is_error=True,
        error=str(ending),
        exit_code=ending.exit_code,
        limit=ending.limit if isinstance(ending, LimitError) else None,
        result=ending.partial or None if isinstance(ending, CutOff) else None,
    )
