"""The file tools' reads and writes, made inside the walls so that the kernel checks each path."""

import errno
import os
import stat
from contextlib import suppress

from . import wire


def read(path: str, offset: int, limit: int) -> bytes:
    with open(_open_regular(path, os.O_RDONLY), "rb") as file:
        file.seek(offset)
        return file.read(limit)


def stamp(path: str) -> str:
    """Differs after each save. Empty if there is no file to be seen."""
    with suppress(OSError):
        found = os.stat(path)
        return f"{found.st_ino}:{found.st_size}:{found.st_mtime_ns}"
    return ""


def write(path: str, data: bytes) -> bool:
    """Write in place, which keeps the mode, the owner and every link. True if the file is new."""
    try:
        fd, new = _open_regular(path, os.O_WRONLY), False
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        fd, new = _open_regular(path, os.O_WRONLY | os.O_CREAT), True
    try:
        # What lies past the old end goes first, so that a full disk leaves the old text whole.
        size = os.fstat(fd).st_size
        os.lseek(fd, size, os.SEEK_SET)
        try:
            wire.write_all(fd, data[size:])
        except OSError:
            os.ftruncate(fd, size)
            raise
        os.lseek(fd, 0, os.SEEK_SET)
        wire.write_all(fd, data[:size])
        os.ftruncate(fd, len(data))
    finally:
        os.close(fd)
    return new


def list_dir(path: str) -> bytes:
    names = b"\0".join(sorted(os.listdir(os.fsencode(path))))
    if len(names) > wire.MAX_REPLY // 2:
        raise OSError(errno.E2BIG, "Too many entries to list")
    return names


def write_home_files(contents: dict[str, str]) -> None:
    """Put cake's files into the private home, over whatever an earlier command left there."""
    for path, text in contents.items():
        draft = f"{path}.{os.urandom(4).hex()}"
        with suppress(OSError):
            write(draft, os.fsencode(text))
            os.replace(draft, path)


def _open_regular(path: str, flags: int) -> int:
    fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    status = os.fstat(fd)
    # Here /proc/self is the worker, whose memory no file tool may touch.
    if stat.S_ISREG(status.st_mode) and status.st_dev != os.stat("/proc").st_dev:
        return fd
    os.close(fd)
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    raise OSError(errno.EINVAL, "Not a regular file")
