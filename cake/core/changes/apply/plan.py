"""Works out what making some changes to the host as it is now would do. It writes nothing."""

import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Literal, NamedTuple

from cake.core.changes.changeset import control_file_rules, database_files
from cake.core.changes.git.files import is_noise, ref_at
from cake.core.changes.git.plan import GitPlan, plan_git
from cake.core.changes.progress import Progress
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Packer, Store
from cake.core.changes.store.snapshot import View, compare
from cake.core.changes.store.writers import Holder, open_for_writing
from cake.core.changes.writes import carry_over, merged_file
from cake.core.control_files.rules import ControlFileRules
from cake.core.control_files.settings import SETTINGS_FILES
from cake.core.entries import Change, Entry, ancestors, basename, is_dir, is_file, parent, within
from cake.errors import CakeError
from cake.store.trust import COMMANDS, SERVERS, is_approved_as_it_stands

Reason = Literal["conflict", "built_on", "open", "no_room", "lost", "withheld"]
Work = Mapping[str, Sequence[Change]]
"""For each path, the changes to make to it, in order."""

_NEW_FOLDER = Entry(stat.S_IFDIR | 0o755, 0, 0, 0, 0, -1, -1, "")


class Plan(NamedTuple):
    effects: list[Change]
    """From what is there now to what will be, sorted, with all content in the store."""
    made: dict[str, int]
    """How many of its changes were made, for each path where some were not."""
    left: dict[str, Reason]
    merged: list[str]
    marked: list[str]
    """They hold both versions, between conflict markers."""
    set_aside: dict[str, str]
    """Where the version that had to make way went."""
    holders: dict[str, Holder]
    """The program that has each path open."""

    def left_for(self, reason: Reason) -> list[str]:
        return sorted(path for path, why in self.left.items() if why == reason)


def make_plan(
    store: Store,
    roots: Roots,
    work: Work,
    base: View,
    progress: Progress,
    *,
    trusted: Callable[[Change], bool] = lambda _: False,
    keep_both: bool = False,
    undoing: Sequence[tuple[Change, bool]] | None = None,
    known: Iterable[Change] = (),
) -> Plan:
    """`base` is the host that the changes start from; `trusted` lets a control file through.

    With `keep_both`, a file that is in the way is merged with markers or set aside. Repositories
    need more: for an undo, each write of the step and whether it is taken, and `known` changes
    that may hold pruned objects.
    """
    with Packer(store) as packer:
        planner = _Planner(store, roots, base, packer, keep_both)
        work = {**{change.path: [change] for change in _unlisted_files(store, work)}, **work}
        net = [Change(path, made[0].old, made[-1].new) for path, made in work.items()]
        rules = control_file_rules(store, roots, net)
        withheld = {c.path: c for c in net if rules.forbids(c) and not trusted(c)}
        if undoing is None:
            withheld |= _to_approved_files(roots, net)
            writes = [(change, True) for change in net if change.path not in withheld]
            git = plan_git(base, roots, writes, backwards=False, known=known)
        else:
            writes = [(c, is_taken and c.path not in withheld) for c, is_taken in undoing]
            git = plan_git(View(store, base.snapshot, {}), roots, writes, backwards=True)
        planner.adopt(git, work)
        for change in net:
            progress.advance()
            if change.path in git.decided:
                continue
            if planner.decide_settings(rules, work[change.path], trusted):
                continue
            if change.path not in withheld:
                planner.decide(work[change.path])
            elif not (change.is_folder or store.same(store.disk.entry(change.path), change.new)):
                planner.leave(change.path, "withheld")
        return planner.finish(work)


def _to_approved_files(roots: Roots, net: Sequence[Change]) -> dict[str, Change]:
    """They may have been staged before `cake trust` made these read-only."""
    found: dict[str, Change] = {}
    for part in (SERVERS, COMMANDS):
        changes = {c.path: c for c in net if within(c.path, f"{roots.workspace}/{part}")}
        if changes and is_approved_as_it_stands(Path(roots.workspace), part):
            found |= changes
    return found


def _unlisted_files(store: Store, work: Work) -> Iterator[Change]:
    """A folder that was not kept and is to go is listed now, so that it can be brought back."""
    for path, changes in work.items():
        old, new = changes[0].old, changes[-1].new
        if is_dir(old) and old.ref is None and not is_dir(new):
            live = store.disk.entry(path)
            if is_dir(live):
                yield from compare(store, [Change(path, live, new)])


class _Planner:
    def __init__(
        self, store: Store, roots: Roots, base: View, packer: Packer, keep_both: bool
    ) -> None:
        self._store, self._roots, self._packer = store, roots, packer
        self._base, self._keep_both = base, keep_both
        self._effects: dict[str, Change] = {}
        self._made: dict[str, int] = {}
        self._left: dict[str, Reason] = {}
        self._merged: set[str] = set()
        self._marked: set[str] = set()
        self._set_aside: dict[str, str] = {}

    def leave(self, path: str, reason: Reason) -> None:
        self._left[path], self._made[path] = reason, 0
        self._effects.pop(path, None)
        if aside := self._set_aside.pop(path, None):
            del self._effects[aside]

    def decide(self, changes: Sequence[Change]) -> None:
        store, path = self._store, changes[0].path
        current = entry = store.disk.entry(path)
        if store.same(current, changes[-1].new) and len(changes) == 1:
            return
        for made, change in enumerate(changes):
            outcome = self._after(change, entry)
            if isinstance(outcome, str):
                if store.same(current, changes[-1].new):
                    return
                self._left[path], self._made[path] = outcome, made
                break
            entry = outcome
        if entry is current or store.same(current, entry):
            return
        if is_file(current) and is_file(entry) and store.same_content(current, entry):
            entry = current._replace(mode=entry.mode)
        self._effects[path] = Change(path, current, entry)

    def decide_settings(
        self, rules: ControlFileRules, changes: Sequence[Change], trusted: Callable[[Change], bool]
    ) -> bool:
        """Git's settings change key by key, so the user's own stay. False for any other file."""
        path = changes[0].path
        if basename(path) not in SETTINGS_FILES:
            return False
        current = entry = self._store.disk.entry(path)
        for made, change in enumerate(changes):
            text = rules.merged_settings(change, entry, trusted=trusted(change))
            if text is None or entry is None:
                return False
            is_whole = text == rules.merged_settings(change, entry, trusted=True)
            entry = entry.holding(text)
            if not is_whole:
                self._left[path], self._made[path] = "withheld", made
                break
        if not self._store.same(current, entry):
            self._effects[path] = Change(path, current, entry)
        return True

    def _after(self, change: Change, current: Entry | None) -> Entry | Reason | None:
        store, (path, old, new) = self._store, change
        if store.same(current, new) or store.same(old, new):
            return current
        if new and not store.intact(new) and not store.same_content(current, new):
            return "lost"
        if store.same(current, old) or (is_dir(old) and not is_dir(new) and is_dir(current)):
            return new
        if (is_dir(current) and is_dir(new)) or (current is None and change.is_folder):
            return current
        if current is None and (is_dir(old) or self._keep_both):
            return new
        if new is None and is_noise(store, self._roots, Change(path, old, current)):
            return None
        if self._roots.is_control(path):
            return "conflict"
        if carried := carry_over(store, change, current):
            self._merged.add(path)
            return carried.new
        if not (self._keep_both and new and current):
            return "conflict"
        if both := merged_file(store, change, current, mark=True):
            self._marked.add(path)
            return both
        return self._make_way(path, current, new)

    def _make_way(self, path: str, current: Entry, new: Entry) -> Entry:
        """The newer version moves to a free name. A folder is too much to move, so it stays."""
        label = "redone" if is_dir(current) else "newer"
        names = (f"{path}.{label}{f'-{number}' if number else ''}" for number in count())
        aside = next(name for name in names if not self._store.disk.entry(name))
        stays, moves = (current, new) if is_dir(current) else (new, current)
        self._effects[aside] = Change(aside, None, moves)
        self._set_aside[path] = aside
        return stays

    def adopt(self, git: GitPlan, work: Work) -> None:
        self._effects |= git.effects
        stuck: dict[str, Reason] = dict.fromkeys(git.conflicts, "conflict")
        stuck |= dict.fromkeys(git.left, "built_on")
        stuck |= dict.fromkeys(git.lost, "lost")
        self._left |= stuck
        for top in stuck:
            # A later attempt needs every file that says where the ref was.
            git_dir, name = ref_at(self._roots, top)
            related = (f"{git_dir}/logs/{name}", f"{git_dir}/packed-refs") if name else ()
            self._made |= {path: 0 for path in work if within(path, top) or path in related}

    def finish(self, work: Work) -> Plan:
        holders = self._leave_open_files()
        self._keep_what_goes()
        self._keep_databases_whole(work)
        self._keep_folders_in_use()
        self._make_parents()
        effects = self._effects
        for folder in {folder for path in self._made for folder in ancestors(path)}:
            # It goes when what is in it does.
            if folder in work and folder not in effects and not work[folder][-1].new:
                self._made[folder] = 0
        return Plan(
            sorted(map(self._kept, effects.values())),
            self._made,
            self._left,
            sorted(self._merged & effects.keys()),
            sorted(self._marked & effects.keys()),
            self._set_aside,
            holders,
        )

    def _leave_open_files(self) -> dict[str, Holder]:
        """A program would go on writing to a file that nobody can find."""
        paths = [path for path in self._effects if not self._roots.git_dir(path)]
        open_files = open_for_writing({file for path in paths for file in database_files(path)})
        holders = {}
        for path in paths if open_files else ():
            if holder := next(filter(None, map(open_files.get, database_files(path))), None):
                self.leave(path, "open")
                holders[path] = holder
        return holders

    def _keep_what_goes(self) -> None:
        """Nothing is taken that could not be brought back."""
        for path, old, new in [*self._effects.values()]:
            kept = self._packer.keep(old)
            if is_file(kept) and kept.ref is None and not self._roots.git_dir(path):
                self.leave(path, "no_room")
            elif kept and old and new and old._replace(mode=new.mode) == new:
                self._effects[path] = Change(path, kept, kept._replace(mode=new.mode))
            elif path in self._effects:
                self._effects[path] = Change(path, kept, new)

    def _kept(self, effect: Change) -> Change:
        path, old, new = effect
        source = self._packer.keep(new)
        if is_file(new) and not (source and source.ref):
            raise CakeError(f"nothing was changed: {path} cannot be read, or the disk is too full")
        return Change(path, old, source)

    def _keep_databases_whole(self, work: Work) -> None:
        """A database beside a log from another moment is corrupt, so its files move together."""
        store = self._store
        for path in [*self._effects]:
            files = database_files(path)
            if path not in self._effects or not any(
                log in work or is_file(store.disk.entry(log)) for log in files[1:]
            ):
                continue
            reason = next((self._left[file] for file in files if file in self._left), None)
            if any(self._has_moved_on(file) for file in files if file not in work) or any(
                file in self._set_aside for file in files
            ):
                reason = reason or "conflict"
            for file in files:
                if reason and file in work:
                    self.leave(file, reason)

    def _has_moved_on(self, path: str) -> bool:
        now, then = self._store.disk.entry(path), self._base.entry(path)
        if path.endswith("-shm") or not any(side and side.size for side in (now, then)):
            return False
        return not self._store.same_content(now, then)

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
                    self.leave(path, "conflict")

    def _make_parents(self) -> None:
        """Make again what the user removed; never write through what they put in its place."""
        effects, sound = self._effects, set[str]()
        for path in sorted(path for path, _, new in effects.values() if new):
            missing = self._missing_folders(path, sound)
            if missing is None:
                self.leave(path, "conflict")
            else:
                effects |= {folder: Change(folder, None, _NEW_FOLDER) for folder in missing}
                sound.add(parent(path))

    def _missing_folders(self, path: str, sound: set[str]) -> list[str] | None:
        """None if something else stands where a folder is needed."""
        missing: list[str] = []
        for folder in ancestors(path):
            if folder in sound:
                break
            effect = self._effects.get(folder)
            entry = effect.new if effect else self._store.disk.entry(folder)
            if is_dir(entry):
                break
            if entry or not any(within(folder, root) for root in self._roots.paths):
                return None
            missing.append(folder)
        return missing
