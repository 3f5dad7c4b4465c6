"""Joins the operations into an application, and turns errors into replies."""

from collections.abc import Awaitable, Callable
from functools import cache

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from cake.errors import CakeError, SetupError
from cake.serve.bodies import first_fault
from cake.serve.guard import RequestCheck, TooLarge, json_response, problem, read_body
from cake.serve.openapi import document
from cake.serve.pool import Pool
from cake.serve.refusals import BadRequest, Forbidden, Unavailable
from cake.serve.routes import ApiCall, Operation, operations
from cake.store.log import logged
from cake.store.sessions import UnknownSession

# The first that fits. The last covers all that the state of a session or the project refuses.
_STATUSES = (
    (Forbidden, 403),
    (UnknownSession, 404),
    (TooLarge, 413),
    (Unavailable, 503),
    (SetupError, 400),
    (CakeError, 409),
)


def make_app(pool: Pool, token: str) -> ASGIApp:
    table = operations()
    described = cache(lambda: document(table))

    async def openapi(request: Request) -> Response:
        return json_response(described())

    routes = [Route(each.path, _endpoint(pool, each), methods=[each.method]) for each in table]
    app = Starlette(
        routes=[*routes, Route("/openapi.json", openapi)],
        exception_handlers={HTTPException: _no_route},
    )
    app.router.redirect_slashes = False
    return RequestCheck(app, token)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return problem(error.status_code, f"{error.detail}; /openapi.json lists the operations")


def _endpoint(pool: Pool, operation: Operation) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        try:
            result = await operation.handler(
                ApiCall(pool, request, await _body(request, operation))
            )
        except CakeError as error:
            status = next(status for kind, status in _STATUSES if isinstance(error, kind))
            return problem(status, str(error), error.exit_code)
        except Exception as error:
            return problem(500, str(logged(error)))
        if isinstance(result, Response):
            return result
        return json_response(result or {}, operation.status)

    return endpoint


async def _body(request: Request, operation: Operation) -> object:
    if operation.body is None:
        return None
    try:
        raw = (await read_body(request)).removeprefix(b"\xef\xbb\xbf")
        return operation.body.model_validate_json(raw.strip() or b"{}")
    except ValidationError as error:
        raise BadRequest(f"the body does not fit: {first_fault(error)}") from None
    except ClientDisconnect:
        raise BadRequest("the body was cut short") from None
