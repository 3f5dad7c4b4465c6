"""Pairs deleted files with the added files that they became, in linear time."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable

from cake.core.changes import lines
from cake.core.changes.store.content import Store
from cake.core.entries import Change, Entry, ancestors, basename, is_file, is_link, parent

MAX_COMPARED_BYTES = 1 << 20
"""A larger file is a rename only if its content is the same."""

Files = dict[str, Entry]


def find_renames(store: Store, changes: Iterable[Change]) -> dict[str, str]:
    """The old path of each new one."""
    gone: Files = {}
    made: Files = {}
    for path, old, new in changes:
        side = old or new
        if not (old and new) and (is_file(side) or is_link(side)):
            (gone if old else made)[path] = side
    renames: dict[str, str] = {}
    for pairing in (_identical, _similar, _moved_along):
        if gone and made:
            for new_path, old_path in pairing(store, gone, made, renames).items():
                renames[new_path] = old_path
                del gone[old_path], made[new_path]
    return renames


def moved_folder(old: str, new: str) -> tuple[str, str]:
    """The two paths without the names that they both end in."""
    while "/" in old and "/" in new and basename(old) == basename(new):
        old, new = parent(old), parent(new)
    return old, new


def _identical(store: Store, gone: Files, made: Files, _: dict[str, str]) -> dict[str, str]:
    sizes = {entry.size for entry in gone.values()} & {entry.size for entry in made.values()}
    groups: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, files in enumerate((gone, made)):
        for path, entry in files.items():
            if entry.size and entry.size in sizes and store.intact(entry):
                groups[entry.kind, _digest(store, entry)][side].append(path)
    found = {}
    for old_paths, new_paths in groups.values():
        # Copies of one text, such as a licence, keep their names.
        by_name = defaultdict(list)
        for path in reversed(old_paths):
            by_name[basename(path)].append(path)
        renamed = []
        for path in new_paths:
            if namesakes := by_name.get(basename(path)):
                found[path] = namesakes.pop()
            else:
                renamed.append(path)
        spare = sorted(path for paths in by_name.values() for path in paths)
        found.update(zip(renamed, spare, strict=False))
    return found


def _digest(store: Store, entry: Entry) -> bytes:
    digest = hashlib.sha256()
    for chunk in store.chunks(entry) if is_file(entry) else [store.read(entry, entry.size) or b""]:
        digest.update(chunk)
    return digest.digest()


def _similar(store: Store, gone: Files, made: Files, _: dict[str, str]) -> dict[str, str]:
    """Each new file is compared only with the old one that shares most of its rare lines."""
    old_lines = {path: _weighed_lines(store, entry) for path, entry in gone.items()}
    holders: dict[int, str | None] = {}
    for path, weights in old_lines.items():
        for line in weights:
            holders[line] = None if line in holders else path
    scored = []
    for path, entry in made.items():
        weights = _weighed_lines(store, entry)
        votes = Counter(filter(None, map(holders.get, weights)))
        for old, _count in votes.most_common(1):
            shared = sum(min(weight, old_lines[old][line]) for line, weight in weights.items())
            scored.append((shared / max(entry.size, gone[old].size), path, old))
    # The best match for an old file comes last, and so wins.
    best = {old: path for score, path, old in sorted(scored) if score >= 0.5}
    return {path: old for old, path in best.items()}


def _weighed_lines(store: Store, entry: Entry) -> Counter[int]:
    text = store.read(entry, MAX_COMPARED_BYTES) if is_file(entry) else None
    weights: Counter[int] = Counter()
    for line in lines.split(text) if text and lines.is_text(text) else ():
        weights[hash(line)] += len(line)
    return weights


def _moved_along(_: Store, gone: Files, made: Files, known: dict[str, str]) -> dict[str, str]:
    """What says nothing by its content, such as an empty file, follows its folder."""
    sources = {new: old for old, new in (moved_folder(old, new) for new, old in known.items())}
    found = {}
    for path, entry in made.items():
        folder = next((above for above in ancestors(path) if above in sources), "")
        old = sources[folder] + path[len(folder) :] if folder else ""
        if old in gone and gone[old].kind == entry.kind:
            found[old] = path
    return {path: old for old, path in found.items()}
