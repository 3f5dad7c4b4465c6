"""Knows the approved state of the control files, and repairs what differs from it."""

import os
import stat
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from cake.config.paths import trace
from cake.core.control_files.edits import UsersEdits
from cake.core.control_files.git_config import HostGit
from cake.core.control_files.mounts import ReadOnlyMounts
from cake.core.control_files.repair import Repair, Repaired
from cake.core.control_files.rules import SEQUENCER_FILES, ControlFileRules, is_control_file
from cake.core.control_files.search import (
    ControlFile,
    ControlFiles,
    DiskTree,
    ctime_stamp,
    find_control_files,
    kinds_in,
    read_control_file,
)
from cake.core.control_files.settings import SETTINGS_FILES, differences, values_in
from cake.core.disk import Disk
from cake.core.entries import from_stat, is_dir, is_file, is_link
from cake.core.sandbox.defaults import matches
from cake.core.sandbox.paths import inside
from cake.core.sandbox.policy import Policy

_POINTERS = (".git", "commondir")
_DESTINATIONS = ("remote.*", "branch.*remote", "submodule.*.url")


class ApprovedState:
    """Watches the policy's control paths at each step, and searches the whole tree on request.

    `mounted` says that the sandbox has read-only mounts over `policy.read_only_mounts`.
    """

    def __init__(self, policy: Policy, *, mounted: bool) -> None:
        staged = [layer.lower for layer in policy.layers]
        self._policy = replace(policy, environment={})  # It is saved for the crash clean-up.
        self._roots = [root for root in policy.writable if not inside(root, staged)]
        self._rules = ControlFileRules(
            DiskTree(),
            str(policy.workspace),
            [str(root) for root in policy.writable],
            [str(folder) for folder in policy.git_dirs],
            self._is_plain_repository,
        )
        self._mounted = mounted

        git_dirs = {*policy.git_dirs[:1], policy.workspace / ".git"}
        self._transient = {folder / name for folder in git_dirs for name in SEQUENCER_FILES}
        self._transient.add(policy.workspace / "HEAD")
        self._watched = [
            path for path in (*policy.control, *self._transient) if inside(path.parent, self._roots)
        ]
        # Apply knows a control file by its name or from git's settings, but not the others.
        self._watched += [
            layer.in_upper(path)
            for layer in policy.layers
            for path in policy.control
            if inside(path.parent, [layer.lower])
            and path not in policy.staged_hooks
            and not self._rules.lies_in(".cake", str(path))
            and not self._rules.is_in_gits_own(str(path))
        ]
        above = {folder for path in self._watched for folder in path.parents}
        tops = [*self._roots, *(layer.upper for layer in policy.layers)]
        self._above = [folder for folder in above if inside(folder.parent, tops)]

        read_only = policy.read_only_mounts if mounted else []
        self.mounts = ReadOnlyMounts(path for path in read_only if inside(path, self._roots))
        self._stamps: dict[tuple[str, str], object] | None = None
        self._approved = self.read_watched()
        self._original = self._approved.keys() - self._transient
        self._elsewhere: ControlFiles = {}
        self._plain_pointers: set[Path] = set()
        self._lent: Sequence[Path] = ()
        self.has_work = bool(self._roots or self._watched)
        self.revision = 0
        """Grows whenever the approved state may have changed."""

    def distrust_stamps(self) -> None:
        """Compare contents next time: a write through a memory map need not change a stamp."""
        self._stamps = None

    def check(self, *, suspect: bool, busy: bool = False) -> list[Repaired]:
        """Changes are the user's own unless something ran in the sandbox since the last check.

        `busy` says that a command still runs, and may be halfway through a rebase with exec lines.
        """
        known = self._stamps
        if known is not None and all(_stamp(*key) == stamp for key, stamp in known.items()):
            return []
        # Stamps come first, so that what changes during the reading is looked at again.
        stamps = self._take_stamps()
        self.mounts.update(suspect=suspect)
        found, before, repairs = self.read_watched(), dict(self._approved), []
        if suspect:
            paths = {path for path in {*found, *before} if not self._is_out_of_reach(path)}
            in_use = self._transient | {path for path in paths if inside(path, self._lent)}
            due = paths - in_use if busy else paths
            repairs = self._repair(due, found, self._approved)
            # Undo must not try to bring back a key that was taken out.
            self._note_users_edits({path: found[path] for path in due & found.keys()})
            found = {path: found[path] for path in found.keys() - paths}
            found |= {path: self._approved[path] for path in self._approved.keys() & paths}
        self._approved = found
        if suspect and self._mounted:
            self._note_users_edits(before)
        self._stamps = stamps | {
            (str(path), "all"): ctime_stamp(file.entry)
            for path, file in found.items()
            if not self._is_out_of_reach(path)
        }
        if busy:
            self.distrust_stamps()
        self.revision += found != before
        return repairs

    def accept(self, earlier: ControlFiles, later: ControlFiles) -> None:
        """Approves what changed between two readings, between which no sandbox process ran."""
        before = dict(self._approved)
        for path in earlier.keys() | later.keys():
            approved, old, new = (_likeness(each.get(path)) for each in (before, earlier, later))
            # A file that a command had changed already may still hold that change.
            if approved == old != new:
                self._approved.pop(path, None)
                self._approved |= {path: later[path]} if path in later else {}
                self.revision += 1
        self._note_users_edits(before)

    def accept_text(self, path: Path, old: bytes, new: bytes) -> None:
        """Approves an edit that cake made itself."""
        if (file := self._approved.get(path)) and file.content == old:
            self._approved[path] = file._replace(entry=file.entry.holding(new))
            self.revision += 1

    def set_lent(self, places: Sequence[Path]) -> None:
        """A running command may write these, which no mount covers meanwhile."""
        self._lent = places
        self.mounts.unbroken -= {*places}
        self.revision += 1

    def approved_at(self, places: Sequence[Path]) -> ControlFiles:
        return {path: file for path, file in self._approved.items() if inside(path, places)}

    def search(self) -> ControlFiles:
        """The control files in all the rest of the tree. It is slow, so give it a thread."""
        skip = {str(path) for path in (*self._policy.installation, *self._policy.hidden)}
        return {
            path: file
            for root in filter(os.path.isdir, self._roots)
            for path, file in find_control_files(root, skip).items()
            if not inside(path, self._watched) and path not in self._above
        }

    def approve(self, found: ControlFiles) -> None:
        """What has gone stays approved, since switching branches may bring a fixture back."""
        kept = {path: old for path, old in self._elsewhere.items() if path.name not in _POINTERS}
        self.revision += kept | found != self._elsewhere
        self._elsewhere = kept | found
        self._plain_pointers = {
            path
            for path, file in found.items()
            if path.name in _POINTERS and self._rules.is_harmless(str(path), file.entry)
        }

    def review(self, found: ControlFiles) -> list[Repaired]:
        known = {self._identity(path, file) for path, file in self._elsewhere.items()}
        approved: ControlFiles = {}
        repairs = []
        # A `.git` file is judged last, by what is left of the repository that it names.
        last = {path for path in found if path.name == ".git"}
        for paths in (found.keys() - last, last):
            for path in paths:
                old = self._elsewhere.get(path)
                if path.name not in _POINTERS and self._identity(path, found[path]) in known:
                    approved[path] = found[path]
                # What a pointer means depends on where it leads now, so a plain one must stay so.
                elif old and (
                    path not in self._plain_pointers
                    or self._rules.is_harmless(str(path), old.entry)
                ):
                    approved[path] = old
            repairs += self._repair(paths, found, approved)
        self.approve(approved)
        return repairs

    def safe_import_path(self) -> list[str]:
        """The entries of `sys.path` that no command can write."""
        routes = {entry: trace(Path(entry)) for entry in sys.path if os.path.isabs(entry)}
        return [
            entry
            for entry, (real, _) in routes.items()
            if not inside(real, self._policy.writable) or inside(real, self._policy.installation)
        ]

    def _note_users_edits(self, before: ControlFiles) -> None:
        for path in before.keys() & self._approved.keys():
            old, new = before[path], self._approved[path]
            if path.name in SETTINGS_FILES and old.content != new.content:
                UsersEdits.note(
                    str(path), values_in(self._git, old.content), values_in(self._git, new.content)
                )

    @cached_property
    def _git(self) -> HostGit:
        return HostGit(self._policy.writable)

    def _is_out_of_reach(self, path: Path) -> bool:
        """A change under a standing mount came from outside, unless the file has another name."""
        file = self._approved.get(path)
        return inside(path, self.mounts.unbroken) and not (file and file.hard_linked)

    def _identity(self, path: Path, file: ControlFile) -> object:
        """Moved or copied, a file is still the user's, unless that puts a fixture into force."""
        return path.name, file.likeness, self._rules.is_in_gits_own(str(path))

    def read_watched(self) -> ControlFiles:
        found: ControlFiles = {}
        pending = [path for path in self._watched if not inside(path, self._policy.installation)]
        with Disk() as disk:
            for folder in self._above:
                file = read_control_file(disk, folder)
                redirects = file and (is_link(file.entry) or is_control_file(folder.name))
                if file and redirects and not is_dir(file.entry):
                    found[folder] = file
            for path in pending:
                if file := read_control_file(disk, path):
                    found[path] = file
                    if is_dir(file.entry):
                        pending += (path / name for name in kinds_in(disk, str(path)))
        return found

    def _take_stamps(self) -> dict[tuple[str, str], object]:
        stamps = {(str(folder), "kind"): _stamp(str(folder), "kind") for folder in self._above}
        keys = [
            (str(path), "all")
            for path in self._watched
            # A missing folder stands for all that could be in it.
            if stamps.get((str(path.parent), "kind"), True) is not None
        ]
        return stamps | {key: _stamp(*key) for key in keys}

    def _repair(
        self, paths: Iterable[Path], found: ControlFiles, approved: ControlFiles
    ) -> list[Repaired]:
        repair = Repair(self._policy.workspace, self._safe_part, self._must_stay, self._lost_keys)
        return repair.run(paths, found, approved)

    def _safe_part(self, path: Path, new: ControlFile, old: ControlFile | None) -> bytes | None:
        in_approved_cake = any(
            top.name == ".cake" and top in self._approved for top in path.parents
        )
        if in_approved_cake and _only_adds_to_a_log(path, new, old):
            return new.content or b""
        safe = self._rules.safe_part(str(path), new.entry, old.entry if old else None)
        is_open = path in self._original and not self._mounted
        is_new = path.name == "config.worktree" and path not in self._original
        if not (is_open or (is_new and path.parent in self._policy.git_dirs)):
            return safe
        if safe is None or (is_open and old is None) or path.name not in SETTINGS_FILES:
            return None
        # No mount covers it, so any command can write it, and must not redirect the user's pushes.
        known = values_in(self._git, old.content if old else None)
        moved = [
            name
            for name in differences(known, values_in(self._git, safe))
            if matches(name, _DESTINATIONS)
        ]
        return self._git.edit(safe, {name: known.get(name, []) for name in moved})

    def _lost_keys(self, path: Path, found: ControlFile, kept: ControlFile) -> list[str]:
        if path.name not in SETTINGS_FILES or not (values := values_in(self._git, found.content)):
            return []
        return list(differences(values_in(self._git, kept.content), values))

    def _is_plain_repository(self, git_dir: str) -> bool:
        folder = Path(git_dir)
        common = folder.parent.parent if folder.parent.name == "worktrees" else folder
        return inside(common, self._policy.writable) and all(
            self._rules.is_in_gits_own(str(path)) or self._rules.is_harmless(str(path), file.entry)
            for path, file in find_control_files(common).items()
            if path.name != ".git"  # Each is judged by itself, and may lead back here.
        )

    def _must_stay(self, path: Path) -> bool:
        """Whether a missing file comes back. Git's own files go with their repository."""
        git_dirs = (*self._policy.git_dirs, self._policy.workspace / ".git")
        gone = [folder for folder in git_dirs if not os.path.lexists(folder / "HEAD")]
        by_the_user = inside(path, self.mounts.inodes) and not inside(path, self._lent)
        return not (path in self._transient or inside(path.parent, gone) or by_the_user)


def _likeness(file: ControlFile | None) -> object:
    return file and file.likeness


def _stamp(name: str, depth: str) -> object:
    try:
        status = os.lstat(name)
    except PermissionError:
        return object()  # Equal to nothing, since anything may have happened behind the lock.
    except OSError:
        return None
    return ctime_stamp(from_stat(status, None)) if depth == "all" else stat.S_IFMT(status.st_mode)


def _only_adds_to_a_log(path: Path, new: ControlFile, old: ControlFile | None) -> bool:
    """A hook on the host may keep one in `.cake/`, and cake takes nothing from it."""
    in_logs = "/.cake/logs/" in f"{path}/"
    if is_dir(new.entry):
        return in_logs
    plain = is_file(new.entry) and not new.entry.mode & 0o111
    grown = not old or new.content is None or new.content.startswith(old.content or b"")
    return plain and grown and (in_logs or path.name.endswith((".log", ".jsonl")))
