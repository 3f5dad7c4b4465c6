"""A terminal coding agent you can leave alone with your repository."""

import sys

__version__ = "0.1.0"

# httpx does without its own command line, which would load rich and pygments for 70 ms.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
