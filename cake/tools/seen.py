"""What a model believes that files hold, so that Write does not replace what it has not seen.

A conversation keeps one digest for each file, and so resumes, forks and rewinds with them. The
content behind recent digests is kept here, to say what changed.
"""

import hashlib
import os
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import SequenceMatcher
from typing import NamedTuple

from cake.core.sandbox.interface import Sandbox

MAX_FILE_BYTES = 8 << 20
_MAX_KEPT_BYTES = 32 << 20
_MAX_COMPARED_LINES = 20_000

Seen = Mapping[str, str]
"""Digests by real path."""
Sightings = dict[str, str | None]
"""Changes to `Seen`. None forgets a file."""
Rewrite = tuple[str, bytes | None, bytes | None]
"""A path, and its content before and after. None stands for no file, or a very large one."""


class FileVersion(NamedTuple):
    """A file as it is at one moment."""

    real_path: str
    stamp: str
    """Empty if there is no such file."""
    data: bytes
    """At most one byte more than `MAX_FILE_BYTES`."""

    @property
    def digest(self) -> str | None:
        if not self.stamp:
            return None
        return self.stamp if len(self.data) > MAX_FILE_BYTES else digest_of(self.data)

    def name_in(self, seen: Seen) -> str:
        """The path under which it was seen, which may be another of its hard links."""
        if self.real_path not in seen:
            with suppress(OSError):
                if os.stat(self.real_path).st_nlink > 1:
                    twins = (path for path in seen if _same_file(path, self.real_path))
                    return next(twins, self.real_path)
        return self.real_path


def _same_file(one: str, other: str) -> bool:
    return os.path.exists(one) and os.path.samefile(one, other)


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


async def load(sandbox: Sandbox, path: str) -> FileVersion:
    # The stamp comes first, so that it never vouches for a save that the read missed.
    real_path, stamp = await sandbox.locate(path)
    return FileVersion(real_path, stamp, await sandbox.read(path, limit=MAX_FILE_BYTES + 1))


class SeenContent:
    """Shared by a session and its subagents. The oldest content goes first."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, bytes] = OrderedDict()
        self._size = 0
        self._together: tuple[Seen, dict[str, str]] = {}, {}
        """Reads that overlap start from the same `Seen`, and this is what they have added."""

    def get(self, digest: str) -> bytes | None:
        return self._kept.get(digest)

    def keep(self, data: bytes) -> str:
        digest = digest_of(data)
        self._size += len(data) - len(self._kept.pop(digest, b""))
        self._kept[digest] = data
        while self._size > _MAX_KEPT_BYTES:
            self._size -= len(self._kept.popitem(last=False)[1])
        return digest

    def after_read(self, seen: Seen, now: FileVersion, shown: range) -> Sightings:
        """`shown` counts lines from 0. A change outside them is still news to the model."""
        name, data = now.name_in(seen), now.data
        if len(data) > MAX_FILE_BYTES:
            return {name: now.digest}
        if self._together[0] is not seen:
            self._together = seen, {}
        added = self._together[1]
        believed = self.get(added.get(name) or seen.get(name, ""))
        if believed is not None and believed != data:
            data = _partly_updated(believed, data, shown)
        added[name] = self.keep(data)
        return {name: added[name]}

    def after_own_changes(self, seen: Seen, rewrites: Iterable[Rewrite]) -> Sightings:
        """The model knows what its own command did, but not what was saved before that."""
        known: Sightings = {}
        for path, old, new in rewrites:
            if known.get(path, seen[path]) == (None if old is None else digest_of(old)):
                known[path] = None if new is None else self.keep(new)
        return known


def _partly_updated(believed: bytes, actual: bytes, shown: range) -> bytes:
    old, new = believed.split(b"\n"), actual.split(b"\n")
    if max(len(old), len(new)) > _MAX_COMPARED_LINES:
        return actual
    if shown.stop >= len(new) - (not new[-1]):
        shown = range(shown.start, len(new))
    lines: list[bytes] = []
    for kind, old_from, old_to, start, end in SequenceMatcher(None, old, new).get_opcodes():
        lines += [new[at] for at in range(start, end) if kind == "equal" or at in shown]
        if kind != "equal" and not (shown.start <= max(start, end - 1) and end <= shown.stop):
            lines += old[old_from:old_to]
    return b"\n".join(lines)
