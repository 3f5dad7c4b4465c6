"""One prompt, from its opening hooks to the model's answer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cake.agent import plan
from cake.agent.context.prompt import prompt_context
from cake.agent.events import Said
from cake.agent.inbox import Inbox
from cake.agent.outcome import TaskOutcome
from cake.agent.resources import HookRunner, TaskBuilder
from cake.agent.state import SessionState
from cake.agent.task import CutOff
from cake.errors import CakeError
from cake.store.images import Image


async def answer_prompt(
    state: SessionState,
    inbox: Inbox,
    prompt: str,
    images: Sequence[Image],
    outcome: TaskOutcome,
    task: TaskBuilder,
) -> str:
    resources, stream = state.resources, state.stream
    hooks, loop = task.hooks(), task.loop()
    loop.take_messages = partial(inbox.deliver, hooks, stream)
    try:
        additions = await _fire_opening_hooks(state, hooks, prompt)
        stream.emit(task.task_start())
        context = await prompt_context(
            resources.project,
            resources.sandbox.in_force,
            resources.sandbox.current,
            resources.skills,
            resources.warn,
        )
        if resources.sandbox.planning:
            context += f"\n\n{plan.INSTRUCTIONS}"
        context = await resources.sandbox.secrets.mask_context(context, resources.project.cwd)
        stream.set_context(task.budget.task_id, context)
        for addition in additions:
            stream.emit(Said("developer", addition))
        stream.emit(Said("user", prompt, images=stream.keep(images)))
        resources.sandbox.snapshots.start()  # It is taken while the model thinks.
        answer = await outcome.obtain(task, loop, state.obtain_answer)
    except CutOff as error:
        await hooks.fire("Stop", result=error.partial)
        raise
    except CakeError as error:
        await hooks.fire("ErrorOccurred", error={"message": str(error), "name": "Error"})
        raise
    await hooks.fire("Stop", result=answer)
    return answer


async def _fire_opening_hooks(state: SessionState, hooks: HookRunner, prompt: str) -> list[str]:
    due: dict[str, dict[str, Any]] = {"UserPromptSubmit": {"prompt": prompt}}
    if not state.started:
        source = state.source
        start = {"match": source, "source": source, "initial_prompt": prompt}
        due = {"SessionStart": start, **due}
    additions: list[str] = []
    for event, fields in due.items():
        outcome = await hooks.fire(event, **fields)
        if outcome.blocked is not None:
            raise CakeError(f"the run was stopped at {event}: {outcome.blocked}")
        state.started = True
        additions += outcome.context
    return additions
