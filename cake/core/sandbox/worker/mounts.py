"""Builds a new root that holds only the granted paths."""

import fcntl
import os
import socket
import stat
import struct
from contextlib import suppress

from . import caches, kernel
from .kernel import NO_DEVICES, NO_SUID, READ_ONLY
from .wire import Fields

_NEW_MOUNT, _NEW_IPC, _NEW_USER = 0x20000, 0x8000000, 0x10000000
_NEW_PID, _NEW_NETWORK = 0x20000000, 0x40000000
_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_NOEXEC = 1, 2, 4, 8
_MS_PRIVATE_TREE = 0x44000
_MNT_DETACH = 2
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1

_OLD, _NEW = "/old", "/new"
_PLAIN = NO_SUID | NO_DEVICES
_ATTRIBUTES = {
    "write": _PLAIN,
    "read": _PLAIN | READ_ONLY,
    # A device can be written on a read-only mount, but root cannot chmod the host's node.
    "device": NO_SUID | READ_ONLY,
}


def enter_namespaces(*, own_network: bool) -> None:
    """The next child is PID 1."""
    user, group = os.geteuid(), os.getegid()
    flags = _NEW_USER | _NEW_MOUNT | _NEW_PID | _NEW_IPC | (_NEW_NETWORK if own_network else 0)
    kernel.call("unshare", flags)
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        fd = os.open(f"/proc/self/{name}", os.O_WRONLY)
        kernel.call("write", fd, text, len(text), about=name)
        os.close(fd)
    kernel.call("mount", None, "/", None, _MS_PRIVATE_TREE, None, about="/")
    if own_network:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def build_root(plan: Fields, temporary_bytes: int | None) -> None:
    """`plan["mounts"]` lists parents before children."""
    umask = os.umask(0o022)
    # Every folder in memory that commands can write is a part of this one, and shares its size.
    size = f",size={temporary_bytes},nr_inodes={temporary_bytes // 4096}" if temporary_bytes else ""
    _mount("tmpfs", "/tmp", f"mode=700{size}")
    os.mkdir("/tmp" + _OLD)
    kernel.call("pivot_root", "/tmp", "/tmp" + _OLD)
    os.chdir("/")
    os.mkdir(_NEW)
    os.mkdir("/cover")
    os.close(os.open("/unreadable", os.O_CREAT, 0))
    os.close(os.open("/empty", os.O_CREAT, 0o444))
    _mount("tmpfs", _NEW, "mode=755")
    slot = ""
    if plan["caches"] and plan["cache_store"]:
        with suppress(OSError):
            slot, _ = caches.take_slot(_OLD + plan["cache_store"])  # Held until the worker ends.

    frames = [kernel.open_path(_NEW)]
    ours = {"/": True}
    for kind, target, source in plan["mounts"]:
        parent = max((path for path in ours if _is_inside(target, path)), key=len)
        if kind == "cache":
            if ours[parent]:
                _make_room(_NEW + target, folder=True)
            name, omitted, lasting = plan["caches"][target]
            _warm_cache(_NEW + target, _OLD + source, slot if lasting else "", name, omitted)
        elif _place(kind, _NEW + target, source, may_create=ours[parent]):
            frames.append(kernel.open_path(_NEW + target))
        if kind == "home" and plan["home_base"]:
            _warm_cache(_NEW + target, _OLD + plan["home_base"], "", "home", [])
        if kind != "link":
            ours[target] = kind in ("private", "frame", "home")
    _pin(plan["pinned"])
    for frame in frames:
        kernel.restrict_mount(frame, READ_ONLY, recursive=False)
        os.close(frame)

    os.chdir(_NEW)
    kernel.call("pivot_root", ".", ".")
    kernel.call("umount2", ".", _MNT_DETACH)
    os.chdir("/")
    os.umask(umask)


def mount_read_only(paths: list[str]) -> None:
    """Make each path read-only, again if the user replaced it, which takes its mount away."""
    for path in paths:
        with suppress(FileNotFoundError):
            if not os.statvfs(path).f_flag & os.ST_RDONLY:
                kernel.bind(path, path, _PLAIN | READ_ONLY)


def _place(kind: str, target: str, source: str | list[str], *, may_create: bool) -> bool:
    """True if the mount is only a frame for others, to be made read-only at the end."""
    if isinstance(source, list):
        if may_create:
            _make_room(target, folder=True)
        _overlay(target, [_OLD + folder for folder in source])
    elif kind == "link":
        if may_create:
            _make_room(target, folder=False)
            os.unlink(target)
            os.symlink(source, target)
    elif kind == "mask":
        with suppress(FileNotFoundError):  # Deleted in an overlay, or since the policy was made.
            kernel.bind("/empty" if source else "/unreadable", target, _PLAIN | READ_ONLY)
    else:
        if may_create:
            _make_room(target, folder=not source or os.path.isdir(_OLD + source))
        if source:
            kernel.bind(_OLD + source, target, _ATTRIBUTES.get(kind, _PLAIN))
        elif kind == "proc":
            # Read-only, since /proc/sys asks root for no capability.
            _mount("proc", target, None, _MS_NOSUID | _MS_NODEV | _MS_NOEXEC | _MS_RDONLY)
        elif kind == "terminals":
            _mount("devpts", target, "newinstance,ptmxmode=666,mode=620", _MS_NOSUID | _MS_NOEXEC)
        elif kind == "frame":
            _mount("tmpfs", target, "mode=755")
        else:
            os.mkdir(part := f"/part-{os.urandom(8).hex()}")
            os.chmod(part, 0o1777 if kind == "private" else 0o755)
            kernel.bind(part, target, _PLAIN)
    return kind == "frame"


def _make_room(path: str, *, folder: bool) -> None:
    """Make a mount point. The private home may hold whatever an earlier command put there."""
    if path == _NEW:
        return
    _make_room(os.path.dirname(path), folder=True)
    with suppress(FileNotFoundError):
        mode = os.lstat(path).st_mode
        if folder and stat.S_ISDIR(mode):
            if mode & 0o700 != 0o700:
                os.chmod(path, 0o700)
            return
        if not folder and stat.S_ISREG(mode):
            return
        os.rename(path, f"{path}.{os.urandom(4).hex()}") if stat.S_ISDIR(mode) else os.unlink(path)
    with suppress(FileExistsError):  # Another session of this project got there first.
        os.mkdir(path) if folder else os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))


def _warm_cache(target: str, source: str, slot: str, name: str, omitted: list[str]) -> None:
    """Writes go to `slot`, or else to memory. If neither can be mounted, the cache starts cold."""
    memory = f"/caches/{name}"
    for folder in [f"{slot}/{name}", memory] if slot else [memory]:
        with suppress(OSError):
            caches.make_whiteouts(f"{memory}/omitted", omitted)
            upper, work = caches.make_upper(folder)
            # Without `volatile`, each unmount would wait for the whole disk to be synced.
            _overlay(target, [f"{memory}/omitted", source, upper, work], ",volatile")
            caches.unlock(work)
            return


def _overlay(target: str, folders: list[str], options: str = "") -> None:
    """`folders` are the lower ones from the top down, then the upper and the work folder."""
    # Descriptors stand in for the names, in which a comma or a colon would be read as syntax.
    handles = [kernel.open_path(folder) for folder in folders]
    *lower, upper, work = (f"{_NEW}/proc/self/fd/{handle}" for handle in handles)
    layers = f"lowerdir={':'.join(lower)},upperdir={upper},workdir={work}"
    try:
        _mount("overlay", target, f"{layers},userxattr{options}")
    finally:
        for handle in handles:
            os.close(handle)


def _pin(folders: list[str]) -> None:
    """Stop these folders from being renamed, which would free the name of what they protect.

    The kernel will not move a folder that is a mount point anywhere in the namespace. Making it
    one out of sight leaves no boundary in the project for renames and hard links to fail on.
    """
    pins = f"{_NEW}/dev/.pins"
    os.mkdir(pins)
    for number, folder in enumerate(folders):
        os.mkdir(f"{pins}/{number}")
        with suppress(FileNotFoundError):  # Deleted in an overlay.
            kernel.bind(_NEW + folder, f"{pins}/{number}", _PLAIN | READ_ONLY)
            kernel.bind("/cover", f"{pins}/{number}", _PLAIN | READ_ONLY)


def _mount(
    kind: str, target: str, options: str | None, flags: int = _MS_NOSUID | _MS_NODEV
) -> None:
    kernel.call("mount", kind, target, kind, flags, options, about=f"{kind} on {_shown(target)}")


def _shown(target: str) -> str:
    return target.removeprefix(_NEW) or "/"


def _is_inside(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")
