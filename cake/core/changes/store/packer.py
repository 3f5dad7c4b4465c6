"""Puts live content into a new pack."""

import errno
import os
from contextlib import suppress
from typing import BinaryIO, Self

from cake.core.changes.store.content import CHUNK, LINK_PREFIX, NO_CHECKSUM, Store, checksum
from cake.core.changes.store.records import free_bytes
from cake.core.disk import is_absent
from cake.core.entries import Entry, is_file
from cake.store.files import private_dir

SMALL_BYTES = CHUNK
HUGE_BYTES = 256 << 20
MAX_COPIED_BYTES = 4 << 30
MAX_CHECKSUMMED_BYTES = 4 << 30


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
        if entry is None or not is_file(entry) or not isinstance(entry.ref, str | bytes):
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
