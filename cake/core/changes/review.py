"""The one way in for every front end: see, apply, discard or undo a session's changes."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from cake.config.project import Project
from cake.core.changes import ending
from cake.core.changes.apply.choose import by_call, latest_undos, only_others
from cake.core.changes.apply.transaction import Transaction
from cake.core.changes.changeset import ChangeSet, under
from cake.core.changes.git.files import exceed_noise
from cake.core.changes.progress import Show
from cake.core.changes.report import Report, empty_summary
from cake.core.changes.results import Revised, RewindPoint
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import ChangeHistory, SessionChanges, refuse_unchosen
from cake.core.changes.store.prune import prune
from cake.core.changes.store.snapshot import View
from cake.core.changes.writes import net_changes, not_undone, shown_paths
from cake.errors import CakeError, SetupError, explained

if TYPE_CHECKING:
    from cake.core.changes.apply.actions import Actions

Paths = Sequence[str | os.PathLike[str]]


class Review:
    """Paths are absolute, or relative to the workspace as in `summary`. A folder means all in it.

    Without a session, each call takes the latest one here that it has something to do with.
    """

    def __init__(
        self,
        project: Project,
        session: str | None = None,
        *,
        progress: Show = None,
        any_author: bool = False,
        skip: bool = False,
        undone: bool = False,
    ) -> None:
        """With `any_author`, what others changed during a prompt counts as the run's too.

        With `skip`, undo passes over what it would stop at. With `undone`, reports are about what
        the latest undo took.
        """
        self._any_author, self._skip, self._undone = any_author, skip, undone
        self._project, self._named, self._progress = project, session, progress
        self._history = ChangeHistory.of(project)

    def summary(self, paths: Paths = (), *, last: bool = False) -> dict[str, Any]:
        """The fields of `cake diff --json`, but with each of its notes as a `Note`."""
        with self.report(paths, last=last) as report:
            return report.summary() if report else empty_summary()

    def patch(self, paths: Paths = ()) -> bytes:
        with self.report(paths) as report:
            return b"".join(report.patch()) if report else b""

    @contextmanager
    def report(self, paths: Paths = (), *, last: bool = False) -> Iterator[Report | None]:
        """None if nothing changed. With `last`, only what one `undo` would revert."""
        chosen = self._absolute(paths)
        with explained("read the changes"), Store(self._history.folder) as store:
            if ending.marked_as_running(self._history):
                with self._history.lock:
                    ending.settle_killed(self._history, store, self._progress)
            found = (
                self._taken_by_undos(store)
                if self._undone
                else (self._changes_of(store, session, last) for session in self._sessions())
            )
            changes = next(
                (c for c in found if c and (not chosen or under(c.changes, chosen))), None
            )
            yield Report(changes, chosen) if changes else None

    def points(self) -> list[RewindPoint]:
        """Each prompt and writing call that still has something to undo, oldest first."""
        points = []
        with explained("read the changes"), Store(self._history.folder) as store:
            for step in (step for session in self._sessions() for step in session.steps()):
                writes = not_undone(step, any_author=False)
                calls = []
                for made in by_call(step, writes):
                    call = step.calls[number := made[0].place[0]]
                    if call.call_id and (paths := shown_paths(store, step, made)):
                        calls.append(
                            RewindPoint(
                                step.time, number, call.call_id, call.label, call.time, paths
                            )
                        )
                paths = shown_paths(store, step, writes)
                if paths or calls:
                    points += [
                        RewindPoint(step.time, None, "", step.label, step.time, paths),
                        *calls,
                    ]
        return sorted(points, key=lambda point: point.step)

    def apply(self, paths: Paths = ()) -> Revised:
        return self._act("apply", lambda actions: actions.apply(self._absolute(paths)))

    def discard(self, paths: Paths = ()) -> Revised:
        return self._act("discard", lambda actions: actions.discard(self._absolute(paths)))

    def undo(self, paths: Paths = (), commands: int | None = None) -> Revised:
        """Revert the latest prompt or apply that changed `paths`, or so many writing calls."""
        if commands is not None and commands < 1:
            raise CakeError("the number of commands must be 1 or more")
        chosen = self._absolute(paths)
        return self._act(
            "undo", lambda actions: actions.undo(chosen, commands, self._any_author, self._skip)
        )

    def redo(self, paths: Paths = ()) -> Revised:
        """Take back the latest undo, or bring back `paths` from whichever undo took them."""
        return self._act("redo", lambda actions: actions.redo(self._absolute(paths)))

    def rewind(self, point: RewindPoint) -> Revised:
        """Go back to just before `point`."""
        return self._act("undo", lambda actions: actions.rewind(point.step, point))

    def rewind_to(self, time_ns: int) -> Revised:
        """Undo each prompt that began then or later."""
        return self._act("undo", lambda actions: actions.rewind(time_ns))

    def _act(self, verb: str, action: Callable[["Actions"], Revised]) -> Revised:
        # It starts processes, which most reviews never need.
        from cake.core.changes.apply.actions import Actions

        history = self._history
        with explained(verb), history.lock:
            recovery = Transaction(history).recover()
            try:
                with Store(history.folder) as store:
                    ending.settle_killed(history, store, self._progress)
                    actions = Actions(history, store, self._sessions(), self._progress)
                    return action(actions)._replace(recovery=recovery)
            except (OSError, CakeError):
                # What the attempt kept may be what fills the disk.
                with suppress(OSError, CakeError):
                    prune(history)
                raise

    def _absolute(self, paths: Paths) -> list[str]:
        return [os.path.normpath(os.path.join(self._project.root, path)) for path in paths]

    def _sessions(self) -> list[SessionChanges]:
        sessions = self._history.sessions()
        if self._named is None:
            if sessions and sessions[0].is_unchosen_attempt:
                refuse_unchosen(sessions)
            return sessions
        found = [session for session in sessions if session.id == self._named] or [
            session for session in sessions if session.id.startswith(self._named)
        ]
        if len(found) > 1:
            ids = ", ".join(session.id for session in found[:5])
            raise SetupError(f"{self._named!r} starts several session ids: {ids}")
        for session in found:
            session.is_named = True
        return found

    def _taken_by_undos(self, store: Store) -> Iterator[ChangeSet]:
        for session, step, undo in latest_undos(self._sessions()).values():
            changes = [effect.reversed() for effect in undo.effects]
            yield ChangeSet(session.id, "undone", step.roots, changes, View(store, step.before, {}))

    def _changes_of(self, store: Store, session: SessionChanges, last: bool) -> ChangeSet | None:
        if staging := session.offered_overlay():
            staged = ChangeSet.staged_in(store, session.id, staging)
            if staged.changes:
                return staged
        steps = []
        for step in session.steps():
            if step.running:
                with self._history.lock:
                    step, _ = ending.measure(self._history, store, step, self._progress)
            changes = net_changes(store, not_undone(step, self._any_author))
            if exceed_noise(store, step.roots, changes) or only_others(store, step):
                steps.append(step)
                if last:
                    break
        return (
            ChangeSet.made_in(store, session.id, steps[::-1], self._any_author) if steps else None
        )
