"""Runs the last check of the control files if cake is killed before it can."""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import cake
from cake.config.paths import data_dir
from cake.core.control_files.approved import ApprovedState
from cake.core.control_files.repair import Repaired

# A waiting shell costs next to nothing. It starts Python only if its input ends without a line.
_WAIT = 'read -r line || exec "$@"'
_BOOT = (
    "import sys; sys.path.append(sys.argv[2]); import cake; sys.path[:] = sys.argv[3:]; "
    "from cake.core.control_files.crash_cleanup import last_check; "
    "from cake.presentation.control_files import print_repairs; "
    "print_repairs(last_check(int(sys.argv[1])))"
)
_FLAGS = 2


class CrashCleanup:
    def __init__(self, state: ApprovedState) -> None:
        # It has no name, so nothing but cake can have written what is unpickled from it.
        self._file = tempfile.TemporaryFile(dir=data_dir())  # noqa: SIM115
        self._file.write(bytes(_FLAGS))
        self._revision = -1
        self.remember(state)
        fd, installed_in = self._file.fileno(), str(Path(cake.__file__).parent.parent)
        python = [os.path.realpath(sys.executable), "-I", "-S", "-c", _BOOT, str(fd), installed_in]
        needed = ("HOME", "PATH", "CAKE_DATA_DIR", "LD_LIBRARY_PATH", "LANG", "LC_ALL")
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _WAIT, "cake-cleanup", *python, *state.safe_import_path()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[fd],
            cwd="/",
            env={name: os.environ[name] for name in needed if name in os.environ},
            start_new_session=True,
        )

    def remember(self, state: ApprovedState) -> None:
        """Appends, so that a kill halfway leaves the earlier state readable."""
        if self._revision == state.revision:
            return
        self._revision = state.revision
        with suppress(OSError):  # A full disk must not stop the checks that cake makes itself.
            pickle.dump(state, self._file)
            self._file.flush()

    def note(self, *, suspect: bool, unsearched: bool) -> None:
        with suppress(OSError):
            os.pwrite(self._file.fileno(), bytes([suspect, unsearched]), 0)

    def dismiss(self) -> None:
        self._process.communicate(b"\n")
        with suppress(OSError):
            self._file.close()


def last_check(fd: int) -> list[Repaired]:
    """Runs in a process of its own, on what `CrashCleanup` wrote to `fd`."""
    state: ApprovedState | None = None
    with open(fd, "rb") as file, suppress(EOFError, pickle.UnpicklingError):
        file.seek(0)
        suspect, unsearched = file.read(_FLAGS)
        while True:
            state = pickle.load(file)
    if state is None:
        return []
    state.distrust_stamps()
    repairs = state.check(suspect=bool(suspect))
    return repairs + (state.review(state.search()) if unsearched else [])
