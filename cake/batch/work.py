"""Does one task, from its clone to its folder of results. A pod runs this too."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from cake.agent import events
from cake.agent.forget import forget_project, remove_trees
from cake.agent.resources import Operator
from cake.agent.start import start_session
from cake.batch.results import PATCH, RESULT, TRANSCRIPT, WORK, Status, TaskResult, publish
from cake.batch.source import Clone, clone
from cake.batch.tasks import BatchTask
from cake.config.options import Options
from cake.config.paths import trace
from cake.config.project import Project
from cake.core.changes.changeset import is_under
from cake.core.changes.review import Review
from cake.core.concurrency import to_the_end
from cake.core.disk import Disk
from cake.core.sandbox.backends.landlock_only import NamespacesRefused
from cake.core.secrets.keys import key_values, redact
from cake.core.trust.record import pending_changes
from cake.core.trust.scan import TrustScan
from cake.errors import CakeError, SetupError, explained
from cake.providers.throttle import Throttle
from cake.store.files import private_dir, write_private
from cake.store.log import as_cake_error
from cake.store.sessions import list_sessions, session_path
from cake.text import some, visible

MAX_WARNINGS = 50

_ON_A_CLONE = (
    "This is a fresh clone with no remote. What differs in its working tree when you stop,"
    " committed or not, goes to the user as a patch, so leave no scratch files there."
)


async def do_task(
    task: BatchTask,
    out: Path,
    options: Options,
    throttle: Throttle | None = None,
    scratch: Path | None = None,
) -> TaskResult:
    """Raises only if it is cancelled, or `out` cannot be written. The clone goes in `scratch`."""
    began, throttle = time.monotonic(), throttle or Throttle()
    with _folder_in(out / WORK) as staging, _folder_in(scratch or out / WORK) as place:
        root = place / "repo"
        origin = None if task.is_url else Path(task.repo)
        work = _TaskRun(task, Project(root, root, origin), private_dir(staging / task.id))
        try:
            try:
                with throttle.applied():
                    status = await work.run(options)
            except Exception as error:
                known = as_cake_error(error)
                status, work.facts["error"] = "error", str(known)
                if isinstance(error, NamespacesRefused):
                    throttle.stop(str(error))
            result = work.result(status, time.monotonic() - began)
            await to_the_end(lambda: work.save(result))
            publish(work.folder, out, task.id)
        finally:
            await to_the_end(lambda: _forget(place))
    return result


def clear_work(out: Path) -> None:
    """Removes what a killed run left. Only for the holder of the folder's lock."""
    work = out.resolve() / WORK
    with suppress(OSError), Disk() as disk:
        for name in disk.listing(str(work)):
            _forget(work / name)
        work.rmdir()


def _forget(place: Path) -> None:
    """It follows no link, which could lead to a project of the user's."""
    root = place / "repo"
    with suppress(OSError), Disk() as disk:  # The next run tries again.
        if not trace(root).links:
            forget_project(Project(root, root))
        disk.remove_tree(str(place))


@contextmanager
def _folder_in(parent: Path) -> Iterator[Path]:
    with explained(f"make a folder in {parent}"):
        folder = Path(tempfile.mkdtemp(dir=private_dir(parent.resolve())))
    try:
        yield folder
    finally:
        with suppress(OSError):
            remove_trees(folder)


class _TaskRun:
    def __init__(self, task: BatchTask, project: Project, folder: Path) -> None:
        self.folder = folder
        self.facts: dict[str, Any] = {}
        """The fields of the result, as they become known."""
        self._task, self._project = task, project
        self._warnings: list[str] = []
        self._judge_failed = False

    async def run(self, options: Options) -> Status:
        task, project = self._task, self._project
        cloned = await clone(task, project.root)
        self.facts["commit"] = cloned.commit
        options = replace(
            options,
            model=task.model or options.model,
            until=task.until or options.until,
            sandbox_mode="bind",  # The clone is the staging area, and every backend has this mode.
        )
        options = replace(options, ignore_project=not self._is_trusted(options))
        operator = Operator(on_warning=self._warnings.append)
        session = await start_session(project, options, operator, "unattended")
        session.is_kept = False
        async with aclosing(session):
            keys = key_values(*session.resources.settings.key_variables)
            session.subscribe(self._hear)
            session.stream.emit(events.Said("developer", _ON_A_CLONE))
            done = await session.prompt(task.task, last=True)
        answer = done.result and redact(done.result, keys)
        self.facts |= {"error": done.error, "result": answer, "check": done.check}
        self.facts |= {"turns": done.turn_count, "usage": done.usage, "cost": done.cost}
        await to_the_end(lambda: self._write_patch(session.id, cloned))
        if not self.facts.get("files") and done.changes and done.changes["refs"]:
            moved = some(done.changes["refs"])
            self._warnings.append(f"the patch is empty, though the model moved {moved}")
        if not done.is_error:
            return "passed"
        is_unfair = self._judge_failed or done.subtype == "error_during_execution"
        return "error" if is_unfair else "failed"

    def result(self, status: Status, seconds: float) -> TaskResult:
        warnings = list(dict.fromkeys(map(visible, self._warnings)))[:MAX_WARNINGS]
        return TaskResult.of(
            self._task, status, **self.facts, seconds=round(seconds, 2), warnings=warnings
        )

    def save(self, result: TaskResult) -> None:
        with explained(f"write the results of {self._task.id}"):
            for info in list_sessions(self._project):
                name = f"subagent-{info.session_id}.jsonl" if info.parent_id else TRANSCRIPT
                write_private(self.folder / name, session_path(info.session_id).read_bytes())
            for name in {PATCH, TRANSCRIPT}.difference(os.listdir(self.folder)):
                write_private(self.folder / name, b"")
        result.save(self.folder / RESULT)

    def _is_trusted(self, options: Options) -> bool:
        """By a flag, or by `cake trust` in a local source whose files this ref has unchanged."""
        if options.trust_project or options.ignore_project:
            return options.trust_project
        with suppress(SetupError):
            if not pending_changes(TrustScan(self._project, options).files):
                return True
        self._warnings.append("the repository's own settings are not trusted, so they were ignored")
        return False

    def _hear(self, event: events.Event) -> None:
        if isinstance(event, events.TaskStart):
            self.facts["model"] = event.model_name
        elif isinstance(event, events.Verdict) and event.verdict == "unavailable":
            self._judge_failed |= event.code != "too-long"

    def _write_patch(self, session_id: str, cloned: Clone) -> None:
        """From cake's own snapshots, since git would obey what the model left in the clone."""
        root = self._project.root
        with Review(self._project, session_id, any_author=True).report() as report:
            if report is None:
                return
            submodules = {f"{root}/{path}" for path in cloned.submodules}
            own = [c for c in report.files if not (submodules and is_under(c.path, submodules))]
            if len(own) < len(report.files):
                self._warnings.append("changes inside submodules are not in the patch")
            report.files = own
            write_private(self.folder / PATCH, b"".join(report.patch()))
            patches = [each for change in own if (each := report.patches(change))]
        self.facts["files"] = len(patches)
        for key in ("added", "removed"):
            self.facts[key] = sum(getattr(patch, key) for each in patches for patch in each)
        for note in report.notes:
            if note["kind"] == "too_large_for_patch":
                raise CakeError(f"the patch lacks {some(note['paths'])}, as too large or lost")
            if note["kind"] == "refused_by_git":
                self._warnings.append(f"{some(note['paths'])} is not in the patch")
