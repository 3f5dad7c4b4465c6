"""Landlock. The `landlock` package knows file rights; sockets, ports and scopes are added here."""

import ctypes
import errno
import os
import stat
import struct
from contextlib import suppress

from landlock import FSAccess, plumbing

from . import kernel
from .wire import Fields

_RESOLVE_UNIX = 1 << 16
_BIND_TCP, _CONNECT_TCP, _BIND_UDP, _SEND_UDP = 1, 2, 4, 8
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1, 2
_RULE_PATH, _RULE_PORT = 1, 2

# What each ABI added: file rights, network rights, scopes.
_ADDED = {
    1: (FSAccess.REFER - 1, 0, 0),
    2: (FSAccess.REFER, 0, 0),
    3: (FSAccess.TRUNCATE, 0, 0),
    4: (0, _BIND_TCP | _CONNECT_TCP, 0),
    5: (FSAccess.IOCTL_DEV, 0, 0),
    6: (0, 0, _SCOPE_ABSTRACT_SOCKETS | _SCOPE_SIGNALS),
    9: (_RESOLVE_UNIX, 0, 0),
    10: (0, _BIND_UDP | _SEND_UDP, 0),
}
_READ = FSAccess.EXECUTE | FSAccess.READ_FILE | FSAccess.READ_DIR
_WRITE_FILE = FSAccess.WRITE_FILE | FSAccess.TRUNCATE | FSAccess.IOCTL_DEV
_ON_FILES = FSAccess.EXECUTE | FSAccess.READ_FILE | _WRITE_FILE | _RESOLVE_UNIX
# Sockets made inside need no right, so even a writable folder opens none of the host's.
_RIGHTS = {
    "list": int(FSAccess.READ_DIR),
    "read": int(_READ),
    "write": (_RESOLVE_UNIX - 1) & ~int(FSAccess.MAKE_CHAR | FSAccess.MAKE_BLOCK),
    "socket": _RESOLVE_UNIX,
}


def running_abi() -> int:
    """0 where the kernel has no Landlock."""
    ctypes.set_errno(0)  # The package takes any errno for a failure, even a stale one.
    try:
        return int(plumbing.landlock_abi_version())
    except OSError:
        return 0


def restrict(plan: Fields, abi: int, relay_port: int | None) -> None:
    if not abi:
        raise OSError(errno.ENOSYS, "this kernel has no Landlock", "landlock")
    files, network, scopes = (
        sum(int(added[column]) for since, added in _ADDED.items() if since <= abi)
        for column in range(3)
    )
    if not plan["close_network"]:
        network = 0
    handled = struct.pack("QQQ", files, network, scopes)
    ctypes.set_errno(0)
    ruleset = plumbing.get_create_ruleset()(
        ctypes.cast(ctypes.c_char_p(handled), ctypes.POINTER(plumbing.RulesetAttr)), len(handled), 0
    )
    for kind, path in plan["paths"]:
        with suppress(FileNotFoundError, PermissionError):  # What cannot be named stays closed.
            _allow_path(ruleset, path, _RIGHTS[kind] & files)
    if network and relay_port:
        _add(ruleset, _RULE_PORT, struct.pack("QQ", _CONNECT_TCP, relay_port))
    ctypes.set_errno(0)
    plumbing.get_restrict_self()(ruleset, 0)
    os.close(ruleset)


def _allow_path(ruleset: int, path: str, rights: int) -> None:
    fd = kernel.open_path(path)
    if not stat.S_ISDIR(os.fstat(fd).st_mode):
        rights &= int(_ON_FILES)
    if rights:
        _add(ruleset, _RULE_PATH, struct.pack("Qi", rights, fd))
    os.close(fd)


def _add(ruleset: int, kind: int, rule: bytes) -> None:
    ctypes.set_errno(0)
    pointer = ctypes.cast(ctypes.c_char_p(rule), ctypes.POINTER(plumbing.PathBeneathAttr))
    plumbing.get_add_rule()(ruleset, kind, pointer, 0)
