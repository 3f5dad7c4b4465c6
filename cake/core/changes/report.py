"""A change set laid out for review: as data, or as a patch that `git apply` reads."""

import os
import stat
import zlib
from base64 import b85encode
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from cake.core.changes import lines
from cake.core.changes.changeset import ChangeSet, under
from cake.core.changes.git.files import blob_id
from cake.core.changes.ignored import Ignored
from cake.core.changes.results import note
from cake.core.changes.store.content import Store
from cake.core.changes.summary import flags_of
from cake.core.changes.writes import written_by
from cake.core.control_files.git_config import HostGit, values_of
from cake.core.entries import Change, Entry, is_file, is_link

CONTEXT = 3
MAX_BINARY_BYTES = 256 << 20

_ESCAPES = {9: b"\\t", 10: b"\\n", 34: b'\\"', 92: b"\\\\"}

_KINDS = {stat.S_IFDIR: "folder", stat.S_IFLNK: "link", stat.S_IFIFO: "fifo"}


class FilePatch(NamedTuple):
    header: list[bytes]
    hunks: Iterable[bytes]
    """Made as they are read, once."""
    added: int = 0
    removed: int = 0
    binary: tuple[Entry | None, Entry | None] | None = None


def _patch(
    store: Store, name: str, old: Entry | None, new: Entry | None, old_name: str = ""
) -> FilePatch:
    a, b = _quoted(f"a/{old_name or name}"), _quoted(f"b/{name}")
    header = [b"diff --git %s %s\n" % (a, b)]
    if old is None or new is None:
        header.append(b"%s file mode %s\n" % (b"deleted" if old else b"new", _mode(old or new)))
    elif _mode(old) != _mode(new):
        header += [b"old mode %s\n" % _mode(old), b"new mode %s\n" % _mode(new)]
    if old_name:
        header += [b"rename from %s\n" % _quoted(old_name), b"rename to %s\n" % _quoted(name)]
    if store.same_content(old, new):
        return FilePatch(header, [])
    before, after = (store.read(side, lines.MAX_TEXT_BYTES) for side in (old, new))
    if not (lines.is_text(before) and lines.is_text(after)):
        return FilePatch(header, [], binary=(old, new))
    old_lines = lines.split(before or b"")
    edits = lines.edits(old_lines, lines.split(after or b""))
    if edits:
        header.append(b"--- %s\n" % (a if old else b"/dev/null"))
        header.append(b"+++ %s\n" % (b if new else b"/dev/null"))
    added, removed = sum(len(e.lines) for e in edits), sum(e.end - e.start for e in edits)
    return FilePatch(header, _hunks(old_lines, edits), added, removed)


def _hunks(old: Sequence[bytes], edits: Sequence[lines.LineEdit]) -> Iterator[bytes]:
    groups: list[list[lines.LineEdit]] = []
    for edit in edits:
        if groups and edit.start - groups[-1][-1].end <= 2 * CONTEXT:
            groups[-1].append(edit)
        else:
            groups.append([edit])
    shift = 0
    for group in groups:
        start, end = max(group[0].start - CONTEXT, 0), min(group[-1].end + CONTEXT, len(old))
        growth = sum(len(edit.lines) - (edit.end - edit.start) for edit in group)
        spans = _span(start, end - start), _span(start + shift, end - start + growth)
        yield b"@@ -%s +%s @@\n" % spans
        shift += growth
        for edit in group:
            yield from _marked(b" ", old[start : edit.start])
            yield from _marked(b"-", old[edit.start : edit.end])
            yield from _marked(b"+", edit.lines)
            start = edit.end
        yield from _marked(b" ", old[start:end])


def _span(start: int, length: int) -> bytes:
    return b"%d,%d" % (start + bool(length), length)


def _marked(mark: bytes, text: Sequence[bytes]) -> Iterator[bytes]:
    for line in text:
        if line.endswith(b"\n"):
            yield mark + line
        else:
            yield from (mark + line + b"\n", b"\\ No newline at end of file\n")


def _mode(entry: Entry | None) -> bytes:
    if is_link(entry):
        return b"120000"
    return b"100755" if entry and entry.mode & stat.S_IXUSR else b"100644"


def _quoted(name: str) -> bytes:
    raw = os.fsencode(name)
    spelled = b"".join(
        _ESCAPES.get(byte) or (b"%c" % byte if 32 <= byte < 127 else b"\\%03o" % byte)
        for byte in raw
    )
    return raw if spelled == raw and b" " not in raw else b'"%s"' % spelled


def empty_summary() -> dict[str, Any]:
    lists = ("files", "commits", "refs", "repositories", "ignored", "uncertain", "others", "notes")
    return {"version": 1, "session": None, "state": None} | {name: [] for name in lists}


class Report:
    """Output in ignored places is only counted, unless `paths` names such a place."""

    def __init__(self, changes: ChangeSet, paths: Collection[str] = ()) -> None:
        self.files: list[Change] = []
        self.notes = list(changes.caveats)
        self._changes, self._paths = changes, paths
        self._output: Counter[str] = Counter()
        ignored = Ignored(changes)
        for change in under(changes.files, changes.with_renames(paths)):
            place = None if changes.state == "undone" else ignored.output_in(change)
            named = place and any(f"{path}/".startswith(f"{place}/") for path in paths)
            if place and not named and set(flags_of(changes, change)) <= {"new executable"}:
                self._output[place] += 1
            else:
                self.files.append(change)
        listed = {change.path: change for change in self.files}
        pairs = [pair for pair in changes.renames.items() if all(p in listed for p in pair)]
        self._sources = {new: listed[old] for new, old in pairs}
        self._targets = {old: new for new, old in pairs}

    def summary(self, *, counts: bool = True) -> dict[str, Any]:
        changes, shown = self._changes, self._changes.roots.shown
        whole = not self._paths
        commits = []
        if whole and changes.moves:
            # It starts processes, which most reviews never need.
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
            "uncertain": written_by(changes.store, changes.steps, "uncertain"),
            "others": written_by(changes.store, changes.steps, "other"),
            "notes": self.notes,
        }

    def patches(self, change: Change) -> list[FilePatch]:
        """Two for a file that became a link or the reverse; none for what a patch cannot say."""
        store, name = self._changes.store, self._changes.roots.shown(change.path).lstrip("/")
        if change.path in self._targets:
            return []
        if source := self._sources.get(change.path):
            old_name = self._changes.roots.shown(source.path)
            return [_patch(store, name, source.old, change.new, old_name)]
        old, new = (side if is_file(side) or is_link(side) else None for side in change[1:])
        if old and new and old.kind != new.kind:
            return [_patch(store, name, old, None), _patch(store, name, None, new)]
        if store.same_content(old, new) and _mode(old) == _mode(new):
            return []
        return [_patch(store, name, old, new)]

    def patch(self) -> Iterator[bytes]:
        """What it has to leave out goes into `notes`."""
        changes = self._changes
        for change in self.files:
            name = changes.roots.shown(change.path)
            if name.startswith("/") or ".git" in name.casefold().split("/"):
                self.notes.append(note("refused_by_git", name))
                continue
            for patch in self.patches(change):
                body = self._binary(patch.binary) if patch.binary else b"".join(patch.hunks)
                if body is None:
                    self.notes.append(note("too_large_for_patch", name))
                else:
                    yield b"".join(patch.header) + body

    def _binary(self, sides: Sequence[Entry | None]) -> bytes | None:
        """None if a side is too large, or was not kept."""
        store = self._changes.store
        old, new = (store.read(side, MAX_BINARY_BYTES) for side in sides)
        if old is None or new is None:
            return None
        ids = [blob_id(data, self._object_format) for data in (old, new)]
        old_id, new_id = (i if side else "0" * len(i) for i, side in zip(ids, sides, strict=True))
        body = [f"index {old_id}..{new_id}\nGIT binary patch\nliteral {len(new)}\n".encode()]
        packed = zlib.compress(new, 1)
        for start in range(0, len(packed), 52):
            piece = packed[start : start + 52]
            length = len(piece) + (ord("A") - 1 if len(piece) <= 26 else ord("a") - 27)
            body.append(b"%c%s\n" % (length, b85encode(piece, pad=True)))
        return b"".join(body) + b"\n"

    @cached_property
    def _object_format(self) -> str:
        roots = self._changes.roots
        config = self._changes.before.read(f"{roots.workspace}/.git/config")
        options = HostGit([Path(root) for root in roots.paths]).parse(config) or []
        return "sha256" if "sha256" in values_of("extensions.objectformat", options) else "sha1"

    def _described(self, change: Change, counts: bool) -> dict[str, Any]:
        side, shown = change.new or change.old, self._changes.roots.shown
        source, target = self._sources.get(change.path), self._targets.get(change.path)
        described = {
            "path": shown(change.path),
            "status": self._changes.status(change),
            "renamed_from": source and shown(source.path),
            "renamed_to": target and shown(target),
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
