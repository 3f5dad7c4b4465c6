"""A user's prompt from its hooks to its answer: what surrounds the loop, and a subagent lacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from cake.agent.agent import Agent
from cake.agent.budget import TaskBudget
from cake.agent.context.prompt import prompt_context
from cake.agent.context.skills import Skill
from cake.agent.events import Said
from cake.agent.loop import CutOff
from cake.errors import CakeError

if TYPE_CHECKING:
    from cake.agent.answer_schema import AnswerSchema

Source = Literal["startup", "resume", "fork"]


@dataclass
class Dialogue:
    agent: Agent
    skills: Sequence[Skill]
    source: Source
    schema: "AnswerSchema | None"
    started: bool = False

    async def answer(self, prompt: str, budget: TaskBudget) -> str:
        agent, emit = self.agent, self.agent.stream.emit
        hooks, loop = agent.hook_runner(budget), agent.loop(budget)
        try:
            additions = await self._opening_hooks(prompt, budget)
            agent.begin(budget)
            agent.set_context(budget, await prompt_context(agent.resources, self.skills))
            for addition in additions:
                emit(Said("developer", addition))
            emit(Said("user", prompt))
            agent.resources.snapshots.start()  # It is taken while the model thinks.
            answer = await (self.schema.obtain(loop.run, emit) if self.schema else loop.run())
        except CutOff as error:
            await hooks.fire("Stop", result=error.partial)
            raise
        except CakeError as error:
            await hooks.fire("ErrorOccurred", error={"message": str(error), "name": "Error"})
            raise
        await hooks.fire("Stop", result=answer)
        return answer

    async def end(self) -> None:
        if self.started:
            self.started = False
            await self.agent.hook_runner(TaskBudget(self.agent.resources.settings.limits)).fire(
                "SessionEnd"
            )

    async def _opening_hooks(self, prompt: str, budget: TaskBudget) -> list[str]:
        due: dict[str, dict[str, Any]] = {"UserPromptSubmit": {"prompt": prompt}}
        if not self.started:
            start = {"match": self.source, "source": self.source, "initial_prompt": prompt}
            due = {"SessionStart": start, **due}
        additions: list[str] = []
        for event, fields in due.items():
            outcome = await self.agent.hook_runner(budget).fire(event, **fields)
            if outcome.blocked is not None:
                raise CakeError(f"the run was stopped at {event}: {outcome.blocked}")
            self.started = True
            additions += outcome.context
        return additions
