"""Starts the worker's interpreter early, so that it boots while cake is still importing."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple

WORKER_PARENT = os.path.dirname(os.path.abspath(__file__))
"""The folder that holds the `worker` package."""


class Started(NamedTuple):
    process: "subprocess.Popen[bytes]"
    line: socket.socket


_spare: list[Started] = []


def worker_command(module: str, *packages: str) -> list[str]:
    """`-I -S` keeps the project's files and variables from steering Python."""
    found = filter(None, map(find_spec, ("landlock", *packages)))
    folders = [os.path.dirname(os.path.dirname(each.origin or "")) for each in found]
    boot = f"import sys; sys.path += sys.argv[1:]; from worker.{module} import main; main()"
    python = os.path.realpath(sys.executable)
    return [python, "-I", "-S", "-X", "utf8", "-c", boot, WORKER_PARENT, *folders]


def worker_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}


def prestart() -> None:
    """The worker does nothing until it gets a policy, and ends by itself when cake does."""
    if sys.platform == "linux" and not _spare:
        with suppress(OSError):  # `take_worker` meets the same error, and can report it.
            _spare.append(_start())


def take_worker() -> Started:
    return _spare.pop() if _spare else _start()


def _start() -> Started:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            worker_command("main"),
            stdin=theirs.fileno(),
            stdout=theirs.fileno(),
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=worker_environment(),
            start_new_session=True,
        )
    return Started(process, ours)
