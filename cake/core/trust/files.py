"""Reads the workspace files that trust covers, once, so that what is checked is what is used."""

import os
import stat
from pathlib import Path
from typing import Literal, NamedTuple

from cake.config.paths import trace
from cake.config.project import Project
from cake.core.masking.values import is_named_for_secrets
from cake.errors import SetupError

MAX_ENTRIES = 2_000
MAX_BYTES = 32 << 20
MAX_LOOKUPS = 20_000


class TrustedFile(NamedTuple):
    kind: Literal["file", "executable", "link", "folder"]
    data: bytes


class TrustedFiles:
    """Entries are keyed by their real place, so every link on the way to a file is one too."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.entries: dict[Path, TrustedFile] = {}
        self.absent: set[Path] = set()
        """Named, but no file now."""
        self.folders: set[Path] = set()
        """Covered whole, so an addition or a removal is a change."""
        self.trees: list[Path] = []
        """Those folders as they were named."""
        self.named: dict[Path, TrustedFile] = {}
        """The file that each path led to."""
        self.cake_files: dict[str, TrustedFile] = {}
        """What each name under `.cake/` leads to."""
        self.beyond: dict[Path, str | None] = {}
        """The links, with their targets, and the files that were named outside the workspace."""
        self._cake_dir = project.cake_dir
        self._logs = f"{self._cake_dir}/logs/"
        home = Path.home().resolve()
        self._own_instructions = home / ".cake/AGENTS.md"
        # The sandbox refuses a workspace around the home directory, so those files are the user's.
        self.workspace = self._cake_dir if home.is_relative_to(project.root) else project.root
        self._size = self._visited = self._lookups = 0

    def inside(self, path: Path) -> bool:
        return path.is_relative_to(self.workspace)

    def add_cake_dir(self) -> None:
        folder = self._cake_dir
        if not os.path.lexists(folder):
            return
        if os.path.islink(folder) or not os.path.isdir(folder):
            raise SetupError(f"{folder} must be a plain folder; replace it or use --ignore-project")
        # Even an empty one would hide the hooks and rules of the root's.
        if folder.parent != self.project.root:
            self.entries[folder] = TrustedFile("folder", b"")
        for path, entry in self.add_folder(folder).items():
            if path.suffix == ".md" and is_named_for_secrets(trace(path).end.name):
                raise SetupError(
                    f"{path} is a link to a file of secrets, which would be sent as a prompt; "
                    "remove it or use --ignore-project"
                )
            if entry:
                self.cake_files[str(path.relative_to(folder))] = entry
            elif not self.inside(trace(path).end):
                raise SetupError(
                    f"{path} is a link that leads out of the project, where trust cannot follow; "
                    "put a copy there or use --ignore-project"
                )

    def add_links(self, path: Path) -> Path:
        """Covers the way to `path` but not its contents. Returns where it leads."""
        self._lookups += 1
        if self._lookups > MAX_LOOKUPS:
            raise SetupError(
                f"hooks and MCP servers name more than {MAX_LOOKUPS:,} possible paths; "
                "move long commands into scripts, or use --ignore-project"
            )
        end, links = trace(path)
        for link, target in links.items():
            if self.inside(link):
                self.entries[link] = TrustedFile("link", os.fsencode(target))
            else:
                self.beyond[link] = target
        return end

    def add_file(self, path: Path) -> TrustedFile | None:
        """The regular file inside the workspace that `path` leads to, if any."""
        end = self.add_links(path)
        if not self.inside(end):
            if os.path.isfile(end):
                self.beyond[end] = None
            return None
        if end not in self.entries:
            if not os.path.lexists(end) or os.path.isdir(end):
                self.absent.add(end)
                return None
            self.entries[end] = self._read(end)
        if self.entries[end].kind in ("file", "executable"):
            self.named[path] = self.entries[end]
        return self.named.get(path)

    def add_folder(self, folder: Path) -> dict[Path, TrustedFile | None]:
        """Covers a tree, and says what each name in it leads to."""
        end = self.add_links(folder)
        if not self.inside(end):
            return {}
        self.trees.append(folder)
        self.folders.add(end)
        found: dict[Path, TrustedFile | None] = {}
        pending = [(folder, end)] if os.path.isdir(end) else []
        while pending:
            named, real = pending.pop()
            for item in _listing(real):
                self._visited += 1
                if self._visited > MAX_ENTRIES:
                    raise SetupError(
                        f"{folder} holds more than the {MAX_ENTRIES:,} entries that trust can "
                        "cover, or a loop of links; move some out or use --ignore-project"
                    )
                path = named / item.name
                if path == self._own_instructions or self._is_log(path, item):
                    continue
                if item.is_file(follow_symlinks=False):
                    place = path if named == real else real / item.name
                    if place not in self.entries:
                        self.entries[place] = self._read(place)
                    found[path] = self.named[path] = self.entries[place]
                elif os.path.isdir(path) and self.inside(end := self.add_links(path)):
                    self.folders.add(end)
                    pending.append((path, end))
                else:
                    found[path] = self.add_file(path)
        return found

    def include(self, other: "TrustedFiles") -> None:
        """Takes over what `other` has read, without reading it again."""
        self.entries = other.entries | self.entries
        self.absent |= other.absent
        self.folders |= other.folders
        self.trees += other.trees
        self.beyond |= other.beyond

    def add_same(self, earlier: "TrustedFiles") -> None:
        """Covers afresh all that `earlier` covers."""
        for folder in earlier.trees:
            self.add_folder(folder)
        for path in earlier.entries.keys() - self.entries.keys():
            if earlier.entries[path].kind == "folder":
                self.entries[path] = earlier.entries[path]
            elif earlier.entries[path].kind == "link":
                self.add_links(path)
            else:
                self.add_file(path)

    def _is_log(self, path: Path, item: os.DirEntry[str]) -> bool:
        """cake takes nothing from such a file, and a hook must be able to keep one."""
        named_so = item.name.endswith((".log", ".jsonl")) or str(path).startswith(self._logs)
        return named_so and item.is_file(follow_symlinks=False) and not os.access(item, os.X_OK)

    def _read(self, path: Path) -> TrustedFile:
        try:
            with open(path, "rb", opener=_open_plain) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode):
                    raise SetupError(f"{path} is not a regular file; remove it")
                self._size += status.st_size
                if self._size > MAX_BYTES:
                    raise SetupError(
                        f"with {path}, the files that trust covers pass the {MAX_BYTES >> 20} MiB "
                        'limit; move it out, or mark the hook that names it "sandboxed": true'
                    )
                data = file.read(status.st_size + 1)
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from error
        return TrustedFile("executable" if status.st_mode & 0o111 else "file", data)


def _open_plain(path: str, flags: int) -> int:
    # O_NONBLOCK, or a named pipe would hang the open.
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as items:
            return sorted(items, key=lambda item: item.name)
    except OSError as error:
        raise SetupError(f"cannot list {folder}: {error.strerror}") from error
