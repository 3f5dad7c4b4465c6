"""Remembers where content with a given checksum was put, so that it is stored once.

There is one append-only file for each first byte of a checksum, so a lookup reads little and a
first snapshot writes quickly. It is a cache: if it is lost or damaged, content is stored again.
"""

import os
import struct
from collections import defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path

from cake.core.changes.store.records import names_in
from cake.core.entries import Blob
from cake.store.files import private_dir

_RECORD = struct.Struct("<8s21sI")
"""Eight more bytes of the checksum, the pack's name, and the offset in it."""


class BlobIndex:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._buckets: dict[int, bytes] = {}

    def find(self, prefix: str, digest: bytes) -> tuple[str, int] | None:
        """The latest place in a pack whose name starts with `prefix`."""
        if (bucket := self._buckets.get(digest[0])) is None:
            bucket = self._buckets[digest[0]] = self._read(f"{digest[0]:02x}")
        at = bucket.rfind(digest[1:9] + prefix.encode()) if bucket else -1
        if not 0 <= at <= len(bucket) - _RECORD.size:
            return None
        _, pack, start = _RECORD.unpack_from(bucket, at)
        return (pack.decode(), start) if pack[len(prefix) :].isalnum() else None

    def add(self, blobs: Iterable[Blob]) -> None:
        records: dict[int, bytearray] = defaultdict(bytearray)
        for pack, start, _, digest in blobs:
            records[digest[0]] += _RECORD.pack(digest[1:9], pack.encode(), start)
        for first, data in records.items():
            self._buckets.pop(first, None)
            self._write(f"{first:02x}", data, os.O_APPEND)

    def keep_only(self, packs: Container[str]) -> None:
        for name in names_in(self._folder):
            data = self._read(name)
            records = _RECORD.iter_unpack(data[: len(data) - len(data) % _RECORD.size])
            kept = [record for record in records if os.fsdecode(record[1]) in packs]
            if len(kept) * _RECORD.size != len(data):
                self._write(name, b"".join(_RECORD.pack(*record) for record in kept), os.O_TRUNC)

    def _read(self, name: str) -> bytes:
        try:
            with open(f"{self._folder}/{name}", "rb", buffering=0) as file:
                return file.read()
        except OSError:
            return b""

    def _write(self, name: str, data: bytes | bytearray, how: int) -> None:
        with suppress(OSError):
            path = f"{private_dir(self._folder)}/{name}"
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | how, 0o600), "wb", 0) as file:
                file.write(data)
