"""The parts that a session and all its subagents share: walls, judge, tools and change tracking."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from cake.agent.context.skills import outside_skill_folders
from cake.agent.events import Connected, Emit, Notice
from cake.agent.snapshots import Snapshots
from cake.config.load import with_flags
from cake.config.options import Options
from cake.config.project import Project
from cake.core.changes.tracker import Tracker
from cake.core.gate.tool import Tool
from cake.core.judge.digest import Digest
from cake.core.judge.judge import Judge
from cake.core.sandbox.interface import Command, ConnectionAttempt, Finished, Sandbox
from cake.core.sandbox.launch import open_sandbox
from cake.core.sandbox.policy import writable_roots
from cake.core.trust.check import admit
from cake.errors import SetupError
from cake.presentation.control_files import repair_sentence
from cake.providers.choose import choose_model
from cake.providers.connect import open_provider
from cake.providers.conversation import Provider
from cake.providers.presets import is_embedded
from cake.tools.builtin import builtin_tools
from cake.tools.outputs import OutputStore

MAX_RECORDED_REFUSALS = 10_000


def _quiet(text: str) -> None:
    pass


class Operator(NamedTuple):
    """Whoever runs cake, as far as start-up and the gate need to reach them."""

    say: Callable[[str], None] = _quiet
    """Takes progress and warnings that come before, or outside, the event stream."""
    confirm: Callable[[str], bool] | None = None
    patience: float | None = 0
    """Seconds that a question waits for an answer: 0 for nobody there, `None` for ever."""


class SessionResources:
    sandbox: Sandbox
    tracker: Tracker
    snapshots: Snapshots
    judge: Judge
    tools: list[Tool[Any]]

    def __init__(
        self, project: Project, options: Options, operator: Operator, session_id: str
    ) -> None:
        self.project = project
        self.options = options
        self.operator = operator
        self.session_id = session_id
        self.admitted = admit(project, options, operator.confirm)
        self.settings = self.admitted.settings
        for warning in self.admitted.warnings:
            operator.say(f"warning: {warning}")
        if options.apply_on_success and self.settings.sandbox.mode != "overlay":
            raise SetupError("--apply-on-success needs --sandbox-mode overlay")
        self.emit: Emit = lambda event: None
        self.grants_hosts = False
        self.windows: dict[str, int] = {}
        """Context windows by model name, once known."""
        self._providers: dict[str | None, Provider] = {}
        self._refusals = 0
        self._walls = AsyncExitStack()

    @cached_property
    def outputs(self) -> OutputStore:
        return OutputStore(self.session_id)

    @cached_property
    def skill_folders(self) -> list[Path]:
        return outside_skill_folders(self.project, self.settings, self.options)

    @property
    def walls(self) -> dict[str, Any]:
        return {
            "access": self.settings.access,
            "mode": self.settings.sandbox.mode,
            "backend": self.sandbox.backend,
            "network": self.settings.sandbox.network,
            "judge": self.settings.judge.enabled,
        }

    async def provider(self, name: str | None = None) -> Provider:
        """The model called `name`, else the agent's."""
        name = name or self.settings.default_model
        if name not in self._providers:
            wanted = self.settings.model_copy(update={"default_model": name})
            self._providers[name] = open_provider(await choose_model(wanted, self.operator.say))
        return self._providers[name]

    async def agent_provider(self, name: str | None = None) -> Provider:
        """Like `provider`, with this run's token and reasoning flags, which the judge ignores."""
        plain = await self.provider(name)
        model = with_flags(plain.model, self.options)
        if model == plain.model:
            return plain
        if (key := f"{model.name} with flags") not in self._providers:
            self._providers[key] = open_provider(model)
        return self._providers[key]

    async def open(self, fork_of: str | None = None, *, has_agent: bool = False) -> None:
        """Without an agent, `--model` names the judge."""
        rules = self.settings.judge
        name = rules.model if has_agent else self.options.model or rules.model
        provider = await self.provider(name) if rules.enabled else None
        rubric = self.admitted.read(rules.rubric_file) if provider and rules.rubric_file else ""
        self.grants_hosts = provider is not None and not is_embedded(provider.model)
        await self.raise_walls(fork_of)
        staged = self.settings.sandbox.mode != "bind"
        self.digest = Digest(self.run_sandboxed, staged=staged, ahead=has_agent)
        self.judge = Judge(rules, provider, rubric, self.project.cwd, self.digest)

    async def raise_walls(self, fork_of: str | None = None) -> None:
        say = self.operator.say
        roots = writable_roots(self.project, self.settings)
        self.tracker = await asyncio.to_thread(
            Tracker,
            self.project,
            self.session_id,
            self.settings.sandbox.mode,
            roots,
            fork_of=fork_of,
            progress=say,
            lingers=lambda: self.sandbox.lingers,
        )
        self._walls.push_async_callback(asyncio.to_thread, self.tracker.close)
        self.snapshots = Snapshots(self.tracker, writable=self.settings.access != "read-only")
        self._walls.push_async_callback(self.snapshots.settle)
        for warning in self.tracker.warnings:
            say(f"warning: {warning}")
        self.sandbox = await open_sandbox(
            self.project,
            self.settings,
            layers=self.tracker.layers,
            readable=[self.outputs.folder, *self.skill_folders],
            protected=self.admitted.protected,
            on_connection=self._record_connection,
            confirm=self.operator.confirm,
            progress=say,
        )
        self.sandbox.on_quiet = self.snapshots.background_ended
        self._sandbox_open = True
        self._walls.push_async_callback(self.close_sandbox)
        self.tools = builtin_tools(
            self.sandbox, self.project, self.settings, self.outputs, self._record_connection
        )

    async def close_sandbox(self) -> None:
        if self._sandbox_open:
            self._sandbox_open = False
            for repaired in await self.sandbox.aclose():
                self.emit(Notice(repair_sentence(repaired)))

    async def restore_control_files(self) -> list[str]:
        sentences = list(map(repair_sentence, await self.sandbox.restore_control_files()))
        for sentence in sentences:
            self.emit(Notice(sentence))
        return sentences

    async def clear_for_host(self) -> None:
        """Before a program runs outside the sandbox, where it would obey a planted control file."""
        await self.digest.idle()  # The sandbox puts its check off while anything runs in it.
        await self.restore_control_files()

    async def lower_walls(self) -> None:
        await self._walls.aclose()

    async def run_sandboxed(self, command: Command) -> Finished:
        """For what outlives one sandbox: the digest, hooks and toolbox tools."""
        return await self.sandbox.run(command)

    def _record_connection(self, made: ConnectionAttempt) -> None:
        # A refusal costs a command nothing, so a loop of them could fill the disk.
        self._refusals += not made.allowed
        if made.allowed or self._refusals <= MAX_RECORDED_REFUSALS:
            self.emit(Connected(made.host, made.port, made.allowed, made.reason))
        elif self._refusals == MAX_RECORDED_REFUSALS + 1:
            self.emit(Notice("further refused connections in this task are not recorded"))

    def begin_task(self, label: str) -> None:
        self._refusals = 0
        self.digest.invalidate()
        self.snapshots.label = label

    async def aclose(self) -> None:
        try:
            if hasattr(self, "judge"):
                await self.judge.aclose()
            await self.lower_walls()
        finally:
            for provider in self._providers.values():
                await provider.aclose()
