"""The error for paths that changed on both sides."""

from collections.abc import Sequence

from cake.errors import CakeError
from cake.text import one_line

_NAMED = 50


class Conflict(CakeError):
    def __init__(self, paths: Sequence[str], advice: str = "") -> None:
        self.paths = list(paths)
        listed = [f"  {one_line(path)}" for path in paths[:_NAMED]]
        if len(paths) > _NAMED:
            listed.append(f"  and {len(paths) - _NAMED:,} more")
        head = "nothing was changed, because these paths changed on both sides:"
        super().__init__("\n".join([head, *listed, advice]).rstrip())
