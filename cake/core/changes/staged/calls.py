"""Records what each call does to an overlay's upper layers, and takes calls back.

The log and its content lie in the overlay's folder, and so go when it is applied or discarded.
"""

import os
import re
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import Literal, NamedTuple

from cake.core.changes import overlay
from cake.core.changes.changeset import ChangeSet, under
from cake.core.changes.git.files import exceed_noise
from cake.core.changes.results import CallAccount, Revised, RevisionAttempt, note_about
from cake.core.changes.staged.upper import Upper, hides, same
from cake.core.changes.store import records
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import Overlay, SessionChanges
from cake.core.changes.store.snapshot import EMPTY, View
from cake.core.changes.summary import account_from, count_changes, path_statuses
from cake.core.changes.watch import Inotify
from cake.core.entries import (
    Change,
    Entry,
    ancestors,
    dump_changes,
    is_dir,
    load_changes,
    parent,
    restorable,
)
from cake.errors import CakeError, explained
from cake.store.files import private_dir
from cake.text import plural, some

LogPlace = tuple[int, str]
"""The index of a record in the log, and one of its paths."""


class StagedCall(NamedTuple):
    call_id: str
    """Empty for a hook, a background process, or an undo."""
    caller: str
    label: str
    time: int


class StagedRecord(NamedTuple):
    """One record of the log. A call has several if another began or ended while it ran."""

    kind: Literal["found", "written", "undo", "redo"]
    """What was `found` came from a fork, an apply or a discard, and is never taken back."""
    call: StagedCall
    changes: list[Change]
    matters: bool
    """Whether it changed more than git's housekeeping."""
    hosts: dict[str, tuple[int, ...] | None]
    """The stamp of the host's file at each path that the layers let go of."""
    shared: bool = False
    """Whether another call ran too, so that either may have written it."""
    places: frozenset[LogPlace] = frozenset()
    """What an undo took back, or a redo brought back."""


class StagedCalls:
    """Only the holder of the session's lock may record or take back. Every method blocks."""

    def __init__(self, session_id: str, staging: Overlay) -> None:
        self._session_id, self._staging = session_id, staging
        self.folder = staging.folder / "calls"
        self._upper = Upper(staging)
        self._log: list[StagedRecord] = []
        self._inotify: Inotify | None = None
        self._heard: dict[str, bool] | None = None
        """The paths to look at, and whether at all below them too. None for everything."""
        self._lock = threading.RLock()
        self._loaded = self._scanned = False
        self._failure: Exception | None = None

    def is_quiet(self, *, idle: bool = False) -> bool:
        """Whether there is nothing to record, without blocking. `idle` says that nothing ran."""
        self._listen()
        heard_all = idle or _upper_writes_are_heard()
        return (self._heard == {} and heard_all) or self._failure is not None

    def record(self, call: StagedCall | None, *, shared: bool = False) -> list[Change]:
        """Note what changed since the last time, and return it as commands see it."""
        with self._lock:
            if self.is_quiet():
                return []
            try:
                with self._store() as store:
                    return self._record(store, call, shared)
            except (OSError, CakeError) as error:
                # The staged work is whole without its steps, which may be what fills the disk.
                self._failure = error
                with suppress(OSError), Store(self.folder) as store:
                    store.disk.remove_tree(str(self.folder))
                return []

    def account(self, seen: list[Change]) -> CallAccount:
        with self._store() as store:
            return account_from(self._change_set(store, seen))

    def calls(self, caller: str | None = None, since: int = 0) -> list[StagedCall]:
        """The writing calls that can be taken back, oldest first."""
        with self._store():
            writing = (
                self._log[index]
                for index, change in self._standing()
                if not change.is_folder or all(c.is_folder for c in self._log[index].changes)
            )
            found = {each.call for each in writing if each.matters and each.call.call_id}
        mine = (call for call in found if caller in (None, call.caller) and call.time >= since)
        return sorted(mine, key=lambda call: call.time)

    def writers(self) -> dict[str, set[str]]:
        """For each path, the labels of the calls that wrote it."""
        found: dict[str, set[str]] = {}
        with self._store():
            for index, change in self._standing():
                found.setdefault(change.path, set()).add(self._log[index].call.label)
        return found

    def offers(self, commands: int | None) -> bool:
        """Whether there are calls to undo, or with None an undo to take back."""
        with self._store():
            return bool(self.calls() if commands else self._undos())

    def revise(self, paths: Sequence[str], commands: int | None) -> Revised:
        """Undo so many calls, or with None redo. The overlay must not be mounted."""
        if commands is None:
            return self._redo(paths)
        if len(calls := self.calls()) < commands:
            raise CakeError(f"the staged changes come from only {plural(len(calls), 'command')}")
        return self.undo_since(calls[-commands].time, paths=paths)

    def undo_since(
        self, since: int, caller: str | None = None, paths: Sequence[str] = ()
    ) -> Revised:
        """The overlay must not be mounted. With `caller`, only what is surely theirs goes."""
        labels = [call.label for call in self.calls(caller, since)] or [""]
        label = labels[0] + (f" and {len(labels) - 1:,} more" if labels[1:] else "")
        with self._store() as store:
            self._record(store)
            chosen = [
                (index, change)
                for index, change in self._standing()
                if self._log[index].call.time >= since
                and caller in (None, self._log[index].call.caller)
            ]
            doubtful = {c.path for index, c in chosen if caller and self._log[index].shared}
            return self._reverse(store, "undo", label, _at(chosen, paths), doubtful)

    def _redo(self, paths: Sequence[str]) -> Revised:
        with self._store() as store:
            self._record(store)
            for index, left in self._undos():
                chosen = [(index, c) for c in self._log[index].changes if c.path in left]
                if under([change for _, change in chosen], paths):
                    label = self._log[index].call.label
                    return self._reverse(store, "redo", label, _at(chosen, paths), ())
        raise CakeError(f"there is no undo to take back{' for those paths' if paths else ''}")

    def close(self) -> None:
        with self._lock:
            if self._scanned and not self._staging.ephemeral:
                self.record(None)  # What background processes wrote last.
            if self._inotify:
                self._inotify.close()

    @contextmanager
    def _store(self) -> Iterator[Store]:
        with self._lock, explained("use the steps of the staged changes"):
            if self._failure:
                raise CakeError(f"this run's commands could not be recorded: {self._failure}")
            if not self._loaded:
                self._load()
            with Store(self.folder) as store:
                yield store

    def _listen(self) -> None:
        if self._inotify and self._heard is not None:
            news = self._inotify.heard()
            deep = {path: True for path, whole in self._heard.items() if whole}
            self._heard = None if news is None else self._heard | news | deep

    def _load(self) -> None:
        # A damaged record ends the log, and the next scan finds whatever it held.
        with suppress(records.Damaged):
            while fields := records.read_record(self.folder / f"{len(self._log):08}"):
                call, changes = StagedCall(*fields["call"]), load_changes(fields["changes"])
                self._follow(StagedRecord(**fields)._replace(call=call, changes=changes))
        self._loaded = True

    def _follow(self, record: StagedRecord) -> None:
        self._log.append(record)
        self._upper.follow(record.changes)

    def _append(self, record: StagedRecord) -> None:
        plain = {"call": tuple(record.call), "changes": dump_changes(record.changes)}
        folder, number = private_dir(self.folder), len(self._log)
        (folder / f"{number + 1:08}").unlink(missing_ok=True)
        records.write_cache(folder / f"{number:08}", record._asdict() | plain)
        self._follow(record)

    def _record(
        self, store: Store, call: StagedCall | None = None, shared: bool = False
    ) -> list[Change]:
        first, self._scanned = not self._scanned, True
        if first:
            self._inotify = Inotify()
        self._listen()
        heard, self._heard = self._heard, {}
        if heard is not None and not _upper_writes_are_heard():
            heard = dict.fromkeys(self._upper.maybe_rewritten(), False) | heard
        changes = self._upper.scan(store, heard, self._inotify.watch if self._inotify else None)
        if not changes:
            return []
        seen = [] if first else self._seen(store, changes)
        self._append(
            StagedRecord(
                "found" if first else "written",
                call or StagedCall("", "", "", time.time_ns()),
                changes,
                exceed_noise(store, self._staging.roots, seen),
                _host_stamps(store, changes),
                shared,
            )
        )
        return seen

    def _seen(self, store: Store, changes: list[Change]) -> list[Change]:
        pairs = self._upper.as_seen(store.disk, changes)
        return sorted(change for change in pairs if not store.same(change.old, change.new))

    def _change_set(self, store: Store, seen: list[Change]) -> ChangeSet:
        staged = {path: restorable(entry) for path, entry in self._upper.entries.items()}
        view = View(store, EMPTY, staged)
        return ChangeSet(self._session_id, "staged", self._staging.roots, seen, view)

    def _undone(self) -> dict[LogPlace, int]:
        """For each write that is taken back, the index of the undo that took it."""
        undone: dict[LogPlace, int] = {}
        for index, record in enumerate(self._log):
            for place in record.places:
                if record.kind == "undo":
                    undone[place] = index
                else:
                    del undone[place]
        return undone

    def _standing(self) -> list[tuple[int, Change]]:
        undone = self._undone()
        return [
            (index, change)
            for index, record in enumerate(self._log)
            for change in record.changes
            if record.kind == "written" and (index, change.path) not in undone
        ]

    def _undos(self) -> list[tuple[int, set[str]]]:
        """Newest first, each with the paths that have not come back."""
        left: dict[int, set[str]] = {}
        for (_, path), index in self._undone().items():
            left.setdefault(index, set()).add(path)
        return sorted(left.items(), reverse=True)

    def _reverse(
        self,
        store: Store,
        action: Literal["undo", "redo"],
        label: str,
        chosen: list[tuple[int, Change]],
        doubtful: Collection[str],
    ) -> Revised:
        now, left = self._upper.entries, set(doubtful)
        targets: dict[str, Entry | None] = {}
        for index, (path, old, new) in reversed(chosen):
            hosts = self._log[index].hosts
            # Staged again over a file that the user has saved since, it would hide their work.
            saved = path in hosts and hosts[path] != _stamp(store.disk.entry(path))
            if saved or not same(store, targets.get(path, now.get(path)), new):
                left.add(path)
            targets[path] = old
        left |= {path for path, old in targets.items() if old and not store.intact(old)}
        targets = {path: old for path, old in targets.items() if path not in left}
        left |= self._make_consistent(targets)
        changes = sorted(Change(path, now.get(path), new) for path, new in targets.items())
        seen = self._seen(store, changes)
        roots, done = self._staging.roots, self._change_set(store, seen)
        skipped = sorted({roots.shown(roots.git_dir(path) or path) for path in left})
        revised = Revised(
            RevisionAttempt(action, self._session_id, label),
            count_changes(done),
            paths=path_statuses(done),
            left=note_about("conflict", skipped),
        )
        places = {(index, change.path) for index, change in chosen if change.path in targets}
        if action == "redo":
            undone = self._undone().items()
            places = {place for place, index in undone if (index, place[1]) in places}
        if places:
            (self._staging.folder / overlay.UNDONE_MARK).touch()
            self._upper.write(store, [c for c in changes if not same(store, c.old, c.new)])
            call, hosts = StagedCall("", "", label, time.time_ns()), _host_stamps(store, changes)
            self._append(StagedRecord(action, call, changes, True, hosts, places=frozenset(places)))
            self._record(store)  # So that its own writes are not heard as a call's.
        return revised

    def _make_consistent(self, targets: dict[str, Entry | None]) -> set[str]:
        """Drop folders that are still in use, and what would lack its folder. Returns the loss."""
        now, left = self._upper.entries, set()
        for path in sorted(targets, reverse=True):
            in_use = any(targets.get(child, True) for child in self._upper.inside(path))
            if in_use and not is_dir(targets[path]):
                target = targets.pop(path)
                # A folder that only merges with the host's changes nothing by staying.
                if hides(target) or hides(now.get(path)):
                    left.add(path)
        for path in sorted(targets.keys() - self._staging.lowers):
            if targets[path] and not is_dir(targets.get(parent(path), now.get(parent(path)))):
                del targets[path]
                left.add(path)
        return left


def revise_staged(
    sessions: Sequence[SessionChanges], paths: Sequence[str], commands: int | None
) -> Revised | None:
    """Undo `commands` calls, or with None redo, if the latest session has staged calls for it."""
    if not sessions or not (staging := sessions[0].offered_overlay()) or staging.ephemeral:
        return None
    session = sessions[0]
    with closing(StagedCalls(session.id, staging)) as calls:
        if not calls.offers(commands):
            return None
    if not session.lock.acquire():
        raise CakeError(
            f"session {session.id[:8]} is still open in another cake; use /undo or /redo there"
        )
    try:
        with closing(StagedCalls(session.id, staging)) as calls:
            return calls.revise(paths, commands)
    finally:
        session.lock.release()


def _at(chosen: list[tuple[int, Change]], paths: Sequence[str]) -> list[tuple[int, Change]]:
    """The changes at or below `paths`, and those that bring back the folders above them."""
    if not paths:
        return chosen
    changes = [change for _, change in chosen]
    above = {folder for path in paths for folder in ancestors(path)}
    for path, old, new in changes:
        if path in above and (hides(old) or hides(new)):
            raise CakeError(f"{path} was removed or replaced as a whole; name that folder")
    if missing := [path for path in paths if not under(changes, [path])]:
        raise CakeError(f"nothing was done: there is no change at {some(missing)}")
    wanted = {change.path for change in under(changes, paths)} | above
    return [(index, change) for index, change in chosen if change.path in wanted]


def _stamp(entry: Entry | None) -> tuple[int, ...] | None:
    return entry.stamp if entry and not is_dir(entry) else None


def _host_stamps(store: Store, changes: list[Change]) -> dict[str, tuple[int, ...] | None]:
    return {path: _stamp(store.disk.entry(path)) for path, _, new in changes if new is None}


@cache
def _upper_writes_are_heard() -> bool:
    """Before Linux 6.5, a write into an open file is not reported on the upper layer."""
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 5)
