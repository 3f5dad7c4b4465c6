"""The folder of cake's own files that a container gets, read-only.

It is a copy under the cache folder, since an engine in a virtual machine is often shown only the
user's home, and cake may be installed anywhere.
"""

import getpass
import hashlib
import os
import shutil
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from cake.config.paths import cache_dir
from cake.core.sandbox.backends.docker.engine import this_machine
from cake.core.sandbox.defaults import defaults
from cake.core.sandbox.paths import follow, inside, read_small
from cake.core.sandbox.policy import Policy
from cake.core.sandbox.prestart import WORKER_PARENT
from cake.store.files import private_dir

KIT = Path("/.cake/kit")
"""Where the container sees it."""

HOSTNAME = "cake"
_HOSTS = f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n".encode()
_MAX_CERTIFICATES = 1 << 23


class Kit:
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
        certificates = _certificates(policy)
        self._files |= certificates
        self.environment = {name: str(KIT / name) for name in certificates}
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
            route = follow(path)
            unsafe = route.planted_link(policy.writable) or inside(route.real, policy.hidden)
            if not unsafe and (data := read_small(route.real, _MAX_CERTIFICATES)):
                found[name] = data
    return found
