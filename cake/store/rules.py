"""Approvals that the user asked cake to remember for a project, kept outside the repository."""

import json
from pathlib import Path
from typing import NamedTuple

from cake.config.paths import data_dir
from cake.config.project import Project
from cake.errors import SetupError
from cake.store.files import write_private

FORMAT_VERSION = 1


class RememberedApproval(NamedTuple):
    """One exact command with the hosts it asked for, or, without a command, one host."""

    command: str | None
    hosts: tuple[str, ...]

    def __str__(self) -> str:
        hosts = ", ".join(self.hosts)
        if self.command is None:
            return f"host {hosts}"
        return f"command {self.command}" + (f" (reaching {hosts})" if hosts else "")


def _path(project: Project) -> Path:
    return data_dir() / "rules" / f"{project.key}.json"


def load_rules(project: Project) -> list[RememberedApproval]:
    path = _path(project)
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != FORMAT_VERSION:
            raise SetupError(f"{path} was written by a newer cake; upgrade, or delete it")
        return [
            RememberedApproval(rule["command"], tuple(rule["hosts"])) for rule in stored["rules"]
        ]
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{path} is damaged; delete it to forget its approvals") from error


def save_rules(project: Project, rules: list[RememberedApproval]) -> None:
    stored = {"version": FORMAT_VERSION, "rules": [rule._asdict() for rule in rules]}
    write_private(_path(project), json.dumps(stored, indent=1).encode())
