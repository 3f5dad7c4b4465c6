"""Gathers what the user's tools add to a policy."""

import os
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from cake.config.paths import ResolvedPath
from cake.config.project import Project
from cake.core.sandbox.paths import inside
from cake.core.sandbox.toolchains.caches import WarmCache, find_caches
from cake.core.sandbox.toolchains.discovery import Toolchains
from cake.core.sandbox.toolchains.package_settings import PackageSettings
from cake.core.sandbox.toolchains.path_tokens import path_tokens
from cake.core.sandbox.toolchains.places import Places
from cake.core.sandbox.toolchains.registries import Registry


class UserTools(NamedTuple):
    toolchains: list[ResolvedPath]
    credentials: list[Path]
    """What lies in `toolchains` and must be covered."""
    cleaned: dict[Path, bytes]
    certificates: list[ResolvedPath]
    pythons: list[ResolvedPath]
    variables: dict[str, str]
    home_files: dict[str, str]
    caches: list[WarmCache]
    registries: list[Registry]
    """Those with a login, or a token in their path."""


def find_user_tools(
    project: Project,
    places: Places,
    *,
    system: Sequence[Path],
    granted: Sequence[Path],
    hide: Sequence[Path],
    secrets: Sequence[Path],
    home_store: Path | None,
) -> UserTools:
    settings = PackageSettings(places, project.root, hide)
    toolchains = Toolchains(places, project, system)
    variables = toolchains.variables() | settings.variables
    if "MISE_DATA_DIR" in variables:
        # Its record of trusted projects stays outside, and here their tasks are confined anyway.
        trusted = project.root if not inside(project.root, [places.home]) else places.home
        variables["MISE_TRUSTED_CONFIG_PATHS"] = str(trusted)
    chosen = os.environ.get("UV_PROJECT_ENVIRONMENT")
    if chosen and inside(project.root / chosen, places.writable):
        variables["UV_PROJECT_ENVIRONMENT"] = chosen
    return UserTools(
        toolchains=toolchains.routes,
        credentials=toolchains.credentials(),
        cleaned=settings.cleaned,
        certificates=settings.certificates,
        pythons=toolchains.pythons,
        registries=[
            each
            for each in settings.registries
            if each.authorization or path_tokens(each.tool, each.url)
        ],
        variables=variables,
        home_files=settings.home_files(home_store),
        caches=find_caches(places, [*secrets, *hide], [*places.writable, *granted]),
    )


def protect_venv(
    pythons: Iterable[ResolvedPath],
    shown: Sequence[Path],
    links: Container[Path],
    hidden: Sequence[Path],
) -> dict[str, str]:
    """uv deletes a `.venv` whose Python it cannot start, so it is then given one of its own."""
    for python in pythons:
        for path in (python.end, *python.links):
            if inside(path, hidden) or not (inside(path, shown) or path in links):
                return {"UV_PROJECT_ENVIRONMENT": "~/.installed/venv"}
    return {}
