"""Tells what ordinary git work writes into a control file from what would run something."""

import os
import re
import stat
from pathlib import Path

from cake.core.control_files.disk import Entry
from cake.core.control_files.git_config import HostGit, Option, config_text
from cake.core.control_files.ordinary import (
    EXEC_LINE,
    is_harmless_option,
    is_head,
    is_plain_commondir,
    is_plain_strategy,
)
from cake.core.control_files.search import find_control_files
from cake.core.sandbox.paths import follow, inside
from cake.core.sandbox.policy import Policy

POINTERS = (".git", "commondir")
_CONFIGS = ("config", "config.worktree")


class Inspector:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._git = HostGit(policy.writable)

    def is_harmless(self, path: Path, entry: Entry) -> bool:
        return self.defused(path, entry, b"") == (entry.content or b"")

    def is_in_gits_own(self, path: Path) -> bool:
        """No checkout can write there. Anywhere else, a repository may have come with a clone."""
        return self.lies_in(".git", path) or inside(path, self._policy.git_dirs)

    def lies_in(self, name: str, path: Path) -> bool:
        return f"/{name}/" in f"{path}/".removeprefix(str(self._policy.workspace)).casefold()

    def defused(self, path: Path, new: Entry, old: bytes) -> bytes | None:
        """`new.content` itself if it adds no authority to `old`, else a safe part, or None."""
        text, in_git_dir = new.content, os.path.lexists(path.parent / "HEAD")
        if self.lies_in(".cake", path):
            return None
        if stat.S_ISDIR(new.mode):  # Its files are looked at one by one.
            return b"" if in_git_dir and path.name in ("hooks", "branches", "remotes") else None
        if text is None or not stat.S_ISREG(new.mode):
            return None
        if path.parent.name == "hooks":
            return text if path.name.endswith(".sample") else None
        if path.name in _CONFIGS:
            return self._defused_config(path, text, old) if in_git_dir else None
        if path.name == "git-rebase-todo":
            approved = re.findall(EXEC_LINE, old)
            return re.sub(EXEC_LINE, lambda line: line[0] if line[0] in approved else b"", text)
        return text if self._is_plain(path, text) else None

    def _target(self, base: Path, text: bytes | str) -> Path | None:
        """The search covers the writable folders only, so nothing may lead git out of them."""
        name, writable = os.fsdecode(text), self._policy.writable
        if "\0" in name or name.startswith('"'):
            return None
        route = follow(base / name)
        plain = inside(route.real, writable) and not route.planted_link(writable)
        return route.real if plain else None

    def _is_plain_repository(self, folder: Path) -> bool:
        """`git status` at the root obeys a repository that a submodule's `.git` file names."""
        if self.is_in_gits_own(folder):
            return True
        common = folder.parent.parent if folder.parent.name == "worktrees" else folder
        return inside(common, self._policy.writable) and all(
            self.is_in_gits_own(path) or self.is_harmless(path, entry)
            for path, entry in find_control_files(common).items()
        )

    def _is_plain(self, path: Path, text: bytes) -> bool:
        match path.name:
            case ".git":
                target = self._target(path.parent, text.removeprefix(b"gitdir: ").rstrip(b"\r\n"))
                nested = path.parent not in self._policy.writable
                return nested and target is not None and self._is_plain_repository(target)
            case "commondir":
                return is_plain_commondir(str(path), text)
            case "alternates":
                return all(self._target(path.parent.parent, line) for line in text.splitlines())
            case "strategy" | "opts":
                return path.parent.name in ("rebase-merge", "sequencer") and is_plain_strategy(text)
            case "HEAD":  # With one, git takes the workspace itself for a bare repository.
                return not is_head(text)
        return False

    def _defused_config(self, path: Path, text: bytes, old: bytes) -> bytes | None:
        options = self._git.parse(text)
        if options is None:
            return None
        approved = (self._git.parse(old) if old else None) or []
        kept = [each for each in options if each in approved or self._runs_nothing(each, path)]
        if kept == options:
            return text
        return old or os.fsencode(config_text((each.name, each.value) for each in kept))

    def _runs_nothing(self, option: Option, file: Path) -> bool:
        if option.name == "core.worktree":
            return self._target(file.parent, option.value) is not None
        return is_harmless_option(option.name, option.value)


def only_adds_to_a_log(path: Path, new: Entry, old: Entry | None) -> bool:
    """A hook on the host may keep one in `.cake/`, and cake takes nothing from it."""
    in_logs = "/.cake/logs/" in f"{path}/"
    if stat.S_ISDIR(new.mode):
        return in_logs
    plain = stat.S_ISREG(new.mode) and not new.mode & 0o111
    grown = not old or new.content is None or new.content.startswith(old.content or b"")
    return plain and grown and (in_logs or path.name.endswith((".log", ".jsonl")))
