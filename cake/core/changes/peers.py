"""How the cakes in one project tell each other what they are about to write."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress

from cake.core.changes.store.history import ChangeHistory
from cake.core.changes.store.records import Lock, names_in
from cake.core.entries import Entry, is_file

CLAIM_SECONDS = 30
_APPEND = os.O_WRONLY | os.O_APPEND


def size_of(entry: Entry | None) -> int:
    """What a claim says of the result, so that a write that failed claims no later one."""
    return entry.size if is_file(entry) else -2 if entry else -1


def announce(history: ChangeHistory, sizes: Mapping[str, int], but: str = "") -> None:
    """Call this before writing."""
    folder = history.folder / "watching"
    for name in names_in(folder):
        if not name.startswith(f"{but}."):
            with suppress(OSError), open(os.open(folder / name, _APPEND), "w") as file:
                file.write(json.dumps([time.time(), sizes]) + "\n")


class Peers:
    """One session's file of messages. Its name ends with the top process of its sandbox."""

    def __init__(self, history: ChangeHistory, session_id: str) -> None:
        self._folder, self._session_id = history.folder / "watching", session_id
        self._name = ""
        self._lock: Lock | None = None
        self._read = 0
        self._claims: dict[str, tuple[float, int]] = {}

    def join(self, pid: int | None) -> None:
        name = f"{self._session_id}.{pid or 0}"
        if name != self._name:
            self.leave()
            self._name, self._lock, self._read = name, Lock(self._folder / name), 0
            self._lock.acquire(wait=True)

    def leave(self) -> None:
        if self._lock:
            (self._folder / self._name).unlink(missing_ok=True)
            self._lock.release()
        self._name, self._lock = "", None

    def sandboxes(self) -> list[int]:
        """The top processes of the other sessions' sandboxes."""
        pids = []
        for name in set(names_in(self._folder)) - {self._name}:
            if Lock(self._folder / name).is_held():
                pids.append(int(name.rpartition(".")[2]))
            else:
                with suppress(OSError):
                    if time.time() - (self._folder / name).stat().st_mtime > CLAIM_SECONDS:
                        (self._folder / name).unlink()
        return list(filter(None, pids))

    def listen(self) -> None:
        with suppress(OSError, ValueError), (self._folder / self._name).open("rb") as file:
            file.seek(self._read)
            for line in file:
                if line.endswith(b"\n"):
                    self._read += len(line)
                    when, sizes = json.loads(line)
                    self._claims.update({path: (when, size) for path, size in sizes.items()})

    def wrote(self, path: str, entry: Entry | None) -> bool:
        """A claim holds for one write."""
        when, size = self._claims.get(path, (0, 0))
        if time.time() > when + CLAIM_SECONDS or size != size_of(entry):
            return False
        del self._claims[path]
        return True
