"""Says who wrote in a git directory while a command ran.

A write is the run's if the sandbox's git was at work in that repository at that moment. Any other
is taken for the user's git only if it destroys nothing, since a command can keep out of the log.
"""

import math
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from cake.core.changes.git import files as gitfiles
from cake.core.changes.git import index as gitindex
from cake.core.changes.git import reflog
from cake.core.changes.git.files import STASH, Move, Refs, is_object_id, kind_of
from cake.core.changes.git.marks import GitLog, GitProcess
from cake.core.changes.git.objects import is_content
from cake.core.changes.git.scratch import ask_git, scratch_repository
from cake.core.changes.roots import Roots
from cake.core.changes.store.snapshot import EMPTY, View
from cake.core.changes.store.steps import Author, PathWrite
from cake.core.entries import Change, basename, is_file, parent, within

TICK_SECONDS = 0.01
"""How far the clock that stamps files may be behind the one that git reads."""

_READERS = frozenset(
    {"blame", "cat-file", "check-attr", "check-ignore", "config", "describe", "diff", "diff-files"}
    | {"diff-index", "diff-tree", "for-each-ref", "fsck", "grep", "help", "log", "ls-files"}
    | {"ls-remote", "ls-tree", "merge-base", "name-rev", "rev-list", "rev-parse", "shortlog"}
    | {"show", "show-ref", "status", "upload-pack", "var", "version"}
    # These only wait for the git commands that they start.
    | {"_run_dashed_", "_run_git_alias_", "_run_shell_alias_"}
)
_REACH_OTHER_WORKTREES = frozenset({"worktree", "update-ref", "receive-pack", "reflog", "gc"})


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

    def begin(self, command: str) -> None:
        """Call this as a command starts, so that no earlier one's git is taken for its own."""
        self._log.forget_before(self._looked - 1)
        self._command, self._began, self._new, self._repacked = command, time.time(), set(), set()

    def judge(self, before: View, writes: Sequence[PathWrite], command: str) -> list[PathWrite]:
        """One batch of writes with their final authors, in the order in which to replay them."""
        roots = self._roots
        inside = [write for write in writes if roots.git_dir(write.change.path)]
        if not inside:
            return list(writes)
        if command != self._command:
            self.begin(command)
            self._began = self._looked
        if self.marks:
            self._log.read(self.marks)
        before = before.under({write.change.path: write.change.old for write in inside})
        after = before.under({write.change.path: write.change.new for write in inside})
        finder = gitfiles.RepositoryFinder(
            roots, lambda path: is_file(before.entry(path)) or is_file(after.entry(path))
        )
        grouped: dict[str, list[PathWrite]] = {}
        for write in inside:
            grouped.setdefault(finder.git_dir(write.change.path), []).append(write)
        judged = [write for write in writes if not roots.git_dir(write.change.path)]
        for git_dir, group in grouped.items():
            judged += self._in_repository(_Batch(git_dir, group, before, after))
        # Git is sometimes heard a little after it has ended.
        self._looked = time.time() - 5 * TICK_SECONDS
        # Git writes packed refs before it removes the files that hide them.
        return sorted(judged, key=lambda write: basename(write.change.path) != "packed-refs")

    def _in_repository(self, batch: "_Batch") -> list[PathWrite]:
        git_dir = batch.git_dir
        if not batch.before.entry(f"{git_dir}/objects"):
            self._new.add(git_dir)
        if batch.is_repacking():
            self._repacked.add(git_dir)
        processes = self._processes_in(batch)
        authors: dict[str, Author] = {}
        for change, _ in batch.writes:
            if self._is_marked(batch, change, processes):
                authors[change.path] = "run"
        unmarked = [w for w in batch.writes if w.change.path not in authors]
        doubtful = batch.destructive([w.change for w in unmarked], git_dir in self._repacked)
        is_new = any(within(git_dir, folder) for folder in self._new)
        may_clear = bool(unmarked and self.marks and not is_new and self._log_is_complete())
        for change, author in unmarked:
            if self._roots.is_control(change.path) and not batch.is_plain_pointer(change.path):
                continue
            if change.path in doubtful:
                authors[change.path] = "uncertain"
            elif may_clear:
                authors[change.path] = "other"
            elif author == "run" and self.marks and not is_new:
                authors[change.path] = "uncertain"
        return [w._replace(author=authors.get(w.change.path, w.author)) for w in batch.writes]

    def _log_is_complete(self) -> bool:
        """False for a command that speaks of git more often than the log does: `env -i git`."""
        command = self._command or ""
        named = len(re.findall(r"(?<![\w.-])git(?=\s)", command))
        ran = sum(
            not process.is_child and process.spans[0].start >= self._began
            for process in self._log.processes.values()
        )
        return named <= ran and not re.search(r"\.git\b|git2|dulwich|GIT_TRACE2", command)

    def _processes_in(self, batch: "_Batch") -> list[tuple[GitProcess, str]]:
        """Those that may have written, each with its own git directory if that is known."""
        live, found = View(batch.before.store, EMPTY, {}), []
        outermost = self._roots.git_dir(f"{batch.git_dir}/HEAD") or batch.git_dir
        for process in self._log.processes.values():
            if process.command in _READERS or process.spans[-1].end < self._looked - 1:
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
        # A removal leaves no time.
        first, last = (change.new.ctime / 1e9,) * 2 if change.new else (self._looked, math.inf)
        owner = batch.worktree_of(change.path)
        for process, own in processes:
            is_foreign = owner and own and owner != own and batch.git_dir in (own, _common(own))
            if is_foreign and process.command not in _REACH_OTHER_WORKTREES:
                continue
            for start, end in process.spans:
                # A git that was killed with an earlier command has logged no end.
                is_stale = end == math.inf and start < self._began
                if start - TICK_SECONDS <= last and first <= end and not is_stale:
                    return True
        return False


class _Batch:
    """What was written in one repository between two looks."""

    def __init__(self, git_dir: str, writes: list[PathWrite], before: View, after: View) -> None:
        self.git_dir, self.writes, self.before, self.after = git_dir, writes, before, after
        self._store = before.store
        self._checked_out = {
            gitfiles.target_of(gitfiles.loose_ref(before, f"{folder}/HEAD")): folder
            for folder in gitfiles.worktree_folders(self._store, git_dir)
        }

    def inner(self, path: str) -> str:
        return path[len(self.git_dir) + 1 :]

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

    def destructive(self, changes: list[Change], is_repacking: bool) -> set[str]:
        """The paths among `changes` where something was taken away or spoilt."""
        git_dir, paths = self.git_dir, {change.path for change in changes}
        if not (changes and is_file(self.after.entry(f"{git_dir}/HEAD"))):
            return paths
        found = {change.path for change in changes if self._spoils(change, is_repacking)}
        if files := [inner for inner in map(self.inner, paths) if gitfiles.holds_refs(inner)]:
            repacked = Refs(self.before, git_dir).repacked_in(Refs(self.after, git_dir))
            for move in gitfiles.moves_in(git_dir, files, self.before, self.after):
                if self._goes_back(move):
                    names = [move.name, gitfiles.log_of(move.name)]
                    names += ["packed-refs"] if move.name in repacked else []
                    found.update(f"{git_dir}/{name}" for name in names)
        return found & paths

    def _spoils(self, change: Change, is_repacking: bool) -> bool:
        path, old, new = change
        kind = kind_of(inner := self.inner(path))
        if not is_file(old) or kind in ("lock", "scratch", "progress"):
            return False
        if kind == "objects":
            # Git never changes an object, and removes one only when it packs or prunes.
            return is_content(inner) and (bool(new) or not is_repacking)
        if kind == "index":
            content = self._store.read(new, gitindex.MAX_INDEX_BYTES) or b""
            return not content.startswith(b"DIRC")
        if kind == "log":
            was, now = (reflog.parse(self._store.read(s, reflog.MAX_LOG_BYTES)) for s in (old, new))
            is_expiry = is_repacking and inner != gitfiles.log_of(STASH)
            return not is_expiry and bool(reflog.only_in(was, now))
        if kind in ("ref", "reftable") and not new:
            return basename(path) == "tables.list"
        return not new or not new.size

    def _goes_back(self, move: Move) -> bool:
        _, name, old, new = move
        if not old or gitfiles.target_of(new) or (name == STASH and new):
            return False
        if not is_object_id(new):
            return True
        if gitfiles.is_head(name) or not is_object_id(old):
            return False
        with scratch_repository(self._store, self.git_dir, len(new)) as scratch:
            return not ask_git(scratch, ["rev-list", "-1", new, f"^{old}"])


def _common(git_dir: str) -> str:
    return parent(parent(git_dir)) if basename(parent(git_dir)) == "worktrees" else git_dir
