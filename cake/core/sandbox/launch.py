"""Chooses a backend and builds its walls, or says why it cannot."""

import asyncio
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from cake.config.project import Project
from cake.config.settings import Settings
from cake.core.changes.roots import Layer
from cake.core.sandbox.backends import landlock_only, native
from cake.core.sandbox.backends.docker.staging import reclaim
from cake.core.sandbox.client import WallError, WorkerSandbox, open_on_host
from cake.core.sandbox.environment import open_environment
from cake.core.sandbox.home import fresh_home
from cake.core.sandbox.interface import ConnectionAttempt, PublishedServer, Sandbox
from cake.core.sandbox.limits.bounds import bounds_of
from cake.core.sandbox.network.proxy import EgressProxy
from cake.core.sandbox.network.remotes.access import RemoteAccess
from cake.core.sandbox.network.remotes.host_network import GitOnlyProxy
from cake.core.sandbox.network.remotes.record import KnownRemotes
from cake.core.sandbox.policy import Policy, build_policy
from cake.core.sandbox.unwritable import refuse_unwritable
from cake.core.sandbox.worker.wire import Fields
from cake.errors import SandboxError

_DOCKER_ONLY = ("image", "memory", "cpus")


async def open_sandbox(
    project: Project,
    settings: Settings,
    *,
    layers: Sequence[Layer] = (),
    readable: Sequence[Path] = (),
    protected: Sequence[Path] = (),
    keep_home: bool = False,
    on_connection: Callable[[ConnectionAttempt], None] | None = None,
    on_server: Callable[[PublishedServer], None] | None = None,
    confirm: Callable[[str], bool] | None = None,
    progress: Callable[[str], None] = lambda text: None,
) -> Sandbox:
    """Returns once the walls stand, and otherwise raises SandboxError.

    Servers that commands start are published only if there is an `on_server` to hear of them.
    `keep_home` is for a session that has used the private home already, as before an undo.
    """
    backend = _choose_backend(settings)
    confined = settings.access != "danger-full-access" or backend == "docker"
    refuse_unwritable(project.root, settings, confined=confined)
    if not confined:
        return await _open_unconfined(project, settings, layers)

    judged, lender = settings.sandbox.network == "judged", None

    def proxy() -> EgressProxy | None:
        if not judged:
            return GitOnlyProxy() if settings.sandbox.network == "host" else None
        return EgressProxy(
            settings.sandbox,
            on_connection,
            on_server=on_server,
            lender=lender,
            registries=_named_ports(policy),
        )

    with ExitStack() as stack:
        hiding = None
        if settings.sandbox.hide:
            from cake.core.sandbox.hide import HiddenPaths

            hiding = stack.enter_context(closing(HiddenPaths(settings.sandbox.hide, project.root)))
        policy = build_policy(
            project,
            settings,
            layers=layers,
            readable=readable,
            protected=protected,
            hide=hiding.paths if hiding else (),
        ).on(backend)
        if kept_home := policy.home_store or policy.home_base:
            stack.enter_context(fresh_home(kept_home, keep=keep_home))
        if judged and (settings.credentials or policy.registries):
            from cake.core.sandbox.network.tokens.lender import Lender

            lender = stack.enter_context(closing(Lender(policy, settings)))
            policy = lender.policy
        if hiding:
            hiding.check([project.root, *policy.writable])
        covered = hiding.covered(policy) if hiding else policy
        if hiding and backend == "native":
            hiding.watch_listings(covered)
        sandbox, rebuild = await _open(backend, covered, settings, proxy, confirm, progress)
        if hiding:
            sandbox.renewal = partial(hiding.renewal, policy, rebuild)
        known = KnownRemotes(project.root, policy.writable)
        sandbox.use_remotes(RemoteAccess(known, () if settings.attempt else settings.git.push))
        sandbox.resources.push(stack.pop_all())
        return sandbox


def _named_ports(policy: Policy) -> list[tuple[str, int]]:
    """Those in the URLs of the user's package settings."""
    text = " ".join([*policy.home_files.values(), *policy.environment.values()]).lower()
    found = re.findall(r"//([\w.-]+):([1-9]\d{0,4})\b", text)
    return [(name, int(port)) for name, port in found if int(port) < 65_536]


async def _open(
    backend: str,
    policy: Policy,
    settings: Settings,
    proxy: Callable[[], EgressProxy | None],
    confirm: Callable[[str], bool] | None,
    progress: Callable[[str], None],
) -> tuple[WorkerSandbox, Callable[[Policy], Fields]]:
    """The sandbox, and what gives its next worker the walls of another policy."""
    for layer in policy.layers:  # A session under Docker may have crashed.
        await asyncio.to_thread(reclaim, layer)

    if backend == "docker":
        from cake.core.sandbox.backends.docker.backend import open_container

        container = await open_container(policy, settings, proxy, progress)
        return container, container.with_walls
    bounds = bounds_of(settings.limits)
    if backend == "native":
        try:
            sandbox = await open_on_host(
                "native", native.worker_setup(policy), bounds, policy, proxy()
            )
            return sandbox, partial(_walls, native.worker_setup)
        except WallError as error:
            refusal = native.namespace_refusal(error)
        landlock_only.obtain_consent(refusal, settings.sandbox, confirm)
        policy = policy.on("landlock")
    elif settings.sandbox.strict:
        raise SandboxError("--sandbox-strict refuses Landlock alone; drop one of the two")
    # Not under the data folder: the path of a socket in it must fit in 108 bytes.
    scratch = Path(tempfile.gettempdir()).resolve() / f"cake-{os.urandom(6).hex()}"
    worker_setup = partial(landlock_only.worker_setup, scratch=scratch)
    sandbox = await open_on_host("landlock", worker_setup(policy), bounds, policy, proxy())
    return sandbox, partial(_walls, worker_setup)


def _walls(worker_setup: Callable[[Policy], Fields], policy: Policy) -> Fields:
    setup = worker_setup(policy)
    return {key: setup[key] for key in ("root", "landlock") if key in setup}


def _choose_backend(settings: Settings) -> str:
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


async def _open_unconfined(
    project: Project, settings: Settings, layers: Sequence[Layer]
) -> Sandbox:
    for wanted, flag in (
        (layers or settings.sandbox.mode != "bind", f"--sandbox-mode {settings.sandbox.mode}"),
        (settings.sandbox.network == "none", "--sandbox-network none"),
        (settings.sandbox.strict, "--sandbox-strict"),
        (settings.sandbox.hide, "[sandbox] hide"),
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
    return await open_on_host("none", setup, bounds_of(settings.limits))
