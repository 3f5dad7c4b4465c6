"""The protocol's methods, on one connection to one editor."""

import asyncio
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, cast

from acp import PROTOCOL_VERSION, Agent, RequestError, schema
from acp.connection import StreamEvent
from acp.core import AgentSideConnection

from cake import __version__
from cake.config.options import EditorOptions, Options
from cake.config.project import Project, find_project
from cake.editor.session import EditorSession
from cake.errors import CakeError
from cake.store.log import as_cake_error, logged
from cake.store.sessions import UnknownSession, find_session, list_sessions, session_path
from cake.text import identifier, one_line, visible

_PAGE = 100
_NOT_FOUND, _FAILED = -32002, -32603


async def serve(options: Options, incoming: BinaryIO, outgoing: BinaryIO, editor: int) -> None:
    """Returns when the editor has closed its end or died, and every session has ended."""
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(1 << 20)
    reading, _ = await loop.connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), incoming
    )
    writing, flow = await loop.connect_write_pipe(asyncio.streams.FlowControlMixin, outgoing)
    agent = EditorAgent(options)
    connection = AgentSideConnection(
        cast(Agent, agent),
        asyncio.StreamWriter(writing, flow, None, loop),
        reader,
        observers=[agent.observe],
    )
    ends = asyncio.create_task(connection.listen()), asyncio.create_task(_death_of(editor))
    try:
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for end in ends:
            end.cancel()
        with closing(reading), closing(writing):
            await connection.close()
            await agent.aclose()


async def _death_of(parent: int) -> None:
    """The pipe may stay open, in another child of the editor that has inherited it."""
    while os.getppid() == parent:
        await asyncio.sleep(0.5)


@contextmanager
def _reported() -> Iterator[None]:
    """Editors show an error's message, and seldom its data."""
    try:
        yield
    except Exception as error:
        known = as_cake_error(error)
        code = _NOT_FOUND if isinstance(error, UnknownSession) else _FAILED
        raise RequestError(code, f"cake: {visible(str(known))}") from error


class EditorAgent:
    """It never calls the editor's terminal or file methods, which lie outside the sandbox."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._sessions: dict[str, EditorSession] = {}

    def on_connect(self, connection: AgentSideConnection) -> None:
        self._connection = connection

    def observe(self, event: StreamEvent) -> None:
        """An editor drops updates for a session until it has been told of it."""
        match event.message:
            case {"result": {"sessionId": str(name)}} if name in self._sessions:
                self._sessions[name].thread.start()

    async def aclose(self) -> None:
        sessions = self._sessions.values()
        for ending in await asyncio.gather(*(s.aclose() for s in sessions), return_exceptions=True):
            if isinstance(ending, Exception):
                logged(ending)

    async def initialize(self, **_: Any) -> schema.InitializeResponse:
        return schema.InitializeResponse(
            protocol_version=PROTOCOL_VERSION,
            agent_info=schema.Implementation(name="cake", version=__version__),
            auth_methods=[],
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
                mcp_capabilities=schema.McpCapabilities(http=True),
                session_capabilities=schema.SessionCapabilities(
                    list=schema.SessionListCapabilities(),
                    resume=schema.SessionResumeCapabilities(),
                    close=schema.SessionCloseCapabilities(),
                ),
            ),
        )

    async def new_session(
        self, cwd: str, mcp_servers: Sequence[Any] | None = None, **_: Any
    ) -> schema.NewSessionResponse:
        with _reported():
            session = await self._open(str(uuid.uuid4()), _project(cwd), mcp_servers)
            return schema.NewSessionResponse(session_id=session.id, **session.choices())

    async def load_session(
        self, cwd: str, session_id: str, mcp_servers: Sequence[Any] | None = None, **_: Any
    ) -> schema.LoadSessionResponse:
        with _reported():
            session = await self._reopen(session_id, _project(cwd), mcp_servers)
            await session.replay()
            return schema.LoadSessionResponse(**session.choices())

    async def resume_session(
        self, cwd: str, session_id: str, mcp_servers: Sequence[Any] | None = None, **_: Any
    ) -> schema.ResumeSessionResponse:
        with _reported():
            session = await self._reopen(session_id, _project(cwd), mcp_servers)
            session.thread.start()
            return schema.ResumeSessionResponse(**session.choices())

    async def list_sessions(
        self, cwd: str | None = None, cursor: str | None = None, **_: Any
    ) -> schema.ListSessionsResponse:
        with _reported():
            if not re.fullmatch("[0-9]{0,9}", cursor or ""):
                raise CakeError("that cursor did not come from cake; list without one")
            start = int(cursor or 0)
            page = await asyncio.to_thread(list, islice(_listed(cwd), start, start + _PAGE + 1))
            following = str(start + _PAGE) if page[_PAGE:] else None
            return schema.ListSessionsResponse(sessions=page[:_PAGE], next_cursor=following)

    async def close_session(self, session_id: str, **_: Any) -> None:
        with _reported():
            await self._close(self._named(session_id))

    async def prompt(
        self, session_id: str, prompt: Sequence[Any], **_: Any
    ) -> schema.PromptResponse:
        with _reported():
            return schema.PromptResponse(stop_reason=await self._named(session_id).prompt(prompt))

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session := self._sessions.get(session_id):
            await session.cancel()

    async def set_session_mode(self, session_id: str, mode_id: str, **_: Any) -> None:
        with _reported():
            await self._named(session_id).choose("mode", mode_id)

    async def set_config_option(
        self, session_id: str, config_id: str, value: str | bool, **_: Any
    ) -> schema.SetSessionConfigOptionResponse:
        with _reported():
            session = self._named(session_id)
            await session.choose(config_id, str(value))
            options = session.choices()["config_options"]
            return schema.SetSessionConfigOptionResponse(config_options=options)

    def _named(self, session_id: str) -> EditorSession:
        if session_id not in self._sessions:
            raise UnknownSession(f"no session {one_line(session_id, 40)} is open; load it first")
        return self._sessions[session_id]

    async def _open(
        self, session_id: str, project: Project, servers: Sequence[Any] | None
    ) -> EditorSession:
        entries = tuple(map(_mcp_entry, servers or ()))
        options = EditorOptions(**vars(self._options), mcp_servers=entries)
        session = EditorSession(self._connection, session_id, project, options)
        self._sessions[session_id] = session
        try:
            await session.open()
        except BaseException:
            await self._close(session)
            raise
        return session

    async def _reopen(
        self, session_id: str, project: Project, servers: Sequence[Any] | None
    ) -> EditorSession:
        if session := self._sessions.get(session_id):
            if session.project.root != project.root:
                raise CakeError(f"that session belongs to {session.project.root}")
            return session
        if find_session(project, session_id) != session_id:
            raise UnknownSession("give the whole id of a session")
        return await self._open(session_id, project, servers)

    async def _close(self, session: EditorSession) -> None:
        try:
            await session.aclose()
        finally:
            self._sessions.pop(session.id, None)


def _project(cwd: str) -> Project:
    if not os.path.isabs(cwd):
        raise CakeError(f"a session needs the absolute path of a folder, not {cwd!r}")
    return find_project(Path(cwd))


def _listed(cwd: str | None) -> Iterator[schema.SessionInfo]:
    project = _project(cwd) if cwd else None
    for info in list_sessions(project):
        is_here = not project or info.working_directory == str(project.cwd)
        if is_here and info.kind == "task" and info.first_prompt:
            with suppress(FileNotFoundError):
                used = datetime.fromtimestamp(session_path(info.session_id).stat().st_mtime, UTC)
                yield schema.SessionInfo(
                    session_id=info.session_id,
                    cwd=cwd or visible(info.working_directory),
                    title=one_line(info.name or info.first_prompt, 100),
                    updated_at=used.isoformat(timespec="seconds"),
                )


def _mcp_entry(server: Any) -> tuple[str, dict[str, object]]:
    """As in mcp.json, which is stricter about names."""
    entry: dict[str, object] = {}
    match server:
        case schema.McpServerStdio():
            env = {each.name: each.value for each in server.env}
            entry = {"command": server.command, "args": server.args, "env": env}
        case schema.HttpMcpServer() | schema.SseMcpServer():
            headers = {each.name: each.value for each in server.headers}
            entry = {"type": server.type, "url": server.url, "headers": headers}
    return identifier(server.name)[:32], entry
