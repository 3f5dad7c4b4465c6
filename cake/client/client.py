"""Opens sessions on a running server."""

import json
from pathlib import Path
from typing import Self

from cake.client.connection import ServerConnection
from cake.client.registry import find_server
from cake.client.remote import RemoteSession, fetch_sessions, session_url
from cake.config.options import Access, Mode, Network
from cake.store.sessions import SessionInfo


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
    ) -> RemoteSession:
        """A new session. What is left out is the server's; what is given can only be tighter."""
        asked = {"model": model, "access": access, "mode": mode, "network": network}
        reply = await self._connection.call("POST", "/v1/sessions", asked)
        return RemoteSession(self._connection, json.loads(reply)["session_id"], asked)

    async def resume(self, session_id: str) -> RemoteSession:
        """By its id, a prefix of that, or `latest`."""
        reply = await self._connection.call("GET", session_url(session_id))
        return RemoteSession(self._connection, json.loads(reply)["session_id"], {})

    async def sessions(self) -> list[SessionInfo]:
        return await fetch_sessions(self._connection)
