"""Reads and clones a task's repository, with the user's own git, before the model sees it."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from cake.batch.tasks import SCHEMES, BatchTask
from cake.config.project import find_project
from cake.core.control_files.git_config import OFFLINE, with_settings, without_filters
from cake.core.sandbox.network.remotes.programs import started
from cake.core.sandbox.network.remotes.urls import without_login
from cake.core.secrets.keys import redact
from cake.errors import SetupError, describe
from cake.text import one_line

BRANCH = "cake/batch"
GIT_SECONDS = 3600

_NO_PROMPTS = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "never",
}
_SETTINGS = (
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.autocrlf=false",  # So that every machine gives the same patch.
    "maintenance.auto=false",
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=300",
)
_OTHER_REPOSITORY = (
    "GIT_DIR",
    "GIT_COMMON_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
)


class GitFailed(SetupError):
    pass


class Clone(NamedTuple):
    commit: str
    submodules: list[str]


async def local_commit(repo: str, ref: str | None) -> str:
    """Raises `SetupError` unless `repo` is the top of a repository that has `ref`."""
    if not os.path.isdir(repo):
        raise SetupError(f"there is no folder {repo}; a relative path starts at the tasks file")
    if not any(os.path.exists(f"{repo}/{name}") for name in (".git", "HEAD")):
        top = find_project(Path(repo)).root
        is_inside = os.path.exists(top / ".git")
        advice = f"name its top, {top}" if is_inside else "run git init there, and commit its files"
        raise SetupError(f"{repo} is not a git repository; {advice}")
    if commit := await _commit(repo, *([ref, f"origin/{ref}"] if ref else ["HEAD"])):
        return commit
    await _git("-C", repo, "rev-parse")  # It says why, if git cannot read the repository at all.
    raise SetupError(
        f"{repo} has no branch, tag or commit {ref!r}" if ref else f"{repo} has no commit"
    )


async def has_uncommitted(repo: str) -> bool:
    if not os.path.exists(f"{repo}/.git"):
        return False
    # It may have come in an archive, with filters that `git status` would run.
    names = (await _git("-C", repo, "config", "--list", "--name-only", "-z")).split("\0")
    status = ("status", "--porcelain", "--ignore-submodules")
    return bool(await _git("-C", repo, *status, settings=without_filters(names)))


async def clone(task: BatchTask, into: Path) -> Clone:
    """A clone with no remote, so that it holds no login and nothing can be pushed."""
    commit = None if task.is_url else await local_commit(task.repo, task.ref)
    here, login = ("-C", str(into)), _login(task)
    # Not --local, whose hard links would let a command write the source's objects.
    flags = ("--quiet", "--no-local", "--no-checkout", "--template=", "--origin=origin")
    await _git("clone", *flags, "--", task.source, str(into), fetches=True, login=login)
    wanted = commit or task.ref
    names = [f"origin/{task.ref}", task.ref] if task.ref and task.is_url else [wanted or "HEAD"]
    if not (found := await _commit(str(into), *names)):
        if not wanted:
            raise SetupError(f"{task.source} has no default branch with a commit; give a ref")
        # Such as refs/pull/1/head, which a clone leaves out.
        await _git(*here, "fetch", "--quiet", "--", "origin", wanted, fetches=True, login=login)
        found = (await _git(*here, "rev-parse", "FETCH_HEAD^{commit}")).strip()
    await _git(*here, "checkout", "--quiet", "-B", BRANCH, found, fetches=True, login=login)
    await _git(*here, "config", "--remove-section", "remote.origin")
    entries = (await _git(*here, "ls-files", "--stage", "-z")).split("\0")
    return Clone(found, [each.partition("\t")[2] for each in entries if each.startswith("160000")])


def _login(task: BatchTask) -> str | None:
    """The start of the URL, if that holds a login."""
    if task.repo == task.source:
        return None
    url = urlsplit(task.repo)
    return f"{url.scheme}://{url.netloc}/"


async def _commit(repo: str, *names: str) -> str | None:
    """The first of them that the repository has."""
    for name in names:
        with suppress(GitFailed):
            asked = ("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
            return (await _git("-C", repo, *asked)).strip()
    return None


async def _git(
    *arguments: str,
    fetches: bool = False,
    login: str | None = None,
    settings: Mapping[str, str] | None = None,
) -> str:
    """Unless it `fetches`, git asks no remote, for which a source could name any program."""
    environment = {k: v for k, v in os.environ.items() if k not in _OTHER_REPOSITORY} | _NO_PROMPTS
    # Without optional locks, `git status` leaves the source's index alone.
    environment["GIT_OPTIONAL_LOCKS"] = "0"
    environment |= {"GIT_ALLOW_PROTOCOL": ":".join(SCHEMES)} if fetches else OFFLINE
    secrets, settings = [], dict(settings or {})
    if login:
        # As a rewrite, which git does not store in the clone.
        settings[f"url.{login}.insteadOf"] = without_login(login)
        secret = urlsplit(login).password or urlsplit(login).username or ""
        secrets = [secret, unquote(secret)]
    environment = with_settings(environment, settings)
    argv = ["git", *(word for setting in _SETTINGS for word in ("-c", setting)), *arguments]
    try:
        async with started(argv, environment) as process, asyncio.timeout(GIT_SECONDS):
            output, errors = await process.communicate(b"")
    except TimeoutError:
        raise GitFailed("git did not finish within an hour") from None
    except OSError as error:
        raise SetupError(f"cannot run git: {describe(error)}") from None
    if process.returncode:
        said = redact(without_login(" ".join(errors.decode(errors="replace").split())), secrets)
        raise GitFailed(f"git failed: {one_line(said, 600)}")
    return os.fsdecode(output)
