"""Landlock alone, for machines that refuse namespaces. It is weaker, so the user must choose it."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cake.config.paths import data_dir, shipped
from cake.config.settings import SandboxSettings
from cake.core.sandbox.defaults import defaults
from cake.core.sandbox.environment import at_home
from cake.core.sandbox.gaps import landlock_gaps
from cake.core.sandbox.paths import inside
from cake.core.sandbox.policy import Policy
from cake.core.sandbox.worker.wire import Fields
from cake.errors import SandboxError
from cake.store.files import write_private

_RECORD_VERSION = 1
_SHARED_DEVICES = ("/dev/ptmx", "/dev/pts", "/dev/shm")


class NamespacesRefused(SandboxError):
    """The native backend cannot run here, and the user has not accepted a weaker one."""


def running_abi() -> int:
    from cake.core.sandbox.worker import rules

    return rules.running_abi()


def ways_out() -> str:
    return (
        f"  - allow user namespaces; on Ubuntu, install {shipped('sandbox/cake.apparmor')} "
        "as its first lines say\n"
        "  - use Docker: --sandbox-backend docker"
    )


def obtain_consent(
    refusal: str, settings: SandboxSettings, confirm: Callable[[str], bool] | None
) -> None:
    """Returns only if the user has accepted every gap, now or earlier."""
    abi = running_abi()
    problem = f"this machine refuses the namespaces that cake's sandbox needs ({refusal})."
    if not abi or settings.strict or settings.mode != "bind":
        why = "--sandbox-strict refuses" if settings.strict else "staged writes rule out"
        because = f"{why} Landlock alone" if abi else "it has no Landlock either"
        raise NamespacesRefused(f"{problem[:-1]}, and {because}. You can:\n{ways_out()}")
    gaps = landlock_gaps(abi, network_open=settings.network == "host")
    if gaps.keys() <= _accepted():
        return
    listing = "\n".join(f"  - {gap}" for gap in gaps.values())
    text = (
        f"{problem}\nLandlock alone (ABI {abi}) still confines reads and writes, "
        f"but a command could:\n{listing}\nFor the full sandbox:\n{ways_out()}\n"
    )
    if not confirm or not confirm(f"T{text[1:]}Accept these gaps on this machine from now on?"):
        raise NamespacesRefused(f"{text}To accept the gaps, pass --sandbox-backend landlock.")
    record = {"version": _RECORD_VERSION, "gaps": sorted({*gaps, *_accepted()})}
    write_private(_record(), json.dumps(record).encode())


def _record() -> Path:
    return data_dir() / "landlock-accepted.json"


def _accepted() -> set[str]:
    try:
        record = json.loads(_record().read_bytes())
        if record["version"] > _RECORD_VERSION:
            raise SandboxError(f"{_record()} was written by a newer cake; upgrade, or delete it")
        return set(record["gaps"])
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def landlock_setup(policy: Policy) -> Fields:
    _refuse_what_needs_mounts(policy)
    # Not under the data folder: the path of a socket in it must fit in 108 bytes.
    scratch = Path(tempfile.gettempdir()).resolve() / f"cake-{os.urandom(6).hex()}"
    home = policy.home_store or scratch
    devices = map(os.path.realpath, (*defaults("grants")["devices"], *_SHARED_DEVICES))
    paths = [("read", "/proc"), *(("socket", str(path)) for path in policy.sockets)]
    paths += [("write", str(path)) for path in (*policy.writable, home, scratch, *devices)]
    for path in (*policy.system, *policy.readable):
        paths += _readable_parts(path, [*policy.hidden, policy.home])
    return {
        "cwd": str(policy.cwd),
        "workspace": str(policy.workspace),
        "environment": at_home(policy.environment, home) | {"TMPDIR": str(scratch)},
        "home_files": {str(home / name): text for name, text in policy.home_files.items()},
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
