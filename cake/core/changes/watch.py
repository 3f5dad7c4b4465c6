"""Hears from Linux which names in some folders were written to. See inotify(7)."""

import ctypes
import os
import select
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

MODIFY, _ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE = (
    1 << bit for bit in (1, 2, 3, 6, 7, 8, 9)
)
OVERFLOW, _REMOVED, _IS_FOLDER = 1 << 14, 1 << 15, 1 << 30
_PLACED = MOVED_FROM | MOVED_TO | CREATE
# A write through `mmap` is heard only when its file is closed.
_WRITES = MODIFY | _ATTRIB | CLOSE_WRITE | DELETE | _PLACED
_EVENT = struct.Struct("iIII")

MAX_QUEUED_BYTES = 64 << 20
_PAUSE_SECONDS = 0.002

Tag = TypeVar("Tag")


class FileEvent(NamedTuple):
    path: str
    """Empty for an overflow."""
    mask: int
    cookie: int
    """Pairs the two halves of a rename."""
    time: int = 0
    """When it was taken from the kernel."""

    @property
    def places_folder(self) -> bool:
        """Whether a folder came or went, with its files."""
        return bool(self.mask & _IS_FOLDER and self.mask & _PLACED)


class Inotify:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self.fd = -1
        if sys.platform == "linux":
            self.fd = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._folders: dict[int, str] = {}
        self.is_deaf = self.fd < 0
        """Whether any folder has no watch."""

    def watch(self, path: str, fd: int) -> None:
        """`fd` is the open folder, so that no link is followed."""
        if self.fd >= 0:
            number = self._libc.inotify_add_watch(self.fd, b"/proc/self/fd/%d" % fd, _WRITES)
            self._folders[number] = path
            self.is_deaf |= number < 0

    def read(self) -> bytes:
        """Empties the kernel's queue, in few calls since each lets another thread in."""
        pieces: list[bytes] = []
        with suppress(BlockingIOError):
            while self.fd >= 0 and len(pieces) < 64:
                pieces.append(os.read(self.fd, 1 << 18))
        return b"".join(pieces)

    def events(self, data: bytes, when: int = 0) -> Iterator[FileEvent]:
        start = 0
        while start < len(data):
            number, mask, cookie, size = _EVENT.unpack_from(data, start)
            start += _EVENT.size + size
            name = data[start - size : start].rstrip(b"\0")
            if mask & OVERFLOW:
                yield FileEvent("", mask, 0)
            elif mask & _REMOVED:
                self._folders.pop(number, None)
            elif folder := self._folders.get(number):
                path = f"{folder}/{os.fsdecode(name)}" if name else folder
                yield FileEvent(path, mask, cookie, when)

    def heard(self) -> dict[str, bool] | None:
        """Each path since the last call, and whether a folder came or went there with its files.

        None from the moment that anything was missed.
        """
        paths: dict[str, bool] = {}
        for event in self.events(self.read()):
            self.is_deaf |= not event.path
            paths[event.path] = paths.get(event.path) or event.places_folder
        return None if self.is_deaf else paths

    def close(self) -> None:
        fd, self.fd, self.is_deaf = self.fd, -1, True
        if fd >= 0:
            # The kernel takes about 10 ms over it.
            threading.Thread(target=os.close, args=(fd,), daemon=True).start()


class Watcher(Generic[Tag]):
    """Keeps the kernel's queue empty from a thread that waits for nothing else.

    Each event comes with the tag that was current when it happened.
    """

    def __init__(self, tag: Tag) -> None:
        self.inotify = Inotify()
        self.tag = tag
        self.news = threading.Event()
        self.lock = threading.RLock()
        self.queued_bytes = 0
        self.reads = 0
        """How often the kernel has had something to report."""
        self._queue: list[tuple[Tag, bytes, int]] = []
        self._stop: int | None = None
        if self.inotify.fd >= 0:
            stopped, self._stop = os.pipe()
            ends = self.inotify.fd, stopped
            threading.Thread(target=self._drain, args=ends, daemon=True).start()

    def retag(self, tag: Tag) -> None:
        with self.lock:
            self.has_events()
            self.tag = tag

    def has_events(self) -> bool:
        with self.lock:
            if data := self.inotify.read():
                if self.queued_bytes > MAX_QUEUED_BYTES:
                    data = _EVENT.pack(-1, OVERFLOW, 0, 0)
                self._queue.append((self.tag, data, time.time_ns()))
                self.queued_bytes += len(data)
                self.reads += 1
                self.news.set()
            return bool(self._queue)

    def take(self) -> Iterator[tuple[Tag, FileEvent]]:
        with self.lock:
            self.has_events()
            queue, self._queue, self.queued_bytes = self._queue, [], 0
        return ((tag, e) for tag, data, when in queue for e in self.inotify.events(data, when))

    def close(self) -> None:
        with self.lock:
            self.inotify.close()
            stop, self._stop = self._stop, None
            if stop is not None:
                with suppress(BrokenPipeError):
                    os.write(stop, b".")
                os.close(stop)

    def _drain(self, events: int, stopped: int) -> None:
        poll = select.poll()
        poll.register(stopped, select.POLLIN)
        poll.register(events, select.POLLIN)
        while stopped not in dict(poll.poll()):
            self.has_events()
            time.sleep(_PAUSE_SECONDS)
        os.close(stopped)
