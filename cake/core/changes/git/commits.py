"""Asks git about commits, in a scratch repository that holds nothing but objects.

Git runs outside the sandbox here, so it must not see the config, attributes, hooks, refs or
alternates of a repository that a model could write.
"""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from cake.core.changes.changeset import ChangeSet
from cake.core.changes.git import files as gitfiles
from cake.core.changes.git.files import blob_id, is_object_id
from cake.core.changes.store.snapshot import View
from cake.core.entries import Change, Entry, ancestors, is_dir, is_file, within

MAX_COMMITS = 100
MAX_COPIED_BYTES = 256 << 20
GIT_SECONDS = 10

_LOG = (
    *("log", "--ignore-missing", "--stdin", "--date-order", f"-{MAX_COMMITS}"),
    *("-z", "--format=%H%n%an%n%<(200,trunc)%s"),
)
_OBJECT_FILE = re.compile(r"[0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-[0-9a-f]+\.(pack|idx)")


class Commit(NamedTuple):
    id: str
    author: str
    subject: str


def new_commits(changes: ChangeSet) -> list[Commit]:
    """Newest first. Empty if git is not installed."""
    found = []
    for git_dir in {move.git_dir for move in changes.moves}:
        moves = [move for move in changes.moves if move.git_dir == git_dir]
        # A stash is made of commits too, but nobody thinks of it so.
        tips = [m.new for m in moves if is_object_id(m.new) and m.name != "refs/stash"]
        if not tips:
            continue
        known = [move.old for move in moves] + _all_refs(changes.before, git_dir)
        revisions = [*tips, *(f"^{value}" for value in known if is_object_id(value))]
        with _scratch(changes, git_dir, len(tips[0])) as scratch:
            output = _git(scratch, _LOG, "\n".join(revisions))
        for record in output.decode(errors="replace").split("\0"):
            if len(fields := record.split("\n", 2)) == 3:
                found.append(Commit(fields[0], fields[1][:200], fields[2].rstrip()))
    return found


def in_no_commit(changes: ChangeSet, deleted: Sequence[Change]) -> list[Change]:
    """Those whose content the commit that was checked out before does not hold."""
    trees: dict[str, dict[str, str] | None] = {}
    missing = []
    for change in deleted:
        for folder in ancestors(change.path):
            if folder not in trees:
                trees[folder] = _committed_files(changes, folder)
            if trees[folder] is not None or folder in changes.roots.paths:
                break
        blob = (trees[folder] or {}).get(change.path[len(folder) + 1 :])
        if not (blob and change.old and _is_blob(changes, change.old, blob)):
            missing.append(change)
    return missing


def _committed_files(changes: ChangeSet, folder: str) -> dict[str, str] | None:
    """None if the folder was not the top of a work tree."""
    before = changes.before
    if (git_dir := gitfiles.git_dir_of(before, folder)) is None:
        return None
    common = os.path.normpath(
        os.path.join(git_dir, gitfiles.loose_ref(before, f"{git_dir}/commondir"))
    )
    head = gitfiles.loose_ref(before, f"{git_dir}/HEAD")
    if gitfiles.is_ref_name(name := head.removeprefix("ref: ")):
        head = gitfiles.Refs(before, common)[name]
    if not is_object_id(head):
        return {}
    with _scratch(changes, common, len(head)) as scratch:
        rows = os.fsdecode(_git(scratch, ["ls-tree", "-r", "-z", head])).split("\0")
    return {row.partition("\t")[2]: row.partition("\t")[0].rpartition(" ")[2] for row in rows}


def _is_blob(changes: ChangeSet, entry: Entry, blob: str) -> bool:
    content = changes.store.read(entry, MAX_COPIED_BYTES)
    algorithm = "sha1" if len(blob) == 40 else "sha256"
    return content is not None and any(
        blob_id(data, algorithm) == blob for data in (content, content.replace(b"\r\n", b"\n"))
    )


def _all_refs(view: View, git_dir: str) -> list[str]:
    values = list(gitfiles.Refs(view, git_dir).packed.values())
    pending = [(f"{git_dir}/refs", view.kept(f"{git_dir}/refs"))]
    while pending:
        path, entry = pending.pop()
        pending += [(f"{path}/{name}", e) for name, e in view.store.listing(entry).items()]
        values.append(gitfiles.loose_ref(view, path))
    return values


@contextmanager
def _scratch(changes: ChangeSet, git_dir: str, id_length: int) -> Iterator[Path]:
    """A repository with the host's objects by link, and staged ones by copy."""
    store, objects = changes.store, f"{git_dir}/objects"
    with TemporaryDirectory(prefix="cake-git-") as name:
        scratch = Path(name)
        for folder in ("refs", "objects/info", "host"):
            (scratch / folder).mkdir(parents=True)
        (scratch / "HEAD").write_text("ref: refs/heads/none\n")
        (scratch / "objects/info/alternates").write_text("../host\n")
        if id_length == 64:
            (scratch / "config").write_text(
                "[core]\nrepositoryFormatVersion = 1\n[extensions]\nobjectFormat = sha256\n"
            )
        for folder, entry in store.listing(store.disk.entry(objects)).items():
            if is_dir(entry) and re.fullmatch(r"[0-9a-f]{2}|pack", folder):
                (scratch / "host" / folder).symlink_to(f"{objects}/{folder}")
        room = MAX_COPIED_BYTES if changes.state != "direct" else 0
        for path, _, new in changes.changes:
            inner = path[len(objects) + 1 :]
            if not (is_file(new) and within(path, objects) and new.size <= room):
                continue
            if _OBJECT_FILE.fullmatch(inner):
                room -= new.size
                (scratch / "objects" / inner).parent.mkdir(exist_ok=True)
                (scratch / "objects" / inner).write_bytes(store.read(new, new.size) or b"")
        yield scratch


def _git(scratch: Path, arguments: Sequence[str], stdin: str = "") -> bytes:
    environment = {
        "PATH": os.defpath + os.pathsep + "/usr/local/bin:/opt/homebrew/bin",
        "GIT_DIR": str(scratch),
        "GIT_CONFIG_NOSYSTEM": "1",
    }
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            ["git", "-c", "core.multiPackIndex=false", *arguments],
            input=f"{stdin}\n".encode(),
            cwd=scratch,
            env=environment,
            capture_output=True,
            timeout=GIT_SECONDS,
        ).stdout
    return b""
