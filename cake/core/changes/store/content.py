"""Keeps content in a project's packs, and reads the content behind entries, live or kept."""

import errno
import os
import stat
import zlib
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, zip_longest
from pathlib import Path
from typing import Self

from cake.core.changes.progress import Progress
from cake.core.changes.store.packs import (
    BLOCK,
    DATA_PREFIX,
    LINK_PREFIX,
    LIST_PREFIX,
    SMALL_PREFIX,
    Packs,
    PackWriter,
    digest_of,
    share_blocks,
)
from cake.core.changes.store.records import Damaged, encode_repeatably, free_bytes
from cake.core.disk import Disk, is_absent
from cake.core.entries import Blob, Entry, Ref, is_dir, is_file
from cake.store.files import private_dir

SMALL_BYTES = 256 << 10
"""A file up to this size is one blob, and a larger one is cut into chunks."""
CHUNK = 64 << 10
_PAGE_SPAN = 256 * CHUNK
_SAMPLE_BYTES = 4 << 20
_ZEROS = bytes(BLOCK)
_NO_CHECKSUM = -1
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

Piece = tuple[int, bytes]
"""An offset in a file, and bytes of one chunk that start there. What no piece covers is zero."""


class Store:
    def __init__(self, project_dir: Path) -> None:
        self.packs = Packs(project_dir)
        self.folder = self.packs.folder
        self.disk = Disk()
        self._listings: dict[Ref, dict[str, Entry]] = {}
        self._verified: set[Ref] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.disk.close()
        self.packs.close()

    def listing(self, entry: Entry | None) -> dict[str, Entry]:
        """Empty for anything but a folder whose contents are known."""
        if entry is None or not entry.ref or not is_dir(entry) or isinstance(entry.ref, bytes):
            return {}
        if isinstance(entry.ref, str):
            return self.disk.listing(entry.ref)
        if entry.ref not in self._listings:
            rows = self.packs.load(entry.ref)
            self._listings[entry.ref] = {name: Entry._make(row) for name, row in rows.items()}
        return self._listings[entry.ref]

    def chunks(self, entry: Entry) -> Iterator[bytes]:
        """A file's content, from start to end."""
        ref = entry.ref
        if isinstance(ref, bytes):
            yield from (ref[at : at + CHUNK] for at in range(0, len(ref), CHUNK))
        elif path := self._file_of(entry):
            with self.disk.open(path) as file:
                while chunk := file.read(CHUNK):
                    yield chunk
        elif name := _list_of(entry):
            end = 0
            for offset, blob in self._chunks_in(name):
                yield from _zeros(offset - end)
                yield self.packs.read(blob)
                end = offset + blob[2]
            yield from _zeros(entry.size - end)
        elif isinstance(ref, tuple) and len(ref) == 4:
            data = self.packs.read(ref)
            yield from self.chunks(entry.holding(data))
        elif isinstance(ref, tuple):
            pack, start, size = ref
            for offset in range(0, size, CHUNK):
                yield self.packs.read((pack, start + offset, min(CHUNK, size - offset)))
        else:
            raise FileNotFoundError(errno.ENOENT, "its content was not kept")

    def read(self, entry: Entry | None, limit: int) -> bytes | None:
        """A file's content or a link's target; None if longer than `limit`, not kept or damaged."""
        if entry is None or entry.kind in (stat.S_IFDIR, stat.S_IFIFO):
            return b""
        if not is_file(entry):
            return os.fsencode(str(entry.ref))
        if entry.size > limit or not self._is_at_hand(entry):
            return None
        try:
            return b"".join(self.chunks(entry))
        except Damaged:
            return None

    def write_to(self, entry: Entry, target: int) -> None:
        """Fill an empty file, leaving holes where the content has blocks of zeros."""
        if name := _list_of(entry):
            can_share = True
            for offset, blob in self._chunks_in(name):
                data, source = self.packs.read(blob), self.packs.descriptor(blob[0])
                can_share = can_share and share_blocks(source, *blob[1:3], target, offset)
                if not can_share:
                    _write_at(target, offset, data)
        else:
            for offset, data in self.pieces(entry):
                _write_at(target, offset, data)
        os.ftruncate(target, entry.size)

    def intact(self, entry: Entry) -> bool:
        """Whether the content can still be had, as its checksums prove."""
        ref = entry.ref
        if not self._is_at_hand(entry):
            return False
        if not isinstance(ref, tuple) or self._file_of(entry) or ref in self._verified:
            return True
        try:
            if name := _list_of(entry):
                for _, blob in self._chunks_in(name):
                    self.packs.read(blob)
            elif is_file(entry):
                for _ in self.chunks(entry):
                    pass
        except Damaged:
            return False
        self._verified.add(ref)
        return True

    def same(self, one: Entry | None, other: Entry | None) -> bool:
        if one is None or other is None:
            return one is other
        return one.mode == other.mode and self.same_content(one, other)

    def same_content(self, one: Entry | None, other: Entry | None) -> bool:
        """Folders are alike, whatever they hold. Checksums decide, so damage makes none alike."""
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
            return untouched and all(self._is_at_hand(side) for side in (one, other) if side.ref)
        if one.ref == other.ref:
            return True
        if not (self._is_at_hand(one) and self._is_at_hand(other)):
            return False
        if untouched and (_is_linked(one) or _is_linked(other)):
            return True
        try:
            return all(a == b for a, b in zip_longest(self._digests(one), self._digests(other)))
        except Damaged:
            return False

    def _digests(self, entry: Entry) -> Iterator[tuple[int, bytes]]:
        if name := _list_of(entry):
            yield from ((offset, blob[3]) for offset, blob in self._chunks_in(name))
        elif isinstance(entry.ref, tuple) and len(entry.ref) == 4:
            yield 0, entry.ref[3]
        elif entry.size <= SMALL_BYTES:
            yield 0, digest_of(self.start_of(entry))
        else:
            yield from ((offset, digest_of(data)) for offset, data in self.pieces(entry))

    def start_of(self, entry: Entry) -> bytes:
        """All of a small file. One that grows as it is read must not keep the reader going."""
        return b"".join(islice(self.chunks(entry), SMALL_BYTES // CHUNK))

    def pieces(self, entry: Entry) -> Iterator[Piece]:
        if path := self._file_of(entry):
            with self.disk.open(path) as file:
                yield from _pieces_in(file.fileno(), entry.size)
        else:
            for number, chunk in enumerate(self.chunks(entry)):
                yield from _without_zeros(number * CHUNK, chunk)

    def _chunks_in(self, name: str) -> Iterator[tuple[int, Blob]]:
        for _, page in self.packs.pages(name):
            yield from page

    def _file_of(self, entry: Entry) -> str | None:
        """The path of a file that holds just this content."""
        if isinstance(entry.ref, tuple):
            return f"{self.folder}/{entry.ref[0]}" if _is_linked(entry) else None
        return entry.ref if isinstance(entry.ref, str) else None

    def _is_at_hand(self, entry: Entry) -> bool:
        """False if the content was not kept, or a write in place has spoilt its hard link."""
        if not isinstance(entry.ref, tuple) or not _is_linked(entry):
            return entry.ref is not None
        name, expected = entry.ref[:2]
        link = self.disk.entry(f"{self.folder}/{name}")
        if link is None or (link.size, link.mtime) != (entry.size, entry.mtime):
            return False
        if expected == _NO_CHECKSUM or link.ctime == entry.ctime:
            return True
        total = 0
        for chunk in self.chunks(entry):
            total = zlib.crc32(chunk, total)
        return total == expected


class Packer:
    def __init__(self, store: Store, *, must_keep: bool = True) -> None:
        """Without `must_keep`, small files too are left out once half the free space is used."""
        self._store = store
        self._small = PackWriter(store.packs, SMALL_PREFIX)
        self._large_bytes = 0
        self._must_keep = must_keep
        self._room = free_bytes(private_dir(store.folder)) // 2
        self.add = self._small.add

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._small.__exit__(error_type)

    def has_room(self, size: int) -> bool:
        return self._must_keep or self._small.written + self._large_bytes + size <= self._room

    def keep(self, entry: Entry | None, progress: Progress | None = None) -> Entry | None:
        """The entry with its content kept, or marked as not kept. None if it has vanished."""
        if not is_file(entry) or not isinstance(entry.ref, str | bytes):
            return entry
        is_small = entry.size <= SMALL_BYTES
        try:
            if not is_small:
                return self._keep_large(entry, progress)
            if not self.has_room(entry.size):
                return entry._replace(ref=None)
            data = self._store.start_of(entry)
            return entry._replace(size=len(data), ref=self.add(data))
        except OSError as error:
            if is_small and error.errno in NO_ROOM:
                raise
            return None if is_absent(error) else entry._replace(ref=None)

    def _keep_large(self, entry: Entry, progress: Progress | None) -> Entry:
        if not isinstance(entry.ref, str):
            ref = self._add_chunks(self._store.pieces(entry), entry.size, None, progress)
            return entry._replace(ref=ref)
        with self._store.disk.open(entry.ref) as file:
            fd = file.fileno()
            allocated = os.fstat(fd).st_blocks * 512
            ref = self._add_chunks(_pieces_in(fd, entry.size), allocated, fd, progress)
            # Its missing end would pass for a hole.
            if os.fstat(fd).st_size < entry.size:
                return entry._replace(ref=None)
        return entry._replace(ref=ref)

    def _add_chunks(
        self, pieces: Iterable[Piece], total: int, source: int | None, progress: Progress | None
    ) -> Blob:
        """A file may take half of the free space, which leaves room for the user's own work."""
        packs, room, seen = self._store.packs, free_bytes(self._store.folder) // 2, 0
        pages: list[Blob] = []
        needs: set[str] = set()
        with PackWriter(packs, DATA_PREFIX) as writer:
            for _, span in groupby(pieces, lambda piece: piece[0] // _PAGE_SPAN):
                page = []
                for offset, data in span:
                    origin = None if source is None else (source, offset)
                    page.append((offset, writer.add(data, origin)))
                    seen += len(data)
                    # A file that is mostly new and far too large is given up early.
                    is_new = writer.written > max(_SAMPLE_BYTES, seen * 0.9)
                    if writer.written > room or (is_new and total > room):
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                pages.append(writer.add(encode_repeatably(page)))
                needs.update([pages[-1][0]], (blob[0] for _, blob in page))
                if progress:
                    progress.advance(0)
        self._large_bytes += writer.written
        return packs.add_list(pages, needs)


def _is_linked(entry: Entry) -> bool:
    return isinstance(entry.ref, tuple) and entry.ref[0].startswith(LINK_PREFIX)


def _list_of(entry: Entry) -> str | None:
    is_listed = isinstance(entry.ref, tuple) and entry.ref[0].startswith(LIST_PREFIX)
    return str(entry.ref[0]) if entry.ref and is_listed else None


def _pieces_in(fd: int, size: int) -> Iterator[Piece]:
    """Holes are not read."""
    offset = 0
    while offset < size:
        try:
            offset = os.lseek(fd, offset, os.SEEK_DATA) // CHUNK * CHUNK
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            if error.errno != errno.EINVAL:
                raise
        yield from _without_zeros(offset, os.pread(fd, max(0, min(CHUNK, size - offset)), offset))
        offset += CHUNK


def _without_zeros(offset: int, chunk: bytes) -> Iterator[Piece]:
    """The same content gives the same pieces, whether its zeros are holes or not."""
    start = 0
    for at in range(0, len(chunk), BLOCK):
        if chunk.startswith(_ZEROS, at):
            if start < at:
                yield offset + start, chunk[start:at]
            start = at + BLOCK
    # The last block of a file may be a short one.
    end = len(chunk) // BLOCK * BLOCK
    end = len(chunk) if chunk[end:].strip(b"\0") else end
    if start < end:
        yield offset + start, chunk[start:end]


def _zeros(count: int) -> Iterator[bytes]:
    return (bytes(min(CHUNK, count - at)) for at in range(0, count, CHUNK))


def _write_at(fd: int, offset: int, data: bytes) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        offset, data = offset + written, data[written:]
