"""Brings control files that differ from their approved state back to a safe one."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from cake.config.paths import data_dir
from cake.core.control_files.search import ControlFile, ControlFiles
from cake.core.disk import Disk
from cake.core.entries import is_dir, is_file, is_link
from cake.store.files import private_dir, write_private

_MAX_REPORTED = 20
_LONGEST_PATH = 500


class Repaired(NamedTuple):
    """What cake did about a change to a control file, or to keep them protected."""

    action: Literal[
        "taken out", "put back", "failed", "more", "container restarted", "held", "offer"
    ]
    path: str = ""
    """Relative to the workspace if it is inside it."""
    kept_in: Path | None = None
    """Where the version that was taken out is now."""
    error: str | None = None
    others: int = 0
    """How many files a `more` stands for."""
    keys: Sequence[str] = ()
    """The keys that were taken out of git's settings, where the rest of the file stayed.

    For `held` and `offer`, the keys and hooks that are changed inside the sandbox only.
    """


class Repair:
    """`safe_part` gives what may stay of a new version. `must_stay` asks about a missing file."""

    def __init__(
        self,
        workspace: Path,
        safe_part: Callable[[Path, ControlFile, ControlFile | None], bytes | None],
        must_stay: Callable[[Path], bool],
        lost_keys: Callable[[Path, ControlFile, ControlFile], list[str]],
    ) -> None:
        self._workspace = workspace
        self._safe_part = safe_part
        self._must_stay = must_stay
        self._lost_keys = lost_keys
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        self._kept_in = data_dir() / "taken-out" / name
        self._done: dict[Path, Repaired] = {}

    def run(
        self, paths: Iterable[Path], found: ControlFiles, approved: ControlFiles
    ) -> list[Repaired]:
        """Updates `approved` from what it decided, never from the disk, which may have moved on."""
        missing = []
        for path in sorted(paths, reverse=True):  # A folder's files come before the folder.
            new, old = found.get(path), approved.pop(path, None)
            wanted = self._wanted(path, new, old)
            if wanted:
                approved[path] = wanted
            if new and wanted is not new:
                keys = self._lost_keys(path, new, wanted) if wanted else []
                if self._take_out(path, new, keys, wanted if keys else None):
                    continue
            if wanted and wanted is not new:
                missing.append(path)
        for path in reversed(missing):
            self._put_back(path, approved[path])
        # Failures come first, so that a flood cannot push one out of the report.
        done = sorted(self._done.values(), key=lambda each: (each.action != "failed", each.path))
        if others := len(done[_MAX_REPORTED:]):
            done[_MAX_REPORTED:] = [Repaired("more", kept_in=self._kept_in, others=others)]
        return done

    def _wanted(
        self, path: Path, new: ControlFile | None, old: ControlFile | None
    ) -> ControlFile | None:
        if new and old and new.likeness == old.likeness:
            return new
        if new and (safe := self._safe_part(path, new, old)) is not None:
            whole = safe == (new.content or b"")
            return new if whole else new._replace(entry=new.entry.holding(safe))
        restorable = old and (old.content is not None or is_dir(old.entry))
        return old if restorable and (new or self._must_stay(path)) else None

    def _take_out(
        self, path: Path, file: ControlFile, keys: Sequence[str], rest: ControlFile | None
    ) -> bool:
        """True if `rest` has taken the file's place."""
        fits = len(str(path)) < _LONGEST_PATH
        place = self._kept_in / (path.relative_to("/") if fits else os.urandom(6).hex())
        repaired = Repaired("taken out", self._name(path), kept_in=place, keys=keys)
        # In one step, so that neither the user's git nor the record of changes finds it missing.
        if rest and is_file(file.entry):
            with suppress(OSError), Disk() as disk:
                write_private(place, file.content or b"")
                draft = path.with_name(f"{os.urandom(6).hex()}.sample")
                create_control_file(draft, rest)
                disk.rename(str(draft), str(path))
                self._done[path] = repaired
                return True
        try:
            _move(path, file, place)
        except FileNotFoundError:
            return False
        except OSError as error:
            repaired = Repaired("failed", self._name(path), error=error.strerror)
        if not is_dir(file.entry):
            self._done[path] = repaired
        return False

    def _put_back(self, path: Path, file: ControlFile) -> None:
        with suppress(OSError):
            create_control_file(path, file)
            if not is_dir(file.entry):
                self._done.setdefault(path, Repaired("put back", self._name(path)))

    def _name(self, path: Path) -> str:
        return str(path).removeprefix(f"{self._workspace}/")


def _move(path: Path, file: ControlFile, place: Path) -> None:
    """Move a file or link to `place`. A folder goes only once it is empty."""
    with Disk() as disk:
        if is_dir(file.entry):
            disk.rmdir(str(path))
            return
        # Renamed first: the threat is gone even if the copy fails, and nothing is lost.
        aside = f"{path.parent}/{os.urandom(6).hex()}.taken-out.sample"
        disk.rename(str(path), aside)
        private_dir(place.parent)
        if is_link(file.entry):
            os.symlink(file.content or b"", place)
        elif is_file(file.entry):
            with disk.open(aside) as old, place.open("wb") as new:
                shutil.copyfileobj(old, new)
                os.fchmod(new.fileno(), file.entry.mode & 0o100 | 0o600)
        disk.unlink(aside)


def create_control_file(path: Path, file: ControlFile) -> None:
    with Disk() as disk:
        for folder in map(str, path.parents[-2::-1]):
            if not disk.entry(folder):
                name, fd = disk.writable_at(folder)
                os.mkdir(name, dir_fd=fd)
        name, fd = disk.writable_at(str(path))
        if is_link(file.entry):
            os.symlink(file.content or b"", name, dir_fd=fd)
        elif is_dir(file.entry):
            os.mkdir(name, file.entry.permissions, dir_fd=fd)
        else:
            with disk.create(str(path)) as new:
                new.write(file.content or b"")
                os.fchmod(new.fileno(), file.entry.permissions)
