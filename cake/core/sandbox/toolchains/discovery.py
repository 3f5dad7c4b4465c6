"""Finds the host's toolchains, from what the user set up and never from a project's word alone."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from cake.config.paths import ResolvedPath, trace
from cake.config.project import Project
from cake.core.sandbox.defaults import defaults
from cake.core.sandbox.paths import inside, read_small
from cake.core.sandbox.toolchains.places import Places, matching

_FOLDERS_SEARCHED = 100
_LOCAL = (Path("/usr/local"), Path("/opt"))
_VENV_NAMES = (".venv", "venv", "env", ".env")
_USER_FOLDERS = ("~", "~/.local", "$XDG_CACHE_HOME", "$XDG_CONFIG_HOME", "$XDG_DATA_HOME")
_REPOSITORIES = (".git", ".hg", ".jj", ".svn")


class Toolchains:
    """`system` is readable already."""

    def __init__(self, places: Places, project: Project, system: Sequence[Path]) -> None:
        self._places = places
        self._system = system
        self._table = defaults("toolchains")
        self._seen: set[Path] = set()
        self._roots: set[Path] = set()
        # These hold the user's own files beside `bin`, wherever a link has moved them.
        self._personal = {trace(Path(places.expand(name))).end for name in _USER_FOLDERS}
        self.routes: list[ResolvedPath] = []
        """What is to be readable."""
        self.pythons: list[ResolvedPath] = []
        """The way to the interpreter of each environment that uv would use."""

        self._add_known()
        self._add_conda()
        for entry in dict.fromkeys(os.get_exec_path()):
            self._add_search_folder(entry)
        for name in ("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT"):
            self._add_venv(os.environ.get(name, ""))
        if route := self._show(os.environ.get("UV_PYTHON", "")):
            self._add_program(route)
        for venv in _project_venvs(project, places.writable):
            self._add_project_venv(venv)

    def variables(self) -> dict[str, str]:
        found = {name: self._places.expand(f"${name}") for name in self._table["spelled_out"]}
        return {name: path for name, path in found.items() if os.path.isdir(path)}

    def credentials(self) -> list[Path]:
        """What must be covered in the roots that were found."""
        tops: dict[str, list[str]] = {}
        for name in self._table["credentials"]:
            tops.setdefault(name.partition("/")[0], []).append(name)
        found = [
            f"{root}/{name}"
            for root in self._roots
            for entry in _entries(root)
            for name in tops.get(entry.name, ())
        ]
        # A link's target is either out of sight, or shown for a reason of its own.
        return [
            Path(path) for path in found if os.path.exists(path) and not trace(Path(path)).links
        ]

    def _show(self, path: Path | str) -> ResolvedPath | None:
        route = self._places.trusted(path)
        if not route or route.end in self._personal:
            return None
        self.routes.append(route)
        return route

    def _add_known(self) -> None:
        expand = self._places.expand
        for path in (*map(expand, self._table["known"]), sys.base_prefix):
            if route := self._show(path):
                self._roots.add(route.end)
        for name in defaults("environment")["certificates"]:
            self._show(os.environ.get(name, ""))
        # The versions that a manager installed are roots too, and may hold settings of their own.
        for manager, pattern in (
            ("$NVM_DIR", "versions/node/*"),
            ("$PYENV_ROOT", "versions/*"),
            ("$ASDF_DATA_DIR", "installs/*/*"),
            ("$MISE_DATA_DIR", "installs/*/*"),
        ):
            if route := self._places.trusted(expand(manager)):
                self._roots.update(route.end / name for name in matching(route.end, pattern))

    def _add_conda(self) -> None:
        bases = [path for path in map(self._places.expand, self._table["conda"]) if path]
        bases += [str(Path(path).parent.parent) for path in _variables("CONDA_EXE")]
        folders = [f"{base}/envs" for base in bases] + _variables("CONDA_ENVS_PATH")
        listed = self._places.trusted(self._places.home / ".conda/environments.txt")
        lines = os.fsdecode(read_small(listed.end)).splitlines() if listed else []
        found = [*bases, *(entry.path for folder in folders for entry in _entries(folder))]
        for path in dict.fromkeys([*found, *map(str.strip, lines)]):
            route = os.path.isdir(f"{path}/conda-meta") and self._places.trusted(path)
            if route and (path in found or not self._in_a_project(route.end)):
                self._show(path)
                self._roots.add(route.end)
                self._seen.add(route.end)

    def _add_search_folder(self, entry: str) -> None:
        route = self._show(entry)
        # The distribution's own folders hold thousands of links, which lead nowhere else.
        if not route or (inside(route.end, self._system) and not inside(route.end, _LOCAL)):
            return
        if route.end.name in ("bin", "sbin", "condabin", "shims"):
            self._add_root(route.end.parent)
        personal = route.end.parent in self._personal
        for program in _entries(route.end):
            if program.is_symlink():
                # One that names a file beside it, as rustup's all do, needs nothing more.
                if "/" in os.readlink(program) and _is_program(program.path):
                    self._add_program(self._show(program.path))
            elif personal and (line := re.match(rb"#! *(/\S+)", read_small(program.path, 256))):
                self._add_interpreter(Path(os.fsdecode(line[1]).partition("\0")[0]))

    def _add_interpreter(self, program: Path) -> None:
        """What a script on PATH starts with, such as the Python of its own environment."""
        if not inside(program, self._system) and _is_program(program):
            self._add_program(self._show(program))
            self._add_venv(program.parent.parent)

    def _add_venv(self, folder: Path | str) -> None:
        if os.path.isfile(f"{folder}/pyvenv.cfg") and (route := self._show(f"{folder}/bin")):
            self._add_root(route.end.parent)

    def _add_program(self, route: ResolvedPath | None) -> None:
        if route and not inside(route.end, self._system):
            folder = route.end.parent
            if folder.name == "bin":
                self._add_root(folder.parent)
            elif os.path.isfile(folder / "lib/std/std.zig"):
                self._show(folder / "lib")

    def _add_root(self, root: Path) -> None:
        """`root` holds a `bin` that the user's own set-up leads to."""
        if root in self._seen or root in self._personal or inside(root, self._system):
            return
        self._seen.add(root)
        more = self._parts_by_marks(root)
        is_venv = os.path.isfile(root / "pyvenv.cfg") and not os.path.lexists(root / ".git")
        if more is None and not is_venv and self._in_a_repository(root):
            return  # Another project, of which only the folder on PATH was asked for.
        self._roots.add(root)
        for name in (*self._table["beside_bin"], *(more or ())):
            self._show(f"{root}/{name}")
        if is_venv:
            self._add_base_of(root)

    def _parts_by_marks(self, root: Path) -> list[str] | None:
        """What to show besides the usual folders, or None if `root` is no known toolchain."""
        for kind in self._table["kinds"].values():
            if all(matching(root, mark) for mark in kind["marks"]):
                return list(kind.get("more", ()))
        return None

    def _add_project_venv(self, venv: Path) -> None:
        route = trace(venv)
        if not inside(route.end, self._places.writable):
            stores = (
                self._places.trusted(self._places.expand(s)) for s in self._table["venv_stores"]
            )
            if any(store and store.end == route.end.parent for store in stores):
                self._add_root(route.end)
        pythons = self._add_base_of(venv)
        for_uv = venv.name in (".venv", Path(os.environ.get("UV_PROJECT_ENVIRONMENT", "")).name)
        if for_uv and _is_program(venv / "bin/python"):
            self.pythons += map(trace, pythons)

    def _add_base_of(self, venv: Path) -> list[Path]:
        """Returns the interpreters that `venv` names, which differ if it holds a copy."""
        pythons = [venv / "bin/python"]
        settings = os.fsdecode(read_small(venv / "pyvenv.cfg", 8192))
        if home := re.search(r"^\ufeff?home *= *(/[^\r\n\0]*)", settings, re.MULTILINE):
            folder = home[1].strip()
            # A search of a folder as large as /usr/bin is slow, so the usual name comes first.
            names = matching(folder, "python3") or matching(folder, "python*")
            pythons += [Path(folder, name) for name in names[:1]]
        for python in pythons:
            self._add_named_python(python)
        return pythons

    def _add_named_python(self, program: Path) -> None:
        """The model may have written this name, so it opens a real Python and nothing else."""
        end, links = trace(program)
        root = end.parent.parent
        is_python = end.parent.name == "bin" and end.name.startswith(("python", "pypy"))
        if not is_python or not _is_program(end) or not self._places.trusted(end):
            return
        if not inside(end, self._system) and self._parts_by_marks(root) is None:
            return
        shown = inside(end, [*self._system, *(route.end for route in self.routes)])
        if not shown and self._in_a_project(root):
            return
        # A detour through other links would put their text on show.
        way = {
            link: text
            for link, text in links.items()
            if not inside(link, self._places.writable)
            and (inside(end, [trace(link).end]) or link.name.startswith(("python", "pypy")))
        }
        self.routes.append(ResolvedPath(end, way))
        if root in self._seen or inside(end, self._system):
            return
        # A prefix such as ~/opt holds other things too. Only conda's is all one environment.
        patterns = self._table["python_parts"]
        if root not in self._personal:
            self._roots.add(root)
            patterns = ["."] if matching(root, "conda-meta/history") else patterns
        for part in (name for pattern in patterns for name in matching(root, pattern)):
            route = self._places.trusted(f"{root}/{part}")
            if route and (not route.links or _is_alias(route) or inside(route.end, self._system)):
                self.routes.append(route)

    def _in_a_project(self, root: Path) -> bool:
        beside = self._has_any((root, root.parent), self._table["project_files"])
        return beside or self._in_a_repository(root)

    def _in_a_repository(self, path: Path) -> bool:
        return self._has_any((path, *path.parents), _REPOSITORIES)

    def _has_any(self, folders: Iterable[Path], names: Sequence[str]) -> bool:
        """A home that is a repository of dotfiles, or has a stray package.json, does not count."""
        below = (each for each in folders if not inside(self._places.home, [each]))
        return any(os.path.lexists(folder / name) for folder in below for name in names)


def _is_alias(route: ResolvedPath) -> bool:
    """Another name for a file beside it, as libz.so.1 is for libz.so.1.3."""
    return route.end.is_file() and all(link.parent == route.end.parent for link in route.links)


def _project_venvs(project: Project, writable: Sequence[Path]) -> Iterable[Path]:
    named = [*_variables("VIRTUAL_ENV"), *_variables("UV_PROJECT_ENVIRONMENT")]
    named += [os.path.dirname(entry) for entry in os.get_exec_path()]
    found = [str(path) for name in named if inside(path := project.cwd / name, writable)]
    found += _likely_venvs(project)
    return [Path(path) for path in dict.fromkeys(found) if os.path.isfile(f"{path}/pyvenv.cfg")]


def _likely_venvs(project: Project) -> Iterator[str]:
    """Breadth first, and bounded, so that a large project starts as quickly as a small one."""
    folders = list(dict.fromkeys(map(str, (project.cwd, project.root))))
    for number, folder in enumerate(folders):
        if number >= _FOLDERS_SEARCHED:
            yield from (f"{each}/.venv" for each in folders[number : 5 * _FOLDERS_SEARCHED])
            return
        entries = _entries(folder)
        if any(entry.name == "pyvenv.cfg" for entry in entries):
            yield folder
            continue
        for entry in entries:
            if entry.name in _VENV_NAMES or "venv" in entry.name:
                yield entry.path
            elif entry.is_dir(follow_symlinks=False) and not entry.name.startswith(
                (".", "__", "node_modules")
            ):
                folders.append(entry.path)


def _variables(name: str) -> list[str]:
    return list(filter(None, os.environ.get(name, "").split(os.pathsep)))


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return list(entries)
    return []


def _is_program(path: Path | str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)
