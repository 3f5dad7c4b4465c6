"""Tells the judge what there is to lose: facts about the repository, and no file contents."""

import asyncio
import math
import os
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic, time_ns
from typing import NamedTuple

from cake.core.judge.refs import RefStamps
from cake.core.judge.verdict import Facts
from cake.core.sandbox.interface import Command, Finished
from cake.errors import CakeError

BUDGET_SECS = 2.0
FRESH_SECS = 1.0
"""How long a "none" counts. No watcher hears of a write through a mapping or another name."""
IDLE_SECS = 0.05
"""A reading that can wait begins this long after a call, unless another has come."""

MAX_STATUS_BYTES = 4 << 20
_MAX_BRANCH_CHARS = 100
_AHEAD = re.compile(rb"\+(\d{1,9}) ")
_REF_NAME = re.compile(rb"\0# branch\.(?:head|upstream) ([^\0]+)")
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


class _Reading(NamedTuple):
    facts: Facts
    time: float
    invalidations: int
    """How many there had been when it began."""
    heard: object
    """What the watcher had heard by then, if there was one."""
    refs: RefStamps | None


class Digest:
    """Keeps a reading of the repository ready, with at most one git running.

    A reading stands until something is written. Then a small tree is read again. A large one is
    taken to have everything to lose, and is read when the sandbox is idle or a block depends on it.
    """

    def __init__(
        self,
        run: Callable[[Command], Awaitable[Finished]],
        *,
        staged: bool,
        ahead: bool = True,
        heard: Callable[[], object] = lambda: None,
        stamp_refs: Callable[[Sequence[str], int], RefStamps | None] = lambda names, since: None,
    ) -> None:
        """With `ahead`, a reading is taken before it is asked for, while a model thinks.

        `heard` gives equal values only while nobody writes, and None while nothing listens.
        """
        self._run, self._heard, self._stamp_refs = run, heard, stamp_refs
        self._ahead = ahead
        self._writes = "staged" if staged else "direct"
        self.unknown = coarse({"state": "unknown", "writes": self._writes})
        self._reading = _Reading(self.unknown, -math.inf, -1, None, None)
        self._invalidations = 0
        self._refresh: asyncio.Task[None] | None = None
        self._is_awaited = False
        self._timer: asyncio.TimerHandle | None = None
        self._stopped = False

    def invalidate(self) -> None:
        """Something may have been written."""
        self._invalidations += 1
        if self._timer:
            self._timer.cancel()
        if self._ahead:
            self._timer = asyncio.get_running_loop().call_later(IDLE_SECS, self._read_while_idle)

    async def idle(self) -> None:
        """Returns once git is not running. A reading that nobody waits for is given up.

        Git beside a command would blur who wrote what, and put off the check of control files.
        """
        if self._timer:
            self._timer.cancel()
        if self._refresh and not self._is_awaited and not self._refresh.cancelling():
            self._refresh.cancel()
        while self._refresh and not self._refresh.done():
            await asyncio.wait([self._refresh])

    async def latest(self) -> Facts:
        """Facts from after the last known write, however old. A "some" may be a guess."""
        return self._known() or await self._read_anew()

    async def current(self, *, exact: bool = False) -> Facts:
        """Like `latest`, and with no old "none". With `exact`, nothing is old or guessed."""
        facts, reading = self._known(exact=exact), self._reading
        # What was written before the watcher began shows only in a new reading.
        is_watched = reading.heard is not None or self._heard() is None
        is_fresh = is_watched and monotonic() - reading.time < FRESH_SECS
        assumes_the_worst = facts == self.unknown or (
            not exact and reading.refs and facts == at_worst(reading.facts)
        )
        return facts if facts and (is_fresh or assumes_the_worst) else await self._read_anew()

    def stop(self) -> None:
        """Run git no more."""
        self._stopped = True

    async def aclose(self) -> None:
        self.stop()
        self._is_awaited = False
        await self.idle()

    def _known(self, *, exact: bool = False) -> Facts | None:
        """The facts, if they can be told without git."""
        reading = self._reading
        if reading.refs and not reading.refs.hold():
            return None
        if self._is_unwritten():
            return reading.facts
        is_large = reading.refs and reading.refs.is_large
        return at_worst(reading.facts) if is_large and not exact else None

    def _is_unwritten(self) -> bool:
        reading = self._reading
        if reading.heard is not None and reading.heard != self._heard():
            return False
        is_vouched_for = reading.heard is not None and reading.refs is not None
        return is_vouched_for or reading.invalidations == self._invalidations

    async def _read_anew(self) -> Facts:
        """One reading that began after this call is enough, since a user's writes may never end."""
        earlier = self._refresh
        while refresh := self._start():
            self._is_awaited = True
            await asyncio.wait([refresh])
            if refresh.cancelled():
                continue
            if refresh.exception():
                break
            is_latest = self._reading.invalidations == self._invalidations
            if (is_latest and refresh is not earlier) or self._is_unwritten():
                return self._reading.facts
        return self.unknown

    def _read_while_idle(self) -> None:
        if not self._is_unwritten() or monotonic() - self._reading.time > FRESH_SECS / 2:
            self._start()

    def _start(self) -> asyncio.Task[None] | None:
        if self._stopped:
            return None
        if self._refresh is None or self._refresh.done():
            self._refresh, self._is_awaited = asyncio.create_task(self._read()), False
        return self._refresh

    async def _read(self) -> None:
        invalidations, heard, began = self._invalidations, self._heard(), time_ns()
        facts, names = await self._status()
        if facts["state"] == "unknown":
            heard = None  # So that the next write leads to another try.
        facts = coarse(facts | {"writes": self._writes})
        refs = self._stamp_refs(names, began)
        self._reading = _Reading(facts, monotonic(), invalidations, heard, refs)

    async def _status(self) -> tuple[Facts, list[str]]:
        """The facts, and the short names of the refs that they depend on."""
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
            return self.unknown, []
        if finished.exit_code == 128 and b"not a git repository" in finished.stderr:
            return {"state": "no-git"}, []
        if finished.exit_code or finished.timed_out or finished.tail:
            return self.unknown, []
        names = _REF_NAME.findall(finished.output)[:2]
        return read_status(finished.output), list(map(os.fsdecode, names))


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
