"""The HTTP API. The table at the end is also the source of the OpenAPI document."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from cake import __version__
from cake.agent.events import Json
from cake.core.changes.results import Revision
from cake.core.changes.review import Review
from cake.errors import CakeError
from cake.presentation.changes import changes_json
from cake.serve import bodies
from cake.serve.pool import Pool, PooledSession
from cake.store.sessions import list_sessions

EVENTS = "text/event-stream"
PATCH = "text/x-diff"


@dataclass
class ApiCall:
    pool: Pool
    request: Request
    body: Any

    def session(self) -> PooledSession:
        return self.pool.find(self.request.path_params["session_id"])

    def review(self) -> Review:
        """Reading changes needs no sandbox, so it leaves a closed session closed."""
        return Review(self.pool.project, self.session().id)


class Operation(NamedTuple):
    method: str
    path: str
    name: str
    summary: str
    handler: Callable[[ApiCall], Awaitable[Json | Response | None]]
    body: type[BaseModel] | None = None
    reply: type[BaseModel] | str | None = None
    """A model, a media type, or `None` for any JSON object."""
    status: int = 200


async def _health(call: ApiCall) -> Json:
    return {"ok": True}


async def _about(call: ApiCall) -> Json:
    return bodies.About(
        version=__version__,
        pid=os.getpid(),
        workspace=str(call.pool.project.root),
        ceiling=call.pool.ceiling,
        open_sessions=len(call.pool.open),
    ).model_dump()


async def _list(call: ApiCall) -> Json:
    stored = await asyncio.to_thread(lambda: list(list_sessions(call.pool.project)))
    busy = {pooled.id: pooled.busy for pooled in call.pool.open}
    return {
        "sessions": [
            info._asdict()
            | {"open": info.session_id in busy, "busy": busy.get(info.session_id, False)}
            for info in stored
        ]
    }


async def _status_of(pool: Pool, pooled: PooledSession) -> Json:
    async with pool.using(pooled) as handle:
        return (await handle.status())._asdict()


async def _create(call: ApiCall) -> Json:
    limits = call.pool.ceiling.grant(**call.body.model_dump())
    return await _status_of(call.pool, await call.pool.create(limits))


async def _status(call: ApiCall) -> Json:
    return await _status_of(call.pool, call.session())


async def _fork(call: ApiCall) -> Json:
    return await _status_of(call.pool, await call.pool.fork(call.session()))


async def _close(call: ApiCall) -> None:
    await call.pool.close(call.session())


async def _message(call: ApiCall) -> None:
    await call.pool.start(call.session(), call.body.content)


async def _interrupt(call: ApiCall) -> None:
    if handle := call.session().handle:
        await handle.interrupt()


async def _answer(call: ApiCall) -> None:
    if (handle := call.session().handle) is None:
        raise CakeError("that question is no longer open")
    question_id = call.request.path_params["question_id"]
    await handle.answer(question_id, call.body.decision, call.body.advice)


async def _revoke(call: ApiCall) -> None:
    index = call.request.path_params["index"]
    async with call.pool.using(call.session()) as handle:
        await handle.revoke(int(index) if index.isdecimal() and len(index) < 9 else -1)


async def _compact(call: ApiCall) -> None:
    async with call.pool.using(call.session()) as handle:
        await handle.compact()


async def _use_model(call: ApiCall) -> None:
    await call.pool.use_model(call.session(), call.body.name)


async def _diff(call: ApiCall) -> Json:
    return await asyncio.to_thread(changes_json, call.review())


async def _patch(call: ApiCall) -> Response:
    paths = call.body.paths if call.body else ()
    return Response(await asyncio.to_thread(call.review().patch, paths), media_type=PATCH)


async def _revise(action: Revision, call: ApiCall) -> Json:
    return {
        "lines": await call.pool.revise(
            call.session(), action, call.body.paths, slash=call.body.slash
        )
    }


async def _events(call: ApiCall) -> Response:
    pooled, request = call.session(), call.request
    last_id = request.headers.get("last-event-id") or request.query_params.get("since")
    frames = pooled.feed.read(last_id)

    async def holding(kept: PooledSession) -> AsyncIterator[bytes]:
        """The pool forgets a closed session that nobody holds, and its feed with it."""
        async for frame in frames:
            yield frame

    return StreamingResponse(holding(pooled), 200, {"cache-control": "no-store"}, EVENTS)


def operations() -> list[Operation]:
    def of_session(method: str, path: str, *rest: Any, **more: Any) -> Operation:
        return Operation(method, "/v1/sessions/{session_id}" + path, *rest, **more)

    status = bodies.SessionStatus
    revisions: dict[Revision, str] = {
        "apply": "Bring staged changes into the project.",
        "discard": "Drop staged changes.",
        "undo": "Revert the latest task or apply.",
        "redo": "Take back the latest undo.",
    }
    return [
        Operation("GET", "/healthz", "health", "Whether the server is up.", _health),
        Operation("GET", "/v1/instance", "about", "This server.", _about, reply=bodies.About),
        Operation("GET", "/v1/sessions", "list", "Stored sessions.", _list, reply=bodies.Sessions),
        Operation(
            "POST",
            "/v1/sessions",
            "create",
            "Open a new session.",
            _create,
            bodies.NewSession,
            status,
            201,
        ),
        of_session("GET", "", "status", "Resume it, and tell its state.", _status, reply=status),
        of_session("GET", "/events", "events", "Its events.", _events, reply=EVENTS),
        of_session(
            "POST", "/messages", "send", "Start a task.", _message, bodies.PromptBody, status=202
        ),
        of_session("POST", "/interrupt", "interrupt", "End the running task.", _interrupt),
        of_session(
            "POST",
            "/permissions/{question_id}",
            "answer",
            "Answer a question event.",
            _answer,
            bodies.Answer,
        ),
        of_session("DELETE", "/rules/{index}", "revoke", "Forget an approval.", _revoke),
        of_session("POST", "/fork", "fork", "Copy it.", _fork, reply=status, status=201),
        of_session("POST", "/compact", "compact", "Summarise its history.", _compact),
        of_session("POST", "/model", "model", "Change its model.", _use_model, bodies.ModelChoice),
        of_session("POST", "/close", "close", "End its sandbox and free its locks.", _close),
        of_session("GET", "/diff", "diff", "What `cake diff --json` prints.", _diff),
        of_session("GET", "/patch", "patch", "Its changes as a patch.", _patch, reply=PATCH),
        of_session(
            "POST", "/patch", "patch_paths", "A patch of some paths.", _patch, bodies.Paths, PATCH
        ),
        *(
            of_session(
                "POST", f"/{verb}", verb, text, partial(_revise, verb), bodies.Paths, bodies.Lines
            )
            for verb, text in revisions.items()
        ),
    ]
