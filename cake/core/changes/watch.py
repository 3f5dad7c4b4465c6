"""Hears from Linux which names in some folders were written to. See inotify(7)."""

import ctypes
import os
import struct
import threading
from contextlib import suppress

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = (
    1 << bit for bit in (1, 2, 3, 6, 7, 8, 9)
)
_OVERFLOW, _IS_FOLDER = 1 << 14, 1 << 30
_PLACED = _MOVED_FROM | _MOVED_TO | _CREATE
# A write through `mmap` is heard only when its file is closed.
_WRITES = _MODIFY | _ATTRIB | _CLOSE_WRITE | _DELETE | _PLACED
_EVENT = struct.Struct("iIII")


class Inotify:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._fd: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._folders: dict[int, str] = {}
        self.is_deaf = self._fd < 0

    def watch(self, path: str, fd: int) -> None:
        """`fd` is the open folder, so that no link is followed."""
        if not self.is_deaf:
            number = self._libc.inotify_add_watch(self._fd, b"/proc/self/fd/%d" % fd, _WRITES)
            self._folders[number] = path
            self.is_deaf = number < 0

    def heard(self) -> dict[str, bool] | None:
        """Each path since the last call, and whether a folder came or went there with its files.

        None from the moment that anything was missed.
        """
        paths: dict[str, bool] = {}
        with suppress(BlockingIOError):
            while not self.is_deaf:
                data, start = os.read(self._fd, 1 << 16), 0
                while start < len(data):
                    number, mask, _, size = _EVENT.unpack_from(data, start)
                    start += _EVENT.size + size
                    self.is_deaf |= bool(mask & _OVERFLOW)
                    if name := data[start - size : start].rstrip(b"\0"):
                        path = f"{self._folders[number]}/{os.fsdecode(name)}"
                        paths[path] = paths.get(path) or bool(mask & _IS_FOLDER and mask & _PLACED)
        return None if self.is_deaf else paths

    def close(self) -> None:
        fd, self._fd, self.is_deaf = self._fd, -1, True
        if fd >= 0:
            # The kernel takes about 10 ms over it.
            threading.Thread(target=os.close, args=(fd,), daemon=True).start()
