"""Git's configuration key by key, and what differs between two files."""

from collections.abc import Iterable

from cake.core.control_files.git_config import HostGit, Option, Values

SETTINGS_FILES = ("config", "config.worktree")


def by_name(options: Iterable[Option]) -> Values:
    values: Values = {}
    for option in options:
        values.setdefault(option.name, []).append(option.value)
    return values


def values_in(git: HostGit, text: bytes | None) -> Values:
    """Empty if git cannot read it."""
    return by_name(git.parse(text) or []) if text else {}


def differences(old: Values, new: Values) -> Values:
    """The new values of each key that changed. A key that is gone has none."""
    return {name: new.get(name, []) for name in new | old if old.get(name) != new.get(name)}
