"""Tells the model which wall a command or a file tool ran into, and which setting opens it."""

import errno
import os
import re
from contextlib import suppress
from pathlib import Path

from cake.config.paths import trace
from cake.core.sandbox.paths import inside
from cake.core.sandbox.policy import Policy
from cake.text import one_line

LAST_BYTES = 8192
_LINES_READ = 40
_REFUSED_WRITE = re.compile(r"Read-only file system|Device or resource busy|EROFS|EBUSY", re.I)
_REFUSED = re.compile(r"Permission denied|Operation not permitted|EACCES", re.I)
_MISSING = re.compile(r"No such file or directory|ENOENT", re.I)
_OFFLINE = re.compile(
    r"Network is unreachable|Could not resolve host|Temporary failure in name resolution"
    r"|Name or service not known|ENETUNREACH|EAI_AGAIN",
    re.I,
)
_CROSS_DEVICE = re.compile(r"Invalid cross-device link|EXDEV", re.I)
_PATH = re.compile(r"[^\s\0'\"`‘’:,()]*[/.][^\s\0'\"`‘’:,()]+")  # noqa: RUF001
_GIT_UNSAVED = re.compile(rb"error: could not write config file .*: Device or resource busy")
_PLAIN_WALLS = (b": Read-only file system", b": Device or resource busy")


class WallNotes:
    """`mounted` is False for Landlock alone."""

    def __init__(self, policy: Policy, *, mounted: bool = True) -> None:
        self._policy = policy
        self._mounted = mounted

    def hit_by_output(self, output: bytes, *, failed: bool = True) -> list[str]:
        """Reads a command's last lines, which are only hints: nothing is decided by them."""
        output = output[-LAST_BYTES:]
        if not failed:  # A pipe may hide the failure, but other words are as likely to be data.
            output = b"\n".join(line for line in output.splitlines() if line.endswith(_PLAIN_WALLS))
        if _GIT_UNSAVED.search(output):
            return [
                "The sandbox keeps git's configuration read-only, so no option, remote or upstream "
                "was saved. The rest, such as a branch's rename, checkout or push, may have taken "
                "effect: see `git status`. Name the remote and branch in each command, and set an "
                "option with `git -c name=value`. Only the user can save them."
            ]
        lines = output.decode(errors="replace").splitlines()[-_LINES_READ:]
        notes = dict.fromkeys(self._hit_by_line(line[-400:]) for line in lines)
        return [note for note in notes if note][:3]

    def hit_by_error(self, error: OSError, path: str, *, writing: bool) -> str | None:
        if error.errno not in (errno.ENOENT, errno.EROFS, errno.EBUSY, errno.EACCES, errno.EPERM):
            return None
        return self._around(path, writing=writing and error.errno != errno.ENOENT)

    def _hit_by_line(self, line: str) -> str | None:
        if _OFFLINE.search(line):
            return self._offline()
        if _CROSS_DEVICE.search(line):
            return self._cross_device()
        read_only, refused = _REFUSED_WRITE.search(line), _REFUSED.search(line)
        if not (read_only or refused or _MISSING.search(line)):
            return None
        # The first path on such a line is often the program's own.
        for path in _PATH.findall(line)[::-1]:
            if note := self._around(path, writing=bool(read_only or refused)):
                return note
        if refused and not self._mounted and self._policy.network != "host" and "/" not in line:
            return (
                "If a socket was refused: Landlock alone closes every TCP port but the proxy's, "
                "on this machine too. The user can pass `--sandbox-network host`."
            )
        return self._around(".", writing=True) if read_only else None

    def _around(self, name: str, *, writing: bool) -> str | None:
        policy = self._policy
        # Links stay unresolved outside the grants, so that a note tells nothing about the host.
        route = trace(policy.cwd / name)
        planted = all(inside(link, [policy.workspace]) for link in route.links)
        path = route.end if planted else Path(os.path.normpath(policy.cwd / name))
        shown = one_line(name, 200)
        if inside(path, policy.hide):
            return f"The user keeps {shown} out of the sandbox, with `[sandbox] hide`."
        if inside(path, policy.hidden) and not inside(path, policy.readable):
            return f"The sandbox hides {shown}: credentials and cake's own state stay outside."
        if writing and (
            inside(path, [*policy.control, *policy.installation]) or path in policy.pinned
        ):
            return (
                f"The sandbox keeps {shown} read-only, since the host runs or obeys what is in it. "
                "Only the user can change it."
            )
        if writing and inside(path, policy.writable) and _is_closed_to_root(path):
            return (
                f"{shown} belongs to another user, and in the sandbox root has no special rights "
                "over such files. The user can run cake as their owner."
            )
        if inside(path, [*policy.writable, Path("/proc"), Path("/dev")]):
            return None
        if writing and inside(path, [policy.workspace]):
            return "The sandbox is read-only. The user can pass `--sandbox workspace-write`."
        if inside(path, [*policy.readable, *policy.system, *policy.links]):
            hint = f"Commands may not write {shown}. The user can add it to `[sandbox] writable`."
            return hint if writing else None
        return (
            f"{shown} is outside the sandbox, which shows only the project and the toolchains. The "
            "user can pass `--add-dir`, or list it in `[sandbox] read_only`, `writable` or "
            f"`sockets`.{'' if self._mounted else ' Temporary files go in $TMPDIR.'}"
        )

    def _offline(self) -> str | None:
        return {
            "none": "The sandbox has no network. The user can pass `--sandbox-network judged`.",
            "judged": (
                "The sandbox reaches only the hosts named in the call's `hosts` or in `[sandbox] "
                "allow_hosts`, over TCP, and bare addresses may need its HTTP proxy. For other "
                "traffic the user can pass `--sandbox-network host`."
            ),
        }.get(self._policy.network)

    def _cross_device(self) -> str:
        if self._policy.layers:
            return (
                "An overlay cannot rename a directory that existed before the session. Use `mv`, "
                "which copies it, and `git add -A` in place of `git mv`."
            )
        return "The project, /tmp and the home are separate mounts; use `mv` or `cp` between them."


def _is_closed_to_root(path: Path) -> bool:
    for place in () if os.geteuid() else (path, *path.parents):
        with suppress(OSError):
            return place.lstat().st_uid != 0
    return False
