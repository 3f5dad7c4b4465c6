"""The worker's parent, which outlives both the worker and cake."""

import os
import select
import signal
import socket
import time
from collections.abc import Container
from contextlib import suppress

from . import kernel, sockets
from .copies import protect_control_files
from .wire import Fields


def split_off_supervisor(incoming: int, root: Fields | None, scratch: str | None) -> socket.socket:
    """Fork, and return in the child only.

    The parent stays out of the commands' reach. It ends them all when cake or the worker goes,
    and it keeps the privilege to renew the mounts over the control files of `root`.
    """
    kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 is deaf to signals it does not handle.
    if scratch:
        _make_scratch(scratch)
    ours, theirs = socket.socketpair()
    worker = os.fork()
    if not worker:
        ours.close()
        # A stray `pkill python` must not end the session.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        return theirs
    try:
        theirs.close()
        kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        watch = select.poll()
        watch.register(incoming, select.POLLRDHUP)
        watch.register(ours, select.POLLIN)
        while incoming not in dict(watch.poll()) and ours.recv(1):
            try:
                if root:
                    protect_control_files(root)
            except OSError:
                ours.send(b"n")
            else:
                ours.send(b"y")
    finally:
        os.kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)
        end_descendants()
        if scratch:
            _remove_scratch(scratch)
        os._exit(0)


def _make_scratch(scratch: str) -> None:
    try:
        os.mkdir(scratch, 0o700)
    except FileExistsError:
        # An earlier supervisor that was killed leaves it; another user must not have put it there.
        if os.lstat(scratch).st_uid != os.geteuid():
            raise


def _remove_scratch(scratch: str) -> None:
    import shutil  # Slow to load, and every worker would wait for it.

    with suppress(OSError):
        os.chmod(scratch, 0o700)
        for parent, folders, _ in os.walk(scratch):
            for path in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
    shutil.rmtree(scratch, ignore_errors=True)


def reap() -> bool:
    """Collect the children that have ended. True if others still run."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def end_descendants(spare: Container[int] = ()) -> None:
    """Kill everything below this process, which adopts orphans, but the trees of `spare`."""
    while doomed := _descendants(spare):
        for pid in doomed:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.001)
        reap()


def _descendants(spare: Container[int]) -> list[int]:
    if not reap():
        return []
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):
            parent = sockets.parent_of(int(name))
            os.kill(int(name), 0)  # One that became another user's cannot be waited out.
            children.setdefault(parent, []).append(int(name))
    found = [pid for pid in children.pop(os.getpid(), []) if pid not in spare]
    for pid in found:
        found += children.pop(pid, [])
    return found
