"""The record of what the user approved in a project, kept outside it."""

import hashlib
import json
from pathlib import Path
from typing import Literal, NamedTuple

from cake.config.paths import data_dir
from cake.config.project import Project
from cake.core.trust.files import TrustedFile, TrustedFiles
from cake.errors import SetupError
from cake.store.files import write_private

VERSION = 1
_MAX_KEPT_TEXT = 64 << 10


class Approved(NamedTuple):
    kind: str
    sha256: str
    text: str | None
    """Kept to show what changed; `None` for a large or binary file."""


class TrustChange(NamedTuple):
    what: Literal["new", "changed", "removed"]
    name: str
    before: Approved | None
    after: Approved | None


def pending_changes(covered: TrustedFiles) -> list[TrustChange]:
    """How the covered files differ from those last approved. None means trusted."""
    if not covered.entries and not covered.folders:
        return []
    changes = _differences(covered, _load(covered, covered.project))
    if changes and (origin := covered.project.origin):
        # A worktree lacks the checkout's untracked files, so fewer files will do.
        inherited = _differences(covered, _load(covered, Project(origin, origin)))
        if all(change.what == "removed" for change in inherited):
            return []
    return changes


def _differences(covered: TrustedFiles, record: dict[str, Approved]) -> list[TrustChange]:
    root = covered.project.root
    changes = []
    for path, entry in covered.entries.items():
        name, now = str(path.relative_to(root)), _approved(entry)
        if (before := record.get(name)) is None or before[:2] != now[:2]:
            changes.append(TrustChange("changed" if before else "new", name, before, now))
    for name, before in record.items():
        path = root / name
        if path in covered.entries:
            continue
        if path in covered.absent or not covered.folders.isdisjoint(path.parents):
            changes.append(TrustChange("removed", name, before, None))
    return sorted(changes, key=lambda change: change.name)


def approve(covered: TrustedFiles, changes: list[TrustChange]) -> None:
    """Files that other profiles, flags or subfolders bring in keep their approval."""
    record = _load(covered, covered.project)
    for change in changes:
        if change.after:
            record[change.name] = change.after
        else:
            record.pop(change.name, None)
    document = {"version": VERSION, "root": str(covered.project.root), "files": record}
    path = _record_path(covered.project)
    try:
        write_private(path, json.dumps(document).encode())
    except OSError as error:
        raise SetupError(f"cannot record the approval in {path}: {error.strerror}") from error


def trust_state(covered: TrustedFiles) -> Literal["trusted", "changed", "untrusted"]:
    if not pending_changes(covered):
        return "trusted"
    return "changed" if _load(covered, covered.project) else "untrusted"


def revoke(project: Project) -> bool:
    """False if there was nothing to revoke."""
    path = _record_path(project)
    try:
        path.unlink()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise SetupError(f"cannot remove {path}: {error.strerror}") from error
    return True


def _approved(entry: TrustedFile) -> Approved:
    readable = len(entry.data) <= _MAX_KEPT_TEXT and b"\0" not in entry.data
    text = entry.data.decode(errors="backslashreplace") if readable else None
    return Approved(entry.kind, hashlib.sha256(entry.data).hexdigest(), text)


def _record_path(project: Project) -> Path:
    return data_dir() / "trust" / f"{project.key}.json"


def _load(covered: TrustedFiles, project: Project) -> dict[str, Approved]:
    path = _record_path(project)
    # Otherwise a repository could ship its own approval.
    if covered.inside(path.resolve()):
        raise SetupError(
            f"trust records cannot be kept in {path.parent}, inside the project; "
            "set CAKE_DATA_DIR to a folder outside it"
        )
    try:
        document = json.loads(path.read_bytes())
        if document["version"] > VERSION:
            raise SetupError(f"{path} is from a newer cake; upgrade, or run `cake trust --revoke`")
        return {name: Approved(*fields) for name, fields in document["files"].items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"{path} is unreadable; run `cake trust --revoke`, then trust") from error
