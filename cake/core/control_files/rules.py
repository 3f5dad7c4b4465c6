"""Which files the user's next git or cake command would run or obey, and what they may hold.

The monitor in bind mode, and apply, undo and diff, all go by these rules. To add one:

1. Name the file in `is_control_file`, or in `SEQUENCER_FILES` if git must be able to write it.
   Nothing that a run writes there is then kept.
2. If ordinary git work writes it too, give it a case in `ControlFileRules.safe_part`.
3. Add a row to tests/core/control_files/test_rules.py, which tries it in both modes.

The harmless options of git's configuration are `git_repository_options` in sandbox/grants.toml.
"""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

from cake.config.paths import trace
from cake.core.control_files import git_config, layout
from cake.core.control_files.git_config import HostGit, Option
from cake.core.control_files.settings import SETTINGS_FILES, by_name, values_in
from cake.core.disk import Disk
from cake.core.entries import (
    Change,
    Entry,
    ancestors,
    basename,
    is_dir,
    is_file,
    is_link,
    parent,
    within,
)
from cake.core.sandbox.defaults import defaults, matches
from cake.core.sandbox.paths import planted_link

MAX_BYTES = 1 << 22
"""A longer control file is not read, and so never passes for harmless."""
SEQUENCER_FILES = ("rebase-merge/git-rebase-todo", "rebase-merge/strategy", "sequencer/opts")
"""What `git rebase --continue` and its kin obey."""

_GIT_SETTINGS = frozenset({"config", "config.worktree", "commondir"})
_GIT_INFO = frozenset({"alternates", "http-alternates", "attributes"})
_GIT_FOLDERS = frozenset({"hooks", "remotes", "branches"})
# Git writes through a link in these, or at the top. Other folders may be work trees.
_WRITTEN_FOLDERS = (
    *("info", "lfs", "logs", "modules", "objects", "rebase-apply", "rebase-merge", "refs"),
    *("lost-found", "reftable", "rr-cache", "sequencer", "svn", "worktrees"),
)
# They say where a program with a relative path is looked for.
_PLACE_OPTIONS = ("core.worktree", "core.bare")
_SPARSE_OPTIONS = ("core.sparsecheckout", "core.sparsecheckoutcone", "index.sparse")
_HOOK_NAME = (
    r"(applypatch|commit|fsmonitor|p4|post|pre|prepare|proc|push|reference|sendemail)-[\w-]+|update"
)
_REF_LINES = rb"((ref: |[0-9a-f]{40})[^\n]*\n)*"
_EXEC_LINE = rb"(?m)^\s*(?:x|exec)\s.*\n?"
_HEAD_TEXT = rb"ref:|[0-9a-fA-F]{40}"


def is_control_file(relative_path: str) -> bool:
    """Whether git or cake would run or obey a file or link at this path in the workspace.

    `.git` itself counts, since a file or link there sends git to any folder. For a git directory
    of another name, put `.git/` before the path inside it.
    """
    # The file system may ignore case.
    parts = relative_path.casefold().split("/")
    return ".cake" in parts or any(
        part == ".git" and _controls_git(parts[index + 1 :]) for index, part in enumerate(parts)
    )


def is_hook_name(name: str) -> bool:
    return bool(re.fullmatch(_HOOK_NAME, name.casefold()))


def _controls_git(parts: list[str]) -> bool:
    if not parts:
        return True
    if parts[0] == "modules":
        # A submodule's name may hold slashes, so its git directory can start at any depth.
        # It may hold `hooks` too. So only git's own names count here, and the callers know the
        # rest of a real hook folder by the repository around it.
        is_hook = parts[-2:-1] == ["hooks"] and is_hook_name(parts[-1])
        named = (_is_setting(parts[start:], frozenset()) for start in range(2, len(parts)))
        return len(parts) > 2 and (is_hook or parts[-1] == "hooks" or any(named))
    if parts[0] == "worktrees":
        return len(parts) > 2 and _controls_git(parts[2:])
    return _is_setting(parts, _GIT_FOLDERS)


def _is_setting(parts: list[str], folders: frozenset[str]) -> bool:
    if parts[0] in folders:
        return not parts[-1].endswith(".sample")
    if len(parts) == 1:
        return parts[0] in _GIT_SETTINGS
    return parts[:-1] in (["info"], ["objects", "info"]) and parts[-1] in _GIT_INFO


def needs_check(relative_path: str, *, link: bool) -> bool:
    """A control file, or what git writes itself and later obeys or writes through."""
    if is_control_file(relative_path):
        return True
    if (inner := relative_path.removeprefix(".git/")) == relative_path:
        return False
    top, below, _ = inner.casefold().partition("/")
    return inner.endswith(SEQUENCER_FILES) or (link and (top in _WRITTEN_FOLDERS or not below))


def is_git_dir(has: Callable[[str], object]) -> bool:
    """Git takes such a folder for a repository, whatever its name. A worktree's HEAD will do."""
    if has("HEAD"):
        return bool(has("commondir") or (has("objects") and has("refs")))
    return bool(has("worktrees") and has("objects") and has("refs"))


class Tree(Protocol):
    """The files as they would be once all that is being judged is in place."""

    def entry(self, path: str) -> Entry | None: ...

    def read(self, entry: Entry | None) -> bytes | None:
        """None for anything but a file of at most `MAX_BYTES` whose content can be had."""

    def existed(self, path: str) -> bool:
        """Whether something was at `path` before."""


class ChangedTree:
    """The disk with changes on top. `read` gives an entry's content, up to a limit."""

    def __init__(
        self, disk: Disk, read: Callable[[Entry, int], bytes | None], changes: Iterable[Change]
    ) -> None:
        self._disk, self._read = disk, read
        self._changes = {change.path: change for change in changes}

    def entry(self, path: str) -> Entry | None:
        return self._changes[path].new if path in self._changes else self._disk.entry(path)

    def read(self, entry: Entry | None) -> bytes | None:
        return self._read(entry, MAX_BYTES) if entry and is_file(entry) else None

    def existed(self, path: str) -> bool:
        return bool(self._changes[path].old if path in self._changes else self._disk.entry(path))


class ControlFileRules:
    """`roots` are the writable folders, and `git_dirs` the workspace's own git directories.

    A repository that is not in a `.git` folder can be swapped later, with no change to the `.git`
    file that names it. So only a caller that checks such files again and again may vouch for one,
    through `is_plain_repository`.
    """

    def __init__(
        self,
        tree: Tree,
        workspace: str,
        roots: Sequence[str],
        git_dirs: Sequence[str],
        is_plain_repository: Callable[[str], bool] | None = None,
    ) -> None:
        self._tree, self._workspace, self._roots = tree, workspace, roots
        self._git_dirs = (f"{workspace}/.git", *git_dirs)
        self._is_plain_repository = is_plain_repository
        self._repositories: dict[str, tuple[str, ...]] = {}

    def safe_part(self, path: str, new: Entry, old: Entry | None = None) -> bytes | None:
        """What may stay of a control file: all of its content, a part of it, or None."""
        name, folder = basename(path), parent(path)
        if self.lies_in(".cake", path):
            return None
        if is_dir(new):  # Its files are looked at one by one.
            return b"" if name in _GIT_FOLDERS and self._tree.entry(f"{folder}/HEAD") else None
        if (text := self._tree.read(new)) is None:
            return None
        if self._is_a_ref(path, new):
            return text
        if self._is_among_hooks(path):
            return text if name.endswith(".sample") else None
        match name:
            case "config" | "config.worktree":
                return self._safe_config(folder, text, self._tree.read(old) or b"")
            case "git-rebase-todo" if path.endswith(SEQUENCER_FILES):
                known = re.findall(_EXEC_LINE, self._tree.read(old) or b"")
                return re.sub(_EXEC_LINE, lambda line: line[0] if line[0] in known else b"", text)
            case ".git":
                plain = folder not in self._roots and self._names_plain_repository(folder, text)
            case "commondir":
                plain = text.rstrip(b"\n") == b"../.." and self._is_a_worktrees_own(folder)
            case "alternates" if folder.endswith("/objects/info"):
                plain = all(self._target(parent(folder), line) for line in text.splitlines())
            case "strategy" | "opts":  # Git runs a merge strategy with a slash from the work tree.
                plain = path.endswith(SEQUENCER_FILES) and b"/" not in text
            case "HEAD":  # Checked only where it would turn a folder into a repository.
                plain = not re.match(_HEAD_TEXT, text)
            case _:
                plain = False
        return text if plain else None

    def merged_settings(
        self, change: Change, current: Entry | None, *, trusted: bool
    ) -> bytes | None:
        """What a repository's settings hold once `change` is made to `current`, key by key.

        The user's own keys stay. Unless the change is `trusted`, so do those that could run a
        program. None for any other file, and for one that comes or goes whole.
        """
        path, folder = change.path, parent(change.path)
        if basename(path) not in SETTINGS_FILES or not self._is_git_dir(folder):
            return None
        old, new, now = map(self._tree.read, (change.old, change.new, current))
        if old is None or new is None or now is None:
            return None
        from cake.core.control_files.edits import merge_settings  # It loads pydantic.

        merged = merge_settings(self._git, path, old, new, now)
        if trusted or merged is None:
            return merged
        return now if self._is_own_setting(change) else self._safe_config(folder, merged, now)

    def is_harmless(self, path: str, new: Entry, old: Entry | None = None) -> bool:
        """Whether a control file may stay as it is."""
        return self.safe_part(path, new, old) == (self._tree.read(new) or b"")

    def forbids(self, change: Change, *, checked: bool = False) -> bool:
        """Whether a change to any path would give a run a say in what git or cake does.

        `checked` says that the monitor has passed it, so git need not be asked about an edit.
        """
        path, old, new = change
        if change.is_folder:
            # Even an empty one stands in for the project's when cake starts there.
            return old is None and self.lies_in(".cake", path)
        is_new_edit = old and not checked and not self.is_in_gits_own(path)
        if is_new_edit and path in self._named_by_settings:
            return True
        if new is None or is_dir(new):
            is_control = self._is_control_by_name(path) and not self._is_a_ref(path, old)
            return is_control and not self._goes_with_its_folder(path)
        if self._is_own_setting(change):
            return True
        if is_link(new) and self.lies_in(".git", path):
            return True  # Git's add-ons write through links in folders of their own.
        inner = [f".git{path.removeprefix(top)}" for top in self._repositories_around(path)]
        names = [self._relative(path), *inner]
        if any(
            needs_check(name, link=is_link(new)) for name in names
        ) or self._activates_repository(change):
            return not self.is_harmless(path, new, old)
        if is_link(new) and any(within(place, path) for place in self._named_by_settings):
            return True
        if old or (path.endswith(".sample") and self.is_in_gits_own(path)):
            return False
        return any(within(path, place) for place in self._named_by_settings)

    def is_in_gits_own(self, path: str) -> bool:
        """No checkout can write there. Anywhere else, a repository may have come with a clone."""
        return self.lies_in(".git", path) or any(within(path, top) for top in self._git_dirs)

    def lies_in(self, name: str, path: str) -> bool:
        return name in self._relative(path).casefold().split("/")

    def _is_own_setting(self, change: Change) -> bool:
        """The settings of a repository that the workspace already had are never the run's."""
        folder = parent(change.path)
        if basename(change.path) == "config.worktree":
            is_own = any(within(folder, top) for top in self._git_dirs)
            is_sparse = not change.old and self._only_makes_sparse(change.new)
            return is_own and not is_sparse and self._tree.existed(f"{folder}/HEAD")
        return any(
            change.path in (f"{top}/config", f"{top}/objects/info/alternates")
            and self._tree.existed(f"{top}/config")
            for top in self._git_dirs
        )

    def _only_makes_sparse(self, entry: Entry | None) -> bool:
        """Without these, git would not know why the files of a sparse checkout are missing."""
        options = self._git.parse(self._tree.read(entry) or b"")
        return bool(options and all(each.name in _SPARSE_OPTIONS for each in options))

    def _is_among_hooks(self, path: str) -> bool:
        """A hook may run all the files in a folder such as `pre-commit.d`, whatever their names."""
        return any(
            folder.endswith("/.git/hooks") or self._is_git_dir(parent(folder))
            for folder in ancestors(path)
            if basename(folder) == "hooks" and self._is_writable(folder)
        )

    def _is_git_dir(self, folder: str) -> bool:
        return is_git_dir(lambda name: self._tree.entry(f"{folder}/{name}"))

    def _is_a_ref(self, path: str, entry: Entry | None) -> bool:
        """A submodule's branch `config` or `hooks/update`, or its log, which can mean no more."""
        is_named_so = re.search(r"/modules/.+/refs/.*(hooks(/[^/]+)?|config)$", path)
        if not (is_named_so and entry) or entry.mode & 0o111:
            return False
        text = self._tree.read(entry)
        return text is not None and bool(re.fullmatch(_REF_LINES, text))

    def _is_a_worktrees_own(self, folder: str) -> bool:
        """Two levels up must be a repository whose settings are checked, unlike `.git/modules`."""
        config = f"{parent(parent(folder))}/config"
        is_checked = self._is_control_by_name(config) or not self.is_in_gits_own(config)
        return basename(parent(folder)) == "worktrees" and is_checked

    def _safe_config(self, git_dir: str, text: bytes, old: bytes) -> bytes | None:
        if not self._tree.entry(f"{git_dir}/HEAD") or (options := self._git.parse(text)) is None:
            return None
        known = values_in(self._git, old)
        programs = [each for each in options if not self._runs_nothing(each, git_dir)]
        doubtful = {each.name for each in programs if each.value not in known.get(each.name, [])}
        values = by_name(options)
        if any(each.name in known for each in programs):
            # The user's relative paths would name other files in another work tree.
            doubtful |= {name for name in _PLACE_OPTIONS if values.get(name) != known.get(name)}
        return self._git.edit(text, {name: known.get(name, []) for name in doubtful})

    def _runs_nothing(self, option: Option, git_dir: str) -> bool:
        if option.name == "core.worktree":
            return self._target(git_dir, option.value) is not None
        is_program = git_config.names_a_program(option.value)
        return not is_program and matches(option.name, defaults("grants")["git_repository_options"])

    def _names_plain_repository(self, folder: str, text: bytes) -> bool:
        """`git status` at the root obeys a repository that a submodule's `.git` file names."""
        name = text.removeprefix(b"gitdir: ").rstrip(b"\r\n")
        if (target := self._target(folder, name)) is None:
            return False
        # A detour such as `a/..` leads elsewhere once `a` is a link.
        is_direct = os.path.normpath(name) == name and self.is_in_gits_own(target)
        if is_direct and self._is_control_by_name(f"{target}/config"):
            return True
        return bool(self._is_plain_repository and self._is_plain_repository(target))

    def _target(self, base: str, text: bytes | str) -> str | None:
        """Where `text` leads, unless it leaves the writable folders or passes a link in them.

        Only those folders are checked, and a link in them leads wherever a run wants.
        """
        name = os.fsdecode(text)
        if "\0" in name or name.startswith('"'):
            return None
        place = "/" if name.startswith("/") else base
        for part in name.split("/"):
            place = os.path.normpath(os.path.join(place, part))
            if not self._is_writable(place):
                route = trace(Path(place))
                if planted_link(route, [Path(root) for root in self._roots]):
                    return None
                place = str(route.end)
            elif is_link(self._tree.entry(place)):
                return None
        return place if self._is_writable(place) else None

    def _is_writable(self, path: str) -> bool:
        return any(within(path, root) for root in self._roots)

    def _relative(self, path: str) -> str:
        return path.removeprefix(f"{self._workspace}/") if path != self._workspace else ""

    def _is_control_by_name(self, path: str) -> bool:
        inner = [f".git{path.removeprefix(top)}" for top in self._git_dirs if within(path, top)]
        return any(map(is_control_file, [self._relative(path), *inner]))

    def _goes_with_its_folder(self, path: str) -> bool:
        for folder in ancestors(path):
            is_top = folder in self._git_dirs or basename(folder) == ".git"
            if is_top or not self._is_control_by_name(folder):
                return not is_dir(self._tree.entry(folder))
        return False

    def _repositories_around(self, path: str) -> tuple[str, ...]:
        unknown = []
        for folder in ancestors(path):
            if folder in self._repositories or not self._is_writable(folder):
                break
            unknown.append(folder)
        found = self._repositories.get(folder, ())
        for folder in reversed(unknown):
            if self._is_repository(folder, nested=bool(found)):
                found = (*found, folder)
            self._repositories[folder] = found
        return found

    def _is_repository(self, folder: str, *, nested: bool) -> bool:
        if folder in self._git_dirs or basename(folder) == ".git":
            return True
        # The rest could come with a later change. But a repository has HEADs among its refs too.
        if not nested and self._is_head(self._tree.entry(f"{folder}/HEAD")):
            return True
        return self._is_git_dir(folder)

    def _is_head(self, entry: Entry | None) -> bool:
        # Git reads only the start, so padding a HEAD past the limit must not hide it.
        text = self._tree.read(entry)
        return is_link(entry) or (
            is_file(entry) and (text is None or bool(re.match(_HEAD_TEXT, text)))
        )

    def _activates_repository(self, change: Change) -> bool:
        """Whether a new HEAD would give power to files that were carried over without it."""
        path, folder = change.path, parent(change.path)
        if basename(path) != "HEAD" or self.is_in_gits_own(path):
            return False
        if re.match(_HEAD_TEXT, self._tree.read(change.old) or b""):
            return False
        obeyed = (f"{folder}/{name}" for name in (*_GIT_SETTINGS, "hooks", "modules", "worktrees"))
        return folder in self._roots or any(map(self._tree.existed, obeyed))

    @cached_property
    def _git(self) -> HostGit:
        return HostGit([Path(root) for root in self._roots])

    @cached_property
    def _named_by_settings(self) -> list[str]:
        """Hooks, scripts and included files that the user's git settings name, present or not."""
        workspace = Path(self._workspace)
        git_dirs = layout.git_dirs(workspace, [Path(root) for root in self._roots])
        options = self._git.options(workspace, git_dirs)
        named = git_config.hook_paths(workspace, git_dirs, options, self._git)
        # A run can write where a link leads, or put a folder in the link's place.
        places = {*map(os.path.normpath, named), *(str(trace(path).end) for path in named)}
        return [place for place in places if not within(self._workspace, place)]
