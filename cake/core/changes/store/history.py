"""A project's index of sessions: the steps that can be undone, and the overlay that is pending."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from cake.config.project import Project
from cake.core.changes.progress import Show
from cake.core.changes.roots import Layer, Roots
from cake.core.changes.store import place, records, scan
from cake.core.changes.store.content import Store
from cake.core.changes.store.packs import LINK_PREFIX, Packs
from cake.core.changes.store.snapshot import EMPTY, Snapshot, Watch
from cake.core.changes.store.steps import Step
from cake.core.disk import Disk
from cake.core.entries import Entry, dump_entry, load_entry
from cake.errors import CakeError, SetupError, explained
from cake.store.files import private_dir
from cake.store.sessions import is_aside, read_records
from cake.text import some

Stamps = dict[str, tuple[int, int] | None]
"""The size and the change time of each pack."""


class Overlay(NamedTuple):
    """Staged writes, and the host as it was when each path was first written."""

    folder: Path
    roots: Roots
    lowers: tuple[str, ...]
    ephemeral: bool
    base: Snapshot
    pins: dict[str, Entry | None]
    """Overrides `base` for the paths that were staged before it was taken."""
    pinned_packs: frozenset[str] = frozenset()

    @property
    def layers(self) -> list[Layer]:
        return [
            Layer(Path(lower), self.folder / f"{index}/upper", self.folder / f"{index}/work")
            for index, lower in enumerate(self.lowers)
        ]

    def save(self) -> None:
        pins = {path: dump_entry(entry) for path, entry in self.pins.items()}
        plain = {"folder": None, "roots": tuple(self.roots), "base": self.base.dump(), "pins": pins}
        records.write_record(self.folder / "record", self._asdict() | plain)

    @staticmethod
    def load(folder: Path) -> "Overlay | None":
        if (record := records.read_record(folder / "record")) is None:
            return None
        return Overlay(**record)._replace(
            folder=folder,
            roots=Roots(*record["roots"]),
            base=Snapshot.load(record["base"]),
            pins={path: load_entry(row) for path, row in record["pins"].items()},
        )


class SessionChanges:
    def __init__(self, project_dir: Path, session_id: str) -> None:
        if not re.fullmatch(r"[\w-][\w.-]{0,199}", session_id):
            raise SetupError(f"{session_id[:200]!r} is not a session id; see `cake sessions list`")
        self.id = session_id
        self.is_named = False
        self.folder = project_dir / "sessions" / session_id
        self.overlay_dir = self.folder / "overlay"
        self.lock = records.Lock(self.folder / "lock")
        """Held while the overlay is mounted, or a prompt writes to the host."""
        self.marker = project_dir / "running" / session_id
        """Exists from then until a clean end, and its time is the last sign of life."""

    def claim(self) -> None:
        if not self.lock.acquire():
            raise SetupError("another cake is using this session; wait for it, or use --fork")
        private_dir(self.marker.parent)
        self.marker.write_text("")

    def overlay(self) -> Overlay | None:
        return Overlay.load(self.overlay_dir)

    def offered_overlay(self) -> Overlay | None:
        """One that came unasked must be named, or `cake apply` could take work that nobody saw."""
        staging = self.overlay()
        if staging is None or self.is_named:
            return staging
        with suppress(OSError, CakeError):
            if (next(read_records(self.id), None) or {}).get("kind") == "unattended":
                return None
        return None if staging.ephemeral or is_aside(self.id) else staging

    @property
    def is_unchosen_attempt(self) -> bool:
        """Whether it is staged, has not won and was not named."""
        return not self.is_named and is_aside(self.id) and self.overlay_dir.exists()

    def steps(self) -> Iterator[Step]:
        """Newest first."""
        for name in reversed(records.names_in(self.folder / "steps")):
            if step := Step.load(self.folder / "steps" / name):
                yield step

    def new_step(self, label: str, roots: Roots, before: Snapshot, origin: Snapshot) -> Step:
        last = records.names_in(self.folder / "steps")[-1:]
        file = self.folder / f"steps/{int(last[0]) + 1 if last else 1:08}"
        return Step(file, label, roots, before, origin, time.time_ns())

    def touch(self) -> None:
        """Make this the latest session."""
        now = time.time_ns()
        os.utime(self.folder, ns=(now, now))

    def remove(self) -> None:
        with Disk() as disk:
            disk.remove_tree(str(self.folder))


class ChangeHistory:
    def __init__(self, project_key: str) -> None:
        self.folder = records.changes_dir() / project_key
        self.lock = records.Lock(self.folder / "lock")
        """Held while anything is added to or taken from the folder."""

    @staticmethod
    def of(project: Project) -> "ChangeHistory":
        """Also if the project had another name or place when its history was made."""
        history = ChangeHistory(project.key)
        with explained("find the project's snapshots", SetupError):
            place.follow(history.folder, str(project.root))
        return history

    def session(self, session_id: str) -> SessionChanges:
        return SessionChanges(self.folder, session_id)

    def sessions(self) -> list[SessionChanges]:
        """Newest first."""
        times = {}
        for name in records.names_in(self.folder / "sessions"):
            with suppress(FileNotFoundError):
                times[name] = os.stat(f"{self.folder}/sessions/{name}").st_mtime_ns
        return [self.session(name) for name in sorted(times, key=times.__getitem__, reverse=True)]

    def latest_snapshot(self) -> Snapshot:
        return self._latest()[0]

    def snapshot(
        self,
        store: Store,
        roots: Roots,
        progress: Show,
        since: Snapshot | None = None,
        watch: Watch = None,
        *,
        quick: bool = False,
    ) -> Snapshot:
        """With `since` it only has to show what changed, not to bring anything back.

        With `quick`, dependency folders and large files may be left for `complete`.
        """
        place.remember(self.folder, roots.workspace)
        last, stamps = self._latest()
        doubted = set() if since else _doubted(store, last, stamps)
        taken = scan.take_snapshot(
            store, roots.paths, since or last, progress, watch, not since, doubted
        )
        self._save_latest(store, taken, stamps if since else {})
        return taken if since or quick else self.complete(store, taken, progress, watch)

    def complete(
        self, store: Store, snapshot: Snapshot, progress: Show, watch: Watch = None
    ) -> Snapshot:
        """The snapshot with what it put off, which must be copied before anything is written."""
        if snapshot.deferred:
            snapshot = scan.complete(store, snapshot, progress, watch)
            self._save_latest(store, snapshot, self._latest()[1])
        return snapshot

    def flush(self, packs: set[str]) -> None:
        with closing(Packs(self.folder)) as kept:
            for name in kept.needed_by(packs):
                if not name.startswith(LINK_PREFIX):
                    with suppress(FileNotFoundError):
                        os.fsync(kept.descriptor(name))

    def _latest(self) -> tuple[Snapshot, Stamps]:
        with suppress(records.Damaged):
            record = records.read_record(self.folder / "latest")
            # What format 1 kept has no checksums, so new snapshots do not build on it.
            if record and "stamps" in record:
                return Snapshot.load(record["snapshot"]), record["stamps"]
        return EMPTY, {}

    def _save_latest(self, store: Store, snapshot: Snapshot, earlier: Stamps) -> None:
        """A pack keeps its `earlier` stamp, since damage done meanwhile is yet to be looked for."""
        names = store.packs.needed_by(snapshot.packs)
        stamps = {name: earlier.get(name) or _stamp(store, name) for name in names}
        records.write_cache(self.folder / "latest", {"snapshot": snapshot.dump(), "stamps": stamps})


def _stamp(store: Store, name: str) -> tuple[int, int] | None:
    try:
        found = os.stat(f"{store.folder}/{name}")
    except FileNotFoundError:
        return None
    return found.st_size, found.st_ctime_ns


def _doubted(store: Store, last: Snapshot, stamps: Stamps) -> set[str]:
    """The packs that were touched since the last snapshot, or that a power cut shortened."""
    touched = {name for name, then in stamps.items() if not then or then != _stamp(store, name)}
    return {name for name in last.packs if touched and touched & store.packs.needed_by([name])}


def refuse_unchosen(sessions: list[SessionChanges]) -> NoReturn:
    """Neither such an attempt nor an older run may pass for the winner."""
    ids = some(session.id[:8] for session in sessions if session.is_unchosen_attempt)
    raise CakeError(
        f"no winning attempt is staged. Name one that has not won ({ids}), or drop those with"
        " `cake discard --attempts`"
    )


def workspace_of(session_start: str) -> str | None:
    """Where a session with changes ran, whichever project that is."""
    projects = map(ChangeHistory, records.names_in(records.changes_dir()))
    for session in (session for project in projects for session in project.sessions()):
        if session.id.startswith(session_start):
            with suppress(CakeError):
                if record := session.overlay() or next(session.steps(), None):
                    return record.roots.workspace
    return None
