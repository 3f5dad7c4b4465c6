"""Decides when control files are checked, and whether a change can be the sandbox's doing."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cake.core.control_files.approved import ApprovedState
from cake.core.control_files.copies import GitCopies
from cake.core.control_files.crash_cleanup import CrashCleanup
from cake.core.control_files.git_wrapper import GitWrapper
from cake.core.control_files.held import as_hooks
from cake.core.control_files.idleness import Turns, turns_taken
from cake.core.control_files.repair import Repaired
from cake.core.control_files.search import ControlFiles
from cake.core.sandbox.policy import Policy
from cake.errors import SandboxError, explained

PAUSE_BEFORE_SEARCH = 2.0
"""The least seconds between the end of a step and a search of the whole tree."""
REST_PER_SECOND_SEARCHED = 20
"""A large tree is searched less often."""
PAUSE_BETWEEN_LOOKS = 0.05
"""The least seconds between two looks for the user's own edits, while something runs."""
SECONDS_UNAPPROVED = 2.0
"""The longest that a lent hook file keeps a version which the user has not approved."""
_REST_PER_SECOND_LOOKED = 100


class ControlFileMonitor:
    """`mounted` says that the sandbox has read-only mounts over the policy's control files."""

    def __init__(self, policy: Policy, *, mounted: bool) -> None:
        self._state = ApprovedState(policy, mounted=mounted)
        self.mounts = self._state.mounts
        plan = policy.git_copies
        self._copies = plan and GitCopies(policy, plan, self._state.accept_text)
        self.lent: Sequence[Path] = ()
        """Hook files that a running git may replace, so their mounts must not be renewed yet."""
        self._hook_files = plan.hook_files if plan else ()
        self._wrapper = None
        if plan and plan.hook_files and mounted:
            with explained("copy git's settings", SandboxError):
                self._wrapper = GitWrapper(plan.folder, self._answer_git)
        self._lent_timer: asyncio.TimerHandle | None = None
        self._borrowers = 0
        self._file_writes = 0
        self.process: int | None = None
        """The host's id of the process that all those in the sandbox descend from."""
        self.on_dropped: Callable[[], asyncio.Future[Any] | None] = lambda: None
        """Is called when a mount has gone while something runs, and starts to renew it."""
        self.renewal: asyncio.Future[Any] | None = None
        """The worker's latest renewal of the mounts."""
        self._renewed_at: dict[Path, int | None] = {}
        self._last_look: tuple[Turns, ControlFiles] | None = None
        self._look_timer: asyncio.TimerHandle | None = None
        self._calls = 0
        self._background = False
        self._suspect = False
        self._unsearched = False
        self._repairs: list[Repaired] = []
        self._rest = PAUSE_BEFORE_SEARCH
        self._searched_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._cleanup: CrashCleanup | None = None
        self._closed = False
        self._baseline: asyncio.Future[None] = asyncio.Future()
        self._baseline.set_result(None)
        self._search = self._baseline

    def refresh_approved(self) -> None:
        """If nothing has run since the last search, all that is there now is the user's own."""
        quiet = self._search.done() and not self._unsearched
        if quiet and time.monotonic() > self._searched_at + self._rest:
            self._baseline = self._search = asyncio.create_task(asyncio.to_thread(self._prepare))

    async def ready(self) -> None:
        self.refresh_approved()
        await asyncio.shield(self._baseline)
        self._unsearched = True
        if not self._calls:
            self._check()
        else:
            self._sync_copies()

    def wrote_for_git(self, path: str, ctime: int | None) -> bool:
        return bool(self._copies and self._copies.wrote_for_git(path, ctime))

    def host_git_environment(self) -> dict[str, str]:
        """After `ready`, the variables under which git runs no program of a command's choosing."""
        return self._copies.host_environment() if self._copies else {}

    @contextmanager
    def watching(self, argv: Sequence[str] = ()) -> Iterator[None]:
        """Surrounds whatever can write, after `ready`."""
        self._calls += 1
        if not argv:  # The worker itself writes for a file tool, and its turns are not counted.
            self._file_writes += 1
            self._last_look = None
        self._suspect = self._unsearched = True
        self._update_cleanup()
        self._look_later(PAUSE_BETWEEN_LOOKS)
        if self._copies and not self._wrapper and self._copies.needs_hook_files(argv):
            self._lend()
        try:
            yield
        finally:
            self._calls -= 1
            self._file_writes -= not argv
            self._step_ended()

    def set_background(self, running: bool) -> None:
        """Whether a process has outlived its command, and may write at any time."""
        ended, self._background = self._background and not running, running
        self._look_later(PAUSE_BETWEEN_LOOKS)
        if ended:
            self._state.distrust_stamps()
            self._step_ended()

    def report(self) -> list[Repaired]:
        if self._baseline.done() and not self._closed:
            # Otherwise nothing has run since the check at the end of the last step.
            if self._suspect or self._background:
                self._check()
            if self._copies and (news := self._copies.take_news()):
                self._repairs.append(Repaired("held", keys=news))
        repairs, self._repairs = self._repairs, []
        return repairs

    async def finish(self) -> list[Repaired]:
        """Call it once every process has ended."""
        if not self._closed:
            self._closed = True
            if self._wrapper:
                await self._wrapper.aclose()
            self._take_back()
            for timer in filter(None, (self._timer, self._look_timer, self._lent_timer)):
                timer.cancel()
            await asyncio.shield(self._search)
            self._check()
            if self._unsearched:
                self._repairs += self._state.review(self._state.search())
            self.mounts.close()
            if self._copies:
                self._copies.close()
                if self._copies.changed and (names := self._copies.names):
                    self._repairs.append(Repaired("offer", keys=names))
            if self._cleanup:
                self._cleanup.dismiss()
        return self.report()

    async def _answer_git(self, starts: bool) -> None:
        await asyncio.shield(self._baseline)
        if starts:
            await self._renewed()  # Or a mount would land on the lent file.
            self._check()  # The user may just have edited a file that is about to be replaced.
            self._lend()
            if self._borrowers == 1:
                self._watch_lent(time.monotonic())
        elif self._borrowers > 1:
            self._borrowers -= 1
        else:
            self._take_back()
            await self._renewed()

    async def _renewed(self) -> None:
        while self.renewal and not self.renewal.done():
            await asyncio.wait([self.renewal])

    def _renew_mounts(self) -> None:
        self._renewed_at = dict(self.mounts.inodes)
        self.renewal = self.on_dropped()

    def _lend(self) -> None:
        if self._copies and not self._borrowers:
            self._set_lent(self._hook_files)  # First, so that the clean-up after a crash knows.
            self._copies.lend(as_hooks(self._state.approved_at(self.lent)))
        self._borrowers += 1

    def _watch_lent(self, clean_at: float) -> None:
        """A git that takes long, or was killed, must not leave its version for the host to run."""
        if self._lent_timer:
            self._lent_timer.cancel()
        if self._copies and self.lent:
            approved = as_hooks(self._state.approved_at(self.lent))
            if self._copies.read_hook_files().items() <= approved.items():
                clean_at = time.monotonic()
            if time.monotonic() > clean_at + SECONDS_UNAPPROVED:
                self._take_back()
            else:
                later = asyncio.get_running_loop().call_later
                self._lent_timer = later(PAUSE_BETWEEN_LOOKS, self._watch_lent, clean_at)

    def _take_back(self) -> None:
        if not (self._copies and self.lent):
            return
        self._borrowers = 0
        self._copies.take_back(as_hooks(self._state.approved_at(self.lent)))
        self._last_look = None
        self._repairs += self._state.check(suspect=True, busy=bool(self._calls))
        self._set_lent(())
        self._sync_copies()
        self._renew_mounts()

    def _sync_copies(self) -> None:
        if self._copies:
            self._copies.sync()
            if self._wrapper:
                self._wrapper.ask_always(self._copies.holds_uncovered_file)

    def _set_lent(self, places: Sequence[Path]) -> None:
        self.lent, self._last_look = places, None
        self._state.set_lent(places)
        self._update_cleanup()

    def _prepare(self) -> None:
        self._state.approve(self._timed_search())
        if self._state.has_work:
            self._cleanup = self._cleanup or CrashCleanup(self._state)

    def _timed_search(self) -> ControlFiles:
        started, found = time.monotonic(), self._state.search()
        self._searched_at = time.monotonic()
        spent = self._searched_at - started
        self._rest = max(PAUSE_BEFORE_SEARCH, spent * REST_PER_SECOND_SEARCHED)
        return found

    def _look_later(self, seconds: float) -> None:
        if (self._calls or self._background) and not (self._look_timer or self._closed):
            self._look_timer = asyncio.get_running_loop().call_later(seconds, self._keep_looking)

    def _keep_looking(self) -> None:
        self._look_timer, started = None, time.thread_time()
        last = self._last_look
        self.look()
        # While all sleep no mount is missed, and waking the worker would spoil the evidence.
        if not (last and self._last_look and last[0] == self._last_look[0]) and not self.lent:
            self.mounts.update(suspect=True)
            if self.mounts.to_renew and self._renewed_at != self.mounts.inodes:
                self._renew_mounts()
        spent = time.thread_time() - started
        self._look_later(max(PAUSE_BETWEEN_LOOKS, spent * _REST_PER_SECOND_LOOKED))

    def look(self) -> None:
        """What changes while every process in the sandbox sleeps is the user's own."""
        last, self._last_look = self._last_look, None
        if self.process and not self._file_writes and (turns := turns_taken(self.process)):
            found = self._state.read_watched()
            self._last_look = turns, found
            if last and last[1] != found and last[0] == turns_taken(self.process):
                self._state.accept(last[1], found)
                self._update_cleanup()

    def _check(self) -> None:
        if self._last_look:
            self.look()
            self._last_look = None  # A repair is no edit of the user's.
        busy = bool(self._calls or self.lent)
        self._repairs += self._state.check(suspect=self._suspect, busy=busy)
        self._suspect = self._background or busy
        self._sync_copies()
        self._update_cleanup()

    def _update_cleanup(self) -> None:
        if self._cleanup:
            self._cleanup.remember(self._state)
            searching = not self._search.done()
            self._cleanup.note(suspect=self._suspect, unsearched=self._unsearched or searching)

    def _step_ended(self) -> None:
        if not self._calls and not self._closed:
            if not (self._wrapper and self._background):  # A job's git may still be at work.
                self._take_back()
            self._check()
            if self._unsearched and not self._timer:
                self._timer = asyncio.get_running_loop().call_later(self._rest, self._start_search)

    def _start_search(self) -> None:
        self._timer = None
        if self._search.done() and not self._calls:
            self._search = asyncio.create_task(self._search_while_idle())
            self._search.add_done_callback(lambda _: self._step_ended())
        else:
            self._step_ended()

    async def _search_while_idle(self) -> None:
        self._unsearched = self._background
        found = await asyncio.to_thread(self._timed_search)
        if not self._calls:
            self._repairs += self._state.review(found)
