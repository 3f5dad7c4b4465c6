"""Carries out a plan so that a kill or a full disk leaves it all done or not done at all.

New content is first written beside its place under spare names, which needs space and is undone by
removing them. One rename of the journal then commits. What follows only renames, removes and makes
folders, and can be repeated from the start. The exception is a file with several names, which is
rewritten in place, in the space that its spare held for it.
"""

import errno
import os
import stat
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from cake.core.changes import overlay
from cake.core.changes.progress import Progress
from cake.core.changes.results import Note, Recovery, Revision, note
from cake.core.changes.store import place
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import ChangeHistory, Overlay
from cake.core.changes.store.packs import LINK_PREFIX
from cake.core.changes.store.records import (
    Damaged,
    journal_names,
    journal_path,
    names_in,
    read_record,
    write_record,
)
from cake.core.changes.store.steps import Step
from cake.core.disk import Disk
from cake.core.entries import (
    Change,
    Entry,
    ancestors,
    dump_changes,
    is_dir,
    is_file,
    is_link,
    load_changes,
    parent,
)
from cake.errors import CakeError, describe, explained


def recover_all() -> list[Recovery | CakeError | OSError]:
    """Finish or roll back the interrupted revision of each project that has one."""
    outcomes: list[Recovery | CakeError | OSError] = []
    for key in {name.partition(".")[0] for name in journal_names()}:
        history = ChangeHistory(key)
        # If the lock is taken, the journal's owner is still at work. If the project has moved, the
        # journal waits until a command in the new place has rewritten its paths.
        if not place.has_left(history.folder) and history.lock.acquire():
            try:
                outcomes += filter(None, [Transaction(history).recover()])
            except (CakeError, OSError) as error:
                outcomes.append(error)
            finally:
                history.lock.release()
    return outcomes


class Transaction:
    """The caller holds the project's lock."""

    def __init__(self, history: ChangeHistory) -> None:
        self._history = history
        self._open = journal_path(history.folder, "open")
        self._committed = journal_path(history.folder, "committed")

    def run(
        self,
        action: Revision,
        effects: list[Change],
        step: Step,
        progress: Progress,
        unstage: tuple[Overlay, list[str] | None] | None = None,
    ) -> list[Note]:
        """Change the host, save `step`, and unstage some paths or, with None, the whole overlay."""
        with Store(self._history.folder) as store:
            journal: dict[str, Any] = {
                "action": action,
                "workspace": step.roots.workspace,
                "effects": dump_changes(effects),
                "spares": _spare_names(effects),
                # What is staged never reached the file's other names, and must not now.
                "in_place": set() if unstage else _hard_linked(store, effects),
                "modes": _final_modes(store.disk, effects),
                "step": (str(step.file), step.dump()),
                "unstage": unstage and (str(unstage[0].folder), unstage[1]),
            }
            try:
                with explained(f"{action}, so nothing was changed"):
                    self._history.flush(step.packs)
                    write_record(self._open, journal)
                    _write_spares(store, effects, journal["spares"], journal["in_place"], progress)
                    self._open.rename(self._committed)
            finally:
                if not self._committed.exists():
                    self._roll_back(store.disk, journal)
        return self._finish(journal)

    def recover(self) -> Recovery | None:
        if journal := _read_journal(self._open):
            with Disk() as disk:
                self._roll_back(disk, journal)
            return Recovery(journal["action"], journal["workspace"], finished=False)
        if journal := _read_journal(self._committed):
            notes = self._finish(journal)
            return Recovery(journal["action"], journal["workspace"], finished=True, notes=notes)
        return None

    def _roll_back(self, disk: Disk, journal: dict[str, Any]) -> None:
        for spare in journal["spares"].values():
            if disk.entry(spare):
                disk.unlink(spare)
        for path, (before, _) in sorted(journal["modes"].items(), reverse=True):
            if before is not None:
                with suppress(OSError):
                    disk.chmod(path, before)
        self._open.unlink(missing_ok=True)

    def _finish(self, journal: dict[str, Any]) -> list[Note]:
        try:
            with Store(self._history.folder) as store:
                effects = load_changes(journal["effects"])
                spares, in_place = journal["spares"], journal.get("in_place", ())
                notes = _switch(store.disk, [e for e in effects if e.path not in in_place], spares)
                for path, old, new in effects:
                    if old and new and path in in_place:
                        notes += _rewrite(store, path, old, new, spares[path])
                for path, (_, after) in sorted(journal["modes"].items(), reverse=True):
                    if after is not None and is_dir(store.disk.entry(path)):
                        store.disk.chmod(path, after)
                write_record(Path(journal["step"][0]), journal["step"][1])
                if journal["unstage"]:
                    folder, paths = journal["unstage"]
                    if paths is None:
                        overlay.remove(store, Path(folder))
                    elif staging := Overlay.load(Path(folder)):
                        overlay.unstage(store, staging, paths, effects)
            self._committed.unlink()
        except OSError as error:
            raise CakeError(
                f"the {journal['action']} in {journal['workspace']} stopped half way: "
                f"{describe(error)}. Mend that, and the next cake command finishes it"
            ) from error
        return notes


def _read_journal(path: Path) -> dict[str, Any] | None:
    try:
        return read_record(path)
    except Damaged as damage:
        # Said once, since it would otherwise stop every later undo.
        path.unlink()
        raise CakeError(
            f"{damage}. An interrupted undo or apply may be half done: run it again, and remove "
            "the files named .cake-* that it left in the project"
        ) from damage


def _new_folders(effects: list[Change]) -> set[str]:
    return {path for path, old, new in effects if is_dir(new) and not is_dir(old)}


def _spare_names(effects: list[Change]) -> dict[str, str]:
    """For each new file, a name in the nearest folder that exists already."""
    token = os.urandom(4).hex()
    made = _new_folders(effects)
    return {
        path: f"{next(a for a in ancestors(path) if a not in made)}/.cake-{token}-{index}"
        for index, (path, old, new) in enumerate(effects)
        if new and not is_dir(new) and not _is_chmod(old, new)
    }


def _hard_linked(store: Store, effects: list[Change]) -> set[str]:
    """The files with several names that were changed in place, and so under each name."""
    # A link that format 1 made is a copy, and must keep its content.
    links = (name for name in names_in(store.folder) if name.startswith(LINK_PREFIX))
    copies = Counter(os.lstat(store.folder / name).st_ino for name in links)
    shared = set()
    for path, old, new in effects:
        # Merged content has no inode.
        if (
            is_file(old)
            and is_file(new)
            and new.inode in (0, old.inode)
            and not _is_chmod(old, new)
        ):
            # One that cannot be written, such as a running program, is replaced instead.
            with suppress(OSError):
                name, fd = store.disk.at(path)
                if os.lstat(name, dir_fd=fd).st_nlink - copies[old.inode] > 1:
                    store.disk.open(path, os.O_WRONLY).close()
                    shared.add(path)
    return shared


def _is_chmod(old: Entry | None, new: Entry) -> bool:
    return is_file(old) and old._replace(mode=new.mode) == new


def _final_modes(disk: Disk, effects: list[Change]) -> dict[str, tuple[int | None, int | None]]:
    """Modes before and after, for new folders and for closed ones that must be opened."""
    modes: dict[str, tuple[int | None, int | None]] = {}
    seen = set()
    for change in effects:
        for folder in ancestors(change.path):
            if folder in seen:
                break
            seen.add(folder)
            entry = disk.entry(folder)
            if is_dir(entry) and entry.uid == os.geteuid() and ~entry.mode & stat.S_IRWXU:
                modes[folder] = entry.mode, entry.mode
    for path, old, new in effects:
        if is_dir(old) or is_dir(new):
            before, after = (side.mode if is_dir(side) else None for side in (old, new))
            modes[path] = before, after
    return modes


def _write_spares(
    store: Store,
    effects: list[Change],
    spares: dict[str, str],
    in_place: set[str],
    progress: Progress,
) -> None:
    disk = store.disk
    written = {parent(path) for path, old, new in effects if not (is_dir(old) and is_dir(new))}
    for folder in written - _new_folders(effects):
        if not os.access(".", os.W_OK, dir_fd=disk.writable_at(f"{folder}/.")[1]):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), folder)
    # A name that comes back joins the file that it was a name of.
    twins = {new.stamp: path for path, _, new in effects if new and path in in_place}
    for path, old, new in effects:
        if new is None or path not in spares:
            continue
        progress.advance()
        spare = spares[path]
        name, fd = disk.writable_at(spare)
        if is_link(new):
            os.symlink(str(new.ref), name, dir_fd=fd)
        elif not is_file(new):
            os.mkfifo(name, dir_fd=fd)
        elif path not in in_place and new.inode and _linked(disk, twins.get(new.stamp), spare):
            continue
        else:
            with disk.create(spare) as file:
                store.write_to(new, file.fileno())
            twins.setdefault(new.stamp, spare)
        _set_owner(disk, spare, new)
        if not is_link(new):
            disk.chmod(spare, new.mode)
        # A replaced file gets the time of now, or build tools would miss the change.
        if old is None:
            name, fd = disk.at(spare)
            os.utime(name, ns=(new.mtime, new.mtime), dir_fd=fd, follow_symlinks=False)


def _linked(disk: Disk, source: str | None, target: str) -> bool:
    if source:
        with suppress(OSError):
            disk.link(source, target)
            return True
    return False


def _set_owner(disk: Disk, path: str, entry: Entry) -> None:
    name, fd = disk.at(path)
    # Only root may give a file away, and only members may choose its group.
    with suppress(OSError):
        os.chown(name, entry.uid, entry.gid, dir_fd=fd, follow_symlinks=False)


def _switch(disk: Disk, effects: list[Change], spares: dict[str, str]) -> list[Note]:
    """Anything that the user changed since the plan was made stays."""
    notes = []
    for path, old, new in reversed(effects):
        if old is None or (new and is_dir(old) == is_dir(new)):
            continue
        current = disk.entry(path)
        if is_dir(current) and is_dir(old):
            if not disk.listing(path):
                disk.rmdir(path)
        elif current and current.stamp == old.stamp:
            disk.unlink(path)
    for path, old, new in effects:
        if new is None or (path in spares and not disk.entry(spares[path])):
            continue
        current = disk.entry(path)
        free = is_dir(disk.entry(parent(path))) and (
            current is None or (old is not None and not is_dir(old) and current.stamp == old.stamp)
        )
        if path in spares and free:
            disk.rename(spares[path], path)
        elif path in spares:
            notes.append(note("changed_meanwhile", path, spares[path]))
        elif free and is_dir(new):
            name, fd = disk.writable_at(path)
            os.mkdir(name, 0o700, dir_fd=fd)
            _set_owner(disk, path, new)
        elif free and current:
            disk.chmod(path, new.mode)
    return notes


def _rewrite(store: Store, path: str, old: Entry, new: Entry, spare: str) -> list[Note]:
    """Write into the file itself. The spare is renamed to say that this has begun."""
    disk, begun = store.disk, f"{spare}-begun"
    current = disk.entry(path)
    if disk.entry(spare):
        if current and current.stamp == old.stamp:
            disk.rename(spare, begun)
        elif store.same(current, new):
            # It was written under another of its names.
            disk.unlink(spare)
        else:
            return [note("changed_meanwhile", path, spare)]
    if not disk.entry(begun):
        return []
    # Emptying the spare makes room for the write.
    with disk.open(begun, os.O_WRONLY | os.O_TRUNC) as file:
        if not (is_file(current) and _is_between(store, current, old, new)):
            store.write_to(new, file.fileno())
            return [note("changed_meanwhile", path, begun)]
    with disk.open(path, os.O_WRONLY | os.O_TRUNC) as file:
        store.write_to(new, file.fileno())
        os.fsync(file.fileno())
        if os.fstat(file.fileno()).st_mode != new.mode:
            disk.chmod(path, new.mode)
    disk.unlink(begun)
    return []


def _is_between(store: Store, current: Entry, old: Entry, new: Entry) -> bool:
    """Whether it is still the same file, as it was or with the start of what it is to hold."""
    if current.inode != old.inode:
        return False
    if (current.size, current.mtime) == (old.size, old.mtime):
        return True
    with store.disk.open(str(current.ref)) as file:
        starts = all(chunk.startswith(file.read(len(chunk))) for chunk in store.chunks(new))
        return starts and not file.read(1)
