"""The record of the files that the user approved in a project, kept outside it."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from cake.config.paths import data_dir
from cake.config.project import Project
from cake.errors import SetupError
from cake.store.records import Stored

SERVERS = ".mcp.json"
COMMANDS = ".claude/commands"
AS_SERVERS = f"{SERVERS}/mcpServers"
"""Recorded beside the file, whose approval as a hook's input must not start its servers."""


class Approved(NamedTuple):
    kind: str
    sha256: str
    text: str | None
    """Kept to show what changed; `None` for a large or binary file."""


class TrustRecord(Stored):
    WHEN_DAMAGED = "run `cake trust --revoke`, then trust the project again"
    DISK_ERROR = SetupError

    root: str
    files: dict[str, Approved]


def trust_record_path(project: Project) -> Path:
    return data_dir() / "trust" / f"{project.key}.json"


def is_approved_as_it_stands(root: Path, part: str) -> bool:
    """Whether `SERVERS` or `COMMANDS` was approved, and its recorded files are unchanged."""
    stored = TrustRecord.load(trust_record_path(Project(root, root)))
    if not stored or (part == SERVERS and AS_SERVERS not in stored.files):
        return False
    files = {
        root / name: approved
        for name, approved in stored.files.items()
        if Path(name).is_relative_to(part) and name != AS_SERVERS
    }
    return bool(files) and all(_digest(path) == each.sha256 for path, each in files.items())


def _digest(path: Path) -> str | None:
    try:
        if path.is_symlink():
            return hashlib.sha256(os.readlink(os.fsencode(path))).hexdigest()
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
    except OSError:
        return None
