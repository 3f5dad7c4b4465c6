"""Edits a reflog entry by entry. The stash is one: its log is the only record of older entries."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from cake.core.changes.store.content import Store
from cake.core.entries import Entry

MAX_LOG_BYTES = 64 << 20


class LogLine(NamedTuple):
    old: bytes
    new: bytes
    rest: bytes

    @property
    def key(self) -> tuple[bytes, bytes]:
        """Git rewrites `old` when it drops the entry before."""
        return self.new, self.rest

    @property
    def is_commit(self) -> bool:
        """Whether `git commit` wrote it."""
        return self.rest.partition(b"\t")[2].startswith((b"commit: ", b"commit ("))

    @property
    def second(self) -> int:
        found = re.search(rb"> (\d{1,12}) ", self.rest)
        return int(found[1]) if found else 0


def read(store: Store, entry: Entry | None) -> list[LogLine]:
    data = store.read(entry, MAX_LOG_BYTES) or b""
    rows = (line.split(b" ", 2) for line in data.split(b"\n"))
    return [LogLine(*row) for row in rows if len(row) == 3]


def dump(lines: Iterable[LogLine]) -> bytes:
    return b"".join(b" ".join(line) + b"\n" for line in lines)


def only_in(lines: list[LogLine], other: list[LogLine]) -> list[int]:
    """The places of the entries that `other` lacks."""
    spare, places = Counter(line.key for line in other), []
    for place, line in enumerate(lines):
        spare[line.key] -= 1
        if spare[line.key] < 0:
            places.append(place)
    return places


def between(lines: list[LogLine], old: bytes, new: bytes) -> list[LogLine]:
    """The latest entries that lead from one value to another, if there are such."""
    end = max((n + 1 for n, line in enumerate(lines) if line.new == new), default=0)
    starts = (n for n, line in enumerate(lines[:end]) if line.old.strip(b"0") == old.strip(b"0"))
    return lines[max(starts, default=end) : end] if old != new else []


def since_renaming(lines: list[LogLine]) -> list[LogLine]:
    """A branch that is renamed or copied brings its old entries along."""
    places = (n for n, line in enumerate(lines) if b"\tBranch: " in line.rest)
    return lines[max(places, default=0) :]


def revised(
    lines: list[LogLine], old: list[LogLine], new: list[LogLine], *, append: bool
) -> list[LogLine]:
    """`lines` with the change from `old` to `new`.

    Added entries go to the end if `append`, and otherwise behind the one that they followed.
    """
    if lines == old:
        return new
    result = list(lines)
    for place in only_in(old, new):
        if (found := _last(result, old[place])) is not None:
            gone = result.pop(found)
            if found < len(result):
                result[found] = result[found]._replace(old=gone.old)
    for place in sorted(set(only_in(new, old)) & set(only_in(new, result))):
        earlier = (_last(result, line) for line in reversed(new[:place]))
        at = len(result) if append else next((n + 1 for n in earlier if n is not None), 0)
        result.insert(at, new[place]._replace(old=result[at - 1].new) if at else new[place])
        if at + 1 < len(result):
            result[at + 1] = result[at + 1]._replace(old=new[place].new)
    return result


def _last(lines: list[LogLine], wanted: LogLine) -> int | None:
    return next((n for n in reversed(range(len(lines))) if lines[n].key == wanted.key), None)
