"""The `[limits]` on commands as numbers, and what the model is told when one is reached."""

import os
from typing import NamedTuple

from cake.config.settings import Limits
from cake.core.sandbox.limits.cgroup import memory_limits
from cake.errors import SandboxError

MB = 1 << 20
LEAST_MEMORY, MOST_MEMORY = 32 * MB, 1 << 50
_MOST_PROCESSES = 1 << 21


class Bounds(NamedTuple):
    """For all of a session's commands together. `None` is unlimited."""

    memory: int | None = None
    processes: int | None = None
    memory_setting: str = "[limits] max_memory_mb"

    @property
    def temporary(self) -> int | None:
        """What folders in memory may hold. The rest lets `rm` run once they are full."""
        return self.memory and self.memory * 3 // 4

    @property
    def process_ceiling(self) -> int | None:
        """Where the kernel refuses to fork. It lies above the limit, since a refused fork ends
        nothing, and would leave the next command without a process."""
        return self.processes and self.processes + self.processes // 4 + 64

    def memory_reason(self) -> str:
        if not self.memory:
            return "the machine ran out of memory"
        return (
            f"commands passed their memory limit of {self.memory // MB:,} MB, which counts "
            "background processes and temporary files in memory. Use less, or the user can raise "
            f"{self.memory_setting}"
        )

    def process_reason(self) -> str:
        return (
            f"commands passed their limit of {self.processes:,} processes and threads, which "
            "counts those in the background. Start fewer, or the user can raise "
            "[limits] max_processes"
        )


def bounds_of(limits: Limits, engine_memory: int | None = None) -> Bounds:
    if limits.max_memory_mb == "auto":
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory: int | None = min(installed, engine_memory or installed, *memory_limits()) * 3 // 4
    else:
        memory = limits.max_memory_mb and min(limits.max_memory_mb * MB, MOST_MEMORY)
        if memory and memory < LEAST_MEMORY:
            raise SandboxError(
                f"[limits] max_memory_mb = {limits.max_memory_mb} is too little to run a command; "
                f'it counts megabytes, so give at least {LEAST_MEMORY // MB}, or "unlimited"'
            )
    return Bounds(memory, limits.max_processes and min(limits.max_processes, _MOST_PROCESSES))
