"""HTTP to one project's server, which may come back with another port and token."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path
from typing import Any

import httpx

from cake.agent.events import Json
from cake.client.registry import Instance, instance_in
from cake.errors import CakeError

RECONNECT_SECONDS = 30


class ServerError(CakeError):
    """The server refused a request. `status` is the HTTP status."""

    def __init__(self, status: int, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.status = status
        self.exit_code = exit_code


class Unreachable(CakeError):
    def __init__(self) -> None:
        super().__init__("the server does not answer; start it again with `cake serve`")


class ServerConnection:
    def __init__(self, instance: Instance) -> None:
        self._folder = Path(instance.token_file).parent
        # Plain HTTP on loopback: no certificates to load, and no proxy may see the token.
        self._http = httpx.AsyncClient(
            verify=False,
            trust_env=False,
            timeout=httpx.Timeout(None, connect=60),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=8),
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def call(self, method: str, path: str, body: Json | None = None) -> bytes:
        content = None if body is None else json.dumps(body)
        try:
            async with aclosing(await self._send(method, path, {}, content)) as response:
                return await response.aread()
        except httpx.TransportError as error:
            raise Unreachable from error

    async def json(self, method: str, path: str, body: Json | None = None) -> Any:
        return json.loads(await self.call(method, path, body))

    async def follow(self, path: str, last_id: str | None) -> AsyncGenerator[tuple[str, Json]]:
        """Each event's id and record. After a break it goes on where it was."""
        deadline = 0.0
        while True:
            try:
                headers = {"last-event-id": last_id} if last_id else {}
                async with aclosing(await self._send("GET", path, headers)) as response:
                    fields: dict[str, str] = {}
                    async for line in response.aiter_lines():
                        deadline = time.monotonic() + RECONNECT_SECONDS
                        name, _, fields[name] = line.partition(": ")
                        if not line and "data" in fields:
                            last_id = fields["id"]
                            yield last_id, json.loads(fields.pop("data"))
            except (httpx.TransportError, Unreachable) as error:
                if time.monotonic() > deadline:
                    raise Unreachable from error
            await asyncio.sleep(0.1)

    async def _send(
        self, method: str, path: str, headers: dict[str, str], content: str | None = None
    ) -> httpx.Response:
        try:
            instance = instance_in(self._folder)
            token = (self._folder / "token").read_text()
        except FileNotFoundError:
            instance = None
        if instance is None:
            raise Unreachable
        headers |= {"authorization": f"Bearer {token}", "content-type": "application/json"}
        request = self._http.build_request(
            method, instance.url + path, headers=headers, content=content
        )
        response = await self._http.send(request, stream=True)
        if response.is_success:
            return response
        await response.aread()
        try:
            problem = response.json()
            raise ServerError(response.status_code, problem["error"], problem["exit_code"])
        except (ValueError, KeyError, TypeError):
            raise Unreachable from None
