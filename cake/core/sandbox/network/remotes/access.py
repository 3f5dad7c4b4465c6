"""What a sandbox holds of the git relay, which is loaded only when git first asks for it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from cake.core.sandbox.network.remotes.record import KnownRemotes
from cake.core.sandbox.network.rules import HostRules
from cake.core.sandbox.prestart import WORKER_PARENT
from cake.core.sandbox.worker.wire import Fields
from cake.errors import CakeError

if TYPE_CHECKING:
    from cake.core.sandbox.network.remotes.relay import GitRelay


class RemoteAccess:
    def __init__(self, known: KnownRemotes, pushable: Sequence[str]) -> None:
        self._known, self._pushable = known, pushable
        self._relay: GitRelay | None = None
        self._calls = 0
        self._background = False

    async def serve(self, rules: HostRules, *connection: Any) -> None:
        from cake.core.sandbox.network.remotes.relay import GitRelay

        self._relay = self._relay or GitRelay(self._known, rules, self._pushable)
        await self._relay.serve(*connection)

    @contextmanager
    def watching(self) -> Iterator[Self]:
        """Surrounds whatever can write."""
        _tolerantly(self._known.begin)
        self._calls += 1
        try:
            yield self
        finally:
            self._calls -= 1
            self.set_background(self._background)

    def set_background(self, running: bool) -> None:
        self._background = running
        if not running and not self._calls:
            _tolerantly(self._known.end)

    def plan(self, python: str) -> Fields | None:
        """For the worker's `git_programs`, with each command."""
        config = self._known.config
        if not config.remotes and not config.submodules:
            return None
        return {
            "python": python,
            "client": _client_source(),
            "options": config.rewrites(),
            "replace_ssh": any("core.sshcommand" in text for text in config.setting_marks.values()),
        }


@cache
def _client_source() -> str:
    return Path(WORKER_PARENT, "worker", "git_client.py").read_text()


def _tolerantly(step: Callable[[], None]) -> None:
    """A full disk or a damaged record stops no command. The relay meets it again, and says so."""
    try:
        step()
    except (OSError, CakeError) as error:
        logging.getLogger(__name__).info("cannot keep the record of remotes: %s", error)
