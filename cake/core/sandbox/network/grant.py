"""One command's permission to reach the hosts that the judge allowed for it."""

import asyncio
import os
from collections.abc import Iterable

_MAX_NOTES = 10


class Grant:
    def __init__(self, hosts: Iterable[str]) -> None:
        self.hosts = frozenset(hosts)
        self.login = f"cake:{os.urandom(16).hex()}"
        """Sent with each request. What an earlier command left running holds an older one."""
        self.refused: list[str] = []
        """The hosts that this command wanted and that a grant could open."""
        self.notes: list[str] = []
        """Why connections failed, and the way out, for the model and the user."""
        self.connections: set[asyncio.Task[None]] = set()
        """Those that end with the command."""

    def environment(self, port: int) -> dict[str, str]:
        url = f"http://{self.login}@127.0.0.1:{port}"
        lower = {"http_proxy": url, "https_proxy": url, "no_proxy": "localhost,127.0.0.1,::1"}
        # Otherwise git first tries without the login, which would go on record as a refusal.
        git = {"GIT_HTTP_PROXY_AUTHMETHOD": "basic"}
        return lower | {name.upper(): value for name, value in lower.items()} | git

    def report(self, note: str, refused_host: str | None = None) -> None:
        if note not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes.append(note)
            if refused_host and refused_host not in self.refused:
                self.refused.append(refused_host)
