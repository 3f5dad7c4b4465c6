"""Finds the keys that cake holds, and takes them out of text."""

import os
from collections import deque
from collections.abc import Iterable

_KEY_ENDINGS = ("_API_KEY", "_BOT_TOKEN", "ANTHROPIC_AUTH_TOKEN")
_SHORTEST_KEY = 12

_fetched: deque[str] = deque(maxlen=256)
"""The latest keys that a command printed. They come after a transcript or a log has opened."""


def remember_key(key: str) -> None:
    if len(key) >= _SHORTEST_KEY and key not in _fetched:
        _fetched.append(key)


def key_values(*more_names: str | None) -> list[str]:
    """The provider keys that cake holds. Shorter values are placeholders, not secrets."""
    names = {name for name in os.environ if name.endswith(_KEY_ENDINGS) or name in more_names}
    values = (os.environ[name].strip() for name in names)
    return [*(value for value in values if len(value) >= _SHORTEST_KEY), *_fetched]


def redact(text: str, keys: Iterable[str], placeholder: str = "[key]") -> str:
    # The longest first, or a key that is part of another would leave the rest of that one.
    for key in sorted(filter(None, {*keys, *_fetched}), key=len, reverse=True):
        text = text.replace(key, placeholder)
    return text
