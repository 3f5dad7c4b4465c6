"""Brings control files that differ from their approved state back to a safe one."""

import os
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from cake.config.paths import data_dir
from cake.core.control_files.disk import Entries, Entry, put, take_out
from cake.text import one_line, plural

_MAX_SENTENCES = 20
_LONGEST_PATH = 500


class Repair:
    """`safe_part` gives what may stay of a new version. `must_stay` asks about a missing file."""

    def __init__(
        self,
        workspace: Path,
        safe_part: Callable[[Path, Entry, Entry | None], bytes | None],
        must_stay: Callable[[Path], bool],
    ) -> None:
        self._workspace = workspace
        self._safe_part = safe_part
        self._must_stay = must_stay
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        self._shelter = data_dir() / "taken-out" / name
        self._sentences: dict[Path, str] = {}

    def settle(self, paths: Iterable[Path], found: Entries, approved: Entries) -> list[str]:
        """Updates `approved` from what it decided, never from the disk, which may have moved on."""
        missing = []
        for path in sorted(paths, reverse=True):  # A folder's files come before the folder.
            new, old = found.get(path), approved.pop(path, None)
            wanted = self._wanted(path, new, old)
            if wanted:
                approved[path] = wanted
            if new and wanted is not new:
                self._take_out(path, new)
            if wanted and wanted is not new:
                missing.append(path)
        for path in reversed(missing):
            self._put_back(path, approved[path])
        sentences = sorted(self._sentences.values())
        if more := len(sentences[_MAX_SENTENCES:]):
            rest = f"The same was done for {plural(more, 'more control file')}"
            sentences[_MAX_SENTENCES:] = [f"{rest}; see {one_line(str(self._shelter))}."]
        return sentences

    def _wanted(self, path: Path, new: Entry | None, old: Entry | None) -> Entry | None:
        if new and old and new.likeness == old.likeness:
            return new
        if new and (safe := self._safe_part(path, new, old)) is not None:
            return new if safe == (new.content or b"") else new._replace(content=safe)
        restorable = old and (old.content is not None or stat.S_ISDIR(old.mode))
        return old if restorable and (new or self._must_stay(path)) else None

    def _take_out(self, path: Path, entry: Entry) -> None:
        fits = len(str(path)) < _LONGEST_PATH
        place = self._shelter / (path.relative_to("/") if fits else os.urandom(6).hex())
        try:
            take_out(path, entry, place)
            sentence = (
                f"{self._name(path)} can make git or cake run code outside the sandbox, "
                f"so the change to it was taken out and kept in {one_line(str(place))}."
            )
        except FileNotFoundError:
            return
        except OSError as error:
            sentence = (
                f"Could not take out {self._name(path)} ({error.strerror}); "
                "look at it before you run git or cake here."
            )
        if not stat.S_ISDIR(entry.mode):
            self._sentences[path] = sentence

    def _put_back(self, path: Path, entry: Entry) -> None:
        with suppress(OSError):
            put(path, entry)
            if not stat.S_ISDIR(entry.mode):
                sentence = f"{self._name(path)} is protected, and was put back."
                self._sentences.setdefault(path, sentence)

    def _name(self, path: Path) -> str:
        return one_line(str(path).removeprefix(f"{self._workspace}/"), 200)
