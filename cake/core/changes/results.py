"""What a run changed and what a revision did, as facts that `presentation` puts in words.

A `Summary` travels in events and records, so its fields hold nothing but JSON values.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, NotRequired, TypedDict

from cake.errors import CakeError
from cake.text import MAX_NAMED, one_line, some

Revision = Literal["apply", "discard", "undo", "redo"]
State = Literal["staged", "ephemeral", "direct", "undone"]
Status = Literal["added", "deleted", "modified", "mode", "type"]
RepositoryFate = Literal["created", "updated", "deleted"]
NoteKind = Literal[
    # About a run.
    "deleted_uncommitted",
    "would_delete_uncommitted",
    "runs_code",
    "unrestorable",
    "interrupted",
    "changed_by_others",
    "uncertain",
    # About a revision.
    "merged",
    "marked",
    "set_aside",
    "took_uncertain",
    "maybe_the_users",
    "conflict",
    "built_on",
    "open",
    "no_room",
    "withheld",
    "without_set_id",
    "lost",
    "changed_meanwhile",
    # About a patch.
    "refused_by_git",
    "too_large_for_patch",
]

_MAX_NAMED_CONFLICTS = 50


class Note(TypedDict):
    kind: NoteKind
    paths: list[str]
    total: int
    """How many paths it is about, since it may name only the first."""


def note(kind: NoteKind, *paths: str) -> Note:
    return Note(kind=kind, paths=list(paths), total=len(paths))


def note_about(kind: NoteKind, paths: Iterable[str]) -> list[Note]:
    """A note that is small and valid UTF-8 whatever the paths are, or none if there are none."""
    paths = list(paths)
    named = [one_line(path, 120) for path in paths[:MAX_NAMED]]
    return [Note(kind=kind, paths=named, total=len(paths))] if paths else []


def fold_paths(paths: Sequence[str], most: int) -> list[tuple[str, int]]:
    """Each path with a count of 1, or the fullest folders as `folder/` with how many they hold.

    As few are folded as it takes to come to `most` rows. Loose files may still exceed that.
    """
    rows = Counter(paths)
    for depth in range(max((path.count("/") for path in paths), default=0), 0, -1):
        if len(rows) <= most:
            break
        inside: dict[str, list[str]] = {}
        for row in rows:
            if len(parts := row.split("/", depth)) > depth:
                inside.setdefault("/".join(parts[:depth]) + "/", []).append(row)
        for folder, held in sorted(inside.items(), key=lambda pair: -len(pair[1])):
            if len(rows) > most and len(held) > 1:
                total = sum(map(rows.pop, held))
                rows[folder] = total
    return sorted(rows.items())


class ChangeCounts(TypedDict):
    added: int
    modified: int
    deleted: int
    renamed: NotRequired[int]
    repositories: dict[str, RepositoryFate]


class Summary(NamedTuple):
    changed: int = 0
    """The number of changed paths. A repository counts as one."""
    notes: Sequence[Note] = ()
    counts: ChangeCounts | None = None
    state: State = "direct"
    session: str = ""
    lingers: bool = False
    """Whether a process of the run goes on in the background."""
    error: str | None = None
    """Why the changes could not be listed."""


class CallAccount(NamedTuple):
    """What one call changed. Paths are as shown to people."""

    added: Sequence[str] = ()
    modified: Sequence[str] = ()
    deleted: Sequence[str] = ()
    uncommitted: Sequence[str] = ()
    """Those of `deleted` that no commit holds."""
    refs: Sequence[str] = ()
    """The names of those that moved."""
    uncertain: Sequence[str] = ()
    """Paths that someone else may have written."""
    renamed: Sequence[tuple[str, str]] = ()
    """Old and new paths, which are in none of the other lists."""


class RewindPoint(NamedTuple):
    """The moment just before a prompt, or before one of its writing calls."""

    step: int
    """When the prompt began, which identifies it."""
    call: int | None
    """None for the prompt itself."""
    call_id: str
    label: str
    time: int
    paths: list[str]
    """What it changed that is not yet undone."""


class PathStatus(NamedTuple):
    """A line in the list of what a revision did. A folder's path ends in a slash."""

    status: Status | Literal["renamed", "ref"]
    path: str
    old_path: str = ""
    """Of a rename."""
    files: int = 1
    """How many it stands for."""


class RevisionAttempt(NamedTuple):
    action: Revision
    session: str
    label: str = ""
    """Of the step that is undone or redone."""


class Recovery(NamedTuple):
    """What became of a revision that was cut short."""

    action: Revision
    workspace: str
    finished: bool
    """Otherwise it was rolled back."""
    notes: Sequence[Note] = ()


class Revised(NamedTuple):
    attempt: RevisionAttempt
    counts: ChangeCounts | None
    """None for an overlay that was too damaged to read."""
    notes: Sequence[Note] = ()
    recovery: Recovery | None = None
    """Of an earlier revision, which had to come first."""
    paths: Sequence[PathStatus] = ()
    left: Sequence[Note] = ()
    """What an undo or a redo could not do. It can be tried again."""
    left_paths: Sequence[str] = ()
    """All of them, since a note names only the first."""
    earlier: Sequence["Revised"] = ()
    """What the same request did to further prompts, in order."""

    @property
    def is_complete(self) -> bool:
        return not any(part.left for part in (self, *self.earlier))


class Conflict(CakeError):
    """Nothing was changed, because `paths` changed on both sides."""

    def __init__(
        self, paths: Sequence[str], attempt: RevisionAttempt | None = None, advice: str = ""
    ) -> None:
        self.paths, self.attempt = list(paths), attempt
        listed = [f"  {one_line(path)}" for path in paths[:_MAX_NAMED_CONFLICTS]]
        if len(paths) > len(listed):
            listed.append(f"  and {len(paths) - len(listed):,} more")
        head = "nothing was changed, because these paths changed on both sides:"
        super().__init__("\n".join([head, *listed, advice]).rstrip())


class Stopped(CakeError):
    """Nothing was undone, since the latest prompt offers nothing and may not be passed over."""

    def __init__(
        self, session: str, label: str = "", others: Sequence[str] = (), damage: str = ""
    ) -> None:
        self.session, self.label, self.others, self.damage = session, label, others, damage
        cause = (
            damage or f"all that changed during the latest prompt is someone else's: {some(others)}"
        )
        super().__init__(f"nothing was undone: {cause}")
