"""Records what each prompt of a session does to the host, as steps that can be undone."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from cake.core.changes.authorship import Authorship, WriteMoment, author_of_both
from cake.core.changes.changeset import ChangeSet
from cake.core.changes.ending import conclude, settle_killed
from cake.core.changes.git.authors import GitAuthors
from cake.core.changes.known_tree import KnownTree, WritingCall
from cake.core.changes.observer import Observer
from cake.core.changes.peers import Peers
from cake.core.changes.progress import Show
from cake.core.changes.results import Revised, Summary
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import ChangeHistory, SessionChanges
from cake.core.changes.store.records import Damaged
from cake.core.changes.store.snapshot import Snapshot, compose
from cake.core.changes.store.steps import Author, PathWrite, Step
from cake.core.changes.store.writers import open_for_writing
from cake.core.changes.summary import summarize
from cake.core.changes.usage import UsageMeter, UsageSample
from cake.core.changes.watch import Watcher
from cake.core.entries import Change, is_file
from cake.errors import CakeError

HEARTBEAT_SECONDS = 1
SETTLE_SECONDS = 0.01
"""A pause this long ends a batch of events, so that the parts of one save are judged together."""
MAX_SETTLES = 4
FIRST_SAMPLE_SECONDS, LAST_SAMPLE_SECONDS = 0.02, 0.25
"""How old the sample may be that a write is measured against. A quick command costs none."""


class Recorder:
    """Watches from a prompt's start, and after its end while a process lingers or a call may come.

    Whoever needs both takes `_lock` before the project's lock.
    """

    def __init__(
        self,
        history: ChangeHistory,
        session: SessionChanges,
        roots: Roots,
        progress: Show,
        lingers: Callable[[], bool] | None,
    ) -> None:
        self.origin: Snapshot | None = None
        self.git = GitAuthors(roots)
        self.began: dict[str, int] = {}
        """When the latest call with each id began, since a model may use an id again."""
        self._peers = Peers(history, session.id)
        self.authorship = Authorship(roots, self._peers, self.git)
        self._history, self._session, self._roots = history, session, roots
        self._progress, self._lingers = progress, lingers
        self._lock = threading.RLock()
        self._meter = UsageMeter()
        self._calls: tuple[WritingCall, ...] = ()
        self._watcher: Watcher[WriteMoment] | None = None
        self._observer: Observer | None = None
        self._tree: KnownTree | None = None
        self._ran = False
        self._could_write = False
        """Whether anything of the run could write since the watcher's reports were last checked."""
        self._wrote_unscanned = False
        self._last: Step | None = None
        self._latest_call: WritingCall | None = None
        self._paused_busy = False
        self._stopped = threading.Event()

    @property
    def step(self) -> Step | None:
        """That of the running prompt."""
        tree = self._tree
        return tree.step if tree and tree.is_logged else None

    @property
    def is_watching(self) -> bool:
        return self._tree is not None

    def begin(self, label: str, *, may_skip_scan: bool) -> None:
        history, session = self._history, self._session
        with self._lock, history.lock, Store(history.folder) as store:
            settle_killed(history, store, self._progress)
            try:
                self.began = {call.call_id: call.time for call in self._calls}
                before = self._starting_point(store, may_skip_scan)
                session.claim()
                origin = self.origin
                if not origin or not all((store.folder / n).exists() for n in origin.copies):
                    origin = self.origin = before
                step = session.new_step(label, self._roots, before, origin)
                step.save()
                session.touch()
            except BaseException:
                self._stop()
                raise
            self._tree, self._ran = KnownTree(step, is_logged=True), bool(self._calls)

    def complete(self) -> None:
        """Copy what the snapshot put off."""
        history = self._history
        with self._lock, history.lock, Store(history.folder) as store:
            if tree := self._tree:
                before = history.complete(store, tree.step.before, self._progress, self._watch)
                tree.step = tree.step._replace(before=before)
                tree.step.save()

    def start_call(self, call: WritingCall) -> None:
        """Quick. Call `catch_up` first if `is_behind`."""
        self._calls, self._ran = (*self._calls, call), True
        self._latest_call, self.began[call.call_id] = call, call.time
        self.authorship.replaced.clear()
        if call.command is not None:
            self.git.begin(call.command)
        self.note_writers()
        if watcher := self._watcher:
            with suppress(OSError):
                self._peers.join(self.authorship.top_pid)
                # Even a quick command must be told from the other session's.
                if self._peers.sandboxes():
                    self._renew_sample(watcher)

    def end_call(self, call: WritingCall) -> None:
        """Quick. Call `catch_up` next if `is_behind`."""
        self._calls = tuple(other for other in self._calls if other is not call)
        self.note_writers()

    def note_file(self, path: str) -> None:
        for call in self._calls:
            if call.command is None:
                call.files.add(path)

    def note_writers(self) -> None:
        moment = WriteMoment(
            self._calls, bool(self._lingers and self._lingers()), time=time.time_ns()
        )
        self._could_write |= moment.could_write
        self._wrote_unscanned |= moment.could_write
        if watcher := self._watcher:
            watcher.retag(moment)
            if moment.could_write:
                watcher.news.set()

    def is_behind(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return True
        try:
            tree, watcher, observer = self._tree, self._watcher, self._observer
            if not (tree and watcher and observer):
                return False
            has_work = bool(tree.unsaved or observer.postponed or observer.lost)
            return has_work or watcher.inotify.is_deaf or watcher.has_events()
        finally:
            self._lock.release()

    def heard(self) -> object:
        """Equal at two moments only if nobody was heard to write between. None with no watcher."""
        watcher, tree, observer = self._watcher, self._tree, self._observer
        if not (watcher and tree and observer) or self._is_deaf() or tree.step.before.deferred:
            return None
        if not self._lock.acquire(blocking=False):
            return object()
        try:
            with watcher.lock:
                # A new folder has no watch until it has been looked at.
                if observer.lost or watcher.has_events():
                    return object()
                # A process that still runs may write through a mapping.
                return watcher, watcher.reads, watcher.tag.could_write and watcher.tag.time
        finally:
            self._lock.release()

    def catch_up(self) -> None:
        """What fails here is found again by the scan at the end of the prompt."""
        with self._lock, self._tolerating(), Store(self._history.folder) as store:
            if self._tree:
                self._catch_up(store, self._tree)

    def is_untouched(self) -> bool:
        step = self.step
        is_blank = step is not None and not self.is_behind() and not step.calls
        return is_blank and bool(self._watcher and not self._watcher.tag.could_write)

    def relabel(self, label: str) -> None:
        with self._lock:
            if tree := self._tree:
                tree.step = tree.step._replace(label=label)
                tree.step.save()

    def take_back(self, undo: Callable[[Store, Step], tuple[Revised, Step]]) -> Revised:
        with self._lock, Store(self._history.folder) as store:
            if not (tree := self._tree) or not tree.is_logged:
                raise CakeError("nothing was undone: no call has written in this task")
            self._catch_up(store, tree)
            with self._history.lock:
                done, step = undo(store, tree.step)
            if len(step.undos) > len(tree.step.undos):
                tree.learn_undo(store, step)
            return done

    def finish(self, *, may_skip_scan: bool) -> Summary:
        """End the prompt, or the wait for another call."""
        history, session = self._history, self._session
        with self._lock, Store(history.folder) as store:
            if not (tree := self._tree):
                return Summary()
            try:
                # Asked first, since a process may write behind the scan and end before it does.
                is_busy = bool(self._calls or (self._lingers and self._lingers()))
                goes_on = bool(self._watcher) and (is_busy or may_skip_scan)
                self._catch_up(store, tree, is_last=True)
                with history.lock:
                    if not (may_skip_scan and self._watcher):
                        self._scan(store, tree, is_last=True)
                    step = self._conclude(store, tree)
                    if tree.is_logged:
                        session.marker.unlink()
                    if goes_on:
                        self._tree = self._pause(tree.snapshot(store))
                summary = summarize(ChangeSet.made_in(store, session.id, [step]))
                return summary._replace(lingers=is_busy)
            finally:
                session.lock.release()
                if self._tree is tree:
                    self._stop()

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _watch(self, path: str, fd: int) -> None:
        if self._watcher:
            self._watcher.inotify.watch(path, fd)

    def _starting_point(self, store: Store, may_skip_scan: bool) -> Snapshot:
        if pause := self._tree:
            with suppress(Damaged):
                self._take_in(store, pause, is_last=True)
                is_heard = not (self._is_deaf() or (self._observer and self._observer.lost))
                if not is_heard or (self._wrote_unscanned and not may_skip_scan):
                    self._scan(store, pause, is_last=is_heard)
                self._conclude(store, pause)
                if may_skip_scan and is_heard and pause.is_whole:
                    return pause.snapshot(store)
        elif self._lingers:
            watcher = self._watcher = Watcher(WriteMoment())
            self._observer = Observer(watcher, self.authorship, self.git, self._sample)
            self._peers.join(self.authorship.top_pid)
            self.note_writers()
        if not pause:
            self._stopped = threading.Event()
            for work in (self._follow_writes, self._heartbeat):
                threading.Thread(target=work, args=(self._stopped,), daemon=True).start()
        return self._history.snapshot(
            store, self._roots, self._progress, watch=self._watch, quick=True
        )

    def _pause(self, now: Snapshot) -> KnownTree:
        self._ran = False
        return KnownTree(
            self._session.new_step("between prompts", self._roots, now, self.origin or now)
        )

    def _stop(self) -> None:
        self._stopped.set()
        if self._watcher:
            self._watcher.close()
            self._watcher.news.set()
        self._tree = self._watcher = self._observer = None
        self._peers.leave()
        self._session.lock.release()

    def _is_deaf(self) -> bool:
        return bool(self._watcher and self._watcher.inotify.is_deaf)

    def _take_in(self, store: Store, tree: KnownTree, *, is_last: bool) -> set[str]:
        paths: set[str] = set()
        if observer := self._observer:
            paths = observer.look(store, tree)
            observer.read_postponed(store, tree, all_of_them=is_last)
            observer.save(store, tree)
        return paths

    def _catch_up(self, store: Store, tree: KnownTree, *, is_last: bool = False) -> None:
        self._take_in(store, tree, is_last=is_last)
        if self._is_deaf() or (self._observer and self._observer.lost):
            with self._history.lock:
                self._scan(store, tree, is_last=False)
        if self._watcher:
            self._could_write = self._watcher.tag.could_write
            self._latest_call = self._calls[-1] if self._calls else None

    def _scan(self, store: Store, tree: KnownTree, *, is_last: bool) -> None:
        """Add what the watcher missed. The caller holds the project's lock."""
        watcher, observer = self._watcher, self._observer
        author: Author = "uncertain" if self._wrote_unscanned else "other"
        if not (watcher and observer):
            author = "run"
        elif not is_last:
            # Where there is no watcher to be had, every call would be uncertain.
            by_run: Author = "uncertain" if sys.platform == "linux" else "run"
            author = (
                author_of_both(observer.lost, by_run)
                if self._could_write
                else observer.lost or "other"
            )
            observer.lost, watcher.inotify.is_deaf = None, watcher.inotify.fd < 0
        self._wrote_unscanned = bool(watcher and watcher.tag.could_write)
        since = tree.snapshot(store) if tree.now else tree.step.before
        after = self._history.snapshot(store, self._roots, self._progress, since, self._watch)
        newer = self._take_in(store, tree, is_last=True)
        missed = [change for change in tree.missed(store, after) if change.path not in newer]
        call = None if is_last or author == "other" else self._latest_call
        writes = _attributed(tree, missed, author)
        tree.add(call or WritingCall("", "", "", time.time_ns()), writes)
        tree.save(store)

    def _conclude(self, store: Store, tree: KnownTree) -> Step:
        history, session = self._history, self._session
        step = tree.step._replace(changes=tree.net_changes(store))
        if tree.is_logged:
            is_idle = (
                bool(self._watcher) and not self._ran and not step.written_by("run", "uncertain")
            )
            self._last = step = step._replace(idle=is_idle)
            conclude(history, store, step)
        elif step.changes and (step.written_by("run", "uncertain") or self._paused_busy):
            step = _between_prompts(store, step, self._last, lingered=self._paused_busy)
            conclude(history, store, step)
            session.touch()
        self._paused_busy = bool(self._watcher and self._watcher.tag.lingers)
        return step

    def _sample(self) -> Mapping[int, UsageSample]:
        top = self.authorship.top_pid
        if not top or any(call.command is None for call in self._calls):
            return {}
        samples = {pid: self._meter.sample(pid) for pid in (top, *self._peers.sandboxes())}
        return {pid: usage for pid, usage in samples.items() if usage}

    def _renew_sample(self, watcher: Watcher[WriteMoment], *, is_quiet: bool = False) -> None:
        moment, began = watcher.tag, time.time_ns()
        usage = self._sample()
        with watcher.lock:
            if watcher.tag is moment:
                self.authorship.note_sample(began, usage)
                watcher.retag(
                    moment._replace(usage=usage, earlier=moment.usage, time=time.time_ns())
                )
                if is_quiet and not watcher.queued_bytes:
                    self.authorship.note_quiet(moment, usage)

    def _follow_writes(self, stopped: threading.Event) -> None:
        """Looks at writes as they happen, and keeps them from a kill."""
        watcher, wait, beat = self._watcher, FIRST_SAMPLE_SECONDS, time.monotonic()
        news = watcher.news if watcher else stopped
        while not stopped.is_set():
            is_busy = bool(watcher and watcher.tag.could_write)
            if news.wait(wait if is_busy else HEARTBEAT_SECONDS):
                wait = FIRST_SAMPLE_SECONDS
                if watcher:
                    self._look_soon(watcher, stopped)
            elif watcher and is_busy:
                wait = min(wait * 2, LAST_SAMPLE_SECONDS)
                self._renew_sample(watcher, is_quiet=True)
            if time.monotonic() > beat + HEARTBEAT_SECONDS:
                beat = time.monotonic()
                self._save_writes()

    def _heartbeat(self, stopped: threading.Event) -> None:
        """Shows that the run is alive, and samples while `_follow_writes` is in a long look."""
        while not stopped.wait(LAST_SAMPLE_SECONDS / 2):
            if self.step:
                with suppress(OSError):
                    os.utime(self._session.marker)
            watcher, due = self._watcher, time.time_ns() - LAST_SAMPLE_SECONDS * 1.2e9
            if watcher and watcher.tag.could_write and watcher.tag.time < due:
                self._renew_sample(watcher)

    def _look_soon(self, watcher: Watcher[WriteMoment], stopped: threading.Event) -> None:
        for _ in range(MAX_SETTLES):
            watcher.news.clear()
            if not watcher.queued_bytes or stopped.wait(SETTLE_SECONDS):
                return
            if not watcher.news.is_set():
                break
        with self._lock, self._tolerating(), Store(self._history.folder) as store:
            if self._tree and self._observer and not stopped.is_set():
                self._observer.look(store, self._tree)
        if watcher.tag.could_write:
            self._renew_sample(watcher)

    def _save_writes(self) -> None:
        if self.step:
            with self._lock, self._tolerating(), Store(self._history.folder) as store:
                if self._tree and self._observer:
                    self._observer.save(store, self._tree)

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except (OSError, CakeError):
            if self._observer:
                self._observer.lost = (
                    "uncertain" if self._could_write else self._observer.lost or "other"
                )


def _attributed(tree: KnownTree, missed: list[Change], author: Author) -> list[PathWrite]:
    """The watcher never hears of a file's other names, or of a mapping that stays open."""
    if author == "run" or not missed:
        return [PathWrite(change, author) for change in missed]
    by_inode = {e.inode: tree.authors.get(path) for path, e in tree.now.items() if is_file(e)}
    rewritten = [path for path, old, new in missed if old and new and old.inode == new.inode]
    held = open_for_writing(rewritten)
    writes = []
    for change in missed:
        path, old, new = change
        is_twin = old and new and old.inode == new.inode and path not in tree.now
        twin = by_inode.get(new.inode) if new and is_twin else None
        writes.append(PathWrite(change, twin or ("other" if path in held else author)))
    return writes


def _between_prompts(store: Store, step: Step, last: Step | None, *, lingered: bool) -> Step:
    """A background process's work joins the prompt before it. Any doubt now is the user's."""
    if lingered:
        calls = [
            call._replace(
                writes=[w if w.author == "run" else w._replace(author="other") for w in call.writes]
            )
            for call in step.calls
        ]
        step = step._replace(calls=calls)
    if not step.written_by("run", "uncertain"):
        return step._replace(idle=True)
    last = last and Step.load(last.file)
    if not last or last.undos or last.running or last.file == step.file:
        return step
    changes = compose(store, [last.changes or (), step.changes or ()])
    return last._replace(calls=[*last.calls, *step.calls], changes=changes, idle=False)
