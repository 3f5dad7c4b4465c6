"""Adapts a command's variables to a container, whose programs are the image's."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from cake.config.settings import Settings
from cake.core.sandbox.defaults import defaults, matches
from cake.core.sandbox.environment import at_home, open_environment
from cake.core.sandbox.paths import inside
from cake.core.sandbox.policy import Policy

_USUAL = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
}


def search_paths(image: Mapping[str, str], mounted: Sequence[Path]) -> list[str]:
    """The worker's own. An image's may name a folder, such as ~/.local/bin, that commands write."""
    variables = {name: (_USUAL | dict(image)).get(name, "") for name in ("PATH", "LD_LIBRARY_PATH")}

    def is_the_images(folder: str) -> bool:
        return folder.startswith("/") and not inside(Path(os.path.normpath(folder)), mounted)

    return [f"{k}={':'.join(filter(is_the_images, v.split(':')))}" for k, v in variables.items()]


def container_environment(
    policy: Policy, settings: Settings, image: Mapping[str, str], kit: Mapping[str, str]
) -> dict[str, str]:
    lists = defaults("environment")["container"]
    shown = [*policy.writable, *policy.readable, *policy.sockets, *policy.links]

    def fits(name: str, value: str) -> bool:
        if matches(name, settings.sandbox.env):
            return True
        paths = [Path(part) for part in value.split(":")] if value.startswith("/") else []
        return not matches(name, lists["host_only"]) and all(inside(p, shown) for p in paths)

    host = open_environment(settings) if policy.access == "danger-full-access" else {}
    variables = _USUAL | {name: image[name] for name in image if name not in lists["rehomed"]}
    variables |= {k: v for k, v in (host | dict(policy.environment)).items() if fits(k, v)}
    return at_home(variables | dict(kit), policy.home)
