"""Tells what ordinary git work writes into git's own files from what would run something.

The sandbox's guard and apply both go by these rules.
"""

import re
from fnmatch import fnmatchcase
from functools import cache

from cake.config.paths import shipped

EXEC_LINE = rb"(?m)^\s*(?:x|exec)\s.*\n?"
"""A line of `git-rebase-todo` that `git rebase --continue` would run."""


def is_harmless_option(name: str, value: str) -> bool:
    """Never `core.worktree`, which depends on where it leads."""
    # `ext::` and other remote helpers are programs.
    is_program = re.match(r"-|[\w+.-]*::", value)
    return not is_program and any(fnmatchcase(name, pattern) for pattern in _options())


def is_head(text: bytes) -> bool:
    """Whether git takes the folder of a HEAD with this text for a repository."""
    return bool(re.match(rb"ref:|[0-9a-fA-F]{40}", text))


def is_plain_commondir(path: str, text: bytes) -> bool:
    return path.split("/")[-3:-2] == ["worktrees"] and text.rstrip(b"\n") == b"../.."


def is_plain_strategy(text: bytes) -> bool:
    """Git runs a merge strategy with a slash from the work tree."""
    return b"/" not in text


@cache
def _options() -> list[str]:
    import tomllib

    grants = tomllib.loads(shipped("sandbox/grants.toml").read_text(encoding="utf-8"))
    return list(grants["git_repository_options"])
