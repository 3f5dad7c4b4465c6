"""Deletes what cake keeps about a scratch project."""

import os
from pathlib import Path

from cake.config.paths import cache_dir, data_dir
from cake.config.project import Project
from cake.core.disk import Disk
from cake.core.sandbox.network.remotes.record import forget_remotes
from cake.store.images import image_folder
from cake.store.sessions import list_sessions, session_path
from cake.tools.outputs import output_folder

_IN_DATA = ("changes", "git/held", "masked", "memory", "rules")


def forget_project(project: Project) -> None:
    """Just before its folder is deleted, once none of its sessions is open."""
    if project.root.is_dir():
        forget_remotes(project.root)
    paths = [path for name in _IN_DATA for path in data_dir().glob(f"{name}/{project.key}*")]
    paths += cache_dir().glob(f"homes/{project.key}*")
    inner = project.root.relative_to("/")
    paths += [kept for kept in data_dir().glob("taken-out/*") if os.path.lexists(kept / inner)]
    for info in list_sessions(project):
        paths += [find(info.session_id) for find in (output_folder, image_folder, session_path)]
    remove_trees(*paths)


def remove_trees(*paths: Path) -> None:
    """Also those with closed folders, such as Go's module cache. No link in them is followed."""
    with Disk() as disk:
        for path in paths:
            disk.remove_tree(str(path.parent.resolve() / path.name))
