"""`--worktree`: a checkout of its own for one run, removed afterwards only if nothing changed."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from cake.config.load import hide_patterns
from cake.config.options import Options
from cake.config.project import Project
from cake.core.changes.tracker import has_any_pending
from cake.core.control_files.git_config import OFFLINE, HostGit, with_settings, without_filters
from cake.core.sandbox.hide import HiddenPaths
from cake.core.sandbox.paths import inside
from cake.errors import SetupError
from cake.text import read_typed, some

_LFS = {
    "filter.lfs.clean": "git-lfs clean -- %f",
    "filter.lfs.smudge": "git-lfs smudge -- %f",
    "filter.lfs.process": "git-lfs filter-process",
}


@contextmanager
def enter_worktree(
    project: Project, options: Options, say: Callable[[str], None]
) -> Iterator[Project]:
    name = options.worktree or os.urandom(3).hex()
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise SetupError(f"a worktree name has letters, digits, - and _ only, unlike {name!r}")
    origin, branch = project.root, f"cake/{name}"
    # Beside the repository, where neither checkout's tools or sandbox take in the other.
    root = origin.with_name(f"{origin.name}.worktrees") / name
    created = not (root / ".git").exists()
    if created:
        included = _included(project, options)
        _git(origin, "worktree", "add", "--quiet", "--no-checkout", "-b", branch, str(root), "HEAD")
        try:
            _check_out(origin, root, say)
        except BaseException:
            _remove(origin, root, branch)
            raise
        _copy(included, origin, root)
    cwd = (root / project.cwd.relative_to(origin)).resolve()
    place = Project(cwd if cwd.is_dir() and cwd.is_relative_to(root) else root, root, origin)
    start = _state(origin, root, branch) if created else None
    say(f"worktree: {root} (branch {branch})")
    try:
        yield place
    finally:
        if created and not has_any_pending(place) and _state(origin, root, branch) == start:
            _remove(origin, root, branch)
            say("removed the worktree, since nothing in it changed")
        else:
            say(f"kept the worktree: cd {root}")


def _check_out(origin: Path, root: Path, say: Callable[[str], None]) -> None:
    """With the user's own filters only: the repository may have come in an archive."""
    # Read in the worktree, since an include can apply to its folder or its branch alone.
    settings = without_filters(_git(root, "config", "--list", "--name-only", "-z").split("\0"))
    for scope, _, name, value in HostGit([origin]).options(root, []):
        if scope in ("system", "global") and name in settings:
            settings[name] = value
    has_lfs = bool(_LFS.keys() & settings and shutil.which("git-lfs"))
    settings |= _LFS if has_lfs else {}
    _git(root, "reset", "--quiet", "--hard", "--no-recurse-submodules", settings=settings)
    if has_lfs and _git(root, "ls-files", ":(attr:filter=lfs)"):
        _git(root, "lfs", "checkout", settings=settings)
    unused = [name for name, value in settings.items() if not value]
    if skipped := [name for name in unused if name.endswith((".smudge", ".process"))]:
        say(f"checked out without the repository's {some(skipped)}, which could run anything")


def _remove(origin: Path, root: Path, branch: str) -> None:
    _git(origin, "worktree", "remove", "--force", str(root))
    _git(origin, "branch", "--quiet", "-D", branch)
    if not any(root.parent.iterdir()):
        root.parent.rmdir()


def _git(folder: Path, *args: str, settings: Mapping[str, str] | None = None) -> str:
    """Neither git nor Git LFS asks a remote, for which the repository could name any program."""
    offline = os.environ | OFFLINE | {"GIT_LFS_SKIP_SMUDGE": "1"}
    # These, or `core.worktree`, would aim the checkout's `reset --hard` at other files.
    for name in ("GIT_DIR", "GIT_COMMON_DIR", "GIT_INDEX_FILE"):
        offline.pop(name, None)
    offline["GIT_WORK_TREE"] = str(folder)
    command = ["git", "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false", *args]
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=with_settings(offline, settings or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except FileNotFoundError as error:
        raise SetupError("--worktree needs git; install it") from error
    if done.returncode:
        cause = os.fsdecode(done.stderr).strip()
        raise SetupError(
            f"--worktree needs a git repository with a commit, and a new name: {cause}"
        )
    return os.fsdecode(done.stdout)


def _included(project: Project, options: Options) -> list[str]:
    """The untracked files that `.worktreeinclude` names, such as `.env`."""
    origin = project.root
    path = origin / ".worktreeinclude"
    if not path.is_file() or not path.resolve().is_relative_to(origin):
        return []
    lines = (line.strip() for line in read_typed(path).split("\n"))
    patterns = [f"--exclude={line}" for line in lines if line and not line.startswith("#")]
    listed = _git(origin, "ls-files", "-z", "--others", "--ignored", *patterns) if patterns else ""
    # The model can edit `.worktreeinclude`, and a copy of a hidden file may not be hidden.
    with closing(HiddenPaths(hide_patterns(project, options), origin)) as hidden:
        paths = hidden.paths
    return [name for name in listed.split("\0")[:-1] if not inside(origin / name, paths)]


def _copy(names: list[str], origin: Path, root: Path) -> None:
    for name in names:
        source, target = origin / name, root / name
        # A committed link on the way to the target could lead anywhere.
        if target.resolve() == target and not name.endswith("/"):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, target, follow_symlinks=False)


def _state(origin: Path, root: Path, branch: str) -> tuple[object, ...]:
    """Taken without `git status`, which overlooks ignored files and obeys the tree's own config."""
    listing = _git(origin, "worktree", "list", "--porcelain").split("\n\n")
    head = [entry for entry in listing if entry.startswith(f"worktree {root}\n")]
    tip = _git(origin, "for-each-ref", "--format=%(objectname)", f"refs/heads/{branch}")
    # Not ctime, which a snapshot's hard links move.
    files = {
        (folder, name): (status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns)
        for folder, folders, names in os.walk(root)
        for name in folders + names
        for status in [os.lstat(os.path.join(folder, name))]
    }
    return head, tip, files
