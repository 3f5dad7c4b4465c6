"""Sees to it that a repository holds the objects that its refs and indexes need."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from cake.core.changes.git.files import Refs, is_object_id, new_file
from cake.core.changes.git.scratch import ask_git, scratch_repository
from cake.core.changes.git.timeline import Timeline
from cake.core.changes.store.snapshot import compare
from cake.core.entries import Change, Entry, is_dir, is_file

MAX_SHALLOW_BYTES = 16 << 20

_CONTENT = re.compile(
    r"objects/([0-9a-f]{2}/[0-9a-f]{38,62}|pack/[^/]+\.(pack|idx|promisor|mtimes|keep))"
    r"|lfs/objects/../../[0-9a-f]+|(worktrees/[^/]+/)?sharedindex\.[0-9a-f]+"
)
_SUMMARY = re.compile(r"objects/(.*/)?(commit-graph|commit-graph-chain|multi-pack-index)")


def is_content(inner: str) -> bool:
    """Whether the file is named after what it holds, so that anything may come to rest on it."""
    return bool(_CONTENT.fullmatch(inner))


def planned_file(timeline: Timeline, path: str) -> Entry | None:
    """For one of the object store's files. Content is added or mended, and never removed."""
    current, inner = timeline.live.entry(path), timeline.inner(path)
    target = timeline.changes[path][-1].new
    if current is None and is_dir(target):
        return target
    if is_content(inner):
        if current is None and is_file(target) and timeline.store.intact(target):
            return target
        return current and (timeline.outcome(path) or current)
    # An earlier commit-graph or multi-pack index may name what is gone. Git can do without.
    is_the_runs = timeline.store.same(current, timeline.changes[path][0].old)
    return None if timeline.backwards and is_the_runs and _SUMMARY.fullmatch(inner) else current


def are_whole(
    timeline: Timeline, ids: Collection[str], shallow: Iterable[str], pending: Iterable[Change] = ()
) -> bool:
    """Whether the repository holds these objects and all that they lead to."""
    if not ids:
        return True
    refs = Refs(timeline.live, timeline.git_dir)
    known = {f"^{value}" for name in refs.names() if is_object_id(value := refs[name])}
    with _shallow_scratch(timeline, ids, shallow, pending) as scratch:
        walk = ("rev-list", "--objects", "--quiet", "--stdin")
        return ask_git(scratch, walk, [*ids, *known]) is not None


def pruned_files(timeline: Timeline, known: Iterable[Change]) -> dict[str, Entry]:
    """Every file of objects that was once seen in the repository, and is not there now."""
    store, top = timeline.store, f"{timeline.git_dir}/objects"
    kept = compare(store, [Change(top, timeline.first.kept(top), None)])
    seen: dict[str, Entry] = {}
    for path, *sides in chain(kept, (change for change, _ in timeline.writes), known):
        if path.startswith(top) and is_content(timeline.inner(path)):
            for side in sides:
                if is_file(side) and (path not in seen or seen[path].ref is None):
                    seen[path] = side
    return {path: entry for path, entry in seen.items() if not timeline.live.entry(path)}


def shallow_commits(timeline: Timeline, entry: Entry | None) -> set[str]:
    text = os.fsdecode(timeline.store.read(entry, MAX_SHALLOW_BYTES) or b"")
    return set(filter(is_object_id, text.split()))


def planned_shallow(timeline: Timeline, path: str, pending: list[Change]) -> Entry | None:
    """A commit stays marked while its parents are missing, since no object is removed."""
    now = wanted = shallow_commits(timeline, timeline.live.entry(path))
    for change in timeline.changes[path]:
        old, new = (shallow_commits(timeline, side) for side in (change.old, change.new))
        wanted = wanted - (old - new) | (new - old)
    wanted = wanted | set(_without_history(timeline, now - wanted, wanted, pending))
    if shallow_commits(timeline, entry := timeline.outcome(path)) == wanted:
        return entry
    return new_file("".join(f"{one}\n" for one in sorted(wanted)).encode()) if wanted else None


def _without_history(
    timeline: Timeline, commits: set[str], shallow: set[str], pending: list[Change]
) -> Iterator[str]:
    if not commits:
        return
    with _shallow_scratch(timeline, commits, shallow, pending) as scratch:
        yield from (c for c in commits if ask_git(scratch, ["rev-list", "--quiet", c]) is None)


@contextmanager
def _shallow_scratch(
    timeline: Timeline, ids: Iterable[str], shallow: Iterable[str], pending: Iterable[Change]
) -> Iterator[Path]:
    """For questions about `ids`. Its history ends at the `shallow` commits."""
    length = len(next(iter(ids)))
    with scratch_repository(timeline.store, timeline.git_dir, length, pending) as scratch:
        (scratch / "shallow").write_text("".join(f"{commit}\n" for commit in shallow))
        yield scratch
