"""Tells the judge what there is to lose: facts about the repository, and no file contents."""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from time import monotonic

from cake.core.judge.verdict import Facts
from cake.core.sandbox.interface import Command, Finished
from cake.errors import CakeError

BUDGET_SECS = 2.0
FRESH_SECS = 1.0
"""How long a reading counts. Editors and background jobs write without telling the gate."""

MAX_STATUS_BYTES = 4 << 20
_MAX_BRANCH_CHARS = 100
_AHEAD_BEHIND = re.compile(rb"\+(\d{1,9}) -(\d{1,9})")

# Nobody judges this command, so nothing that the model can write may choose what it runs: not a
# `git` on PATH, the sandbox home's configuration, or a bare repository laid out in the project.
_STATUS = (
    "git --no-optional-locks -c core.fsmonitor= -c safe.bareRepository=explicit status"
    " --porcelain=v2 -z --branch --ahead-behind --show-stash --no-renames"
    " --untracked-files=normal --ignore-submodules=none"
)
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin:/usr/local/bin:/run/current-system/sw/bin",
    "HOME": "/nonexistent",
    "XDG_CONFIG_HOME": "/nonexistent",
    "GIT_CONFIG_GLOBAL": "/dev/null",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_TRACE2_EVENT": "0",
    "LC_ALL": "C",
}


class Digest:
    """Keeps a reading of the repository ready, with at most one git running."""

    def __init__(
        self, run: Callable[[Command], Awaitable[Finished]], *, staged: bool, ahead: bool = True
    ) -> None:
        """With `ahead`, a reading is taken before it is asked for, while a model thinks."""
        self._run = run
        self._ahead = ahead
        self._writes = "staged" if staged else "direct"
        self.unknown: Facts = {"state": "unknown", "writes": self._writes}
        self._facts = self.unknown
        self._read_at = 0.0
        self._refresh: asyncio.Task[None] | None = None
        self._outdated = True
        self._stopped = False

    def invalidate(self) -> None:
        """Something may have been written."""
        self._outdated = True
        if self._ahead:
            self._start()

    async def idle(self) -> None:
        while self._refresh and not self._refresh.done():
            await asyncio.wait([self._refresh])

    async def latest(self) -> Facts:
        """A reading from after the last known write, however old."""
        if self._outdated:
            self._start()
        await self.idle()
        return self.unknown if self._outdated else self._facts

    async def current(self) -> Facts:
        """Like `latest`, and fresh. An unknown state does not age: it already assumes the worst."""
        facts = await self.latest()
        if facts == self.unknown or monotonic() - self._read_at < FRESH_SECS:
            return facts
        self.invalidate()
        return await self.latest()

    def stop(self) -> None:
        """Run git no more."""
        self._stopped = True

    async def aclose(self) -> None:
        self.stop()
        if self._refresh:
            self._refresh.cancel()
            await asyncio.wait([self._refresh])

    def _start(self) -> None:
        if not self._stopped and (self._refresh is None or self._refresh.done()):
            self._refresh = asyncio.create_task(self._catch_up())

    async def _catch_up(self) -> None:
        while self._outdated:
            self._outdated = False
            self._facts = self.unknown
            self._facts = await self._read() | {"writes": self._writes}
            self._read_at = monotonic()

    async def _read(self) -> Facts:
        status = Command(
            _STATUS.split(),
            BUDGET_SECS,
            env=_ENVIRONMENT,
            keep=MAX_STATUS_BYTES,
            merge_stderr=False,
            host_git=True,
        )
        try:
            finished = await self._run(status)
        except (CakeError, OSError):
            return self.unknown
        if finished.exit_code == 128 and b"not a git repository" in finished.stderr:
            return {"state": "no-git"}
        if finished.exit_code or finished.timed_out or finished.tail:
            return self.unknown
        return read_status(finished.output)


def read_status(output: bytes) -> Facts:
    """Sum up `git status --porcelain=v2 -z --no-renames`, in which each entry is one record."""
    records = output.split(b"\0")
    headers = dict(record[2:].partition(b" ")[::2] for record in records if record[:2] == b"# ")
    if b"branch.head" not in headers:
        return {"state": "unknown"}
    kinds = Counter(record[:1] for record in records)
    modified, untracked = kinds[b"1"] + kinds[b"u"], kinds[b"?"]
    facts: Facts = {
        "state": "dirty" if modified or untracked else "clean",
        "branch": headers[b"branch.head"].decode(errors="replace")[:_MAX_BRANCH_CHARS],
        "modified": modified,
        "untracked": untracked,
    }
    if distance := _AHEAD_BEHIND.fullmatch(headers.get(b"branch.ab", b"")):
        facts |= {"ahead": int(distance[1]), "behind": int(distance[2])}
    else:
        facts["upstream"] = "none"
    # Left out rather than zero, because git before 2.35 does not count stashes here.
    if (stashed := headers.get(b"stash", b"")[:9]).isdigit():
        facts["stashed"] = int(stashed)
    return facts
