"""Works out what applying a change set to the host as it is now would do. It writes nothing."""

import stat
from collections.abc import Callable, Iterable
from typing import NamedTuple

from cake.core.changes import lines
from cake.core.changes.changeset import control_file_rules
from cake.core.changes.git import merge as gitmerge
from cake.core.changes.git.files import is_noise, is_object
from cake.core.changes.progress import Progress
from cake.core.changes.results import Conflict
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Packer, Store
from cake.core.changes.store.snapshot import View, compare
from cake.core.entries import Change, Entry, is_dir, is_file, parent, within
from cake.errors import CakeError

_NEW_FOLDER = Entry(stat.S_IFDIR | 0o755, 0, 0, 0, 0, -1, -1, "")


class Plan(NamedTuple):
    effects: list[Change]
    """From what is there now to what will be, sorted, with all content in the store."""
    merged: list[str]
    withheld: list[str]
    """Control files, which stay as they are."""
    lost: list[str]
    """Their content was not kept."""


def make_plan(
    store: Store,
    roots: Roots,
    changes: Iterable[Change],
    base: View,
    trusted: Callable[[Change], bool],
    progress: Progress,
) -> Plan:
    """`base` is the host that the changes start from; `trusted` lets a control file through."""
    with Packer(store) as packer:
        planner = _Planner(store, roots, base, packer)
        changes = list(_with_unlisted_files(store, changes))
        rules = control_file_rules(store, roots, changes)
        for change in changes:
            progress.advance()
            if not rules.forbids(change) or trusted(change):
                planner.decide(change)
            elif not change.is_folder:
                planner.withheld.append(change.path)
        return planner.finish()


def _with_unlisted_files(store: Store, changes: Iterable[Change]) -> Iterable[Change]:
    """A left-out folder that is to go is listed now, so that it can be brought back."""
    for change in changes:
        if is_dir(change.old) and change.old.ref is None and not is_dir(change.new):
            live = store.disk.entry(change.path)
            if is_dir(live):
                yield from compare(store, [change._replace(old=live)])
                continue
        yield change


class _Planner:
    def __init__(self, store: Store, roots: Roots, base: View, packer: Packer) -> None:
        self.withheld: list[str] = []
        self._store, self._roots, self._packer = store, roots, packer
        self._base = base
        self._changes: list[Change] = []
        self._user = gitmerge.UserActivity(store, roots, base)
        self._effects: dict[str, Change] = {}
        self._merged: list[str] = []
        self._lost: list[str] = []
        self._conflicts: list[str] = []

    def decide(self, change: Change) -> None:
        store, (path, old, new) = self._store, change
        current, inner = store.disk.entry(path), self._roots.in_git(path)
        self._changes.append(change)
        if store.same(current, new) or (inner and self._git_keeps(inner, change)):
            return
        if new and not store.intact(new) and not store.same_content(current, new):
            self._lost.append(path)
        elif (
            current
            and is_file(new)
            and store.same(current, old)
            and store.same_content(current, new)
        ):
            self._effects[path] = Change(path, current, current._replace(mode=new.mode))
        elif store.same(current, old) or (is_dir(current) and is_dir(old) and not is_dir(new)):
            self._effects[path] = Change(path, current, new)
        elif is_dir(current) and is_dir(new):
            return
        elif current is None and is_dir(old) and new and not is_dir(new):
            self._effects[path] = Change(path, None, new)
        elif new is None and is_noise(store, self._roots, Change(path, old, current)):
            self._effects[path] = Change(path, current, None)
        elif both := merged(store, self._roots, change, current):
            self._effects[path] = Change(path, current, both)
            if not inner:
                self._merged.append(path)
        elif not (
            (inner and (gitmerge.is_dispensable(inner) or gitmerge.is_ref(self._roots, path)))
            or (current is None and change.is_folder)
        ):
            self._conflicts.append(path)

    def finish(self) -> Plan:
        self._conflicts += gitmerge.reconcile_refs(
            self._roots, self._changes, self._base, self._effects
        )
        self._keep_folders_in_use()
        self._make_parents()
        if self._conflicts:
            raise Conflict(sorted({self._roots.shown(path) for path in self._conflicts}))
        effects = sorted(map(self._kept, self._effects.values()))
        return Plan(effects, self._merged, sorted(self.withheld), self._lost)

    def _kept(self, effect: Change) -> Change:
        path, old, new = effect
        kept = self._packer.keep(old)
        if kept and old and new and old._replace(mode=new.mode) == new:
            return Change(path, kept, kept._replace(mode=new.mode))
        source = self._packer.keep(new)
        if is_file(new) and not (source and source.ref):
            raise CakeError(f"nothing was changed: {path} cannot be read, or the disk is too full")
        return Change(path, kept, source)

    def _git_keeps(self, inner: str, change: Change) -> bool:
        # A lock that a running git held at the time would stop every later one.
        if change.new or not change.old:
            return inner.endswith(".lock") or self._store.same(change.old, change.new)
        git_dir = change.path[: -len(inner) - 1]
        return is_object(inner) and self._user.may_need_objects(git_dir)

    def _keep_folders_in_use(self) -> None:
        """A folder that is to go stays if the user has put something in it."""
        effects = self._effects
        for path in sorted(effects, reverse=True):
            _, current, new = effects[path]
            if not is_dir(current) or is_dir(new):
                continue
            children = (effects.get(f"{path}/{name}") for name in self._store.disk.listing(path))
            if any(child is None or child.new for child in children):
                del effects[path]
                if new:
                    self._conflicts.append(path)

    def _make_parents(self) -> None:
        """Make again what the user removed; never write through what they put in its place."""
        effects, sound = self._effects, set()
        pending = [path for path, _, new in effects.values() if new]
        while pending:
            folder = parent(path := pending.pop())
            if folder in sound:
                continue
            entry = effects[folder].new if folder in effects else self._store.disk.entry(folder)
            if is_dir(entry):
                sound.add(folder)
            elif entry is None and any(within(folder, root) for root in self._roots.paths):
                effects[folder] = Change(folder, None, _NEW_FOLDER)
                pending.append(folder)
            else:
                self._conflicts.append(path)


def merged(store: Store, roots: Roots, change: Change, current: Entry | None) -> Entry | None:
    """None for a conflict."""
    path, old, new = change
    if not (is_file(current) and is_file(new)):
        return None
    if inner := roots.in_git(path):
        content = gitmerge.merge(store, inner, change, current)
        return None if content is None else current.holding(content)
    if not is_file(old) or roots.is_control(path):
        return None
    if len({old.mode, current.mode, new.mode}) == 3:
        return None
    mode = current.mode if new.mode == old.mode else new.mode
    if store.same_content(old, current):
        return new._replace(mode=mode)
    if store.same_content(old, new) or store.same_content(current, new):
        return current._replace(mode=mode)
    texts = [store.read(side, lines.MAX_TEXT_BYTES) for side in (old, current, new)]
    if not all(map(lines.is_text, texts)):
        return None
    content = lines.merge(*(text or b"" for text in texts))
    return None if content is None else current._replace(mode=mode).holding(content)
