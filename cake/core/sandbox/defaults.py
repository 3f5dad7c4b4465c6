"""The default grants and the environment pass-list, from the sandbox/ folder that cake ships."""

from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from cake.config.paths import shipped


@cache
def defaults(name: str) -> dict[str, Any]:
    import tomllib  # `cake diff` seldom needs it.

    return tomllib.loads(shipped(f"sandbox/{name}.toml").read_text(encoding="utf-8"))


def matches(name: str, patterns: list[str] | tuple[str, ...]) -> bool:
    """`*` matches anything. Few patterns get as far as being compiled."""
    return name in patterns or any(
        "*" in each and name.startswith(each[: each.index("*")]) and fnmatchcase(name, each)
        for each in patterns
    )
