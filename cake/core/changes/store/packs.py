"""The files that hold a project's content, as blobs that each carry a checksum.

- `pack-*` holds small files and folder listings end to end: one file to create where a copy of the
  tree would create thousands.
- `data-*` holds chunks of one large file, and pages that say where its chunks belong.
- `list-*` names the pages of one version of a large file, and every pack that it needs.
"""

import errno
import fcntl
import hashlib
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

from cake.core.changes.store.blob_index import BlobIndex
from cake.core.changes.store.records import Damaged, decode, encode_repeatably
from cake.core.entries import Blob

SMALL_PREFIX, DATA_PREFIX, LIST_PREFIX = "pack-", "data-", "list-"
LINK_PREFIX = "link-"
"""Format 1 kept a very large file as a hard link."""

BLOCK = 4096
# A pack of small files goes only as a whole, so one file must not hold on to many others.
_FULL_AT = {SMALL_PREFIX: 8 << 20, DATA_PREFIX: 64 << 20}
_OPEN_PACKS = 32
_FICLONERANGE = 0x4020940D

Page = list[tuple[int, Blob]]
"""Chunks, each with its offset in the file."""


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def share_blocks(source: int, start: int, size: int, target: int, offset: int) -> bool:
    """Make a reflink, if the file system can."""
    try:
        fcntl.ioctl(target, _FICLONERANGE, struct.pack("qQQQ", source, start, size, offset))
    except OSError:
        return False
    return True


class Packs:
    def __init__(self, project_dir: Path) -> None:
        self.folder = project_dir / "packs"
        self.index = BlobIndex(project_dir / "index")
        self._open: dict[str, int] = {}
        self._needs: dict[str, list[str]] = {}

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def read(self, ref: Blob | tuple[str, int, int]) -> bytes:
        """Format 1 has no checksums."""
        name, start, size = ref[:3]
        data = self._bytes_at(name, start, size)
        if data is None or (len(ref) == 4 and digest_of(data) != ref[3]):
            # This moves the pack's change time, so the next snapshot relies on none of it.
            with suppress(OSError):
                os.chmod(self.folder / name, 0o600)
            raise Damaged(self.folder / name)
        return data

    def load(self, ref: Blob | tuple[str, int, int]) -> Any:
        return decode(self.read(ref), self.folder / ref[0])

    def find(self, prefix: str, digest: bytes, data: bytes) -> Blob | None:
        """Where `data` is kept already. The index is only a hint, so the bytes are compared."""
        place = self.index.find(prefix, digest)
        if place and self._bytes_at(*place, len(data)) == data:
            return *place, len(data), digest
        return None

    def add_list(self, pages: list[Blob], needs: set[str]) -> Blob:
        data = encode_repeatably((sorted(needs), pages))
        digest = digest_of(data)
        name = LIST_PREFIX + digest.hex()
        if self._bytes_at(name, 0, len(data)) != data:
            self.close()
            with open(os.open(self.folder / name, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(data)
                file.truncate()
        return name, 0, len(data), digest

    def pages(self, name: str) -> Iterator[tuple[Blob, Page]]:
        for page in self._list(name)[1]:
            yield page, self.load(page)

    def needed_by(self, names: Iterable[str]) -> set[str]:
        """These packs, and those that they point into."""
        needed = set(names)
        for name in [name for name in needed if name.startswith(LIST_PREFIX)]:
            if name not in self._needs:
                with suppress(Damaged):
                    self._needs[name] = self._list(name)[0]
            needed.update(self._needs.get(name, ()))
        return needed

    def descriptor(self, name: str) -> int:
        """Good until the next call."""
        if name not in self._open:
            if len(self._open) >= _OPEN_PACKS:
                self.close()
            self._open[name] = os.open(f"{self.folder}/{name}", os.O_RDONLY)
        return self._open[name]

    def _list(self, name: str) -> tuple[list[str], list[Blob]]:
        try:
            size = os.fstat(self.descriptor(name)).st_size
        except FileNotFoundError as error:
            raise Damaged(self.folder / name) from error
        needs, pages = self.load((name, 0, size, bytes.fromhex(name.removeprefix(LIST_PREFIX))))
        return needs, pages

    def _bytes_at(self, name: str, start: int, size: int) -> bytes | None:
        try:
            data = os.pread(self.descriptor(name), size, start)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EIO):
                return None
            raise
        return data if len(data) == size else None


class PackWriter:
    """What it adds can be read once it has closed. After an error, none of it stays."""

    def __init__(self, packs: Packs, prefix: str) -> None:
        self.written = 0
        """The space taken, which leaves out what was there already or shares its blocks."""
        self._packs, self._prefix = packs, prefix
        self._names: list[str] = []
        self._file: BinaryIO | None = None
        self._end = 0
        self._added: dict[bytes, Blob] = {}
        self._can_share = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        complete = False
        try:
            if self._file:
                self._file.close()
            complete = error_type is None
        finally:
            if complete:
                self._packs.index.add(self._added.values())
            else:
                for name in self._names:
                    (self._packs.folder / name).unlink()

    def add(self, data: bytes, source: tuple[int, int] | None = None) -> Blob:
        """`source` is the descriptor and the offset that `data` was read from."""
        digest = digest_of(data)
        blob = self._added.get(digest) or self._packs.find(self._prefix, digest, data)
        if blob:
            return blob
        file = self._file
        if file is None or self._end >= _FULL_AT[self._prefix]:
            file = self._start_pack()
        if self._prefix == DATA_PREFIX:
            # Only whole blocks can be shared, or freed.
            self._end = file.seek(self._end + -self._end % BLOCK)
        if not (source and self._shared(file, data, *source)):
            self.written += file.write(data)
        blob = self._added[digest] = self._names[-1], self._end, len(data), digest
        self._end += len(data)
        return blob

    def _shared(self, file: BinaryIO, data: bytes, source: int, offset: int) -> bool:
        if not self._can_share or len(data) % BLOCK:
            return False
        file.flush()
        self._can_share = share_blocks(source, offset, len(data), file.fileno(), self._end)
        # The file may have changed since it was read.
        return self._can_share and os.pread(file.fileno(), len(data), self._end) == data

    def _start_pack(self) -> BinaryIO:
        if self._file:
            self._file.close()
        name = self._prefix + os.urandom(8).hex()
        fd = os.open(self._packs.folder / name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._names.append(name)
        self._file, self._end = os.fdopen(fd, "wb", 1 << 18), 0
        return self._file
