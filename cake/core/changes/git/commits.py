"""Asks git about the commits of a change set."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from cake.core.changes.changeset import ChangeSet
from cake.core.changes.git import files as gitfiles
from cake.core.changes.git.files import blob_id, is_object_id
from cake.core.changes.git.scratch import MAX_COPIED_BYTES, ask_git, scratch_repository
from cake.core.changes.store.snapshot import EMPTY, View
from cake.core.entries import Change, Entry, ancestors

MAX_COMMITS = 100

_WALK = ("--ignore-missing", "--stdin", "--date-order")
_LOG = ("log", *_WALK, "-z", "--format=%H%n%an%n%<(200,trunc)%s")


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
        known = {move.old for move in moves} | _ref_values(changes.before, git_dir)
        if changes.state in ("staged", "ephemeral"):  # What the project has is not staged.
            known |= _ref_values(View(changes.store, EMPTY, {}), git_dir)
        with _scratch(changes, git_dir, len(tips[0])) as scratch:
            others = _made_by_others(changes, git_dir, scratch)
            log = (*_LOG, f"-{MAX_COMMITS + len(others)}")
            output = ask_git(scratch, log, _revisions(tips, known)) or b""
        commits = []
        for record in output.decode(errors="replace").split("\0"):
            if len(fields := record.split("\n", 2)) == 3 and fields[0] not in others:
                commits.append(Commit(fields[0], fields[1][:200], fields[2].rstrip()))
        found += commits[:MAX_COMMITS]
    return found


def _made_by_others(changes: ChangeSet, git_dir: str, scratch: Path) -> set[str]:
    """Commits that someone else's ref led to first. The run may have pushed or built on them."""
    found, seen = set[str](), _ref_values(changes.before, git_dir)
    for values, is_others in _ref_history(changes, git_dir):
        if is_others and (new := values - seen):
            listed = ask_git(scratch, ("rev-list", *_WALK), _revisions(new, seen)) or b""
            found.update(listed.decode().split())
        seen |= values
    return found


def _ref_history(changes: ChangeSet, git_dir: str) -> Iterator[tuple[set[str], bool]]:
    """The values that refs took, oldest first, and whether someone else gave them those."""
    for step in changes.steps:
        view = View(changes.store, step.before, {})
        yield _ref_values(view, git_dir), step is not changes.steps[0]
        for call in step.calls:
            for author, group in groupby(call.writes, lambda write: write.author):
                written = [c for c, _ in group if gitfiles.ref_at(step.roots, c.path)[0] == git_dir]
                before, view = view, view.with_on_top({c.path: c.new for c in written})
                values = {move.new for move in gitfiles.moves(step.roots, written, before, view)}
                yield values, author == "other" and not changes.any_author


def _ref_values(view: View, git_dir: str) -> set[str]:
    refs = gitfiles.Refs(view, git_dir)
    return {refs[name] for name in refs.names()}


def _revisions(tips: Iterable[str], known: Iterable[str]) -> list[str]:
    """Checked, since a command can write anything into a ref."""
    return [*filter(is_object_id, tips), *(f"^{value}" for value in known if is_object_id(value))]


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
