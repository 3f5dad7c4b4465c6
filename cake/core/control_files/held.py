"""What commands set in git's configuration and hooks, which holds inside until the user agrees."""

import hashlib
import os
import posixpath
import re
import stat
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from cake.config.paths import data_dir
from cake.config.project import Project
from cake.core.changes.git.files import is_in_index
from cake.core.control_files.git_config import HostGit, Values, names_a_program
from cake.core.control_files.layout import MAX_SEARCHED_INDEX_BYTES, way_to_git_dir
from cake.core.control_files.repair import create_control_file
from cake.core.control_files.search import ControlFile, ControlFiles, kinds_in, read_control_file
from cake.core.control_files.settings import values_in
from cake.core.disk import Disk
from cake.core.entries import Entry, is_dir, is_file, is_link
from cake.core.sandbox.paths import read_small
from cake.errors import CakeError, explained
from cake.store.records import Stored


class HookFile(NamedTuple):
    mode: int
    """As git keeps it: a link, or a file that can or cannot be run."""
    text: str
    """Its bytes, as Latin-1."""

    @property
    def content(self) -> bytes:
        return self.text.encode("latin-1")


HookFiles = dict[Path, HookFile]


class HeldKey(NamedTuple):
    base: list[str]
    """The host's values when it was set. Once the user changes those, theirs count."""
    values: list[str]


class HeldHook(NamedTuple):
    base: str
    """A hash of the host's file when it was written."""
    file: HookFile | None
    tracked: bool = False
    """Git put it there, so it goes when git no longer has it, as after an undo."""


class HeldChanges(Stored):
    """One project's, by the host's path of each file."""

    WHEN_DAMAGED = "delete it, which drops the git settings and hooks that held only inside"

    settings: dict[str, dict[str, HeldKey]] = Field(default_factory=dict)
    hooks: dict[str, HeldHook] = Field(default_factory=dict)

    def names(self, workspace: Path) -> list[str]:
        keys = [name for keys in self.settings.values() for name in keys]
        return [*keys, *(path.removeprefix(f"{workspace}/") for path in self.hooks)]

    def settle_keys(self, file: Path, host: Values) -> Values:
        """Drops each key that the host has caught up with or overruled, and returns the rest."""
        keys = self.settings.pop(str(file), {})
        if left := {n: key for n, key in keys.items() if host.get(n, []) == key.base != key.values}:
            self.settings[str(file)] = left
        return {name: key.values for name, key in left.items()}

    def note_hooks(self, host: HookFiles, given: HookFiles, found: HookFiles) -> None:
        """Commands were `given` these files in place of the host's, and left those `found`."""
        for path in given.keys() | found.keys():
            if given.get(path) != found.get(path):
                self.hooks[str(path)] = HeldHook(_mark(host.get(path)), found.get(path))

    def follow_index(self, index: Path) -> None:
        listed = read_small(index, MAX_SEARCHED_INDEX_BYTES) if self.hooks else b""
        for name, hook in list(self.hooks.items()):
            if hook.file and is_in_index(hook.file.content, listed):
                self.hooks[name] = hook._replace(tracked=True)
            elif hook.tracked:
                del self.hooks[name]

    def settle_hooks(self, place: Path, host: HookFiles) -> HookFiles:
        """Like `settle_keys`, but it returns all that commands are to see at `place`."""
        seen = dict(host)
        for name, (base, file, _) in list(self.hooks.items()):
            if not (path := Path(name)).is_relative_to(place):
                continue
            if base != _mark(host.get(path)) or file == host.get(path):
                del self.hooks[name]
            elif file:
                seen[path] = file
            else:
                del seen[path]
        return seen


def record_path(workspace: Path) -> Path:
    return data_dir() / "git" / "held" / f"{Project(workspace, workspace).key}.json"


def _mark(file: HookFile | None) -> str:
    return hashlib.sha256(b"%o %b" % (file.mode, file.content)).hexdigest() if file else ""


def as_hooks(files: Mapping[Path, ControlFile]) -> HookFiles:
    hooks = {}
    for path, file in files.items():
        if file.content is not None:
            mode = stat.S_IFREG | (0o755 if file.entry.mode & 0o100 else 0o644)
            mode = stat.S_IFLNK if is_link(file.entry) else mode
            hooks[path] = HookFile(mode, file.content.decode("latin-1"))
    return hooks


def read_hooks(place: Path, limit: int = 2000) -> HookFiles:
    """The file at `place`, or those in that folder."""
    found: ControlFiles = {}
    pending = [place]
    with Disk() as disk:
        for path in pending:
            if len(found) < limit and (file := read_control_file(disk, path)):
                found[path] = file
                if is_dir(file.entry):
                    pending += (path / name for name in kinds_in(disk, str(path)))
    return as_hooks(found)


def write_hooks(paths: Iterable[Path], wanted: HookFiles) -> None:
    """Replaces each path in one step, or removes it. It follows no link."""
    with Disk() as disk:
        for path in sorted(paths, key=lambda path: path in wanted):
            present = disk.entry(str(path))
            if path not in wanted:
                if present and not is_dir(present):
                    disk.unlink(str(path))
                continue
            mode, content = wanted[path].mode, wanted[path].content
            if is_file(present) and stat.S_ISREG(mode) and (present.mode ^ mode) & 0o100 == 0:
                mode = present.mode
            draft = path.with_name(f"{os.urandom(6).hex()}.sample")
            entry = Entry(mode, 0, 0, 0, 0, -1, -1, None).holding(content)
            create_control_file(draft, ControlFile(entry, hard_linked=False))
            if is_dir(present):
                disk.remove_tree(str(path))
            disk.rename(str(draft), str(path))


def write_settings(
    git: HostGit, file: Path, wanted: Values, writing: AbstractContextManager[None] | None = None
) -> tuple[bytes, bytes]:
    """Sets keys on the host under git's lock, and returns the text before and after.

    It writes in place, since replacing the file would take away each sandbox's mount over it.
    `writing` surrounds the write itself.
    """
    with Disk() as disk:
        name, folder = disk.at(str(file))
        while True:
            with disk.open(str(file)) as reader:
                old = reader.read()
            new = git.edit(old, wanted) or old  # Slow, so the user's git is not kept waiting.
            disk.create(lock := f"{file}.lock").close()
            try:
                fd = os.open(name, os.O_RDWR | os.O_NOFOLLOW, dir_fd=folder)
                with open(fd, "r+b", buffering=0) as writer:
                    if writer.read() == old:
                        with writing or nullcontext():
                            _overwrite(fd, len(old), new)
                        return old, new
            finally:
                disk.unlink(lock)


def _overwrite(fd: int, size: int, text: bytes) -> None:
    """After each step, git reads either the old settings or the new. Blank lines make the room."""
    try:
        while (end := os.fstat(fd).st_size) < len(text):
            os.pwrite(fd, b"\n" * (len(text) - end), end)
    except OSError:
        os.ftruncate(fd, size)
        raise
    os.pwrite(fd, text.ljust(size, b"\n"), 0)
    os.ftruncate(fd, len(text))


def routine_keys(git: HostGit, file: Path, workspace: Path, host: Values, held: Values) -> Values:
    """The held keys that go to the host unasked: a plain upstream, and a submodule's activation."""
    routine: Values = {}
    for name, values in held.items():
        if found := re.fullmatch(r"branch\.(.+)\.remote", name):
            upstream = {name: values, f"branch.{found[1]}.merge": [f"refs/heads/{found[1]}"]}
            is_known = len(values) == 1 and f"remote.{values[0]}.url" in host
            if is_known and all(k not in host and held.get(k) == v for k, v in upstream.items()):
                routine |= upstream
        elif (found := re.fullmatch(r"(submodule\..+)\.url", name)) and name not in host:
            tree = file.parent / host["core.worktree"][-1] if "core.worktree" in host else workspace
            listed = values_in(git, read_small(tree / ".gitmodules")).get(name, [])
            origin = host.get("remote.origin.url", [os.path.normpath(tree)])[0]
            if len(values) == len(listed) == 1 and _is_same_url(values[0], listed[0], origin):
                routine[name] = values
                if held.get(active := f"{found[1]}.active") == ["true"] and active not in host:
                    routine[active] = ["true"]
    return routine


def _is_same_url(url: str, listed: str, origin: str) -> bool:
    if names_a_program(url):
        return False
    if not listed.startswith(("./", "../")):
        return url == listed
    return posixpath.normpath(url) == posixpath.normpath(f"{origin}/{listed}")


def pending_changes(workspace: Path) -> HeldChanges:
    """What still differs from the host."""
    held, git = HeldChanges.load(record_path(workspace)) or HeldChanges(), HostGit([workspace])
    for file in map(Path, list(held.settings)):
        if os.path.isfile(file):
            held.settle_keys(file, values_in(git, read_small(file)))
        else:
            del held.settings[str(file)]
    held.follow_index(way_to_git_dir(workspace).end / "index")
    for path in map(Path, list(held.hooks)):
        held.settle_hooks(path, read_hooks(path))
    return held


def approve(workspace: Path, held: HeldChanges) -> None:
    """Brings to the host what the user was shown, whatever has been held since."""
    with explained("change git's settings and hooks"):
        for file, keys in held.settings.items():
            wanted = {name: key.values for name, key in keys.items()}
            write_settings(HostGit([workspace]), Path(file), wanted)
        files = {Path(path): hook.file for path, hook in held.hooks.items() if hook.file}
        write_hooks(map(Path, held.hooks), files)
    pending_changes(workspace).save(record_path(workspace))


def carry_routine_keys(workspace: Path) -> None:
    """Brings the routine keys to the host, once staged changes have been applied."""
    git = HostGit([workspace])
    with suppress(OSError, CakeError):  # They stay held, and the next session carries them.
        for path, keys in pending_changes(workspace).settings.items():
            file, values = Path(path), {name: key.values for name, key in keys.items()}
            host = values_in(git, read_small(file))
            if routine := routine_keys(git, file, workspace, host, values):
                write_settings(git, file, routine)
