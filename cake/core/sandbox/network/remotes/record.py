"""Tells the remotes that the user set up from those that a command may have."""

import fcntl
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from pydantic import Field

from cake.config.paths import data_dir
from cake.config.project import Project
from cake.core.control_files import layout
from cake.core.entries import file_stamp
from cake.core.sandbox.network.remotes.config import Remote, RemoteConfig, RepositoryGit
from cake.core.sandbox.paths import inside, read_small
from cake.store.files import private_dir
from cake.store.records import Stored

_FS_IOC_GETVERSION = 0x80087601


class _RemotesFile(Stored):
    WHEN_DAMAGED = "check `git remote -v`, and delete it if all those remotes are yours"

    confirmed: dict[str, bool] = Field(default_factory=dict)
    """By mark. What was in doubt once stays so, even if it goes and comes back."""


class KnownRemotes:
    """One repository's. Its sessions share a record, and leave a file there while commands run."""

    def __init__(self, workspace: Path, writable: Sequence[Path]) -> None:
        self.writable = [workspace, *writable]
        self._workspace = workspace
        self._exposed = writable
        self._files: set[Path] = set()
        self._stamps: object = None
        self._busy = False
        self._running: int | None = None
        self.config = RemoteConfig([])
        self.confirmed: set[str] = set()
        self._recorded: set[str] = set()

    @property
    def git(self) -> RepositoryGit:
        own = layout.way_to_git_dir(self._workspace).end
        is_ours = inside(own, [self._workspace]) and inside(self._common_dir(), [self._workspace])
        is_ours = is_ours or bool(layout.outside_git_dir(self._workspace))
        return RepositoryGit(own if is_ours else Path(os.devnull), self.writable)

    def pending(self) -> dict[str, str]:
        """What awaits the user's word, by mark."""
        wanted = {r.mark: r.label for r in self.config.submodules if r.mark in self._recorded}
        marks = self.config.marks | wanted if self.config.remotes or wanted else {}
        return {mark: text for mark, text in marks.items() if mark and mark not in self.confirmed}

    def want(self, submodules: Sequence[Remote]) -> None:
        """The user hears only of those that need credentials."""
        with self._record() as record:
            record.confirmed = {r.mark: False for r in submodules if r.mark} | record.confirmed

    def confirm(self, marks: Collection[str]) -> None:
        with self._record() as record:
            record.confirmed |= dict.fromkeys(marks, True)
        for mark in marks:
            _doubt_file(mark).unlink(missing_ok=True)

    def refresh(self) -> None:
        """Reads the configuration, and rules on whatever is new in it."""
        files = {self._common_dir() / "config", self._workspace / ".git/config"}
        files.add(layout.way_to_git_dir(self._workspace).end / "config.worktree")
        self._files |= {*files, self._workspace / ".gitmodules"}
        stamps = self._take_stamps()
        texts = [read_small(file).lower() for file in files]
        may_have_any = any(b"remote" in text or b"include" in text for text in texts)
        modules = read_small(self._workspace / ".gitmodules")
        self.config = config = RemoteConfig(
            self.git.read() if may_have_any or modules else [],
            (self.git.parse(modules) if modules else None) or [],
        )
        self._files |= config.files
        with self._record() as record:
            in_doubt = self._could_be_a_commands()
            for mark in config.marks.keys() - record.confirmed.keys():
                if in_doubt:
                    _doubt_file(mark).touch()
                record.confirmed[mark] = not (
                    mark in config.risky_marks or _doubt_file(mark).exists()
                )
        self._stamps = stamps

    def begin(self) -> None:
        """Before anything can write. All that came since the last `end` is the user's."""
        if self._busy:
            return
        try:
            self._refresh_if_changed()
        finally:
            self._busy = True
            self._note_exposure()
            if self._running is None:
                self._running = os.open(self._running_file, os.O_CREAT | os.O_RDONLY, 0o600)
                fcntl.flock(self._running, fcntl.LOCK_EX)

    def end(self) -> None:
        """Once no process is left. If it fails, all that is new stays in doubt."""
        if self._busy:
            self._refresh_if_changed()
            self._busy = False
        if self._running is not None:
            self._running_file.unlink(missing_ok=True)
            os.close(self._running)
            self._running = None

    def _refresh_if_changed(self) -> None:
        if self._take_stamps() != self._stamps:
            self.refresh()

    def _take_stamps(self) -> dict[Path, object]:
        return {file: stamp for file in self._files if (stamp := file_stamp(file, follow=True))}

    def _common_dir(self) -> Path:
        return layout.named_git_dir(self._workspace)

    @cached_property
    def _top(self) -> Path:
        """The same for all worktrees of one repository."""
        outside = layout.outside_git_dir(self._workspace)
        if not outside:
            return self._workspace
        return outside.parent if outside.name == ".git" else outside

    @cached_property
    def _running_file(self) -> Path:
        return _made_folder(self._top) / f"running-{os.urandom(8).hex()}"

    def _note_exposure(self) -> None:
        """Commands can make or change repositories that no session watches."""
        if not self._exposed:
            return
        common = self._common_dir()
        watched = (self._workspace, common) if os.path.isfile(common / "config") else ()
        for root in self._exposed:
            (_made_folder(root) / ("watched" if root in watched else "unwatched")).touch()
        self._exposed = ()

    def _could_be_a_commands(self) -> bool:
        running = list(_folder(self._top).glob("running-*"))
        for file in running:
            with suppress(OSError), file.open() as left:
                fcntl.flock(left, fcntl.LOCK_EX | fcntl.LOCK_NB)
                file.unlink()  # Its session was killed.
        signs = [_folder(self._top) / "unwatched"]
        signs += [
            _folder(up) / name for up in self._top.parents for name in ("watched", "unwatched")
        ]
        return bool(running) or self._busy or any(map(os.path.exists, signs))

    @contextmanager
    def _record(self) -> Iterator[_RemotesFile]:
        folder = _made_folder(self._top)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            record = _RemotesFile.load(folder / "remotes.json") or _RemotesFile.model_construct()
            before = dict(record.confirmed)
            yield record
            if record.confirmed != before:
                _RemotesFile(confirmed=record.confirmed).save(folder / "remotes.json")
            self._recorded = set(record.confirmed)
            self.confirmed = {mark for mark, is_users in record.confirmed.items() if is_users}


def forget_remotes(root: Path) -> None:
    """For a scratch project, just before it is deleted."""
    shutil.rmtree(_folder(root), ignore_errors=True)
    _inode_link(root).unlink(missing_ok=True)


def _records() -> Path:
    return data_dir() / "git" / "remotes"


def _doubt_file(mark: str) -> Path:
    """Shared by all repositories, so that a copy of one does not make its remotes the user's."""
    return private_dir(_records() / "doubted") / mark


def _folder(root: Path) -> Path:
    """What is kept about `root`. It is found again after a move, by the inode."""
    with suppress(OSError):
        return _records() / _inode_link(root).readlink()
    return _records() / Project(root, root).key


def _made_folder(root: Path) -> Path:
    folder = private_dir(_folder(root))
    with suppress(OSError):
        _inode_link(root).symlink_to(folder.name)
    return folder


def _inode_link(root: Path) -> Path:
    handle, generation = os.open(root, os.O_RDONLY | os.O_DIRECTORY), b""
    try:
        with suppress(OSError):  # It tells a new folder from a deleted one with the same number.
            generation = fcntl.ioctl(handle, _FS_IOC_GETVERSION, bytes(8))
        status = os.fstat(handle)
    finally:
        os.close(handle)
    return _records() / f"inode-{status.st_dev}-{status.st_ino}-{generation.hex()}"
