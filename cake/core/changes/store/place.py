"""Ties a history to the folder that it was made in, wherever that folder is moved.

A history is filed under a hash of its project's path, and its records hold absolute paths.
"""

import os
import stat
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cake.core.changes.store.records import (
    Damaged,
    Lock,
    changes_dir,
    journal_path,
    names_in,
    read_record,
    write_record,
)
from cake.core.changes.store.steps import CallStep, Step
from cake.core.disk import Disk
from cake.core.entries import Entry, within
from cake.errors import CakeError, SetupError

_JOURNALS = ("open", "committed")
_AT_FDCWD, _STATX_BTIME = -100, 0x800
_STATX = struct.Struct("=I76xqI164x")


class _Place(NamedTuple):
    root: str
    inode: int
    born: int
    """Tells the folder from a later one with its inode. Zero if the file system does not say."""


def remember(history: Path, root: str) -> None:
    if _recorded(history) is None:
        # In a container, a folder from the image is born again when it is first changed.
        with suppress(OSError):
            os.chown(root, -1, -1)
        if place := _place_of(root):
            write_record(history / "place", place._asdict())


def has_left(history: Path) -> bool:
    """Whether its project is no longer at the path that its records name."""
    then = _recorded(history)
    now = then and _place_of(then.root)
    return then is not None and (now is None or _is_another(then, now))


def follow(history: Path, root: str) -> None:
    """Make `history` the history of the folder that is at `root` now."""
    now, then = _place_of(root), _recorded(history)
    if now is None or not os.path.isdir(changes_dir()):
        return
    if then and then.root == root and not _is_another(then, now):
        _restore_journals(history)
    elif then or _moved_here(now):
        with Lock(changes_dir() / ".moving"):
            source, then = _moved_here(now), _recorded(history)
            is_foreign = then and (then.root != root or _is_another(then, now))
            if source != history and history.exists() and (source or is_foreign):
                # Its own project may yet turn up somewhere else.
                _move(history, history.with_name(f"moved-{os.urandom(8).hex()}"), None)
            if source and source != history:
                _move(source, history, now)
    elif history.is_dir():
        with suppress(OSError):
            remember(history, root)


def _is_another(then: _Place, now: _Place) -> bool:
    # Not by inode, which some file systems number anew at each mount.
    return bool(then.born and now.born and then.born != now.born)


def _moved_here(now: _Place) -> Path | None:
    for name in names_in(changes_dir()) if now.born else ():
        then = _recorded(history := changes_dir() / name)
        # A folder that is mounted in two places has not moved.
        if then and then[1:] == now[1:] and (then == now or _place_of(then.root) != then):
            return history
    return None


def _recorded(history: Path) -> _Place | None:
    with suppress(CakeError, OSError):
        if record := read_record(history / "place"):
            return _Place(**record)
    return None


def _place_of(root: str) -> _Place | None:
    try:
        found = os.stat(root)
    except OSError:
        return None
    if sys.platform != "linux":
        return _Place(root, found.st_ino, int(getattr(found, "st_birthtime", 0) * 10**9))
    import ctypes

    result = ctypes.create_string_buffer(_STATX.size)
    if statx := getattr(ctypes.CDLL(None), "statx", None):
        statx(_AT_FDCWD, os.fsencode(root), 0, _STATX_BTIME, result)
    known, seconds, nanoseconds = _STATX.unpack(result.raw)
    return _Place(root, found.st_ino, seconds * 10**9 + nanoseconds if known & _STATX_BTIME else 0)


def _move(history: Path, target: Path, now: _Place | None) -> None:
    """After a kill, the next call does the rest."""
    with Lock(history / "lock"):
        sessions = [history / "sessions" / name for name in names_in(history / "sessions")]
        if any(Lock(session / "lock").is_held() for session in sessions):
            raise SetupError(
                "a project was moved or replaced here while another cake is working in it; "
                "end that one first"
            )
        for kind in _JOURNALS:
            with suppress(FileNotFoundError):
                journal_path(history, kind).rename(history / kind)
        _install_drafts(history)
        then = _recorded(history)
        moves = {str(history): str(target), **({then.root: now.root} if then and now else {})}
        _write_drafts(history, moves)
        _install_drafts(history)
        history.rename(target)
        _restore_journals(target)


def _write_drafts(history: Path, moves: dict[str, str]) -> None:
    """Every record with its new paths. One rename makes them all count."""
    drafts = history / "drafts"
    with Disk() as disk:
        disk.remove_tree(str(drafts))
    files = [history / name for name in ("place", "latest", *_JOURNALS)]
    steps = list(history.glob("sessions/*/steps/[0-9]*"))
    for file in [*files, *steps, *history.glob("sessions/*/overlay/record")]:
        draft = drafts / file.relative_to(history)
        with suppress(Damaged):
            if record := read_record(file):
                write_record(draft, _with_new_paths(record, moves))
            if file.parent.name == "steps" and (step := Step.load(file)) and step.running:
                for call in step.calls:
                    moved = CallStep.load(_with_new_paths(call.dump(), moves))
                    step._replace(file=draft).append(moved)
    if drafts.exists():
        drafts.rename(history / "rewritten")


def _install_drafts(history: Path) -> None:
    drafts = history / "rewritten"
    for file in [path for path in drafts.rglob("*") if path.is_file()]:
        with suppress(FileNotFoundError):
            file.replace(history / file.relative_to(drafts))
    with Disk() as disk:
        disk.remove_tree(str(drafts))


def _restore_journals(history: Path) -> None:
    for kind in _JOURNALS:
        with suppress(FileNotFoundError):
            (history / kind).rename(journal_path(history, kind))


def _with_new_paths(value: Any, moves: dict[str, str]) -> Any:
    if isinstance(value, str):
        old = next((old for old in moves if within(value, old)), None)
        return value if old is None else moves[old] + value[len(old) :]
    if isinstance(value, dict):
        return dict(_with_new_paths(list(value.items()), moves))
    if isinstance(value, tuple | list | set | frozenset) and not _is_link(value):
        return type(value)(_with_new_paths(each, moves) for each in value)
    return value


def _is_link(value: Any) -> bool:
    """A link's target is its content, which a move does not change."""
    is_entry = isinstance(value, tuple) and len(value) == len(Entry._fields)
    return is_entry and isinstance(value[0], int) and value[0] & ~0o7777 == stat.S_IFLNK
