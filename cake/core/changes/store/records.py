"""The files in which cake remembers a project's snapshots and overlays, and their locks."""

import fcntl
import marshal
import os
import zlib
from pathlib import Path
from typing import Any

from cake.config.paths import data_dir
from cake.errors import CakeError, SetupError
from cake.store.files import private_dir, write_private

FORMAT = 2
_MAGIC = b"cake changes "


class Damaged(CakeError):
    def __init__(self, path: object) -> None:
        super().__init__(f"{path} is damaged or gone, so what it held cannot be used")


def changes_dir() -> Path:
    return data_dir().resolve() / "changes"


def encode(value: Any) -> bytes:
    # Holds names that are not UTF-8, and loads several times faster than JSON.
    return marshal.dumps(value, 4)


def encode_repeatably(value: Any) -> bytes:
    """Equal values give equal bytes, which later versions of `marshal` do not promise."""
    return marshal.dumps(value, 2)


def decode(data: bytes, source: object) -> Any:
    try:
        return marshal.loads(data)
    except (EOFError, ValueError, TypeError) as error:
        raise Damaged(source) from error


def write_record(path: Path, value: dict[str, Any]) -> None:
    write_private(path, _framed(value))


def write_cache(path: Path, value: dict[str, Any]) -> None:
    """For a record that may be lost or torn, which saves waiting for the disk."""
    path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(_framed(value))


def _framed(value: dict[str, Any]) -> bytes:
    body = encode(value)
    return b"%s%d %d\n%s" % (_MAGIC, FORMAT, zlib.crc32(body), body)


def read_record(path: Path) -> dict[str, Any] | None:
    try:
        header, _, body = path.read_bytes().partition(b"\n")
    except FileNotFoundError:
        return None
    version, _, checksum = header.removeprefix(_MAGIC).partition(b" ")
    if version.isdigit() and int(version) > FORMAT:
        raise SetupError(f"{path} was written by a newer cake; upgrade cake to use it")
    if checksum != b"%d" % zlib.crc32(body):
        raise Damaged(path)
    record: dict[str, Any] = decode(body, path)
    return record


def names_in(folder: Path) -> list[str]:
    """Sorted, without the drafts of `write_private`."""
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def journal_path(history: Path, kind: str) -> Path:
    """Outside the project's folder, so that one listing finds every project's."""
    return changes_dir() / f"journals/{history.name}.{kind}"


def journal_names() -> list[str]:
    """Those of the revisions, in any project, that are under way or were cut short."""
    try:
        return names_in(changes_dir() / "journals")
    except OSError:
        # Every command comes here, also those that need no data folder.
        return []


def free_bytes(folder: Path) -> int:
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize


class Lock:
    """Excludes other threads as well as other processes, and ends with its holder."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fd: int | None = None

    def acquire(self, *, wait: bool = False) -> bool:
        private_dir(self._path.parent)
        fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            os.close(fd)
            return False
        self._fd = fd
        return True

    def release(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            # A forked child may hold a copy of the descriptor.
            fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)

    def __enter__(self) -> None:
        self.acquire(wait=True)

    def __exit__(self, *_: object) -> None:
        self.release()

    def is_held(self) -> bool:
        try:
            with self._path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False
