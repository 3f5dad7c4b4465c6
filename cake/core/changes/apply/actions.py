"""Apply, discard, undo and redo. The caller holds the project's lock."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import get_args

from cake.core.changes import ending, overlay, results
from cake.core.changes.apply.choose import (
    Choice,
    UndoChooser,
    latest_undos,
    newest_first,
    own_calls,
    refuse_running,
)
from cake.core.changes.apply.plan import Plan, Reason, make_plan
from cake.core.changes.apply.transaction import Transaction
from cake.core.changes.changeset import (
    ChangeSet,
    database_files,
    require_all,
    under,
    with_parents,
)
from cake.core.changes.peers import announce, size_of
from cake.core.changes.progress import Progress, Show
from cake.core.changes.results import Note, Revised, RevisionAttempt, RewindPoint, note, note_about
from cake.core.changes.roots import Roots
from cake.core.changes.staged.calls import revise_staged
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import ChangeHistory, Overlay, SessionChanges, refuse_unchosen
from cake.core.changes.store.records import Damaged
from cake.core.changes.store.snapshot import EMPTY, Snapshot, View
from cake.core.changes.store.steps import Step, Undo
from cake.core.changes.summary import count_changes, new_set_id_bits, path_statuses
from cake.core.changes.writes import (
    StepWrite,
    changed_without_copy,
    not_undone,
    reversals,
    shown_paths,
    written_by,
)
from cake.core.entries import Change
from cake.errors import CakeError
from cake.store.sessions import bring_forward
from cake.text import some


class Actions:
    def __init__(
        self, history: ChangeHistory, store: Store, sessions: list[SessionChanges], show: Show
    ) -> None:
        """`sessions` are the candidates, newest first."""
        self._history, self._store, self._sessions, self._show = history, store, sessions, show

    def apply(self, paths: list[str]) -> Revised:
        session, staging, staged = self._pending("apply", paths)
        roots, paths = staging.roots, staged.with_renames(paths)
        chosen, attempt = with_parents(staged.changes, paths), RevisionAttempt("apply", session.id)
        overlay.refuse_replaced_parents(staged.changes, paths)
        work, cleared = {change.path: [change] for change in chosen}, []
        for change in chosen:
            if change.new and (bits := new_set_id_bits(self._store, change)):
                plain = change.new._replace(mode=change.new.mode & ~bits)
                work[change.path] = [change._replace(new=plain)]
                cleared.append(roots.shown(change.path))
        plan = make_plan(self._store, roots, work, staged.before, self._checking())
        if large := some(map(roots.shown, plan.left_for("no_room"))):
            raise CakeError(f"nothing was changed: free some space for a copy of {large}")
        if conflicts := plan.left_for("conflict"):
            raise results.Conflict([*map(roots.shown, conflicts)], attempt)
        if in_use := some(map(roots.shown, plan.left_for("open"))):
            raise CakeError(f"nothing was changed: close the program that has these open: {in_use}")
        step = session.new_step("cake apply", roots, staging.base, staging.base)
        rest = paths if len(chosen) < len(staged.changes) else None
        done = self._run(attempt, plan, step.made_by(plan.effects), staged.before, (staging, rest))
        if rest is None:
            from cake.core.control_files.held import carry_routine_keys  # It loads pydantic.

            carry_routine_keys(Path(roots.workspace))
            bring_forward(session.id)  # To apply an attempt is to choose it.
        self._tidy(session)
        notes = [*done.notes, *done.left, *note_about("without_set_id", cleared)]
        return done._replace(notes=notes, left=(), left_paths=())

    def discard(self, paths: list[str]) -> Revised:
        try:
            session, staging, staged = self._pending("discard", paths)
        except Damaged as damage:
            session = self._sessions[0]
            if paths or len(self._sessions) > 1 or session.lock.is_held():
                raise CakeError(f"{damage}; `cake discard SESSION` drops all of it") from damage
            overlay.remove(self._store, session.overlay_dir)
            self._tidy(session)
            return Revised(RevisionAttempt("discard", session.id), None)
        paths = staged.with_renames(paths)
        overlay.refuse_replaced_parents(staged.changes, paths)
        chosen = under(staged.changes, paths)
        counts = count_changes(ChangeSet("", "direct", staging.roots, chosen, staged.before))
        if paths:
            overlay.unstage(self._store, staging, paths)
        else:
            overlay.remove(self._store, staging.folder)
        self._tidy(session)
        return Revised(RevisionAttempt("discard", session.id), counts)

    def undo(self, paths: list[str], commands: int | None, any_author: bool, skip: bool) -> Revised:
        if commands and (done := revise_staged(self._sessions, paths, commands)):
            return done
        chooser = UndoChooser(self._store, self._sessions, any_author, skip)
        choices = chooser.commands(commands, paths) if commands else chooser.prompt(paths)
        self._refuse_staged(choices[0].session if choices else None, paths)
        if not choices:
            where = "for those paths" if paths else "in this project"
            raise CakeError(f"there is nothing to undo {where}")
        return _together(self._undo(choice, paths) for choice in choices)

    def rewind(self, since: int, point: RewindPoint | None = None) -> Revised:
        """Undo what was written at `since` or later, or from the point's call on."""
        choices = []
        for session, step in newest_first(self._sessions):
            if isinstance(step, Damaged):
                raise results.Stopped(session.id, damage=str(step))
            refuse_running(session, step)
            writes, label = not_undone(step, any_author=False), step.label
            if point and point.call is not None and step.time == since:
                writes, label = [w for w in writes if w.place[0] >= point.call], point.label
            elif step.time < since:
                later = {
                    n for n, call in enumerate(step.calls) if call.call_id and call.time >= since
                }
                first = min(later, default=len(step.calls))
                writes = [write for write in writes if write.place[0] >= first]
            if writes:
                choices.append(Choice(session, step, writes, label))
            if step.time <= since:
                break
        if not choices:
            nothing = results.ChangeCounts(added=0, modified=0, deleted=0, repositories={})
            return Revised(RevisionAttempt("undo", "", point.label if point else ""), nothing)
        return _together(self._undo(choice, []) for choice in choices)

    def redo(self, paths: list[str]) -> Revised:
        """With `paths`, each comes back from the latest undo that took it."""
        if done := revise_staged(self._sessions, paths, None):
            return done
        wanted: dict[tuple[int, int], list[str]] = {}
        undos = latest_undos(self._sessions)
        if not undos:
            raise CakeError("there is no undo to take back")
        for path in paths:
            keys = (key for key, (_, _, undo) in undos.items() if under(undo.effects, [path]))
            if (key := next(keys, None)) is None:
                shown = next(iter(undos.values()))[1].roots.shown(path)
                raise CakeError(f"nothing was done: no undo took anything at {some([shown])}")
            wanted.setdefault(key, []).append(path)
        if not paths:
            wanted[next(iter(undos))] = []
        return _together(self._redo(*undos[key], wanted[key]) for key in undos if key in wanted)

    def take(
        self, choice: Choice, skipped: Sequence[StepWrite] = (), before: Snapshot | None = None
    ) -> tuple[Revised, Step]:
        """Reverse the chosen writes, and note the `skipped` ones as tried."""
        store, (session, step, writes, label) = self._store, choice
        found = reversals(store, writes)
        work = {path: [reversal.change for reversal in each] for path, each in found.items()}
        every, first = not_undone(step), writes[0].place[0] if writes else 0
        earlier = {w.change.path: w.change.new for w in every if w.place[0] < first}
        base = View(
            store, before or step.before, earlier | {path: c[0].old for path, c in work.items()}
        )
        trusted, chosen = partial(self._is_users, step), {write.place for write in writes}
        undoing = [(write.change, write.place in chosen) for write in every]
        plan = make_plan(
            store, step.roots, work, base, self._checking(), trusted=trusted, undoing=undoing
        )
        taken = frozenset(
            place
            for path, each in found.items()
            for reversal in each[: plan.made.get(path)]
            for place in reversal.places
        )
        left = frozenset(write.place for write in (*writes, *skipped)) - taken
        undo = Undo(time.time_ns(), taken, plan.effects, left)
        # Trying again and again must not grow the record.
        others = [u for u in step.undos if u.taken or u.effects or not u.left <= left]
        step = step._replace(undos=(*others, undo))
        return self._run(RevisionAttempt("undo", session.id, label), plan, step, base), step

    def _undo(self, choice: Choice, paths: list[str]) -> Revised:
        try:
            done, step = self.take(choice)
        except Damaged:
            done, step = self._take_files_only(choice)
        undo = step.undos[-1]
        changed = {effect.path for effect in undo.effects}
        doubted = [w for w in choice.writes if w.author == "uncertain" and w.change.path in changed]
        lost = [
            folder
            for folder in changed_without_copy(step)
            if not paths and folder not in done.left_paths
        ]
        notes = [
            *done.notes,
            *note_about("took_uncertain", shown_paths(self._store, step, doubted)),
            *([note("interrupted")] if step.interrupted else []),
            *note_about("changed_by_others", written_by(self._store, [step], "other")),
        ]
        left = [*done.left, *note_about("lost", lost)]
        return done._replace(notes=notes, left=left, left_paths=[*done.left_paths, *lost])

    def _take_files_only(self, choice: Choice) -> tuple[Revised, Step]:
        """A file needs only its own copies, but a repository needs the snapshot around it."""
        roots = choice.step.roots
        in_git = [write for write in choice.writes if roots.git_dir(write.change.path)]
        files = [write for write in choice.writes if not roots.git_dir(write.change.path)]
        done, step = self.take(choice._replace(writes=files), in_git, EMPTY)
        lost = sorted({roots.shown(roots.git_dir(w.change.path) or "") for w in in_git})
        left = [*done.left, *note_about("lost", lost)]
        return done._replace(left=left, left_paths=[*done.left_paths, *lost]), step

    def _redo(self, session: SessionChanges, step: Step, undo: Undo, paths: list[str]) -> Revised:
        # An earlier part of the same request may have changed the record.
        step = Step.load(step.file) or step
        refuse_running(session, step)
        store, changes = self._store, [effect.reversed() for effect in undo.effects]
        base = View(store, step.before, {change.path: change.old for change in changes})
        paths = [file for path in paths for file in database_files(path)]
        paths = ChangeSet("", "direct", step.roots, changes, base).with_renames(paths)
        work = {change.path: [change] for change in with_parents(changes, paths)}
        known = (write.change for call in step.calls for write in call.writes)
        plan = make_plan(
            store, step.roots, work, base, self._checking(), keep_both=bool(paths), known=known
        )
        # A control file never comes back, so it must not stay in the way of earlier undos.
        back = (work.keys() - plan.made.keys()).union(plan.left_for("withheld"))
        effects = [effect for effect in undo.effects if effect.path not in back]
        rest = undo._replace(taken=undo.taken - step.places_of(back), effects=effects)
        undos = (rest if each.time == undo.time else each for each in step.undos)
        step = step._replace(undos=tuple(u for u in undos if u is not rest or effects))
        return self._run(RevisionAttempt("redo", session.id, step.label), plan, step, base)

    def _is_users(self, step: Step, change: Change) -> bool:
        """Whether undoing would put a control file back to how the user, not a model, left it."""
        store, path = self._store, change.path
        with suppress(Damaged):
            # The sandbox had no chance to take out what a killed run wrote.
            planted = (
                earlier.new
                for session in self._history.sessions()
                for other in session.steps()
                if other.interrupted and other.time < step.time
                for call in other.calls
                for earlier, author in call.writes
                if earlier.path == path and earlier.new and author != "other"
            )
            original = View(store, step.origin, {}).entry(path)
            return store.same(original, change.new) and not any(
                store.same(entry, change.new) for entry in planted
            )
        return False

    def _refuse_staged(self, chosen: SessionChanges | None, paths: list[str]) -> None:
        """Whoever asks to undo a staged run does not mean the run before it."""
        for session in self._sessions:
            if session is chosen:
                return
            staging = session.offered_overlay()
            if (
                staging
                and not staging.ephemeral
                and under(overlay.staged(self._store, staging), paths)
            ):
                raise CakeError(
                    f"the changes of session {session.id[:8]} are staged, not in the project; "
                    "`cake discard` drops them"
                )

    def _pending(self, verb: str, paths: list[str]) -> tuple[SessionChanges, Overlay, ChangeSet]:
        for session in self._sessions:
            if session.is_unchosen_attempt:
                refuse_unchosen(self._sessions)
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
            require_all(staging.roots, staged.changes, paths)
            return session, staging, staged
        raise CakeError(
            f"there are no staged changes to {verb}; only `--sandbox-mode overlay` stages them, "
            "and `cake undo` reverts other runs. A scheduled run's session has to be named"
        )

    def _checking(self) -> Progress:
        return Progress(self._show, "Checking for conflicts")

    def _run(
        self,
        attempt: RevisionAttempt,
        plan: Plan,
        step: Step,
        base: View,
        unstage: tuple[Overlay, list[str] | None] | None = None,
    ) -> Revised:
        shown = step.roots.shown
        made = ChangeSet("", "direct", step.roots, plan.effects, base)
        counts, paths = count_changes(made), path_statuses(made)
        # The transaction moves folders and modes under what this store has opened.
        self._store.disk.close()
        announce(self._history, {path: size_of(new) for path, _, new in plan.effects})
        progress = Progress(self._show, "Writing")
        notes = [
            *Transaction(self._history).run(attempt.action, plan.effects, step, progress, unstage),
            *note_about("merged", map(shown, plan.merged)),
            *note_about("marked", map(shown, plan.marked)),
            *(note("set_aside", *map(shown, pair)) for pair in plan.set_aside.items()),
        ]
        left, stuck = _left(step.roots, plan), sorted(map(shown, plan.left))
        return Revised(attempt, counts, notes, paths=paths, left=left, left_paths=stuck)

    def _tidy(self, session: SessionChanges) -> None:
        self._store.disk.close()
        session.touch()
        ending.tidy(self._store, session)


def take_back(
    history: ChangeHistory,
    store: Store,
    session: SessionChanges,
    step: Step,
    caller: str,
    count: int,
) -> tuple[Revised, Step]:
    """Undo the caller's latest calls in a running step, but no path that may be the user's."""
    writes = own_calls(store, step, caller, count)
    doubted = {write.change.path for write in writes if write.author != "run"}
    sure = [write for write in writes if write.change.path not in doubted]
    skipped = [write for write in writes if write.change.path in doubted]
    choice = Choice(session, step, sure, step.calls[writes[0].place[0]].label)
    done, step = Actions(history, store, [session], None).take(choice, skipped)
    named = note_about("maybe_the_users", shown_paths(store, step, skipped))
    return done._replace(left=[*done.left, *named]), step


def _together(parts: Iterable[Revised]) -> Revised:
    first, *rest = parts
    return first._replace(earlier=rest)


def _left(roots: Roots, plan: Plan) -> list[Note]:
    def named(path: str) -> str:
        holder = plan.holders.get(path)
        return roots.shown(path) + (f" in {holder.name} (pid {holder.pid})" if holder else "")

    reasons = get_args(Reason)
    return [n for reason in reasons for n in note_about(reason, map(named, plan.left_for(reason)))]
