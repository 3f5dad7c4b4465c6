"""Closes the step of a prompt that wrote to the host, also when its cake was killed."""

from contextlib import suppress

from cake.core.changes import overlay
from cake.core.changes.git.files import matter
from cake.core.changes.progress import Show
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import ChangeHistory, SessionChanges, Step
from cake.core.changes.store.records import Damaged, names_in
from cake.core.changes.store.snapshot import Snapshot, compare
from cake.core.entries import Change, is_dir

HEARTBEAT_SECONDS = 1
GRACE_NS = 10 * 10**9


def measure(
    history: ChangeHistory, store: Store, step: Step, progress: Show
) -> tuple[Step, Snapshot]:
    """The step with everything that has changed since it began, and the tree as it is now."""
    after = history.snapshot(store, step.roots, progress, step.before)
    return with_changes(store, step, after), after


def with_changes(store: Store, step: Step, after: Snapshot) -> Step:
    pairs = (Change(path, old, after.roots[path]) for path, old in step.before.roots.items())
    return step._replace(changes=sorted(compare(store, pairs)))


def conclude(history: ChangeHistory, store: Store, step: Step) -> None:
    if matter(store, step.roots, step.changes or ()):
        history.flush(step.packs)
        step.save()
    else:
        step.file.unlink(missing_ok=True)


def marked(history: ChangeHistory) -> list[SessionChanges]:
    return [history.session(name) for name in names_in(history.folder / "running")]


def note_other_writer(history: ChangeHistory) -> bool:
    """Tell each prompt that is writing to the host that it is not alone. True if there is one."""
    writers = [s for s in marked(history) if not s.overlay_dir.exists() and s.lock.is_held()]
    for session in writers:
        session.marker.write_text("shared")
    return bool(writers)


def settle_killed(history: ChangeHistory, store: Store, progress: Show) -> None:
    """Do for killed runs what they would have done at their end. The caller holds the lock."""
    for session in marked(history):
        if session.lock.is_held():
            continue
        # One session's damaged record must not stop the others; reviewing it reports the damage.
        with suppress(Damaged):
            step = next(session.steps(), None)
            if step and step.changes is None:
                step, _ = measure(history, store, step, progress)
                conclude(history, store, _cut_short(session, step))
            tidy(store, session)
        session.marker.unlink(missing_ok=True)


def tidy(store: Store, session: SessionChanges) -> None:
    """Remove an ephemeral or empty overlay, and then the session if it holds nothing."""
    staging = session.overlay()
    if staging is None or staging.ephemeral or not overlay.staged(store, staging):
        # A container engine may have left files that only it can remove.
        with suppress(PermissionError):
            overlay.remove(store, session.overlay_dir)
            if not names_in(session.folder / "steps"):
                store.disk.remove_tree(str(session.folder))


def _cut_short(session: SessionChanges, step: Step) -> Step:
    marker = session.marker.stat()
    others = frozenset(
        path
        for path, _, new in step.changes or ()
        if new and not is_dir(new) and new.ctime > marker.st_mtime_ns + GRACE_NS
    )
    return step._replace(interrupted=True, others=others, shared=marker.st_size > 0)
