"""The git settings and hooks that hold only inside the sandbox, for the user to review."""

import difflib
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from cake.core.control_files.held import HeldChanges, HookFile, read_hooks
from cake.text import one_line


def held_review(held: HeldChanges, workspace: Path) -> str:
    """Nothing is cut short, since what is shown is what the user's git will run."""
    return "\n".join(map(one_line, _lines(held, workspace)))


def remotes_review(pending: Iterable[str]) -> str:
    lines = (f"  {one_line(text)}" for text in dict.fromkeys(pending))
    return "\n".join(["Remotes and settings in this repository that may not be yours:", *lines])


def _lines(held: HeldChanges, workspace: Path) -> Iterator[str]:
    for file, keys in held.settings.items():
        yield file.removeprefix(f"{workspace}/")
        for name, key in keys.items():
            yield from (f"  -{name} = {value}" for value in key.base)
            yield from (f"  +{name} = {value}" for value in key.values)
    for name, hook in held.hooks.items():
        old = read_hooks(Path(name)).get(Path(name))
        yield f"{name.removeprefix(f'{workspace}/')} ({_kind(hook.file)})"
        sides = (_text(file).split("\n") if file else [] for file in (old, hook.file))
        changed = list(difflib.unified_diff(next(sides), next(sides), lineterm=""))
        yield from (f"  {line}" for line in changed[2:])


def _kind(file: HookFile | None) -> str:
    if not file:
        return "removed"
    return "link" if stat.S_ISLNK(file.mode) else "program" if file.mode & 0o100 else "file"


def _text(file: HookFile) -> str:
    return file.content.decode(errors="backslashreplace").removesuffix("\n")
