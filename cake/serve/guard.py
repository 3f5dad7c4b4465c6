"""What every request passes before it is routed."""

import hmac
import json
import re
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from cake.errors import SetupError

MAX_BODY_BYTES = 1 << 20
# Any port, so that an SSH tunnel works. It is the name that DNS rebinding cannot forge.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)


class TooLarge(SetupError):
    def __init__(self) -> None:
        super().__init__("the body is larger than the 1 MiB limit; put it in a file and name that")


def json_response(value: Any, status: int = 200, **headers: str) -> Response:
    # Escaped to ASCII, since a file's name need not be UTF-8.
    return Response(json.dumps(value), status, headers, "application/json")


def problem(status: int, message: str, exit_code: int = 1) -> Response:
    challenge = {"www-authenticate": "Bearer"} if status == 401 else {}
    return json_response({"error": message, "exit_code": exit_code}, status, **challenge)


class RequestCheck:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not _OWN_HOST.fullmatch(host):
            return problem(403, "the Host header must be 127.0.0.1 or localhost")
        if any(origin != f"http://{host}" for origin in headers.getlist("origin")):
            return problem(403, "requests from other origins are refused")
        if scope["path"] == "/healthz":
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(token.strip().encode("latin-1"), self._token)
        if scheme.lower() != "bearer" or not right:
            return problem(401, "send `Authorization: Bearer TOKEN`; `cake ls --json` has its file")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return problem(413, str(TooLarge()), TooLarge.exit_code)
        return None


async def read_body(request: Request) -> bytes:
    """A chunked body states no length, so it is counted as it comes."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise TooLarge
    return bytes(body)
