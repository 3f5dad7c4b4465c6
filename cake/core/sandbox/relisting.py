"""Takes a hidden path's name out of a read-only folder, by mounting the other entries one by one.

A writable folder cannot be shown so, since new files would have nowhere to go.
"""

import os
from contextlib import suppress
from pathlib import Path

from cake.core.sandbox.paths import inside
from cake.core.sandbox.policy import Policy

_MOST_ENTRIES = 200

Listings = dict[Path, dict[str, int]]
"""The names that are to show in each folder, with their inodes."""


def listings(policy: Policy) -> Listings:
    """Once this changes, the mounts that were made from it are out of date."""
    found: Listings = {}
    # The home changes all the time, and each change would cost a new worker.
    for folder in sorted({path.parent for path in policy.hide} - {policy.home, Path("/")}):
        shown = inside(folder, [*policy.readable, *policy.system])
        if shown and not inside(folder, [*policy.writable, policy.workspace]):
            with suppress(OSError), os.scandir(folder) as entries:
                names = {entry.name: entry.inode() for entry in entries}
                if len(names) <= _MOST_ENTRIES:
                    found[folder] = {
                        n: i for n, i in names.items() if folder / n not in policy.hide
                    }
    return found
