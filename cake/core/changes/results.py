"""What a run changed and what a revision did, as facts that `presentation` puts in words.

A `Summary` travels in events and records, so its fields hold nothing but JSON values.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypedDict

from cake.errors import CakeError
from cake.text import MAX_NAMED, one_line

Revision = Literal["apply", "discard", "undo", "redo"]
State = Literal["staged", "ephemeral", "direct"]
RepositoryFate = Literal["created", "updated", "deleted"]
NoteKind = Literal[
    # About a run.
    "deleted_uncommitted",
    "would_delete_uncommitted",
    "runs_code",
    "unrestorable",
    "interrupted",
    "changed_by_others",
    "shared",
    # About a revision.
    "merged",
    "withheld",
    "lost",
    "not_in_snapshot",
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


class ChangeCounts(TypedDict):
    added: int
    modified: int
    deleted: int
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


class Attempt(NamedTuple):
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
    attempt: Attempt
    counts: ChangeCounts | None
    """None for an overlay that was too damaged to read."""
    notes: Sequence[Note] = ()
    recovery: Recovery | None = None
    """Of an earlier revision, which had to come first."""


class Conflict(CakeError):
    """Nothing was changed, because `paths` changed on both sides."""

    def __init__(
        self, paths: Sequence[str], attempt: Attempt | None = None, advice: str = ""
    ) -> None:
        self.paths, self.attempt = list(paths), attempt
        listed = [f"  {one_line(path)}" for path in paths[:_MAX_NAMED_CONFLICTS]]
        if len(paths) > len(listed):
            listed.append(f"  and {len(paths) - len(listed):,} more")
        head = "nothing was changed, because these paths changed on both sides:"
        super().__init__("\n".join([head, *listed, advice]).rstrip())


class MixedAuthors(Conflict):
    """The run and someone else took turns at the same lines, so undo cannot part them."""
