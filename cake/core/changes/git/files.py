"""What the files in a git directory mean, read without running git."""

import hashlib
import os
import re
import stat
import time
from collections.abc import Callable, Collection, Iterable
from typing import Literal, NamedTuple, Protocol

from cake.core.changes.git import index as gitindex
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Store
from cake.core.changes.store.snapshot import View
from cake.core.entries import Change, Entry, basename, is_dir, is_file, parent

MAX_PACKED_REFS_BYTES = 64 << 20

_REF_FILE = r"(?s)(modules/.+?/)?(?<!logs/)((worktrees/[^/]+/)?HEAD|refs/.+|packed-refs)"

STASH = "refs/stash"

FileKind = Literal[
    "lock", "ref", "log", "index", "reftable", "shallow", "objects", "scratch", "progress", "other"
]

_WORKTREE = re.compile(r"(worktrees/[^/]+/)?")
_KINDS: dict[FileKind, str] = {
    "lock": r".*\.lock|gc\.pid|index\.stash\.\d+|packed-refs\.new|objects/(.*/)?\.?tmp[_-].*",
    "ref": r"HEAD|refs/.+|packed-refs",
    "log": r"logs/.+",
    "index": r"index",
    "reftable": r"reftable/.+",
    "shallow": r"shallow",
    "objects": r"(lfs/)?objects(/(?!info/(http-)?alternates$).+)?|sharedindex\..+",
    # Each git command overwrites these, and no later one depends on them.
    "scratch": r"\w+_EDITMSG|ORIG_HEAD|FETCH_HEAD|AUTO_MERGE|gc\.log|info/refs|rr-cache/.+",
    "progress": r"\w+_HEAD|(MERGE|BISECT)_\w+|SQUASH_MSG|(rebase-\w+|sequencer)(/.+)?",
}
_KIND = re.compile(
    f"(?s){_WORKTREE.pattern}(?:{'|'.join(f'(?P<{k}>{v})' for k, v in _KINDS.items())})"
)


class Move(NamedTuple):
    """A branch, a tag or HEAD points somewhere else."""

    git_dir: str
    name: str
    old: str
    new: str


class RepositoryFinder:
    """A submodule's name may hold slashes, so only its HEAD shows where its git directory is."""

    def __init__(self, roots: Roots, is_a_file: Callable[[str], bool]) -> None:
        self._roots, self._is_a_file = roots, is_a_file
        self._found: dict[str, str] = {}

    def git_dir(self, path: str) -> str:
        """The innermost one around a path that lies in one. A worktree's folder is none."""
        if (folder := parent(path)) not in self._found:
            found = above = self._roots.git_dir(path) or folder
            for name in folder[len(found) + 1 :].split("/"):
                above = f"{above}/{name}"
                is_module = re.match(f"{_WORKTREE.pattern}modules/", above[len(found) + 1 :])
                if is_module and self._is_a_file(f"{above}/HEAD"):
                    found = above
            self._found[folder] = found
        return self._found[folder]


def kind_of(inner: str) -> FileKind:
    """`inner` starts at the innermost git directory."""
    found = _KIND.fullmatch(inner)
    return next((kind for kind in _KINDS if found and found[kind]), "other")


def holds_refs(inner: str) -> bool:
    return kind_of(inner) == "ref"


def head_for(inner: str) -> str:
    """The HEAD of the worktree that a file belongs to."""
    found = _WORKTREE.match(inner)
    return f"{found[0] if found else ''}HEAD"


def is_head(inner: str) -> bool:
    return inner == head_for(inner)


def log_of(name: str) -> str:
    folder = head_for(name).removesuffix("HEAD")
    return f"{folder}logs/{name.removeprefix(folder)}"


def target_of(value: str) -> str:
    """The name that a symbolic ref leads to, or "" for any other value."""
    name = value.removeprefix("ref: ")
    return name if name != value and is_ref_name(name) else ""


class RefValues(Protocol):
    def __getitem__(self, name: str, /) -> str: ...


def commit_of(refs: RefValues, name: str) -> str:
    target = target_of(value := refs[name])
    return refs[target] if target else value


def new_file(content: bytes, like: Entry | None = None) -> Entry:
    blank = Entry(stat.S_IFREG | 0o644, 0, time.time_ns(), 0, 0, -1, -1, None)
    return (like if is_file(like) else blank).holding(content)


def is_object(inner: str) -> bool:
    return "/objects/" in f"/{inner}/" and "/refs/" not in f"/{inner}"


def is_index(inner: str) -> bool:
    return basename(inner) == "index" and "/refs/" not in f"/{inner}"


def is_object_id(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", text))


def algorithm_of(object_id: str) -> str:
    return "sha1" if len(object_id) == 40 else "sha256"


def blob_id(content: bytes, algorithm: str) -> str:
    digest = hashlib.new(algorithm, b"blob %d\0" % len(content), usedforsecurity=False)
    digest.update(content)
    return digest.hexdigest()


def is_in_index(content: bytes, index: bytes) -> bool:
    """Whether a file with this content is listed. A search for its id needs no parser."""
    return any(bytes.fromhex(blob_id(content, kind)) in index for kind in ("sha1", "sha256"))


def is_ref_name(text: str) -> bool:
    """Whether it is safe to look the name up as a path in the git directory."""
    return ".." not in text and bool(re.fullmatch(r"refs(/[^/\x00-\x20]+)+", text))


def is_noise(store: Store, roots: Roots, change: Change) -> bool:
    """Whether the change is only git's housekeeping: a lock, or a refreshed index."""
    inner = roots.in_git(change.path)
    if not (inner and is_index(inner) and is_file(change.old) and is_file(change.new)):
        return bool(inner and kind_of(inner) == "lock")
    sides = (store.read(side, gitindex.MAX_INDEX_BYTES) for side in (change.old, change.new))
    return gitindex.says_the_same(*sides)


def exceed_noise(store: Store, roots: Roots, changes: Collection[Change]) -> bool:
    """Whether any of them is more than git's housekeeping."""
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

    def names(self) -> set[str]:
        """Those under `refs/`, without any loose one that only lies on top of the view."""
        found, store = set(self.packed), self._view.store
        pending = [("refs", self._view.kept(f"{self._git_dir}/refs"))]
        while pending:
            name, entry = pending.pop()
            pending += [(f"{name}/{below}", e) for below, e in store.listing(entry).items()]
            if entry and not is_dir(entry) and not name.endswith(".lock"):
                found.add(name)
        return found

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


def worktree_folders(store: Store, git_dir: str) -> set[str]:
    """Where each of a repository's worktrees now keeps its HEAD and its index."""
    linked = store.listing(store.disk.entry(f"{git_dir}/worktrees"))
    return {git_dir, *(f"{git_dir}/worktrees/{name}" for name in linked)}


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
    named = sorted(refs_in(roots, changes).items())
    return [move for git_dir, names in named for move in moves_in(git_dir, names, before, after)]


def moves_in(git_dir: str, files: Iterable[str], before: View, after: View) -> list[Move]:
    old, new = Refs(before, git_dir), Refs(after, git_dir)
    names = {*files, *old.repacked_in(new)} - {"packed-refs"}
    found = (Move(git_dir, name, old[name], new[name]) for name in sorted(names))
    return [move for move in found if move.old != move.new]
