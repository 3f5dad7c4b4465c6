"""Keeps a session's copies of git's settings and hooks in step with the host and the record."""

import fcntl
import math
import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from cake.core.control_files import held
from cake.core.control_files.copy_plan import CopyPlan
from cake.core.control_files.git_config import HostGit, Values, config_variables
from cake.core.control_files.git_wrapper import REWRITING_COMMANDS
from cake.core.control_files.held import HeldChanges, HeldKey, HookFile, HookFiles
from cake.core.control_files.layout import way_to_git_dir
from cake.core.control_files.rules import MAX_BYTES
from cake.core.control_files.settings import by_name, differences, values_in
from cake.core.disk import Disk
from cake.core.entries import CLOCK_TICK_NS, stamp_of
from cake.core.sandbox.defaults import matches
from cake.core.sandbox.network.remotes.urls import without_secrets
from cake.core.sandbox.paths import inside, read_small
from cake.core.sandbox.policy import Policy
from cake.errors import CakeError, SandboxError, explained
from cake.store.files import private_dir

_REWRITES_FILES = re.compile(rf"\b(git|gh)\b.*\s({REWRITING_COMMANDS})\b")
_READS_HOOKS = re.compile(r"\b(git|gh|pre-commit|lefthook)\b")
_BEYOND_OVERRIDING = ("include*", "core.worktree", "core.bare")
_MAX_SEARCHED = 10_000
_NS_TO_NOTICE = 10**9
_MAX_LENT_TIMES = 50


class GitCopies:
    """`on_carried` hears of each write to the host's settings, with the text before and after."""

    def __init__(
        self, policy: Policy, plan: CopyPlan, on_carried: Callable[[Path, bytes, bytes], None]
    ) -> None:
        self._policy, self._plan, self._on_carried = policy, plan, on_carried
        self._copies = plan.copies
        self._record = held.record_path(policy.workspace)
        self._held = HeldChanges()
        self._record_stamp: object = None
        self._stamps: dict[Path, object] = {}
        # For each covered path, what the host had and what the copy got at the last sync.
        self._settings: dict[Path, tuple[bytes, bytes]] = {}
        self._hooks: dict[Path, tuple[HookFiles, HookFiles]] = {}
        self._lent: HookFiles | None = None
        self._carried: dict[str, tuple[int, float]] = {}
        self._lent_times: list[tuple[int, float]] = []
        self._news: dict[str, None] = {}
        self.changed = False
        """Whether this session has added to what is held."""
        with explained("copy git's settings", SandboxError):
            self._claim = _claim(plan.folder)
            for copy in self._copies.values():
                private_dir(copy)
            self._sync()

    @property
    def names(self) -> list[str]:
        return self._held.names(self._policy.workspace)

    def take_news(self) -> list[str]:
        news, self._news = self._news, {}
        return [name for name in self.names if name in news] if news else []

    def wrote_for_git(self, path: str, ctime: int | None) -> bool:
        """Whether this version is a carried setting, or came of lending a hook file.

        Undo must see all of those as the run's, or it would bring back one that was only passing.
        """
        if path in self._carried:
            after, until = self._carried[path]
            return after < (ctime or 0) <= until
        if not (times := self._lent_times):
            return False
        file, places = Path(path), self._plan.hook_files
        is_draft = file.suffix == ".sample" and any(file.parent == each.parent for each in places)
        if not (is_draft or inside(file, places)):
            return False
        if ctime is None:
            return time.time_ns() < times[-1][1] + _NS_TO_NOTICE
        return any(start <= ctime <= end for start, end in times)

    def sync(self) -> None:
        """Holds what commands changed, and shows them what the user changed."""
        with suppress(OSError, CakeError):  # The walls do not depend on it, and it is tried again.
            self._sync()

    @property
    def holds_uncovered_file(self) -> bool:
        """Whether a held hook file shows only while it is lent, as one that the host lacks."""
        return any(
            inside(Path(path), self._plan.hook_files)
            and not (Path(path) in self._copies and hook.file and stat.S_ISREG(hook.file.mode))
            for path, hook in self._held.hooks.items()
        )

    def needs_hook_files(self, argv: Sequence[str]) -> bool:
        """A guess from the command's text, for a sandbox without mounts."""
        needs = _READS_HOOKS if self.holds_uncovered_file else _REWRITES_FILES
        return bool(self._plan.hook_files and needs.search(" ".join(argv)[:_MAX_SEARCHED]))

    def read_hook_files(self) -> HookFiles:
        return {p: f for place in self._plan.hook_files for p, f in held.read_hooks(place).items()}

    def lend(self, host: HookFiles) -> None:
        """Puts the inside's version of each hook file in place, which also removes its mount."""
        self._lent = self._seen_of(host)
        begun = time.time_ns() - CLOCK_TICK_NS, math.inf
        self._lent_times = [*self._lent_times[-_MAX_LENT_TIMES:], begun]
        with suppress(OSError):
            held.write_hooks(host.keys() | self._lent.keys(), self._lent)

    def take_back(self, host: HookFiles) -> None:
        """If this fails, the monitor's own check puts the host's version back."""
        found, given, self._lent = self.read_hook_files(), self._lent or {}, None
        before = self._held.model_copy(deep=True)
        self._held.note_hooks(host, given, found)
        self._seen_of(host)
        with suppress(OSError):
            held.write_hooks(_differing(host, found), host)
        self._lent_times[-1] = self._lent_times[-1][0], time.time_ns()
        with suppress(OSError, CakeError):
            self._save(before)
        for file in self._plan.covered_files:
            self._stamps.pop(file, None)

    def host_environment(self) -> dict[str, str]:
        """Variables under which `git status` runs no program that only a copy names."""
        overrides = {"core.hookspath": os.devnull}
        for keys in self._held.settings.values():
            for name, key in keys.items():
                if matches(name, _BEYOND_OVERRIDING):
                    raise SandboxError(f"{name} is set inside the sandbox only")
                if name.startswith("filter."):
                    overrides[name] = key.base[-1] if key.base else ""
        return config_variables(overrides.items())

    def close(self) -> None:
        with suppress(OSError), Disk() as disk:
            disk.remove_tree(str(self._plan.folder))
        os.close(self._claim)

    def _sync(self) -> None:
        if (stamp := _stamps(self._record)) != self._record_stamp:
            self._held = HeldChanges.load(self._record) or HeldChanges()
            self._record_stamp, self._stamps = stamp, {}
            self._held.follow_index(self._index())
        # Stamps come first, so that what changes during the reading is looked at again.
        stamps = {path: (_stamps(path), _stamps(copy)) for path, copy in self._copies.items()}
        due = [path for path in stamps if stamps[path] != self._stamps.get(path)]
        if self._lent is not None:  # What lies there now is not the host's version.
            due = [path for path in due if path not in self._plan.covered_files]
        if not due:
            return
        before = self._held.model_copy(deep=True)
        try:
            for path in due:
                if path in self._plan.settings:
                    self._sync_settings(path, self._copies[path])
                elif path in self._plan.covered_files:
                    self._sync_hook_file(path, self._copies[path] / path.name)
                else:
                    self._sync_hooks(path, self._copies[path])
                self._stamps[path] = stamps[path]
        finally:
            self._save(before)

    def _sync_settings(self, file: Path, folder: Path) -> None:
        host, found = read_small(file, MAX_BYTES), read_small(folder / file.name, MAX_BYTES)
        base, given = self._settings.get(file, (host, found))
        if found != given and (options := self._git.parse(found)):
            known = values_in(self._git, base)
            changed = differences(values_in(self._git, given), by_name(options))
            self._held.settings.setdefault(str(file), {}).update(
                {name: HeldKey(known.get(name, []), values) for name, values in changed.items()}
            )
        wanted = without_secrets(host)
        if str(file) in self._held.settings:
            host, keys = self._carry(file, host)
            shown = without_secrets(host)
            is_current = values_in(self._git, found) == {
                name: values
                for name, values in (values_in(self._git, shown) | keys).items()
                if values
            }
            wanted = found if is_current else self._git.edit(shown, keys) or shown
        if wanted != found or not found:
            copy = folder / file.name
            held.write_hooks([copy], {copy: HookFile(0o100600, wanted.decode("latin-1"))})
        self._settings[file] = host, wanted

    def _carry(self, file: Path, host: bytes) -> tuple[bytes, Values]:
        """The host's text once it has the routine keys, and the keys that are still held."""
        values = values_in(self._git, host)
        keys = self._held.settle_keys(file, values)
        routine = held.routine_keys(self._git, file, self._policy.workspace, values, keys)
        if routine and self._plan.mode == "bind":
            with suppress(FileExistsError):  # The user's git has the lock.
                old, host = held.write_settings(self._git, file, routine, self._carrying(file))
                self._on_carried(file, old, host)
                keys = self._held.settle_keys(file, values_in(self._git, host))
        return host, keys

    @contextmanager
    def _carrying(self, file: Path) -> Iterator[None]:
        """The record of changes reads the file from another thread, so it is told beforehand."""
        before = file.lstat().st_ctime_ns
        self._carried[str(file)] = before, math.inf
        try:
            yield
        finally:
            self._carried[str(file)] = before, file.lstat().st_ctime_ns

    def _sync_hook_file(self, file: Path, copy: Path) -> None:
        """Commands cannot write this copy. It is written in place, since it is mounted."""
        host = held.read_hooks(file)
        wanted = self._held.settle_hooks(file, host).get(file) or host.get(file)
        if wanted and stat.S_ISREG(wanted.mode) and held.read_hooks(copy).get(copy) != wanted:
            copy.write_bytes(wanted.content)
            copy.chmod(stat.S_IMODE(wanted.mode))

    def _sync_hooks(self, place: Path, copy: Path) -> None:
        host = held.read_hooks(place)
        found = {place / path.relative_to(copy): f for path, f in held.read_hooks(copy).items()}
        if inside(place, self._policy.git_dirs):
            host, found = (
                {path: file for path, file in side.items() if path.suffix != ".sample"}
                for side in (host, found)
            )
        self._held.note_hooks(*self._hooks.get(place, (host, found)), found)
        wanted = self._held.settle_hooks(place, host)
        held.write_hooks(
            [copy / path.relative_to(place) for path in _differing(wanted, found)],
            {copy / path.relative_to(place): file for path, file in wanted.items()},
        )
        self._hooks[place] = host, wanted

    def _seen_of(self, host: HookFiles) -> HookFiles:
        seen: HookFiles = {}
        for place in self._plan.hook_files:
            there = {path: file for path, file in host.items() if inside(path, [place])}
            seen |= self._held.settle_hooks(place, there)
        return seen

    def _save(self, before: HeldChanges) -> None:
        if self._held == before:
            return
        if self._held.hooks != before.hooks:
            self._held.follow_index(self._index())
        keys = {
            file: {n: key for n, key in keys.items() if key != before.settings.get(file, {}).get(n)}
            for file, keys in self._held.settings.items()
        }
        hooks = {p: hook for p, hook in self._held.hooks.items() if hook != before.hooks.get(p)}
        news = HeldChanges(settings=keys, hooks=hooks).names(self._policy.workspace)
        self._news |= dict.fromkeys(news)
        if self._plan.mode != "ephemeral":
            self.changed |= bool(news)
            self._held.save(self._record)
            self._record_stamp = _stamps(self._record)

    def _index(self) -> Path:
        """Where the host finds the index that commands see."""
        index = way_to_git_dir(self._policy.workspace).end / "index"
        layers = (layer for layer in self._policy.layers if inside(index, [layer.lower]))
        staged = (layer.in_upper(index) for layer in layers)
        return next(filter(os.path.isfile, staged), index)

    @cached_property
    def _git(self) -> HostGit:
        return HostGit(self._policy.writable)


def _differing(one: HookFiles, other: HookFiles) -> list[Path]:
    return [path for path in one.keys() | other.keys() if one.get(path) != other.get(path)]


def _stamps(place: Path, limit: int = 2000) -> list[object]:
    """Changes with the file at `place`, or with anything in that folder."""
    stamps: list[object] = []
    pending = [str(place)]
    for path in pending:
        with suppress(OSError):
            status = os.lstat(path)
            stamps.append((path, stamp_of(status)))
            if stat.S_ISDIR(status.st_mode) and len(pending) < limit:
                pending += (f"{path}/{n}" for n in os.listdir(path) if not n.endswith(".sample"))
    return stamps


def _claim(folder: Path) -> int:
    """Makes the session's folder and locks it, and removes those of sessions that were killed."""
    parent = os.open(private_dir(folder.parent), os.O_RDONLY)
    try:
        fcntl.flock(parent, fcntl.LOCK_EX)
        for other in folder.parent.iterdir():
            with suppress(OSError), Disk() as disk:
                os.close(_lock(other))
                disk.remove_tree(str(other))
        return _lock(private_dir(folder))
    finally:
        os.close(parent)


def _lock(folder: Path) -> int:
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd
