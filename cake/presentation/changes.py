"""What a run changed, and what an apply or an undo did, in words.

With `slash`, advice names slash commands, since shell commands cannot touch an open session.
"""

import re
from collections.abc import Sequence
from typing import Any

from cake.core.changes.results import Revision, Summary
from cake.core.changes.review import Review
from cake.errors import CakeError

_SHELL_ADVICE = re.compile(r"\bcake (diff|apply|discard|undo) [0-9a-f]{8}(?![\w-])(?: --(?= ))?")


def summary_lines(summary: Summary, *, slash: bool = False) -> list[str]:
    return [_styled(line, slash) for line in summary.sentences]


def changes_json(review: Review, paths: Sequence[str] = ()) -> dict[str, Any]:
    """What `cake diff --json` prints."""
    return review.summary(paths)


def revise(
    review: Review, action: Revision, paths: Sequence[str] = (), *, slash: bool = False
) -> list[str]:
    """Carry out `action`, and say what it did or why it could not."""
    if action == "redo" and paths:
        raise CakeError("redo takes no paths")
    try:
        lines = review.redo() if action == "redo" else getattr(review, action)(paths)
    except CakeError as error:
        error.args = (_styled(str(error), slash),)
        raise
    return [_styled(line, slash) for line in lines]


def _styled(text: str, slash: bool) -> str:
    return _SHELL_ADVICE.sub(r"/\1", text).replace("cake undo --redo", "/redo") if slash else text
