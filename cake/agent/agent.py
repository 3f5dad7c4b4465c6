"""Puts one conversation's loop and gate together, for a session or for a subagent."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from cake.agent import events
from cake.agent.budget import TaskBudget
from cake.agent.context.window import ContextWindow
from cake.agent.hooks import HookRunner
from cake.agent.loop import Loop
from cake.agent.opening import describe_session, open_transcript
from cake.agent.resources import SessionResources
from cake.agent.stream import Stream
from cake.agent.subagent import Subagent
from cake.agent.toolset import offered
from cake.core.gate.approvals import Approvals
from cake.core.gate.gate import Gate
from cake.core.gate.permissions import Clearance
from cake.core.gate.tool import Tool
from cake.errors import SetupError
from cake.extensions.hooks.fire import Hooks
from cake.providers.conversation import Provider, ToolSpec


@dataclass
class Agent:
    resources: SessionResources
    stream: Stream
    approvals: Approvals
    hooks: Hooks
    extension_tools: Sequence[Tool[Any]]
    system: str
    provider: Provider | None
    depth: int = 0

    def tools(self, *more: Tool[Any]) -> list[Tool[Any]]:
        everything = [*self.resources.tools, *more, *self.extension_tools]
        return offered(everything, self.resources.settings, self.resources.options)

    def hook_runner(self, budget: TaskBudget) -> HookRunner:
        return HookRunner(
            self.resources,
            self.hooks,
            self.stream.emit,
            task_id=budget.task_id,
            session_id=self.stream.session_id,
            model=self.provider.model.model if self.provider else "",
        )

    def gate(self, budget: TaskBudget, tools: Sequence[Tool[Any]]) -> Gate:
        hooks = self.hook_runner(budget)
        clearance = Clearance(self.resources, self.approvals, hooks, budget, self.stream.emit)
        by_name = {tool.name: tool for tool in tools}
        return Gate(self.resources, by_name, hooks, clearance, budget, self.stream)

    def loop(self, budget: TaskBudget) -> Loop:
        if (provider := self.provider) is None:
            raise SetupError("this session was opened without a model")
        delegates = self.depth < self.resources.options.max_subagent_depth
        subagent = Subagent(partial(self._delegate, budget))
        tools = self.tools(subagent) if delegates else self.tools()
        specs = [ToolSpec(tool.name, tool.description, tool.parameters) for tool in tools]
        window = ContextWindow(self.resources, provider, self.system, specs, self.stream, budget)
        return Loop(provider, self.gate(budget, tools), window, self.stream, budget)

    def begin(self, budget: TaskBudget) -> None:
        name = self.provider.model.name if self.provider else None
        started = events.TaskStart(
            self.stream.session_id, budget.task_id, name, self.resources.walls
        )
        self.stream.emit(started)

    def set_context(self, budget: TaskBudget, context: str) -> None:
        # Appended, and only when it differs: rewriting the start would void caches and signatures.
        if context != self.stream.history.context:
            self.stream.emit(events.PromptContext(self.stream.session_id, budget.task_id, context))

    async def _delegate(self, budget: TaskBudget, task: str, listener: events.Emit) -> str:
        """A child has this agent's walls, judge, hooks and tally, and nothing else of it."""
        child_id = str(uuid.uuid4())
        stream = Stream(child_id, open_transcript(self.resources, child_id))
        child = replace(self, stream=stream, depth=self.depth + 1)
        loop = child.loop(budget)
        try:
            meta = describe_session(self.resources, child_id, "subagent", self.stream.session_id)
            stream.emit(child.introduce(meta, loop))
            stream.listeners.append(listener)
            child.begin(budget)
            child.set_context(budget, self.stream.history.context)
            stream.emit(events.Said("user", task))
            return await loop.run()
        finally:
            stream.close()

    def introduce(self, meta: events.SessionMeta, loop: Loop) -> events.SessionMeta:
        return meta._replace(
            model=loop.provider.model.model, tools=list(loop.gate.tools), system_prompt=self.system
        )

    @property
    def transcript_path(self) -> Path | None:
        return self.stream.transcript.path if self.stream.transcript else None
