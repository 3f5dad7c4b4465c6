"""Records what each prompt of a session does to the host, as steps that can be undone."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cake.core.changes import overlay
from cake.core.changes.authorship import Authorship
from cake.core.changes.changeset import ChangeSet
from cake.core.changes.git.files import matter
from cake.core.changes.progress import Show
from cake.core.changes.results import Summary
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import ChangeHistory, SessionChanges
from cake.core.changes.store.records import Damaged, names_in
from cake.core.changes.store.snapshot import Snapshot, compare
from cake.core.changes.store.steps import CallStep, Step
from cake.core.changes.summary import summarize
from cake.core.entries import Change, is_dir
from cake.errors import SetupError

HEARTBEAT_SECONDS = 1
GRACE_NS = 10 * 10**9


class Recorder:
    """The caller of `begin` and `finish` holds the project's lock."""

    def __init__(
        self,
        history: ChangeHistory,
        session: SessionChanges,
        roots: Roots,
        progress: Show,
        lingers: Callable[[], bool] | None,
    ) -> None:
        self.step: Step | None = None
        self.origin: Snapshot | None = None
        self._history, self._session, self._roots = history, session, roots
        self._progress, self._lingers = progress, lingers
        self._authorship: Authorship | None = None
        self._writers = 0
        self._may_have_written = False
        self._ran_nothing = False
        self._left_running: Snapshot | None = None
        self._ended = threading.Event()

    def begin(self, store: Store, label: str) -> None:
        history, session = self._history, self._session
        self._may_have_written, self._ran_nothing = False, bool(self._lingers)
        # In two steps, since another thread may start to write in between.
        if self._is_busy():
            self._may_have_written, self._ran_nothing = True, False
        self._authorship = Authorship() if self._lingers and sys.platform == "linux" else None
        try:
            watch = self._authorship.inotify.watch if self._authorship else None
            before = history.snapshot(store, self._roots, self._progress, watch=watch)
            _require_room(before)
            session.claim()
            self.record_pause(store, before)
            if not self.origin or not all((store.folder / n).exists() for n in self.origin.copies):
                self.origin = before
            step = session.new_step(label, self._roots, before, self.origin)
            step.save()
            session.touch()
        except BaseException:
            self.end()
            raise
        self.step, self._ended = step, threading.Event()
        threading.Thread(target=self._heartbeat, args=(self._ended,), daemon=True).start()

    @contextmanager
    def writing(self) -> Iterator[None]:
        if not self._may_have_written:
            self._look()
        self._writers += 1
        self._may_have_written, self._ran_nothing = True, False
        try:
            yield
        finally:
            self._writers -= 1
            self.end_turn()

    def end_turn(self) -> None:
        if self.step and not self._is_busy():
            self._look()
            self._may_have_written = False

    def is_untouched(self) -> bool:
        self._look()
        return bool(
            self.step and self._authorship and self._authorship.is_blank and not self._is_busy()
        )

    def relabel(self, label: str) -> None:
        if self.step:
            self.step = self.step._replace(label=label)
            self.step.save()

    def finish(self, store: Store, step: Step) -> Summary:
        history, session = self._history, self._session
        # Asked first, since a process may write behind the scan and end before it does.
        is_busy = self._is_busy()
        self._look()
        step, after = measure(history, store, step, self._progress)
        if self._ran_nothing:
            step = _left_to_others(step)
        elif self._authorship:
            step = self._authorship.divide(store, step, after)
        conclude(history, store, step)
        session.marker.unlink()
        summary = summarize(ChangeSet.made_in(store, session.id, [step]))
        self._left_running = after if is_busy else None
        return summary._replace(lingers=is_busy)

    def end(self) -> None:
        if self._authorship:
            self._authorship.inotify.close()
        self.step = self._authorship = None
        self._ended.set()
        self._session.lock.release()

    def record_pause(self, store: Store, now: Snapshot | None = None) -> None:
        """Between prompts, a background process cannot be told from the user at work."""
        then, self._left_running = self._left_running, None
        if then and self.origin:
            with suppress(Damaged):
                now = now or self._history.snapshot(store, self._roots, self._progress, then)
                step = self._session.new_step("between prompts", self._roots, then, self.origin)
                step = with_changes(store, step, now)
                conclude(self._history, store, _left_to_others(step))
                self._session.touch()

    def _is_busy(self) -> bool:
        return bool(self._writers or (self._lingers and self._lingers()))

    def _look(self) -> None:
        step, authorship = self.step, self._authorship
        if step and authorship and (paths := authorship.inotify.heard()):
            try:
                with Store(self._history.folder) as store:
                    authorship.look(
                        store, step, paths, by_run=self._may_have_written or self._is_busy()
                    )
            except (OSError, Damaged):
                # With part of the story missing, all that follows is the run's.
                authorship.inotify.close()

    def _heartbeat(self, ended: threading.Event) -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._session.marker)


def _left_to_others(step: Step) -> Step:
    return step._replace(calls=[CallStep.of(step.changes or (), "other")])


def _require_room(snapshot: Snapshot) -> None:
    for path in snapshot.not_kept:
        if os.path.isfile(path) and os.access(path, os.R_OK):
            raise SetupError(
                f"there is no room for a copy of {path}, so a run could not be undone. Free some "
                "space, set CAKE_DATA_DIR to a folder on the project's own file system, or use "
                "--sandbox-mode overlay"
            )


def measure(
    history: ChangeHistory, store: Store, step: Step, progress: Show
) -> tuple[Step, Snapshot]:
    """The step with everything that has changed since it began, and the tree as it is now."""
    after = history.snapshot(store, step.roots, progress, step.before)
    return with_changes(store, step, after), after


def with_changes(store: Store, step: Step, after: Snapshot) -> Step:
    pairs = (Change(path, old, after.roots[path]) for path, old in step.before.roots.items())
    changes = sorted(compare(store, pairs))
    return step._replace(changes=changes, calls=[CallStep.of(changes, "run")])


def conclude(history: ChangeHistory, store: Store, step: Step) -> None:
    if matter(store, step.roots, step.changes or ()):
        history.flush(step.packs)
        step.save()
    else:
        step.file.unlink(missing_ok=True)


def marked(history: ChangeHistory) -> list[SessionChanges]:
    return [history.session(name) for name in names_in(history.folder / "running")]


def note_other_writer(history: ChangeHistory) -> bool:
    """Tell each prompt that is writing to the host that it is not alone. True if there is one."""
    writers = [s for s in marked(history) if not s.overlay_dir.exists() and s.lock.is_held()]
    for session in writers:
        session.marker.write_text("shared")
    return bool(writers)


def settle_killed(history: ChangeHistory, store: Store, progress: Show) -> None:
    """Do for killed runs what they would have done at their end. The caller holds the lock."""
    for session in marked(history):
        if session.lock.is_held():
            continue
        # One session's damaged record must not stop the others; reviewing it reports the damage.
        with suppress(Damaged):
            step = next(session.steps(), None)
            if step and step.changes is None:
                step, _ = measure(history, store, step, progress)
                conclude(history, store, _cut_short(session, step))
            tidy(store, session)
        session.marker.unlink(missing_ok=True)


def tidy(store: Store, session: SessionChanges) -> None:
    """Remove an ephemeral or empty overlay, and then the session if it holds nothing."""
    staging = session.overlay()
    if staging is None or staging.ephemeral or not overlay.staged(store, staging):
        # A container engine may have left files that only it can remove.
        with suppress(PermissionError):
            overlay.remove(store, session.overlay_dir)
            if not names_in(session.folder / "steps"):
                store.disk.remove_tree(str(session.folder))


def _cut_short(session: SessionChanges, step: Step) -> Step:
    marker = session.marker.stat()
    others = frozenset(
        path
        for path, _, new in step.changes or ()
        if new and not is_dir(new) and new.ctime > marker.st_mtime_ns + GRACE_NS
    )
    calls = [
        CallStep.of((c for c in step.changes or () if c.path not in others), "run"),
        CallStep.of((c for c in step.changes or () if c.path in others), "other"),
    ]
    return step._replace(interrupted=True, calls=calls)
