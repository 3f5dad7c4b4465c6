"""Covers git's settings and hook folders with the session's own copies."""

import os

from . import kernel, mounts
from .wire import Fields


def protect_control_files(plan: Fields) -> None:
    """Makes each mount, again if the user replaced its path, which takes the mount away."""
    mounts.mount_read_only(plan["read_only"])
    for source, target in plan["copies"]:
        try:
            if not os.path.samestat(os.lstat(source), os.lstat(target)):
                kernel.bind(source, target, kernel.NO_SUID | kernel.NO_DEVICES, link=True)
        except OSError:
            mounts.mount_read_only([target])
