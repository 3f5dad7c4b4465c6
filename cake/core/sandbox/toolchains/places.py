"""Where the user's tools keep things, and which of those places a command cannot have chosen."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from cake.config.paths import ResolvedPath, trace
from cake.core.sandbox.defaults import defaults
from cake.core.sandbox.paths import inside, planted_link

USUAL_PNPM_STORE = ".local/share/pnpm/store"

_NEVER = (Path("/dev"), Path("/proc"))
_SHARED_FOLDERS = (Path("/run"), Path("/tmp"), Path("/var"), Path("/var/tmp"))


class Places:
    def __init__(self, home: Path, writable: Sequence[Path]) -> None:
        self.home = home
        self.writable = writable
        self._too_wide = {home, *home.parents, *_SHARED_FOLDERS}
        self._closed = tuple(f"{folder}/" for folder in (*_NEVER, *writable))
        self._routes: dict[str, ResolvedPath] = {}
        self.moved: dict[str, str] = {}
        """Places that a settings file names, under the variable that would outrank it."""

    def expand(self, template: str) -> str:
        """The absolute path that `$NAME/rest` or `~/rest` means, or "" if there is none."""
        if template.startswith("$"):
            name, slash, rest = template[1:].partition("/")
            value = os.environ.get(name) or os.environ.get(name.lower()) or self.moved.get(name)
            # GOPATH is a list, whose first entry holds the cache.
            start = os.path.expanduser(value.split(os.pathsep)[0]) if value else ""
            start = start or self.expand(defaults("toolchains")["places"].get(name, ""))
            template = start and start + slash + rest
        path = os.path.expanduser(template)
        return path if os.path.isabs(path) else ""

    def pnpm_store(self) -> str:
        """Its place in the private home. pnpm refuses a `node_modules` from any other place."""
        store = Path(os.path.normpath(self.expand("$PNPM_STORE_DIR")))
        kept = self.home in store.parents and not inside(store, self.writable)
        return str(store.relative_to(self.home)) if kept else USUAL_PNPM_STORE

    def trusted(self, path: Path | str) -> ResolvedPath | None:
        """The way to `path`, if it exists, is narrow, and no command can have had a say in it."""
        if not os.path.isabs(path) or not os.path.exists(path):
            return None
        route = self._trace(str(path))
        refused = route.end in self._too_wide or f"{route.end}/".startswith(self._closed)
        return None if refused or planted_link(route, self.writable) else route

    def _trace(self, path: str) -> ResolvedPath:
        """`trace`, remembering each folder, since most of these paths share their start."""
        if path not in self._routes:
            folder, name = os.path.split(path)
            if name in ("", ".", "..") or os.path.islink(path):
                self._routes[path] = trace(Path(path))
            else:
                above = self._trace(folder)
                self._routes[path] = ResolvedPath(above.end / name, above.links)
        return self._routes[path]


def matching(folder: Path | str, pattern: str) -> list[str]:
    """The relative paths in `folder` that match, in order."""
    if "*" not in pattern:
        return [pattern] if os.path.lexists(f"{folder}/{pattern}") else []
    return sorted(glob.glob(pattern, root_dir=folder))
