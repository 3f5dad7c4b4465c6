"""The system calls that Python does not wrap. Each failure is an OSError that names the step."""

import ctypes
import os
import struct
from functools import cache

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_NAME = 15
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

READ_ONLY, NO_SUID, NO_DEVICES = 1, 2, 4

# Calls added since Linux 5.1 have one number on every architecture.
_NUMBERS = {"open_tree": 428, "move_mount": 429, "openat2": 437, "mount_setattr": 442}
KEYCTL = {"x86_64": 250, "aarch64": 219, "riscv64": 219, "ppc64le": 271, "s390x": 280}
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE_CLONE = 1
_MFD_CLOEXEC = 1
_MOVE_MOUNT_BY_DESCRIPTORS = 0x44
_RESOLVE_NO_SYMLINKS = 4
_CAPABILITY_VERSION_3 = 0x20080522


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | str | bytes | None, about: str = "") -> int:
    function = getattr(_libc(), "syscall" if name in _NUMBERS else name)
    values = [
        ctypes.c_long(value) if isinstance(value, int) else value and os.fsencode(value)
        for value in ((_NUMBERS[name], *arguments) if name in _NUMBERS else arguments)
    ]
    result: int = function(*values)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), f"{name} {about}".strip())
    return result


def prctl(option: int, value: int | bytes) -> None:
    call("prctl", option, value, 0, 0, 0)


def memory_file(name: str) -> int:
    """`os.memfd_create`, which Pythons built for an old libc lack."""
    return call("memfd_create", name, _MFD_CLOEXEC)


def open_path(path: str, flags: int = 0) -> int:
    """A handle on `path`, refused if a link has been swapped in since the policy was made."""
    how = struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC | flags, 0, _RESOLVE_NO_SYMLINKS)
    return call("openat2", _AT_FDCWD, path, how, len(how), about=path)


def restrict_mount(fd: int, attributes: int, *, recursive: bool) -> None:
    change = struct.pack("QQQQ", attributes, 0, 0, 0)
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    call("mount_setattr", fd, b"", flags, change, len(change))


def bind(source: str, target: str, attributes: int, *, link: bool = False) -> None:
    """Show `source` at `target`, with its submounts, never for a moment without `attributes`.

    With `link`, a source that is a link is mounted as that link.
    """
    origin, place = open_path(source, os.O_NOFOLLOW if link else 0), open_path(target)
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE
    tree = call("open_tree", origin, b"", flags, about=source)
    restrict_mount(tree, attributes, recursive=True)
    call("move_mount", tree, b"", place, b"", _MOVE_MOUNT_BY_DESCRIPTORS, about=target)
    for fd in (origin, place, tree):
        os.close(fd)


def drop_privileges() -> None:
    """Root's commands would otherwise keep every capability. No-new-privs keeps them gone."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    try:
        for capability in range(64):
            prctl(PR_CAPBSET_DROP, capability)
    except OSError:
        pass  # Past the last one, or an ordinary user, who has none to drop.
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


def leave_session_keyring() -> None:
    """The session keyring can hold tickets and tokens, and no namespace covers it."""
    if number := KEYCTL.get(os.uname().machine):
        # This fails only where keyrings are switched off or filtered, which also closes them.
        _libc().syscall(ctypes.c_long(number), ctypes.c_long(1), None)
