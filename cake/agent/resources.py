"""What a session and its subagents share, and how a task's loop and gate are made from it."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, get_args

from cake import __version__
from cake.agent import events
from cake.agent.context.skills import Skill
from cake.agent.context.window import ContextWindow
from cake.agent.loop import Loop
from cake.agent.models import ProviderCache
from cake.agent.sandbox import TrackedSandbox
from cake.agent.stream import Stream, open_transcript
from cake.agent.subagent import Subagent
from cake.agent.task import TaskBudget
from cake.config.options import Options
from cake.config.project import Project
from cake.config.settings import Settings
from cake.core.gate.gate import Gate
from cake.core.gate.permissions import Caller, Permissions
from cake.core.gate.tool import Category, Tool
from cake.core.judge.judge import Judge
from cake.errors import SetupError
from cake.extensions.hooks import HookOutcome, Hooks
from cake.providers.conversation import Provider, ToolSpec
from cake.store.sessions import FORMAT_VERSION
from cake.tools.builtin import BUILTIN_NAMES
from cake.tools.outputs import OutputStore


class Operator(NamedTuple):
    """Whoever runs cake, as far as start-up and the gate need to reach them."""

    say: Callable[[str], None] = lambda text: None
    """Takes progress and warnings that come before, or outside, the event stream."""
    confirm: Callable[[str], bool] | None = None
    patience: float | None = 0
    """Seconds that a question waits for an answer: 0 for nobody there, `None` for ever."""
    on_warning: Callable[[str], None] | None = None
    """Takes warnings in place of `say`."""

    def warn(self, text: str) -> None:
        if self.on_warning:
            self.on_warning(text)
        else:
            self.say(f"warning: {text}")


class HookRunner:
    """Fires hooks on behalf of one task and puts each run on the event stream."""

    def __init__(
        self, hooks: Hooks, sandbox: TrackedSandbox, emit: events.Emit, **identity: Any
    ) -> None:
        self._hooks = hooks
        self._sandbox = sandbox
        self._emit = emit
        self._identity = identity

    def matches(self, event: str, name: str | None = None) -> bool:
        return self._hooks.matches(event, name)

    async def fire(self, event: str, *, match: str | None = None, **fields: Any) -> HookOutcome:
        if not self.matches(event, match):
            return HookOutcome()
        # A hook may write. These two must also hear of a task whose snapshot failed.
        if event in ("ErrorOccurred", "SessionEnd"):
            await self._sandbox.snapshots.tried()
        else:
            await self._sandbox.snapshots.taken()
        async with self._hooks.turn:
            await self._sandbox.clear_for_host()
            with self._sandbox.writing():
                outcome = await self._hooks.fire(event, match=match, **self._identity, **fields)
        self._sandbox.after_write()
        for run in outcome.runs:
            self._emit(events.HookRan(run))
        for failure in outcome.failures:
            self._emit(events.Notice(failure))
        return outcome


@dataclass(frozen=True)
class SessionResources:
    """Only the session holds this. Every part is handed just the fields that it uses."""

    project: Project
    options: Options
    settings: Settings
    warn: Callable[[str], None]
    providers: ProviderCache
    sandbox: TrackedSandbox
    outputs: OutputStore
    judge: Judge
    permissions: Permissions
    hooks: Hooks
    system: str
    skills: Sequence[Skill]
    extension_tools: Sequence[Tool[Any]]
    slash_commands: Callable[[], dict[str, str]]

    @property
    def walls(self) -> dict[str, Any]:
        return {
            "access": self.settings.access,
            "mode": self.settings.sandbox.mode,
            "backend": self.sandbox.backend,
            "network": self.settings.sandbox.network,
            "judge": self.settings.judge.enabled,
        }

    def tools(self, *more: Tool[Any]) -> list[Tool[Any]]:
        """Those that the model is offered."""
        if self.options.no_tools:
            return []
        everything = [*self.sandbox.tools, *more, *self.extension_tools]
        return [tool for tool in everything if _is_offered(tool, self.settings)]

    def hook_runner(
        self, stream: Stream, budget: TaskBudget, provider: Provider | None
    ) -> HookRunner:
        return HookRunner(
            self.hooks,
            self.sandbox,
            stream.emit,
            task_id=budget.task_id,
            session_id=stream.session_id,
            model=provider.model.model if provider else "",
        )

    def gate(
        self,
        stream: Stream,
        budget: TaskBudget,
        provider: Provider | None,
        tools: Sequence[Tool[Any]],
    ) -> Gate:
        caller = Caller(stream.emit, self.hook_runner(stream, budget, provider), budget.rulings)
        by_name = {tool.name: tool for tool in tools}
        return Gate(by_name, self.permissions, self.sandbox, caller, stream.check)

    def loop(self, stream: Stream, budget: TaskBudget, provider: Provider, depth: int = 0) -> Loop:
        subagent = Subagent(partial(self._delegate, stream, budget, provider, depth + 1))
        tools = self.tools(subagent) if depth < self.options.max_subagent_depth else self.tools()
        window = ContextWindow(
            provider,
            self.system,
            [ToolSpec(tool.name, tool.description, tool.parameters) for tool in tools],
            stream=stream,
            budget=budget,
            settings=self.settings,
            providers=self.providers,
            outputs=self.outputs,
        )
        return Loop(provider, self.gate(stream, budget, provider, tools), window, stream, budget)

    def task_start(
        self, stream: Stream, budget: TaskBudget, provider: Provider | None
    ) -> events.TaskStart:
        name = provider.model.name if provider else None
        return events.TaskStart(stream.session_id, budget.task_id, name, self.walls)

    def session_meta(
        self, session_id: str, kind: str, parent_id: str | None, loop: Loop | None
    ) -> events.SessionMeta:
        return events.SessionMeta(
            FORMAT_VERSION,
            session_id,
            str(self.project.cwd),
            workspace=str(self.project.root),
            kind=kind,
            parent_id=parent_id,
            model=loop.provider.model.model if loop else None,
            tools=list(loop.gate.tools) if loop else [],
            cake_version=__version__,
            system_prompt=self.system if loop else None,
        )

    async def _delegate(
        self,
        parent: Stream,
        budget: TaskBudget,
        provider: Provider,
        depth: int,
        task: str,
        listener: events.Emit,
    ) -> str:
        """A subagent has its parent's sandbox, judge, hooks and budget, and nothing else of it."""
        child_id = str(uuid.uuid4())
        with closing(
            Stream(child_id, open_transcript(child_id, self.settings, self.options))
        ) as stream:
            loop = self.loop(stream, budget, provider, depth)
            stream.emit(self.session_meta(child_id, "subagent", parent.session_id, loop))
            stream.listeners.append(listener)
            stream.emit(self.task_start(stream, budget, provider))
            stream.set_context(budget.task_id, parent.history.context)
            stream.emit(events.Said("user", task))
            return await loop.run()


def _is_offered(tool: Tool[Any], settings: Settings) -> bool:
    rules = settings.tools
    narrowed = rules.include is not None or rules.include_categories is not None
    included = tool.name in (rules.include or ()) or tool.category in (
        rules.include_categories or ()
    )
    return (
        (tool.usable_read_only or settings.access != "read-only")
        and (included or not narrowed)
        and tool.name not in rules.exclude
        and tool.category not in rules.exclude_categories
    )


def check_tool_filters(settings: Settings) -> None:
    """A misspelt exclusion would leave the tool in, so it is an error."""
    rules = settings.tools
    # Extension tools, whose names hold a double underscore, come and go with their sources.
    names = [name for name in (*(rules.include or ()), *rules.exclude) if "__" not in name]
    categories = [*(rules.include_categories or ()), *rules.exclude_categories]
    for noun, given, known in (
        ("tool", names, (*BUILTIN_NAMES, Subagent.name)),
        ("category", categories, get_args(Category)),
    ):
        if unknown := [name for name in given if name not in known]:
            raise SetupError(f"[tools] names no {noun} {unknown[0]!r}; use {', '.join(known)}")
