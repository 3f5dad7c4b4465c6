"""The variables of a program outside the sandbox, set so that it loads no code of the model's."""

import os
import re
from pathlib import Path

from cake.core.sandbox.environment import without_provider_keys
from cake.core.trust.config import TrustedConfig

_SEARCH_PATHS = ("PATH", "PYTHONPATH", "NODE_PATH", "RUBYLIB", "PERL5LIB", "LD_LIBRARY_PATH")
_NOT_FOUND = r": (command )?not found|No such file|Cannot find module|Can't locate|cannot load"


def host_environment(trusted: TrustedConfig) -> dict[str, str]:
    """The user's variables, less provider keys, under `guard_variables`."""
    env = without_provider_keys(os.environ, trusted.settings)
    kept = {name: value for name, value in env.items() if name not in _SEARCH_PATHS}
    return kept | guard_variables(trusted)


def guard_variables(trusted: TrustedConfig) -> dict[str, str]:
    # With a virtual environment active, a hook's `jq` could be a file that the model wrote.
    paths = {
        name: [folder for folder in _folders(name) if not _is_open(folder, trusted)]
        for name in _SEARCH_PATHS
    }
    paths["PYTHONPATH"].insert(0, str(Path(__file__).with_name("python_start")))
    rules = [f"-{root}" for root in trusted.writable] + [
        f"+{each}" for each in trusted.approved_folders
    ]
    return {
        "PATH": os.defpath,
        **{name: os.pathsep.join(folders) for name, folders in paths.items() if folders},
        # Python would import the workspace's json.py before its own.
        "PYTHONSAFEPATH": "1",
        "CAKE_IMPORT_RULES": "\n".join(["", *rules, ""]),
        # A new __pycache__ under .cake/ would suspend the trust.
        "PYTHONDONTWRITEBYTECODE": "1",
    }


def blame_guards(said: str, trusted: TrustedConfig) -> str:
    """Why a program failed with this message, if `guard_variables` may be the cause."""
    left_out = [
        f"{name} lacks {folder}"
        for name in _SEARCH_PATHS
        for folder in _folders(name)
        if folder and _is_open(folder, trusted)
    ]
    if "No module named" not in said and not (left_out and re.search(_NOT_FOUND, said)):
        return ""
    return (
        "outside the sandbox cake lets nothing load from a folder that the model can write"
        + "".join(f", so {each}" for each in left_out[:1])
        + "; keep what it needs under .cake/ or outside the project"
    )


def _folders(name: str) -> list[str]:
    return os.environ[name].split(os.pathsep) if name in os.environ else []


def _is_open(folder: str, trusted: TrustedConfig) -> bool:
    return not os.path.isabs(folder) or trusted.model_can_write(Path(folder))
