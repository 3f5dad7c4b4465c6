"""Approvals that the user asked cake to remember for a project, kept outside the repository."""

from pathlib import Path
from typing import NamedTuple

from pydantic import field_serializer

from cake.config.paths import data_dir
from cake.config.project import Project
from cake.store.records import Stored


class RememberedApproval(NamedTuple):
    """One exact command with the hosts it asked for, or, without a command, one host."""

    command: str | None
    hosts: tuple[str, ...]

    def __str__(self) -> str:
        hosts = ", ".join(self.hosts)
        if self.command is None:
            return f"host {hosts}"
        return f"command {self.command}" + (f" (reaching {hosts})" if hosts else "")


class _RulesFile(Stored):
    WHEN_DAMAGED = "delete it to forget its approvals"

    rules: list[RememberedApproval]

    @field_serializer("rules")
    def _as_objects(self, rules: list[RememberedApproval]) -> list[dict[str, object]]:
        return [rule._asdict() for rule in rules]


def _path(project: Project) -> Path:
    return data_dir() / "rules" / f"{project.key}.json"


def load_rules(project: Project) -> list[RememberedApproval]:
    stored = _RulesFile.load(_path(project))
    return stored.rules if stored else []


def save_rules(project: Project, rules: list[RememberedApproval]) -> None:
    _RulesFile(rules=rules).save(_path(project))
