"""Stores output that is too large for the model, and previews it by its two ends."""

import fcntl
import os
import shutil
import time
import weakref
from contextlib import suppress
from pathlib import Path

from cake.config.paths import cache_dir
from cake.errors import SetupError
from cake.store.files import private_dir
from cake.text import visible

MAX_FILE_BYTES = 8 << 20
MAX_SESSION_BYTES = 128 << 20
_DAY = 86_400
KEEP_SECONDS = 7 * _DAY


def readable(data: bytes) -> str:
    """A program's output as text that cannot drive a terminal."""
    return visible(data.decode(errors="replace").replace("\r\n", "\n"))


def output_folder(session_id: str) -> Path:
    return cache_dir() / "outputs" / session_id


class OutputStore:
    def __init__(self, session_id: str) -> None:
        self.folder = output_folder(session_id)
        """Read-only in the sandbox at this same path, so that Read and Grep can page it."""
        try:
            handle = os.open(private_dir(self.folder), os.O_RDONLY)
            weakref.finalize(self, os.close, handle)
            os.utime(handle)
        except OSError as error:
            raise SetupError(
                f"cannot use {self.folder}: {error.strerror}; fix that, or set CAKE_DATA_DIR"
            ) from error
        # Housekeeping never stops a run. The lock shields a long-lived session from expiry.
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
            _expire(self.folder.parent)

    def fit(self, text: str, max_bytes: int | None) -> str:
        """`text` if it is small enough, else a preview of a stored copy. `None` is unlimited."""
        data = text.encode(errors="replace")
        if max_bytes is None or len(data) <= max_bytes:
            return text
        return self._preview(data, b"", len(data), max_bytes)

    def fit_stream(self, start: bytes, end: bytes, size: int, max_bytes: int | None) -> str:
        """Like `fit`, for `size` bytes of output of which only `start` and `end` were kept."""
        limit = MAX_FILE_BYTES if max_bytes is None else max_bytes
        if size <= len(start) + len(end):
            start, end, size = start + end, b"", len(start) + len(end)
            if size <= limit and len((text := readable(start)).encode()) <= limit:
                return text
        return self._preview(start, end, size, limit)

    def discard(self) -> None:
        """What an MCP server saved in its folder here may be the user's result, and stays."""
        with suppress(OSError):
            for path in self.folder.glob("*.txt"):
                path.unlink()
            self.folder.rmdir()

    def _preview(self, start: bytes, end: bytes, size: int, max_bytes: int) -> str:
        advice = self._store(start, size)
        room = max(0, max_bytes - len(advice.encode(errors="replace")) - 80) // 2
        head = _edge(start, room, at_end=False)
        tail = _edge(end or start[max(len(head), len(start) - room) :], room, at_end=True)
        left_out = size - len(head) - len(tail)
        line = head.count(b"\n") + 1
        marker = f"[{left_out:,} bytes left out, from line {line}. {advice}]"
        return "\n".join((readable(head).removesuffix("\n"), marker, readable(tail)))

    def _store(self, data: bytes, size: int) -> str:
        """Says how to get the rest."""
        kept = data[:MAX_FILE_BYTES].replace(b"\0", b" ")  # Read and Grep refuse a NUL byte.
        path = self.folder / f"{os.urandom(4).hex()}.txt"
        try:
            self._make_room(len(kept))
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(kept)
        except OSError as error:
            return f"It could not be stored ({error.strerror}); ask for less."
        what = "all of it" if len(kept) == size else f"the first {len(kept):,} bytes"
        return f"Read or Grep {path} for {what}."

    def _make_room(self, needed: int) -> None:
        stored = [(path.stat(), path) for path in self.folder.glob("*.txt")]
        for status, path in sorted(stored, key=lambda each: -each[0].st_mtime_ns):
            needed += status.st_size
            if needed > MAX_SESSION_BYTES:
                path.unlink()


def _edge(data: bytes, room: int, *, at_end: bool) -> bytes:
    """As much of one end of `data` as reads in `room` bytes; whole lines, unless they are long."""
    count = min(room, len(data))
    while True:
        part = data[len(data) - count :] if at_end else data[:count]
        shown = len(readable(part).encode())
        if shown <= room:
            break
        count = count * room // shown
    lines = part[part.find(b"\n") + 1 :] if at_end else part[: part.rfind(b"\n") + 1]
    return lines if len(lines) > len(part) // 2 else part


def _expire(outputs: Path) -> None:
    """Remove the folders of sessions that nobody has used lately. Looks once a day."""
    now = time.time()
    stamp = outputs / ".expired"
    with suppress(FileNotFoundError):
        if now - stamp.stat().st_mtime < _DAY:
            return
    stamp.touch(0o600)
    for folder in outputs.iterdir():
        with suppress(OSError):
            handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if now - os.fstat(handle).st_mtime > KEEP_SECONDS:
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(handle)
