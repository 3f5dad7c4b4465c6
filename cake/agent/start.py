"""Opens a session, in the order that lets every refusal come before the first model call."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from cake.agent import plan
from cake.agent.context.prompt import slash_commands, system_prompt
from cake.agent.context.skills import Skill, find_skills, outside_skill_folders, watch_skill_reads
from cake.agent.loop import Loop
from cake.agent.models import ProviderCache
from cake.agent.repository import describe_repository
from cake.agent.resources import Operator, SessionResources, TaskBuilder, check_tool_filters
from cake.agent.sandbox import TrackedSandbox
from cake.agent.session import Session
from cake.agent.state import SessionState
from cake.agent.stream import EarlierSession, Stream, open_transcript
from cake.agent.task import TaskBudget
from cake.agent.worktree import enter_worktree
from cake.config.options import Options
from cake.config.project import Project, find_project
from cake.core.gate.permissions import Permissions
from cake.core.gate.tool import Tool
from cake.core.judge.judge import Judge
from cake.core.sandbox.policy import writable_roots
from cake.core.trust.config import TrustedConfig, load_trusted
from cake.errors import SetupError
from cake.extensions.hooks import load_hooks
from cake.extensions.tools import load_extension_tools
from cake.presentation.trust import trust_asker
from cake.providers.conversation import Provider
from cake.providers.presets import is_embedded
from cake.store.sessions import check_new_name, find_session, session_path
from cake.text import plural
from cake.tools.outputs import OutputStore

Kind = Literal["task", "unattended", "exec"]
"""An `exec` session has the gate and the built-in tools, and no agent. An `unattended` one was
begun by a schedule, the heartbeat or a chat, and is never the latest session."""


@asynccontextmanager
async def open_session(
    options: Options,
    operator: Operator | None = None,
    *,
    cwd: Path | None = None,
    kind: Kind = "task",
    keeps_past: bool = False,
) -> AsyncIterator[Session]:
    """With `keeps_past`, `Session.events` begins with all that has happened so far."""
    operator, origin, name = operator or Operator(), find_project(cwd), options.worktree
    # One worktree serves every session that is switched to.
    place = nullcontext(origin) if name is None else enter_worktree(origin, options, operator.say)
    with place as project:
        session = await start_session(project, options, operator, kind, keeps_past=keeps_past)
        async with aclosing(session):
            yield session


async def start_session(
    project: Project,
    options: Options,
    operator: Operator,
    kind: Kind = "task",
    *,
    keeps_past: bool = False,
    new_id: str | None = None,
) -> Session:
    """The caller closes it, from any task. `new_id` is for one that was promised an id."""

    async def open_state(resume: str | None, fork: str | None) -> SessionState:
        wanted = replace(options, resume=resume, fork=fork, plan=None, name=None)
        return await _hold(_Startup(project, wanted, operator, kind, keeps_past))

    first = _Startup(project, options, operator, kind, keeps_past, new_id)
    return Session(await _hold(first), open_state)


def ask_trust(project: Project, options: Options, operator: Operator) -> TrustedConfig:
    trusted = load_trusted(project, options, trust_asker(operator.confirm))
    for warning in trusted.warnings:
        operator.warn(warning)
    return trusted


Release = Callable[[], Awaitable[None]]


async def _hold(startup: "_Startup") -> SessionState:
    """Keeps a session open in a task of its own, since MCP clients must close where they opened."""
    opened: asyncio.Future[SessionState] = asyncio.get_running_loop().create_future()
    released = asyncio.Event()

    async def hold() -> None:
        try:
            async with AsyncExitStack() as stack:
                state = await startup.open(stack, release)
                if not opened.cancelled():
                    opened.set_result(state)
                    await released.wait()
        except Exception as error:
            if opened.done():
                raise
            opened.set_exception(error)

    async def release() -> None:
        released.set()
        if opened.cancelled():
            holding.cancel()
        await asyncio.wait([holding])
        if not holding.cancelled():
            holding.result()

    holding = asyncio.create_task(hold())
    try:
        return await opened
    except BaseException:
        await release()
        raise


@dataclass
class _Startup:
    project: Project
    options: Options
    operator: Operator
    kind: Kind
    keeps_past: bool
    new_id: str | None = None
    _earlier: EarlierSession | None = None

    async def open(self, stack: AsyncExitStack, release: Release) -> SessionState:
        project, options, operator, earlier = self.project, self.options, self.operator, None
        if options.name is not None:
            if options.resume:
                raise SetupError("--name is for a new session; drop it, or use --fork")
            check_new_name(project, options.name)
        if name := options.resume or options.fork:
            earlier = self._earlier = EarlierSession(find_session(project, name), project)
            options = self.options = earlier.carry_on(options)
        new_id = self.new_id or str(uuid.uuid4())
        session_id = earlier.session_id if earlier and options.resume else new_id
        trusted = ask_trust(project, options, operator)
        settings = trusted.settings
        if options.apply_on_success and settings.sandbox.mode != "overlay":
            raise SetupError("--apply-on-success needs --sandbox-mode overlay")
        check_tool_filters(settings)
        # A resumed transcript is locked first; a new one is not created until all else has worked.
        stream = Stream(
            session_id, open_transcript(session_id, settings, options) if options.resume else None
        )
        stack.callback(stream.close)
        obtain_answer: Callable[[Loop], Awaitable[str]] = Loop.run
        if options.output_schema:
            from cake.agent.answer_schema import AnswerSchema  # Most runs never need jsonschema.

            obtain_answer = AnswerSchema(options.output_schema).obtain
        if earlier and self.kind != "exec":
            settings = earlier.keep_model(settings, options)
        providers = await stack.enter_async_context(
            aclosing(ProviderCache(settings, trusted, operator.say))
        )
        provider = None
        if self.kind != "exec":
            if settings.compact.enabled and settings.compact.model:
                # A missing key shows now, not hours in.
                await providers.get(settings.compact.model)
            if settings.agent.subagent_model and options.max_subagent_depth:
                await providers.get(settings.agent.subagent_model)
            provider = await providers.for_agent(options)
        resources = await self._resources(trusted, providers, provider, stream, stack)
        if not options.resume:
            budget = TaskBudget(settings.limits, providers.ledger)
            builder = TaskBuilder(resources, stream, provider, budget)
            await _start_transcript(builder, self.kind, earlier)
        past = earlier.replay(stream) if earlier else []
        if provider:
            providers.ledger.carry_over(past)
        if bool(options.plan) != bool(earlier and earlier.planning):
            plan.announce(bool(options.plan), stream.emit)
        if earlier and earlier.lost_lines:
            operator.warn(f"skipped {plural(earlier.lost_lines, 'damaged line')} of the session")
        if resources.skills:
            stream.listeners.append(watch_skill_reads(resources.skills, project.cwd, stream.emit))
        return SessionState(
            resources,
            stream,
            provider,
            obtain_answer,
            transcript_path=stream.transcript.path if stream.transcript else None,
            past=past if self.keeps_past else None,
            source="resume" if options.resume else "fork" if options.fork else "startup",
            release=release,
            unattended=self.kind == "unattended",
        )

    async def _resources(
        self,
        trusted: TrustedConfig,
        providers: ProviderCache,
        provider: Provider | None,
        stream: Stream,
        stack: AsyncExitStack,
    ) -> SessionResources:
        """`provider` is the agent's. Without an agent, `--model` names the judge."""
        project, options, operator = self.project, self.options, self.operator
        warn, session_id, settings = operator.warn, stream.session_id, providers.settings
        client = None
        if settings.judge.enabled:
            client = await providers.for_judge(trusted, None if provider else options.model)

        outputs = OutputStore(session_id)
        if options.no_session and not options.resume:
            stack.callback(outputs.discard)
        sandbox = await TrackedSandbox(
            project,
            settings,
            session_id,
            outputs,
            trusted.protected,
            operator.say,
            warn,
            operator.confirm,
            emit=stream.emit,
            readable=outside_skill_folders(project, settings, options),
            has_agent=provider is not None,
            publishes=self.kind != "unattended" and not settings.attempt,
            planning=bool(options.plan),
        ).open(fork_of=self._earlier.session_id if self._earlier and options.fork else None)
        stack.push_async_callback(sandbox.lower)
        judge = Judge(settings.judge, client, project.cwd, sandbox.digest)
        stack.push_async_callback(judge.aclose)
        permissions = Permissions(
            project,
            judge,
            stream.emit,
            patience=operator.patience,
            judge_grants_hosts=client is not None and not is_embedded(client.model),
        )

        system, skills, extension_tools = "", list[Skill](), list[Tool[Any]]()
        if provider:
            kept = self._earlier and self._earlier.system_prompt
            system = kept or system_prompt(trusted, project, options, warn)
            skills = await find_skills(sandbox.current, project, settings, options, warn)
            extension_tools = await load_extension_tools(
                trusted,
                project,
                options,
                session_id=session_id,
                run_sandboxed=sandbox.run,
                warn=warn,
                stack=stack,
            )
        hooks = load_hooks(
            trusted,
            project,
            session_id=session_id,
            transcript_path=None if options.no_session else session_path(session_id),
            model=provider.model.model if provider else "",
            run_sandboxed=sandbox.run,
        )
        return SessionResources(
            project=project,
            options=options,
            settings=settings,
            warn=warn,
            providers=providers,
            sandbox=sandbox,
            outputs=sandbox.outputs,
            judge=judge,
            permissions=permissions,
            hooks=hooks,
            system=system,
            skills=skills,
            extension_tools=extension_tools,
            # Read on first use, so that a run without a prompt line is not warned about them.
            slash_commands=cache(partial(slash_commands, trusted, warn)),
        )


async def _start_transcript(
    builder: TaskBuilder, kind: Kind, parent: EarlierSession | None
) -> None:
    shared, stream = builder.shared, builder.stream
    meta = builder.session_meta(kind, parent.session_id if parent else None)
    if builder.provider:
        writable = writable_roots(shared.project, shared.settings)
        git = await describe_repository(shared.sandbox.current, shared.project.root, writable)
        meta = meta._replace(git=git)
    stream.transcript = open_transcript(stream.session_id, shared.settings, shared.options)
    stream.emit(meta)
    stream.disposable = parent is None
    stream.check()
    if parent and stream.transcript:
        for record in parent.records[1:]:
            stream.transcript.append(record)
