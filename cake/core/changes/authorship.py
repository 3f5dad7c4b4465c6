"""Says who made a write, from what the sandbox was doing at that moment.

The kernel reports what was written, not by whom. A write is someone else's only on evidence, and
evidence that a command could dodge clears nothing but a save. It is the run's only on evidence too.
"""

import os
import re
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from cake.core.changes import watch
from cake.core.changes.evidence import CommandEvidence, Window
from cake.core.changes.git.authors import GitAuthors
from cake.core.changes.known_tree import WritingCall
from cake.core.changes.peers import Peers
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Store
from cake.core.changes.store.snapshot import View
from cake.core.changes.store.steps import Author
from cake.core.changes.store.writers import open_for_writing
from cake.core.changes.usage import UsageSample, counts_dirty_pages
from cake.core.entries import (
    CLOCK_TICK_NS,
    Change,
    ancestors,
    basename,
    is_dir,
    is_file,
    parent,
    within,
)
from cake.core.procfs import written_files

CLEAN_AFTER_NS = 120 * 10**9
"""The kernel writes a dirty page out after about half a minute."""
SAVE_NS = 10**9
"""The longest that an editor is taken to need between the parts of one save."""
HOLDERS_NS = 2 * 10**9
_EDITORS_FILE = re.compile(r".*(~|\.sw[a-px]|\.kate-swp|___jb_\w+)|\.#.*|#.*#|4913|\.cake-\w+-\d+")


class Writers(Protocol):
    """What a sandbox tells of its processes."""

    @property
    def lingers(self) -> bool: ...

    @property
    def top_pid(self) -> int | None: ...

    @property
    def read_only_mounts(self) -> Sequence[os.PathLike[str]]: ...

    def wrote_for_git(self, path: str, ctime: int | None) -> bool: ...


class WriteMoment(NamedTuple):
    """What could write when an event happened."""

    calls: tuple[WritingCall, ...] = ()
    lingers: bool = False
    usage: Mapping[int, UsageSample] = {}
    """Of each sandbox in the project by its top process, from before the event."""
    earlier: Mapping[int, UsageSample] = {}
    """The sample before that one."""
    time: int = 0
    """When this moment began."""

    @property
    def could_write(self) -> bool:
        return bool(self.calls) or self.lingers


@dataclass(slots=True)
class Heard:
    """The events on one path since it was last looked at."""

    moment: WriteMoment
    mask: int = 0
    is_fresh: bool = False
    """The file was created, here or under the name that it was renamed from."""
    is_open: bool = False
    source: str | None = None
    is_mixed: bool = False
    """Heard both while the run could write and while it could not, or after a long gap."""
    until: int = 0
    """When the last event was heard."""


def author_of_both(one: Author | None, other: Author) -> Author:
    """The author of two writes that were not seen apart."""
    return other if one in (None, other) else "uncertain"


class Authorship:
    def __init__(self, roots: Roots, peers: Peers, git: GitAuthors) -> None:
        self.sandbox: Writers | None = None
        self.replaced: set[str] = set()
        """Replacing a file takes its read-only mount away until the next call."""
        self._roots, self._peers, self._git = roots, peers, git
        self._peer_sandboxes: list[int] = []
        self._counting: dict[int, bool] = {}
        self._holders: dict[str, tuple[int, set[int]]] = {}
        self._proven: set[str] = set()
        """The paths in this batch that are known to be the run's, and need no further evidence."""
        self._made_by_others: dict[str, int] = {}
        self._others_wrote = 0
        self._evidence = WeakKeyDictionary[WritingCall, CommandEvidence]()
        self._latest: list[CommandEvidence] = []
        self._samples: deque[tuple[int, Mapping[int, UsageSample]]] = deque(maxlen=1000)

    @property
    def top_pid(self) -> int | None:
        return self.sandbox.top_pid if self.sandbox else None

    def attribute(
        self, known: View, batch: Sequence[tuple[Change, Heard]], usage: Mapping[int, UsageSample]
    ) -> dict[str, Author]:
        """`usage` was sampled after the new content was read."""
        self._peers.listen()
        self._peer_sandboxes = self._peers.sandboxes()
        self._proven.clear()
        samples = [*self._samples.copy(), (0, usage)]
        times = [began for began, _ in samples[:-1]]

        def closing(pair: tuple[Change, Heard]) -> int:
            """After a burst the looks lag, and by then the sandbox has done much else."""
            (_, _, new), heard = pair
            return bisect_left(times, max(heard.until, new.ctime + CLOCK_TICK_NS if new else 0))

        authors: dict[str, Author] = {}
        for place, group in groupby(sorted(batch, key=closing), closing):
            authors |= self._attribute_together(known, list(group), samples[place][1] or usage)
        return authors

    def _attribute_together(
        self, known: View, batch: Sequence[tuple[Change, Heard]], usage: Mapping[int, UsageSample]
    ) -> dict[str, Author]:
        authors = {c.path: self._author(known.store, c, heard, usage) for c, heard in batch}
        self._require_evidence(known, batch, authors, usage)
        for change, heard in batch:
            if authors[change.path] == "other" and heard.moment.could_write and change.new:
                self._others_wrote = max(self._others_wrote, change.new.ctime)
                if not change.old:
                    self._made_by_others[change.path] = change.new.ctime
        for change, heard in batch:
            # Either half of a rename may fit the command by chance.
            if {authors[change.path], authors.get(heard.source or "")} == {"run", "uncertain"}:
                authors[change.path] = authors[heard.source or ""] = "uncertain"
        if self._others_wrote:
            self._complete_saves(batch, authors, usage)
        return authors

    def note_sample(self, began: int, usage: Mapping[int, UsageSample]) -> None:
        self._samples.append((began, usage))

    def note_quiet(self, moment: WriteMoment, usage: Mapping[int, UsageSample]) -> None:
        """Nothing was written from the start of `moment` until `usage` was sampled."""
        for evidence in self._commands_at(moment):
            evidence.note_unrelated(self._window(moment, usage))

    def _commands_at(self, moment: WriteMoment) -> list[CommandEvidence]:
        """Empty beside a hook or a tool, of which nothing is known."""
        if not moment.calls:
            return self._latest if moment.lingers else []
        if any(call.command is None and not call.files for call in moment.calls):
            return []
        commands = [call for call in moment.calls if call.command is not None]
        for call in commands:
            if call not in self._evidence:
                self._evidence[call] = CommandEvidence(call, self._roots)
        found = [self._evidence[call] for call in commands]
        self._latest = found or self._latest
        return found

    def _window(self, moment: WriteMoment, usage: Mapping[int, UsageSample]) -> Window:
        top = self.top_pid or 0
        return Window(moment.time, moment.usage.get(top), usage.get(top))

    def _require_evidence(
        self,
        known: View,
        batch: Sequence[tuple[Change, Heard]],
        authors: dict[str, Author],
        usage: Mapping[int, UsageSample],
    ) -> None:
        """That a command was running does not make a write its own."""
        for moment, group in groupby(batch, lambda pair: pair[1].moment):
            if not (commands := self._commands_at(moment)):
                continue
            heard = {change: events for change, events in group if authors[change.path] == "run"}
            changes = list(heard)
            window, own = self._window(moment, usage), set(self._proven)
            own.update(*(evidence.own(known, changes, window) for evidence in commands))
            if not (doubted := [change for change in changes if change.path not in own]):
                continue
            checkouts = self._git.checkouts_between(window.start / 1e9, time.time())
            for change in doubted:
                if _is_about_to_be_filled(change, window.now):
                    continue
                if self._is_more_than_written(known.store, change, heard[change], window):
                    authors[change.path] = "other"
                elif checkouts.isdisjoint(ancestors(change.path)):
                    authors[change.path] = "uncertain"

    def _is_more_than_written(
        self, store: Store, change: Change, heard: Heard, window: Window
    ) -> bool:
        """Whether more text arrived than the sandbox wrote in all. Binary files may be mapped."""
        (path, old, new), (_, then, now) = change, window
        if not (then and now and is_file(new)) or window.dirtied is None:
            return False
        if heard.is_open or not heard.mask & watch.MODIFY or self._roots.is_control(path):
            return False
        is_same_file = old is not None and old.inode == new.inode
        added = new.size if heard.is_fresh else new.size - old.size if old and is_same_file else 0
        return (
            added > now.written - then.written
            and isinstance(new.ref, bytes)
            and b"\0" not in new.ref
            # `cp` fills a file without a write where there are reflinks.
            and ("spawned" not in window.activities or self._counts(store, path))
        )

    def is_held_outside(self, path: str) -> bool:
        return bool(self._holders.get(path, (0, set()))[1])

    def _author(
        self, store: Store, change: Change, heard: Heard, usage: Mapping[int, UsageSample]
    ) -> Author:
        path, moment = change.path, heard.moment
        ctime = change.new.ctime if change.new else None
        if self.sandbox and self.sandbox.wrote_for_git(path, ctime):
            self._proven.add(path)
            return "run"
        if files := {file for call in moment.calls for file in call.files}:
            if any(within(file, path) for file in files):
                self._proven.add(path)
                return "run"
            if not moment.lingers and all(call.files for call in moment.calls):
                return "other"
        if (
            self._peers.wrote(path, change.new)
            or not moment.could_write
            or self._is_read_only(path)
        ):
            return "other"
        _, then, now = self._window(moment, usage)
        dirtied = None
        if then and now and not heard.is_mixed:
            if now.is_idle_since(then):
                return "other"
            dirtied = now.dirtied_since(then)
            if dirtied == 0 and self._is_others_save(store, change, heard, then, now):
                return "other"
        holders = self._holders_of(path, now) if heard.is_open and now else set()
        if now and holders and holders <= now.cpu.keys():
            self._proven.add(path)
            return "run"
        if now and holders and holders.isdisjoint(now.cpu) and self._is_only_theirs(change, heard):
            return "other"
        is_shared = self.is_held_outside(path) or path in self.replaced
        if heard.is_mixed or is_shared or self._may_be_peers(store, change, heard, usage):
            return "uncertain"
        # A job that writes its result and ends takes its counts with it.
        has_ended = then and now and dirtied is None and "spawned" in now.activities_since(then)
        if moment.calls or has_ended:
            return "run"
        # Beside a background process the user is usually at work, so this takes evidence.
        return (
            "run" if dirtied and is_file(change.new) and dirtied >= change.new.size else "uncertain"
        )

    def _may_be_peers(
        self, store: Store, change: Change, heard: Heard, usage: Mapping[int, UsageSample]
    ) -> bool:
        """Whether another session's sandbox may have made the write."""
        moment = heard.moment
        if not self.top_pid or any(call.command is None for call in moment.calls):
            return False  # Nothing was sampled.
        for pid in {*moment.usage, *self._peer_sandboxes} - {self.top_pid}:
            then, now = moment.usage.get(pid), usage.get(pid)
            if not (then and now):
                return True  # It began or ended meanwhile, or could not be counted.
            if now.is_idle_since(then):
                continue
            # Only new content is sure to dirty a page: `touch`, `rm` and `mv` need not.
            is_filled = heard.is_fresh and is_file(change.new) and change.new.size > 0
            if now.dirtied_since(then) != 0 or not (is_filled and self._counts(store, change.path)):
                return True
        return False

    def _is_read_only(self, path: str) -> bool:
        for mount in map(os.fspath, self.sandbox.read_only_mounts if self.sandbox else ()):
            if within(path, mount) and mount not in self.replaced:
                if path == mount:
                    self.replaced.add(path)
                return True
        return False

    def _is_others_save(
        self, store: Store, change: Change, heard: Heard, then: UsageSample, now: UsageSample
    ) -> bool:
        """Whether content arrived that a sandbox which dirtied no page cannot have written."""
        path, old, new = change
        if not (is_file(new) and heard.mask & watch.MODIFY) or heard.is_open:
            return False
        # A hole dirties no page, and neither does shortening a file.
        start = store.start_of(new)
        if (
            self._roots.is_control(path)
            or not start.strip(b"\0")
            or new.mtime < then.time - SAVE_NS
        ):
            return False
        if not self._counts(store, path):
            return False
        if heard.is_fresh:
            return True
        if not is_file(old) or old.inode != new.inode or not old.ref:
            return False
        if new.size <= old.size and store.start_of(old).startswith(start):
            return False
        # Writing to a page that is dirty already shows only in the bytes written.
        if now.written - then.written < max(1, new.size - old.size):
            return True
        earlier = next((u for u in heard.moment.earlier.values() if u.cpu.keys() & now.cpu), None)
        is_settled = earlier is not None and now.dirtied_since(earlier) == 0
        return is_settled and old.ctime < then.time - CLEAN_AFTER_NS

    def _is_only_theirs(self, change: Change, heard: Heard) -> bool:
        """Nobody closed the file, so whoever wrote still holds it. `truncate(2)` opens nothing."""
        path, old, new = change
        has_grown = is_file(new) and new.size >= max(1, old.size if old else 0)
        is_same_file = not old or (new and (old.mode, old.inode) == (new.mode, new.inode))
        is_plain = has_grown and bool(is_same_file) and not self._roots.is_control(path)
        return is_plain and not heard.mask & watch.CLOSE_WRITE

    def _holders_of(self, path: str, now: UsageSample) -> set[int]:
        """The processes that hold the file open for writing. The search is slow, so it is rare."""
        if inside := {pid for pid in now.cpu if _holds(pid, path)}:
            return inside
        if now.time > self._holders.get(path, (0, set()))[0] + HOLDERS_NS:
            found = {holder.pid for holder in open_for_writing([path]).values()}
            self._holders[path] = now.time, found - now.cpu.keys()
        return self._holders[path][1]

    def _counts(self, store: Store, path: str) -> bool:
        with suppress(OSError):
            folder = store.disk.folder(parent(path))
            if (device := os.fstat(folder).st_dev) not in self._counting:
                self._counting[device] = counts_dirty_pages(folder)
            return self._counting[device]
        return False

    def _complete_saves(
        self,
        batch: Sequence[tuple[Change, Heard]],
        authors: dict[str, Author],
        usage: Mapping[int, UsageSample],
    ) -> None:
        """A save brings folders, backups and renames with it, which alone would prove nothing."""
        saved = {c.path for c, _ in batch if c.new and authors[c.path] == "other"}
        parents = {above for path in saved for above in ancestors(path)}
        for (path, old, new), heard in sorted(batch, key=lambda pair: pair[0].path, reverse=True):
            _, then, now = self._window(heard.moment, usage)
            if authors[path] == "other" or not (then and now) or now.dirtied_since(then) != 0:
                continue
            source = heard.source or ""
            is_draft = self._made_by_others.get(source, 0) > now.time - SAVE_NS
            is_editors = bool(_EDITORS_FILE.fullmatch(basename(path)))
            if self._roots.is_control(path):
                continue
            if is_draft and is_file(new):
                authors.update(dict.fromkeys({path, source} & authors.keys(), "other"))
            elif is_editors and (source in saved or path in self._made_by_others or not old):
                authors[path] = "other" if not source or source in saved else authors[path]
            elif is_dir(new) and not old and path in parents:
                authors[path] = "other"
            elif self._others_wrote > then.time - SAVE_NS and not any(
                evidence.keeps_writing(path) for evidence in self._commands_at(heard.moment)
            ):
                authors[path] = "uncertain"


def _is_about_to_be_filled(change: Change, now: UsageSample | None) -> bool:
    is_empty = is_file(change.new) and not change.new.size
    return is_empty and now is not None and any(_holds(pid, change.path) for pid in now.cpu)


def _holds(pid: int, path: str) -> bool:
    with suppress(OSError):
        file = os.lstat(path)
        return any(os.path.samestat(file, found) for _, found in written_files(pid))
    return False
