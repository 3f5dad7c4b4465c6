"""Knows the approved state of the control files, and notices what differs from it."""

import os
import stat
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from cake.core.control_files.disk import Entries, Entry, kinds_in, read_entry, stamp_of
from cake.core.control_files.harmless import POINTERS, Inspector, only_adds_to_a_log
from cake.core.control_files.names import is_control_file
from cake.core.control_files.read_only_mounts import ReadOnlyMounts
from cake.core.control_files.repair import Repair
from cake.core.control_files.search import SEQUENCER_FILES, find_control_files
from cake.core.disk import Disk
from cake.core.sandbox.paths import follow, inside
from cake.core.sandbox.policy import Policy


class Guard:
    """Watches the policy's control paths at each step, and searches the whole tree on request.

    `mounted` says that the sandbox has read-only mounts over `policy.sealed`.
    """

    def __init__(self, policy: Policy, *, mounted: bool) -> None:
        staged = [layer.lower for layer in policy.layers]
        self._policy = replace(policy, environment={})  # The janitor keeps a copy on disk.
        self._roots = [root for root in policy.writable if not inside(root, staged)]
        self._inspector = Inspector(self._policy)
        self._mounted = mounted

        git_dirs = {*policy.git_dirs[:1], policy.workspace / ".git"}
        self._transient = {folder / name for folder in git_dirs for name in SEQUENCER_FILES}
        self._transient.add(policy.workspace / "HEAD")
        self._watched = [
            path for path in (*policy.control, *self._transient) if inside(path.parent, self._roots)
        ]
        # Apply carries no file that is a control file by its name, but it cannot know the others.
        self._watched += [
            layer.upper / path.relative_to(layer.lower)
            for layer in policy.layers
            for path in policy.control
            if inside(path.parent, [layer.lower])
            and not (self._inspector.lies_in(".cake", path) or self._inspector.is_in_gits_own(path))
        ]
        above = {folder for path in self._watched for folder in path.parents}
        tops = [*self._roots, *(layer.upper for layer in policy.layers)]
        self._above = [folder for folder in above if inside(folder.parent, tops)]

        sealed = [path for path in policy.sealed if mounted and inside(path, self._roots)]
        self.seals = ReadOnlyMounts(sealed)
        self._stamps: dict[tuple[str, str], object] | None = None
        self._approved = self._survey()
        self._original = self._approved.keys() - self._transient
        self._elsewhere: Entries = {}
        self._plain_pointers: set[Path] = set()
        self.has_work = bool(self._roots or self._watched)
        self.revision = 0
        """Grows whenever the approved state may have changed."""

    def doubt_stamps(self) -> None:
        """Compare contents next time: a write through a memory map need not change a stamp."""
        self._stamps = None

    def check(self, *, suspect: bool, busy: bool = False) -> list[str]:
        """Changes are the user's own unless something ran in the sandbox since the last check.

        `busy` says that a command still runs, and may be halfway through a rebase with exec lines.
        """
        known = self._stamps
        if known is not None and all(_stamp(*key) == stamp for key, stamp in known.items()):
            return []
        # Stamps come first, so that what changes during the survey is looked at again.
        stamps = self._take_stamps()
        self.seals.update(suspect=suspect)
        found, before, sentences = self._survey(), dict(self._approved), []
        if suspect:
            paths = {path for path in {*found, *before} if not self._is_out_of_reach(path)}
            due = paths - self._transient if busy else paths
            sentences = self._settle(due, found, self._approved)
            found = {path: found[path] for path in found.keys() - paths}
            found |= {path: self._approved[path] for path in self._approved.keys() & paths}
        self._approved = found
        self._stamps = stamps | {
            (str(path), "all"): entry.stamp
            for path, entry in found.items()
            if not self._is_out_of_reach(path)
        }
        if busy:
            self.doubt_stamps()
        self.revision += found != before
        return sentences

    def search(self) -> Entries:
        """The control files in all the rest of the tree. It is slow, so give it a thread."""
        skip = {str(path) for path in (*self._policy.installation, *self._policy.hidden)}
        return {
            path: entry
            for root in filter(os.path.isdir, self._roots)
            for path, entry in find_control_files(root, skip).items()
            if not inside(path, self._watched) and path not in self._above
        }

    def approve(self, found: Entries) -> None:
        """What has gone stays approved, since switching branches may bring a fixture back."""
        kept = {path: old for path, old in self._elsewhere.items() if path.name not in POINTERS}
        self.revision += kept | found != self._elsewhere
        self._elsewhere = kept | found
        self._plain_pointers = {
            path
            for path, entry in found.items()
            if path.name in POINTERS and self._inspector.is_harmless(path, entry)
        }

    def review(self, found: Entries) -> list[str]:
        known = {self._identity(path, entry) for path, entry in self._elsewhere.items()}
        approved: Entries = {}
        sentences = []
        # A `.git` file is judged last, by what is left of the repository that it names.
        last = {path for path in found if path.name == ".git"}
        for paths in (found.keys() - last, last):
            for path in paths:
                old = self._elsewhere.get(path)
                if path.name not in POINTERS and self._identity(path, found[path]) in known:
                    approved[path] = found[path]
                # What a pointer means depends on where it leads now, so a plain one must stay so.
                elif old and (
                    path not in self._plain_pointers or self._inspector.is_harmless(path, old)
                ):
                    approved[path] = old
            sentences += self._settle(paths, found, approved)
        self.approve(approved)
        return sentences

    def safe_import_path(self) -> list[str]:
        """The entries of `sys.path` that no command can write."""
        routes = {entry: follow(entry) for entry in sys.path if os.path.isabs(entry)}
        return [
            entry
            for entry, (real, _) in routes.items()
            if not inside(real, self._policy.writable) or inside(real, self._policy.installation)
        ]

    def _is_out_of_reach(self, path: Path) -> bool:
        """A change under a standing mount came from outside, unless the file has another name."""
        entry = self._approved.get(path)
        return inside(path, self.seals.unbroken) and not (entry and entry.hard_linked)

    def _identity(self, path: Path, entry: Entry) -> object:
        """Moved or copied, a file is still the user's, unless that puts a fixture into force."""
        return path.name, entry.likeness, self._inspector.is_in_gits_own(path)

    def _survey(self) -> Entries:
        found: Entries = {}
        pending = [path for path in self._watched if not inside(path, self._policy.installation)]
        with Disk() as disk:
            for folder in self._above:
                entry = read_entry(disk, folder)
                redirects = entry and (stat.S_ISLNK(entry.mode) or is_control_file(folder.name))
                if entry and redirects and not stat.S_ISDIR(entry.mode):
                    found[folder] = entry
            for path in pending:
                if entry := read_entry(disk, path):
                    found[path] = entry
                    if stat.S_ISDIR(entry.mode):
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

    def _settle(self, paths: Iterable[Path], found: Entries, approved: Entries) -> list[str]:
        repair = Repair(self._policy.workspace, self._safe_part, self._must_stay)
        return repair.settle(paths, found, approved)

    def _safe_part(self, path: Path, new: Entry, old: Entry | None) -> bytes | None:
        in_approved_cake = any(
            top.name == ".cake" and top in self._approved for top in path.parents
        )
        if in_approved_cake and only_adds_to_a_log(path, new, old):
            return new.content or b""
        if path in self._original and not self._mounted:
            return None
        return self._inspector.defused(path, new, (old.content if old else None) or b"")

    def _must_stay(self, path: Path) -> bool:
        """Whether a missing file comes back. Git's own files go with their repository."""
        git_dirs = (*self._policy.git_dirs, self._policy.workspace / ".git")
        gone = [folder for folder in git_dirs if not os.path.lexists(folder / "HEAD")]
        by_the_user = inside(path, self.seals.inodes)
        return not (path in self._transient or inside(path.parent, gone) or by_the_user)


def _stamp(name: str, depth: str) -> object:
    try:
        status = os.lstat(name)
    except PermissionError:
        return object()  # Equal to nothing, since anything may have happened behind the lock.
    except OSError:
        return None
    return stamp_of(status) if depth == "all" else stat.S_IFMT(status.st_mode)
