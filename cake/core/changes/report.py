"""A change set laid out for review: as data, or as a patch."""

import stat
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from cake.core.changes.changeset import ChangeSet, under
from cake.core.changes.flags import flags_of
from cake.core.changes.ignored import Ignored
from cake.core.changes.patch import FilePatch, binary_body, file_patches
from cake.core.entries import Change, Entry
from cake.text import one_line

_KINDS = {stat.S_IFDIR: "folder", stat.S_IFLNK: "link", stat.S_IFIFO: "fifo"}


def empty_summary() -> dict[str, Any]:
    lists = ("files", "commits", "refs", "repositories", "ignored", "notes")
    return {"version": 1, "session": None, "state": None} | {name: [] for name in lists}


class Report:
    """Output in ignored places is only counted, unless `paths` names such a place."""

    def __init__(self, changes: ChangeSet, paths: Collection[str] = ()) -> None:
        self.files: list[Change] = []
        self.notes = list(changes.caveats)
        self._changes, self._paths = changes, paths
        self._output: Counter[str] = Counter()
        ignored = Ignored(changes)
        for change in under(changes.files, paths):
            place = ignored.output_in(change)
            named = place and any(f"{path}/".startswith(f"{place}/") for path in paths)
            if place and not named and set(flags_of(changes, change)) <= {"new executable"}:
                self._output[place] += 1
            else:
                self.files.append(change)

    def summary(self, *, counts: bool = True) -> dict[str, Any]:
        changes, shown = self._changes, self._changes.roots.shown
        whole = not self._paths
        commits = []
        if whole and changes.moves:
            from cake.core.changes.git.commits import new_commits

            commits = [commit._asdict() for commit in new_commits(changes)]
        return empty_summary() | {
            "session": changes.session_id,
            "state": changes.state,
            "files": [self._described(change, counts) for change in self.files],
            "commits": commits,
            "refs": [
                {"repository": shown(git_dir), "name": name, "old": old or None, "new": new or None}
                for git_dir, name, old, new in (changes.moves if whole else ())
            ],
            "repositories": [shown(git_dir) for git_dir in (changes.git_dirs if whole else ())],
            "ignored": [{"path": shown(p), "changes": n} for p, n in sorted(self._output.items())],
            "notes": self.notes,
        }

    def patches(self, change: Change) -> list[FilePatch]:
        name = self._changes.roots.shown(change.path).lstrip("/")
        return file_patches(self._changes.store, name, change)

    def patch(self) -> Iterator[bytes]:
        """What it has to leave out goes into `notes`."""
        changes = self._changes
        for change in self.files:
            name = changes.roots.shown(change.path)
            if name.startswith("/") or ".git" in name.casefold().split("/"):
                self.notes.append(f"Not in the patch, since git would refuse it: {one_line(name)}")
                continue
            for patch in self.patches(change):
                body = self._binary(patch) if patch.binary else b"".join(patch.hunks)
                if body is None:
                    self.notes.append(f"Not in the patch, as too large or lost: {one_line(name)}")
                else:
                    yield b"".join(patch.header) + body

    def _binary(self, patch: FilePatch) -> bytes | None:
        config = self._changes.before.read(f"{self._changes.roots.workspace}/.git/config")
        algorithm = "sha256" if b"objectformat = sha256" in config else "sha1"
        return binary_body(self._changes.store, patch, algorithm)

    def _described(self, change: Change, counts: bool) -> dict[str, Any]:
        side = change.new or change.old
        described = {
            "path": self._changes.roots.shown(change.path),
            "status": self._changes.status(change),
            "kind": _KINDS.get(side.kind if side else 0, "file"),
            "old_mode": _permissions(change.old),
            "new_mode": _permissions(change.new),
            "flags": flags_of(self._changes, change),
        }
        if not counts:
            return described
        patches = self.patches(change)
        return described | {
            "added": sum(patch.added for patch in patches),
            "removed": sum(patch.removed for patch in patches),
            "binary": any(patch.binary for patch in patches),
        }


def _permissions(entry: Entry | None) -> str | None:
    return f"{entry.permissions:04o}" if entry else None
