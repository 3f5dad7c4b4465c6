"""A step's snapshot with the writes since, which become the step's calls."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from cake.core.changes.store.content import Packer, Store
from cake.core.changes.store.dependencies import CACHE_NAMES
from cake.core.changes.store.scan import patched
from cake.core.changes.store.snapshot import Snapshot, View, compare
from cake.core.changes.store.steps import Author, CallStep, PathWrite, Step, extended
from cake.core.entries import Change, Entry, basename, is_dir, parent, restorable


@dataclass(eq=False)
class WritingCall:
    call_id: str
    caller: str
    label: str
    time: int
    command: str | None = None
    """Set if only processes in the sandbox write for it. Otherwise no measurement says anything."""
    files: set[str] = field(default_factory=set)
    """What it wrote as a file tool."""


class KnownTree:
    def __init__(self, step: Step, *, is_logged: bool = False) -> None:
        self.step = step
        self.is_logged = is_logged
        self.now: dict[str, Entry | None] = {}
        self.authors: dict[str, Author] = {}
        """Of each path's latest write."""
        self.unsaved: list[tuple[WritingCall, PathWrite]] = []
        self._children: dict[str, set[str]] = {}
        for call in step.calls:
            self.learn(write.change for write in call.writes)

    def view(self, store: Store) -> View:
        return View(store, self.step.before, self.now)

    def learn(self, changes: Iterable[Change]) -> None:
        for path, _, new in changes:
            self.now[path] = new._replace(ref="") if is_dir(new) and new.ref else new
            self._children.setdefault(parent(path), set()).add(path)

    def learn_undo(self, store: Store, step: Step) -> None:
        """What cake itself has put back is no new write."""
        self.step = step
        with Packer(store) as packer:
            for path, old, new in step.undos[-1].effects:
                self.learn([Change(path, old, packer.keep(new))])

    def add(self, call: WritingCall, writes: list[PathWrite]) -> None:
        self.learn(write.change for write in writes)
        self.authors.update((write.change.path, write.author) for write in writes)
        self.unsaved += [(call, write) for write in writes]

    def save(self, store: Store) -> None:
        """Move content from memory into the store, and the writes into the step's log."""
        if not self.unsaved:
            return
        kept: dict[Entry | None, Entry | None] = {}
        with Packer(store) as packer:
            for _, ((path, old, new), _) in self.unsaved:
                for side in (old, new):
                    if side not in kept:
                        kept[side] = side and (packer.keep(side) or side._replace(ref=None))
                self.now[path] = kept.get(self.now[path], self.now[path])
        unsaved, self.unsaved = self.unsaved, []
        for call, pairs in groupby(unsaved, lambda pair: pair[0]):
            writes = [PathWrite(Change(p, kept[a], kept[b]), by) for _, ((p, a, b), by) in pairs]
            part = CallStep(call.call_id, call.caller, call.label, call.time, writes)
            self.step = self.step._replace(calls=extended(self.step.calls, part))
            if self.is_logged:
                self.step.append(part)

    def below(self, store: Store, folder: str) -> Iterator[str]:
        if (old := self.view(store).kept(folder)) and isinstance(old.ref, tuple):
            yield from (change.path for change in compare(store, [Change(folder, old, None)]))
            pending = [path for path in self._children if f"{path}/".startswith(f"{folder}/")]
        else:
            pending = [folder]
        for path in pending:
            yield from self._children.get(path, ())
            pending += [child for child in self._children.get(path, ()) if child in self._children]

    def missed(self, store: Store, after: Snapshot) -> list[Change]:
        """How a scan differs from what is known."""
        pairs = (Change(p, old, after.roots[p]) for p, old in self.step.before.roots.items())
        found = [change for change in compare(store, pairs) if change.path not in self.now]
        end = View(store, after, {})
        for path, old in self.now.items():
            if old != (new := restorable(end.entry(path))) and not store.same(old, new):
                found.append(Change(path, old, new))
        return sorted(found)

    def net_changes(self, store: Store) -> list[Change]:
        first: dict[str, Entry | None] = {}
        for call in self.step.calls:
            for (path, old, _), _ in call.writes:
                first.setdefault(path, old)
        changes = (Change(path, old, self.now[path]) for path, old in first.items())
        return sorted(change for change in changes if not store.same(change.old, change.new))

    def snapshot(self, store: Store) -> Snapshot:
        return patched(store, self.step.before, self.now)

    @property
    def is_whole(self) -> bool:
        """Whether the content of everything but caches is kept."""
        return all(
            not e or e.ref is not None or basename(p) in CACHE_NAMES for p, e in self.now.items()
        )
