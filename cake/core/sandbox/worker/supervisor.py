"""The worker's parent, which outlives both the worker and cake."""

import os
import select
import signal
import socket
from contextlib import suppress

from . import kernel, mounts
from .processes import end_descendants


def split_off_supervisor(incoming: int, sealed: list[str], scratch: str | None) -> socket.socket:
    """Fork, and return in the child only.

    The parent stays out of the commands' reach. It ends them all when cake or the worker goes,
    and it keeps the privilege to make `sealed` read-only again.
    """
    kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 is deaf to signals it does not handle.
    if scratch:
        _make(scratch)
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
                mounts.seal(sealed)
            except OSError:
                ours.send(b"n")
            else:
                ours.send(b"y")
    finally:
        os.kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)
        end_descendants()
        if scratch:
            _remove(scratch)
        os._exit(0)


def _make(scratch: str) -> None:
    try:
        os.mkdir(scratch, 0o700)
    except FileExistsError:
        # An earlier supervisor that was killed leaves it; another user must not have put it there.
        if os.lstat(scratch).st_uid != os.geteuid():
            raise


def _remove(scratch: str) -> None:
    import shutil

    with suppress(OSError):
        os.chmod(scratch, 0o700)
        for parent, folders, _ in os.walk(scratch):
            for path in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
    shutil.rmtree(scratch, ignore_errors=True)
