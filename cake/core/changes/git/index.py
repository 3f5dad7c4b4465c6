"""Reads and merges git's index, which `git status` rewrites without changing what it says.

Git itself is not asked, since the index may be a model's. The format is in gitformat-index(5).
Nor is dulwich, which misreads a version 4 name that drops 128 bytes or more of the one before it.
"""

import hashlib
import os
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from types import MappingProxyType
from typing import NamedTuple

MAX_INDEX_BYTES = 256 << 20

_STAT_BYTES = 40
_SUBMODULE = struct.pack(">I", 0o160000)
_EXTENDED, _STAGE, _NAME_LENGTH = 0x4000, 0x3000, 0x0FFF


class Staged(NamedTuple):
    meaning: tuple[bytes, bytes, int, bytes]
    """The mode, the object, the flags and the extended flags."""
    stat: bytes


class Index(NamedTuple):
    algorithm: str
    entries: dict[tuple[bytes, int], Staged]
    """By path and merge stage."""
    extensions: Mapping[bytes, bytes] = MappingProxyType({})


def parse(data: bytes | None) -> Index | None:
    """None if the index is damaged, or not whole by itself."""
    if not data or data[:8] not in (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3", b"DIRC\0\0\0\4"):
        return None
    algorithm = "sha256" if data.endswith(hashlib.sha256(data[:-32]).digest()) else "sha1"
    width = hashlib.new(algorithm).digest_size
    extensions = {}
    try:
        entries, offset = _entries(data, width)
        while offset < len(data) - width:
            name, size = struct.unpack_from(">4sI", data, offset)
            # Only an extension whose name starts with a capital may be passed over.
            if not name[:1].isupper():
                return None
            offset += 8 + size
            extensions[name] = data[offset - size : offset]
    except (struct.error, ValueError, IndexError):
        return None
    return Index(algorithm, entries, extensions) if offset == len(data) - width else None


def says_the_same(one: bytes | None, other: bytes | None) -> bool:
    first, second = parse(one), parse(other)
    return bool(first and second and _meanings(first) == _meanings(second))


def folder_test(data: bytes) -> Callable[[str], bool]:
    """Whether a folder holds tracked files. It searches, since every snapshot asks."""
    if data[7:8] == b"\4" and (index := parse(data)):
        data = _dump(index)

    @cache
    def starts(text: str) -> list[int]:
        return [found.start() for found in re.finditer(re.escape(os.fsencode(text)), data)]

    def tracks(folder: str) -> bool:
        # A name comes after two bytes of flags, and holds no NUL itself.
        places = starts(f"{os.path.basename(folder)}/") and starts(f"{folder}/")
        return any(0 in data[place - 2 : place] for place in places)

    return tracks


def merge(
    base: bytes | None,
    ours: bytes | None,
    theirs: bytes | None,
    *,
    committed: Mapping[bytes, bytes] = MappingProxyType({}),
) -> tuple[bytes | None, bool]:
    """Also whether no path was staged differently by both sides. Such a path stays as ours.

    So does one for which ours holds the object in `committed`, where zeros stand for none.
    Empty bytes are a missing index. The result is None if a side cannot be read.
    """
    parsed = [Index("", {}) if data == b"" else parse(data) for data in (base, ours, theirs)]
    old, mine, other = parsed
    if not (old and mine and other):
        return None, False
    before, left, right = map(_by_path, (old, mine, other))
    changed = {name for name in before.keys() | right.keys() if before.get(name) != right.get(name)}
    changed = {name for name in changed if left.get(name) != right.get(name)}
    taken = {name for name in changed if left.get(name) == before.get(name)}
    is_clean = taken == changed
    for name in taken & committed.keys():
        staged = mine.entries.get((name, 0))
        if committed[name] == (staged.meaning[1] if staged else bytes(len(committed[name]))):
            taken.remove(name)
    if not taken:
        return ours, is_clean
    if left == before and taken == changed:
        return theirs, True
    merged = {key: staged for key, staged in mine.entries.items() if key[0] not in taken}
    # A file cannot be staged where the other side has staged a folder, nor the other way round.
    files = {name for name, _ in merged}
    folders = {folder for name in files for folder in _folders(name)}
    fitting = {name for name in taken if name not in folders and files.isdisjoint(_folders(name))}
    merged |= {key: staged for key, staged in other.entries.items() if key[0] in fitting}
    is_clean &= right.keys().isdisjoint(taken - fitting)
    return _dump(Index(mine.algorithm or other.algorithm, merged)), is_clean


def objects_in(data: bytes | None) -> set[str] | None:
    """The objects that an index needs. None if that is not known."""
    if data == b"":
        return set()
    if not (index := parse(data)) or b"REUC" in index.extensions:
        return None
    meanings = (staged.meaning for staged in index.entries.values())
    found = {oid.hex() for mode, oid, _, _ in meanings if mode != _SUBMODULE}
    width = hashlib.new(index.algorithm).digest_size
    trees = re.findall(rb"(?s)\0\d+ \d+\n(.{%d})" % width, index.extensions.get(b"TREE", b""))
    return found.union(tree.hex() for tree in trees if index.entries)


def _folders(name: bytes) -> Iterator[bytes]:
    while name := name.rpartition(b"/")[0]:
        yield name


def _by_path(index: Index) -> dict[bytes, list[object]]:
    """The stages of a conflict go together."""
    found: dict[bytes, list[object]] = {}
    for (name, _), staged in index.entries.items():
        found.setdefault(name, []).append(staged.meaning)
    return found


def _meanings(index: Index) -> dict[tuple[bytes, int], object]:
    return {key: staged.meaning for key, staged in index.entries.items()}


def _entries(data: bytes, width: int) -> tuple[dict[tuple[bytes, int], Staged], int]:
    version, count = struct.unpack_from(">II", data, 4)
    fixed = struct.Struct(f">{_STAT_BYTES}s{width}sH")
    entries, offset, name = {}, 12, b""
    for _ in range(count):
        stat, oid, flags = fixed.unpack_from(data, offset)
        start = offset + fixed.size
        extended = data[start : start + 2] if flags & _EXTENDED else b""
        start += len(extended)
        if version == 4:
            dropped, start = _varint(data, start)
            end = data.index(0, start)
            name, offset = name[: len(name) - dropped] + data[start:end], end + 1
        else:
            end = data.index(0, start)
            name, offset = data[start:end], offset + (end - offset + 8 & ~7)
        if len(name) > _NAME_LENGTH:
            raise ValueError("the path is too long")
        entries[name, flags & _STAGE] = Staged((stat[24:28], oid, flags, extended), stat)
    return entries, offset


def _varint(data: bytes, offset: int) -> tuple[int, int]:
    value = -1
    for index in range(offset, offset + 4):
        value = (value + 1) << 7 | data[index] & 0x7F
        if data[index] < 0x80:
            return value, index + 1
    raise ValueError("the number is too long")


def _dump(index: Index) -> bytes:
    parts = [b"DIRC", struct.pack(">II", 3, len(index.entries))]
    for (name, _), ((mode, oid, flags, extended), _) in sorted(index.entries.items()):
        # Without times, git compares each file's content once instead of trusting a stale `stat`.
        stat = bytes(24) + mode + bytes(12)
        entry = stat + oid + struct.pack(">H", flags) + extended + name
        parts.append(entry + bytes(8 - len(entry) % 8))
    body = b"".join(parts)
    return body + hashlib.new(index.algorithm, body).digest()
