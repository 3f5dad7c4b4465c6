"""Where a session started: the branch, the commit and the origin, for its first record.

The first request waits for this, so it reads git's files, and starts git only to parse a remote.
"""

import asyncio
import re
from collections.abc import Sequence
from pathlib import Path

from cake.core.changes.git.files import MAX_PACKED_REFS_BYTES, is_object_id
from cake.core.control_files.git_config import HostGit, values_of
from cake.core.sandbox.interface import Sandbox


async def describe_repository(
    sandbox: Sandbox, root: Path, writable: Sequence[Path]
) -> dict[str, str | None]:
    async def read(path: Path) -> str:
        try:
            data = await sandbox.read(str(path), limit=MAX_PACKED_REFS_BYTES)
        except OSError:
            return ""
        return data.decode(errors="replace").strip()

    own = root / ((await read(root / ".git")).removeprefix("gitdir: ") or ".git")
    common = own / await read(own / "commondir")
    commit, branch = await read(own / "HEAD"), "HEAD"
    if commit.startswith("ref: refs/heads/"):
        name, branch = commit.removeprefix("ref: "), commit.removeprefix("ref: refs/heads/")
        commit = await read(common / name) or _packed(name, await read(common / "packed-refs"))
    url = await asyncio.to_thread(_origin, await read(common / "config"), [root, *writable])
    known = is_object_id(commit)
    return {
        "repository_url": re.sub(r"//[^/]*@", "//", url) or None,  # It may hold a token.
        "branch": branch if known else None,
        "commit_hash": commit if known else None,
    }


def _packed(name: str, packed_refs: str) -> str:
    found = re.search(rf"(?m)^(\w+) {re.escape(name)}$", packed_refs)
    return found[1] if found else ""


def _origin(config: str, writable: Sequence[Path]) -> str:
    options = HostGit(writable).parse(config.encode()) if "remote" in config.lower() else None
    return next(iter(values_of("remote.origin.url", options or [])), "")
