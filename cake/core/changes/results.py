"""What a run changed and what a revision did, as plain JSON that `presentation` puts in words."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Revision = Literal["apply", "discard", "undo", "redo"]


class Summary(NamedTuple):
    changed: int
    """The number of changed paths. A repository counts as one."""
    sentences: Sequence[str]
