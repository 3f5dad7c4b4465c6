"""Calls the user back to the terminal, with a desktop notification or the bell."""

import os

from cake.text import one_line

_OSC_9_PROGRAMS = ("iTerm.app", "WezTerm", "ghostty")
_OSC_9_TERMS = ("xterm-kitty", "xterm-ghostty", "wezterm", "foot")


def notification(text: str) -> str:
    """What to write to the terminal."""
    way = os.environ.get("CAKE_NOTIFY") or ("osc9" if _knows_osc_9() else "bell")
    if way == "osc9":
        # Text that began with a number would be a command to some terminals.
        return f"\x1b]9;cake: {one_line(text, 120)}\a"
    return "" if way == "off" else "\a"


def _knows_osc_9() -> bool:
    term = os.environ.get("TERM", "")
    if term.startswith(("screen", "tmux")):
        return False  # They swallow the sequence, but pass the bell on.
    return term in _OSC_9_TERMS or os.environ.get("TERM_PROGRAM") in _OSC_9_PROGRAMS
