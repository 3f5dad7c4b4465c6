"""Finds each command's processes from outside, so that the sandbox itself stays idle."""

import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cake.core.procfs import ProcessStatus, listed_processes, process_status, written_files


class CommandTree(NamedTuple):
    """What still runs of one command, below the worker's subreaper for it."""

    subreaper: int
    members: list[ProcessStatus]

    @property
    def threads(self) -> int:
        return sum(member.threads for member in self.members)

    @property
    def resident(self) -> int:
        """Too much, since a shared page counts once for each process."""
        return sum(member.resident for member in self.members)

    @property
    def started(self) -> int:
        return min(member.started for member in self.members)

    @property
    def kernel_ticks(self) -> int:
        return sum(member.kernel_ticks for member in self.members)

    def counted(self, file: str, *names: str) -> dict[str, int]:
        """Sums of the lines in each /proc/PID/`file`, of those that can be read."""
        counts = [read_counts(f"/proc/{member.pid}/{file}") for member in self.members]
        return {name: sum(each.get(name, 0) for each in counts) for name in names}

    def written_files(self) -> Iterator[tuple[str, os.stat_result]]:
        """The regular files that are open for writing, each by its path in /proc."""
        for member in self.members:
            yield from written_files(member.pid)

    def kill(self) -> None:
        """The worker takes the subreaper's death as the command's, and ends what is left."""
        with suppress(OSError):
            os.kill(self.subreaper, signal.SIGKILL)
        # No fork outruns a signal to its group. The subreaper's session holds no outsider.
        for group in {member.group for member in self.members if member.group > 1}:
            with suppress(OSError):
                os.killpg(group, signal.SIGKILL)


class TreeFinder:
    def __init__(self, supervisor: int) -> None:
        self._supervisor = supervisor
        self._outsiders: set[tuple[int, int]] = set()

    def find(self) -> list[CommandTree]:
        present = set(listed_processes().items())
        self._outsiders &= present
        unknown = dict(present - self._outsiders)
        children: dict[int, list[ProcessStatus]] = {}
        for pid in unknown.keys() - {self._supervisor}:
            with suppress(OSError, IndexError):
                member = process_status(pid)
                children.setdefault(member.parent, []).append(member)
        # No outsider ever moves in, so each is read only once.
        outside = _below([0, *(pid for pid, _ in self._outsiders)], children)
        self._outsiders |= {(member.pid, unknown[member.pid]) for member in outside}
        return [
            CommandTree(subreaper.pid, members)
            for worker in children.pop(self._supervisor, [])
            for subreaper in children.pop(worker.pid, [])
            # Any other child is an orphan that the worker is about to end.
            if subreaper.name == "cake-worker" and (members := _below([subreaper.pid], children))
        ]


def read_counts(path: str) -> dict[str, int]:
    """The `name: number` lines of a file in /proc, in bytes. Empty if it cannot be read."""
    try:
        rows = [line.split() for line in Path(path).read_text("latin-1").splitlines()]
    except OSError:
        return {}
    return {
        row[0].rstrip(":"): int(row[1]) * (1024 if row[2:] == ["kB"] else 1)
        for row in rows
        if len(row) > 1 and row[1].isdecimal()
    }


def _below(pids: Iterable[int], children: dict[int, list[ProcessStatus]]) -> list[ProcessStatus]:
    found = [child for pid in pids for child in children.pop(pid, [])]
    for member in found:
        found += children.pop(member.pid, [])
    return found
