"""Looks for a reason to think that the running command made a write, and not the user beside it.

None of this is proof. Each reason would be a rare coincidence if the write were the user's.
"""

import os
import re
from collections import Counter, deque
from collections.abc import Sequence
from fnmatch import translate
from typing import Literal, NamedTuple

from cake.core.changes.changeset import ChangeSet
from cake.core.changes.ignored import Ignored
from cake.core.changes.known_tree import WritingCall
from cake.core.changes.roots import Roots
from cake.core.changes.store.snapshot import View
from cake.core.changes.usage import Activity, UsageSample
from cake.core.entries import Change, ancestors, basename, is_dir, is_file, parent

YOUNG_NS = 50 * 10**6
"""A command that is this young is about its business, whatever it writes."""
ROUTINE_NS = 500 * 10**6
"""Writes of one kind that go on for this long explain the sandbox's activity."""
MEMORY_NS = 3 * 10**9
SERIES = 3
"""After this many writes of one kind, the next belongs with them."""
BURST = 10
PAGE_BYTES = 4096

_WORD = re.compile(r"[^\s'\"`;|&<>(){}=,:]+")
_REMOVES = re.compile(r"\b(rm|rmdir|rmtree|mv|unlink|remove|rename|delete|truncate)\b")
_LOCK_FILE = re.compile(r".*[.-]lock(\.json|\.yaml|b)?|go\.sum")

Operation = Literal["created", "removed", "replaced", "rewritten"]
WriteKind = tuple[Operation, str]
"""With a path, a folder and a slash, or a star and a suffix."""


class Window(NamedTuple):
    """The time around a write. The samples are None where the sandbox cannot be measured."""

    start: int
    then: UsageSample | None
    now: UsageSample | None

    @property
    def activities(self) -> set[Activity]:
        return self.now.activities_since(self.then) if self.then and self.now else set()

    @property
    def dirtied(self) -> int | None:
        return self.now.dirtied_since(self.then) if self.then and self.now else None

    def may_show(self, *activities: Activity) -> bool:
        return not (self.then and self.now) or not self.activities.isdisjoint(activities)


class _Series(NamedTuple):
    first: int
    last: int
    length: int


class CommandEvidence:
    """What one command has been seen to do so far."""

    def __init__(self, call: WritingCall, roots: Roots) -> None:
        self._began, self._roots, self._command = call.time, roots, call.command or ""
        self._words: Counter[str] | None = None
        self._patterns: re.Pattern[str] | None = None
        self._series: dict[WriteKind, _Series] = {}
        self._writes: Counter[str] = Counter()
        self._folders: set[str] = set()
        self._unrelated: deque[tuple[int, set[Activity]]] = deque(maxlen=200)

    def note_unrelated(self, window: Window) -> None:
        """Activity that comes without a new kind of write says nothing about the next one."""
        if window.start > self._began + YOUNG_NS:
            self._unrelated.append((window.start, window.activities))

    def own(self, known: View, changes: Sequence[Change], window: Window) -> set[str]:
        """The paths of those `changes` that there is a reason to take for the command's."""
        if window.start < self._began + YOUNG_NS:
            found = list(changes)
        else:
            if any(self._is_routine(change, window.start) for change in changes):
                self.note_unrelated(window)
            found = list(changes) if self._is_unusual(window) else self._fit(known, changes, window)
        for change in found:
            self._learn(change, window.start)
        return {change.path for change in found}

    def keeps_writing(self, path: str) -> bool:
        return self._writes[path] >= SERIES

    def _is_unusual(self, window: Window) -> bool:
        """Whether the sandbox did something just then that it has not been doing all along."""
        recent = (did for when, did in tuple(self._unrelated) if when > window.start - MEMORY_NS)
        usual = Counter(activity for did in recent for activity in did)
        return any(usual[activity] < 2 for activity in window.activities)

    def _fit(self, known: View, changes: Sequence[Change], window: Window) -> list[Change]:
        """Those that fit the command's words, its earlier writes, or the amount that it wrote."""
        has_written = window.may_show("wrote", "dirtied")
        may_remove = window.may_show("spawned") or bool(_REMOVES.search(self._command))
        filled = Counter(kind for c in changes if is_file(c.new) for kind in self._kinds(c)[1:])
        dirtied = window.dirtied
        ignored = Ignored(ChangeSet("", "direct", self._roots, [], known))

        def is_burst(count: int) -> bool:
            return count >= BURST and (dirtied is None or dirtied >= count * PAGE_BYTES // 2)

        def fits(change: Change) -> bool:
            if not self._folders.isdisjoint(ancestors(change.path)):
                return True
            has_content = is_file(change.new) and change.new.size > 0
            if has_content and not has_written:
                return False
            kinds = self._kinds(change)
            return (
                any(self._continues(kind, window.start) for kind in kinds)
                or (has_content and any(is_burst(filled[kind]) for kind in kinds))
                or ((has_content or may_remove) and self._is_named(change.path))
                or (has_content and bool(_LOCK_FILE.fullmatch(basename(change.path))))
                or (window.may_show("dirtied") and ignored.place_of(change) is not None)
            )

        found = list(filter(fits, changes))
        above = {folder for change in found for folder in ancestors(change.path)}
        return found + [c for c in changes if c.is_folder and c.path in above]

    def _is_named(self, path: str) -> bool:
        """A name in the command accounts for one write, or the user's next save would pass too."""
        if self._words is None:
            self._words = Counter(map(os.path.normpath, _WORD.findall(self._command)))
            globs = [translate(word) for word in self._words if re.fullmatch(r".*\*.*\w", word)]
            self._patterns = re.compile("|".join(globs[:100])) if globs else None
        shown = self._roots.shown(path)
        names = {path, shown, basename(path), *ancestors(shown)}
        times = sum(self._words[name] for name in names)
        return times + bool(self._patterns and self._patterns.match(shown)) > self._writes[path]

    def _kinds(self, change: Change) -> list[WriteKind]:
        path, old, new = change
        operation: Operation = "removed" if not new else "created" if not old else "replaced"
        if old and new and old.inode == new.inode:
            operation = "rewritten"
        names = [path, f"*{os.path.splitext(path)[1]}"]
        names += [] if parent(path) == self._roots.workspace else [f"{parent(path)}/"]
        return [(operation, name) for name in names]

    def _continues(self, kind: WriteKind, time: int) -> bool:
        series = self._series.get(kind)
        return series is not None and series.length >= SERIES and time < series.last + MEMORY_NS

    def _is_routine(self, change: Change, time: int) -> bool:
        return self.keeps_writing(change.path) or any(
            self._continues(kind, time) and time > self._series[kind].first + ROUTINE_NS
            for kind in self._kinds(change)
        )

    def _learn(self, change: Change, time: int) -> None:
        if self._roots.git_dir(change.path):
            return
        if is_dir(change.new) and not change.old:
            self._folders.add(change.path)
        # One file that is written again and again says nothing of the files like it.
        for kind in self._kinds(change)[: 1 if self._writes[change.path] else None]:
            series = self._series.get(kind)
            if series is None or time > series.last + MEMORY_NS:
                series = _Series(time, time, 0)
            self._series[kind] = _Series(series.first, time, series.length + 1)
        self._writes[change.path] += 1
