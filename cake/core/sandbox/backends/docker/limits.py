"""Memory, CPU and process limits."""

import re
from collections.abc import Mapping
from typing import Any

from cake.config.settings import SandboxSettings
from cake.errors import SandboxError
from cake.text import one_line

MAX_PROCESSES = 4096
_LEAST_MEMORY, _MOST_MEMORY = 32 << 20, 1 << 50
_LEAST_CPUS = 0.01
_SIZE = re.compile(r"([0-9]{1,16}(?:\.[0-9]{1,9})?) *(?:([kmgt])i?)?b?", re.IGNORECASE | re.ASCII)


def memory_bytes(text: str) -> int:
    size = _SIZE.fullmatch(text.strip())
    count = int(float(size[1]) * 1024 ** " kmgt".index((size[2] or " ").lower())) if size else 0
    if not _LEAST_MEMORY <= count <= _MOST_MEMORY:
        raise SandboxError(
            f"--sandbox-memory takes a size from 32m to 1024t, such as 512m or 2g, "
            f"not {one_line(text, 40)!r}"
        )
    return count


def limits(settings: SandboxSettings, engine: Mapping[str, Any]) -> dict[str, int]:
    """An engine drops a limit that its kernel lacks and runs the container, so ask it first."""
    wanted = {"PidsLimit": MAX_PROCESSES}
    needs = {"PidsLimit": "a process limit"}
    if settings.memory is not None:
        wanted["Memory"] = wanted["MemorySwap"] = memory_bytes(settings.memory)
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
