"""What a session and its subagents share, and how a task's loop and gate are made from it."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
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
from cake.tools.fetch import Fetch
from cake.tools.outputs import OutputStore
from cake.tools.undo import UndoTool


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


@dataclass
class HookRunner:
    """Fires hooks on behalf of one task and puts each run on the event stream."""

    hooks: Hooks
    sandbox: TrackedSandbox
    emit: events.Emit
    identity: dict[str, str]

    def matches(self, event: str, name: str | None = None) -> bool:
        return self.hooks.matches(event, name)

    async def fire(self, event: str, *, match: str | None = None, **fields: Any) -> HookOutcome:
        if not self.matches(event, match):
            return HookOutcome()
        # A hook may write. These two must also hear of a task whose snapshot failed.
        if event in ("ErrorOccurred", "SessionEnd"):
            await self.sandbox.snapshots.tried()
        else:
            await self.sandbox.snapshots.taken()
        async with self.hooks.slots:
            await self.sandbox.clear_for_host()
            async with self.sandbox.snapshots.writing("", "", f"{event} hook", None):
                outcome = await self.hooks.fire(
                    event, match=match, secrets=self.sandbox.secrets, **self.identity, **fields
                )
        self.sandbox.after_write()
        for run in outcome.runs:
            self.emit(events.HookRan(run))
        for failure in outcome.failures:
            self.emit(events.Notice(failure))
        return outcome


@dataclass(frozen=True)
class SessionResources:
    """Only the session and its `TaskBuilder`s hold this. Other parts get just what they use."""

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
            "access": self.sandbox.in_force.access,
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
        if not (self.settings.sandbox.allow_hosts or self.permissions.may_open_hosts):
            # Every call would be refused, and a small model can spend its whole task on trying.
            everything = [tool for tool in everything if not isinstance(tool, Fetch)]
        return [tool for tool in everything if _is_offered(tool, self.sandbox.in_force)]


@dataclass(frozen=True)
class TaskBuilder:
    """Makes the parts and the opening records of one task, or of a subagent within it."""

    shared: SessionResources
    stream: Stream
    provider: Provider | None
    budget: TaskBudget
    depth: int = 0

    def require_provider(self) -> Provider:
        if self.provider is None:
            raise SetupError("this session was opened without a model")
        return self.provider

    def hooks(self) -> HookRunner:
        identity = {
            "task_id": self.budget.task_id,
            "session_id": self.stream.session_id,
            "model": self.provider.model.model if self.provider else "",
        }
        return HookRunner(self.shared.hooks, self.shared.sandbox, self.stream.emit, identity)

    def tools(self) -> list[Tool[Any]]:
        more: list[Tool[Any]] = [*self.shared.sandbox.task_tools]
        if self.depth < self.shared.options.max_subagent_depth:
            more.append(Subagent(self._delegate))
        return self.shared.tools(*more)

    def gate(self, tools: Sequence[Tool[Any]]) -> Gate:
        shared, by_name = self.shared, {tool.name: tool for tool in tools}
        caller = Caller(self.stream.emit, self.hooks(), self.budget.rulings, self.stream.session_id)
        check, history = self.stream.check, self.stream.history
        return Gate(
            by_name,
            shared.permissions,
            shared.sandbox,
            caller,
            check,
            lambda: history.seen,
            shared.sandbox.secrets,
        )

    def loop(self) -> Loop:
        shared, provider, tools = self.shared, self.require_provider(), self.tools()
        window = ContextWindow(
            provider,
            shared.system,
            [ToolSpec(tool.name, tool.description, tool.parameters) for tool in tools],
            stream=self.stream,
            budget=self.budget,
            settings=shared.settings,
            providers=shared.providers,
            outputs=shared.outputs,
        )
        return Loop(
            provider,
            self.gate(tools),
            window,
            self.stream,
            self.budget,
            shared.sandbox.jobs,
            self.depth > 0,
        )

    def task_start(self) -> events.TaskStart:
        name = self.provider.model.name if self.provider else None
        return events.TaskStart(
            self.stream.session_id, self.budget.task_id, name, self.shared.walls
        )

    def session_meta(self, kind: str, parent_id: str | None) -> events.SessionMeta:
        return events.SessionMeta(
            FORMAT_VERSION,
            self.stream.session_id,
            str(self.shared.project.cwd),
            workspace=str(self.shared.project.root),
            kind=kind,
            parent_id=parent_id,
            model=self.provider.model.model if self.provider else None,
            tools=[tool.name for tool in self.tools()] if self.provider else [],
            cake_version=__version__,
            name=None if self.depth else self.shared.options.name,
            system_prompt=self.shared.system if self.provider else None,
        )

    async def _delegate(self, task: str, listener: events.Emit) -> str:
        """A subagent has its parent's sandbox, judge, hooks and budget, and nothing else of it."""
        name = self.shared.settings.agent.subagent_model
        provider = await self.shared.providers.get(name) if name else self.provider
        child_id = str(uuid.uuid4())
        transcript = open_transcript(child_id, self.shared.settings, self.shared.options)
        with closing(Stream(child_id, transcript)) as stream:
            child = replace(self, stream=stream, provider=provider, depth=self.depth + 1)
            stream.emit(child.session_meta("subagent", self.stream.session_id))
            stream.listeners.append(listener)
            stream.emit(child.task_start())
            stream.set_context(self.budget.task_id, self.stream.history.context)
            stream.emit(events.Said("user", task))
            return await child.loop().run()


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
        ("tool", names, (*BUILTIN_NAMES, UndoTool.name, Subagent.name)),
        ("category", categories, get_args(Category)),
    ):
        if unknown := [name for name in given if name not in known]:
            raise SetupError(f"[tools] names no {noun} {unknown[0]!r}; use {', '.join(known)}")
