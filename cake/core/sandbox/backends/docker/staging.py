"""Overlays that the engine mounts, and what its root leaves in them."""

import os
import re
import stat
from pathlib import Path

from cake.core.changes.overlay import is_opaque
from cake.core.changes.roots import Layer
from cake.core.disk import Disk
from cake.core.entries import is_dir


def volume_options(layer: Layer, *above: Path) -> dict[str, str]:
    """`above` are read-only layers on top of the lower one."""
    # The engine takes any word between commas for a flag; the last slash keeps names from that.
    *lower, upper, work = (re.sub(r"[\\,:]", r"\\\g<0>", f"{each}/") for each in (*above, *layer))
    folders = f"lowerdir={':'.join(lower)},upperdir={upper},workdir={work}"
    options = f"{folders},userxattr,index=off,nosuid,nodev"
    return {"type": "overlay", "device": "overlay", "o": options}


def scratch_of(layer: Layer) -> Path:
    """The kernel makes this folder anew at each mount, for whoever mounts."""
    return layer.work / "work"


def replaced_in(layer: Layer, path: Path) -> bool:
    """Whether staged changes hide the host's `path`."""
    upper = str(layer.upper)
    with Disk() as disk:
        for name in path.relative_to(layer.lower).parts:
            if not (entry := disk.entry(upper := f"{upper}/{name}")):
                return False
            if not is_dir(entry) or is_opaque(disk, upper):
                return True
    return False


def reclaim(layer: Layer) -> None:
    """Give the user what the engine made as root, which a user namespace could not change."""
    scratch = scratch_of(layer)
    if not os.path.lexists(scratch) or scratch.lstat().st_uid == os.geteuid():
        return
    with Disk() as disk:
        spare, folders = f"{layer.work}/whiteout", [str(layer.upper)]
        for folder in folders:
            for name, entry in disk.listing(folder).items():
                if is_dir(entry):
                    folders.append(f"{folder}/{name}")
                elif entry.kind == stat.S_IFCHR:
                    disk.remove_tree(spare)
                    os.mknod(spare, stat.S_IFCHR)
                    # In one step, or a kill would bring the deleted file back.
                    disk.rename(spare, f"{folder}/{name}")
        disk.remove_tree(str(scratch))
