"""Where a session started: the branch, the commit and the origin, for its first record.

The first request waits for this, so it reads git's files, which is quicker than starting git.
"""

import re
from pathlib import Path

from cake.core.changes.git.files import MAX_PACKED_REFS_BYTES, is_object_id
from cake.core.sandbox.interface import Sandbox


async def describe_repository(sandbox: Sandbox, root: Path) -> dict[str, str | None]:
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
        packed = rf"(?m)^(\w+) {re.escape(name)}$"
        commit = await read(common / name) or _find(packed, await read(common / "packed-refs"))
    url = _find(r'\[remote "origin"\][^\[]*?\burl *= *(.+)', await read(common / "config"))
    known = is_object_id(commit)
    return {
        "repository_url": re.sub(r"//[^/]*@", "//", url) or None,  # It may hold a token.
        "branch": branch if known else None,
        "commit_hash": commit if known else None,
    }


def _find(pattern: str, text: str) -> str:
    found = re.search(pattern, text)
    return found[1].strip() if found else ""
