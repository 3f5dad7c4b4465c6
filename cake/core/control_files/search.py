"""Searches whole trees for control files: nested and bare repositories, and `.cake` folders."""

import stat
from collections.abc import Collection
from pathlib import Path

from cake.core.control_files.disk import Entries, kinds_in, read_entry
from cake.core.control_files.names import is_control_file
from cake.core.disk import Disk

SEQUENCER_FILES = ("rebase-merge/git-rebase-todo", "rebase-merge/strategy", "sequencer/opts")
"""What `git rebase --continue` and its kin obey. Git must be able to write them."""

# Git writes through a link in these, or at the top. Other folders may be work trees.
_GITS_FOLDERS = (
    *("info", "lfs", "logs", "modules", "objects", "rebase-apply", "rebase-merge", "refs"),
    *("reftable", "rr-cache", "sequencer", "worktrees"),
)


def find_control_files(root: Path, skip: Collection[str] = ()) -> Entries:
    pending, found = [(str(root), "")], []
    with Disk() as disk:
        while pending:
            folder, prefix = pending.pop()
            kinds = kinds_in(disk, folder)
            if _is_git_dir(kinds) and not is_control_file(prefix + "HEAD"):
                prefix = ".git/"
            dotted = prefix.startswith(".") or "/." in prefix
            for name, kind in kinds.items():
                if kind == stat.S_IFDIR:
                    if (path := f"{folder}/{name}") not in skip:
                        pending.append((path, f"{prefix}{name}/"))
                        # Even an empty one stands in for the project's when cake starts there.
                        if ".cake/" in f"{prefix}{name}/" and is_control_file(prefix + name):
                            found.append(Path(path))
                elif (dotted or name[0] == ".") and _matters(prefix + name, kind):
                    found.append(Path(folder, name))
        return {path: entry for path in found if (entry := read_entry(disk, path))}


def _is_git_dir(names: Collection[str]) -> bool:
    """Git takes such a folder for a repository, whatever its name. A worktree's HEAD will do."""
    if "objects" in names and "refs" in names:
        return "HEAD" in names or "worktrees" in names
    return "HEAD" in names and "commondir" in names


def _matters(relative: str, kind: int) -> bool:
    if is_control_file(relative):
        return True
    if (inner := relative.removeprefix(".git/")) == relative:
        return False
    top, below, _ = inner.partition("/")
    return inner in SEQUENCER_FILES or (
        kind == stat.S_IFLNK and (top in _GITS_FOLDERS or not below)
    )
