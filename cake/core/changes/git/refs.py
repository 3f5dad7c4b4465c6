"""Works out where a repository's refs are to point, and the files and logs that say so."""

import os
import re
from collections.abc import Collection

from cake.core.changes.git import files as gitfiles
from cake.core.changes.git import reflog
from cake.core.changes.git.files import STASH, Refs, is_object_id, new_file
from cake.core.changes.git.timeline import Timeline
from cake.core.changes.store.snapshot import View, compare
from cake.core.entries import Change, Entry, ancestors, is_dir


class RefPlan:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._git_dir = timeline, timeline.git_dir
        self.now = Refs(timeline.live, self._git_dir)
        self.wanted: dict[str, str] = {}
        self.blocked: set[str] = set()
        """Someone else has built on these, so they go no further."""
        for name, moves in timeline.moves().items():
            value = self.now[name]
            for move in moves:
                if value not in (move.old, move.new):
                    break
                value = move.new
            self.wanted[name] = value
            if value != moves[-1].new:
                self.blocked.add(name)
        if stash := self._revised_log(STASH):
            self.wanted[STASH] = os.fsdecode(stash[-1].new)
            self.blocked.discard(STASH)
        elif self._log_of(STASH) in timeline.changes:
            self.wanted[STASH] = ""
            self.blocked.discard(STASH)

    def __getitem__(self, name: str) -> str:
        return self.wanted[name] if name in self.wanted else self.now[name]

    def hold(self, name: str) -> None:
        if self[name] != self.now[name]:
            self.blocked.add(name)
            self.wanted[name] = self.now[name]

    def respect_checkouts(self, heads: Collection[str]) -> None:
        """Nothing moves under someone who has since checked a branch out, or committed on it."""
        timeline = self._timeline
        before, after = Refs(timeline.before, self._git_dir), Refs(timeline.after, self._git_dir)
        for head in heads:
            branch = gitfiles.target_of(self.now[head])
            is_built_on = timeline.backwards and branch and self.now[branch] != after[branch]
            if branch in self.blocked or (is_built_on and self[branch] == self.now[branch]):
                self.hold(head)
            if branch and self[head] == self.now[head] != before[head]:
                self.hold(branch)
        names = {name for name in (*self.now.names(), *self.wanted) if self[name]}
        folders = {folder for name in names for folder in ancestors(name)}
        for name in self.wanted:
            # `topic` and `topic/one` cannot both exist.
            if self[name] and (name in folders or not names.isdisjoint(ancestors(name))):
                self.hold(name)

    def files(self, paths: Collection[str]) -> dict[str, Entry | None]:
        """What ref files are to hold. Each of `paths` gets its own earlier bytes if it can."""
        timeline, git_dir, live = self._timeline, self._git_dir, self._timeline.live
        files = {path: timeline.outcome(path) for path in paths}
        planned = Refs(View(timeline.store, live.snapshot, files), git_dir)
        names = {*self.wanted, *map(timeline.inner, paths), *planned.repacked_in(self.now)}
        dropped = []
        for name in names - {"packed-refs"}:
            if planned[name] == (value := self[name]):
                continue
            path = f"{git_dir}/{name}"
            if value == self.now[name] and (current := live.entry(path)):
                files[path] = current
            elif not value:
                files[path] = None
                dropped.append(name)
            elif is_object_id(value) or gitfiles.target_of(value):
                files[path] = new_file(os.fsencode(value) + b"\n")
        path = f"{git_dir}/packed-refs"
        packed = files.setdefault(path, live.entry(path))
        if packed and (dropped := [name for name in dropped if name in planned.packed]):
            either = b"|".join(re.escape(os.fsencode(name)) for name in dropped)
            text = timeline.store.read(packed, gitfiles.MAX_PACKED_REFS_BYTES) or b""
            files[path] = packed.holding(re.sub(rb"(?m)^\w+ (%s)\n(\^.*\n)?" % either, b"", text))
        return files | self._folders_in_the_way(files)

    def logs(self, paths: Collection[str]) -> dict[str, Entry | None]:
        """What the logs at `paths` are to hold. The log of a ref that goes, goes with it."""
        timeline, files = self._timeline, {}
        for path in paths:
            name = timeline.inner(path).replace("logs/", "", 1)
            current, lines = timeline.live.entry(path), self._revised_log(name)
            if not self.blocked.isdisjoint((name, gitfiles.target_of(self[name]))):
                lines = self._up_to(self._lines(current), gitfiles.commit_of(self, name))
            entry = timeline.outcome(path)
            if self._lines(entry) != lines:
                entry = new_file(reflog.dump(lines), current) if lines else None
            files[path] = entry if self[name] or not lines else None
        gone = (name for name, value in self.wanted.items() if not value and self.now[name])
        files |= dict.fromkeys(map(self._log_of, gone))
        return files | self._folders_in_the_way(files)

    def _revised_log(self, name: str) -> list[reflog.LogLine]:
        timeline, path = self._timeline, self._log_of(name)
        lines = self._lines(timeline.live.entry(path))
        append = not timeline.backwards and name != STASH
        for _, old, new in timeline.changes.get(path, ()):
            lines = reflog.revised(lines, self._lines(old), self._lines(new), append=append)
        return lines

    def _up_to(self, lines: list[reflog.LogLine], commit: str) -> list[reflog.LogLine]:
        places = (n for n in reversed(range(len(lines))) if os.fsdecode(lines[n].new) == commit)
        return lines[: next(places, len(lines)) + 1]

    def _lines(self, entry: Entry | None) -> list[reflog.LogLine]:
        return reflog.read(self._timeline.store, entry)

    def _log_of(self, name: str) -> str:
        return f"{self._git_dir}/{gitfiles.log_of(name)}"

    def _folders_in_the_way(self, files: dict[str, Entry | None]) -> dict[str, Entry | None]:
        """Git leaves the folder of `topic/one` behind, where `topic` may have to go."""
        timeline = self._timeline
        tops = (
            Change(path, current, None)
            for path, entry in files.items()
            if entry and not is_dir(entry) and is_dir(current := timeline.live.entry(path))
        )
        return {c.path: files.get(c.path) for c in compare(timeline.store, tops)}
