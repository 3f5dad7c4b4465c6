"""Plans branches and tags by their values, since `git gc` moves them from file to file."""

import os
import re
import stat
import time
from collections.abc import Collection

from cake.core.changes.git import files as gitfiles
from cake.core.changes.roots import Roots
from cake.core.changes.store.snapshot import EMPTY, View
from cake.core.entries import Change, Entry, is_dir


def is_ref(roots: Roots, path: str) -> bool:
    """Whether `reconcile` has the last word on this file."""
    name = gitfiles.ref_at(roots, path)[1]
    return name.startswith(("refs/", "packed-refs")) and not name.endswith(".lock")


def reconcile(
    roots: Roots, changes: Collection[Change], base: View, effects: dict[str, Change]
) -> list[str]:
    """Amend `effects` so that each ref ends as its one mover left it. Returns the conflicts."""
    live, conflicts = View(base.store, EMPTY, {}), []
    target = base.under({path: new for path, _, new in changes})
    planned = live.under({path: new for path, _, new in effects.values()})
    for git_dir, names in gitfiles.refs_in(roots, changes).items():
        values = [gitfiles.Refs(view, git_dir) for view in (base, target, live, planned)]
        dropped = []
        for name in names | values[0].repacked_in(values[1]):
            if not is_ref(roots, path := f"{git_dir}/{name}"):
                continue
            old, new, now, result = (refs[name] for refs in values)
            wanted = now if old == new else new
            if now not in (old, wanted):
                conflicts.append(path)
            elif result == wanted:
                continue
            elif not wanted and name in values[3].packed:
                dropped.append(name)
            elif is_dir(current := live.entry(path)):
                conflicts.append(path)
            elif gitfiles.is_object_id(wanted):
                file = Entry(stat.S_IFREG | 0o644, 0, time.time_ns(), 0, 0, -1, -1, None)
                effects[path] = Change(path, current, file.holding(f"{wanted}\n".encode()))
        # Even unchanged it is an effect, or taking this back would misread a ref without a file.
        path = f"{git_dir}/packed-refs"
        packed = planned.entry(path)
        if packed and dropped:
            either = b"|".join(re.escape(os.fsencode(name)) for name in dropped)
            text = planned.read(path, gitfiles.MAX_PACKED_REFS_BYTES)
            packed = packed.holding(re.sub(rb"(?m)^\w+ (%s)\n(\^.*\n)?" % either, b"", text))
        if is_dir(planned.entry(git_dir)):
            effects[path] = Change(path, live.entry(path), packed)
    return conflicts
