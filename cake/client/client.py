"""Opens and drives sessions on a running server."""

import asyncio
from base64 import b64encode
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from cake.agent.attachments import Attachment
from cake.agent.events import Decision, Event, Json, from_record
from cake.agent.handle import Status
from cake.agent.rewind import Moment
from cake.client.connection import ServerConnection
from cake.client.registry import find_server
from cake.config.options import Access, Mode, Network
from cake.core.changes.results import Revision
from cake.errors import CakeError
from cake.store.sessions import SessionInfo


def _session_url(session_id: str) -> str:
    return f"/v1/sessions/{quote(session_id, safe='')}"


async def _fetch_sessions(connection: ServerConnection) -> list[SessionInfo]:
    listed = (await connection.json("GET", "/v1/sessions"))["sessions"]
    return [SessionInfo(*(info[name] for name in SessionInfo._fields)) for info in listed]


class RemoteSession:
    """The `Handle` on a session that a server runs."""

    def __init__(self, connection: ServerConnection, session_id: str, asked: Json) -> None:
        """`asked` is what a new session is opened with after `switch`."""
        self.id = session_id
        self._connection = connection
        self._asked = asked
        self._left = asyncio.Event()

    async def stream(self, since: str | None = None) -> AsyncGenerator[tuple[str, Event]]:
        """Like `events`, with ids. Given one as `since`, it starts after that event."""
        source = self._connection.follow(f"{_session_url(self.id)}/events", since)
        left = asyncio.create_task(self._left.wait())
        coming = asyncio.ensure_future(anext(source))
        try:
            while True:
                await asyncio.wait([coming, left], return_when=asyncio.FIRST_COMPLETED)
                if left.done():
                    return
                event_id, record = coming.result()
                if event := from_record(record):
                    yield event_id, event
                coming = asyncio.ensure_future(anext(source))
        finally:
            left.cancel()
            coming.cancel()
            await asyncio.gather(coming, return_exceptions=True)
            await source.aclose()

    async def events(self) -> AsyncIterator[Event]:
        async with aclosing(self.stream()) as stream:
            async for _, event in stream:
                yield event

    async def status(self) -> Status:
        fields = await self._call("GET", "")
        return Status(*(fields[name] for name in Status._fields))

    async def send(
        self, prompt: str, until: str | None = None, images: Sequence[Attachment] = ()
    ) -> None:
        attached = [
            {"name": name, "data": None if data is None else b64encode(data).decode()}
            for name, data in images
        ]
        await self._call(
            "POST", "/messages", {"content": prompt, "until": until, "images": attached}
        )

    async def interrupt(self) -> None:
        await self._call("POST", "/interrupt")

    async def answer(self, question_id: str, decision: Decision, advice: str = "") -> None:
        body = {"decision": decision, "advice": advice}
        await self._call("POST", f"/permissions/{quote(question_id, safe='')}", body)

    async def revoke(self, rule_index: int) -> None:
        await self._call("DELETE", f"/rules/{rule_index}")

    async def changes(self) -> Json:
        return dict(await self._call("GET", "/diff"))

    async def patch(self, paths: Sequence[str] = ()) -> str:
        url = f"{_session_url(self.id)}/patch"
        patch = await self._connection.call("POST", url, {"paths": list(paths)})
        return patch.decode(errors="replace")

    async def revise(
        self,
        action: Revision,
        paths: Sequence[str] = (),
        *,
        slash: bool = False,
        commands: int | None = None,
    ) -> list[str]:
        body = {"paths": list(paths), "slash": slash, "commands": commands}
        return list((await self._call("POST", f"/{action}", body))["lines"])

    async def moments(self) -> list[Moment]:
        return [Moment(**each) for each in (await self._call("GET", "/moments"))["moments"]]

    async def rewind(self, moment: str, *, files: bool, conversation: bool) -> list[str]:
        body = {"moment": moment, "files": files, "conversation": conversation}
        return list((await self._call("POST", "/rewind", body))["lines"])

    async def jobs(self, action: str = "list", number: int | None = None) -> list[str]:
        return list((await self._call("POST", "/jobs", {"action": action, "id": number}))["lines"])

    async def set_plan_mode(self, on: bool) -> None:
        await self._call("POST", "/plan", {"on": on})

    async def compact(self) -> None:
        await self._call("POST", "/compact")

    async def use_model(self, name: str) -> None:
        await self._call("POST", "/model", {"name": name})

    async def sessions(self) -> list[SessionInfo]:
        return await _fetch_sessions(self._connection)

    async def fork(self) -> "RemoteSession":
        forked = await self._call("POST", "/fork")
        return RemoteSession(self._connection, forked["session_id"], self._asked)

    async def switch(self, *, resume: str | None = None, fork: str | None = None) -> None:
        if resume and self.id.startswith(resume):
            raise CakeError("that session is already open here")
        if resume:
            reply = await self._connection.json("GET", _session_url(resume))
        elif fork:
            reply = await self._connection.json("POST", f"{_session_url(fork)}/fork")
        else:
            reply = await self._connection.json("POST", "/v1/sessions", self._asked)
        left, self._left = self._left, asyncio.Event()
        previous, self.id = self.id, reply["session_id"]
        left.set()
        await self._release(previous)

    async def aclose(self) -> None:
        """Ends `events`, and frees the session's sandbox unless a task is running."""
        self._left.set()
        await self._release(self.id)

    async def _release(self, session_id: str) -> None:
        with suppress(CakeError):
            await self._connection.call("POST", f"{_session_url(session_id)}/close")

    async def _call(self, method: str, path: str, body: Json | None = None) -> Any:
        return await self._connection.json(method, _session_url(self.id) + path, body)


class Client:
    def __init__(self, server: str | Path | None = None) -> None:
        """`server` is a process id, a URL or a project folder. The default is this project's."""
        self.instance = find_server(server)
        self._connection = ServerConnection(self.instance)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._connection.aclose()

    async def create(
        self,
        *,
        model: str | None = None,
        access: Access | None = None,
        mode: Mode | None = None,
        network: Network | None = None,
        max_cost: float | None = None,
        name: str | None = None,
    ) -> RemoteSession:
        """A new session. What is left out is the server's; what is given can only be tighter."""
        asked: Json = {"model": model, "access": access, "mode": mode, "network": network}
        asked["max_cost"] = max_cost
        reply = await self._connection.json("POST", "/v1/sessions", asked | {"name": name})
        return RemoteSession(self._connection, reply["session_id"], asked)

    async def resume(self, session_id: str) -> RemoteSession:
        """By its id, a prefix of that, or `latest`."""
        reply = await self._connection.json("GET", _session_url(session_id))
        return RemoteSession(self._connection, reply["session_id"], {})

    async def sessions(self) -> list[SessionInfo]:
        return await _fetch_sessions(self._connection)
