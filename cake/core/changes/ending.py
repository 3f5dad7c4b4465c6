"""Ends steps, also those of killed runs, and clears away what a session no longer needs."""

import time
from contextlib import suppress

from cake.core.changes import overlay
from cake.core.changes.git.files import exceed_noise
from cake.core.changes.known_tree import KnownTree, WritingCall
from cake.core.changes.progress import Show
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import ChangeHistory, SessionChanges
from cake.core.changes.store.records import Damaged, names_in
from cake.core.changes.store.snapshot import Snapshot
from cake.core.changes.store.steps import Author, PathWrite, Step
from cake.core.changes.writes import changed_caches, changed_without_copy
from cake.core.entries import Change, is_dir

GRACE_NS = 3 * 10**9
"""How long the commands of a killed run may outlive its last sign of life."""


def measure(
    history: ChangeHistory, store: Store, step: Step, progress: Show, until: int | None = None
) -> tuple[Step, Snapshot]:
    """A step that has not ended, with what its log lacks, and the tree as it is now.

    What was written after `until` is not the run's.
    """
    after = history.snapshot(store, step.roots, progress, step.before)
    tree = KnownTree(step)
    for undo in step.undos:
        for effect in undo.effects:
            if store.same(tree.view(store).entry(effect.path), effect.old):
                tree.learn([effect])

    def author(change: Change) -> Author:
        new = change.new
        return "other" if until and new and not is_dir(new) and new.ctime > until else "uncertain"

    writes = [PathWrite(change, author(change)) for change in tree.missed(store, after)]
    tree.add(WritingCall("", "", "", time.time_ns()), writes)
    tree.save(store)
    return tree.step._replace(changes=tree.net_changes(store)), after


def conclude(history: ChangeHistory, store: Store, step: Step) -> None:
    """Writes that cancel each other out are kept too, since one call can be undone alone."""
    own = [write for call in step.calls for write in call.writes if write.author != "other"]
    has_parts = len(step.calls) > 1 and exceed_noise(
        store, step.roots, [write.change for write in own]
    )
    is_needed = has_parts or step.undos or changed_without_copy(step)
    if is_needed or exceed_noise(store, step.roots, step.changes or ()) or changed_caches(step):
        history.flush(step.packs)
        step.save()
    else:
        step.remove()


def marked_as_running(history: ChangeHistory) -> list[SessionChanges]:
    return [history.session(name) for name in names_in(history.folder / "running")]


def settle_killed(history: ChangeHistory, store: Store, progress: Show) -> None:
    """Do for killed runs what they would have done at their end. The caller holds the lock."""
    for session in marked_as_running(history):
        if session.lock.is_held():
            continue
        # One session's damaged record must not stop the others; reviewing it reports the damage.
        with suppress(Damaged):
            step = next(session.steps(), None)
            if step and step.running:
                until = session.marker.stat().st_mtime_ns + GRACE_NS
                step, _ = measure(history, store, step, progress, until)
                conclude(history, store, step._replace(interrupted=True))
            tidy(store, session)
        session.marker.unlink(missing_ok=True)


def tidy(store: Store, session: SessionChanges) -> None:
    """Remove an ephemeral or empty overlay, and then the session if it holds nothing."""
    staging = session.overlay()
    if (
        staging is None
        or staging.ephemeral
        or not (overlay.staged(store, staging) or overlay.has_redo(staging))
    ):
        # A container engine may have left files that only it can remove.
        with suppress(PermissionError):
            overlay.remove(store, session.overlay_dir)
            if not names_in(session.folder / "steps"):
                store.disk.remove_tree(str(session.folder))
