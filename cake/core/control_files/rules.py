"""Tells which changes would make the user's next git or cake command run or obey something."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from cake.config.paths import config_home
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Store
from cake.core.control_files import ordinary as harmless
from cake.core.control_files.names import is_control_file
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

_MAX_BYTES = 1 << 20
# Deliberately less than git accepts: quotes, escapes and continued lines could hide an option.
_SECTION = r'\[(\w+)(?: "([^"\\]*)")?\]'
_OPTION = r'([A-Za-z][\w-]*) *= *([^"\\#;\x00-\x1f]*)'


class Authority:
    """Judges each change by the tree that all of them together would leave."""

    def __init__(self, store: Store, roots: Roots, changes: Iterable[Change]) -> None:
        self._store, self._roots = store, roots
        self._changes = {change.path: change for change in changes}
        self._bare: dict[str, str | None] = {}

    def is_in(self, change: Change) -> bool:
        path, old, new = change
        if change.is_folder:
            return False
        if new is None or is_dir(new):
            return self._roots.is_control(path) and not self._goes_with_its_folder(path)
        inner = self._roots.in_git(path) or self._in_bare_repository(path)
        if inner and is_link(new):
            # It could lead git to settings anywhere.
            return True
        if self._roots.is_control(path) or (inner and is_control_file(f".git/{inner}")):
            return not self._is_ordinary(path, new, inner)
        if inner:
            return self._runs_when_continued(inner, new) or self._wakes_repository(change)
        return old is None and any(within(path, place) for place in self._named_by_settings)

    def _after(self, path: str) -> Entry | None:
        return self._changes[path].new if path in self._changes else self._store.disk.entry(path)

    def _text(self, entry: Entry | None) -> bytes | None:
        return self._store.read(entry, _MAX_BYTES) if is_file(entry) else None

    def _goes_with_its_folder(self, path: str) -> bool:
        is_control = self._roots.is_control
        ruled = next(a for a in ancestors(path) if a.endswith("/.git") or not is_control(a))
        return ruled in self._changes and not is_dir(self._changes[ruled].new)

    def _in_bare_repository(self, path: str) -> str | None:
        """Git takes a folder with a HEAD for a repository, whatever its name."""
        unknown = []
        for folder in ancestors(path):
            if folder in self._bare:
                break
            unknown.append(folder)
            if folder in self._roots.paths:
                break
        found = self._bare.get(folder)
        for folder in reversed(unknown):
            if not found and (head := self._after(f"{folder}/HEAD")):
                # Git reads only the start, so padding a HEAD past the limit must not hide it.
                text = self._text(head)
                valid = is_file(head) and (text is None or harmless.is_head(text))
                found = folder if valid or is_link(head) else None
            self._bare[folder] = found
        return found and path[len(found) + 1 :]

    def _wakes_repository(self, change: Change) -> bool:
        """Whether a new HEAD would give power to files that were carried over without it."""
        folder = parent(change.path)
        if change.path != f"{folder}/HEAD" or self._roots.in_git(change.path):
            return False
        names = ("config", "commondir", "hooks", "modules", "worktrees")
        return folder in self._roots.paths or any(
            (path := f"{folder}/{name}") not in self._changes and self._after(path)
            for name in names
        )

    def _runs_when_continued(self, inner: str, new: Entry) -> bool:
        is_todo = inner.endswith("/git-rebase-todo")
        if not (is_todo or inner.endswith(("rebase-merge/strategy", "sequencer/opts"))):
            return False
        if (text := self._text(new)) is None:
            return True
        if is_todo:
            return bool(re.search(harmless.EXEC_LINE, text))
        return not harmless.is_plain_strategy(text)

    def _is_ordinary(self, path: str, new: Entry, inner: str | None) -> bool:
        """Whether it is no more than `git init`, `clone`, `worktree add` or `submodule` writes."""
        name, folder, data = basename(path), parent(path), self._text(new)
        if data is None or ".cake" in self._roots.shown(path).casefold().split("/"):
            return False
        text = os.fsdecode(data)
        if name == ".git":
            target = self._folder_at(folder, text.removeprefix("gitdir: ").rstrip("\n"))
            kind = (self._roots.in_git(target) or "").partition("/")[0]
            return kind in ("worktrees", "modules") and folder not in self._roots.paths
        if name == "commondir":
            return harmless.is_plain_commondir(path, data)
        is_config = name == "config" and "hooks" not in (inner or "").split("/")
        # The workspace's own settings are never the run's to change.
        own = folder in (f"{self._roots.workspace}/.git", *self._roots.git_dirs)
        replaces = path in self._changes and self._changes[path].old is not None
        return is_config and not (own and replaces) and self._is_plain_config(folder, text)

    def _folder_at(self, base: str, text: str) -> str:
        """Where `text` leads if that is a writable folder reached by no link, else nowhere."""
        target = os.path.normpath(os.path.join(base, text))
        if os.path.normpath(text) != text or "\0" in text:
            return ""
        for root in self._roots.paths:
            way = [folder for folder in (target, *ancestors(target)) if within(folder, root)]
            if way and all(is_dir(self._after(folder)) for folder in way):
                return target
        return ""

    def _is_plain_config(self, folder: str, text: str) -> bool:
        section = ""
        for line in filter(None, (line.strip(" \t") for line in text.split("\n"))):
            if heading := re.fullmatch(_SECTION, line):
                section = ".".join(filter(None, (heading[1].lower(), heading[2])))
            elif option := re.fullmatch(_OPTION, line):
                name, value = f"{section}.{option[1].lower()}", option[2]
                leads_inside = name == "core.worktree" and self._folder_at(folder, value)
                if not (leads_inside or harmless.is_harmless_option(name, value)):
                    return False
            else:
                return False
        return True

    @cached_property
    def _named_by_settings(self) -> list[str]:
        """Hook folders and included files that the user's git settings name, present or not."""
        workspace = self._roots.workspace
        files = [Path.home() / ".gitconfig", config_home() / "git/config"]
        texts = {}
        for file in files:
            with suppress(OSError):
                texts[str(file)] = os.fsdecode(file.read_bytes())
        for git_dir in (f"{workspace}/.git", *self._roots.git_dirs):
            config = f"{git_dir}/config"
            texts[config] = os.fsdecode(self._text(self._store.disk.entry(config)) or b"")
        places = []
        for source, text in texts.items():
            for key, value in re.findall(r'(?im)^\s*(hookspath|path)\s*=\s*"?([^"#;\r\n]+)', text):
                base = workspace if key.lower() == "hookspath" else parent(source)
                places.append(os.path.join(base, os.path.expanduser(value.strip())))
        return [place for place in map(os.path.normpath, places) if not within(workspace, place)]
