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
_AHEAD = re.compile(rb"\+(\d{1,9}) ")
_ALL_TO_LOSE: Facts = {"modified": "some", "untracked": "some", "unpushed": "some"}
_KEYS = ("writes", "branch", "state", *_ALL_TO_LOSE)
"""In the order that they are sent."""

# Nobody judges this command, so nothing that the model can write may choose what it runs: not a
# `git` on PATH, the sandbox home's configuration, or a bare repository laid out in the project.
_STATUS = (
    "git --no-optional-locks -c core.fsmonitor= -c safe.bareRepository=explicit status"
    " --porcelain=v2 -z --branch --ahead-behind --no-renames"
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
        self.unknown = coarse({"state": "unknown", "writes": self._writes})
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
            self._facts = coarse(await self._read() | {"writes": self._writes})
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
    """Count `git status --porcelain=v2 -z --no-renames`, in which each entry is one record."""
    records = output.split(b"\0")
    headers = dict(record[2:].partition(b" ")[::2] for record in records if record[:2] == b"# ")
    if b"branch.head" not in headers:
        return {"state": "unknown"}
    kinds = Counter(record[:1] for record in records)
    modified, untracked = kinds[b"1"] + kinds[b"u"], kinds[b"?"]
    distance = _AHEAD.match(headers.get(b"branch.ab", b""))
    return {
        "state": "dirty" if modified or untracked else "clean",
        "branch": headers[b"branch.head"].decode(errors="replace")[:_MAX_BRANCH_CHARS],
        "modified": modified,
        "untracked": untracked,
        # With no upstream, any commit may be the only copy.
        "unpushed": int(distance[1]) if distance else "some",
    }


def coarse(facts: Facts) -> Facts:
    """Only what the rubric uses, so that one more edit does not make a verdict out of date.

    Labelled cases may give counts, with git's own `ahead` and `upstream` for `unpushed`.
    """
    known = facts | (_ALL_TO_LOSE if facts.get("state") == "unknown" else {})
    if "ahead" in facts or facts.get("upstream") == "none":
        known.setdefault("unpushed", facts.get("ahead", "some"))
    for key in known.keys() & _ALL_TO_LOSE.keys():
        known[key] = "none" if known[key] in (0, "none") else "some"
    return {key: known[key] for key in _KEYS if key in known}


def at_worst(facts: Facts) -> Facts:
    """The same repository after any edits. `unpushed` stays: to amend, "none" is the worse."""
    edited: Facts = {"state": "dirty", "modified": "some", "untracked": "some"}
    return facts | edited if "branch" in facts else facts
