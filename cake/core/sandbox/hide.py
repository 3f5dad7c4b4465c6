"""`[sandbox] hide`: turns gitignore-style patterns into the paths that a backend must cover."""

import glob
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from cake.config.paths import trace
from cake.core.control_files.git_config import OFFLINE, HostGit
from cake.core.entries import COARSEST_TICK_NS
from cake.core.gitignore import IgnoreRules
from cake.core.sandbox.defaults import defaults
from cake.core.sandbox.paths import inside, outermost
from cake.core.sandbox.policy import Policy
from cake.core.sandbox.relisting import Listings, listings
from cake.core.sandbox.toolchains.caches import without_hidden
from cake.core.sandbox.worker.wire import Fields
from cake.errors import SandboxError
from cake.text import some

_WILDCARD = re.compile(r"[*?\[\\]")
_HANDLE = getattr(os, "O_PATH", os.O_RDONLY | os.O_NONBLOCK) | os.O_NOFOLLOW
_SECONDS_FOR_GIT = 60
_MOST_PATHS = 500
_OWN_FOLDERS = ("/dev", "/proc", "/run", "/tmp", "/var")


class HiddenPaths:
    """What the patterns match now. The user goes on saving, so ask `renewal` before a call."""

    def __init__(self, patterns: Sequence[str], workspace: Path) -> None:
        self._patterns = patterns
        self._workspace = workspace
        self._local = [each for each in patterns if each.partition("/")[0] != "~"]
        # Git would take a first `#` for a comment, and the path would stay on show.
        self._local = [re.sub("^#", r"\\#", each) for each in self._local]
        self._local = [re.sub(r"^\./", "/", each) for each in self._local]
        self._rules = IgnoreRules(os.fsencode("\n".join(self._local)))
        self._listings: dict[str, tuple[int, list[str], list[str]]] = {}
        self._held: dict[Path, int] = {}
        self._listed: Listings | None = None
        self._uncovered = True
        self.paths: list[Path] = []
        self._refresh()
        self._uncovered = False

    def covered(self, policy: Policy) -> Policy:
        """`policy` with today's matches hidden. No grant opens one."""

        def shown(paths: Sequence[Path]) -> list[Path]:
            return [path for path in paths if not inside(path, self.paths)]

        # The sandbox's `git add -A` would stop at a file that it cannot read.
        ignored = "\n".join([policy.home_files.get(".gitignore-global", ""), *self._local])
        return replace(
            policy,
            hide=self.paths,
            hidden=[*shown(policy.hidden), *self.paths],
            readable=shown(policy.readable),
            system=shown(policy.system),
            sockets=shown(policy.sockets),
            caches=without_hidden(policy.caches, self.paths),
            home_files={**policy.home_files, ".gitignore-global": ignored},
        )

    def watch_listings(self, covered: Policy) -> None:
        """For a backend that shows the folders around hidden paths entry by entry."""
        self._listed = listings(covered)

    def renewal(self, policy: Policy, rebuild: Callable[[Policy], Fields]) -> Fields | None:
        """What a new worker's setup must change, if a path has lost or never had its cover."""
        self._refresh()
        if self._listed is not None and (self._listed or self._uncovered):
            before, self._listed = self._listed, listings(self.covered(policy))
            self._uncovered |= self._listed != before
        if not self._uncovered:
            return None
        changes = rebuild(self.covered(policy))  # If it refuses, it is asked again next time.
        self._uncovered = False
        return changes

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])

    def _refresh(self) -> None:
        if not os.access(self._workspace, os.R_OK | os.X_OK):
            raise SandboxError(
                f"cannot search {self._workspace} for what [sandbox] hide names; "
                "run `chmod u+rx` on it"
            )
        found = (trace(Path(path)).end for path in (*self._in_project(), *self._elsewhere()))
        # What was hidden stays so, even if a command removes the link that led to it.
        paths = outermost(filter(self._can_be_hidden, (*found, *self.paths)))
        if len(paths) > _MOST_PATHS:
            raise SandboxError(
                f"[sandbox] hide matches more than {_MOST_PATHS} paths; name their folders instead"
            )
        self.paths = paths
        # Replacing a path from outside takes its mount away. While the old one is held open, the
        # new one cannot get its inode number and pass for it.
        before, self._held = self._held, {}
        for path in paths:
            with suppress(FileNotFoundError):
                now = self._held[path] = os.open(path, _HANDLE)
                self._uncovered |= path not in before or not os.path.sameopenfile(now, before[path])
        for handle in before.values():
            os.close(handle)

    def _can_be_hidden(self, path: Path) -> bool:
        return os.path.exists(path) and not inside(self._workspace, [path])

    def _elsewhere(self) -> Iterator[str]:
        system = [*defaults("grants")["system"], *_OWN_FOLDERS, *map(str, self._workspace.parents)]
        for pattern in self._patterns:
            # `/lib` means the project's, as in a .gitignore, but `/data/keys` may mean either.
            top, _, rest = pattern.partition("/")
            if top == "~":
                top = glob.escape(str(Path.home()))
            elif top or pattern.rstrip("/") in system or _WILDCARD.search(rest.partition("/")[0]):
                continue
            yield from glob.glob(f"{top}/{rest}", recursive=True, include_hidden=True)
            yield from _locked_on_the_way(
                Path(Path.home() if top else "/", _fixed_start(f"/{rest}"))
            )

    def _in_project(self) -> Iterator[str]:
        starts = {_fixed_start(pattern) for pattern in self._local}
        folders = [str(path) for path in outermost(self._workspace / start for start in starts)]
        for start in list(folders):
            yield from _locked_on_the_way(Path(start))
            if start != str(self._workspace) and self._matches(start, os.path.isdir(start)):
                folders.remove(start)
                yield start
        for folder in folders:
            matched, below = self._look_in(folder)
            yield from matched
            folders += below

    def _matches(self, path: str, is_folder: bool) -> bool:
        return self._rules.matches(path[len(str(self._workspace)) + 1 :], is_folder)

    def _look_in(self, folder: str) -> tuple[list[str], list[str]]:
        """What matches in `folder`, and the folders to go on with. Listed only if it changed."""
        matched: list[str] = []
        below: list[str] = []
        try:
            changed = os.stat(folder).st_ctime_ns
            if (known := self._listings.get(folder)) and known[0] == changed:
                return known[1:]
            if _is_locked(folder):
                return [folder], []
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name == ".git":
                        continue
                    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                    if self._matches(entry.path, is_folder):
                        matched.append(entry.path)
                    elif entry.is_dir(follow_symlinks=False):
                        below.append(entry.path)
        except PermissionError:
            return [folder], []  # Its files may still be opened by name.
        except OSError:
            return [], []
        # The clock of file times is coarse: a change in the same tick would go unnoticed.
        if time.time_ns() - changed > COARSEST_TICK_NS:
            self._listings[folder] = changed, matched, below
        return matched, below

    def check(self, working: Sequence[Path]) -> None:
        """Refuses what could not be hidden in earnest."""
        around = [trace(Path(path)).end for path in self._elsewhere()]
        for path in working:
            if inside(path, [*self.paths, *around]):
                raise SandboxError(
                    f"{path} is worked in, but lies in what [sandbox] hide names; "
                    "narrow the pattern"
                )
        local = [
            str(p.relative_to(self._workspace)) for p in self.paths if self._workspace in p.parents
        ]
        if local and (tracked := self._tracked(local, working)):
            raise SandboxError(
                f"[sandbox] hide matches {some(tracked)}, which git tracks and would show anyway; "
                "narrow the pattern, or untrack the files with `git rm --cached` (earlier commits "
                "still hold them)"
            )

    def _tracked(self, local: list[str], working: Sequence[Path]) -> list[str]:
        folders = tuple(f"{path}/" for path in local)
        git = HostGit(working).program
        if not git or not os.path.lexists(self._workspace / ".git"):
            return []
        # Listing the index runs nothing of the repository's, without its monitor and its remotes.
        listing = subprocess.run(
            [
                git,
                "-c",
                "core.fsmonitor=false",
                "-c",
                "safe.directory=*",
                "ls-files",
                "-z",
                "--recurse-submodules",
            ],
            cwd=self._workspace,
            env=OFFLINE,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS_FOR_GIT,
        )
        if listing.returncode:
            raise SandboxError(
                "git cannot say whether it tracks what [sandbox] hide matches; see `git ls-files`"
            )
        names = os.fsdecode(listing.stdout).split("\0")
        return [name for name in names if f"{name}/".startswith(folders)]


def _is_locked(folder: Path | str) -> bool:
    """A command can close a folder to cake's search and open it again, so it is hidden whole."""
    closed = os.path.isdir(folder) and not os.access(folder, os.R_OK | os.X_OK)
    return closed and os.stat(folder).st_uid == os.geteuid()


def _locked_on_the_way(path: Path) -> list[str]:
    return [] if os.path.lexists(path) else list(map(str, filter(_is_locked, path.parents)))


def _fixed_start(pattern: str) -> str:
    """The folders that every match lies in, or the one path that can match."""
    if "/" not in pattern.rstrip("/"):
        return ""
    return "/".join(
        takewhile(lambda name: not _WILDCARD.search(name), pattern.strip("/").split("/"))
    )
