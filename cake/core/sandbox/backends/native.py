"""The native backend: a policy as namespaces, mounts and Landlock rules."""

import os
from collections.abc import Sequence
from pathlib import Path

from cake.core.sandbox.client import WallError
from cake.core.sandbox.defaults import defaults
from cake.core.sandbox.environment import at_home
from cake.core.sandbox.paths import inside
from cake.core.sandbox.policy import Policy
from cake.core.sandbox.relisting import listings
from cake.core.sandbox.toolchains.caches import WarmCache, pre_commit_files
from cake.core.sandbox.worker.wire import Fields
from cake.errors import SandboxError

NEWEST_ABI = 10
DEVICE_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
}
_PRIVATE = (Path("/tmp"), Path("/var/tmp"), Path("/run"), Path("/dev/shm"))
_COPIES = Path("/dev/.cake-git")
SHOWN = ("read", "write")
_NAMESPACE_STEPS = ("unshare", "write ", "/proc/self/", "mount", "pivot_root", "open_tree")

Mount = tuple[str, str | list[str]]
"""A kind, and the host path, the link's text or an overlay's three folders."""


def namespace_refusal(error: WallError) -> str:
    """What the kernel said, if it refused namespaces. Any other failure is raised."""
    if error.step.startswith("mount overlay"):
        raise SandboxError(
            f"cannot stage writes ({error.reason}). The project must hold no other mount, and "
            "cake's data folder must lie outside it, on a local file system with extended "
            "attributes (set CAKE_DATA_DIR); or use --sandbox-mode bind"
        ) from error
    if error.step == "landlock":
        raise SandboxError(
            "this kernel has no Landlock; add `landlock` to its lsm= boot option (Linux 5.13 or "
            "later), or use --sandbox-backend docker"
        ) from error
    if not error.step.startswith(_NAMESPACE_STEPS):
        raise error
    return error.reason


def worker_setup(policy: Policy) -> Fields:
    planned = planned_mounts(policy)
    mounts = _without_hidden_names(planned, policy)
    copies, plan = {}, policy.git_copies
    for number, (path, folder) in enumerate(policy.copy_mounts.items()):
        copies[path] = place = _COPIES / str(number)
        mounts[place] = ("write", str(folder))
        if plan and path in plan.covered_files:
            copies[path], mounts[place] = place / path.name, ("read", str(folder))
        elif plan and path in plan.settings:
            copies[path] = place.with_suffix(".link")
            mounts[copies[path]] = ("link", str(place / path.name))
    stand_ins = policy.settings_stand_ins() | policy.toolchain_stand_ins()
    for number, (path, stand_in) in enumerate(stand_ins.items()):
        copies[path] = place = _COPIES / f"shown-{number}"
        mounts[place] = ("read", str(stand_in))
    environment = at_home(policy.guarded_environment(), policy.home)
    if plan and plan.hook_files:
        mounts[_COPIES / "bin"] = ("read", str(plan.folder / "bin"))
        mounts[_COPIES / "asks"] = ("write", str(plan.folder / "asks"))
        environment["PATH"] = f"{_COPIES}/bin:{environment.get('PATH', os.defpath)}"
    rights = {"read": "read", "proc": "read", "frame": None, "mask": None, "link": None}
    paths = [("list", "/"), *(("socket", str(path)) for path in policy.sockets)]
    paths += [
        (right, str(path))
        for path, (kind, _) in mounts.items()
        if (right := rights.get(kind, "write"))
    ]
    # The way to a grant must not be renamed either, or a mount would be renewed on a look-alike.
    ways = {folder for root in policy.writable for folder in root.parents} - mounts.keys()
    pinned = [*policy.pinned, *(way for way in ways if inside(way, [policy.home, *_PRIVATE]))]
    return {
        "cwd": str(policy.cwd),
        "workspace": str(policy.workspace),
        "environment": environment,
        "home_files": home_files(policy, planned, policy.caches),
        "root": {
            "own_network": policy.network != "host",
            "mounts": [(kind, str(path), source) for path, (kind, source) in mounts.items()],
            "caches": {str(c.target): (c.name, c.omitted, c.portable) for c in policy.caches},
            "cache_store": str(policy.cache_store or ""),
            "home_base": str(policy.home_base or ""),
            "pinned": list(map(str, pinned)),
            "read_only": [str(path) for path in policy.read_only_mounts if path not in copies],
            "copies": [(str(source), str(path)) for path, source in copies.items()],
        },
        "landlock": {"abi": NEWEST_ABI, "paths": paths, "close_network": False},
    }


def _without_hidden_names(mounts: dict[Path, Mount], policy: Policy) -> dict[Path, Mount]:
    for folder, names in listings(policy).items():
        around = next((mounts[each] for each in (folder, *folder.parents) if each in mounts), None)
        if not around or around[0] != "read":
            continue
        mounts = {p: m for p, m in mounts.items() if p.parent != folder or p not in policy.hide}
        mounts[folder] = ("frame", "")
        for path in (folder / name for name in names):
            if os.path.islink(path):
                mounts.setdefault(path, ("link", os.readlink(path)))
            elif os.path.isdir(path) or os.path.isfile(path):
                mounts.setdefault(path, ("read", str(path)))
    return {path: mounts[path] for path in sorted(mounts, key=_mount_order)}


def _mount_order(path: Path) -> tuple[bool, tuple[str, ...]]:
    """/proc is first, since overlays are mounted through it."""
    return path != Path("/proc"), path.parts


def home_files(
    policy: Policy, mounts: dict[Path, Mount], caches: Sequence[WarmCache] = ()
) -> dict[str, str]:
    # A grant that shows the user's real files in the home must not have them overwritten.
    granted = [path for path, (kind, _) in mounts.items() if kind in SHOWN]
    granted = [path for path in granted if inside(path, [policy.home])]
    texts = {**policy.home_files, **pre_commit_files(caches, policy.home_store)}
    files = {policy.home / name: text for name, text in texts.items()}
    return {str(path): text for path, text in files.items() if not inside(path, granted)}


def planned_mounts(policy: Policy) -> dict[Path, Mount]:
    """Parents come before their children. Of two wishes for one path, the later wins."""
    wishes: dict[Path, Mount] = dict.fromkeys(_PRIVATE, ("private", ""))
    wishes |= {Path("/proc"): ("proc", ""), Path("/dev/pts"): ("terminals", "")}
    devices = filter(os.path.exists, defaults("grants")["devices"])
    wishes |= {Path(path): ("device", path) for path in devices}
    wishes |= {Path(link): ("link", text) for link, text in DEVICE_LINKS.items()}
    wishes |= {link: ("link", text) for link, text in policy.links.items()}
    wishes[policy.home] = ("home", str(policy.home_store or ""))
    wishes |= {cache.target: ("cache", str(cache.source)) for cache in policy.caches}
    for path in (*policy.system, *policy.readable, *policy.sockets):
        wishes[path] = ("read", str(path))
    for path in policy.writable:
        wishes[path] = ("device" if path.is_char_device() else "write", str(path))
    wishes |= {layer.lower: ("write", list(map(str, layer))) for layer in policy.layers}
    wishes |= {path: ("frame" if os.path.isdir(path) else "mask", "") for path in policy.hidden}
    wishes |= {path: ("mask", "empty") for path in policy.emptied if os.path.isfile(path)}

    mounts: dict[Path, Mount] = {}
    for path in sorted(wishes, key=_mount_order):
        kind = wishes[path][0]
        around = next((mounts[parent][0] for parent in path.parents if parent in mounts), None)
        if kind in ("frame", "mask"):
            needed = around in SHOWN
        else:
            needed = kind not in ("read", "link") or around not in SHOWN
        if needed and around != "proc" and path != path.parent:
            mounts[path] = wishes[path]
    return mounts
