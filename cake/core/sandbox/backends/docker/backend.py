"""Opens a session's sandbox in a container."""

import asyncio
import os
import re
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from cake.config.paths import trace
from cake.config.settings import Settings
from cake.core.concurrency import in_daemon_thread
from cake.core.control_files.repair import Repaired
from cake.core.sandbox.backends.docker.container import USUAL_VARIABLES, Container
from cake.core.sandbox.backends.docker.engine import Engine, limits, memory_bytes
from cake.core.sandbox.backends.docker.image import DockerImage, ShowProgress, choose_image
from cake.core.sandbox.backends.native import NEWEST_ABI, home_files, planned_mounts
from cake.core.sandbox.channel import Channel, WorkerStreams
from cake.core.sandbox.client import WorkerSandbox
from cake.core.sandbox.defaults import defaults, matches
from cake.core.sandbox.environment import at_home, open_environment
from cake.core.sandbox.interface import Command, Finished
from cake.core.sandbox.limits.bounds import bounds_of
from cake.core.sandbox.limits.watcher import LimitWatcher
from cake.core.sandbox.network.proxy import EgressProxy
from cake.core.sandbox.paths import inside, outermost
from cake.core.sandbox.policy import Policy
from cake.core.sandbox.worker.wire import Fields
from cake.errors import SandboxError

_SECONDS_TO_FILL_MEMORY = 0.02
_KILL_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")
# Where engines usually listen and keep their other sockets, which are as powerful.
_ENGINE_PLACES = ("/var/run/docker.sock", "/run/docker", "/run/containerd", "/run/podman")
_FIRST_ABI_WITH_SOCKETS = 6


async def open_container(
    policy: Policy,
    settings: Settings,
    proxy: Callable[[], EgressProxy | None],
    progress: ShowProgress,
) -> "DockerSandbox":
    """With warm caches where the engine can mount them, and otherwise without."""
    portable = [each for each in policy.caches if each.portable]
    if portable and policy.cache_store and sys.platform == "linux":
        with suppress(SandboxError, OSError):
            return await _open(replace(policy, caches=portable), settings, proxy(), progress)
    return await _open(replace(policy, caches=()), settings, proxy(), progress)


async def _open(
    policy: Policy, settings: Settings, proxy: EgressProxy | None, progress: ShowProgress
) -> "DockerSandbox":
    memory = None if settings.sandbox.memory is None else memory_bytes(settings.sandbox.memory)

    def prepare() -> tuple[Container, DockerImage, Policy]:
        engine = Engine()
        try:
            walls = _for_container(policy, engine.socket)
            bounds = bounds_of(settings.limits, engine.info.get("MemTotal"))
            if memory:
                bounds = bounds._replace(memory=memory, memory_setting="--sandbox-memory")
            wanted = limits(settings.sandbox, bounds, engine.info)
            engine.remove_leftovers()
            image = choose_image(engine, settings.sandbox.image, progress)
            return Container(engine, image, walls, bounds, wanted), image, walls
        except BaseException:
            engine.api.close()
            raise

    # Ctrl-C need not wait for a build, which the engine ends when cake goes.
    sandbox = DockerSandbox(*await in_daemon_thread(prepare), settings, proxy)
    await sandbox.start()
    return sandbox


def _for_container(policy: Policy, engine_socket: Path) -> Policy:
    places = [trace(Path(path)).end for path in (engine_socket, *_ENGINE_PLACES)]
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
        image: DockerImage,
        policy: Policy,
        settings: Settings,
        proxy: EgressProxy | None,
    ) -> None:
        setup = {
            "cwd": str(policy.cwd),
            "workspace": str(policy.workspace),
            "environment": _container_environment(
                policy, settings, image.environment, container.files.environment
            ),
            "home_files": home_files(policy, planned_mounts(policy)),
        }
        self._landlock = {
            "abi": NEWEST_ABI,
            "paths": [("write", "/"), *(("socket", str(path)) for path in policy.sockets)],
            "close_network": False,
        }
        watcher = LimitWatcher(
            container.bounds, setup, policy, engine_memory="Memory" in container.limits
        )
        super().__init__(
            "docker", self._connect_container, setup, policy=policy, proxy=proxy, limits=watcher
        )
        self.container = container
        self._lingered = False
        self._kills = 0
        self._replaced = False

    def with_walls(self, policy: Policy) -> Fields:
        """The next container hides what `policy` does. Its worker's setup stays as it is."""
        now = self.container.policy
        kept = [each for each in policy.caches if each.name in {old.name for old in now.caches}]
        self.container.policy = _for_container(replace(policy, caches=kept), self.container.socket)
        return {}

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
        is_long = time.time() - started > _SECONDS_TO_FILL_MEMORY
        is_due = finished.exit_code or (command.is_shown and (is_long or self._lingered))
        self._lingered = self.lingers or (self._lingered and not is_due)
        if is_due and await self._killed_for_memory():
            notes.insert(0, self._memory_note())
            finished = finished._replace(limit="memory" if finished.exit_code else None)
        return finished._replace(notes=notes)

    async def restore_control_files(self) -> list[Repaired]:
        repairs = await super().restore_control_files()
        if self._replaced:
            self._replaced = False
            repairs.append(Repaired("container restarted"))
        return repairs

    async def aclose(self) -> list[Repaired]:
        try:
            return await super().aclose()
        finally:
            self.container.close()

    async def _connect_container(self) -> WorkerStreams:
        self._replaced, self._kills = bool(self.container.name), 0
        line = await self.container.connect()
        self.python = self.container.python
        if self.container.landlock_abi >= _FIRST_ABI_WITH_SOCKETS:
            # A mount shows the sockets in a folder too, and the host's network its abstract ones.
            self._setup["landlock"] = self._landlock
        return line

    @asynccontextmanager
    async def _writing(self, argv: Sequence[str] = ()) -> AsyncIterator[Channel]:
        if self._monitor and self._channel and not self._closed:
            await self._monitor.ready()
            # Replacing a file takes its read-only mount away; only a new container gets another.
            if (mounts := self._monitor.mounts).to_renew:
                self._channel.abandon("had to be replaced")
                mounts.renewed(worked=True)
        async with super()._writing(argv) as channel:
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
        return f"A process was killed: {self.container.bounds.memory_reason()}."


def _container_environment(
    policy: Policy, settings: Settings, image: Mapping[str, str], certificates: Mapping[str, str]
) -> dict[str, str]:
    lists = defaults("environment")["container"]
    shown = [*policy.writable, *policy.readable, *policy.sockets, *policy.links]

    def fits(name: str, value: str) -> bool:
        if matches(name, settings.sandbox.env):
            return True
        paths = [Path(part) for part in value.split(":")] if value.startswith("/") else []
        return not matches(name, lists["host_only"]) and all(inside(p, shown) for p in paths)

    host = open_environment(settings) if policy.access == "danger-full-access" else {}
    variables = USUAL_VARIABLES | {
        name: image[name] for name in image if name not in lists["rehomed"]
    }
    # Only a grant shows one of the host's Pythons.
    own = replace(policy, system=()).guarded_environment()
    variables |= {k: v for k, v in (host | own).items() if fits(k, v)}
    return at_home(variables | dict(certificates), policy.home)
