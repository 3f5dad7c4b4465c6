"""Remembers where content with a given checksum was put, so that it is stored once.

It is a cache. If it is busy, lost or damaged, content is merely stored again.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cake.core.entries import Blob

if TYPE_CHECKING:
    import sqlite3

_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA journal_mode = MEMORY;
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS blobs (key INTEGER PRIMARY KEY, pack TEXT, start INTEGER);
"""
_PACK_NAME = re.compile(r"[a-z]{4}-[0-9a-f]{16}")
_WAIT_SECONDS = 0.2


class BlobIndex:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._database: sqlite3.Connection | None = None
        self._is_usable: bool | None = None

    def find(self, prefix: str, digest: bytes) -> tuple[str, int] | None:
        if self._is_usable is None:
            self._is_usable = self._path.exists()
        if self._is_usable:
            query = "SELECT pack, start FROM blobs WHERE key = ?"
            match self._run(query, (_key(prefix, digest),)):
                case (str(pack), int(start)) if _PACK_NAME.fullmatch(pack) and 0 <= start < 1 << 40:
                    return (pack, start) if pack.startswith(prefix) else None
        return None

    def add(self, prefix: str, blobs: Iterable[Blob]) -> None:
        rows = sorted((_key(prefix, digest), pack, start) for pack, start, _, digest in blobs)
        if rows:
            self._run("INSERT OR REPLACE INTO blobs VALUES (?, ?, ?)", rows)
        self.close()

    def forget(self, packs: Iterable[str]) -> None:
        if self._path.exists():
            self._run("CREATE TEMP TABLE gone (pack TEXT PRIMARY KEY)", ())
            self._run("INSERT INTO gone VALUES (?)", [(pack,) for pack in packs])
            self._run("DELETE FROM blobs WHERE pack IN gone", ())
        self.close()

    def close(self) -> None:
        database, self._database, self._is_usable = self._database, None, None
        if database:
            import sqlite3

            with suppress(sqlite3.Error):
                database.commit()
            database.close()

    def _run(self, statement: str, values: tuple[Any, ...] | list[Any]) -> Any:
        """The first row of the result. With a list, the statement runs for each item."""
        import sqlite3

        try:
            if self._database is None:
                with suppress(FileExistsError):
                    self._path.touch(0o600, exist_ok=False)
                self._database = sqlite3.connect(self._path, _WAIT_SECONDS, check_same_thread=False)
                # One transaction, since taking the file's lock costs more than a lookup.
                self._database.executescript(_SCHEMA + "BEGIN;")
            if isinstance(values, list):
                return self._database.executemany(statement, values).fetchone()
            return self._database.execute(statement, values).fetchone()
        except (sqlite3.Error, UnicodeDecodeError) as error:
            self.close()
            self._is_usable = False
            if getattr(error, "sqlite_errorcode", 0) not in (
                sqlite3.SQLITE_BUSY,
                sqlite3.SQLITE_FULL,
            ):
                with suppress(OSError):
                    os.unlink(self._path)
            return None


def _key(prefix: str, digest: bytes) -> int:
    # A chunk and a small file with the same bytes are freed in different ways, so both are kept.
    return int.from_bytes(digest[:8], signed=True) ^ ord(prefix[0])
