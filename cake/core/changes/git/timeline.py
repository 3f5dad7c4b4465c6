"""One repository's writes in order, and which of them are to be carried out or taken back."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from itertools import groupby

from cake.core.changes.git import files as gitfiles
from cake.core.changes.git.files import Move
from cake.core.changes.store.snapshot import EMPTY, View
from cake.core.entries import Change, Entry

Writes = Sequence[tuple[Change, bool]]
"""Oldest first, each with whether it is chosen."""


class Timeline:
    def __init__(self, git_dir: str, first: View, writes: Writes, backwards: bool) -> None:
        """`first` is the host before any of `writes`, of which at least one is chosen."""
        self.git_dir, self.first, self.writes, self.backwards = git_dir, first, writes, backwards
        self.store = first.store
        self.live = View(self.store, EMPTY, {})
        places = [place for place, (_, is_chosen) in enumerate(writes) if is_chosen]
        self.before, self.after = self._at(places[0]), self._at(places[-1] + 1)
        """Around the chosen writes."""
        self.target = self.before if backwards else self.after
        self.since = writes[places[0] :]
        self.changes: dict[str, list[Change]] = {}
        """What is to happen to each path, in order."""
        for place in reversed(places) if backwards else places:
            change = writes[place][0]
            self.changes.setdefault(change.path, []).append(
                change.reversed() if backwards else change
            )

    def inner(self, path: str) -> str:
        return path[len(self.git_dir) + 1 :]

    def outcome(self, path: str) -> Entry | None:
        """The file after each of its changes that starts from exactly what is there."""
        entry = self.live.entry(path)
        for _, old, new in self.changes.get(path, ()):
            if self.store.same(entry, old) and (new is None or self.store.intact(new)):
                entry = new
        return entry

    def moves(self) -> dict[str, list[Move]]:
        """What is to happen to each ref, by value, since `git gc` moves refs from file to file."""
        found = list(self._chosen_moves())
        if self.backwards:
            found = [move._replace(old=move.new, new=move.old) for move in reversed(found)]
        by_name: dict[str, list[Move]] = {}
        for move in found:
            by_name.setdefault(move.name, []).append(move)
        return by_name

    def _chosen_moves(self) -> Iterator[Move]:
        writes = (w for w in self.writes if gitfiles.holds_refs(self.inner(w[0].path)))
        files: dict[str, Entry | None] = {}
        for is_chosen, group in groupby(writes, key=lambda write: write[1]):
            written = {change.path: change.new for change, _ in group}
            before, files = self._with_on_top(files), files | written
            if is_chosen:
                names = map(self.inner, written)
                yield from gitfiles.moves_in(self.git_dir, names, before, self._with_on_top(files))

    def _at(self, place: int) -> View:
        return self._with_on_top({change.path: change.new for change, _ in self.writes[:place]})

    def _with_on_top(self, files: dict[str, Entry | None]) -> View:
        return View(self.store, self.first.snapshot, ChainMap(files, self.first.on_top))  # type: ignore[arg-type]
