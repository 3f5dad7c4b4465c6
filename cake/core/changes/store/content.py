"""Keeps content in a project's packs, and reads the content behind entries, live or kept.

A pack is the contents of many files and folder listings, end to end: one file to create where a
copy of the tree would create thousands. A file too large to copy is a hard link beside the packs.
"""

import errno
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO, Self

from cake.core.changes.store.records import Damaged, decode, free_bytes
from cake.core.disk import Disk, is_absent
from cake.core.entries import Entry, is_dir, is_file
from cake.store.files import private_dir

CHUNK = 1 << 20
LINK_PREFIX = "link-"
NO_CHECKSUM = -1
_OPEN_PACKS = 32

SMALL_BYTES = CHUNK
HUGE_BYTES = 256 << 20
MAX_COPIED_BYTES = 4 << 30
MAX_CHECKSUMMED_BYTES = 4 << 30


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


class Packer:
    def __init__(self, store: Store, *, must_keep: bool = True) -> None:
        """Without `must_keep`, what is too large is left out, so that deleting it frees space."""
        self._must_keep = must_keep
        self.name = f"pack-{os.urandom(8).hex()}"
        self.size = 0
        self._store = store
        self._file: BinaryIO | None = None
        self._copied = self._checksummed = 0
        self._spare = free_bytes(private_dir(store.folder)) // 2

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._file is None:
            return
        complete = False
        try:
            self._file.close()
            complete = error_type is None
        finally:
            if not complete:
                (self._store.folder / self.name).unlink()

    def add(self, data: bytes) -> tuple[str, int, int]:
        if self._file is None:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            self._file = os.fdopen(
                os.open(self._store.folder / self.name, flags, 0o600), "wb", 1 << 18
            )
        self.size += self._file.write(data)
        return self.name, self.size - len(data), len(data)

    def copies(self, size: int) -> bool:
        fits = self.size + self._copied + size <= min(MAX_COPIED_BYTES, self._spare)
        # A small file is likely to be edited in place, which a hard link would not survive.
        return fits or size <= SMALL_BYTES if self._must_keep else fits and size <= HUGE_BYTES

    def keep(self, entry: Entry | None) -> Entry | None:
        """The entry with its content kept, or marked as not kept. None if it has vanished."""
        if not is_file(entry) or not isinstance(entry.ref, str | bytes):
            return entry
        path, size = entry.ref, entry.size
        try:
            # Git never writes to a pack of its own again.
            if isinstance(path, str) and (
                not self.copies(size) or (size > HUGE_BYTES and "/objects/pack/" in path)
            ):
                if self._must_keep and (linked := self._link(entry, path)):
                    return linked
                if not self._must_keep or self.size + self._copied + size > self._spare:
                    return entry._replace(ref=None)
            if size <= SMALL_BYTES:
                return self._copy(entry)
            # A pack goes only as a whole, so a small file would keep a large one for ever.
            self._copied += size
            with Packer(self._store) as own:
                return own._copy(entry)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            return None if is_absent(error) else entry._replace(ref=None)

    def _copy(self, entry: Entry) -> Entry:
        start = self.add(b"")[1]
        for chunk in self._store.chunks(entry):
            self.add(chunk)
            # A log that grows as it is read must not keep the copy going.
            if self.size - start > entry.size:
                break
        return entry._replace(size=self.size - start, ref=(self.name, start, self.size - start))

    def _link(self, entry: Entry, path: str) -> Entry | None:
        name = LINK_PREFIX + os.urandom(8).hex()
        with suppress(OSError), self._store.disk.open(path) as file:
            source, fd = self._store.disk.at(path)
            os.link(source, self._store.folder / name, src_dir_fd=fd, follow_symlinks=False)
            ctime, total = os.fstat(file.fileno()).st_ctime_ns, NO_CHECKSUM
            if self._checksummed + entry.size <= MAX_CHECKSUMMED_BYTES:
                self._checksummed += entry.size
                total = checksum(file)
            return entry._replace(ctime=ctime, ref=(name, total, entry.size))
        return None
