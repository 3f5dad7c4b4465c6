import asyncio
import os
import time
from contextlib import suppress

import psutil

CURRENT_BACKENDS = ["native", "landlock", "docker"]


def marker():
    """A number of seconds to sleep, by which a process can be found again."""
    return f"600.{int.from_bytes(os.urandom(5))}"


def sleepers(mark):
    processes = psutil.process_iter(["cmdline"])
    return [each for each in processes if each.info["cmdline"] == ["sleep", mark]]


def workers():
    """The supervisor, the worker and then its subreapers."""
    return descendants_named("cake-worker")


def of_workers(measure):
    """Its value for each of `workers`, but for a subreaper that ends meanwhile."""
    values = []
    for each in workers():
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            values.append(measure(each))
    return values


def descendants_named(name):
    found = []
    for each in psutil.Process().children(True):
        with suppress(psutil.NoSuchProcess):  # Any of them may have ended since the listing.
            if each.name() == name:
                found.append(each)
    return found


async def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        await asyncio.sleep(0.01)


def write(path, text="x\n", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
