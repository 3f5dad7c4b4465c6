"""Says which wall stands around a path.

A note never depends on what lies outside the grants: nothing is looked up and no link is followed
there. Otherwise a command could list the host's files by printing errors about them.
"""

import os
import re
import stat
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

from cake.config.paths import trace
from cake.core.sandbox.paths import inside
from cake.core.sandbox.policy import Policy
from cake.text import one_line, some

Trouble = Literal["missing", "read-only", "busy", "denied"]

TEMPORARY = (Path("/tmp"), Path("/var/tmp"))
_KERNEL = (Path("/proc"), Path("/dev"))
_SYSTEM = tuple(Path("/", name) for name in ("bin", "etc", "lib", "lib64", "sbin", "usr"))
_PACKAGES = tuple(map(Path, ("/var/lib/dpkg", "/var/lib/apt", "/var/lib/rpm", "/var/cache/apt")))
_SOCKET = re.compile(r"\.sock(et)?$|/\.s\.PGSQL\.\d+$")
_ENGINE = re.compile(r"(docker|podman|containerd)\.sock$")
_THROWAWAY = re.compile(r"cache|(^|[/._-])te?mp|^(go|\.npm|\.m2|\.gradle|\.installed)(/|$)", re.I)
_TO_SHOW = "the user can pass `--add-dir`, or list it in `[sandbox] read_only` or `writable`"


class PathNotes:
    def __init__(self, policy: Policy, backend: str, home: Path) -> None:
        """`home` is $HOME inside."""
        self._policy = policy
        self._backend = backend
        self._mounted = backend != "landlock"
        self._home = home

    @cached_property
    def _shown(self) -> list[Path]:
        policy = self._policy
        # A container has system folders of its own, and none of the host's toolchains.
        system = _SYSTEM if self._backend == "docker" else policy.system
        caches = [cache.target for cache in policy.caches if self._mounted]
        return [*policy.writable, *policy.readable, *policy.sockets, *system, *caches, *_KERNEL]

    def is_outside(self, path: Path) -> bool:
        return not inside(path, [*self._shown, *self._policy.links])

    def follow(self, path: Path) -> Path:
        """Follows the project's own links, one at a time, and stops where they leave it."""
        workspace = self._policy.workspace
        for _ in range(8):
            if inside(path, self._policy.hidden):
                break
            steps = (step for step in (*path.parents[::-1], path) if inside(step, [workspace]))
            if not (link := next(filter(os.path.islink, steps), None)):
                break
            with suppress(OSError):
                target = link.parent / os.readlink(link) / path.relative_to(link)
                path = Path(os.path.normpath(target))
        return path

    def concealed(self, path: Path, name: str) -> str | None:
        policy, shown = self._policy, one_line(name, 200)
        if inside(path, policy.hide):
            return f"The user keeps {shown} out of the sandbox, with `[sandbox] hide`."
        # Under Landlock alone, the private home lies in cake's own folder.
        own = [] if self._mounted else [self._home]
        if inside(path, policy.hidden) and not inside(path, [*policy.readable, *own]):
            return f"The sandbox hides {shown}: credentials and cake's own state stay outside."
        return None

    def failed(self, path: Path, name: str, trouble: Trouble) -> str | None:
        """None if the same would have happened outside, as far as that can be told."""
        policy, shown = self._policy, one_line(name, 200)
        path = self.follow(path)
        if _ENGINE.search(str(path)) and path not in policy.sockets:
            return self._engine_socket()
        if note := self.concealed(path, name):
            return note
        if not self._mounted and (trouble != "denied" or inside(path, [self._home])):
            return None  # Landlock only ever denies, and hides no name.
        outside = self.is_outside(path)
        if trouble in ("missing", "denied") and self._is_closed_socket(path, outside, trouble):
            return (
                f"The sandbox reaches no socket of the user's programs. If {shown} is one, the "
                "user can list it in `[sandbox] sockets`."
            )
        if trouble == "missing":
            return self.not_shown(path, name) if outside else None
        if trouble == "denied" and inside(path, policy.writable) and _is_closed_to_root(path):
            return (
                f"{shown} belongs to another user, and in the sandbox root has no special rights "
                "over such files. The user can run cake as their owner."
            )
        if trouble == "denied" and self._mounted:
            return None  # A mount says "read-only", so this is the file's own mode.
        sealed = inside(path, [*policy.control, *policy.installation]) or path in policy.pinned
        if sealed and self._mounted:
            return (
                f"The sandbox keeps {shown} read-only, since the host runs or obeys what is in it. "
                "Only the user can change it."
            )
        if trouble == "busy" or inside(path, [*policy.writable, *_KERNEL]):
            return None
        return self._unwritable(path, shown, outside)

    def not_shown(self, path: Path, name: str) -> str:
        place = "The sandbox shows only the project and the toolchains"
        if inside(path, [self._policy.home]):
            place = "The sandbox has a private home, with only the project and the toolchains"
        elif inside(path, TEMPORARY):
            place = "The sandbox has a private /tmp, which starts empty"
        return f"{place}. If {one_line(name, 200)} is on the user's machine, {_TO_SHOW}."

    def named(self, path: Path, name: str, since: int, *, written: bool) -> str | None:
        """For a path that a call named without an error. `since` is when the call began, in ns."""
        if note := self.concealed(path, name):
            return note
        if not inside(path, [self._home]) or not self.is_outside(path):
            return None
        if _THROWAWAY.search(str(path.relative_to(self._home))):
            return None
        if written:
            return self.kept_private(name)
        if not self._policy.home_store:
            return None
        if self._in_private_home(path) is None:
            return self.not_shown(path, name)
        return self.kept_private(name) if self.changed_in_home(path, since) else None

    def changed_in_home(self, path: Path, since: int) -> bool:
        status = self._in_private_home(path) if inside(path, [self._home]) else None
        return status is not None and status.st_ctime_ns >= since

    def in_part(self, path: Path, name: str) -> str | None:
        """For a folder that was listed or searched."""
        around = path in TEMPORARY or any(inside(each, [path]) for each in self._shown)
        if (path == self._home or (self._mounted and around)) and self.is_outside(path):
            return (
                f"In {one_line(name, 200)} the sandbox leaves out the user's other files. For one "
                f"of those, {_TO_SHOW}."
            )
        return None

    def hidden_below(self, folder: Path) -> str | None:
        """For a folder that was searched. Only what lies within the grants is named."""
        policy = self._policy
        below = [path for path in policy.hidden if inside(path, [folder])]
        names = [
            os.path.relpath(path, policy.cwd) if inside(path, [policy.workspace]) else str(path)
            for path in below
            if inside(path.parent, [*policy.writable, *policy.readable])
        ]
        return f"Skipped as hidden by the sandbox: {some(names)}." if names else None

    def kept_private(self, name: str, place: str = "home") -> str:
        way = "list the folder in `[sandbox] writable`"
        if self._policy.access == "read-only":
            way = f"pass `--sandbox workspace-write` and {way}"
        return (
            f"{one_line(name, 200)} is in the sandbox's private {place}, so the user will not find "
            f"it there. To write the real one, the user can {way}."
        )

    def _in_private_home(self, path: Path) -> os.stat_result | None:
        store = self._policy.home_store
        if store is None:
            return None
        stored = store / path.relative_to(self._home)
        # A command can plant a link there, which would lead this look-up to the host's files.
        link = next(iter(trace(stored).links), None)
        with suppress(OSError):
            return (link or stored).lstat()
        return None

    def _is_closed_socket(self, path: Path, outside: bool, trouble: Trouble) -> bool:
        if outside or path in self._policy.sockets:
            return outside and bool(_SOCKET.search(str(path)))
        with suppress(OSError):
            if trouble == "denied" and not trace(path).links:
                return stat.S_ISSOCK(path.lstat().st_mode) and os.access(path, os.W_OK)
        return False

    def _engine_socket(self) -> str:
        note = "The sandbox cannot reach a container engine, which would control the whole machine."
        if self._backend == "docker":
            return f"{note} Only the user can run this."
        return f"{note} The user can run this, or list its socket in `[sandbox] sockets`."

    def _unwritable(self, path: Path, shown: str, outside: bool) -> str | None:
        policy = self._policy
        if inside(path, [*_SYSTEM, *_PACKAGES]) and not inside(path, [policy.workspace]):
            if self._backend == "docker":
                return (
                    "The container's system folders are read-only. The user can add programs to "
                    "the image, with `cake sandbox build --base` or `--sandbox-image`."
                )
            if not outside and not _user_may_write(path):
                return None
            return (
                f"The sandbox keeps system folders read-only, and with them {shown}. Install into "
                "the project, or ask the user to run this outside or list it in "
                "`[sandbox] writable`."
            )
        if not outside and not _user_may_write(path):
            return None
        if policy.access == "read-only" and (self._mounted or not outside):
            more = "" if inside(path, [policy.workspace]) else " and use `[sandbox] writable`"
            return f"The sandbox is read-only. The user can pass `--sandbox workspace-write`{more}."
        if self._mounted or not outside:
            return f"Commands may not write {shown}. The user can add it to `[sandbox] writable`."
        return (
            f"{shown} is outside the sandbox, which opens only the project and the toolchains. To "
            f"open it, {_TO_SHOW}. Temporary files go in $TMPDIR."
        )


def _user_may_write(path: Path) -> bool:
    """Only for a path that is shown, whose modes a command can read as well."""
    if trace(path).links:
        return True
    return os.access(next(filter(os.path.lexists, (path, *path.parents))), os.W_OK)


def _is_closed_to_root(path: Path) -> bool:
    for place in () if os.geteuid() else (path, *path.parents):
        with suppress(OSError):
            return place.lstat().st_uid != 0
    return False
