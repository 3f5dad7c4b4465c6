"""What one task has used, its subagents included, and the limits on that."""

import time
import uuid
from collections import deque
from collections.abc import Sequence

from cake.agent.events import Json
from cake.config.settings import Limits
from cake.core.judge.ruling import Ruling
from cake.errors import CakeError, LimitError
from cake.providers.conversation import Usage

# Counted over recent turns, not in a row, so that a harmless command between tries resets nothing.
_TURNS_WATCHED = 10
_PATIENCE = {
    "block": (
        4,
        "stopped because the judge blocked the model's commands in {count} turns. Run the command"
        " yourself, or add it to [tools.bash.judge] allowlist. The last reason: {last}",
    ),
    "unavailable": (
        3,
        "stopped because the judge was unavailable in {count} turns ({last}). Nothing ran"
        " unjudged; check it with `cake doctor`, then go on with cake --continue",
    ),
}


class TaskBudget:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._started = time.monotonic()
        self.task_id = str(uuid.uuid4())
        self.turns = 0
        self.calls = 0
        self.usage = Usage()
        self.verdicts = 0
        self.judge_ms = 0.0
        self.judge_usage = Usage()
        self.denials: list[str] = []
        self._recent: deque[Sequence[Ruling | None]] = deque(maxlen=_TURNS_WATCHED)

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

    def weigh_refusals(self, turn: Sequence[Ruling | None]) -> None:
        """`turn` has each judged call's refusal, or `None`. Too many of them end the task."""
        if turn:
            self._recent.append(turn)
        for verdict, (limit, message) in _PATIENCE.items():
            turns = [[r for r in past if r and r.verdict == verdict] for past in self._recent]
            if len(refused := list(filter(None, turns))) >= limit:
                raise CakeError(message.format(count=limit, last=refused[-1][-1].message))

    @property
    def duration_ms(self) -> int:
        return round((time.monotonic() - self._started) * 1000)

    @property
    def judge(self) -> Json:
        return {
            "verdicts": self.verdicts,
            "latency_ms": round(self.judge_ms),
            "usage": self.judge_usage.as_record(),
        }


def _reached(name: str, limit: int) -> LimitError:
    return LimitError(
        name, f"reached [limits] {name} = {limit}; raise it, or go on with cake --continue"
    )
