"""Reaches paths that a model chose: through directory descriptors, following no link."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO, Self

from cake.core.entries import Entry, from_stat, is_dir, parent, within

PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
# Without O_NONBLOCK, a FIFO swapped in for a file would hang the open.
READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_OPEN_FOLDERS = 48


def is_absent(error: OSError) -> bool:
    return error.errno in _ABSENT


class Disk:
    """Folders that their owner has closed are opened for the while, and closed again on exit."""

    def __init__(self) -> None:
        self._folders: dict[str, int] = {}
        self._true_modes: dict[str, int] = {}
        self._user = os.geteuid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._true_modes:
            path = max(self._true_modes)
            with suppress(OSError):
                self.chmod(path, self._true_modes.pop(path))
        while self._folders:
            os.close(self._folders.popitem()[1])

    def folder(self, path: str) -> int:
        """A descriptor that is good until the next call."""
        missing = []
        while path and path not in self._folders:
            missing.append(path)
            path = parent(path)
        fd = self._folders.pop(path) if path in self._folders else os.open("/", PASS_THROUGH)
        self._folders[path] = fd
        for path in reversed(missing):
            fd = self._folders[path] = os.open(path.rpartition("/")[2], PASS_THROUGH, dir_fd=fd)
            if len(self._folders) > _OPEN_FOLDERS:
                os.close(self._folders.pop(next(iter(self._folders))))
            self._widen(path, os.fstat(fd), stat.S_IRUSR | stat.S_IXUSR)
        return fd

    def at(self, path: str) -> tuple[str, int]:
        folder, _, name = path.rpartition("/")
        return name, self.folder(folder)

    def writable_at(self, path: str) -> tuple[str, int]:
        name, fd = self.at(path)
        self._widen(parent(path), os.fstat(fd), stat.S_IRWXU)
        return name, self.folder(parent(path))

    def entry(self, path: str) -> Entry | None:
        try:
            name, fd = self.at(path)
            return self._entry(path, name, fd, os.stat(name, dir_fd=fd, follow_symlinks=False))
        except OSError as error:
            if is_absent(error):
                return None
            raise

    def open_folder(self, path: str) -> int:
        """A readable descriptor, which the caller closes."""
        return os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self.folder(path))

    @contextmanager
    def reading_folder(self, path: str) -> Iterator[int]:
        fd = self.open_folder(path)
        try:
            yield fd
        finally:
            os.close(fd)

    def listing(self, path: str) -> dict[str, Entry]:
        entries = {}
        with self.reading_folder(path) as fd:
            for name in os.listdir(fd):
                with suppress(FileNotFoundError):
                    found = os.stat(name, dir_fd=fd, follow_symlinks=False)
                    entries[name] = self._entry(f"{path}/{name}", name, fd, found)
        return entries

    def open(self, path: str, flags: int = os.O_RDONLY) -> BinaryIO:
        """With any `flags`, the file is opened for writing."""
        name, fd = self.at(path)
        try:
            opened = os.open(name, READ | flags, dir_fd=fd)
        except PermissionError:
            mode = os.stat(name, dir_fd=fd, follow_symlinks=False).st_mode
            self.chmod(path, mode | (stat.S_IWUSR if flags else stat.S_IRUSR))
            try:
                opened = os.open(name, READ | flags, dir_fd=fd)
            finally:
                self.chmod(path, mode)
        if not stat.S_ISREG(os.fstat(opened).st_mode):
            os.close(opened)
            raise OSError(errno.ENOENT, "it is no longer a file", path)
        return open(opened, "wb" if flags else "rb")

    def create(self, path: str) -> BinaryIO:
        name, fd = self.writable_at(path)
        return open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=fd), "wb")

    def link(self, source: str, target: str) -> None:
        self._connect(partial(os.link, follow_symlinks=False), source, target)

    def rename(self, source: str, target: str) -> None:
        """For anything but a folder."""
        self._connect(os.rename, source, target)

    def chmod(self, path: str, mode: int) -> None:
        name, fd = self.at(path)
        try:
            os.chmod(name, stat.S_IMODE(mode), dir_fd=fd, follow_symlinks=False)
        except (NotImplementedError, ValueError) as error:
            raise OSError(errno.ELOOP, "its mode cannot be set", path) from error
        self._true_modes.pop(path, None)

    def rmdir(self, path: str) -> None:
        name, fd = self.writable_at(path)
        os.rmdir(name, dir_fd=fd)
        self._true_modes.pop(path, None)
        if path in self._folders:
            os.close(self._folders.pop(path))

    def unlink(self, path: str) -> None:
        name, fd = self.writable_at(path)
        os.unlink(name, dir_fd=fd)

    def remove_tree(self, top: str) -> None:
        entry = self.entry(top)
        pending = [(top, entry, False)] if entry else []
        while pending:
            path, entry, emptied = pending.pop()
            if not is_dir(entry):
                self.unlink(path)
                continue
            try:
                # First, since an empty folder can go even if it belongs to someone else.
                self.rmdir(path)
            except OSError as error:
                if emptied or error.errno != errno.ENOTEMPTY:
                    raise
                pending.append((path, entry, True))
                pending += [(f"{path}/{n}", e, False) for n, e in self.listing(path).items()]
        for path in [path for path in self._folders if within(path, top)]:
            os.close(self._folders.pop(path))

    def _connect(self, call: Callable[..., None], source: str, target: str) -> None:
        old, fd = self.writable_at(source)
        old_folder = os.dup(fd)
        try:
            new, new_folder = self.writable_at(target)
            call(old, new, src_dir_fd=old_folder, dst_dir_fd=new_folder)
        finally:
            os.close(old_folder)

    def _entry(self, path: str, name: str, fd: int, found: os.stat_result) -> Entry:
        entry = from_stat(
            found, os.readlink(name, dir_fd=fd) if stat.S_ISLNK(found.st_mode) else path
        )
        return entry._replace(mode=self._true_modes[path]) if path in self._true_modes else entry

    def _widen(self, path: str, found: os.stat_result, rights: int) -> None:
        if found.st_mode & rights != rights and found.st_uid == self._user != 0:
            true_mode = self._true_modes.get(path, found.st_mode)
            self.chmod(path, found.st_mode | rights)
            self._true_modes[path] = true_mode
