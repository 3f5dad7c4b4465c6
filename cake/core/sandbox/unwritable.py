"""Stops a run whose every write to the project would fail."""

import os
import shlex
import stat
import sys
from contextlib import suppress
from pathlib import Path

from cake.config.settings import Settings
from cake.errors import SandboxError

_ONLY_READ = "or pass --sandbox read-only"


def refuse_unwritable(root: Path, settings: Settings, *, confined: bool) -> None:
    """Root keeps its special rights unless it is `confined`."""
    if settings.access == "read-only":
        return
    problem, status = f"cake cannot write the project {root}", root.stat()
    on_read_only_mount = bool(os.statvfs(root).f_flag & os.ST_RDONLY)
    if on_read_only_mount and settings.sandbox.mode == "bind":
        raise SandboxError(
            f"{problem}: it is on a read-only mount. Mount it writable, stage the changes with "
            f"--sandbox-mode overlay, {_ONLY_READ}"
        )
    by_mode = on_read_only_mount or (confined and not os.geteuid())
    if _mode_allows(root, status) if by_mode else os.access(root, os.W_OK | os.X_OK):
        return
    if status.st_uid == os.geteuid():
        raise SandboxError(
            f"{problem}: the folder has no write permission ({stat.filemode(status.st_mode)}). "
            f"Run `chmod u+w {shlex.quote(str(root))}`, {_ONLY_READ}"
        )
    for_root = "" if os.geteuid() else ", and in the sandbox root has no special rights"
    raise SandboxError(
        f"{problem}: it belongs to user {status.st_uid}{for_root}. Run cake as that user (for a "
        f"container, --user {status.st_uid}:{status.st_gid}), work in a clone of your own, "
        f"{_ONLY_READ}"
    )


def _mode_allows(folder: Path, status: os.stat_result) -> bool:
    if status.st_uid == os.geteuid():
        return bool(status.st_mode & stat.S_IWUSR)
    in_group = status.st_gid in (os.getegid(), *os.getgroups())
    if sys.platform == "linux":
        with suppress(OSError):  # With an ACL, the group's bits cap what it grants.
            in_group |= "system.posix_acl_access" in os.listxattr(folder)
    return bool(status.st_mode & (stat.S_IWGRP if in_group else stat.S_IWOTH))
