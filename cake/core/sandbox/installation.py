"""Keeps cake's own code out of the model's hands when it is installed inside the workspace."""

import os
import sys
from importlib.machinery import all_suffixes

import click

import cake
from cake.config.paths import shipped

PROBED_MODULES = ("sitecustomize", "usercustomize", "_winapi", "nt")
"""Python looks for these in every folder on its path, before that can be narrowed."""

_PACKAGE = os.path.dirname(os.path.abspath(cake.__file__))

_dropped: list[str] = []
_loaded_early: set[str] = set()


def narrow_import_path() -> None:
    """Stop importing from the source folders of editable installs.

    Libraries probe for optional modules and plug-ins, and would find ones that the model wrote.
    """
    _loaded_early.update(name.partition(".")[0] for name in sys.modules)
    libraries = os.path.dirname(click.__path__[0])
    prefixes = (os.path.join(sys.prefix, ""), os.path.join(sys.base_prefix, ""))
    for entry in list(sys.path):
        installed = entry.endswith("-packages") or entry == libraries
        if not installed and not entry.startswith(prefixes):
            sys.path.remove(entry)
            _dropped.append(entry)


def own_folders() -> list[str]:
    """Everything that cake's code is loaded from."""
    libraries = [entry for entry in sys.path if entry.endswith("-packages")]
    data = [str(shipped(name)) for name in ("rubric", "sandbox")]
    return [sys.prefix, sys.base_prefix, sys.executable, _PACKAGE, *libraries, *data]


def import_folders() -> list[str]:
    return list(filter(os.path.isabs, dict.fromkeys([*sys.path, *_dropped])))


def startup_files(folder: str) -> list[str]:
    """The files in an import folder that the next `cake` would run as it starts."""
    names = set(PROBED_MODULES)
    ahead = os.environ.get("PYTHONPATH")
    if ahead and folder in map(os.path.abspath, ahead.split(":")):
        names |= _loaded_early - {"__main__", *sys.builtin_module_names}
    return [
        f"{name}{kind}{ending}"
        for name in names
        for kind in ("", "/__init__")
        for ending in all_suffixes()
    ]
