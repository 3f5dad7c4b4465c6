"""Tells the folders that a tool can make again from those that hold work."""

import os
from collections.abc import Callable

from cake.core.changes.git import index as gitindex
from cake.core.changes.git.files import git_dir_of
from cake.core.changes.store.content import Store
from cake.core.changes.store.snapshot import EMPTY, View
from cake.core.entries import Entry, ancestors, basename

_WEB_CACHES = (".next", ".nuxt", ".turbo")
_BY_PRODUCTS = frozenset({"__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"})
_PYTHON_CACHES = (*_BY_PRODUCTS, ".tox", ".nox")
_VENVS = (".venv", "venv", "env")
_IN_A_VENV = frozenset(
    {"bin", "etc", "include", "lib", "lib64", "man", "share"}
    | {"pyvenv.cfg", "CACHEDIR.TAG", ".gitignore", ".lock"}
)

# A name alone proves little, so most need a file that their tool writes or reads.
_PROOF: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_PYTHON_CACHES, ()),
    **dict.fromkeys(_VENVS, ("pyvenv.cfg",)),
    **dict.fromkeys(("node_modules", *_WEB_CACHES), ("../package.json",)),
    "target": ("CACHEDIR.TAG", "../Cargo.toml"),
}
REGENERABLE_NAMES = frozenset(_PROOF)
CACHE_NAMES = frozenset({*_PYTHON_CACHES, *_WEB_CACHES})
"""Nobody edits these by hand, so snapshots leave them out."""


def looks_regenerable(entry_at: Callable[[str], Entry | None], path: str) -> bool:
    proofs = _PROOF.get(basename(path))
    return proofs is not None and all(entry_at(os.path.normpath(f"{path}/{p}")) for p in proofs)


class Regenerable:
    """Tests live folders. One that git tracks, or that holds more than its tool made, is work."""

    def __init__(self, store: Store) -> None:
        self._disk, self._live = store.disk, View(store, EMPTY, {})
        self._indexes: dict[str, Callable[[str], bool] | None] = {}

    def __contains__(self, path: str) -> bool:
        try:
            return (
                looks_regenerable(self._disk.entry, path)
                and (basename(path) not in _VENVS or self._disk.listing(path).keys() <= _IN_A_VENV)
                and not self._is_tracked(path)
            )
        except OSError:
            return False

    def _is_tracked(self, path: str) -> bool:
        for top in ancestors(path):
            if top not in self._indexes:
                git_dir = git_dir_of(self._live, top)
                index = git_dir and self._live.read(f"{git_dir}/index", gitindex.MAX_INDEX_BYTES)
                self._indexes[top] = gitindex.folder_test(index) if index else None
            if tracks := self._indexes[top]:
                return tracks(path[len(top) + 1 :])
        return False


def is_by_product(path: str) -> bool:
    """Whether merely running tests or a linter leaves it behind."""
    return not _BY_PRODUCTS.isdisjoint(path.split("/"))
