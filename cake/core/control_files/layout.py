"""Finds the parts of the workspace's repository that lie outside it.

A `.git` file or an `alternates` file may have come in an archive, or be the model's work. So what
it names is opened only on evidence that lies there, out of such a writer's reach.
"""

import itertools
import os
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from cake.config.paths import ResolvedPath, trace
from cake.core.control_files.git_config import HostGit, values_of
from cake.core.sandbox.paths import inside, planted_link, read_small

_MAX_FILES_TRIED = 200
MAX_SEARCHED_INDEX_BYTES = 1 << 26
_SECONDS_OF_ONE_COMMAND = 2
_MAX_ALTERNATES = 20


def pointer(file: Path, base: Path) -> Path | None:
    """Where a `.git`, `gitdir` or `commondir` file leads."""
    text = _pointer_text(file)
    return trace(base / text).end if text else None


def _pointer_text(file: Path) -> str:
    text = os.fsdecode(read_small(file, 4096)).removeprefix("gitdir: ").rstrip("\r\n")
    return "" if "\0" in text else text


def way_to_git_dir(workspace: Path) -> ResolvedPath:
    """Where `.git` leads, be it a folder, a link or a file, with the links on the way."""
    first = trace(workspace / ".git")
    second = trace(workspace / (_pointer_text(first.end) or first.end))
    return ResolvedPath(second.end, {**first.links, **second.links})


def named_git_dir(workspace: Path) -> Path:
    """The folder with the repository's objects and settings, if `.git` is to be believed."""
    own = way_to_git_dir(workspace).end
    is_worktree = own.parent.name == "worktrees" and os.path.isfile(own / "commondir")
    return own.parent.parent if is_worktree else own


def outside_git_dir(workspace: Path) -> Path | None:
    """The workspace's repository, where that lies outside it and shows that it is its own."""
    own, common = way_to_git_dir(workspace).end, named_git_dir(workspace)
    if inside(own, [workspace]) or not _is_repository(common):
        return None
    if own != common:
        points_back = pointer(own / "gitdir", own) == workspace / ".git"
        return common if points_back or _indexes(own, workspace) else None
    # An archive can spill a repository's files into the folder that it is unpacked in.
    if inside(workspace, [own]):
        return None
    options = HostGit([workspace, own]).parse(read_small(own / "config")) or []
    if back := values_of("core.worktree", options)[-1:]:
        route = trace(own / back[0])
        return own if route.end == workspace and not planted_link(route, [own, workspace]) else None
    is_new = values_of("core.bare", options) == ["false"] and _made_together(own, workspace)
    return own if is_new or _indexes(own, workspace) else None


def _is_repository(folder: Path) -> bool:
    return os.path.isfile(folder / "config") and os.path.isdir(folder / "objects")


def _made_together(git_dir: Path, workspace: Path) -> bool:
    """Whether one `git init` made both, and nothing has been added since."""
    if git_dir.name == ".git" or os.path.lexists(git_dir / "index"):
        return False
    with suppress(OSError):
        made = [os.lstat(path).st_ctime for path in (git_dir / "objects/info", workspace / ".git")]
        return abs(made[0] - made[1]) < _SECONDS_OF_ONE_COMMAND
    return False


def _indexes(git_dir: Path, workspace: Path) -> bool:
    """Whether the index knows one of the workspace's files by name, inode and time of change."""
    index = read_small(git_dir / "index", MAX_SEARCHED_INDEX_BYTES)
    for path in itertools.islice(_files_from_the_top(workspace), _MAX_FILES_TRIED):
        with suppress(OSError):
            status, name = os.lstat(path), os.fsencode(path.relative_to(workspace))
            changed = struct.pack(">II", *divmod(status.st_ctime_ns, 10**9))
            inode = struct.pack(">I", status.st_ino & 0xFFFFFFFF)
            # An entry has its inode at byte 20, and the length of its name after either hash.
            length = struct.pack(">H", len(name))
            entry = b"%b.{12}%b(.{36}|.{48})%b" % tuple(map(re.escape, (changed, inode, length)))
            if re.search(entry, index, re.DOTALL):
                return True
    return False


def _files_from_the_top(workspace: Path) -> Iterator[Path]:
    folders = [workspace]
    for folder in folders:
        _, below, files = next(os.walk(folder), ("", [], []))
        yield from (folder / name for name in files)
        folders += (folder / name for name in below if not os.path.islink(folder / name))


def git_dirs(workspace: Path, writable: Sequence[Path]) -> list[Path]:
    """The workspace's git directory, with those of its worktrees and submodules."""
    named = named_git_dir(workspace)
    is_open = inside(named, [workspace]) or (inside(named, writable) and _is_repository(named))
    if not is_open or not os.path.isdir(named):
        return []
    found = [named]
    for folder in found:
        for group in ("worktrees", "modules"):
            found += _repositories_in(folder / group)
    return found


def _repositories_in(folder: Path) -> Iterator[Path]:
    if not os.path.islink(folder):
        for parent, folders, files in os.walk(folder):
            if "HEAD" in files:
                folders.clear()
                yield Path(parent)


def alternates(git_dirs: Sequence[Path], writable: Sequence[Path]) -> dict[Path, bool]:
    """The outside folders that objects are borrowed from, and whether each may be shown."""
    found: dict[Path, bool] = {}
    for git_dir in git_dirs:
        borrowers = [git_dir / "objects"]
        for objects in itertools.islice(borrowers, _MAX_ALTERNATES):
            lines = os.fsdecode(read_small(objects / "info/alternates")).splitlines()
            for line in lines[:_MAX_ALTERNATES]:
                route = trace(named := objects / line.replace("\0", ""))
                if inside(route.end, writable) or found.get(named) or not os.path.isdir(route.end):
                    continue
                found[named] = not planted_link(route, writable) and (
                    objects != borrowers[0] or _shares_a_commit(git_dir, route.end, writable)
                )
                borrowers += [route.end] if found[named] else []
    return found


def _shares_a_commit(git_dir: Path, objects: Path, writable: Sequence[Path]) -> bool:
    """Only someone who knows the other repository can name a commit of it."""
    if objects.name != "objects" or not _is_repository(objects.parent):
        return False
    loose = (Path(top, name) for top, _, names in os.walk(git_dir / "refs") for name in names)
    files = [git_dir / "packed-refs", git_dir / "logs/HEAD", *itertools.islice(loose, 100)]
    names = re.findall(rb"\b[0-9a-f]{40,64}\b", b"\n".join(map(read_small, files)))
    return HostGit(writable).has_a_commit(objects.parent, names[:1000])
