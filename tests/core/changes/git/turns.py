"""Lets the run and the user take turns in a repository while one busy command runs."""

import time
import uuid

from cake.core.changes.git.authors import TICK_SECONDS, GitAuthors
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import ChangeHistory
from cake.core.changes.store.snapshot import View, compare
from cake.core.changes.store.steps import CallStep, PathWrite
from cake.core.entries import Change
from cake.core.sandbox.policy import writable_roots

COMMIT = "echo {0} > {0}; git add {0}; git commit -qm {0}"
PRUNE = "git reflog expire --expire=now --all; git gc -q --prune=now"


def run(script):
    return script, True


def user(script):
    return script, False


def commit(name):
    return COMMIT.format(name)


def during(rig, *turns, command="make"):
    """Records one step, in which only git's own log speaks. Returns git's files by author."""
    roots = Roots.of(rig.root, writable_roots(rig.project, rig.settings("bind")))
    history, marks = ChangeHistory.of(rig.project), rig.root.parent / f"marks-{uuid.uuid4()}"
    authors, writes = GitAuthors(roots, marks), []
    authors.begin(command)
    with history.lock, Store(history.folder) as store:
        first = last = history.snapshot(store, roots, None)
        for script, is_run in turns:
            rig.sh(f"export GIT_TRACE2_EVENT={marks if is_run else 0}; {script}")
            time.sleep(7 * TICK_SECONDS if len(turns) > 1 else 0)
            store.disk.close()
            earlier, last = last, history.snapshot(store, roots, None)
            plain = "run" if is_run else "other"
            batch = [
                PathWrite(change, "uncertain" if "/.git/" in change.path else plain)
                for change in _differences(store, earlier, last)
            ]
            writes += authors.attribute(View(store, earlier, {}), batch, command)
        session = history.session(str(uuid.uuid4()))
        step = session.new_step(command, roots, first, first)
        call = CallStep("call", "session", command, step.time, writes)
        step._replace(changes=_differences(store, first, last), calls=[call]).save()
        session.touch()
    found = {"run": set(), "uncertain": set(), "other": set()}
    for change, author in writes:
        if (inner := roots.in_git(change.path)) and not (change.is_folder and change.new):
            found[author].add(inner)
    return found


def _differences(store, before, after):
    tops = (Change(path, old, after.roots[path]) for path, old in before.roots.items())
    return sorted(compare(store, tops))


def state(rig, where="."):
    """What a person sees of a sound repository."""
    assert rig.sh(f"git -C {where} fsck --no-dangling --no-progress 2>&1 | sed /^notice/d") == ""
    return rig.sh(
        f"cd {where}; git for-each-ref --format='%(refname:short) %(subject)' --sort=refname;"
        "git stash list --format=%s; git status -sb"
    ).splitlines()
