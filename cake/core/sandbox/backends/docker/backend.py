"""Opens a session's sandbox in a container."""

import asyncio
import os
import re
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from cake.config.settings import Settings
from cake.core.control_files.repaired import Repaired
from cake.core.control_files.watch import Guard
from cake.core.sandbox.backends.docker.container import Container
from cake.core.sandbox.backends.docker.engine import Engine
from cake.core.sandbox.backends.docker.environment import container_environment
from cake.core.sandbox.backends.docker.image import Image, Progress, choose_image
from cake.core.sandbox.backends.docker.limits import limits, memory_bytes
from cake.core.sandbox.backends.native import NEWEST_ABI, home_files, planned_mounts
from cake.core.sandbox.channel import Channel, Line
from cake.core.sandbox.client import WorkerSandbox
from cake.core.sandbox.interface import Command, Finished
from cake.core.sandbox.notes import Walls
from cake.core.sandbox.paths import follow, inside, outermost
from cake.core.sandbox.policy import Policy
from cake.errors import SandboxError

if TYPE_CHECKING:
    from cake.core.sandbox.network.proxy import EgressProxy

T = TypeVar("T")

_NOT_FOUND, _KILLED = 127, 137
_KILL_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")
# Where engines usually listen and keep their other sockets, which are as powerful.
_ENGINE_PLACES = ("/var/run/docker.sock", "/run/docker", "/run/containerd", "/run/podman")
_FIRST_ABI_WITH_SOCKETS = 6


async def open_container(
    policy: Policy, settings: Settings, proxy: "EgressProxy | None", progress: Progress
) -> "DockerSandbox":
    if settings.sandbox.memory is not None:
        memory_bytes(settings.sandbox.memory)

    def prepare() -> tuple[Container, Image, Policy]:
        engine = Engine()
        try:
            walls = _for_container(policy, engine.socket)
            wanted = limits(settings.sandbox, engine.info)
            engine.remove_leftovers()
            image = choose_image(engine, settings.sandbox.image, progress)
            return Container(engine, image, walls, wanted), image, walls
        except BaseException:
            engine.api.close()
            raise

    sandbox = DockerSandbox(*await _abandonable(prepare), settings, proxy)
    await sandbox.start()
    return sandbox


def _for_container(policy: Policy, engine_socket: Path) -> Policy:
    places = [follow(path).real for path in (engine_socket, *_ENGINE_PLACES)]
    for path in (*policy.sockets, *policy.readable, *policy.writable):
        if inside(path, places):
            raise SandboxError(
                f"{path} controls a container engine, and with it this machine; "
                "take it out of the sandbox's grants"
            )
    policy = replace(policy, hidden=outermost([*policy.hidden, *filter(os.path.lexists, places)]))
    if policy.access == "danger-full-access":
        return replace(policy, control=(), installation=())
    return policy


class DockerSandbox(WorkerSandbox):
    def __init__(
        self,
        container: Container,
        image: Image,
        policy: Policy,
        settings: Settings,
        proxy: "EgressProxy | None",
    ) -> None:
        setup = {
            "cwd": str(policy.cwd),
            "workspace": str(policy.workspace),
            "environment": container_environment(
                policy, settings, image.environment, container.kit.environment
            ),
            "home_files": home_files(policy, planned_mounts(policy)),
        }
        self._landlock = {
            "abi": NEWEST_ABI,
            "paths": [("write", "/"), *(("socket", str(path)) for path in policy.sockets)],
            "close_network": False,
        }
        super().__init__(
            "docker",
            self._connect_container,
            setup,
            guard=None if policy.access == "danger-full-access" else Guard(policy, mounted=True),
            walls=Walls(policy),
            proxy=proxy,
        )
        self.container = container
        self._memory = settings.sandbox.memory
        self._kills = 0
        self._replaced = False

    async def run(self, command: Command) -> Finished:
        started = time.time()
        try:
            finished = await super().run(command)
        except SandboxError as error:
            if await asyncio.to_thread(self.container.ran_out_of_memory, started):
                raise SandboxError(f"{error}. {self._memory_note()}") from error
            raise
        notes = list(finished.notes)
        # In a pipeline or a test runner, the process that is killed need not be the last.
        if (self._memory or finished.exit_code == _KILLED) and await self._killed_for_memory():
            notes.insert(0, self._memory_note())
        if finished.exit_code == _NOT_FOUND:
            notes.append(
                "Commands run in a container, which has the image's programs and not the host's. "
                "The user can choose another with `cake sandbox build --base` or `--sandbox-image`."
            )
        return finished._replace(notes=notes)

    async def restore_control_files(self) -> list[Repaired]:
        sentences = await super().restore_control_files()
        if self._replaced:
            self._replaced = False
            sentences.append(
                "The container was restarted: the project and staged changes are intact, "
                "but background processes and /tmp are gone."
            )
        return sentences

    async def aclose(self) -> list[Repaired]:
        try:
            return await super().aclose()
        finally:
            self.container.close()

    async def _connect_container(self) -> Line:
        self._replaced, self._kills = bool(self.container.name), 0
        line = await self.container.connect()
        self.python = self.container.python
        if self.container.landlock_abi >= _FIRST_ABI_WITH_SOCKETS:
            # A mount shows the sockets in a folder too, and the host's network its abstract ones.
            self._setup["landlock"] = self._landlock
        return line

    @asynccontextmanager
    async def _writing(self) -> AsyncIterator[Channel]:
        if self._patrol and self._channel and not self._closed:
            await self._patrol.ready()
            # Replacing a sealed file takes its mount away, and only a new container gets another.
            if (seals := self._patrol.guard.seals).to_renew:
                self._channel.abandon("had to be replaced")
                seals.renewed(worked=True)
        async with super()._writing() as channel:
            yield channel

    async def _killed_for_memory(self) -> bool:
        for counter in _KILL_COUNTERS:
            with suppress(OSError, SandboxError):
                text = await self.read(counter, limit=4096)
                if found := re.search(rb"^oom_kill (\d+)$", text, re.MULTILINE):
                    before, self._kills = self._kills, int(found[1])
                    return self._kills > before
        return False

    def _memory_note(self) -> str:
        if not self._memory:
            return "A process was killed because Docker's machine ran out of memory."
        return (
            f"A process was killed for passing the memory limit of {self._memory.strip()}, which "
            "counts files in /tmp too. The user can raise `--sandbox-memory`."
        )


async def _abandonable(work: Callable[[], T]) -> T:
    """Like `to_thread`, but Ctrl-C need not wait for a build; the engine ends it when cake goes."""
    result: Future[T] = Future()

    def perform() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=perform, daemon=True).start()
    return await asyncio.wrap_future(result)
