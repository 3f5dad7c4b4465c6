"""The HTTP API. Its list of operations is also the source of the OpenAPI document."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from cake import __version__
from cake.agent.attachments import Attachment
from cake.agent.events import Json
from cake.core.changes.results import Revision
from cake.core.changes.review import Review
from cake.errors import CakeError
from cake.presentation.changes import changes_json
from cake.serve import bodies
from cake.serve.bodies import Answer, Lines, NewSession, Paths, PromptBody, SessionStatus
from cake.serve.pool import Pool, PooledSession
from cake.store.sessions import list_sessions

EVENTS = "text/event-stream"
PATCH = "text/x-diff"
SESSION = "/v1/sessions/{session_id}"


class ApiCall(NamedTuple):
    pool: Pool
    operation: "Operation"
    request: Request
    body: Any

    def session(self) -> PooledSession:
        return self.pool.find(self.request.path_params["session_id"])

    def review(self) -> Review:
        """Reading changes needs no sandbox, so it leaves a closed session closed."""
        return Review(self.pool.project, self.session().id)


Handler = Callable[[ApiCall], Awaitable[Json | Response | None]]


@dataclass(frozen=True)
class Operation:
    """As a decorator, it adds its handler to `OPERATIONS`."""

    method: str
    path: str
    name: str
    summary: str
    body: type[BaseModel] | None = None
    reply: type[BaseModel] | str | None = None
    """A model, a media type, or `None` for any JSON object."""
    status: int = 200

    def __call__(self, handler: Handler) -> Handler:
        OPERATIONS[self] = handler
        return handler


OPERATIONS: dict[Operation, Handler] = {}


@Operation("GET", "/healthz", "health", "Whether the server is up.")
async def _health(call: ApiCall) -> Json:
    return {"ok": True}


@Operation("GET", "/v1/instance", "about", "This server.", reply=bodies.About)
async def _about(call: ApiCall) -> Json:
    return bodies.About(
        version=__version__,
        pid=os.getpid(),
        workspace=str(call.pool.project.root),
        ceiling=call.pool.ceiling,
        open_sessions=len(call.pool.open),
    ).model_dump()


@Operation("GET", "/v1/sessions", "list", "Stored sessions.", reply=bodies.Sessions)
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


@Operation("POST", "/v1/sessions", "create", "Open a new session.", NewSession, SessionStatus, 201)
async def _create(call: ApiCall) -> Json:
    limits = call.pool.ceiling.grant(**call.body.model_dump(exclude={"name", "unattended"}))
    if call.body.unattended:
        pooled = await call.pool.create(limits, "unattended", asks=False, name=call.body.name)
        return await _status_of(call.pool, pooled)
    return await _status_of(call.pool, await call.pool.create(limits, name=call.body.name))


@Operation("GET", SESSION, "status", "Resume it, and tell its state.", reply=SessionStatus)
async def _status(call: ApiCall) -> Json:
    return await _status_of(call.pool, call.session())


@Operation("POST", f"{SESSION}/fork", "fork", "Copy it.", reply=SessionStatus, status=201)
async def _fork(call: ApiCall) -> Json:
    return await _status_of(call.pool, await call.pool.fork(call.session()))


@Operation("POST", f"{SESSION}/close", "close", "End its sandbox and free its locks.")
async def _close(call: ApiCall) -> None:
    await call.pool.close(call.session())


@Operation("POST", f"{SESSION}/messages", "send", "Start or steer a task.", PromptBody, status=202)
async def _message(call: ApiCall) -> None:
    body, images = call.body, []
    if attached := [Attachment(image.name, image.data) for image in body.images]:
        async with call.pool.using(call.session()) as session:
            images = await session.load_images(attached)
    handle = call.session().handle
    if not (handle and handle.steer(body.content, body.until, images)):
        await call.pool.start(call.session(), body.content, until=body.until, images=images)


@Operation("POST", f"{SESSION}/interrupt", "interrupt", "End the running task.")
async def _interrupt(call: ApiCall) -> None:
    if handle := call.session().handle:
        await handle.interrupt()


@Operation(
    "POST", SESSION + "/permissions/{question_id}", "answer", "Answer a question event.", Answer
)
async def _answer(call: ApiCall) -> None:
    if (handle := call.session().handle) is None:
        raise CakeError("that question is no longer open")
    question_id = call.request.path_params["question_id"]
    await handle.answer(question_id, call.body.decision, call.body.advice)


@Operation("DELETE", SESSION + "/rules/{index}", "revoke", "Forget an approval.")
async def _revoke(call: ApiCall) -> None:
    index = call.request.path_params["index"]
    async with call.pool.using(call.session()) as handle:
        await handle.revoke(int(index) if index.isdecimal() and len(index) < 9 else -1)


@Operation("POST", f"{SESSION}/plan", "plan", "Enter or leave plan mode.", bodies.PlanChoice)
async def _plan(call: ApiCall) -> None:
    async with call.pool.using(call.session()) as handle:
        await handle.set_plan_mode(call.body.on)


@Operation("POST", f"{SESSION}/compact", "compact", "Summarise its history.")
async def _compact(call: ApiCall) -> None:
    async with call.pool.using(call.session()) as handle:
        await handle.compact()


@Operation("POST", f"{SESSION}/jobs", "jobs", "List, show or stop jobs.", bodies.JobRequest, Lines)
async def _jobs(call: ApiCall) -> Json:
    async with call.pool.using(call.session()) as handle:
        return {"lines": await handle.jobs(call.body.action, call.body.id)}


@Operation("POST", f"{SESSION}/model", "model", "Change its model.", bodies.ModelChoice)
async def _use_model(call: ApiCall) -> None:
    await call.pool.use_model(call.session(), call.body.name)


@Operation("GET", f"{SESSION}/diff", "diff", "What `cake diff --json` prints.")
async def _diff(call: ApiCall) -> Json:
    return await asyncio.to_thread(changes_json, call.review())


@Operation("POST", f"{SESSION}/patch", "patch_paths", "A patch of some paths.", Paths, PATCH)
@Operation("GET", f"{SESSION}/patch", "patch", "Its changes as a patch.", reply=PATCH)
async def _patch(call: ApiCall) -> Response:
    paths = call.body.paths if call.body else ()
    return Response(await asyncio.to_thread(call.review().patch, paths), media_type=PATCH)


@Operation("POST", f"{SESSION}/redo", "redo", "Take back the latest undo.", Paths, Lines)
@Operation("POST", f"{SESSION}/undo", "undo", "Revert the latest task or apply.", Paths, Lines)
@Operation("POST", f"{SESSION}/discard", "discard", "Drop staged changes.", Paths, Lines)
@Operation(
    "POST", f"{SESSION}/apply", "apply", "Bring staged changes into the project.", Paths, Lines
)
async def _revise(call: ApiCall) -> Json:
    action = cast(Revision, call.operation.name)
    return {"lines": await call.pool.revise(call.session(), action, **call.body.model_dump())}


@Operation("GET", f"{SESSION}/moments", "moments", "What it can go back to.", reply=bodies.Moments)
async def _moments(call: ApiCall) -> Json:
    async with call.pool.using(call.session()) as handle:
        return {"moments": [moment._asdict() for moment in await handle.moments()]}


@Operation("POST", f"{SESSION}/rewind", "rewind", "Go back to a moment.", bodies.Rewind, Lines)
async def _rewind(call: ApiCall) -> Json:
    async with call.pool.revising(call.session(), writes=call.body.files) as handle:
        return {"lines": await handle.rewind(**call.body.model_dump())}


@Operation("GET", f"{SESSION}/events", "events", "Its events.", reply=EVENTS)
async def _events(call: ApiCall) -> Response:
    pooled, request = call.session(), call.request
    last_id = request.headers.get("last-event-id") or request.query_params.get("since")
    frames = pooled.feed.read(last_id)

    async def holding(kept: PooledSession) -> AsyncIterator[bytes]:
        """The pool forgets a closed session that nobody holds, and its feed with it."""
        async for frame in frames:
            yield frame

    return StreamingResponse(holding(pooled), 200, {"cache-control": "no-store"}, EVENTS)
