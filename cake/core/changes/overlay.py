"""Reads and edits an overlay's upper layers."""

import os
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from cake.core.changes.git.files import exceed_noise
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import Overlay
from cake.core.changes.store.snapshot import Snapshot, View
from cake.core.disk import Disk, is_absent
from cake.core.entries import Change, Entry, ancestors, is_dir, is_file, is_link, within
from cake.errors import CakeError
from cake.store.files import private_dir

UNDONE_MARK = "calls/undone"
_OPAQUE = "user.overlay.opaque"
_MERGED = ""
"""The `ref` of a pinned folder whose other files still come from the host."""


def prepare(overlay: Overlay) -> None:
    for layer in overlay.layers:
        private_dir(layer.work)
        if not layer.upper.is_dir():
            # The mounted folder takes its mode from the upper one.
            private_dir(layer.upper).chmod(stat.S_IMODE(layer.lower.stat().st_mode))


def staged(store: Store, overlay: Overlay) -> list[Change]:
    """Empty if all that the layers hold is git's housekeeping."""
    changes = []
    for (path, old, new), _ in _touched(store, overlay):
        new = None if is_whiteout(new) or (new and new.kind == stat.S_IFSOCK) else new
        with suppress(FileNotFoundError):  # A running command has removed it.
            if not store.same(old, new):
                changes.append(Change(path, old, new))
    return sorted(changes) if exceed_noise(store, overlay.roots, changes) else []


def rebased(store: Store, overlay: Overlay, base: Snapshot) -> Overlay:
    """Take in the user's edits so far, except on paths where the overlay hides them."""
    pins: dict[str, Entry | None] = {}
    packs: set[str] = set()
    for (path, old, new), hides in _touched(store, overlay):
        if (new is None and path not in overlay.pins) or (old and old.ref == path):
            continue
        if is_dir(old) and not hides:
            old = old._replace(ref=_MERGED)
        elif is_dir(old) and old.ref == _MERGED:
            old = None
        pins[path] = old
        if old and isinstance(old.ref, tuple):
            packs.add(old.ref[0])
        if hides and is_dir(old):
            packs |= overlay.base.packs | overlay.pinned_packs
    # A staged ref also stands on the packed value that the host had for it.
    then = View(store, overlay.base, overlay.pins)
    for git_dir in {overlay.roots.git_dir(path) for path in pins if "/refs/" in path} - {None}:
        path = f"{git_dir}/packed-refs"
        if (packed := then.entry(path)) is None or isinstance(packed.ref, tuple):
            pins[path] = packed
            packs.update(packed.ref[:1] if packed and isinstance(packed.ref, tuple) else ())
    return overlay._replace(base=base, pins=pins, pinned_packs=frozenset(packs))


def _touched(store: Store, overlay: Overlay) -> Iterator[tuple[Change, bool]]:
    """Each path that the upper layers hold or hide, and whether the host's folder is hidden."""
    disk, pins = store.disk, overlay.pins
    unseen: list[tuple[str, Entry | None, Entry | None, bool]] = [
        (str(lower), overlay.base.roots.get(str(lower)) or disk.entry(str(lower)), top, False)
        for lower, upper, _ in overlay.layers
        if (top := disk.entry(str(upper)))
    ]
    while unseen:
        path, base, new, hides = unseen.pop()
        old = pins.get(path, base)
        if not (old and old.ref == _MERGED and is_dir(old)):
            base = old
        try:
            hides = hides or not is_dir(new) or is_opaque(disk, str(new and new.ref))
            after = store.listing(new)
        except OSError as error:
            if is_absent(error):
                continue
            raise
        # The snapshot left this folder out, so the host as it is now stands in for it.
        if is_dir(base) and base.ref is None:
            base = disk.entry(path)
        before = store.listing(base)
        if is_dir(old) and is_dir(base):
            old = old._replace(ref=base.ref)
        yield Change(path, old, new), hides
        names = after.keys() | before.keys() if hides else after.keys()
        unseen += [(f"{path}/{name}", before.get(name), after.get(name), hides) for name in names]


def copy(source: Overlay, target: Overlay) -> None:
    with Disk() as reader, Disk() as writer:
        folders: list[tuple[str, int]] = []
        copied: dict[int, str] = {}
        pending = []
        for layer, twin in zip(source.layers, target.layers, strict=True):
            private_dir(twin.work)
            pending.append((str(layer.upper), str(twin.upper), reader.entry(str(layer.upper))))
        while pending:
            old, new, entry = pending.pop()
            if entry is None:
                continue
            name, fd = writer.at(new)
            if is_dir(entry):
                os.mkdir(name, 0o700, dir_fd=fd)
                set_opaque(writer, new, is_opaque(reader, old))
                folders.append((new, entry.mode))
                pending += [(f"{old}/{n}", f"{new}/{n}", e) for n, e in reader.listing(old).items()]
            elif is_link(entry):
                os.symlink(str(entry.ref), name, dir_fd=fd)
            elif not is_file(entry):
                os.mknod(name, entry.mode, dir_fd=fd)
                writer.chmod(new, entry.mode)
            elif entry.inode in copied:
                writer.link(copied[entry.inode], new)
            else:
                with reader.open(old) as file, writer.create(new) as twin_file:
                    shutil.copyfileobj(file, twin_file)
                os.utime(name, ns=(entry.mtime, entry.mtime), dir_fd=fd)
                writer.chmod(new, entry.mode)
                copied[entry.inode] = new
        for path, mode in reversed(folders):
            writer.chmod(path, mode)


def has_redo(overlay: Overlay) -> bool:
    """Whether calls were taken back, so that the overlay is worth keeping although it is empty."""
    return (overlay.folder / UNDONE_MARK).exists()


def remove(store: Store, folder: Path) -> None:
    # Without its record the rest is rubbish, so a kill cannot leave half an overlay.
    (folder / "record").unlink(missing_ok=True)
    store.disk.remove_tree(str(folder))


def unstage(
    store: Store, overlay: Overlay, paths: Collection[str], applied: Iterable[Change] | None = None
) -> None:
    """Let the host show through again at `paths`. Doing it twice is harmless."""
    disk, gone = store.disk, set(paths)
    pins = {p: e for p, e in overlay.pins.items() if gone.isdisjoint((p, *ancestors(p)))}
    hidden = {change.path: change.old for change, hides in _touched(store, overlay) if hides}
    for lower, upper, _ in overlay.layers:
        top = str(lower)
        for path in (path for path in paths if within(path, top)):
            for above in reversed([above for above in ancestors(path) if within(above, top)]):
                staged_folder = f"{upper}{above[len(top) :]}"
                # The folder's own deletion is still to be applied.
                if applied is not None and is_whiteout(disk.entry(staged_folder)):
                    pins[path] = None
                    break
                if above in hidden:
                    _hide_one_by_one(store, staged_folder, hidden.pop(above))
            else:
                disk.remove_tree(f"{upper}{path[len(top) :]}")
    prepare(overlay)
    pins |= {path: new._replace(ref=_MERGED) for path, _, new in applied or () if is_dir(new)}
    overlay._replace(pins=pins).save()


def refuse_replaced_parents(changes: list[Change], paths: Collection[str]) -> None:
    replaced = {c.path for c in changes if c.new and not is_dir(c.new)}
    chosen = set(paths)
    for path in paths:
        if chosen.isdisjoint(ancestors(path)):
            for folder in replaced.intersection(ancestors(path)):
                raise CakeError(f"a file has replaced the folder {folder}; name the whole folder")


def _hide_one_by_one(store: Store, upper: str, old: Entry | None) -> None:
    """Hide a host folder's files one by one instead of as a whole, which looks the same."""
    disk = store.disk
    entry = disk.entry(upper)
    if is_dir(old) and is_whiteout(entry):
        disk.unlink(upper)
        name, fd = disk.at(upper)
        os.mkdir(name, dir_fd=fd)
        disk.chmod(upper, old.mode)
    elif not is_dir(entry):
        return
    present = disk.listing(upper)
    for child in store.listing(old):
        if child not in present:
            name, fd = disk.writable_at(f"{upper}/{child}")
            os.mknod(name, stat.S_IFCHR, dir_fd=fd)
        elif is_dir(present[child]):
            set_opaque(disk, f"{upper}/{child}", True)
    set_opaque(disk, upper, False)


def is_whiteout(entry: Entry | None) -> bool:
    return entry is not None and entry.kind == stat.S_IFCHR


def is_opaque(disk: Disk, path: str) -> bool:
    with disk.reading_folder(path) as fd:
        return _OPAQUE in os.listxattr(fd) and os.getxattr(fd, _OPAQUE) == b"y"


def set_opaque(disk: Disk, path: str, opaque: bool) -> None:
    if opaque == is_opaque(disk, path):
        return
    disk.writable_at(f"{path}/.")
    with disk.reading_folder(path) as fd:
        if opaque:
            os.setxattr(fd, _OPAQUE, b"y")
        else:
            os.removexattr(fd, _OPAQUE)
