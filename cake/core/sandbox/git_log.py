"""Has the sandbox's git log when it runs, which tells its commits from the user's."""

import os
from pathlib import Path
from typing import NamedTuple

from cake.config.paths import data_dir
from cake.core.sandbox.paths import inside
from cake.core.sandbox.policy import Policy
from cake.core.sandbox.worker.wire import Fields
from cake.store.files import private_dir

VARIABLE = "GIT_TRACE2_EVENT"


class GitLogFile(NamedTuple):
    on_host: Path
    variables: dict[str, str]


def git_log_file(setup: Fields, policy: Policy | None) -> GitLogFile | None:
    """None where nothing is written straight to the host, or the user has a use for the log."""
    name, environment = f".cake-git-{os.urandom(6).hex()}", setup.get("environment")
    if not environment or VARIABLE in environment:
        return None
    if policy is None:
        on_host = seen = private_dir(data_dir().resolve() / "git-logs") / name
    elif policy.home_store and not policy.layers and not inside(policy.home, policy.writable):
        on_host, seen = policy.home_store / name, Path(environment["HOME"]) / name
    else:
        return None
    return GitLogFile(on_host, {VARIABLE: str(seen), f"{VARIABLE}_NESTING": "1"})
