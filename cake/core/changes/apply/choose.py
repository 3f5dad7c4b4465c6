"""Decides which writes an undo means."""

import heapq
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import count, groupby
from typing import NamedTuple

from cake.core.changes.changeset import (
    ChangeSet,
    database_files,
    is_under,
    require_all,
    with_parents,
)
from cake.core.changes.git.files import exceed_noise
from cake.core.changes.results import Stopped
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import SessionChanges
from cake.core.changes.store.records import Damaged, names_in
from cake.core.changes.store.steps import Step, Undo
from cake.core.changes.writes import (
    StepWrite,
    changed_caches,
    changed_without_copy,
    net_changes,
    not_undone,
    written_by,
)
from cake.errors import CakeError
from cake.text import plural, some


class Choice(NamedTuple):
    session: SessionChanges
    step: Step
    writes: list[StepWrite]
    label: str


class UndoChooser:
    def __init__(
        self, store: Store, sessions: Sequence[SessionChanges], any_author: bool, skip: bool
    ) -> None:
        """`sessions` are newest first. With `skip`, what would stop an undo is passed over."""
        self._store, self._sessions = store, sessions
        self._any_author, self._skip = any_author, skip

    def prompt(self, paths: list[str]) -> list[Choice]:
        for session, step, writes in self._candidates(paths):
            if self._exceed_noise(step, [w for w in writes if is_under(w.change.path, paths)]):
                require_all(step.roots, net_changes(self._store, writes), paths)
                return [Choice(session, step, self._at(step, writes, paths), step.label)]
            self._stop_if_it_wrote(session, step, paths)
        return []

    def commands(self, wanted: int, paths: list[str]) -> list[Choice]:
        """Newest first."""
        choices, found = [], 0
        for session, step, writes in self._candidates(paths):
            calls = [
                c
                for c in by_call(step, self._at(step, writes, paths))
                if self._exceed_noise(step, c)
            ]
            if not calls:
                self._stop_if_it_wrote(session, step, paths)
                continue
            calls = calls[found - wanted :]
            found += len(calls)
            first = calls[0][0].place
            chosen = [write for write in self._at(step, writes, paths) if write.place >= first]
            choices.append(Choice(session, step, chosen, step.calls[first[0]].label or step.label))
            if found == wanted:
                return choices
        if found:
            raise CakeError(f"nothing was done: only {plural(found, 'command')} can be undone")
        return []

    def _candidates(
        self, paths: list[str]
    ) -> Iterator[tuple[SessionChanges, Step, list[StepWrite]]]:
        for session, step in newest_first(self._sessions):
            if isinstance(step, Damaged):
                if self._skip:
                    continue
                raise Stopped(session.id, damage=str(step))
            refuse_running(session, step)
            writes = not_undone(step, self._any_author)
            if self._skip:
                tried = step.tried
                writes = [write for write in writes if write.place not in tried]
            yield session, step, writes

    def _exceed_noise(self, step: Step, writes: list[StepWrite]) -> bool:
        return exceed_noise(self._store, step.roots, net_changes(self._store, writes))

    def _stop_if_it_wrote(self, session: SessionChanges, step: Step, paths: list[str]) -> None:
        """Whoever asks to undo this prompt does not mean the one before it."""
        if paths or self._skip:
            return
        if not step.undos and (folders := changed_without_copy(step) or changed_caches(step)):
            raise Stopped(session.id, damage=f"no copy was kept of {some(folders)}, which changed")
        if others := only_others(self._store, step):
            raise Stopped(session.id, step.label, others)

    def _at(self, step: Step, writes: list[StepWrite], paths: list[str]) -> list[StepWrite]:
        """The writes at `paths`, with what belongs to them."""
        if not paths:
            return writes
        changes = ChangeSet.of_writes(self._store, step, writes)
        paths = changes.with_renames([file for path in paths for file in database_files(path)])
        reverse = [change.reversed() for change in changes.changes]
        needed, tops = {change.path for change in with_parents(reverse, paths)}, set(paths)
        return [w for w in writes if w.change.path in needed or is_under(w.change.path, tops)]


def only_others(store: Store, step: Step) -> list[str]:
    """What others changed during a prompt that ran commands and seems to have changed nothing."""
    if step.idle or any(undo.taken for undo in step.undos):
        return []
    return written_by(store, [step], "other")


def by_call(step: Step, writes: Iterable[StepWrite]) -> list[list[StepWrite]]:
    """Oldest first. What was written while no call ran goes with the call before it."""
    calls: list[list[StepWrite]] = []
    for call_id, group in groupby(writes, lambda write: step.calls[write.place[0]].call_id):
        if call_id or not calls:
            calls.append([])
        calls[-1] += group
    return calls


def own_calls(store: Store, step: Step, caller: str, wanted: int) -> list[StepWrite]:
    """The writes of the caller's latest calls. One that was tried before does not count again."""
    tried = step.tried
    writes = [
        write
        for write in not_undone(step)
        if (call := step.calls[write.place[0]]).call_id
        and call.caller == caller
        and write.place not in tried
    ]
    calls = [
        call
        for call in by_call(step, writes)
        if exceed_noise(store, step.roots, net_changes(store, call))
    ]
    if len(calls) < wanted:
        have = f"only {plural(len(calls), 'call')}" if calls else "no call"
        raise CakeError(f"nothing was done: {have} of yours in this prompt can be taken back")
    return [write for call in calls[-wanted:] for write in call]


def newest_first(
    sessions: Collection[SessionChanges],
) -> Iterator[tuple[SessionChanges, Step | Damaged]]:
    """The steps of sessions that may have taken turns, each read only when it can be next."""
    order = count()
    # None has a step newer than its folder.
    queue: list[tuple[int, int, SessionChanges, Step | Damaged | None, list[str]]] = [
        (-s.folder.stat().st_mtime_ns, next(order), s, None, names_in(s.folder / "steps"))
        for s in sessions
    ]
    heapq.heapify(queue)
    while queue:
        _, _, session, step, names = heapq.heappop(queue)
        if step:
            yield session, step
        if names:
            file = session.folder / "steps" / names.pop()
            try:
                step = Step.load(file)
                when = step.time if step else 0
            except Damaged as damage:
                step, when = damage, os.stat(file).st_mtime_ns
            heapq.heappush(queue, (-when, next(order), session, step, names))


def latest_undos(
    sessions: Sequence[SessionChanges],
) -> dict[tuple[int, int], tuple[SessionChanges, Step, Undo]]:
    """The undos that changed something, newest first."""
    found = {
        (undo.time, step.time): (session, step, undo)
        for session, step in newest_first(sessions)
        if isinstance(step, Step)
        for undo in step.undos
        if undo.effects
    }
    return {key: found[key] for key in sorted(found, reverse=True)}


def refuse_running(session: SessionChanges, step: Step) -> None:
    if step.running:
        raise CakeError(f"session {session.id[:8]} is still running; wait for it, or stop it")
