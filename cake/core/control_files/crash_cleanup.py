"""Runs the guard's last check if cake is killed before it can."""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import cake
from cake.config.paths import data_dir
from cake.core.control_files.watch import Guard

# A waiting shell costs next to nothing. It starts Python only if its input ends without a line.
_WAIT = 'read -r line || exec "$@"'
_BOOT = (
    "import sys; sys.path.append(sys.argv[2]); import cake; sys.path[:] = sys.argv[3:]; "
    "from cake.core.control_files.crash_cleanup import main; main(int(sys.argv[1]))"
)
_FLAGS = 2


class CrashCleanup:
    def __init__(self, guard: Guard) -> None:
        # It has no name, so nothing but cake can have written what is unpickled from it.
        self._file = tempfile.TemporaryFile(dir=data_dir())  # noqa: SIM115
        self._file.write(bytes(_FLAGS))
        self._revision = -1
        self.remember(guard)
        fd, installed_in = self._file.fileno(), str(Path(cake.__file__).parent.parent)
        python = [os.path.realpath(sys.executable), "-I", "-S", "-c", _BOOT, str(fd), installed_in]
        needed = ("HOME", "PATH", "CAKE_DATA_DIR", "LD_LIBRARY_PATH", "LANG", "LC_ALL")
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _WAIT, "cake-janitor", *python, *guard.safe_import_path()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[fd],
            cwd="/",
            env={name: os.environ[name] for name in needed if name in os.environ},
            start_new_session=True,
        )

    def remember(self, guard: Guard) -> None:
        """Appends, so that a kill halfway leaves the earlier state readable."""
        if self._revision == guard.revision:
            return
        self._revision = guard.revision
        with suppress(OSError):  # A full disk must not stop the checks that cake makes itself.
            pickle.dump(guard, self._file)
            self._file.flush()

    def note(self, *, suspect: bool, unsearched: bool) -> None:
        with suppress(OSError):
            os.pwrite(self._file.fileno(), bytes([suspect, unsearched]), 0)

    def dismiss(self) -> None:
        self._process.communicate(b"\n")
        with suppress(OSError):
            self._file.close()


def main(fd: int) -> None:
    guard: Guard | None = None
    with open(fd, "rb") as file, suppress(EOFError, pickle.UnpicklingError):
        file.seek(0)
        suspect, unsearched = file.read(_FLAGS)
        while True:
            guard = pickle.load(file)
    if guard:
        guard.doubt_stamps()
        sentences = guard.check(suspect=bool(suspect))
        sentences += guard.review(guard.search()) if unsearched else []
        with suppress(OSError):
            sys.stderr.writelines(f"cake: {sentence}\n" for sentence in sentences)
