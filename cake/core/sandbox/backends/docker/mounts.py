"""What a container gets from the host: cake's own files, and the native backend's mount plan."""

import getpass
import hashlib
import os
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cake.config.paths import cache_dir, trace
from cake.core.changes.roots import Layer
from cake.core.disk import Disk
from cake.core.entries import is_dir, is_file
from cake.core.sandbox.backends.docker.engine import this_machine
from cake.core.sandbox.backends.docker.staging import replaced_in, scratch_of, volume_options
from cake.core.sandbox.backends.native import SHOWN, planned_mounts
from cake.core.sandbox.defaults import defaults
from cake.core.sandbox.network.names import RESOLVER_FILE
from cake.core.sandbox.paths import inside, planted_link, read_small
from cake.core.sandbox.policy import Policy
from cake.core.sandbox.prestart import WORKER_PARENT
from cake.core.sandbox.toolchains.caches import WarmCache
from cake.core.sandbox.worker.caches import make_upper, make_whiteouts
from cake.errors import SandboxError
from cake.store.files import private_dir

SUPPORT = Path("/.cake/support")
"""Where the container sees `SupportFiles`."""

HOSTNAME = "cake"
_HOSTS = f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n".encode()
_MAX_CERTIFICATES = 1 << 23

_CLOSED = Path("/.cake/closed")
"""Holds mounts that commands must not reach. They may not enter it."""


class SupportFiles:
    """The folder of cake's own files that a container gets, read-only.

    It is a copy under the cache folder, since an engine in a virtual machine is often shown only
    the user's home, and cake may be installed anywhere.
    """

    def __init__(self, policy: Policy, user: int, group: int) -> None:
        packages = [Path(WORKER_PARENT, "worker")]
        if (landlock := find_spec("landlock")) and landlock.origin:
            packages.append(Path(landlock.origin).parent)
        self._files = {
            f"{package.name}/{source.name}": source.read_bytes()
            for package in packages
            for source in package.glob("*.py")
        }
        self._files["boot.py"] = Path(__file__).with_name("boot.py").read_bytes()
        self._files |= _accounts(user, group, policy.home) | {"hosts": _HOSTS, "unreadable": b""}
        self._files["resolv.conf"] = RESOLVER_FILE.encode()
        certificates = _certificates(policy)
        self._files |= certificates
        self.environment = {name: str(SUPPORT / name) for name in certificates}
        # With the machine in the name, an engine that runs on another one fails to find it.
        digest = hashlib.sha256(repr((this_machine(), sorted(self._files.items()))).encode())
        self.folder = cache_dir().resolve() / "docker" / digest.hexdigest()[:16]

    def lay_out(self) -> None:
        if all(os.path.exists(self.folder / name) for name in self._files):
            return
        shutil.rmtree(self.folder, ignore_errors=True)
        draft = private_dir(self.folder.with_name(f"draft-{os.urandom(6).hex()}"))
        try:
            for name, data in self._files.items():
                private_dir((draft / name).parent)
                (draft / name).write_bytes(data)
            (draft / "unreadable").chmod(0)
            with suppress(OSError):  # Another session got there first.
                draft.rename(self.folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _accounts(user: int, group: int, home: Path) -> dict[str, bytes]:
    """Git, ssh and npm fail for a user id without a name."""
    name = "cake"
    with suppress(KeyError, OSError):
        name = getpass.getuser()
    users = {0: "root:x:0:0::/root:/bin/bash", 65534: "nobody:x:65534:65534::/:/bin/false"}
    users[user] = f"{name if user else 'root'}:x:{user}:{group}::{home}:/bin/bash"
    groups = {group: f"{name}:x:{group}:", 0: "root:x:0:"}
    tables = {"passwd": users, "group": groups}
    return {file: os.fsencode("\n".join([*rows.values(), ""])) for file, rows in tables.items()}


def _certificates(policy: Policy) -> dict[str, bytes]:
    """The bundles that variables name, such as a company's, which no image has."""
    found = {}
    for name in defaults("environment")["certificates"]:
        if os.path.isabs(path := policy.environment.get(name, "")):
            route = trace(Path(path))
            unsafe = planted_link(route, policy.writable) or inside(route.end, policy.hidden)
            if not unsafe and (data := read_small(route.end, _MAX_CERTIFICATES)):
                found[name] = data
    return found


class Mounts:
    """Made anew for each container, since the engine resolves every path again, as root."""

    def __init__(
        self,
        policy: Policy,
        support: Path,
        owner: tuple[int, int],
        labels: dict[str, str],
        slot: str = "",
        podman: bool = False,
    ):
        self._policy = policy
        self._support = support
        self._user, self._group = owner
        self._labels = labels
        self._slot = slot
        self._podman = podman
        self.mounts: dict[Path, dict[str, Any]] = {}
        # Podman can give a tmpfs only to root or the user. Read-only, its mode binds root too.
        closed_to_root = "mode=0,ro" if podman else "mode=700,uid=1"
        self.tmpfs = {_CLOSED: "mode=700" if self._user else closed_to_root}
        self.devices: list[Path] = []
        self.read_only: list[Path] = []
        self.links: dict[Path, str] = {}
        self.scratches: list[Path] = []
        """Where the container's root finds the kernel's folder of each overlay."""

        self._bind(support, SUPPORT)
        name_files = [] if policy.network == "host" else ["hosts", "resolv.conf"]
        for name in ("passwd", "group", *name_files):
            self._bind(support / name, Path("/etc", name))
        self._plan = planned_mounts(replace(policy, system=()))
        for path, (kind, source) in self._plan.items():
            self._place(kind, path, source)
        copies = policy.copy_mounts
        for path in filter(self._comes_from_host, policy.read_only_mounts):
            if copy := copies.get(path):
                self._bind(copy, path, writable=True)
            else:
                self._bind(path, path)
                self.read_only.append(path)
        for path, stand_in in policy.settings_stand_ins().items():
            if self._comes_from_host(path):
                self._bind(stand_in, path)
        for number, folder in enumerate(filter(os.path.isdir, policy.pinned)):
            # An overlay renames no folder of the host's in any case.
            if not self._layer_of(folder):
                self._pin(folder, _CLOSED / f"pin-{number}")
        self._make_room_at_home()
        self._make_room_for_links()
        for path in self.tmpfs:  # Of two at one path, Docker takes this one, and Podman neither.
            self.mounts.pop(path, None)
        if podman:
            self._refuse_separators()

    def sized_tmpfs(self, total: int | None) -> dict[str, str]:
        """The engine cannot give them one size together, so each gets a share of `total`."""
        shares = {Path("/tmp"): 8, Path("/var/tmp"): 2, Path("/dev/shm"): 3, self._policy.home: 2}
        mine = {path: 32 * shares[path] if path in shares else 1 for path in self.tmpfs}
        sized = {}
        for path, options in self.tmpfs.items():
            size = max((total or 0) * mine[path] // sum(mine.values()), 1 << 16)
            if total:
                options += f",size={size}"
            if self._podman:
                options += ",notmpcopyup"  # Or it would copy in the very files that it covers.
            elif total:
                options += f",nr_inodes={size // 4096 + 1024}"
            sized[str(path)] = options
        return sized

    def _refuse_separators(self) -> None:
        """Podman joins a mount into text and splits it again, so a name could add options."""
        sources = (mount.get("Source", "") for mount in self.mounts.values())
        for path in map(str, (*self.mounts, *sources, *self.tmpfs, *self.devices)):
            if re.search(r'[,:"\r\n]', path):
                raise SandboxError(
                    f"Podman cannot mount {path!r}, for a comma, colon, quote or line break in "
                    "it; rename it, or use Docker or --sandbox-backend native"
                )

    def _place(self, kind: str, path: Path, source: str | list[str]) -> None:
        if isinstance(source, list):
            self._overlay(path, Layer._make(map(Path, source)))
        elif kind == "cache":
            self._warm_cache(next(each for each in self._policy.caches if each.target == path))
        elif kind == "device" and path in self._policy.writable:
            self.devices.append(path)
        elif kind in SHOWN or (kind == "home" and source):
            if os.path.lexists(source) or path == self._policy.workspace:
                self._bind(Path(source), path, writable=kind != "read")
        elif kind in ("private", "home"):
            self._private(path, "1777" if kind == "private" else "755")
        elif kind == "link" and path in self._policy.links:
            self.links[path] = source
        elif kind == "mask" and self._comes_from_host(path):
            self._bind(self._support / "unreadable", path)
        elif kind == "frame" and self._comes_from_host(path):
            self._private(path, "755")
            if not any(path in other.parents for other in self._plan):
                self.tmpfs[path] += ",ro"

    def _comes_from_host(self, path: Path) -> bool:
        """For any other path the engine would put a file of its own into the project."""
        layer = self._layer_of(path)
        return os.path.lexists(path) and not (layer and replaced_in(layer, path))

    def _layer_of(self, path: Path) -> Layer | None:
        return next((layer for layer in self._policy.layers if inside(path, [layer.lower])), None)

    def _bind(self, source: Path, target: Path, *, writable: bool = False) -> None:
        if link := next(iter(trace(source).links), None):
            raise SandboxError(
                f"{link} has become a link since this session began, and Docker would follow it; "
                "look at it, then start cake again"
            )
        self.mounts[target] = {
            "Type": "bind",
            "Source": str(source),
            "Target": str(target),
            "ReadOnly": not writable,
            # Engines before 25 leave the mounts below a read-only one writable.
            "BindOptions": {"NonRecursive": not writable},
        }

    def _private(self, path: Path, mode: str) -> None:
        owner = "U" if self._podman else f"uid={self._user},gid={self._group}"
        self.tmpfs[path] = f"exec,mode={mode},{owner}"

    def _warm_cache(self, cache: WarmCache) -> None:
        if trace(cache.source).links or not os.path.isdir(cache.source):
            return  # Gone or swapped since the session began.
        omitted = Path(self._slot, cache.name, "omitted")
        shutil.rmtree(omitted, ignore_errors=True)
        make_whiteouts(str(omitted), list(cache.omitted))
        upper, work = make_upper(str(omitted.parent))
        self._overlay(cache.target, Layer(cache.source, Path(upper), Path(work)), omitted)

    def _overlay(self, target: Path, layer: Layer, *above: Path) -> None:
        # Without a name, the volume goes when its container does, even if cake was killed.
        driver = {"Name": "local", "Options": volume_options(layer, *above)}
        self.mounts[target] = {
            "Type": "volume",
            "Target": str(target),
            "VolumeOptions": {"NoCopy": True, "Labels": self._labels, "DriverConfig": driver},
        }
        if self._user:
            scratch_of(layer).mkdir(exist_ok=True)
            self.scratches.append(_CLOSED / f"work-{len(self.scratches)}")
            self._bind(scratch_of(layer), self.scratches[-1], writable=True)

    def _pin(self, folder: Path, place: Path) -> None:
        """Make `folder` a mount point out of sight, so that it cannot be renamed."""
        self._bind(folder.parent, place)
        self.tmpfs[place / folder.name] = "ro"

    def _make_room_at_home(self) -> None:
        """The engine would make missing mount points as root, and follow a command's links."""
        home, store = self._policy.home, self._policy.home_store
        if self._plan.get(home, ("",))[0] != "home":
            return
        targets = {*self.mounts, *self.tmpfs}
        points = [path for path in targets if _nearest(targets, path) == home]
        ways = {parent for path in points for parent in path.parents if home in parent.parents}
        if not store:
            for folder in ways:
                self._private(folder, "755")
            return
        store.chmod(0o700)
        caches = {
            way for each in self._policy.caches for way in (each.target, *each.target.parents)
        }
        with Disk() as disk:
            for path in sorted({*ways, *points}, key=_depth):
                place = str(store / path.relative_to(home))
                _make_room(disk, place, folder=path in caches or os.path.isdir(path))

    def _make_room_for_links(self) -> None:
        """In a private folder, the way to a mount point is root's, and the user adds the links."""
        targets = {*self.mounts, *self.tmpfs}
        ways = {parent for path in targets for parent in path.parents} - targets
        for link in self.links:
            folder = _nearest(ways | targets, link)
            if folder in ways and _nearest(targets, folder) in self.tmpfs:
                self._private(folder, "755")


def _nearest(folders: set[Path], path: Path) -> Path:
    return next((parent for parent in path.parents if parent in folders), Path("/"))


def _depth(path: Path) -> int:
    return len(path.parts)


def _make_room(disk: Disk, path: str, *, folder: bool) -> None:
    entry = disk.entry(path)
    if entry and (is_dir(entry) if folder else is_file(entry)):
        if folder:
            disk.chmod(path, entry.mode | 0o700)
        return
    name, fd = disk.writable_at(path)
    if entry:
        os.rename(name, f"{name}.{os.urandom(4).hex()}", src_dir_fd=fd, dst_dir_fd=fd)
    try:
        os.mkdir(name, dir_fd=fd) if folder else disk.create(path).close()
    except FileExistsError:  # Another session of this project got there first.
        return
