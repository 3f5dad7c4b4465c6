"""Plans the part of an undo, redo or apply that lies in git directories. It writes nothing."""

import hashlib
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from cake.core.changes.git import files as gitfiles
from cake.core.changes.git import index as gitindex
from cake.core.changes.git import objects, reflog
from cake.core.changes.git.files import FileKind, Refs, is_object_id, kind_of, new_file
from cake.core.changes.git.refs import RefPlan
from cake.core.changes.git.scratch import ask_git, scratch_repository
from cake.core.changes.git.timeline import Timeline, Writes
from cake.core.changes.roots import Roots
from cake.core.changes.store.snapshot import View, compare
from cake.core.entries import Change, Entry, basename, is_dir, is_file, parent, within

_NAMES_OBJECTS = re.compile(r".*(_HEAD|_AUTOSTASH|/orig-head|/onto|/autostash|/head|/stopped-sha)")


class GitPlan(NamedTuple):
    effects: dict[str, Change]
    """From what is there now to what will be."""
    decided: set[str]
    """Every other path is to be treated as a plain file."""
    conflicts: list[str]
    """Going forwards, what someone else has changed too."""
    left: list[str]
    """Going backwards, what stays since someone else has built on it."""
    lost: list[str]
    """Repositories that stay as they are, since objects that they would need are gone."""


def plan_git(
    base: View, roots: Roots, writes: Writes, *, backwards: bool, known: Iterable[Change] = ()
) -> GitPlan:
    """`base` is the host before `writes`. Pruned objects are also looked for in `known`."""
    plan = GitPlan({}, set(), [], [], [])
    inside = [write for write in writes if roots.git_dir(write[0].path)]
    first = base.with_on_top({change.path: change.old for change, _ in reversed(inside)})
    heads = {change.path for change, _ in inside if is_file(change.old) or is_file(change.new)}
    finder = gitfiles.RepositoryFinder(roots, lambda p: p in heads or is_file(first.entry(p)))
    grouped: dict[str, list[tuple[Change, bool]]] = {}
    for write in inside:
        grouped.setdefault(finder.git_dir(write[0].path), []).append(write)
    repositories = [
        _Repository(Timeline(git_dir, first, group, backwards), roots)
        for git_dir, group in sorted(grouped.items())
        if any(is_chosen for _, is_chosen in group)
    ]
    going = {folder for repository in repositories for folder in repository.going}
    used = {folder for repository in repositories for folder in repository.used(going)}
    # A submodule or a worktree cannot do without the repository around it.
    staying = {one for one in going if any(within(one, f) or within(f, one) for f in used)}
    known = list(known)
    for repository in repositories:
        repository.add_to(plan, staying, known)
    for change, _ in writes:
        if staying and basename(change.path) == ".git" and not change.is_folder:
            live = repositories[0].timeline.live
            if gitfiles.git_dir_of(live, parent(change.path)) in staying:
                plan.decided.add(change.path)
    return plan


class _Repository:
    """A git directory with the folders of its worktrees, but without its submodules."""

    def __init__(self, timeline: Timeline, roots: Roots) -> None:
        self.timeline, self._roots = timeline, roots
        self._store, self._git_dir, self._live = timeline.store, timeline.git_dir, timeline.live
        self._refs = RefPlan(timeline)
        self._files: dict[str, Entry | None] = {}
        self._context: set[str] = set()
        """Effects even if unchanged, or taking the effects back would misread the refs."""
        self._kept: list[str] = []
        self._needed: set[str] = set()
        self._may_need_any = False
        self.going: set[str] = set()
        self._coming: set[str] = set()
        for path, changes in timeline.changes.items():
            if gitfiles.is_head(timeline.inner(path)):
                folder = parent(path)
                core = f"{folder}/{'objects' if folder == self._git_dir else 'commondir'}"
                if changes[-1].new is None and not timeline.target.entry(core):
                    self.going.add(folder)
                elif changes[-1].new and changes[0].old is None and not self._live.entry(core):
                    self._coming.add(folder)

    def used(self, going: set[str]) -> list[str]:
        """Those of its folders that are to go, but hold something of someone else's."""
        return [folder for folder in self.going if self._is_used(folder, going)]

    def add_to(self, plan: GitPlan, staying: set[str], known: list[Change]) -> None:
        timeline, git_dir = self.timeline, self._git_dir
        whole = self.going | self._coming
        for folder in self._coming:
            self._bring_back(folder)
        for folder in self.going - staying:
            self._files |= dict.fromkeys(change.path for change in self._contents(folder))
        self._kept += self.going & staying
        plan.decided.update(p for p in timeline.changes if any(within(p, f) for f in self.going))
        plan.decided.update(self.going & staying)
        if git_dir not in whole and not is_dir(self._live.entry(git_dir)):
            plan.decided.update(timeline.changes)
            self._kept += [] if timeline.backwards else [git_dir]
        elif git_dir not in whole:
            paths = [p for p in timeline.changes if not any(within(p, f) for f in whole)]
            plan.decided.update(self._revise(paths, staying))
            if not self._supply_objects(known):
                plan.decided.update(timeline.changes)
                plan.lost.append(git_dir)
                return
        (plan.left if timeline.backwards else plan.conflicts).extend(sorted(self._kept))
        for path, entry in self._files.items():
            current = self._live.entry(path)
            if not self._store.same(current, entry) or path in self._context:
                plan.effects[path] = Change(path, current, entry)
                plan.decided.add(path)

    def _revise(self, paths: list[str], staying: set[str]) -> set[str]:
        """Returns the paths that it has dealt with."""
        timeline, git_dir, refs = self.timeline, self._git_dir, self._refs
        kinds: dict[FileKind, list[str]] = {}
        for path in paths:
            kind = kind_of(timeline.inner(path))
            if kind == "objects" or not all(change.is_folder for change in timeline.changes[path]):
                kinds.setdefault(kind, []).append(path)
        for name in list(refs.wanted):
            if any(within(f"{git_dir}/{name}", folder) for folder in self.going | self._coming):
                del refs.wanted[name]
                refs.blocked.discard(name)
        folders = gitfiles.worktree_folders(self._store, git_dir) - (self.going - staying)
        heads = sorted(timeline.inner(f"{folder}/HEAD") for folder in folders)
        refs.respect_checkouts(heads)
        self._kept += [f"{git_dir}/{name}" for name in refs.blocked]
        if kinds.keys() & {"ref", "log"}:
            self._files |= refs.files(kinds.get("ref", ())) | self._logs(kinds.get("log", []))
            moved = [name for name, value in refs.wanted.items() if value != refs.now[name]]
            self._needed.update(refs[name] for name in moved)
            self._context = {f"{git_dir}/{name}" for name in (*moved, *heads, "packed-refs")}
            self._files = {path: self._live.entry(path) for path in self._context} | self._files
        has_own_refs = self._revise_reftable(kinds.get("reftable", []))
        for path in kinds.get("index", ()):
            if has_own_refs:
                self._revise_index(path)
        for path in kinds.get("scratch", ()):
            self._files[path] = timeline.outcome(path)
        for path in kinds.get("objects", ()):
            self._files[path] = objects.planned_file(timeline, path)
        pending = [Change(path, None, entry) for path, entry in self._files.items()]
        for path in kinds.get("shallow", ()):
            self._files[path] = objects.planned_shallow(timeline, path, pending)
        plain = {*kinds.pop("other", ())}
        for path in kinds.get("progress", ()):
            # A merge or a rebase belongs to the commit that it started from.
            if has_own_refs and len(set(self._commits(path))) == 1:
                plain.add(path)
                if _NAMES_OBJECTS.fullmatch(path):
                    text = self._store.read(timeline.changes[path][-1].new, 4096) or b""
                    self._needed.update(os.fsdecode(text).split())
        # An empty folder alone would pass for a rebase in progress.
        idle = {parent(path) for path in kinds.get("progress", ()) if path not in plain}
        return {path for found in kinds.values() for path in found} - plain | idle - folders

    def _logs(self, paths: list[str]) -> dict[str, Entry | None]:
        files = self._refs.logs(paths)
        for path, entry in files.items():
            sides = entry, self._live.entry(path)
            new, now = (reflog.read(self._store, side) for side in sides)
            self._needed.update(os.fsdecode(one) for line in {*new} - {*now} for one in line[:2])
        return files

    def _revise_reftable(self, paths: list[str]) -> bool:
        """Tables are not read, so they change all together or not at all. False for the latter."""
        timeline, store = self.timeline, self._store
        outcomes = {path: timeline.outcome(path) for path in paths}
        lists = {f"{parent(path)}/tables.list" for path in paths}
        if not (
            lists <= outcomes.keys()
            and all(store.same(outcomes[path], timeline.changes[path][-1].new) for path in paths)
            and all(self._has_tables(path, outcomes) for path in lists)
        ):
            self._kept += map(parent, lists)
            return False
        self._files |= outcomes
        self._may_need_any |= bool(paths)
        return True

    def _has_tables(self, path: str, outcomes: dict[str, Entry | None]) -> bool:
        planned = self._live.with_on_top(outcomes)
        names = os.fsdecode(planned.read(path)).split()
        return all("/" not in name and planned.entry(f"{parent(path)}/{name}") for name in names)

    def _revise_index(self, path: str) -> None:
        store, changes = self._store, self.timeline.changes.get(path, ())
        entry = current = self._live.entry(path)
        committed = self._committed_since(path)
        for _, old, new in changes:
            if store.same(entry, old) and not committed and (new is None or store.intact(new)):
                entry = new
                continue
            sides = [self._index(side) for side in (old, entry, new)]
            content, is_clean = gitindex.merge(*sides, committed=committed)
            if content is None or not (is_clean or self.timeline.backwards):
                self._kept.append(path)
                break
            if content is not sides[1]:
                entry = new if content is sides[2] else new_file(content, entry)
        self._files[path] = entry
        if entry is not current:
            self._need_staged(entry, current)

    def _need_staged(self, entry: Entry | None, current: Entry | None) -> None:
        named = gitindex.objects_in(self._index(entry))
        self._may_need_any |= named is None
        self._needed |= (named or set()) - (gitindex.objects_in(self._index(current)) or set())

    def _index(self, entry: Entry | None) -> bytes | None:
        return self._store.read(entry, gitindex.MAX_INDEX_BYTES)

    def _commits(self, path: str) -> tuple[str, str]:
        """What an undo expects to be checked out in this file's worktree, and what will be."""
        head = gitfiles.head_for(self.timeline.inner(path))
        result = gitfiles.commit_of(self._refs, head)
        if not self.timeline.backwards:
            return result, result
        return gitfiles.commit_of(Refs(self.timeline.before, self._git_dir), head), result

    def _committed_since(self, index: str) -> dict[bytes, bytes]:
        """The object, or zeros, for each path that is changed by commits that stay."""
        expected, result = self._commits(index)
        if expected == result or not is_object_id(result):
            return {}
        if not is_object_id(expected):
            expected = hashlib.new(gitfiles.algorithm_of(result), b"tree 0\0").hexdigest()
        with scratch_repository(self._store, self._git_dir, len(result)) as scratch:
            output = ask_git(scratch, ["diff-tree", "-r", "-z", expected, result]) or b""
        fields = output.split(b"\0")
        rows = zip(fields[::2], fields[1::2], strict=False)
        return {name: bytes.fromhex(row.split()[3].decode()) for row, name in rows}

    def _supply_objects(self, known: list[Change]) -> bool:
        """Bring back what was pruned, if any of it is needed. False if that cannot be done."""
        timeline, path = self.timeline, f"{self._git_dir}/shallow"
        shallow = objects.shallow_commits(timeline, self._files.get(path, self._live.entry(path)))
        ids = {one for one in self._needed if is_object_id(one) and one.strip("0")}
        if not self._may_need_any and objects.are_whole(timeline, ids, shallow):
            return True
        pruned = objects.pruned_files(timeline, known)
        intact = {path: entry for path, entry in pruned.items() if self._store.intact(entry)}
        self._files |= intact
        pending = (Change(path, None, entry) for path, entry in intact.items())
        return len(intact) == len(pruned) or objects.are_whole(timeline, ids, shallow, pending)

    def _bring_back(self, folder: str) -> None:
        """Whoever deleted a repository also deleted the files that looked like housekeeping."""
        timeline = self.timeline
        last = {change.path: change for change, _ in timeline.since if timeline.backwards}
        for path, old, new in last.values():
            if (
                new
                or path in timeline.changes
                or not within(path, folder)
                or self._live.entry(path)
            ):
                continue
            is_wanted = not (self._roots.is_control(path) or path.endswith(".lock"))
            if old and is_wanted and self._store.intact(old):
                self._files[path] = old
        if folder != self._git_dir:
            target = timeline.target
            self._needed.add(gitfiles.loose_ref(target, f"{folder}/HEAD"))
            self._need_staged(target.entry(f"{folder}/index"), None)

    def _contents(self, folder: str) -> Iterable[Change]:
        """What goes with a folder: not its settings, say, if a command could not delete those."""
        everything = compare(self._store, [Change(folder, self._live.entry(folder), None)])
        return (change for change in everything if not self.timeline.target.entry(change.path))

    def _is_used(self, folder: str, going: set[str]) -> bool:
        timeline, refs = self.timeline, self._refs
        apart = [other for other in going if other != folder and within(other, folder)]
        if folder == self._git_dir and any(refs[name] for name in refs.now.names()):
            return True
        for path, entry, _ in self._contents(folder):
            if is_dir(entry) or any(within(path, other) for other in apart):
                continue
            kind = kind_of(inner := timeline.inner(path))
            if kind == "index":
                self._revise_index(path)
                remains = gitindex.objects_in(self._index(self._files.pop(path)))
                is_own = remains == set()
            elif kind == "ref":
                is_own = inner == "packed-refs" or not refs[inner]
            else:
                is_own = kind in ("objects", "log", "scratch", "lock") or not timeline.outcome(path)
            if not is_own:
                return True
        return False
