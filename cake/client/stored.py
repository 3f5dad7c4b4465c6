"""The small JSON files that a server or the terminal keeps."""

from pathlib import Path

from cake.config.paths import data_dir
from cake.config.project import Project


def servers_dir() -> Path:
    """Inside cake's data folder, which no sandbox shows."""
    return data_dir() / "servers"


def server_dir(project: Project) -> Path:
    return servers_dir() / project.key
