"""Finds the engine, asks which limits it can enforce, and removes what cake made there."""

import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import docker
from docker.context import ContextAPI
from docker.errors import APIError, DockerException, NotFound

from cake.config.settings import SandboxSettings
from cake.core.sandbox.limits.bounds import LEAST_MEMORY, MOST_MEMORY, Bounds
from cake.errors import SandboxError
from cake.text import one_line

MACHINE, PROCESS, CONTAINER = "cake.machine", "cake.process", "cake.container"
"""The labels on each container and volume."""

_SECONDS_TO_ANSWER = 60

_LEAST_CPUS = 0.01
_SIZE = re.compile(r"([0-9]{1,16}(?:\.[0-9]{1,9})?) *(?:([kmgt])i?)?b?", re.IGNORECASE | re.ASCII)


class Engine:
    """Every method blocks."""

    def __init__(self) -> None:
        with engine_errors("find the Docker engine"):
            self.address = os.environ.get("DOCKER_HOST") or _context_address()
        if not self.address.startswith("unix://"):
            raise SandboxError(
                f"the Docker engine at {one_line(self.address, 200)} is not on a local socket, so "
                "it cannot be trusted to see this project; set DOCKER_HOST to a unix:// address"
            )
        self.socket = Path("/", self.address.removeprefix("unix://"))
        self._check_socket()
        with engine_errors(f"use the Docker engine at {self.address}"):
            # The library's type stubs leave half of these calls untyped.
            self.api: Any = docker.APIClient(f"unix://{self.socket}", timeout=_SECONDS_TO_ANSWER)

    def _check_socket(self) -> None:
        """The library would bury the reason under three layers of its own exceptions."""
        try:
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(_SECONDS_TO_ANSWER)
                probe.connect(str(self.socket))
        except PermissionError as error:
            raise SandboxError(
                f"no permission to use the Docker engine at {self.address}; join the group that "
                "owns that socket (often `docker`) and log in again, or use rootless Docker"
            ) from error
        except OSError as error:
            raise SandboxError(
                f"no Docker engine answers at {self.address} ({error.strerror or error}); "
                "start Docker, or set DOCKER_HOST to its socket"
            ) from error

    @cached_property
    def info(self) -> dict[str, Any]:
        with engine_errors("ask the Docker engine what it can enforce"):
            return dict(self.api.info())

    @property
    def rootless(self) -> bool:
        return "name=rootless" in (self.info.get("SecurityOptions") or [])

    @property
    def podman(self) -> bool:
        return "BuildahVersion" in self.info

    def remove(self, name: str) -> None:
        """Returns once the container and its volumes are gone, so that nothing is mounted."""
        with suppress(NotFound):
            try:
                self.api.remove_container(name, v=True, force=True)
            except APIError as error:
                if error.status_code != 409:  # The engine has begun to remove it by itself.
                    raise
                self.api.wait(name, timeout=_SECONDS_TO_ANSWER, condition="removed")
        for volume in self._volumes(f"{CONTAINER}={name}"):
            with suppress(NotFound):
                self.api.remove_volume(volume["Name"], force=True)

    def remove_leftovers(self) -> None:
        """What a cake that no longer runs left behind."""
        mine = f"{MACHINE}={this_machine()}"
        with engine_errors("remove what an earlier run left in Docker"):
            found = [*self.api.containers(all=True, filters={"label": mine}), *self._volumes(mine)]
        labels = [each["Labels"] for each in found]
        for name in {each[CONTAINER] for each in labels if not _runs(int(each[PROCESS]))}:
            with suppress(APIError):  # Another cake is doing the same.
                self.remove(name)

    def _volumes(self, label: str) -> list[dict[str, Any]]:
        return self.api.volumes(filters={"label": label})["Volumes"] or []


def labels_for(name: str) -> dict[str, str]:
    return {MACHINE: this_machine(), PROCESS: str(os.getpid()), CONTAINER: name}


def this_machine() -> str:
    """Several users, machines or containers can share an engine, each with its own process ids."""
    processes = 0
    with suppress(OSError):
        processes = os.stat("/proc/self/ns/pid").st_ino
    return f"{os.geteuid()}@{socket.gethostname()}/{processes}"


@contextmanager
def engine_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (DockerException, OSError) as error:
        raise SandboxError(f"cannot {doing}: {error_text(error)}") from error


def error_text(error: Exception) -> str:
    return one_line(str(getattr(error, "explanation", None) or error).strip(), 1000)


def _context_address() -> str:
    address = ContextAPI.kwargs_from_context().get("base_url")
    if not address:
        raise SandboxError("the current Docker context does not exist; see `docker context ls`")
    return str(address).removeprefix("http+")


def _runs(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:  # Gone, or the number has passed to another user.
        return False
    return True


def memory_bytes(text: str) -> int:
    size = _SIZE.fullmatch(text.strip())
    count = int(float(size[1]) * 1024 ** " kmgt".index((size[2] or " ").lower())) if size else 0
    if not LEAST_MEMORY <= count <= MOST_MEMORY:
        raise SandboxError(
            f"--sandbox-memory takes a size from 32m to 1024t, such as 512m or 2g, "
            f"not {one_line(text, 40)!r}"
        )
    return count


def limits(settings: SandboxSettings, bounds: Bounds, engine: Mapping[str, Any]) -> dict[str, int]:
    """An engine drops a limit that its kernel lacks and runs the container, so ask it first."""
    wanted, needs = {}, {}
    if bounds.process_ceiling:
        wanted["PidsLimit"] = bounds.process_ceiling
        needs["PidsLimit"] = "[limits] max_processes"
    if bounds.memory and engine.get("MemoryLimit"):  # Otherwise cake measures it.
        wanted["Memory"] = wanted["MemorySwap"] = bounds.memory
    if settings.memory is not None:
        needs["MemoryLimit"] = "--sandbox-memory"
    if settings.cpus is not None:
        if not _LEAST_CPUS <= settings.cpus <= engine["NCPU"]:
            raise SandboxError(
                f"--sandbox-cpus must be from {_LEAST_CPUS} to {engine['NCPU']}, "
                "which is all that the Docker engine has"
            )
        wanted["NanoCpus"] = round(settings.cpus * 1e9)
        needs["CpuCfsQuota"] = "--sandbox-cpus"
    for ability, what in needs.items():
        if not engine.get(ability):
            raise SandboxError(
                f"this Docker engine cannot enforce {what}; give it that cgroup controller "
                "(`docker info` has the warning), or use --sandbox-backend native"
            )
    return wanted
