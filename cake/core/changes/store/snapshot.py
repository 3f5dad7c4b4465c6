"""A tree as it was at one moment. Unchanged files and folders are shared between snapshots."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from cake.core.changes.store.content import Store
from cake.core.changes.store.packs import LINK_PREFIX
from cake.core.changes.store.records import Damaged
from cake.core.entries import Change, Entry, dump_entry, is_dir, load_entry, restorable

Watch = Callable[[str, int], None] | None
"""Is given the path and a descriptor of each folder before it is read."""


class Snapshot(NamedTuple):
    roots: dict[str, Entry | None]
    taken: int
    """When the scan began, in nanoseconds."""
    packs: frozenset[str]
    left_out: tuple[str, ...] = ()
    """Caches, and the dependency folders that are not copied."""
    not_kept: tuple[str, ...] = ()
    """What could not be read, or had no room."""
    dependencies: tuple[str, ...] = ()
    """Folders such as `node_modules`, whether they are copied or not."""
    deferred: tuple[str, ...] = ()
    """The dependency folders and large files that are still to be copied."""

    @property
    def copies(self) -> set[str]:
        """The packs that are not hard links."""
        return {name for name in self.packs if not name.startswith(LINK_PREFIX)}

    def dump(self) -> tuple[Any, ...]:
        return ({path: dump_entry(entry) for path, entry in self.roots.items()}, *self[1:])

    @staticmethod
    def load(fields: tuple[Any, ...]) -> "Snapshot":
        return Snapshot({path: load_entry(row) for path, row in fields[0].items()}, *fields[1:])


EMPTY = Snapshot({}, 0, frozenset())


class View:
    """Looks up paths in a snapshot with some changes on top. What it does not cover is live."""

    def __init__(
        self, store: Store, snapshot: Snapshot, on_top: Mapping[str, Entry | None]
    ) -> None:
        self.store = store
        self.snapshot = snapshot
        self.on_top = on_top

    def with_on_top(self, more: Mapping[str, Entry | None]) -> "View":
        return View(self.store, self.snapshot, {**self.on_top, **more})

    def entry(self, path: str) -> Entry | None:
        return self.on_top[path] if path in self.on_top else self.kept(path)

    def kept(self, path: str) -> Entry | None:
        """The snapshot's own entry."""
        for root, entry in self.snapshot.roots.items():
            if path == root:
                return entry
            if path.startswith(root + "/"):
                for name in path[len(root) + 1 :].split("/"):
                    if entry is None:
                        break
                    if entry.ref is None:
                        return self.store.disk.entry(path)
                    entry = self.store.listing(entry).get(name)
                return entry
        return self.store.disk.entry(path)

    def read(self, path: str, limit: int = 1 << 20) -> bytes:
        """Empty if there is no such file, or it is too long."""
        entry = self.entry(path)
        data = self.store.read(entry, limit)
        if data is None and entry and entry.size <= limit and isinstance(entry.ref, tuple):
            raise Damaged(f"the copy of {path}")
        return data or b""


def compare(store: Store, pairs: Iterable[Change]) -> Iterator[Change]:
    """Every difference at or below the given paths. Shared folders are not read."""
    pending = list(pairs)
    while pending:
        path, old, new = pending.pop()
        old, new = restorable(old), restorable(new)
        if not store.same(old, new):
            yield Change(path, old, new)
        # Where one side is unknown, the other side's files are not additions or deletions.
        if is_dir(old) and is_dir(new) and not (old.ref and new.ref):
            continue
        if old and new and old.ref == new.ref:
            continue
        before, after = store.listing(old), store.listing(new)
        pending += [
            Change(f"{path}/{name}", before.get(name), after.get(name))
            for name in before.keys() | after.keys()
            if before.get(name) != after.get(name)
        ]


def compose(store: Store, steps: Iterable[Iterable[Change]]) -> list[Change]:
    """The net effect of several change sets, oldest first."""
    net: dict[str, Change] = {}
    for changes in steps:
        for change in changes:
            if (earlier := net.get(change.path)) is None:
                net[change.path] = change
            elif store.same(earlier.old, change.new):
                del net[change.path]
            else:
                net[change.path] = change._replace(old=earlier.old)
    return sorted(net.values())
