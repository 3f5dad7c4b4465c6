"""The folder that a batch fills: `ID/` for each task that has ended, and `WORK` for the rest."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from cake.batch.tasks import BatchTask
from cake.errors import CakeError, SetupError, explained
from cake.store.records import Stored

RESULT, PATCH, TRANSCRIPT = "result.json", "change.patch", "transcript.jsonl"
WORK = ".cake-work"
_LOCK = ".cake-lock"
_SUBAGENTS = "subagent-*.jsonl"

Status = Literal["passed", "failed", "error"]
"""`error` is for a task that had no fair try, so it is still unfinished."""


class TaskResult(Stored):
    id: str
    status: Status
    error: str | None = None
    repo: str
    ref: str | None = None
    commit: str | None = None
    """The one that the patch applies to."""
    model: str | None = None
    result: str | None = None
    """The model's answer."""
    check: dict[str, Any] | None = None
    files: int = 0
    added: int = 0
    removed: int = 0
    turns: int = 0
    usage: dict[str, Any] | None = None
    cost: dict[str, Any] | None = None
    seconds: float = 0
    warnings: tuple[str, ...] = ()
    fingerprint: str

    @classmethod
    def of(cls, task: BatchTask, status: Status, **fields: Any) -> "TaskResult":
        named = {"id": task.id, "repo": task.source, "ref": task.ref}
        return cls.model_validate(
            named | fields | {"status": status, "fingerprint": task.fingerprint}
        )


def read_result(out: Path, task: BatchTask) -> TaskResult | None:
    """None if there is none, or it is damaged, or the task's line has changed since."""
    try:
        result = TaskResult.load(out / task.id / RESULT)
    except CakeError:
        return None
    is_whole = (out / task.id / PATCH).is_file()
    return result if result and is_whole and result.fingerprint == task.fingerprint else None


def check_place(out: Path, task: BatchTask) -> None:
    """With `--out .`, an id could well be the name of the user's repository."""
    folder = out / task.id
    if not task.is_url and folder.resolve() == Path(task.repo):
        raise SetupError(f"its results would go into its repo, {folder}; choose another --out")
    _refuse_link(folder)
    if os.path.lexists(folder):
        with explained(f"put results in {folder}", SetupError):
            names = os.listdir(folder)
        if names and {RESULT, PATCH}.isdisjoint(names):
            raise SetupError(f"{folder} holds other files than results; choose another --out or id")


def _refuse_link(path: Path) -> None:
    """The folder may lie in a project, where a commit or a command can have put one."""
    if os.path.islink(path):
        raise SetupError(
            f"{path} is a link, which cake does not follow; remove it, or choose another --out"
        )


def publish(staged: Path, out: Path, task_id: str) -> None:
    """Moves a whole result into place. `staged` is on the file system of `out`."""
    folder = out / task_id
    _refuse_link(folder)
    with explained(f"write the results of {task_id}"):
        if not folder.exists():
            staged.rename(folder)
            return
        # The user's own files stay. RESULT goes first and comes last, since it marks the end.
        for old in (folder / RESULT, folder / TRANSCRIPT, *folder.glob(_SUBAGENTS)):
            old.unlink(missing_ok=True)
        for file in sorted(staged.iterdir(), key=lambda file: file.name == RESULT):
            file.replace(folder / file.name)
        staged.rmdir()


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Makes the folder, and keeps other runs out of it. The kernel drops the lock after a kill."""
    for name in (WORK, _LOCK):
        _refuse_link(out / name)
    with explained(f"use {out} for results", SetupError):
        out.mkdir(parents=True, exist_ok=True)
        lock = (out / _LOCK).open("a")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(
                f"another cake batch is using {out}; wait for it, or choose another --out"
            ) from None
        yield
