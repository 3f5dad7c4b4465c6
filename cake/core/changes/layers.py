"""What a sandbox mounts to stage writes."""

from pathlib import Path
from typing import NamedTuple


class Layer(NamedTuple):
    """One overlayfs mount, placed over `lower` with the `userxattr` option."""

    lower: Path
    upper: Path
    work: Path
