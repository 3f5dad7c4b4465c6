"""Remembers the user's own edits to git's settings, so that undo and apply leave them."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from cake.config.paths import data_dir
from cake.core.control_files.git_config import HostGit, Values
from cake.core.control_files.settings import by_name, differences
from cake.errors import CakeError
from cake.store.records import Stored

_MAX_REMEMBERED = 500


class UsersEdits(Stored):
    """What the user changed in one settings file while a run was recorded, for undo to leave."""

    marks: tuple[str, ...] = ()
    """A hash of each key with its values before, and one with those after. A URL may be secret."""

    @classmethod
    def of(cls, file: str) -> "UsersEdits":
        with suppress(CakeError):
            return cls.load(_edits_path(file)) or cls()
        return cls()

    @classmethod
    def note(cls, file: str, old: Values, new: Values) -> None:
        names = differences(old, new)
        marks = [_mark(name, side.get(name, [])) for name in names for side in (old, new)]
        if marks:
            with suppress(CakeError):  # A full disk must not stop the check of control files.
                cls(marks=(*cls.of(file).marks, *marks)[-_MAX_REMEMBERED:]).save(_edits_path(file))

    def covers(self, name: str, *sides: list[str]) -> bool:
        return all(_mark(name, values) in self.marks for values in sides)


def _edits_path(file: str) -> Path:
    return data_dir() / "git" / "edits" / f"{hashlib.sha256(os.fsencode(file)).hexdigest()}.json"


def _mark(name: str, values: list[str]) -> str:
    return hashlib.sha256(ascii((name, values)).encode()).hexdigest()[:24]


def merge_settings(git: HostGit, file: str, old: bytes, new: bytes, now: bytes) -> bytes | None:
    """`now` with each key that went from `old` to `new`, unless the user has had a say in it."""
    sides = [git.parse(text) for text in (old, new, now)]
    if None in sides:
        return None
    before, after, present = (by_name(options or []) for options in sides)
    changed, users = differences(before, after), UsersEdits.of(file)
    due = {
        name: values
        for name, values in changed.items()
        if present.get(name) == before.get(name)
        and not users.covers(name, before.get(name, []), values)
    }
    return new if now == old and due == changed else git.edit(now, due)
