"""Apply, discard, undo and redo. The caller holds the project's lock."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from cake.core.changes import overlay, recorder, results
from cake.core.changes.apply.plan import Plan, make_plan
from cake.core.changes.apply.transaction import Transaction
from cake.core.changes.changeset import ChangeSet, under, with_parents
from cake.core.changes.git.files import matter
from cake.core.changes.progress import Progress, Show
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import ChangeHistory, Overlay, SessionChanges
from cake.core.changes.store.records import Damaged
from cake.core.changes.store.snapshot import View
from cake.core.changes.store.steps import Step, Undo
from cake.core.changes.summary import count_changes
from cake.core.entries import Change, within
from cake.errors import CakeError
from cake.text import some


class Actions:
    def __init__(
        self, history: ChangeHistory, store: Store, sessions: list[SessionChanges], show: Show
    ) -> None:
        """`sessions` are the candidates, newest first."""
        self._history, self._store, self._sessions, self._show = history, store, sessions, show

    def apply(self, paths: list[str]) -> results.Revised:
        session, staging, staged = self._pending("apply", paths)
        chosen, attempt = with_parents(staged.changes, paths), results.Attempt("apply", session.id)
        overlay.refuse_replaced_parents(staged.changes, paths)
        plan = self._plan(attempt, staging.roots, chosen, staged.before)
        step = session.new_step("cake apply", staging.roots, staging.base, staging.base)
        rest = paths if len(chosen) < len(staged.changes) else None
        notes = self._run(attempt, plan, step.made_by(plan.effects), (staging, rest))
        self._tidy(session)
        return results.Revised(attempt, _count(staging.roots, plan.effects, staged.before), notes)

    def discard(self, paths: list[str]) -> results.Revised:
        try:
            session, staging, staged = self._pending("discard", paths)
        except Damaged as damage:
            session = self._sessions[0]
            if paths or len(self._sessions) > 1 or session.lock.is_held():
                raise CakeError(f"{damage}; `cake discard SESSION` drops all of it") from damage
            overlay.remove(self._store, session.overlay_dir)
            self._tidy(session)
            return results.Revised(results.Attempt("discard", session.id), None)
        overlay.refuse_replaced_parents(staged.changes, paths)
        chosen = under(staged.changes, paths)
        counts = _count(staging.roots, chosen, staged.before)
        if paths:
            overlay.unstage(self._store, staging, paths)
        else:
            overlay.remove(self._store, staging.folder)
        self._tidy(session)
        return results.Revised(results.Attempt("discard", session.id), counts)

    def undo(self, paths: list[str], any_author: bool) -> results.Revised:
        found: list[tuple[SessionChanges, Step]] = []
        for session in self._sessions:
            # Sessions may have taken turns, and none has a step newer than its folder.
            if any(step.time > session.folder.stat().st_mtime_ns for _, step in found):
                break
            if step := self._last_step(session, paths, any_author, is_latest=not found):
                found.append((session, step))
        if not found:
            where = "for those paths" if paths else "in this project"
            raise CakeError(f"there is nothing to undo {where}")
        session, step = max(found, key=lambda pair: pair[1].time)
        _refuse_running(session, step)
        remaining = [change.reversed() for change in step.remaining(any_author)]
        _require_all(step.roots, remaining, paths)
        chosen = with_parents(remaining, paths)
        contested = [step.roots.shown(c.path) for c in chosen if c.path in step.contested]
        if contested and not any_author:
            raise results.MixedAuthors(contested)
        return self._undo(session, step, chosen, paths)

    def redo(self) -> results.Revised:
        undone = [(session, s) for session in self._sessions for s in session.steps() if s.undos]
        if not undone:
            raise CakeError("there is no undo to take back")
        session, step = max(undone, key=lambda pair: pair[1].undos[-1].time)
        _refuse_running(session, step)
        changes = [effect.reversed() for effect in step.undos[-1].effects]
        base = View(self._store, step.before, {change.path: change.old for change in changes})
        attempt = results.Attempt("redo", session.id, step.label)
        plan = self._plan(attempt, step.roots, changes, base)
        notes = self._run(attempt, plan, step._replace(undos=step.undos[:-1]))
        return results.Revised(attempt, _count(step.roots, plan.effects, base), notes)

    def _undo(
        self, session: SessionChanges, step: Step, chosen: list[Change], paths: list[str]
    ) -> results.Revised:
        base = View(self._store, step.before, {c.path: c.new for c in step.changes or ()})
        attempt = results.Attempt("undo", session.id, step.label)
        plan = self._plan(attempt, step.roots, chosen, base, partial(self._is_users, step))
        undo = Undo(time.time_ns(), step.places_of({c.path for c in chosen}), plan.effects)
        counts = _count(step.roots, plan.effects, base)
        step = step._replace(undos=(*step.undos, undo))
        notes = self._run(attempt, plan, step)
        left_out = [
            step.roots.shown(path)
            for path in (*step.before.left_out, *step.before.not_kept)
            if path not in plan.lost
            and not path.endswith("/__pycache__")
            and (not paths or any(within(path, top) for top in paths))
        ]
        notes += [*results.note_about("not_in_snapshot", left_out), *step.caveats]
        return results.Revised(attempt, counts, notes)

    def _is_users(self, step: Step, change: Change) -> bool:
        """Whether undoing would put a control file back to how the user, not a model, left it."""
        store, path = self._store, change.path
        with suppress(Damaged):
            # The sandbox had no chance to take out what a killed run wrote.
            planted = (
                earlier.new
                for session in self._history.sessions()
                for other in session.steps()
                if other.interrupted and other.time < step.time and path not in other.others
                for earlier in other.changes or ()
                if earlier.path == path and earlier.new
            )
            original = View(store, step.origin, {}).entry(path)
            return store.same(original, change.new) and not any(
                store.same(entry, change.new) for entry in planted
            )
        return False

    def _last_step(
        self, session: SessionChanges, paths: list[str], any_author: bool, is_latest: bool
    ) -> Step | None:
        for step in session.steps():
            chosen = under(step.remaining(any_author), paths)
            if step.changes is None or matter(self._store, step.roots, chosen):
                return step
        # Whoever asks to undo a staged run does not mean the run before it.
        staging = session.offered_overlay() if is_latest else None
        if staging and not staging.ephemeral and under(overlay.staged(self._store, staging), paths):
            raise CakeError(
                f"the changes of session {session.id[:8]} are staged, not in the project; "
                "`cake discard` drops them"
            )
        return None

    def _pending(self, verb: str, paths: list[str]) -> tuple[SessionChanges, Overlay, ChangeSet]:
        for session in self._sessions:
            staging = session.offered_overlay()
            if staging is None or staging.ephemeral:
                continue
            staged = ChangeSet.staged_in(self._store, session.id, staging)
            if not staged.changes:
                continue
            if session.lock.is_held():
                raise CakeError(
                    f"session {session.id[:8]} is still open in another cake; "
                    f"use /{verb} there, or end it first"
                )
            _require_all(staging.roots, staged.changes, paths)
            return session, staging, staged
        raise CakeError(
            f"there are no staged changes to {verb}; only `--sandbox-mode overlay` stages them, "
            "and `cake undo` reverts other runs. A scheduled run's session has to be named"
        )

    def _plan(
        self,
        attempt: results.Attempt,
        roots: Roots,
        changes: list[Change],
        base: View,
        trusted: Callable[[Change], bool] = lambda _: False,
    ) -> Plan:
        progress = Progress(self._show, "Checking for conflicts")
        try:
            return make_plan(self._store, roots, changes, base, trusted, progress)
        except results.Conflict as conflict:
            raise results.Conflict(conflict.paths, attempt) from None

    def _run(
        self,
        attempt: results.Attempt,
        plan: Plan,
        step: Step,
        unstage: tuple[Overlay, list[str] | None] | None = None,
    ) -> list[results.Note]:
        # The transaction moves folders and modes under what this store has opened.
        self._store.disk.close()
        recorder.note_other_writer(self._history)
        progress = Progress(self._show, "Writing")
        notes = Transaction(self._history).run(
            attempt.action, plan.effects, step, progress, unstage
        )
        return [
            *notes,
            *results.note_about("merged", map(step.roots.shown, plan.merged)),
            *results.note_about("withheld", map(step.roots.shown, plan.withheld)),
            *results.note_about("lost", map(step.roots.shown, plan.lost)),
        ]

    def _tidy(self, session: SessionChanges) -> None:
        self._store.disk.close()
        session.touch()
        recorder.tidy(self._store, session)


def _count(roots: Roots, changes: list[Change], base: View) -> results.ChangeCounts:
    return count_changes(ChangeSet("", "direct", roots, changes, base))


def _require_all(roots: Roots, changes: list[Change], paths: list[str]) -> None:
    """A mistyped path must not pass for done."""
    touched = {change.path for change in changes}
    missing = [p for p in paths if p not in touched and not under(changes, [p])]
    if missing:
        raise CakeError(
            f"nothing was done: there is no change at {some(map(roots.shown, missing))}"
        )


def _refuse_running(session: SessionChanges, step: Step) -> None:
    if step.changes is None:
        raise CakeError(f"session {session.id[:8]} is still running; wait for it, or stop it")
