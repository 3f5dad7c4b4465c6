"""Reads the content behind entries, whether it is live or kept in a project's packs.

A pack is the contents of many files and folder listings, end to end: one file to create where a
copy of the tree would create thousands. A file too large to copy is a hard link beside the packs.
"""

import os
import stat
import zlib
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO, Self

from cake.core.changes.store.records import Damaged, decode
from cake.core.disk import Disk
from cake.core.entries import Entry, is_dir, is_file

CHUNK = 1 << 20
LINK_PREFIX = "link-"
NO_CHECKSUM = -1
_OPEN_PACKS = 32


def is_linked(entry: Entry) -> bool:
    return isinstance(entry.ref, tuple) and entry.ref[0].startswith(LINK_PREFIX)


def checksum(file: BinaryIO) -> int:
    total = 0
    while chunk := file.read(CHUNK):
        total = zlib.crc32(chunk, total)
    return total


class Store:
    def __init__(self, project_dir: Path) -> None:
        self.folder = project_dir / "packs"
        self.disk = Disk()
        self._packs: dict[str, int] = {}
        self._listings: dict[tuple[str, int, int], dict[str, Entry]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.disk.close()
        self._close_packs()

    def listing(self, entry: Entry | None) -> dict[str, Entry]:
        """Empty for anything but a folder whose contents are known."""
        if entry is None or not entry.ref or not is_dir(entry) or isinstance(entry.ref, bytes):
            return {}
        if isinstance(entry.ref, str):
            return self.disk.listing(entry.ref)
        if entry.ref not in self._listings:
            rows = self.rows(entry.ref)
            self._listings[entry.ref] = {name: Entry._make(row) for name, row in rows.items()}
        return self._listings[entry.ref]

    def rows(self, ref: tuple[str, int, int]) -> dict[str, Any]:
        """A kept listing as plain tuples."""
        rows: dict[str, Any] = decode(self._read(*ref), self.folder / ref[0])
        return rows

    def chunks(self, entry: Entry) -> Iterator[bytes]:
        if isinstance(entry.ref, bytes):
            yield from (entry.ref[at : at + CHUNK] for at in range(0, len(entry.ref), CHUNK))
        elif isinstance(entry.ref, tuple) and not is_linked(entry):
            pack, start, size = entry.ref
            for offset in range(0, size, CHUNK):
                yield self._read(pack, start + offset, min(CHUNK, size - offset))
        else:
            with self._open(entry) as file:
                while chunk := file.read(CHUNK):
                    yield chunk

    def read(self, entry: Entry | None, limit: int) -> bytes | None:
        """A file's content or a link's target; None if it is longer than `limit` or not kept."""
        if entry is None or entry.kind in (stat.S_IFDIR, stat.S_IFIFO):
            return b""
        if not is_file(entry):
            return os.fsencode(str(entry.ref))
        if entry.size > limit or not self.intact(entry):
            return None
        return b"".join(self.chunks(entry))

    def intact(self, entry: Entry) -> bool:
        """Whether the content can still be had. A write in place spoils a hard link."""
        if not isinstance(entry.ref, tuple) or not is_linked(entry):
            return entry.ref is not None
        name, expected, _ = entry.ref
        link = self.disk.entry(f"{self.folder}/{name}")
        if link is None or (link.size, link.mtime) != (entry.size, entry.mtime):
            return False
        if expected == NO_CHECKSUM or link.ctime == entry.ctime:
            return True
        with self._open(entry) as file:
            return checksum(file) == expected

    def same(self, one: Entry | None, other: Entry | None) -> bool:
        if one is None or other is None:
            return one is other
        return one.mode == other.mode and self.same_content(one, other)

    def same_content(self, one: Entry | None, other: Entry | None) -> bool:
        """Folders are alike, whatever they hold."""
        if one is None or other is None:
            return one is other
        if one.kind != other.kind:
            return False
        if not is_file(one):
            return one.kind != stat.S_IFLNK or one.ref == other.ref
        if one.size != other.size:
            return False
        untouched = (one.inode, one.mtime) == (other.inode, other.mtime)
        if one.ref is None or other.ref is None:
            return untouched and all(self.intact(side) for side in (one, other) if side.ref)
        if one.ref == other.ref:
            return True
        if not (self.intact(one) and self.intact(other)):
            return False
        if untouched and (is_linked(one) or is_linked(other)):
            return True
        return all(a == b for a, b in zip_longest(self.chunks(one), self.chunks(other)))

    def _open(self, entry: Entry) -> BinaryIO:
        ref = entry.ref
        return self.disk.open(f"{self.folder}/{ref[0]}" if isinstance(ref, tuple) else str(ref))

    def _read(self, pack: str, offset: int, size: int) -> bytes:
        if pack not in self._packs:
            if len(self._packs) >= _OPEN_PACKS:
                self._close_packs()
            try:
                self._packs[pack] = os.open(self.folder / pack, os.O_RDONLY)
            except FileNotFoundError as error:
                raise Damaged(self.folder / pack) from error
        data = os.pread(self._packs[pack], size, offset)
        if len(data) != size:
            raise Damaged(self.folder / pack)
        return data

    def _close_packs(self) -> None:
        while self._packs:
            os.close(self._packs.popitem()[1])
