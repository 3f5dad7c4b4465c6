"""Turns the files of `.claude/commands` into cake's slash commands."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from cake.errors import SetupError
from cake.text import decode_typed


def claude_commands(files: Mapping[Path, bytes], warn: Callable[[str], None]) -> dict[str, str]:
    """A file in a subfolder goes by its own name, or by `folder-name` if that is taken."""
    found: dict[str, str] = {}
    for path in sorted(files, key=lambda path: (len(path.parts), path)):
        name = "-".join(path.with_suffix("").parts) if path.stem in found else path.stem
        try:
            text = decode_typed(files[path], f".claude/commands/{path}")
        except SetupError as error:
            warn(str(error))
        else:
            found.setdefault(name, _with_numbered_arguments(text))
    return found


def _with_numbered_arguments(text: str) -> str:
    """The model fills these in, since it can tell an argument from the `$1` of an awk script."""
    text = re.sub(r"\$ARGUMENTS\[(\d+)\]", r"$ARGS[\1]", text)
    if used := sorted(set(re.findall(r"\$\d\b|\$ARGS\[\d+\]", text))):
        return f"{text.rstrip()}\n\nThe arguments, in order (for {', '.join(used)}): $ARGUMENTS"
    return text
