"""Finds the host's toolchains."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from cake.config.paths import ResolvedPath, trace
from cake.core.sandbox.defaults import defaults
from cake.core.sandbox.paths import inside, planted_link

_NEVER_TOOLCHAINS = (Path("/dev"), Path("/proc"))
_SHARED_FOLDERS = (Path("/run"), Path("/tmp"), Path("/var"), Path("/var/tmp"))


def toolchain_variables() -> dict[str, str]:
    """Where each version manager keeps its files, spelled out since HOME is not the user's."""
    table = defaults("grants")["toolchain_variables"]
    found = {name: os.environ.get(name) or os.path.expanduser(table[name]) for name in table}
    return {name: path for name, path in found.items() if os.path.isdir(path)}


def find_toolchains(
    system: Sequence[Path], writable: Sequence[Path], home: Path
) -> list[ResolvedPath]:
    def trusted(path: Path | str) -> ResolvedPath | None:
        if not os.path.isabs(path) or not os.path.exists(path):
            return None
        route = trace(Path(path))
        too_wide = (
            inside(home, [route.end])
            or route.end in _SHARED_FOLDERS
            or inside(route.end, _NEVER_TOOLCHAINS)
        )
        planted = planted_link(route, writable) or inside(route.end, writable)
        return None if too_wide or planted else route

    def with_neighbours(folder: Path) -> Iterator[Path]:
        # Beside ~/bin and ~/.local/bin lie the user's own files, not a toolchain's.
        if folder.name == "bin" and folder.parent not in (home, home / ".local"):
            yield from (folder.parent / name for name in defaults("grants")["beside_bin"])

    wanted: list[Path | str] = [*map(os.path.expanduser, defaults("grants")["toolchains"])]
    wanted += [*toolchain_variables().values(), sys.base_prefix]
    wanted += [os.environ.get(name, "") for name in defaults("environment")["certificates"]]
    folders: set[Path] = set()
    for entry in dict.fromkeys(os.get_exec_path()):
        if not (route := trusted(entry)):
            continue
        wanted.append(entry)
        if not inside(route.end, system):
            folders.add(route.end)
            for link in _linked_programs(route.end):
                if (program := trusted(link)) and not inside(program.end, system):
                    wanted.append(link)
                    folders.add(program.end.parent)
    wanted += (path for folder in folders for path in with_neighbours(folder))
    return [route for path in dict.fromkeys(wanted) if (route := trusted(path))]


def _linked_programs(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            links = [entry.path for entry in entries if entry.is_symlink() and entry.is_file()]
    except OSError:
        return []
    # One that names a file beside it, as rustup's all do, needs nothing more.
    return [link for link in links if "/" in os.readlink(link) and os.access(link, os.X_OK)]
