"""What a prompt or an apply did to the host, call by call, and who wrote what."""

import os
import struct
import time
import zlib
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, Literal, NamedTuple

from cake.core.changes.roots import Roots
from cake.core.changes.store import records
from cake.core.changes.store.snapshot import Snapshot
from cake.core.entries import Change, dump_changes, load_changes

Author = Literal["run", "uncertain", "other"]

_FRAME = struct.Struct("<QI")
"""The length and the checksum of one entry in a log."""


class PathWrite(NamedTuple):
    """One observed change of one path. The content of both sides is in the store."""

    change: Change
    author: Author


class CallStep(NamedTuple):
    call_id: str
    """The tool call's id, or "" for what was written while no call ran."""
    caller: str
    """The id of the session or subagent that called."""
    label: str
    time: int
    writes: list[PathWrite]
    """In order. A path may come more than once, with different authors."""

    @staticmethod
    def of(changes: Iterable[Change], author: Author, label: str = "") -> "CallStep":
        """For changes that no tool call made."""
        return CallStep("", "", label, time.time_ns(), [PathWrite(c, author) for c in changes])

    def dump(self) -> tuple[Any, ...]:
        changes = dump_changes(write.change for write in self.writes)
        return *self[:4], changes, [write.author for write in self.writes]

    @staticmethod
    def load(fields: tuple[Any, ...]) -> "CallStep":
        call_id, caller, label, when, changes, authors = fields
        writes = list(map(PathWrite, load_changes(changes), authors))
        return CallStep(call_id, caller, label, when, writes)


class Undo(NamedTuple):
    time: int
    taken: frozenset[tuple[int, int]]
    """The index of a call and of one of its writes."""
    effects: list[Change]
    left: frozenset[tuple[int, int]] = frozenset()
    """What it tried to take, and could not."""


class Step(NamedTuple):
    """What one prompt or one apply did to the host."""

    file: Path
    label: str
    roots: Roots
    before: Snapshot
    origin: Snapshot
    """From before this run's first command, so its control files are the user's own."""
    time: int
    changes: list[Change] | None = None
    """How the tree at its end differs from `before`, by any author. None until it has ended."""
    calls: Sequence[CallStep] = ()
    undos: tuple[Undo, ...] = ()
    interrupted: bool = False
    idle: bool = False
    """Whether no call that can write ran in it."""

    @property
    def running(self) -> bool:
        return self.changes is None

    @property
    def tried(self) -> set[tuple[int, int]]:
        """The places of the writes that an undo could not take."""
        return {place for undo in self.undos for place in undo.left}

    def made_by(self, changes: list[Change]) -> "Step":
        """The step, ended, with one call that made `changes`."""
        return self._replace(changes=changes, calls=[CallStep.of(changes, "run", self.label)])

    def places_of(self, paths: Container[str]) -> frozenset[tuple[int, int]]:
        return frozenset(
            (number, index)
            for number, call in enumerate(self.calls)
            for index, write in enumerate(call.writes)
            if write.change.path in paths
        )

    @property
    def log(self) -> Path:
        """Holds the calls until the step ends, so that a killed run keeps them."""
        return self.file.with_name(f".{self.file.name}.calls")

    def written_by(self, *authors: Author) -> set[str]:
        writes = (write for call in self.calls for write in call.writes)
        return {write.change.path for write in writes if write.author in authors}

    @property
    def packs(self) -> set[str]:
        changes = [
            *(self.changes or ()),
            *(write.change for call in self.calls for write in call.writes),
            *(effect for undo in self.undos for effect in undo.effects),
        ]
        refs = (side.ref for change in changes for side in (change.old, change.new) if side)
        # A hard link to a file that the run left alone would only keep its space in use.
        whole = self.before.packs if self.changes is None else self.before.copies
        return {ref[0] for ref in refs if isinstance(ref, tuple)}.union(whole, self.origin.copies)

    def dump(self) -> dict[str, Any]:
        has_ended = self.changes is not None
        return self._asdict() | {
            "file": None,
            "roots": tuple(self.roots),
            "before": self.before.dump(),
            "origin": self.origin.dump(),
            "changes": dump_changes(self.changes or ()) if has_ended else None,
            "calls": [call.dump() for call in self.calls if has_ended],
            "undos": [(u.time, u.taken, dump_changes(u.effects), u.left) for u in self.undos],
        }

    def save(self) -> None:
        records.write_record(self.file, self.dump())
        if self.changes is not None:
            self.log.unlink(missing_ok=True)

    def remove(self) -> None:
        self.log.unlink(missing_ok=True)
        self.file.unlink(missing_ok=True)

    def append(self, call: CallStep) -> None:
        """Add to the log of a step that has not ended."""
        body = records.encode(call.dump())
        with open(os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "wb") as file:
            file.write(_FRAME.pack(len(body), zlib.crc32(body)) + body)

    @staticmethod
    def load(file: Path) -> "Step | None":
        if (record := records.read_record(file)) is None:
            return None
        step = Step(
            file,
            record["label"],
            Roots(*record["roots"]),
            Snapshot.load(record["before"]),
            Snapshot.load(record["origin"]),
            record["time"],
            changes=record["changes"] and load_changes(record["changes"]),
            interrupted=record["interrupted"],
            idle=record.get("idle", False),
        )
        if "calls" not in record:
            return _with_one_call(step, record)
        calls = list(map(CallStep.load, record["calls"]))
        if step.running:
            calls = reduce(extended, _logged(step.log), calls)
        undos = (Undo(t, took, load_changes(rows), left) for t, took, rows, left in record["undos"])
        return step._replace(calls=calls, undos=tuple(undos))


def extended(calls: Sequence[CallStep], part: CallStep) -> list[CallStep]:
    """A long call is logged in parts."""
    if calls and calls[-1][:4] == part[:4]:
        return [*calls[:-1], part._replace(writes=calls[-1].writes + part.writes)]
    return [*calls, part]


def _logged(log: Path) -> Iterator[CallStep]:
    """Up to the entry that a kill or a full disk cut short."""
    try:
        data = log.read_bytes()
    except FileNotFoundError:
        return
    start = 0
    while start + _FRAME.size < len(data):
        size, checksum = _FRAME.unpack_from(data, start)
        start += _FRAME.size + size
        body = data[start - size : start]
        if not body or zlib.crc32(body) != checksum:
            return
        yield CallStep.load(records.decode(body, log))


def _with_one_call(step: Step, record: dict[str, Any]) -> Step:
    """For a record from before steps had calls."""
    if step.running:
        return step
    authors: dict[str, Author] = dict.fromkeys(record["contested"], "uncertain")
    authors.update(dict.fromkeys(record["others"], "other"))
    writes = [PathWrite(change, authors.get(change.path, "run")) for change in step.changes or ()]
    step = step._replace(calls=[CallStep("", "", step.label, step.time, writes)])
    undos = (
        Undo(t, step.places_of(paths), load_changes(rows)) for t, paths, rows in record["undos"]
    )
    return step._replace(undos=tuple(undos), idle=all(w.author == "other" for w in writes))
