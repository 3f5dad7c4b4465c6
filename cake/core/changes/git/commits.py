"""Asks git about the commits of a change set."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from cake.core.changes.changeset import ChangeSet
from cake.core.changes.git import files as gitfiles
from cake.core.changes.git.files import blob_id, is_object_id
from cake.core.changes.git.scratch import MAX_COPIED_BYTES, ask_git, scratch_repository
from cake.core.entries import Change, Entry, ancestors

MAX_COMMITS = 100

_LOG = (
    *("log", "--ignore-missing", "--stdin", "--date-order", f"-{MAX_COMMITS}"),
    *("-z", "--format=%H%n%an%n%<(200,trunc)%s"),
)


class Commit(NamedTuple):
    id: str
    author: str
    subject: str


def new_commits(changes: ChangeSet) -> list[Commit]:
    """Newest first. Empty if git is not installed."""
    found = []
    for git_dir in {move.git_dir for move in changes.moves}:
        moves = [move for move in changes.moves if move.git_dir == git_dir]
        # A stash is made of commits too, but nobody thinks of it so.
        tips = [m.new for m in moves if is_object_id(m.new) and m.name != gitfiles.STASH]
        if not tips:
            continue
        refs = gitfiles.Refs(changes.before, git_dir)
        known = [move.old for move in moves] + [refs[name] for name in refs.names()]
        revisions = [*tips, *(f"^{value}" for value in known if is_object_id(value))]
        with _scratch(changes, git_dir, len(tips[0])) as scratch:
            output = ask_git(scratch, _LOG, revisions) or b""
        for record in output.decode(errors="replace").split("\0"):
            if len(fields := record.split("\n", 2)) == 3:
                found.append(Commit(fields[0], fields[1][:200], fields[2].rstrip()))
    return found


def in_no_commit(changes: ChangeSet, deleted: Sequence[Change]) -> list[Change]:
    """Those whose content the commit that was checked out before does not hold."""
    trees: dict[str, dict[str, str] | None] = {}
    missing = []
    for change in deleted:
        for folder in ancestors(change.path):
            if folder not in trees:
                trees[folder] = _committed_files(changes, folder)
            if trees[folder] is not None or folder in changes.roots.paths:
                break
        blob = (trees[folder] or {}).get(change.path[len(folder) + 1 :])
        if not (blob and change.old and _is_blob(changes, change.old, blob)):
            missing.append(change)
    return missing


def _committed_files(changes: ChangeSet, folder: str) -> dict[str, str] | None:
    """None if the folder was not the top of a work tree."""
    before = changes.before
    if (git_dir := gitfiles.git_dir_of(before, folder)) is None:
        return None
    common = os.path.normpath(
        os.path.join(git_dir, gitfiles.loose_ref(before, f"{git_dir}/commondir"))
    )
    head = gitfiles.loose_ref(before, f"{git_dir}/HEAD")
    if gitfiles.is_ref_name(name := head.removeprefix("ref: ")):
        head = gitfiles.Refs(before, common)[name]
    if not is_object_id(head):
        return {}
    with _scratch(changes, common, len(head)) as scratch:
        rows = os.fsdecode(ask_git(scratch, ["ls-tree", "-r", "-z", head]) or b"").split("\0")
    return {row.partition("\t")[2]: row.partition("\t")[0].rpartition(" ")[2] for row in rows}


def _is_blob(changes: ChangeSet, entry: Entry, blob: str) -> bool:
    content = changes.store.read(entry, MAX_COPIED_BYTES)
    algorithm = gitfiles.algorithm_of(blob)
    return content is not None and any(
        blob_id(data, algorithm) == blob for data in (content, content.replace(b"\r\n", b"\n"))
    )


def _scratch(changes: ChangeSet, git_dir: str, id_length: int) -> AbstractContextManager[Path]:
    staged = () if changes.state == "direct" else changes.changes
    return scratch_repository(changes.store, git_dir, id_length, staged)
