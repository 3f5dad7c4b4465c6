"""Removes old snapshots. Staged work is never removed."""

import os
import time
from contextlib import suppress
from pathlib import Path

from cake.core.changes.store.content import LINK_PREFIX
from cake.core.changes.store.history import ChangeHistory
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
    needed = set(history.latest_snapshot().packs)
    sessions = history.sessions()
    steps: list[Step] = []
    for session in sessions:
        if staging := session.overlay():
            needed |= staging.base.packs | staging.pinned_packs
        for name in names_in(session.folder / "steps"):
            with suppress(Damaged):
                steps += filter(None, [Step.load(session.folder / "steps" / name)])
    sizes, spent, free = _sizes(history), 0, free_bytes(history.folder)
    for rank, step in enumerate(sorted(steps, key=lambda step: step.time, reverse=True)):
        spent += sum(sizes.get(name, 0) for name in step.packs - needed) if rank else 0
        room = free // 2 if _age(step.file) <= FRESH_SECONDS else 0
        fits = rank < MAX_STEPS and spent <= max(MAX_HISTORY_BYTES, room)
        if (fits or step.changes is None) and _age(step.file) <= MAX_AGE_SECONDS:
            needed |= step.packs
        else:
            step.file.unlink()
    for session in sessions:
        in_use = session.overlay_dir.exists() or session.lock.is_held()
        if not in_use and not names_in(session.folder / "steps"):
            session.remove()
    for name in sizes.keys() - needed:
        (history.folder / "packs" / name).unlink()


def _sizes(history: ChangeHistory) -> dict[str, int]:
    sizes = {}
    for name in names_in(history.folder / "packs"):
        found = os.lstat(f"{history.folder}/packs/{name}")
        # A hard link costs nothing while the project still has the file.
        sizes[name] = 0 if name.startswith(LINK_PREFIX) and found.st_nlink > 1 else found.st_size
    return sizes


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime
