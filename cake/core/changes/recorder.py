"""Records what each prompt of a session does to the host, as steps that can be undone."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from cake.core.changes import runs
from cake.core.changes.changeset import ChangeSet
from cake.core.changes.progress import Show
from cake.core.changes.results import Summary
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import ChangeHistory, SessionChanges, Step
from cake.core.changes.store.records import Damaged
from cake.core.changes.store.snapshot import Snapshot
from cake.core.changes.summary import summarize
from cake.errors import SetupError

if TYPE_CHECKING:
    from cake.core.changes.authorship import Authorship

_LINGERS = (
    "A process still runs in the background. What it changes before the next prompt is undone "
    "only with --any-author."
)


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
        self._witness: Authorship | None = None
        self._writers = 0
        self._may_have_written = False
        self._ran_nothing = False
        self._left_running: Snapshot | None = None
        self._ended = threading.Event()

    def begin(self, store: Store, label: str) -> None:
        from cake.core.changes.authorship import Authorship

        history, session = self._history, self._session
        self._may_have_written, self._ran_nothing = False, bool(self._lingers)
        # In two steps, since another thread may start to write in between.
        if self._is_busy():
            self._may_have_written, self._ran_nothing = True, False
        self._witness = Authorship() if self._lingers and sys.platform == "linux" else None
        try:
            watch = self._witness.inotify.watch if self._witness else None
            before = history.snapshot(store, self._roots, self._progress, watch=watch)
            _require_room(before)
            shared = runs.note_other_writer(history)
            session.claim()
            self.record_pause(store, before)
            if not self.origin or not all((store.folder / n).exists() for n in self.origin.copies):
                self.origin = before
            step = session.new_step(label, self._roots, before, self.origin)
            step = step._replace(shared=shared)
            step.save()
            session.touch()
        except BaseException:
            self.end()
            raise
        self.step, self._ended = step, threading.Event()
        threading.Thread(target=self._beat, args=(self._ended,), daemon=True).start()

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
        return bool(self.step and self._witness and self._witness.is_blank and not self._is_busy())

    def relabel(self, label: str) -> None:
        if self.step:
            self.step = self.step._replace(label=label)
            self.step.save()

    def finish(self, store: Store, step: Step) -> Summary:
        history, session = self._history, self._session
        # Asked first, since a process may write behind the scan and end before it does.
        is_busy = self._is_busy()
        self._look()
        step, after = runs.measure(history, store, step, self._progress)
        if self._ran_nothing:
            step = _left_to_others(step)
        elif self._witness:
            step = self._witness.divide(store, step, after)
        step = step._replace(shared=step.shared or session.marker.stat().st_size > 0)
        runs.conclude(history, store, step)
        session.marker.unlink()
        changed, lines = summarize(ChangeSet.made_in(store, session.id, [step]))
        self._left_running = after if is_busy else None
        return Summary(changed, [*lines, _LINGERS] if changed and self._left_running else lines)

    def end(self) -> None:
        if self._witness:
            self._witness.inotify.close()
        self.step = self._witness = None
        self._ended.set()
        self._session.lock.release()

    def record_pause(self, store: Store, now: Snapshot | None = None) -> None:
        """Between prompts, a background process cannot be told from the user at work."""
        then, self._left_running = self._left_running, None
        if then and self.origin:
            with suppress(Damaged):
                now = now or self._history.snapshot(store, self._roots, self._progress, then)
                step = self._session.new_step("between prompts", self._roots, then, self.origin)
                step = runs.with_changes(store, step, now)
                runs.conclude(self._history, store, _left_to_others(step))
                self._session.touch()

    def _is_busy(self) -> bool:
        return bool(self._writers or (self._lingers and self._lingers()))

    def _look(self) -> None:
        step, witness = self.step, self._witness
        if step and witness and (paths := witness.inotify.heard()):
            try:
                with Store(self._history.folder) as store:
                    witness.look(
                        store, step, paths, by_run=self._may_have_written or self._is_busy()
                    )
            except (OSError, Damaged):
                # With part of the story missing, all that follows is the run's.
                witness.inotify.close()

    def _beat(self, ended: threading.Event) -> None:
        while not ended.wait(runs.HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._session.marker)


def _left_to_others(step: Step) -> Step:
    return step._replace(others=frozenset(change.path for change in step.changes or ()))


def _require_room(snapshot: Snapshot) -> None:
    for path in snapshot.not_kept:
        if os.path.isfile(path) and os.access(path, os.R_OK):
            raise SetupError(
                f"there is no room for a copy of {path}, so a run could not be undone. Free some "
                "space, set CAKE_DATA_DIR to a folder on the project's own file system, or use "
                "--sandbox-mode overlay"
            )
