"""The sandbox words its notes for the model. This is how they read when the user gets them."""

import re

# Whole phrases, so that a file's name stays as it is. One that is missing here costs only style.
_PHRASES = {
    "the user's": "your",
    "the user can": "you can",
    "the user must": "you must",
    "the user will": "you will",
    "the user keeps": "you keep",
    "the user denied": "you denied",
    "the user confirms": "you confirm",
    "the user fetches from this address, but pushes": "you fetch from this address, but push",
    "is for the user": "is for you",
    "ask the user to run": "run",
    "ask the user to free": "free",
    "ask the user for": "use",
    "end their own": "end your own",
    "change their own": "change your own",
    "their own shell": "your own shell",
    "their settings": "your settings",
    "themselves": "yourself",
}
_PHRASE = re.compile(rf"\b({'|'.join(_PHRASES)})\b", re.IGNORECASE | re.ASCII)


def to_the_user(note: str) -> str:
    def reworded(found: re.Match[str]) -> str:
        words = _PHRASES[found[0].lower()]
        return words.capitalize() if found[0][0].isupper() else words

    return _PHRASE.sub(reworded, note)
