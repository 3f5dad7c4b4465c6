"""Compares and merges texts line by line."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from io import BytesIO
from typing import NamedTuple

MAX_TEXT_BYTES = 16 << 20

# difflib takes minutes on long texts with many edits, so it gets only short stretches.
_MAX_LINE_PAIRS = 250_000


class LineEdit(NamedTuple):
    """Lines `start` to `end` of the old text become `lines`."""

    start: int
    end: int
    lines: Sequence[bytes]


def split(text: bytes) -> list[bytes]:
    """At LF only, as git does."""
    return BytesIO(text).readlines()


def is_text(data: bytes | None) -> bool:
    return data is not None and b"\0" not in data


def edits(old: Sequence[bytes], new: Sequence[bytes]) -> list[LineEdit]:
    found: list[LineEdit] = []
    i = j = 0
    for next_i, next_j in [*(_anchors(old, new) if old and new else ()), (len(old), len(new))]:
        if (i, j) != (next_i, next_j):
            found += _between(old[i:next_i], new[j:next_j], i)
        i, j = next_i + 1, next_j + 1
    return found


def merge(base: bytes, ours: bytes, theirs: bytes, *, mark: bool = False) -> bytes | None:
    """None if the two sides made different edits to the same or neighbouring lines.

    With `mark`, both versions of such lines are kept, between git's conflict markers.
    """
    old = split(base)
    sides = enumerate((ours, theirs))
    both = sorted((edit, side) for side, text in sides for edit in edits(old, split(text)))
    merged: list[bytes] = []
    done = index = 0
    while index < len(both):
        start, end, _ = both[index][0]
        touching: tuple[list[LineEdit], list[LineEdit]] = [], []
        while index < len(both) and both[index][0].start <= end:
            edit, side = both[index]
            touching[side].append(edit)
            end, index = max(end, edit.end), index + 1
        versions = [_edited(old, start, end, made) for made in touching if made]
        merged += old[done:start]
        if versions[0] == versions[-1]:
            merged.append(versions[0])
        elif mark:
            mine, other = (v + b"\n" if v and not v.endswith(b"\n") else v for v in versions)
            merged.append(b"<<<<<<< yours\n%s=======\n%s>>>>>>> brought back\n" % (mine, other))
        else:
            return None
        done = end
    return b"".join([*merged, *old[done:]])


def _edited(old: Sequence[bytes], start: int, end: int, made: Sequence[LineEdit]) -> bytes:
    text: list[bytes] = []
    for edit in made:
        text += [*old[start : edit.start], *edit.lines]
        start = edit.end
    return b"".join([*text, *old[start:end]])


def _anchors(old: Sequence[bytes], new: Sequence[bytes]) -> list[tuple[int, int]]:
    """The longest run of lines that occur once in each text, in the same order."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: j for j, line in enumerate(new) if in_new[line] == 1 == in_old[line]}
    pairs = [(i, places[line]) for i, line in enumerate(old) if line in places]
    ends: list[int] = []
    lengths = []
    for _, j in pairs:
        lengths.append(length := bisect_left(ends, j))
        ends[length : length + 1] = [j]
    run: list[tuple[int, int]] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(ends) - len(run) - 1:
            run.append(pair)
    return run[::-1]


def _between(old: Sequence[bytes], new: Sequence[bytes], offset: int) -> Iterator[LineEdit]:
    head = _shared(old, new)
    old, new, offset = old[head:], new[head:], offset + head
    tail = _shared(old[::-1], new[::-1])
    old, new = old[: len(old) - tail], new[: len(new) - tail]
    if 0 < len(old) * len(new) <= _MAX_LINE_PAIRS:
        for tag, i, end_i, j, end_j in SequenceMatcher(None, old, new).get_opcodes():
            if tag != "equal":
                yield LineEdit(offset + i, offset + end_i, new[j:end_j])
    elif old or new:
        yield LineEdit(offset, offset + len(old), new)


def _shared(old: Sequence[bytes], new: Sequence[bytes]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(old), len(new)))
