"""What the files in a git directory mean, read without running git."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from cake.core.changes.git import index as gitindex
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Store
from cake.core.changes.store.snapshot import View
from cake.core.entries import Change, basename, is_file

MAX_PACKED_REFS_BYTES = 64 << 20

_REF_FILE = r"(?s)(modules/.+?/)?(?<!logs/)((worktrees/[^/]+/)?HEAD|refs/.+|packed-refs)"


class Move(NamedTuple):
    """A branch, a tag or HEAD points somewhere else."""

    git_dir: str
    name: str
    old: str
    new: str


def is_object(inner: str) -> bool:
    return "/objects/" in f"/{inner}/" and "/refs/" not in f"/{inner}"


def is_index(inner: str) -> bool:
    return basename(inner) == "index" and "/refs/" not in f"/{inner}"


def is_object_id(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", text))


def blob_id(content: bytes, algorithm: str) -> str:
    digest = hashlib.new(algorithm, b"blob %d\0" % len(content), usedforsecurity=False)
    digest.update(content)
    return digest.hexdigest()


def is_ref_name(text: str) -> bool:
    """Whether it is safe to look the name up as a path in the git directory."""
    return ".." not in text and bool(re.fullmatch(r"refs(/[^/\x00-\x20]+)+", text))


def is_noise(store: Store, roots: Roots, change: Change) -> bool:
    """Whether the change is only git's housekeeping: a lock, or a refreshed index."""
    inner = roots.in_git(change.path)
    if not (inner and is_index(inner) and is_file(change.old) and is_file(change.new)):
        return bool(inner and inner.endswith(".lock"))
    sides = (store.read(side, gitindex.MAX_INDEX_BYTES) for side in (change.old, change.new))
    return gitindex.says_the_same(*sides)


def matter(store: Store, roots: Roots, changes: Collection[Change]) -> bool:
    return any(not roots.in_git(change.path) for change in changes) or not all(
        is_noise(store, roots, change) for change in changes
    )


class Refs:
    """The value of each name in one git directory, or "" if it has none."""

    def __init__(self, view: View, git_dir: str) -> None:
        self._view, self._git_dir = view, git_dir
        lines = os.fsdecode(view.read(f"{git_dir}/packed-refs", MAX_PACKED_REFS_BYTES)).split("\n")
        pairs = (line.partition(" ") for line in lines if not line.startswith(("#", "^")))
        self.packed = {name: value for value, _, name in pairs if is_ref_name(name)}

    def __getitem__(self, name: str) -> str:
        return loose_ref(self._view, f"{self._git_dir}/{name}") or self.packed.get(name, "")

    def repacked_in(self, other: "Refs") -> set[str]:
        return {name for name, _ in self.packed.items() ^ other.packed.items()}


def loose_ref(view: View, path: str) -> str:
    text = os.fsdecode(view.read(path, 4096)).strip() if is_file(view.entry(path)) else ""
    return "" if "\0" in text else text


def git_dir_of(view: View, work_tree: str) -> str | None:
    path = f"{work_tree}/.git"
    if not is_file(entry := view.entry(path)):
        return path if entry else None
    pointer = loose_ref(view, path).removeprefix("gitdir: ")
    return os.path.normpath(os.path.join(work_tree, pointer))


def ref_at(roots: Roots, path: str) -> tuple[str, str]:
    """The git directory and the name of a file that holds refs. Both are empty for another."""
    found = re.fullmatch(_REF_FILE, roots.in_git(path) or "")
    return (path[: -len(found[2]) - 1], found[2]) if found else ("", "")


def refs_in(roots: Roots, changes: Iterable[Change]) -> dict[str, set[str]]:
    """By git directory. One with changes to packed refs only has no names."""
    named: dict[str, set[str]] = {}
    for git_dir, name in (ref_at(roots, change.path) for change in changes):
        if name:
            named.setdefault(git_dir, set()).update({name} - {"packed-refs"})
    return named


def moves(roots: Roots, changes: Iterable[Change], before: View, after: View) -> list[Move]:
    found = []
    for git_dir, names in sorted(refs_in(roots, changes).items()):
        old, new = Refs(before, git_dir), Refs(after, git_dir)
        names |= old.repacked_in(new)
        found += [Move(git_dir, name, old[name], new[name]) for name in sorted(names)]
    return [move for move in found if move.old != move.new]
