"""A project's index of sessions: the steps that can be undone, and the overlay that is pending."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cake.core.changes.progress import Show
from cake.core.changes.roots import Layer, Roots
from cake.core.changes.store import records
from cake.core.changes.store.content import Store
from cake.core.changes.store.scan import take_snapshot
from cake.core.changes.store.snapshot import EMPTY, Snapshot, Watch
from cake.core.changes.store.steps import Step
from cake.core.disk import Disk
from cake.core.entries import Entry, dump_entry, load_entry
from cake.errors import CakeError, SetupError
from cake.store.files import private_dir
from cake.store.sessions import read_records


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
        return None if staging.ephemeral else staging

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
        with suppress(records.Damaged, FileNotFoundError):
            record = records.read_record(self.folder / "latest")
            # Packs are not flushed until a step needs them, so a power cut may have shortened one.
            if record and all(
                os.stat(f"{self.folder}/packs/{name}").st_size >= size
                for name, size in record["sizes"].items()
            ):
                return Snapshot.load(record["snapshot"])
        return EMPTY

    def snapshot(
        self,
        store: Store,
        roots: Roots,
        progress: Show,
        since: Snapshot | None = None,
        watch: Watch = None,
    ) -> Snapshot:
        """With `since` it only has to show what changed, not to bring anything back."""
        last = since or self.latest_snapshot()
        taken = take_snapshot(store, roots.paths, last, progress, watch, must_keep=not since)
        sizes = {name: os.stat(f"{store.folder}/{name}").st_size for name in taken.packs}
        records.write_cache(self.folder / "latest", {"snapshot": taken.dump(), "sizes": sizes})
        return taken

    def flush(self, packs: set[str]) -> None:
        for name in packs:
            if name.startswith("pack-"):
                with suppress(FileNotFoundError), (self.folder / "packs" / name).open("rb") as file:
                    os.fsync(file.fileno())


def workspace_of(session_start: str) -> str | None:
    """Where a session with changes ran, whichever project that is."""
    projects = map(ChangeHistory, records.names_in(records.changes_dir()))
    for session in (session for project in projects for session in project.sessions()):
        if session.id.startswith(session_start):
            with suppress(CakeError):
                if record := session.overlay() or next(session.steps(), None):
                    return record.roots.workspace
    return None
