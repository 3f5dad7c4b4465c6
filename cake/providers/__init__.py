"""Model adapters behind one conversation model."""

import sys

# httpx does without its own command line if that cannot be imported. It would load rich and
# pygments, about 70 ms, ahead of the first request.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
