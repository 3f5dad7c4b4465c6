"""Gives git inside a folder of programs in which HTTP and ssh ask cake's relay first.

Rewriting the remotes' URLs would be shorter, but `git remote -v` and all that read it would lie.
"""

import os
import shlex
from contextlib import suppress

from .wire import Fields

_REPLACED = ("git-remote-http", "git-remote-https", "ssh")


def variables(plan: Fields, environment: dict[str, str], workspace: str) -> dict[str, str]:
    """Makes the folder if it is missing, as it is after a command has emptied /tmp."""
    folder = os.path.join(environment.get("TMPDIR", "/tmp"), ".cake-git")
    with suppress(OSError):
        if not os.path.exists(f"{folder}/ssh"):
            _make(folder, plan, environment, workspace)
    if not os.path.exists(f"{folder}/ssh"):
        return {}
    found = {"GIT_EXEC_PATH": folder}
    if plan["replace_ssh"]:
        found["GIT_SSH_COMMAND"] = shlex.quote(f"{folder}/ssh")
    if plan["options"]:
        quoted = ("'" + option.replace("'", "'\\''") + "'" for option in plan["options"])
        found["GIT_CONFIG_PARAMETERS"] = " ".join(quoted)
    return found


def _make(folder: str, plan: Fields, environment: dict[str, str], workspace: str) -> None:
    import subprocess  # Most workers never need it.

    # No judge has seen this call, so it must not find a git that a command wrote.
    written = (f"{workspace}/", f"{environment['HOME']}/.installed/")
    folders = environment.get("PATH", os.defpath).split(":")
    folders = [f for f in folders if os.path.isabs(f) and not f"{f}/".startswith(written)]
    if _is_read_only("/"):  # A folder on PATH that the host lacks can be made in the private home.
        folders = list(filter(_is_read_only, folders))
    path = ":".join(folders) or os.defpath
    asked = subprocess.run(["git", "--exec-path"], env={"PATH": path}, capture_output=True)
    real = os.fsdecode(asked.stdout).strip()
    os.makedirs(folder, exist_ok=True)
    for name in set(os.listdir(real)) - {*_REPLACED, *os.listdir(folder)}:
        os.symlink(f"{real}/{name}", f"{folder}/{name}")
    client = f"{folder}/cake-client.py"
    start = f"#!/bin/sh\nexec {shlex.join([plan['python'], '-IS', client, real])}"
    files = {f"{folder}/{name}": f'{start} {name} "$@"\n' for name in _REPLACED}
    for file, text in ({client: plan["client"]} | files).items():
        with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o755), "w") as writer:
            writer.write(text)


def _is_read_only(folder: str) -> bool:
    return os.path.isdir(folder) and bool(os.statvfs(folder).f_flag & os.ST_RDONLY)
