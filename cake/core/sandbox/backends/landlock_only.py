"""Landlock alone, for machines that refuse namespaces. It is weaker, so the user must choose it."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from cake.config.paths import data_dir
from cake.config.settings import SandboxSettings
from cake.core.sandbox.backends.refusal import Diagnosis, diagnose
from cake.core.sandbox.defaults import defaults
from cake.core.sandbox.environment import at_home
from cake.core.sandbox.paths import inside
from cake.core.sandbox.policy import Policy
from cake.core.sandbox.toolchains.caches import pre_commit_files
from cake.core.sandbox.worker.wire import Fields
from cake.errors import SandboxError, SetupError
from cake.store.records import Stored

NEVER = 1 << 16
_SHARED_DEVICES = ("/dev/ptmx", "/dev/pts", "/dev/shm")


class WeakWall(NamedTuple):
    since_abi: int
    """The first Landlock ABI that holds it without namespaces."""
    gap: str
    """What a command can do below that."""
    network: bool = False
    """`--sandbox-network host` opens it on purpose."""


WEAK_WALLS = {
    "truncate": WeakWall(3, "empty any file that you can write"),
    "metadata": WeakWall(
        NEVER, "change the mode and times of any file that you own (for root, the system's too)"
    ),
    "names": WeakWall(NEVER, "learn whether a file exists, and its size"),
    "control-sealed": WeakWall(
        NEVER,
        "change git's hooks and configuration and .cake/ until it ends and cake puts them back",
    ),
    "processes": WeakWall(NEVER, "read the command lines of your processes"),
    "limits": WeakWall(
        NEVER,
        "lower the priority and resource limits of your processes, which can end them and cake's "
        "clean-up",
    ),
    "signals": WeakWall(6, "kill your processes"),
    "shared-memory": WeakWall(NEVER, "read and write your programs' shared memory"),
    "terminals": WeakWall(NEVER, "read from and write to your terminals"),
    "abstract-sockets": WeakWall(6, "connect to abstract sockets, such as an X server's"),
    "unix-sockets": WeakWall(
        9,
        "connect to Unix sockets (ssh-agent, Docker, D-Bus), and through some of them leave the "
        "sandbox",
    ),
    "tcp": WeakWall(4, "open any TCP connection", network=True),
    "udp": WeakWall(10, "send UDP packets, DNS queries included", network=True),
    "other-traffic": WeakWall(
        NEVER,
        "accept connections on a port that the kernel picks, use protocols other than plain TCP "
        "and UDP, and reach any address on the proxy's port number",
        network=True,
    ),
}


class AcceptedGaps(Stored):
    WHEN_DAMAGED: ClassVar[str] = "delete it, and cake will ask again"

    gaps: list[str]


class NamespacesRefused(SandboxError):
    """The native backend cannot run here, and the user has not accepted a weaker one."""


def landlock_gaps(abi: int, *, network_open: bool = False) -> dict[str, str]:
    """What a command can still do, by the wall's name."""
    return {
        name: wall.gap
        for name, wall in WEAK_WALLS.items()
        if abi < wall.since_abi and not (wall.network and network_open)
    }


def running_abi() -> int:
    from cake.core.sandbox.worker import rules  # It needs Linux.

    return rules.running_abi()


def _ways_out(refusal: Diagnosis, *, landlock: bool) -> str:
    """The first is one that works where cake runs."""
    full = [f"{refusal.remedy}, for the full sandbox"] if refusal.remedy else []
    weaker = ["pass --sandbox-backend landlock, which accepts weaker walls"] if landlock else []
    ways = [*weaker, *full] if refusal.from_outside else [*full, *weaker]
    ways.append("pass --sandbox-backend docker, if an engine runs here")
    return "You can:" + "".join(f"\n  - {way}" for way in ways)


def obtain_consent(
    reason: str, settings: SandboxSettings, confirm: Callable[[str], bool] | None
) -> None:
    """Returns only if the user has accepted every gap, now or earlier."""
    abi, refusal = running_abi(), diagnose(reason)
    problem = f"cake's sandbox needs namespaces, which are refused here: {refusal.cause}."
    if not abi or settings.strict or settings.mode != "bind":
        why = "--sandbox-strict refuses" if settings.strict else "Staged writes rule out"
        because = f"{why} Landlock alone" if abi else "There is no Landlock either"
        raise NamespacesRefused(f"{problem} {because}. {_ways_out(refusal, landlock=False)}")
    problem += f" {_ways_out(refusal, landlock=True)}"
    if settings.backend == "native":
        raise NamespacesRefused(problem)
    gaps = landlock_gaps(abi, network_open=settings.network == "host")
    file = data_dir() / "landlock-accepted.json"
    try:
        record = AcceptedGaps.load(file) or AcceptedGaps(gaps=[])
    except SetupError as error:
        raise SandboxError(str(error)) from error
    if gaps.keys() <= set(record.gaps):
        return
    listing = "\n".join(f"  - {gap}" for gap in gaps.values())
    text = (
        f"{problem}\nLandlock alone (ABI {abi}) still confines reads and writes, "
        f"but a command could:\n{listing}"
    )
    if not confirm or not confirm(f"{text}\nAccept these gaps on this machine from now on?"):
        raise NamespacesRefused(text)
    AcceptedGaps(gaps=sorted({*gaps, *record.gaps})).save(file)


def worker_setup(policy: Policy, scratch: Path) -> Fields:
    _refuse_what_needs_mounts(policy)
    home = policy.home_store or scratch
    devices = map(os.path.realpath, (*defaults("grants")["devices"], *_SHARED_DEVICES))
    paths = [("read", "/proc"), *(("socket", str(path)) for path in policy.sockets)]
    paths += [("write", str(path)) for path in (*policy.writable, home, scratch, *devices)]
    for path in (*policy.system, *policy.readable):
        paths += _readable_parts(path, [*policy.hidden, policy.home])
    # mise fails on the real home's settings, which it can see here but not read.
    own = {"TMPDIR": str(scratch), "MISE_CEILING_PATHS": str(policy.home)}
    home_files = {**policy.home_files, **pre_commit_files((), policy.home_store)}
    return {
        "cwd": str(policy.cwd),
        "workspace": str(policy.workspace),
        "environment": at_home(policy.guarded_environment(), home) | own,
        "home_files": {str(home / name): text for name, text in home_files.items()},
        "scratch": str(scratch),
        "landlock": {
            "abi": running_abi(),
            "paths": paths,
            "close_network": policy.network != "host",
        },
    }


def _refuse_what_needs_mounts(policy: Policy) -> None:
    if policy.layers:
        raise SandboxError(
            "Landlock alone cannot stage writes; use --sandbox-mode bind, or another backend"
        )
    for path in policy.hide:
        if inside(path, policy.writable):
            raise SandboxError(
                f"Landlock alone cannot hide {path}, which lies in a writable folder; move it "
                "out, take it out of [sandbox] hide, or use another backend"
            )
    for path in (*policy.installation, *policy.hidden):
        if inside(path, policy.writable):
            raise SandboxError(
                f"Landlock alone cannot protect {path}, which lies in a writable folder; "
                "keep cake, its data and your keys outside such folders, or use another backend"
            )


def _readable_parts(path: Path, hidden: Sequence[Path]) -> Iterator[tuple[str, str]]:
    """Landlock has no exceptions, so a folder with a secret in it is granted piece by piece."""
    within = [secret for secret in hidden if secret != path and inside(secret, [path])]
    if not within:
        yield "read", str(path)
    elif os.access(path, os.R_OK):
        yield "list", str(path)
        for child in path.iterdir():
            if child not in within and not child.is_symlink():
                yield from _readable_parts(child, within)
