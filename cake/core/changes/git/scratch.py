"""Runs git in a scratch repository that holds nothing but objects.

Git runs outside the sandbox here, so it must not see the config, attributes, hooks, refs or
alternates of a repository that a model could write.
"""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from cake.core.changes.store.content import Store
from cake.core.entries import Change, is_dir, is_file, within

MAX_COPIED_BYTES = 256 << 20
GIT_SECONDS = 10

_OBJECT_FILE = re.compile(r"[0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-[0-9a-f]+\.(pack|idx)")


@contextmanager
def scratch_repository(
    store: Store, git_dir: str, id_length: int, pending: Iterable[Change] = ()
) -> Iterator[Path]:
    """It has the host's objects by link, and those that are `pending` by copy."""
    objects = f"{git_dir}/objects"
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
        room = MAX_COPIED_BYTES
        for path, _, new in pending:
            inner = path[len(objects) + 1 :]
            if not (is_file(new) and within(path, objects) and new.size <= room):
                continue
            if _OBJECT_FILE.fullmatch(inner):
                room -= new.size
                (scratch / "objects" / inner).parent.mkdir(exist_ok=True)
                (scratch / "objects" / inner).write_bytes(store.read(new, new.size) or b"")
        yield scratch


def ask_git(scratch: Path, arguments: Sequence[str], lines: Iterable[str] = ()) -> bytes | None:
    """What it printed. None if it failed, or is not installed."""
    environment = {
        "PATH": os.defpath + os.pathsep + "/usr/local/bin:/opt/homebrew/bin",
        "GIT_DIR": str(scratch),
        "GIT_CONFIG_NOSYSTEM": "1",
    }
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            ["git", "-c", "core.multiPackIndex=false", *arguments],
            input="".join(f"{line}\n" for line in lines).encode(),
            cwd=scratch,
            env=environment,
            capture_output=True,
            timeout=GIT_SECONDS,
            check=True,
        ).stdout
    return None
