"""Chooses a backend and builds its walls, or says why it cannot."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cake.config.project import Project
from cake.config.settings import Settings
from cake.core.changes.layers import Layer
from cake.core.control_files.watch import Guard
from cake.core.sandbox.backends.native import native_setup
from cake.core.sandbox.channel import Line
from cake.core.sandbox.client import WallError, WorkerSandbox
from cake.core.sandbox.environment import open_environment
from cake.core.sandbox.interface import ConnectionAttempt, Sandbox
from cake.core.sandbox.notes import Walls
from cake.core.sandbox.policy import build_policy
from cake.core.sandbox.prestart import take_worker
from cake.core.sandbox.worker.wire import Fields
from cake.errors import SandboxError

if TYPE_CHECKING:
    from cake.core.sandbox.network.proxy import EgressProxy

_DOCKER_ONLY = ("image", "memory", "cpus")
_NAMESPACE_STEPS = ("unshare", "write ", "/proc/self/", "mount", "pivot_root", "open_tree")


async def open_sandbox(
    project: Project,
    settings: Settings,
    *,
    layers: Sequence[Layer] = (),
    readable: Sequence[Path] = (),
    protected: Sequence[Path] = (),
    on_connection: Callable[[ConnectionAttempt], None] | None = None,
    confirm: Callable[[str], bool] | None = None,
    progress: Callable[[str], None] = lambda text: None,
) -> Sandbox:
    """Returns once the walls stand, and otherwise raises SandboxError."""
    backend = choose_backend(settings)
    if settings.access == "danger-full-access" and backend != "docker":
        return await _open_unconfined(project, settings, layers)
    policy = build_policy(project, settings, layers=layers, readable=readable, protected=protected)
    if policy.layers:
        from cake.core.sandbox.backends.docker.staging import reclaim

        for layer in policy.layers:  # A session under Docker may have crashed.
            await asyncio.to_thread(reclaim, layer)
    if backend == "docker":
        from cake.core.sandbox.backends.docker.backend import open_container

        return await open_container(policy, settings, make_proxy(settings, on_connection), progress)

    async def start(backend: str, setup: Fields) -> Sandbox:
        mounted = backend == "native"
        sandbox = WorkerSandbox(
            backend,
            _connect,
            setup,
            guard=Guard(policy, mounted=mounted),
            walls=Walls(policy, mounted=mounted),
            proxy=make_proxy(settings, on_connection),
        )
        await sandbox.start()
        return sandbox

    if backend == "native":
        try:
            return await start(backend, native_setup(policy))
        except WallError as error:
            refusal = _namespace_refusal(error)
    from cake.core.sandbox.backends import landlock_only as alone

    if backend == "native" and settings.sandbox.backend == "native":
        raise alone.NamespacesRefused(
            f"this machine refuses the namespaces that the native backend needs ({refusal}). "
            f"You can:\n{alone.ways_out()}\n  - accept weaker walls: --sandbox-backend landlock"
        )
    if backend == "native":
        alone.obtain_consent(refusal, settings.sandbox, confirm)
    elif settings.sandbox.strict:
        raise SandboxError("--sandbox-strict refuses Landlock alone; drop one of the two")
    return await start("landlock", alone.landlock_setup(policy))


def _namespace_refusal(error: WallError) -> str:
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


def choose_backend(settings: Settings) -> str:
    wanted = settings.sandbox.backend
    docker_only = [name for name in _DOCKER_ONLY if getattr(settings.sandbox, name) is not None]
    if wanted == "docker" or (wanted == "auto" and docker_only):
        return "docker"
    if docker_only:
        raise SandboxError(
            f"--sandbox-{docker_only[0]} works only with Docker; "
            f"drop it, or use --sandbox-backend docker in place of {wanted}"
        )
    if sys.platform != "linux":
        raise SandboxError("cake's own sandbox needs Linux; use --sandbox-backend docker")
    return "native" if wanted == "auto" else wanted


def make_proxy(
    settings: Settings, on_connection: Callable[[ConnectionAttempt], None] | None
) -> "EgressProxy | None":
    if settings.sandbox.network != "judged":
        return None
    from cake.core.sandbox.network.proxy import EgressProxy

    return EgressProxy(settings.sandbox, on_connection or (lambda _: None))


async def _open_unconfined(
    project: Project, settings: Settings, layers: Sequence[Layer]
) -> Sandbox:
    for wanted, flag in (
        (layers or settings.sandbox.mode != "bind", f"--sandbox-mode {settings.sandbox.mode}"),
        (settings.sandbox.network == "none", "--sandbox-network none"),
        (settings.sandbox.strict, "--sandbox-strict"),
    ):
        if wanted:
            raise SandboxError(
                f"{flag} needs walls, and danger-full-access has none; "
                "drop one of the two, or use --sandbox-backend docker"
            )
    setup = {
        "cwd": str(project.cwd),
        "workspace": str(project.root),
        "environment": open_environment(settings),
        "home_files": {},
    }
    sandbox = WorkerSandbox("none", _connect, setup)
    await sandbox.start()
    return sandbox


async def _connect() -> Line:
    try:
        process, line = take_worker()
    except OSError as error:
        raise SandboxError(f"cannot start the sandbox's worker: {error}") from error
    reader, writer = await asyncio.open_connection(sock=line, limit=1 << 20)

    async def stop() -> None:
        # The closed line is the signal. The process ends last, after all that ran under it.
        for _ in range(10_000):
            if process.poll() is not None:
                return
            await asyncio.sleep(0.001)
        process.kill()

    return Line(reader, writer, stop)
