"""Names the files that the user's next git or cake command would execute or obey."""

_GIT_SETTINGS = frozenset({"config", "config.worktree", "commondir"})
_GIT_INFO = frozenset({"alternates", "http-alternates", "attributes"})
_GIT_FOLDERS = frozenset({"hooks", "remotes", "branches"})


def is_control_file(relative_path: str) -> bool:
    """Whether a file or link at this path, relative to the workspace, has such authority.

    `.git` itself counts, since a file or link there sends git to any folder. For a git directory
    outside the workspace, put `.git/` before the path inside it.
    """
    # The file system may ignore case.
    parts = relative_path.casefold().split("/")
    return ".cake" in parts or any(
        part == ".git" and _controls_git(parts[index + 1 :]) for index, part in enumerate(parts)
    )


def _controls_git(parts: list[str]) -> bool:
    if not parts:
        return True
    if parts[0] == "modules":
        # A submodule's name may hold slashes, so its git directory can start at any depth.
        return any(_is_setting(parts[start:], {"hooks"}) for start in range(2, len(parts)))
    if parts[0] == "worktrees":
        return len(parts) > 2 and _controls_git(parts[2:])
    return _is_setting(parts, _GIT_FOLDERS)


def _is_setting(parts: list[str], folders: frozenset[str] | set[str]) -> bool:
    if parts[0] in folders:
        return not parts[-1].endswith(".sample")
    if len(parts) == 1:
        return parts[0] in _GIT_SETTINGS
    return parts[:-1] in (["info"], ["objects", "info"]) and parts[-1] in _GIT_INFO
