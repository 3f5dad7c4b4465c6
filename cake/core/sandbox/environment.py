"""Chooses the variables that a command sees."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from cake.config.settings import Settings
from cake.core.sandbox.defaults import defaults, matches

# A shorter key is a placeholder for a local server, and would match innocent values.
_SHORTEST_KEY = 8


def without_provider_keys(variables: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Drop each key by its name, and every other variable that holds a copy of one."""
    names = {*settings.key_variables, *defaults("environment")["provider_keys"]}
    keys = [key for name in names if len(key := os.environ.get(name, "").strip()) >= _SHORTEST_KEY]
    return {
        name: value
        for name, value in variables.items()
        if name not in names and not any(key in value for key in keys)
    }


def open_environment(settings: Settings) -> dict[str, str]:
    """For `danger-full-access`."""
    return without_provider_keys(os.environ | defaults("environment")["set"], settings)


def confined_environment(settings: Settings, for_tools: Mapping[str, str]) -> dict[str, str]:
    lists = defaults("environment")
    harmless = lists["pass"] + lists["certificates"]
    if settings.sandbox.network == "host":
        harmless += lists["proxies"]
    variables = {"PATH": os.defpath} | {
        name: value
        for name, value in os.environ.items()
        if matches(name, harmless) and not re.search(r"://\S*[@?]", value)
    }
    variables |= {**for_tools, **lists["set"]}
    agent = os.environ.get("SSH_AUTH_SOCK")
    if agent and Path(agent) in settings.sandbox.sockets:
        variables["SSH_AUTH_SOCK"] = agent
    variables |= {
        name: value for name, value in os.environ.items() if matches(name, settings.sandbox.env)
    }
    return without_provider_keys(variables, settings)


def at_home(variables: Mapping[str, str], home: Path) -> dict[str, str]:
    """Point `variables` at the private home, where a command sees it."""
    installs = {
        name: f"{home}/{path}" for name, path in defaults("environment")["installs"].items()
    }
    path = f"{variables.get('PATH', os.defpath)}:{home}/.installed/bin"
    if (venv := variables.get("UV_PROJECT_ENVIRONMENT", "")).startswith("~/"):
        variables = {**variables, "UV_PROJECT_ENVIRONMENT": f"{home}{venv[1:]}"}
    return installs | dict(variables) | {"HOME": str(home), "PATH": path}
