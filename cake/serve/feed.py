"""One session's events for any number of readers, each at its own pace.

Readers pull from files, so a slow one costs no memory and holds nothing up. The transcript has the
stored events. While the session is open here, a nameless spool has all of them, live ones too.

An event's id is `STORED` or `STORED-SPOOL-OFFSET`: how far the transcript and a spool then went. A
spool's name is never used again, so an id from before a restart falls back on the transcript.
"""

import asyncio
import json
import mmap
import os
import re
import tempfile
import weakref
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import closing, suppress

from cake.agent.events import TRANSIENT, Event, TaskComplete, to_record
from cake.config.paths import cache_dir
from cake.errors import INTERRUPTED, SetupError
from cake.serve.limits import BadRequest
from cake.store.files import private_dir
from cake.store.sessions import Transcript, record_line, session_path

MAX_SPOOL_BYTES = 64 << 20
KEEP_ALIVE_SECONDS = 15
BATCH_BYTES = 64 << 10
_ID = re.compile(r"(\d{1,15})(?:-([0-9a-f]{12})-(\d{1,15}))?", re.ASCII)


class _Spool:
    """Lines of `STORED RECORD`. Its file goes when the feed and its last reader have let go."""

    def __init__(self, stored: int) -> None:
        self.name = os.urandom(6).hex()
        self.first = self.stored = stored
        self.size = 0
        with tempfile.TemporaryFile(dir=private_dir(cache_dir())) as file:
            self.fd = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.fd)


class EventFeed:
    def __init__(self, session_id: str) -> None:
        self._path = session_path(session_id)
        self._spool: _Spool | None = None
        self._secrets: Sequence[str] = ()
        self._news = asyncio.Event()
        self._ended = False

    def begin(self, secrets: Sequence[str]) -> None:
        self._secrets = secrets
        self._spool = _Spool(self._path.stat().st_size)
        self._wake()

    def pause(self) -> None:
        """The session has closed. Its readers stay for when it opens again."""
        self._spool = None
        self._wake()

    def end(self) -> None:
        self._ended = True
        self.pause()

    def hear(self, event: Event) -> None:
        if spool := self._spool:
            record = record_line(to_record(event), self._secrets)
            try:
                self._append(spool, record, stored=not isinstance(event, TRANSIENT))
            except OSError:
                self._spool = None  # Readers go on from the transcript.
        self._wake()

    def _append(self, spool: _Spool, record: str, stored: bool) -> None:
        reached = self._path.stat().st_size if stored else spool.stored
        line = f"{reached} {record}\n".encode()
        if os.write(spool.fd, line) < len(line):
            raise OSError("the disk is full")
        spool.stored, spool.size = reached, spool.size + len(line)
        if spool.size > MAX_SPOOL_BYTES:
            self._spool = _Spool(reached)

    def _wake(self) -> None:
        news, self._news = self._news, asyncio.Event()
        news.set()

    def read(self, last_id: str | None) -> AsyncIterator[bytes]:
        """Server-sent events, from the start or after `last_id`, which is checked at once."""
        stored, name, offset = self._parse(last_id) if last_id else (0, None, 0)
        spool = self._spool
        return self._follow(stored, spool if spool and spool.name == name else None, offset)

    def _parse(self, last_id: str) -> tuple[int, str | None, int]:
        if found := _ID.fullmatch(last_id):
            stored, name, offset = int(found[1]), found[2], int(found[3] or 0)
            with self._path.open("rb") as file:
                known = _between_lines(file.fileno(), stored)
            if spool := self._spool:
                if spool.name == name:
                    known &= os.pread(spool.fd, 1, max(offset - 1, 0)) == b"\n"
                else:
                    known &= stored <= spool.first
            if known:
                return stored, name, offset
        raise BadRequest("that is no event id of this session; leave it out to start over")

    async def _follow(self, stored: int, spool: _Spool | None, offset: int) -> AsyncIterator[bytes]:
        yield b": open\n\n"
        while True:
            news = self._news
            if spool and offset < spool.size:
                frames = []
                for line in _lines(spool.fd, offset, spool.size):
                    offset += len(line)
                    reached, record = line.split(b" ", 1)
                    stored = int(reached)
                    frames.append(_frame(f"{stored}-{spool.name}-{offset}", record))
                yield b"".join(frames)
                await asyncio.sleep(0)
                continue
            if spool is None or spool is not self._spool:
                spool, offset = self._spool, 0
                try:
                    end = spool.first if spool else self._path.stat().st_size
                    for reached_end, batch in self._past(stored, end):
                        stored = reached_end
                        yield batch
                        await asyncio.sleep(0)
                except FileNotFoundError:
                    return  # The session was removed.
                if spool or news.is_set():
                    continue
            if self._ended:
                return
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    await news.wait()
            except TimeoutError:
                yield b": waiting\n\n"

    def _past(self, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        with self._path.open("rb") as file:
            while lines := _lines(file.fileno(), start, end):
                frames = []
                for line in lines:
                    start += len(line)
                    with suppress(ValueError, TypeError, KeyError):  # Torn by a crash.
                        if json.loads(line)["type"] != "session_meta":
                            frames.append(_frame(str(start), line))
                yield start, b"".join(frames)


def _frame(event_id: str, line: bytes) -> bytes:
    return b"id: %s\nevent: agent_event\ndata: %s\n" % (event_id.encode(), line)


def _lines(fd: int, start: int, end: int) -> list[bytes]:
    """A batch of whole lines: at least one, if one ends before `end`."""
    size = BATCH_BYTES
    while True:
        data = os.pread(fd, max(0, min(size, end - start)), start)
        if b"\n" in data or len(data) < size:
            return [line + b"\n" for line in data.split(b"\n")[:-1]]
        size *= 4


def _between_lines(fd: int, offset: int) -> bool:
    """A line that a crash tore gets its line end only with the next record."""
    around = os.pread(fd, 2, max(offset - 1, 0))
    return offset == 0 or b"\n" in around or len(around) == 1


def close_killed_task(session_id: str) -> None:
    """Ends the task that a killed cake left open, so that no reader waits for its end."""
    # A transcript that cannot be locked belongs to a cake that is alive.
    with suppress(SetupError):
        if _open_task(session_id):
            with closing(Transcript(session_id)) as transcript:
                if task_id := _open_task(session_id):
                    done = TaskComplete("interrupted", True, 0, 0, 0, session_id, task_id, {})
                    error = "cake stopped before this task ended"
                    transcript.append(to_record(done._replace(error=error, exit_code=INTERRUPTED)))


def _open_task(session_id: str) -> str | None:
    with (
        session_path(session_id).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
    ):
        start = text.rfind(b'\n{"type":"task_start"')
        if start < 0 or text.find(b'\n{"type":"task_complete"', start) >= 0:
            return None
        file.seek(start + 1)
        with suppress(ValueError, KeyError):
            return str(json.loads(file.readline())["task_id"])
    return None
