"""The HTTP application: checks each request, turns errors into replies, and describes itself."""

import hmac
import json
import re
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, ValidationError, create_model
from pydantic.json_schema import models_json_schema
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from cake import __version__
from cake.agent.events import RECORD_TYPES, HookRan, Json
from cake.errors import CakeError, SetupError
from cake.serve.bodies import Problem, described, first_fault
from cake.serve.limits import BadRequest, Forbidden, Unavailable
from cake.serve.pool import Pool
from cake.serve.routes import EVENTS, OPERATIONS, ApiCall, Operation
from cake.store.log import logged
from cake.store.sessions import UnknownSession

MAX_BODY_BYTES = 1 << 20
MAX_MESSAGE_BYTES = 48 << 20
"""Room for the largest image in base64."""
# Any port, so that an SSH tunnel works. It is the name that DNS rebinding cannot forge.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
_SCHEMAS = "#/components/schemas/"


class TooLarge(SetupError):
    def __init__(self, limit: int) -> None:
        super().__init__(
            f"the body is larger than the {limit >> 20} MiB limit; put it in a file and name that"
        )


def _body_limit(path: str) -> int:
    return MAX_MESSAGE_BYTES if path.endswith("/messages") else MAX_BODY_BYTES


# The first that fits. The last covers all that the state of a session or the project refuses.
_STATUSES = (
    (Forbidden, 403),
    (UnknownSession, 404),
    (TooLarge, 413),
    (Unavailable, 503),
    (SetupError, 400),
    (CakeError, 409),
)


def _json_response(value: Any, status: int = 200, **headers: str) -> Response:
    # Escaped to ASCII, since a file's name need not be UTF-8.
    return Response(json.dumps(value), status, headers, "application/json")


def _problem(status: int, message: str, exit_code: int = 1) -> Response:
    challenge = {"www-authenticate": "Bearer"} if status == 401 else {}
    return _json_response({"error": message, "exit_code": exit_code}, status, **challenge)


class RequestCheck:
    """What every request passes before it is routed."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not _OWN_HOST.fullmatch(host):
            return _problem(403, "the Host header must be 127.0.0.1 or localhost")
        if any(origin != f"http://{host}" for origin in headers.getlist("origin")):
            return _problem(403, "requests from other origins are refused")
        if scope["path"] == "/healthz":
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(token.strip().encode("latin-1"), self._token)
        if scheme.lower() != "bearer" or not right:
            return _problem(
                401, "send `Authorization: Bearer TOKEN`; `cake ls --json` has its file"
            )
        if int(headers.get("content-length", 0)) > (limit := _body_limit(scope["path"])):
            return _problem(413, str(TooLarge(limit)), TooLarge.exit_code)
        return None


def make_app(pool: Pool, token: str) -> ASGIApp:
    async def openapi(request: Request) -> Response:
        return _json_response(_openapi_document())

    routes = [Route(each.path, _endpoint(pool, each), methods=[each.method]) for each in OPERATIONS]
    app = Starlette(
        routes=[*routes, Route("/openapi.json", openapi)],
        exception_handlers={HTTPException: _no_route},
    )
    app.router.redirect_slashes = False
    return RequestCheck(app, token)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _problem(error.status_code, f"{error.detail}; /openapi.json lists the operations")


def _endpoint(pool: Pool, operation: Operation) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        try:
            body = await _body(request, operation)
            result = await OPERATIONS[operation](ApiCall(pool, operation, request, body))
        except CakeError as error:
            status = next(status for kind, status in _STATUSES if isinstance(error, kind))
            return _problem(status, str(error), error.exit_code)
        except Exception as error:
            return _problem(500, str(logged(error)))
        if isinstance(result, Response):
            return result
        return _json_response(result or {}, operation.status)

    return endpoint


async def _body(request: Request, operation: Operation) -> object:
    if operation.body is None:
        return None
    raw = bytearray()
    try:
        # A chunked body states no length, so it is counted as it comes.
        async for chunk in request.stream():
            raw += chunk
            if len(raw) > (limit := _body_limit(operation.path)):
                raise TooLarge(limit)
        return operation.body.model_validate_json(raw.removeprefix(BOM_UTF8).strip() or b"{}")
    except ValidationError as error:
        raise BadRequest(f"the body does not fit: {first_fault(error)}") from None
    except ClientDisconnect:
        raise BadRequest("the body was cut short") from None


@cache
def _openapi_document() -> Json:
    """Made from the table of operations and the event types."""
    events = [_event_model(name, kind) for name, kind in RECORD_TYPES.items()]
    used = [m for each in OPERATIONS for m in (each.body, each.reply) if isinstance(m, type)]
    models: list[type[BaseModel]] = [*used, *events, Problem]
    _, schemas = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(models)],
        ref_template=_SCHEMAS + "{model}",
    )
    paths: dict[str, Json] = {}
    for operation in OPERATIONS:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _describe(operation)
    return {
        "openapi": "3.1.0",
        "info": {"title": "cake", "version": __version__},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": schemas["$defs"] | {"Event": {"oneOf": list(map(_reference, events))}},
        },
    }


def _event_model(name: str, kind: Any) -> type[BaseModel]:
    common: Json = {"type": (Literal[name], ...), "timestamp": (str, ...)}
    return create_model("HookRan", **common) if kind is HookRan else described(kind, **common)


def _reference(model: type[BaseModel]) -> Json:
    return {"$ref": _SCHEMAS + model.__name__}


def _content(kind: type[BaseModel] | str | None) -> Json:
    if isinstance(kind, str):
        return {kind: {"schema": {"type": "string"}}}
    return {"application/json": {"schema": _reference(kind) if kind else {"type": "object"}}}


def _describe(operation: Operation) -> Json:
    places = [(name, "path") for name in re.findall(r"{(\w+)}", operation.path)]
    done = "Done."
    if operation.reply == EVENTS:
        places += [("Last-Event-ID", "header"), ("since", "query")]
        done = f"Server-sent events named agent_event. Each one's data is a {_SCHEMAS}Event."
    entry: Json = {
        "operationId": operation.name,
        "summary": operation.summary,
        "parameters": [
            {"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}}
            for name, place in places
        ],
        "responses": {
            str(operation.status): {"description": done, "content": _content(operation.reply)},
            "default": {"description": "Refused or failed.", "content": _content(Problem)},
        },
    }
    if operation.body:
        required = any(field.is_required() for field in operation.body.model_fields.values())
        entry["requestBody"] = {"required": required, "content": _content(operation.body)}
    if operation.path == "/healthz":
        entry["security"] = []
    return entry
