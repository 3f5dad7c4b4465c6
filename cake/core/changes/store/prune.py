"""Removes old snapshots. Staged work is never removed."""

import mmap
import os
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

from cake.core.changes.store.history import ChangeHistory
from cake.core.changes.store.packs import DATA_PREFIX, LINK_PREFIX, LIST_PREFIX, Packs
from cake.core.changes.store.records import Damaged, changes_dir, free_bytes, names_in
from cake.core.changes.store.steps import Step
from cake.errors import CakeError

MAX_AGE_SECONDS = 14 * 24 * 3600
MAX_STEPS = 500
MAX_HISTORY_BYTES = 2 << 30
"""For each project, beyond what its newest step and its overlays need."""
FRESH_SECONDS = 24 * 3600
"""Until then a step may take up to half the free disk, since a loss takes time to notice."""
EVERY_SECONDS = 3600


def prune_if_due(history: ChangeHistory, *, now: bool = False) -> None:
    """Prune this project if it has grown large, and every project once an hour."""
    stamp = changes_dir() / ".pruned"
    with suppress(OSError):
        keys = set()
        if now or sum(_sizes(history).values()) > MAX_HISTORY_BYTES:
            keys.add(history.folder.name)
        if not stamp.exists() or _age(stamp) > EVERY_SECONDS:
            stamp.touch(0o600)
            keys.update(set(names_in(changes_dir())) - {"journals"})
        for other in map(ChangeHistory, keys):
            if other.lock.acquire():
                # Packs that a record needs are unknown if it cannot be read, so they all stay.
                with suppress(OSError, CakeError):
                    prune(other)
                other.lock.release()


def prune(history: ChangeHistory) -> None:
    """The caller holds the project's lock."""
    if any(name.startswith(history.folder.name) for name in names_in(changes_dir() / "journals")):
        return
    with suppress(FileNotFoundError):
        if _age(history.folder / "latest") > MAX_AGE_SECONDS:
            (history.folder / "latest").unlink()
    with closing(Packs(history.folder)) as packs:
        needed = _drop_old_steps(history, packs)
        # A running session keeps content without the project's lock, before any record names it.
        if not any(session.lock.is_held() for session in history.sessions()):
            _free(packs, needed)


def _drop_old_steps(history: ChangeHistory, packs: Packs) -> set[str]:
    """Returns the packs that are still needed."""
    needed = packs.needed_by(history.latest_snapshot().packs)
    sessions = history.sessions()
    steps: list[Step] = []
    for session in sessions:
        if staging := session.overlay():
            needed |= packs.needed_by(staging.base.packs | staging.pinned_packs)
        for name in names_in(session.folder / "steps"):
            with suppress(Damaged):
                steps += filter(None, [Step.load(session.folder / "steps" / name)])
    sizes, spent, free = _sizes(history), 0, free_bytes(history.folder)
    for rank, step in enumerate(sorted(steps, key=lambda step: step.time, reverse=True)):
        own = packs.needed_by(step.packs) - needed
        spent += sum(sizes.get(name, 0) for name in own) if rank else 0
        room = free // 2 if _age(step.file) <= FRESH_SECONDS else 0
        fits = rank < MAX_STEPS and spent <= max(MAX_HISTORY_BYTES, room)
        if (fits or step.changes is None) and _age(step.file) <= MAX_AGE_SECONDS:
            needed |= own
        else:
            step.remove()
    for session in sessions:
        in_use = session.overlay_dir.exists() or session.lock.is_held()
        if not in_use and not names_in(session.folder / "steps"):
            session.remove()
    return needed


def _free(packs: Packs, needed: set[str]) -> None:
    unused = set(names_in(packs.folder)) - needed
    partly_used = {
        name for name in packs.needed_by(unused) & needed if name.startswith(DATA_PREFIX)
    }
    for name in unused:
        (packs.folder / name).unlink()
    if unused:
        packs.index.keep_only(needed)
    if partly_used and sys.platform == "linux":
        # Where a page cannot be read, the chunks in use are unknown, so they all stay.
        with suppress(Damaged, OSError, ValueError):
            for name, ranges in _ranges_in_use(packs, needed, partly_used).items():
                _punch_holes(packs.folder / name, ranges)


def _ranges_in_use(
    packs: Packs, needed: set[str], among: set[str]
) -> dict[str, set[tuple[int, int]]]:
    ranges: dict[str, set[tuple[int, int]]] = {name: set() for name in among}
    for name in needed:
        if name.startswith(LIST_PREFIX) and among & packs.needed_by([name]):
            for page, chunks in packs.pages(name):
                for pack, start, size, _ in (page, *(blob for _, blob in chunks)):
                    if pack in among:
                        ranges[pack].add((start, start + size))
    return ranges


def _punch_holes(pack: Path, in_use: set[tuple[int, int]]) -> None:
    """Give back the blocks between the ranges, which stay where they are."""
    with pack.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        end, page = 0, mmap.PAGESIZE
        for start, next_end in [*sorted(in_use), (len(mapped), 0)]:
            first, last = end + -end % page, min(start, len(mapped)) // page * page
            if sys.platform == "linux" and first < last:
                mapped.madvise(mmap.MADV_REMOVE, first, last - first)
            end = max(end, next_end)


def _sizes(history: ChangeHistory) -> dict[str, int]:
    sizes = {}
    for name in names_in(history.folder / "packs"):
        found = os.lstat(f"{history.folder}/packs/{name}")
        # A hard link costs nothing while the project still has the file.
        is_shared = name.startswith(LINK_PREFIX) and found.st_nlink > 1
        sizes[name] = 0 if is_shared else min(found.st_size, found.st_blocks * 512)
    return sizes


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime
