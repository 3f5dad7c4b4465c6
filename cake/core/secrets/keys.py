"""Finds the keys that cake holds, and takes them out of text."""

import os
from collections.abc import Iterable

_KEY_ENDINGS = ("_API_KEY", "_BOT_TOKEN")


def key_values(*more_names: str | None) -> list[str]:
    """The provider keys in the environment. Shorter values are placeholders, not secrets."""
    names = {name for name in os.environ if name.endswith(_KEY_ENDINGS) or name in more_names}
    return [value for name in names if len(value := os.environ[name].strip()) >= 12]


def redact(text: str, keys: Iterable[str], placeholder: str = "[key]") -> str:
    # The longest first, or a key that is part of another would leave the rest of that one.
    for key in sorted(filter(None, keys), key=len, reverse=True):
        text = text.replace(key, placeholder)
    return text
