"""Chooses the user's dependency caches that are shown inside, under a layer that takes writes."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from cake.core.sandbox.defaults import defaults, matches
from cake.core.sandbox.paths import inside, read_small
from cake.core.sandbox.toolchains.places import Places, matching
from cake.core.sandbox.toolchains.registries import without_credentials

_PRE_COMMIT_INDEX = ".cache/pre-commit/db.db"
_PRE_COMMIT_STAMP = ".cache/pre-commit/db.from"


class WarmCache(NamedTuple):
    source: Path
    target: Path
    omitted: Sequence[str]
    """Paths in it that are absent inside, even if they appear later."""
    name: str
    """For the folder of what is added inside."""
    portable: bool
    """False for pre-commit's environments, which are built on the host's programs and paths."""


def find_caches(places: Places, hidden: Sequence[Path], granted: Sequence[Path]) -> list[WarmCache]:
    """Where a grant covers a cache's place, the grant decides."""
    found = []
    for entry in defaults("toolchains")["caches"]:
        for folder in _folders(places, entry["folder"]):
            route = places.trusted(folder)
            if not route or not os.path.exists(f"{route.end}/{entry.get('mark', '')}"):
                continue
            source = route.end
            place = places.pnpm_store() if entry.get("inside") == "pnpm" else entry.get("inside")
            target = places.home / place if place else source
            overlaps = any(inside(path, [target]) or inside(path, [source]) for path in granted)
            if overlaps or inside(target, granted):
                continue
            # What was added to one cache would be half a package on top of another.
            name = _digest(source, source.stat().st_ino)
            found.append(
                WarmCache(source, target, list(_omitted(source, entry)), name, "inside" in entry)
            )
    return without_hidden(found, hidden)


def without_hidden(caches: Sequence[WarmCache], hidden: Sequence[Path]) -> list[WarmCache]:
    kept = []
    for cache in caches:
        if not inside(cache.source, hidden):
            parts = (path for path in hidden if inside(path, [cache.source]))
            names = {str(path.relative_to(cache.source)) for path in parts}
            kept.append(cache._replace(omitted=sorted(names.union(cache.omitted))))
    return kept


def _folders(places: Places, template: str) -> Iterator[str]:
    if "*" not in template:
        yield places.expand(template)
    elif parent := places.expand(os.path.dirname(template)):
        paths = (f"{parent}/{name}" for name in matching(parent, os.path.basename(template)))
        yield from (path for path in paths if not os.path.islink(path))


def _omitted(source: Path, entry: dict[str, Any]) -> Iterator[str]:
    for pattern in entry.get("omit", ()):
        folder, name = os.path.split(pattern)
        yield from (os.path.join(each, name) for each in matching(source, folder) if folder)
        yield from [] if folder else [name]
    if "keep" in entry and os.access(source, os.R_OK):
        yield from (name for name in os.listdir(source) if not matches(name, entry["keep"]))


def _digest(*facts: object) -> str:
    return hashlib.sha256(os.fsencode(repr(facts))).hexdigest()[:16]


def pre_commit_files(caches: Sequence[WarmCache], store: Path | None) -> dict[str, str]:
    """pre-commit's index of the clones that are shown, for the private home.

    It is written only when the user's has changed, so that clones made inside stay listed.
    """
    clones = [each.source for each in caches if not each.portable]
    clones = [path for path in clones if os.path.isfile(path.with_name("db.db"))]
    index = read_small(clones[0].with_name("db.db"), 1 << 24) if clones else b""
    stamp = _digest(index, clones) if clones else ""
    if stamp.encode() == (read_small(store / _PRE_COMMIT_STAMP) if store else b""):
        return {}
    import sqlite3  # Slow to load, and rarely needed.

    with closing(sqlite3.connect(":memory:")) as theirs:
        try:
            if index:
                theirs.deserialize(index)
            rows = theirs.execute("SELECT repo, ref, path FROM repos").fetchall()
        except sqlite3.Error:
            rows = []
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as ours:
        ours.execute("CREATE TABLE repos (repo TEXT, ref TEXT, path TEXT, PRIMARY KEY (repo, ref))")
        for repo, ref, path in rows:
            if without_credentials(repo) == repo and Path(path) in clones:
                ours.execute("INSERT OR IGNORE INTO repos VALUES (?, ?, ?)", (repo, ref, path))
        return {_PRE_COMMIT_INDEX: os.fsdecode(ours.serialize()), _PRE_COMMIT_STAMP: stamp}
