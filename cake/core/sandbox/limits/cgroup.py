"""Reads the cgroups that cake runs in, and makes one for the sandbox where the user may."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def memory_limits(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> Iterator[int]:
    """Of cake's cgroup and those above it. A container shows its own at the top."""
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        own = _own_path(controller, membership)
        for path in (own, *own.parents):
            with suppress(OSError, ValueError):  # The value may be "max".
                yield int((root / controller / path / name).read_text())


def delegated_folder(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> Path | None:
    """The cgroup above cake's, if it was handed to this user, as systemd does on a desktop."""
    own = root / _own_path("", membership)
    with suppress(OSError):
        # Root owns every cgroup, also those that are another program's to manage.
        is_users = own != root and own.parent.stat().st_uid == os.geteuid() != 0
        controllers = (own.parent / "cgroup.subtree_control").read_text().split()
        # Moving next door would free commands from a limit that was put on cake.
        files = [file for name in ("memory.max", "cpu.max") if (file := own / name).exists()]
        is_free = all(file.read_text().startswith("max") for file in files)
        if is_users and is_free and {"memory", "pids"} <= set(controllers):
            return own.parent
    return None


class Cgroup:
    """Holds one worker and all that it starts. Raises OSError if it cannot."""

    def __init__(self, parent: Path, pid: int, values: Mapping[str, int | None]) -> None:
        for left in parent.glob("cake-sandbox-*"):
            if not os.path.exists(f"/proc/{left.name.rpartition('-')[2]}"):
                with suppress(OSError):
                    left.rmdir()
        self._folder = parent / f"cake-sandbox-{pid}"
        self._kills = 0
        self._folder.mkdir()
        try:
            for name, value in {**values, "cgroup.procs": pid}.items():
                if value is not None:
                    (self._folder / name).write_text(str(value))
        except OSError:
            self.remove()
            raise

    def has_killed(self) -> bool:
        """Whether the kernel killed a process for memory since this was last asked."""
        before = self._kills
        with suppress(OSError, ValueError):
            words = (self._folder / "memory.events").read_text().split()
            self._kills = int(words[words.index("oom_kill") + 1])
        return self._kills > before

    def remove(self) -> None:
        with suppress(OSError):
            self._folder.rmdir()


def _own_path(controller: str, membership: Path) -> Path:
    with suppress(OSError):
        for line in os.fsdecode(membership.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(",") and ".." not in path.split("/"):
                return Path(path.lstrip("/"))
    return Path()
