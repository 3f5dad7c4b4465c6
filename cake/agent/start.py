"""Opens a session, in the order that lets every refusal come before the first model call."""

import uuid
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

from cake.agent import events
from cake.agent.agent import Agent
from cake.agent.budget import TaskBudget
from cake.agent.context.prompt import system_prompt
from cake.agent.context.skills import Skill, find_skills, watch_skill_reads
from cake.agent.dialogue import Dialogue, Source
from cake.agent.opening import Earlier, describe_session, open_transcript
from cake.agent.repository import describe_repository
from cake.agent.resources import Operator, SessionResources
from cake.agent.session import Session
from cake.agent.stream import Stream
from cake.agent.toolset import check_filters
from cake.config.options import Options
from cake.config.project import Project, find_project
from cake.core.gate.approvals import Approvals
from cake.core.gate.tool import Tool
from cake.extensions.hooks.fire import load_hooks
from cake.extensions.tools import load_extension_tools
from cake.providers.conversation import Provider
from cake.store.sessions import find_session, session_path
from cake.text import plural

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
) -> AsyncIterator[Session]:
    """Enter and leave it in one task."""
    operator = operator or Operator()
    with workplace(options, operator, cwd) as project:
        async with open_session_in(project, options, operator, kind) as session:
            yield session


def workplace(
    options: Options, operator: Operator, cwd: Path | None
) -> AbstractContextManager[Project]:
    if options.worktree is None:
        return nullcontext(find_project(cwd))
    from cake.agent.worktree import enter_worktree

    return enter_worktree(find_project(cwd), options.worktree, operator.say)


@asynccontextmanager
async def open_session_in(
    project: Project, options: Options, operator: Operator, kind: Kind = "task"
) -> AsyncIterator[Session]:
    earlier = None
    if name := options.resume or options.fork:
        earlier = Earlier(find_session(project, name), project)
        options = earlier.carry_on(options)
    session_id = earlier.session_id if earlier and options.resume else str(uuid.uuid4())
    async with AsyncExitStack() as stack:
        resources = SessionResources(project, options, operator, session_id)
        session = await _assemble(resources, earlier, kind, stack)
        stack.push_async_callback(session.aclose)
        yield session


async def _assemble(
    resources: SessionResources, earlier: Earlier | None, kind: str, stack: AsyncExitStack
) -> Session:
    options, say = resources.options, resources.operator.say
    check_filters(resources.settings)
    # A resumed transcript is locked first; a new one is not created until all else has worked.
    stream = Stream(
        resources.session_id,
        open_transcript(resources, resources.session_id) if options.resume else None,
    )
    stack.callback(stream.close)
    stack.push_async_callback(resources.aclose)
    schema = None
    if options.output_schema:
        from cake.agent.answer_schema import AnswerSchema

        schema = AnswerSchema(options.output_schema)
    provider = await _agent_model(resources, earlier) if kind != "exec" else None
    fork_of = earlier.session_id if earlier and options.fork else None
    await resources.open(fork_of, has_agent=provider is not None)
    resources.emit = stream.emit

    system, skills, extension_tools = "", list[Skill](), list[Tool[Any]]()
    if provider:
        system = (earlier and earlier.system_prompt) or system_prompt(resources)
        skills = await find_skills(
            resources.sandbox, resources.project, resources.settings, options, say
        )
    if provider and not options.no_tools:
        extension_tools = await load_extension_tools(
            resources.admitted,
            resources.project,
            options,
            session_id=resources.session_id,
            run_sandboxed=resources.run_sandboxed,
            warn=lambda text: say(f"warning: {text}"),
            stack=stack,
        )
    hooks = load_hooks(
        resources.admitted,
        resources.project,
        session_id=resources.session_id,
        transcript_path=None if options.no_session else session_path(resources.session_id),
        model=provider.model.model if provider else "",
        run_sandboxed=resources.run_sandboxed,
    )
    approvals = Approvals(resources.project, stream.emit, resources.operator.patience)
    agent = Agent(resources, stream, approvals, hooks, extension_tools, system, provider)
    if not options.resume:
        await _start_transcript(agent, kind, earlier)
    past: list[events.Event] = earlier.replay(stream) if earlier else []
    if earlier and earlier.lost_lines:
        say(f"warning: skipped {plural(earlier.lost_lines, 'damaged line')} of the session")
    if skills:
        stream.listeners.append(watch_skill_reads(skills, resources.project.cwd, stream.emit))
    source: Source = "resume" if options.resume else "fork" if options.fork else "startup"
    return Session(agent, Dialogue(agent, skills, source, schema), past)


async def _agent_model(resources: SessionResources, earlier: Earlier | None) -> Provider:
    """A session keeps its model unless a flag picks another or it has left the settings."""
    chosen = resources.options.model or resources.options.profile
    names = [model.name for model in resources.settings.models]
    if earlier and not chosen and earlier.model_name in names:
        resources.settings = resources.settings.model_copy(
            update={"default_model": earlier.model_name}
        )
    if resources.settings.compact.enabled and resources.settings.compact.model:
        await resources.provider(
            resources.settings.compact.model
        )  # A missing key shows now, not hours in.
    return await resources.agent_provider()


async def _start_transcript(agent: Agent, kind: str, parent: Earlier | None) -> None:
    resources, stream = agent.resources, agent.stream
    meta = describe_session(
        resources, resources.session_id, kind, parent.session_id if parent else None
    )
    if agent.provider:
        meta = agent.introduce(meta, agent.loop(TaskBudget(resources.settings.limits)))
        meta = meta._replace(
            git=await describe_repository(resources.sandbox, resources.project.root)
        )
    stream.transcript = open_transcript(resources, resources.session_id)
    stream.emit(meta)
    stream.disposable = parent is None
    stream.check()
    if parent and stream.transcript:
        for record in parent.records[1:]:
            stream.transcript.append(record)
