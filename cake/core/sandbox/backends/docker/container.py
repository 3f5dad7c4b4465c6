"""Starts a session's container, and starts it again after a loss."""

import asyncio
import json
import os
import socket
import struct
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, SupportsIndex

from docker.errors import APIError, DockerException

from cake.core.sandbox.backends.docker.engine import Engine, engine_errors, error_text, labels_for
from cake.core.sandbox.backends.docker.image import DockerImage
from cake.core.sandbox.backends.docker.mounts import HOSTNAME, SUPPORT, Mounts, SupportFiles
from cake.core.sandbox.backends.docker.staging import reclaim
from cake.core.sandbox.channel import WorkerStreams
from cake.core.sandbox.limits.bounds import Bounds
from cake.core.sandbox.paths import inside
from cake.core.sandbox.policy import Policy
from cake.core.sandbox.worker.caches import take_slot
from cake.errors import SandboxError
from cake.text import one_line

_HEADER = struct.Struct("!B3xI")
_STDOUT = 1
_KEPT_ERRORS = 2000

_SECONDS_TO_BOOT = 60
_NAMES_COMPARED = 200
USUAL_VARIABLES = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
}


class ContainerOutput(asyncio.StreamReader):
    """Splits the engine's one stream of frames: gives stdout, and keeps the end of stderr."""

    def __init__(self) -> None:
        super().__init__(limit=1 << 20)
        self.errors = b""
        self._header = b""
        self._stream = self._left = 0

    def feed_data(self, data: Iterable[SupportsIndex]) -> None:
        rest = memoryview(bytes(data))
        while rest:
            size = self._left or _HEADER.size - len(self._header)
            piece, rest = rest[:size], rest[size:]
            if not self._left:
                self._header += piece
                if len(self._header) == _HEADER.size:
                    (self._stream, self._left), self._header = _HEADER.unpack(self._header), b""
                continue
            self._left -= len(piece)
            if self._stream == _STDOUT:
                super().feed_data(piece)
            else:
                self.errors = (self.errors + piece)[-_KEPT_ERRORS:]


async def _open_streams(line: socket.socket) -> tuple[ContainerOutput, asyncio.StreamWriter]:
    loop, output = asyncio.get_running_loop(), ContainerOutput()
    protocol = asyncio.StreamReaderProtocol(output)
    transport, _ = await loop.create_unix_connection(lambda: protocol, sock=line)
    return output, asyncio.StreamWriter(transport, protocol, output, loop)


class Container:
    def __init__(
        self,
        engine: Engine,
        image: DockerImage,
        policy: Policy,
        bounds: Bounds,
        limits: dict[str, int],
    ):
        self._engine = engine
        self._image = image
        self.policy = policy
        self.bounds = bounds
        self.limits = limits
        # Under a rootless engine, the container's root is the user.
        self._owner = (0, 0) if engine.rootless else (os.geteuid(), os.getegid())
        self.files = SupportFiles(policy, *self._owner)
        self.socket = engine.socket
        self._slot, self._lock = "", None
        if policy.caches:
            # Apart from the native backend's, since the engine leaves root's files in them.
            self._slot, self._lock = take_slot(f"{policy.cache_store}/docker")
        self.name = ""
        self.landlock_abi = 0
        self.python = ""

    async def connect(self) -> WorkerStreams:
        name = self.name = f"cake-{os.urandom(6).hex()}"
        starting = asyncio.ensure_future(asyncio.to_thread(self._start, name))
        writer = None

        async def stop() -> None:
            await asyncio.to_thread(self._remove, name)

        try:
            output, writer = await _open_streams(await asyncio.shield(starting))
            await self._check_boot(output)
        except BaseException:
            if writer:
                writer.transport.abort()
            else:
                # A thread cannot be cancelled, and what it starts must not be left running.
                with suppress(SandboxError):
                    (await starting).close()
            await stop()
            raise
        return WorkerStreams(output, writer, stop, await asyncio.to_thread(self._pid_here, name))

    def _pid_here(self, name: str) -> int | None:
        """None if the engine runs in another machine, where the number means another process."""
        with suppress(DockerException, OSError, KeyError):
            found = self._engine.api.inspect_container(name)
            pid = int(found["State"]["Pid"])
            if found["Id"].encode() in Path(f"/proc/{pid}/mountinfo").read_bytes():
                return pid
        return None

    def ran_out_of_memory(self, since: float) -> bool:
        """It works after the container has gone, too."""
        wanted = {"container": self.name, "event": "oom"}
        with suppress(DockerException, OSError):
            return any(self._engine.api.events(f"{since:.9f}", f"{time.time():.9f}", wanted))
        return False

    def close(self) -> None:
        self._engine.api.close()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _start(self, name: str) -> socket.socket:
        api = self._engine.api
        with engine_errors("start the container"):
            self.files.lay_out()
            labels, podman = labels_for(name), self._engine.podman
            mounts = Mounts(self.policy, self.files.folder, self._owner, labels, self._slot, podman)
            line = None
            try:
                if podman:
                    self._make_volumes(name, mounts)
                api.create_container_from_config(self._config(name, mounts), name)
                line = self._attach(name)
                api.start(name)
                self._open_scratches(name, mounts)
            except BaseException as error:
                if line:
                    line.close()
                if isinstance(error, APIError) and (cause := self._known_cause(error_text(error))):
                    raise cause from error
                raise
        return line

    def _make_volumes(self, name: str, mounts: Mounts) -> None:
        """Podman ignores the driver's options in a mount, and would show an empty folder."""
        for number, mount in enumerate(mounts.mounts.values()):
            if volume := mount.get("VolumeOptions"):
                mount["Source"], options = f"{name}-{number}", volume["DriverConfig"]["Options"]
                self._engine.api.create_volume(mount["Source"], "local", options, volume["Labels"])

    def _config(self, name: str, mounts: Mounts) -> dict[str, Any]:
        umask = os.umask(0o077)
        os.umask(umask)
        plan = {
            "umask": umask,
            "links": {str(link): text for link, text in mounts.links.items()},
            "read_only": list(map(str, mounts.read_only)),
            "workspace": str(self.policy.workspace),
            "sample": _NAMES_COMPARED,
        }
        own_network = self.policy.network != "host"
        shares_groups = sys.platform == "linux" and not self._engine.rootless
        return {
            "Image": self._image.id,
            "Entrypoint": ["python3", "-I", "-S", "-B", "-X", "utf8", str(SUPPORT / "boot.py")],
            "Cmd": [json.dumps(plan)],
            "Env": _search_paths(self._image.environment, [*mounts.mounts, *mounts.tmpfs]),
            "User": "{}:{}".format(*self._owner),
            "WorkingDir": "/",
            "Labels": labels_for(name),
            # Loopback stays. The engine skips its network set-up, which is half of a start.
            "NetworkDisabled": own_network,
            "Hostname": HOSTNAME if own_network else "",
            "Healthcheck": {"Test": ["NONE"]},
            # The engine closes stdin when cake's end goes, and that ends the worker.
            "OpenStdin": True,
            "StdinOnce": True,
            "HostConfig": {
                "AutoRemove": True,
                "CapDrop": ["ALL"],
                "SecurityOpt": ["no-new-privileges"],
                "ReadonlyRootfs": True,
                "NetworkMode": "none" if own_network else "host",
                # For the relayed ports below 1024. It holds in the container's network alone.
                "Sysctls": {"net.ipv4.ip_unprivileged_port_start": "0"} if own_network else {},
                "IpcMode": "private",
                # An engine's own init would hold the line to cake where commands can open it.
                "Init": False,
                # An engine that remaps users would make files that are not the user's.
                "UsernsMode": "host",
                "GroupAdd": list(map(str, os.getgroups())) if shares_groups else [],
                # A log would be a copy of every file read and every byte printed.
                "LogConfig": {"Type": "none"},
                "Mounts": list(mounts.mounts.values()),
                "Devices": [
                    {"PathOnHost": path, "PathInContainer": path, "CgroupPermissions": "rw"}
                    for path in map(str, mounts.devices)
                ],
                "Tmpfs": mounts.sized_tmpfs(self.bounds.temporary),
                **self.limits,
            },
        }

    def _attach(self, name: str) -> socket.socket:
        streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
        attached = self._engine.api.attach_socket(name, streams)
        with attached._response:
            return socket.socket(fileno=os.dup(attached.fileno()))

    def _open_scratches(self, name: str, mounts: Mounts) -> None:
        """The kernel has made each overlay's scratch folder for root, and will put files in it.

        Opened now, it can be cleared without the engine, even after a crash. The folder above it
        keeps other users out, and its mount point is closed to commands.
        """
        if not mounts.scratches:
            return
        api, chmod = self._engine.api, ["/bin/chmod", "777", *map(str, mounts.scratches)]
        try:
            call = api.exec_create(name, chmod, user="0:0")
            said = api.exec_start(call).decode(errors="replace")
            failed = api.exec_inspect(call)["ExitCode"]
        except APIError as error:
            said, failed = error_text(error), True
        with suppress(APIError):  # If it has ended, its own last words say more.
            if failed and api.inspect_container(name)["State"]["Running"]:
                raise SandboxError(f"cannot stage writes: /bin/chmod: {one_line(said, 300)}")

    async def _check_boot(self, output: ContainerOutput) -> None:
        before = self._host_names()
        try:
            async with asyncio.timeout(_SECONDS_TO_BOOT):
                report = json.loads(await output.readline())
            names, writable = report["names"], report["writable"]
            self.landlock_abi, self.python = int(report["abi"]), str(report["python"])
        except (OSError, ValueError, KeyError, TypeError):
            said = output.errors.decode(errors="replace").strip().rpartition("\n")[2]
            raise self._unusable(one_line(said, 300) or "its python3 gave no answer") from None
        if writable:
            raise SandboxError(f"the Docker engine left {one_line(str(writable[0]))} writable")
        if names is None:
            raise self._unseen("the container may not read it")
        # The user may be adding or removing files, so only a folder with nothing alike is another.
        ours = {*before, *self._host_names()}
        if not self.policy.layers and before and ours.isdisjoint(names):
            raise self._unseen("it has another folder at that path")

    def _host_names(self) -> list[str]:
        with engine_errors("read the project"):
            return os.listdir(self.policy.workspace)

    def _known_cause(self, said: str) -> SandboxError | None:
        if "bind source path does not exist" in said:
            return self._unseen(f"it has no {said.rpartition('does not exist: ')[2]}")
        if "mounts denied" in said.lower():
            return self._unseen(said)
        if "lowerdir=" in said:
            return SandboxError(
                f"cannot stage writes: the Docker engine could not mount an overlay "
                f"({said.rpartition(': ')[2]}). It needs Linux 5.11 or later, and cake's data "
                "folder outside the project, on a local file system with extended attributes "
                "(set CAKE_DATA_DIR); or use --sandbox-mode bind"
            )
        if '"python3"' in said:
            return self._unusable("it has no python3 on its PATH")
        return None

    def _unusable(self, why: str) -> SandboxError:
        name = self._image.name
        return SandboxError(
            f"the image {name} cannot run cake's worker: {why}. It needs bash and Python 3.11 or "
            f"later; `cake sandbox build --base IMAGE` adds what an image lacks"
        )

    def _unseen(self, why: str) -> SandboxError:
        return SandboxError(
            f"the Docker engine cannot see {self.policy.workspace} or cake's own folders ({why}); "
            "use an engine on this machine, or add them to the engine's shared folders"
        )

    def _remove(self, name: str) -> None:
        # An engine that has gone leaves both jobs to the next start.
        with suppress(DockerException, OSError):
            self._engine.remove(name)
            for layer in self.policy.layers:
                reclaim(layer)


def _search_paths(image: Mapping[str, str], mounted: Sequence[Path]) -> list[str]:
    """The worker's own. An image's may name a folder, such as ~/.local/bin, that commands write."""
    variables = {
        name: (USUAL_VARIABLES | dict(image)).get(name, "") for name in ("PATH", "LD_LIBRARY_PATH")
    }

    def is_the_images(folder: str) -> bool:
        return folder.startswith("/") and not inside(Path(os.path.normpath(folder)), mounted)

    return [f"{k}={':'.join(filter(is_the_images, v.split(':')))}" for k, v in variables.items()]
