"""The record of what the user approved in a project, kept outside it."""

import hashlib
from typing import Literal, NamedTuple

from cake.config.project import Project
from cake.core.trust.files import TrustedFile, TrustedFiles
from cake.errors import SetupError
from cake.store.trust import Approved, TrustRecord, trust_record_path

_MAX_KEPT_TEXT = 64 << 10


class TrustChange(NamedTuple):
    what: Literal["new", "changed", "removed"]
    name: str
    before: Approved | None
    after: Approved | None


def pending_changes(files: TrustedFiles) -> list[TrustChange]:
    """How the covered files differ from those last approved. None means trusted."""
    if not files.entries and not files.folders:
        return []
    changes = _differences(files, _load(files, files.project))
    if changes and (origin := files.project.origin):
        # A worktree lacks the checkout's untracked files, so fewer files will do.
        inherited = _differences(files, _load(files, Project(origin, origin)))
        if all(change.what == "removed" for change in inherited):
            return []
    return changes


def _differences(files: TrustedFiles, record: dict[str, Approved]) -> list[TrustChange]:
    root = files.project.root
    changes = []
    for path, entry in files.entries.items():
        name, now = str(path.relative_to(root)), _approved(entry)
        if (before := record.get(name)) is None or before[:2] != now[:2]:
            changes.append(TrustChange("changed" if before else "new", name, before, now))
    for name, before in record.items():
        path = root / name
        if path in files.entries:
            continue
        if path in files.absent or not files.folders.isdisjoint(path.parents):
            changes.append(TrustChange("removed", name, before, None))
    return sorted(changes, key=lambda change: change.name)


def approve(files: TrustedFiles, changes: list[TrustChange]) -> None:
    """Files that other profiles, flags or subfolders bring in keep their approval."""
    record = _load(files, files.project)
    for change in changes:
        if change.after:
            record[change.name] = change.after
        else:
            record.pop(change.name, None)
    TrustRecord(root=str(files.project.root), files=record).save(trust_record_path(files.project))


def trust_state(files: TrustedFiles) -> Literal["trusted", "changed", "untrusted"]:
    if not pending_changes(files):
        return "trusted"
    return "changed" if _load(files, files.project) else "untrusted"


def revoke(project: Project) -> bool:
    """False if there was nothing to revoke."""
    path = trust_record_path(project)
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


def _load(files: TrustedFiles, project: Project) -> dict[str, Approved]:
    path = trust_record_path(project)
    # Otherwise a repository could ship its own approval.
    if files.inside(path.resolve()):
        raise SetupError(
            f"trust records cannot be kept in {path.parent}, inside the project; "
            "set CAKE_DATA_DIR to a folder outside it"
        )
    stored = TrustRecord.load(path)
    return stored.files if stored else {}
