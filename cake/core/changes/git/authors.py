"""Says who wrote in a git directory while a command ran.

A write is the run's if the sandbox's git was at work in that repository at that moment. Any other
is taken for the user's git only if it destroys nothing, since a command can keep out of the log.
"""

import math
import os
import re
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

from cake.core.changes.git import files as gitfiles
from cake.core.changes.git import index as gitindex
from cake.core.changes.git import reflog
from cake.core.changes.git.files import STASH, Move, Refs, is_object_id, kind_of
from cake.core.changes.git.objects import is_content
from cake.core.changes.git.scratch import ask_git, scratch_repository
from cake.core.changes.git.trace_log import GitLog, GitProcess
from cake.core.changes.roots import Roots
from cake.core.changes.store.snapshot import EMPTY, View
from cake.core.changes.store.steps import Author, PathWrite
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

TICK_SECONDS = CLOCK_TICK_NS / 1e9
"""How far the clock that stamps files may be behind the one that git reads."""
STALE_SECONDS = 30
"""A git that has logged no end, and began this long before the command, counts as killed."""

_READERS = frozenset(
    {"blame", "cat-file", "check-attr", "check-ignore", "config", "describe", "diff", "diff-files"}
    | {"diff-index", "diff-tree", "for-each-ref", "fsck", "grep", "help", "log", "ls-files"}
    | {"ls-remote", "ls-tree", "merge-base", "name-rev", "rev-list", "rev-parse", "shortlog"}
    | {"show", "show-ref", "status", "upload-pack", "var", "version"}
    # Git logs its command before it writes anything.
    | {""}
    # These only wait for the git commands that they start.
    | {"_run_dashed_", "_run_git_alias_", "_run_shell_alias_"}
)
# These may run for minutes, and touch no checkout and no stash.
_TRANSFERS = frozenset(
    {"fetch", "gc", "index-pack", "maintenance", "pack-objects", "push", "remote-curl", "repack"}
)
_MOVE_NO_REF = frozenset(
    {"add", "apply", "archive", "checkout-index", "clean", "commit-tree", "format-patch", "mv"}
    | {"hash-object", "read-tree", "restore", "rm", "update-index", "write-tree"}
)
_STAGE_NOTHING = frozenset({"branch", "commit-tree", "hash-object", "notes", "tag", "update-ref"})
_WRITE_THE_CHECKOUT = frozenset(
    {"am", "apply", "checkout", "cherry-pick", "clean", "merge", "mv", "rebase", "reset"}
    | {"restore", "revert", "rm", "stash", "switch"}
)
_STASHES_NOTHING = frozenset({"apply", "branch", "clear", "create", "drop", "list", "pop", "show"})
_UNLOGGED = re.compile(
    r"(?s)\benv\b\s*[-=:].*\bgit\b|\bgit\b.*\benv\b\s*[=:]|GIT_TRACE2|(?<!\w)\.git(/\w|;| &)"
    r"|git2|dulwich|isomorphic-git|\b(jj|gix) "
)
"""Signs that a command writes to a repository without the log: `env -i git`, by hand, libgit2."""
_REACH_OTHER_WORKTREES = frozenset({"worktree", "update-ref", "receive-pack", "reflog"})


class GitAuthors:
    def __init__(self, roots: Roots, marks: Path | None = None) -> None:
        self.marks = marks
        """The log of the sandbox's git. Without one, nothing is cleared."""
        self._roots = roots
        self._log = GitLog()
        self._command: str | None = None
        self._began = self._looked = time.time()
        self._new: set[str] = set()
        self._repacked: set[str] = set()
        self._makers: dict[bytes, Author] = {}
        """Of the commits and stash entries that were seen, by their ids."""

    def begin(self, command: str) -> None:
        """Call this as a command starts, so that no earlier one's git is taken for its own."""
        self._log.forget_before(self._looked - 5)
        self._command, self._began, self._new, self._repacked = command, time.time(), set(), set()

    def attribute(self, before: View, writes: Sequence[PathWrite], command: str) -> list[PathWrite]:
        """One batch of writes with their final authors, in the order in which to replay them."""
        roots = self._roots
        inside = [write for write in writes if roots.git_dir(write.change.path)]
        if not inside:
            return list(writes)
        if command != self._command:
            self.begin(command)
            self._began = self._looked
        # Git is sometimes heard a little after it has ended.
        looked = time.time() - 5 * TICK_SECONDS
        if self.marks:
            self._log.read(self.marks)
        before = before.with_on_top({write.change.path: write.change.old for write in inside})
        after = before.with_on_top({write.change.path: write.change.new for write in inside})
        finder = gitfiles.RepositoryFinder(
            roots, lambda path: is_file(before.entry(path)) or is_file(after.entry(path))
        )
        grouped: dict[str, list[PathWrite]] = {}
        for write in inside:
            grouped.setdefault(finder.git_dir(write.change.path), []).append(write)
        judged = [write for write in writes if not roots.git_dir(write.change.path)]
        for git_dir, group in grouped.items():
            judged += self._in_repository(_Batch(git_dir, group, before, after))
        self._looked = looked
        # Git writes packed refs before it removes the files that hide them.
        return sorted(judged, key=lambda write: basename(write.change.path) != "packed-refs")

    def checkouts_between(self, start: float, end: float) -> set[str]:
        """The worktrees whose files the sandbox's git set about changing then, or just before."""
        if self.marks:
            self._log.read(self.marks)
        return {
            process.worktree
            for process in self._log.processes.values()
            if process.command in _WRITE_THE_CHECKOUT and process.worktree
            if any(start - 1 <= span.start <= end and start <= span.end for span in process.spans)
        }

    def _in_repository(self, batch: "_Batch") -> list[PathWrite]:
        git_dir = batch.git_dir
        if not batch.before.entry(f"{git_dir}/objects"):
            self._new.add(git_dir)
        if batch.is_repacking():
            self._repacked.add(git_dir)
        processes = self._processes_in(batch)
        marked = {c.path for c, _ in batch.writes if self._is_marked(batch, c, processes)}
        # The sandbox's git may have been at work on something else.
        makers = {c.path: self._makers_in(batch, c, processes) for c, _ in batch.writes}
        marked -= {path for path, found in makers.items() if found == {"other"}}
        unmarked = [change for change, _ in batch.writes if change.path not in marked]
        is_new = any(within(git_dir, folder) for folder in self._new)
        may_clear = bool(self.marks and not is_new and not _UNLOGGED.search(self._command or ""))
        doubtful = batch.spoilt(unmarked, git_dir in self._repacked)
        rewound = batch.rewound(unmarked)
        own = gitfiles.git_dir_of(batch.before, self._roots.workspace) or ""

        def author_of(change: Change, otherwise: Author) -> Author:
            path = change.path
            owner = batch.worktree_of(path)
            is_elsewhere = owner not in (None, own) and _common(own) == git_dir and not is_new
            if path in marked:
                is_shared = makers[path] - {"run"} or self._hides_another(batch, change, processes)
                return "uncertain" if is_shared else "run"
            # Such a write is never reverted, and would only be named for nothing.
            if gitfiles.is_noise(batch.before.store, self._roots, change):
                return "run"
            if self._roots.is_control(path) and not batch.is_plain_pointer(path):
                return otherwise
            if path in doubtful or (path in rewound and not (is_elsewhere and may_clear)):
                return "uncertain"
            # Such as `info/exclude`, which people and programs write without git.
            if kind_of(batch.inner(path)) == "other" and not (owner or change.is_folder):
                return otherwise
            if may_clear or (is_elsewhere and batch.before.entry(f"{owner}/HEAD")):
                return "other"
            return "uncertain" if otherwise == "run" and self.marks and not is_new else otherwise

        return [PathWrite(change, author_of(change, author)) for change, author in batch.writes]

    def _makers_in(
        self, batch: "_Batch", change: Change, processes: list[tuple[GitProcess, str]]
    ) -> set[Author]:
        """Of each entry that a ref's log gained. Only commits and stash entries can be told."""
        inner = batch.inner(change.path)
        is_stash = inner in (STASH, gitfiles.log_of(STASH))
        found: set[Author] = set()
        for line in reflog.since_renaming(batch.entries_behind(change)) if processes else ():
            if not (is_stash or line.is_commit):
                found.add("run")
                continue
            if line.new not in self._makers:
                recent = (p for p, _ in processes if p.spans[-1].end >= self._looked - 1)
                able = [p for p in recent if (_stashes if is_stash else _commits)(p)]
                self._makers[line.new] = _claim(able)
            found.add(self._makers[line.new])
        return found

    def _hides_another(
        self, batch: "_Batch", change: Change, processes: list[tuple[GitProcess, str]]
    ) -> bool:
        """Whether the ref's log shows that it also moved, unseen, when no git of the run's ran."""
        inner, store = batch.inner(change.path), batch.before.store
        if not gitfiles.holds_refs(inner):
            return False
        log = f"{batch.git_dir}/{gitfiles.log_of(inner)}"
        was, now = (reflog.read(store, view.entry(log)) for view in (batch.before, batch.after))
        spans = [span for process, _ in processes for span in process.spans]
        return any(
            self._looked <= (second := now[place].second) <= time.time()
            and not any(start - 1 <= second <= end for start, end in spans)
            for place in reflog.only_in(now, was)
        )

    def _processes_in(self, batch: "_Batch") -> list[tuple[GitProcess, str]]:
        """Those that may have written, each with its own git directory if that is known."""
        live, found = View(batch.before.store, EMPTY, {}), []
        outermost = self._roots.git_dir(f"{batch.git_dir}/HEAD") or batch.git_dir
        for process in self._log.processes.values():
            if process.command in _READERS or process.spans[-1].end < self._looked - 5:
                continue
            own = ""
            if process.worktree.startswith("/") and "\0" not in process.worktree:
                top = os.path.normpath(process.worktree)
                own = gitfiles.git_dir_of(live, top) or gitfiles.git_dir_of(batch.before, top) or ""
                # A test suite may run git in repositories of its own all the time.
                if not (within(own, outermost) if own else within(top, self._roots.workspace)):
                    continue
            found.append((process, own))
        return found

    def _is_marked(
        self, batch: "_Batch", change: Change, processes: list[tuple[GitProcess, str]]
    ) -> bool:
        if not processes:
            return False
        # A removal leaves its time only on the folder, where a later write may have replaced it.
        around = map(batch.before.store.disk.entry, ancestors(change.path))
        stamped = change.new or next(filter(None, around), None)
        moment = stamped.ctime / 1e9 if stamped else math.inf
        owner = batch.worktree_of(change.path)
        for process, own in processes:
            is_foreign = owner and own and owner != own and batch.git_dir in (own, _common(own))
            if is_foreign and process.command not in _REACH_OTHER_WORKTREES:
                continue
            if process.command in _TRANSFERS and (owner or change.path.endswith(STASH)):
                continue
            if not _can_write(process.command, batch.inner(change.path)):
                continue
            for start, end in process.spans:
                is_stale = end == math.inf and start < self._began - STALE_SECONDS
                if start - TICK_SECONDS <= moment <= end and not is_stale:
                    return True
        return False


class _Batch:
    """What was written in one repository between two looks."""

    def __init__(self, git_dir: str, writes: list[PathWrite], before: View, after: View) -> None:
        self.git_dir, self.writes, self.before = git_dir, writes, before
        self._store = before.store
        # A ref's file can be found gone before the packing that took its place is heard.
        packed = f"{git_dir}/packed-refs"
        self.after = after.with_on_top({packed: self._store.disk.entry(packed)})
        self._checked_out = {
            gitfiles.target_of(gitfiles.loose_ref(before, f"{folder}/HEAD")): folder
            for folder in gitfiles.worktree_folders(self._store, git_dir)
        }

    def inner(self, path: str) -> str:
        return path[len(self.git_dir) + 1 :]

    def entries_behind(self, change: Change) -> list[reflog.LogLine]:
        """The log entries that came with a write to a ref, or to its log."""
        path, store = change.path, self._store
        if (kind := kind_of(inner := self.inner(path))) == "log":
            was, now = (reflog.read(store, side) for side in (change.old, change.new))
            return [now[place] for place in reflog.only_in(now, was)]
        if kind != "ref" or inner == "packed-refs":
            return []
        old, new = (Refs(view, self.git_dir)[inner].encode() for view in (self.before, self.after))
        log = store.disk.entry(f"{self.git_dir}/{gitfiles.log_of(inner)}")
        return reflog.between(reflog.read(store, log), old, new)

    def is_repacking(self) -> bool:
        added = (change.path for change, _ in self.writes if change.new)
        return any(re.fullmatch(r"objects/pack/.*pack.*|gc\.pid", self.inner(p)) for p in added)

    def is_plain_pointer(self, path: str) -> bool:
        """Whether it is the `commondir` that git gives every new worktree."""
        is_named = re.fullmatch(r"worktrees/[^/]+/commondir", self.inner(path))
        return bool(is_named) and gitfiles.loose_ref(self.after, path) == "../.."

    def worktree_of(self, path: str) -> str | None:
        """The git directory of the one worktree that normally writes this file."""
        inner = self.inner(path)
        if (head := gitfiles.head_for(inner)) != "HEAD":
            return parent(f"{self.git_dir}/{head}")
        if inner in ("HEAD", "index", "logs/HEAD"):
            return self.git_dir
        is_written = self.after.entry(path) is not None
        return self._checked_out.get(inner.removeprefix("logs/")) if is_written else None

    def spoilt(self, changes: list[Change], is_repacking: bool) -> set[str]:
        """The paths among `changes` where something was lost, or git would not have written so."""
        if not is_file(self.after.entry(f"{self.git_dir}/HEAD")):
            return {change.path for change in changes}
        found = {change.path for change in changes if self._spoils(change, is_repacking)}
        return found | self._files_of(changes, self._is_irregular)

    def rewound(self, changes: list[Change]) -> set[str]:
        return self._files_of(changes, self._goes_back)

    def _files_of(self, changes: list[Change], test: Callable[[Move], bool]) -> set[str]:
        """The files of the refs whose moves pass the test."""
        git_dir, names = self.git_dir, set()
        if files := [name for c in changes if gitfiles.holds_refs(name := self.inner(c.path))]:
            repacked = Refs(self.before, git_dir).repacked_in(Refs(self.after, git_dir))
            for move in filter(test, gitfiles.moves_in(git_dir, files, self.before, self.after)):
                names |= {move.name, gitfiles.log_of(move.name)}
                names |= {"packed-refs"} if move.name in repacked else set()
        return {f"{git_dir}/{name}" for name in names}

    def _spoils(self, change: Change, is_repacking: bool) -> bool:
        path, old, new = change
        kind = kind_of(inner := self.inner(path))
        if old and new and old.mode != new.mode:
            return old.kind != new.kind or self._store.same_content(old, new)
        if is_dir(old) and not new:
            return inner in ("refs", "refs/heads", "refs/tags", "objects", "objects/pack")
        if not is_file(old) or kind in ("lock", "scratch", "progress"):
            return False
        # `git worktree add` holds this while it works.
        if re.fullmatch(r"worktrees/[^/]+/locked", inner):
            return False
        if kind == "objects":
            # Git never changes an object, and removes one only when it packs or prunes.
            return is_content(inner) and (bool(new) or not is_repacking)
        if kind == "index":
            content = self._store.read(new, gitindex.MAX_INDEX_BYTES) or b""
            return not content.startswith(b"DIRC")
        if kind == "log":
            was, now = (reflog.read(self._store, side) for side in (old, new))
            is_expiry = is_repacking and inner != gitfiles.log_of(STASH)
            return not is_expiry and bool(reflog.only_in(was, now))
        if kind in ("ref", "reftable") and not new:
            return basename(path) == "tables.list"
        return not new or not new.size

    def _is_irregular(self, move: Move) -> bool:
        """Deleted, or written by hand: git adds to a ref's log before it moves the ref."""
        if not is_object_id(move.new):
            return not gitfiles.target_of(move.new)
        log = self._store.disk.entry(f"{self.git_dir}/{gitfiles.log_of(move.name)}")
        lines = reflog.read(self._store, log)
        return bool(lines) and all(line.new != move.new.encode() for line in lines)

    def _goes_back(self, move: Move) -> bool:
        _, name, old, new = move
        if gitfiles.is_head(name) or name == STASH or not (is_object_id(old) and is_object_id(new)):
            return False
        with scratch_repository(self._store, self.git_dir, len(new)) as scratch:
            return not ask_git(scratch, ["rev-list", "-1", new, f"^{old}"])


def _can_write(command: str, inner: str) -> bool:
    kind = kind_of(inner)
    if kind == "index":
        return command not in _STAGE_NOTHING
    if kind not in ("ref", "log", "reftable"):
        return True
    is_branch = gitfiles.is_head(name := inner.removeprefix("logs/")) or "refs/heads/" in name
    return command not in _MOVE_NO_REF and not (command == "tag" and is_branch)


def _commits(process: GitProcess) -> bool:
    is_merge = process.command == "merge" and "--continue" in process.arguments
    return is_merge or process.command == "commit"


def _stashes(process: GitProcess) -> bool:
    action = next((after for word, after in pairwise(process.arguments) if word == "stash"), "")
    return process.command == "stash" and action not in _STASHES_NOTHING


def _claim(able: list[GitProcess]) -> Author:
    """Each of these makes one entry, so with one too many, any of them may be the user's."""
    for process in able:
        if not (process.has_logged or process.has_failed):
            process.has_logged = True
            return "run"
    return "uncertain" if able else "other"


def _common(git_dir: str) -> str:
    return parent(parent(git_dir)) if basename(parent(git_dir)) == "worktrees" else git_dir
