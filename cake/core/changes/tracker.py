"""Makes one session's writes reversible: by staging them, or by a snapshot before each prompt.

Its calls block, so an event loop makes them in a thread, and uses the recorder's quick ones itself.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cake.config.options import Mode
from cake.config.project import Project
from cake.core.changes import overlay
from cake.core.changes.changeset import ChangeSet
from cake.core.changes.ending import settle_killed, tidy
from cake.core.changes.known_tree import WritingCall
from cake.core.changes.peers import announce
from cake.core.changes.progress import Show
from cake.core.changes.recorder import Recorder
from cake.core.changes.results import CallAccount, Revised, Summary
from cake.core.changes.roots import Layer, Roots
from cake.core.changes.store import place
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import ChangeHistory, Overlay
from cake.core.changes.store.prune import prune_if_due
from cake.core.changes.store.records import Damaged, changes_dir
from cake.core.changes.store.snapshot import EMPTY, View
from cake.core.changes.store.steps import CallStep
from cake.core.changes.summary import account_of, summarize
from cake.core.changes.watch import Inotify
from cake.core.entries import within
from cake.errors import CakeError, SetupError, describe, explained
from cake.text import one_line

_SNAPSHOT = "take the snapshot that makes this run reversible"


class Tracker:
    def __init__(
        self,
        project: Project,
        session_id: str,
        mode: Mode,
        roots: Sequence[Path],
        *,
        fork_of: str | None = None,
        progress: Show = None,
        lingers: Callable[[], bool] | None = None,
    ) -> None:
        """`lingers` tells whether a process has outlived its command.

        Whoever gives it puts every write inside `writing`; other changes are then not the run's.
        """
        self.warnings: list[str] = []
        self.layers: list[Layer] = []
        self._history = ChangeHistory.of(project)
        self._session = self._history.session(session_id)
        self._roots = Roots.of(project.root, roots)
        self._progress = progress
        self._overlay: Overlay | None = None
        self.recorder = Recorder(self._history, self._session, self._roots, progress, lingers)
        self._pending: int | None = None
        self._below_overlay: Inotify | None = None
        """Hears of writes to the host, once calls have come in a quick run."""
        with explained("prepare to track changes", SetupError):
            if mode != "bind" and sys.platform != "linux":
                raise SetupError(
                    "cannot stage writes, since an overlay needs the project on a Linux file "
                    "system; use --sandbox-mode bind, which `cake undo` can revert"
                )
            if mode != "overlay" and has_pending(project, session_id):
                raise SetupError(
                    f"this session has staged changes, which {mode} mode would not see; resume it "
                    "with --sandbox-mode overlay, or run `cake apply` or `cake discard` first"
                )
            source = fork_of if fork_of and has_pending(project, fork_of) else None
            if mode != "bind":
                self._open_overlay(mode == "ephemeral", source)
            elif source:
                self.warnings.append("the forked session's staged changes are not in this one")

    def begin(self, prompt: str, *, quick: bool = False, may_skip_scan: bool = False) -> None:
        """Take the snapshot for one prompt. Nothing may be written before this returns.

        With `quick`, not before `complete` does. `may_skip_scan` trusts the watcher.
        """
        if not self._roots.paths or (self._overlay and self._overlay.ephemeral):
            return
        label = one_line(prompt, 60)
        with explained(_SNAPSHOT, SetupError):
            if self._overlay:
                self._overlay = self._rebased(self._overlay, may_skip_scan)
            elif self.is_untouched():
                self.recorder.relabel(label)
            else:
                if self.recorder.step:
                    self.finish(may_skip_scan=may_skip_scan)
                self.recorder.begin(label, may_skip_scan=may_skip_scan)
        if not quick:
            self.complete()

    @property
    def is_complete(self) -> bool:
        return not (self.recorder.step and self.recorder.step.before.deferred)

    def complete(self) -> None:
        """Copy the dependency folders and large files that a quick snapshot put off."""
        if not self.is_complete:
            with explained(_SNAPSHOT, SetupError):
                self.recorder.complete()

    def not_kept(self) -> list[str]:
        """What undo could not bring back, as shown to people."""
        step = self.recorder.step
        return list(map(self._roots.shown, step.before.not_kept)) if step else []

    @contextmanager
    def writing(
        self, call_id: str = "", caller: str = "", label: str = "", command: str | None = None
    ) -> Iterator[None]:
        """Surrounds whatever can write."""
        self.recorder.catch_up()
        self.recorder.start_call(
            call := WritingCall(call_id, caller, label, time.time_ns(), command)
        )
        try:
            yield
        finally:
            self.recorder.end_call(call)
            self.recorder.catch_up()

    def will_write(self, path: str, size: int) -> None:
        """A file tool is about to."""
        if not self._overlay:
            self.recorder.note_file(path := os.path.realpath(path))
            announce(self._history, {path: size}, but=self._session.id)

    def call(self, call_id: str) -> CallStep | None:
        """What a call of the running prompt wrote, if anything."""
        step = self.recorder.step
        parts = [call for call in step.calls if call.call_id == call_id] if step else []
        began = self.recorder.began.get(call_id)
        writes = [write for part in parts if part.time == began for write in part.writes]
        return parts[-1]._replace(writes=writes) if writes else None

    def account(self, call_id: str) -> CallAccount:
        step, call = self.recorder.step, self.call(call_id)
        if not (step and call):
            return CallAccount()
        with Store(self.folder) as store:
            return account_of(store, self._roots, call, View(store, step.before, {}))

    def take_back(self, caller: str, steps: int) -> Revised:
        """Undo the caller's latest calls in the running prompt."""
        from cake.core.changes.apply import actions  # Most tasks undo nothing.

        history, session = self._history, self._session
        return self.recorder.take_back(
            lambda store, step: actions.take_back(history, store, session, step, caller, steps)
        )

    @property
    def folder(self) -> Path:
        """That of the project's store."""
        return self._history.folder

    def is_untouched(self) -> bool:
        """Whether nobody was heard to write since `begin`, whose snapshot can then serve again.

        `finish` is still due soon: some writes are never heard, and until then undo must wait.
        """
        return self.recorder.is_untouched()

    def finish(self, *, may_skip_scan: bool = False) -> Summary:
        """With `may_skip_scan`, the scan for what nobody heard is left to a later `finish`."""
        history, session = self._history, self._session
        try:
            if not self._overlay:
                return self.recorder.finish(may_skip_scan=may_skip_scan)
            with Store(history.folder) as store:
                history.flush({*self._overlay.base.packs})
                session.touch()
                summary = summarize(ChangeSet.staged_in(store, session.id, self._overlay))
                self._pending = summary.changed
                return summary
        except (OSError, Damaged) as error:
            reason = describe(error) if isinstance(error, OSError) else str(error)
            return Summary(notes=[], error=one_line(reason))

    def pending(self) -> int:
        """The number of staged paths when the last prompt ended."""
        if self._overlay and self._pending is None:
            with explained("read the overlay"), Store(self._history.folder) as store:
                self._pending = ChangeSet.staged_in(store, self._session.id, self._overlay).count
        return self._pending or 0

    def close(self) -> None:
        """Call this once the overlay is unmounted."""
        if self._below_overlay:
            self._below_overlay.close()
        if self.recorder.is_watching:
            self.finish()
            self.recorder.close()
        history, session = self._history, self._session
        used, self._overlay = self._overlay or self.recorder.origin, None
        if used:
            # Whatever fails here is tried again by the next run.
            with suppress(OSError, CakeError), history.lock, Store(history.folder) as store:
                session.lock.release()
                # The marker also leads the next run to a step that a full disk kept from ending.
                step = next(session.steps(), None)
                if not session.lock.is_held() and (step is None or step.changes is not None):
                    tidy(store, session)
                    session.marker.unlink(missing_ok=True)
            session.lock.release()
            prune_if_due(history)

    def _rebased(self, staging: Overlay, may_skip_scan: bool) -> Overlay:
        history, listener = self._history, self._below_overlay
        if listener and listener.heard() == {} and may_skip_scan:
            return staging
        # Set again only once every folder has its watch.
        self._below_overlay, listener = None, listener or (Inotify() if may_skip_scan else None)
        with ExitStack() as on_failure, history.lock, Store(history.folder) as store:
            if listener:
                on_failure.callback(listener.close)
            settle_killed(history, store, self._progress)
            watch = listener.watch if listener else None
            before = history.snapshot(store, self._roots, self._progress, watch=watch)
            staging = overlay.rebased(store, staging, before)
            staging.save()
            on_failure.pop_all()
        self._below_overlay = listener
        return staging

    def _open_overlay(self, ephemeral: bool, fork_of: str | None) -> None:
        history, session = self._history, self._session
        lowers = [path for path in self._roots.paths if self._can_stage(path)]
        with history.lock, Store(history.folder) as store:
            settle_killed(history, store, self._progress)
            place.remember(history.folder, self._roots.workspace)
            session.claim()
            try:
                staging = session.overlay()
                if staging is None:
                    overlay.remove(store, session.overlay_dir)
                    staging = Overlay(session.overlay_dir, self._roots, (), ephemeral, EMPTY, {})
                    if fork_of and (source := history.session(fork_of).overlay()):
                        staging = source._replace(folder=session.overlay_dir)
                        overlay.copy(source, staging)
                self._overlay = staging = self._extended(staging, lowers, ephemeral)
                overlay.prepare(staging)
                staging.save()
            except BaseException:
                session.lock.release()
                raise
        self.layers = [layer for layer in staging.layers if str(layer.lower) in lowers]

    def _can_stage(self, path: str) -> bool:
        if within(str(changes_dir()), path):
            raise SetupError(
                f"{path} cannot be staged, since cake keeps its overlays inside it; "
                "set CAKE_DATA_DIR to a folder outside it"
            )
        if not os.path.isdir(path):
            self.warnings.append(f"writes to {path} are not staged: only a folder can be")
        return os.path.isdir(path)

    def _extended(self, staging: Overlay, lowers: list[str], ephemeral: bool) -> Overlay:
        """Grants may have changed since the overlay was made; its old layers stay."""
        for old in set(staging.lowers) - set(lowers):
            if any(within(old, new) or within(new, old) for new in lowers):
                raise SetupError(
                    f"the grants around {old} changed while writes to it are staged; "
                    "run `cake apply` or `cake discard` first"
                )
            self.warnings.append(f"what is staged for {old} stays, but this run does not see it")
        all_lowers = tuple(dict.fromkeys([*staging.lowers, *lowers]))
        git_dirs = tuple({*staging.roots.git_dirs, *self._roots.git_dirs})
        roots = Roots(all_lowers, self._roots.workspace, git_dirs)
        return staging._replace(roots=roots, lowers=all_lowers, ephemeral=ephemeral)


def has_pending(project: Project, session_id: str) -> bool:
    history = ChangeHistory.of(project)
    with explained("read the overlay"), Store(history.folder) as store:
        staging = history.session(session_id).overlay()
        return bool(staging and not staging.ephemeral and overlay.staged(store, staging))


def has_any_pending(project: Project) -> bool:
    return any(has_pending(project, session.id) for session in ChangeHistory.of(project).sessions())


def forget(project: Project, session_id: str) -> None:
    """Remove what undoes a session's runs."""
    history = ChangeHistory.of(project)
    session = history.session(session_id)
    if not session.folder.exists():
        return
    with explained("remove the session's snapshots"), history.lock:
        if session.lock.is_held():
            raise CakeError(f"session {session_id} is running; wait for it to end")
        if has_pending(project, session_id):
            raise CakeError(
                f"session {session_id} has staged changes; run `cake apply {session_id}` or "
                f"`cake discard {session_id}` in {project.root} first"
            )
        session.remove()
        session.marker.unlink(missing_ok=True)
    prune_if_due(history, now=True)
