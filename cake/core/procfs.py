"""Reads what Linux tells in /proc of processes and mounts.

psutil would parse far more for each process, and these are read many times a second.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PAGE = os.sysconf("SC_PAGE_SIZE")


class ProcessStatus(NamedTuple):
    pid: int
    name: str
    is_running: bool
    """Or waiting for a disk."""
    parent: int
    group: int
    threads: int
    started: int
    resident: int
    kernel_ticks: int
    """Its time in the kernel, and that of the children that it has waited for."""
    child_faults: int
    """The page faults of those children, so it grows with each one."""
    ignored_signals: int


def listed_processes() -> dict[int, int]:
    """Each number with an inode, which tells a process from an earlier one with its number."""
    with os.scandir("/proc") as found:
        return {int(each.name): each.inode() for each in found if each.name.isdigit()}


def process_status(pid: int) -> ProcessStatus:
    """Raises `OSError` or `IndexError` for one that has ended. See proc_pid_stat(5)."""
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        start, _, rest = file.read().rpartition(b")")
    fields = rest.split()
    return ProcessStatus(
        pid,
        name=start.partition(b"(")[2].decode(errors="replace"),
        is_running=fields[0] in (b"R", b"D"),
        parent=int(fields[1]),
        group=int(fields[2]),
        threads=max(int(fields[17]), 1),
        started=int(fields[19]),
        resident=int(fields[21]) * _PAGE,
        kernel_ticks=int(fields[12]) + int(fields[14]),
        child_faults=int(fields[8]),
        ignored_signals=int(fields[30]),
    )


def written_files(pid: int) -> Iterator[tuple[str, os.stat_result]]:
    """The regular files that it has open for writing, each by its link in /proc."""
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{fd}"
            with suppress(OSError):
                # The link's own mode tells how the file was opened.
                is_written = os.lstat(link).st_mode & stat.S_IWUSR
                if is_written and stat.S_ISREG((status := os.stat(link)).st_mode):
                    yield link, status


def file_system_kinds() -> dict[int, str]:
    """By device number."""
    lines = os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines()
    return {
        os.makedev(*map(int, line.split()[2].split(":"))): line.partition(" - ")[2].split()[0]
        for line in lines
    }
