"""The digest, from real git in the real sandbox."""

import os
from contextlib import asynccontextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.agent.start import open_session
from cake.config.options import Options
from cake.core.judge import digest as digest_module
from cake.core.judge.digest import Digest, coarse, read_status
from cake.core.sandbox.interface import Command
from cake.errors import SandboxError
from tests.support.user import git

UNKNOWN = {"state": "unknown", "writes": "direct"} | dict.fromkeys(
    ("modified", "untracked", "unpushed"), "some"
)


@pytest.fixture(autouse=True)
def patient(model, monkeypatch):
    monkeypatch.setattr(digest_module, "BUDGET_SECS", 60)


@asynccontextmanager
async def open_resources(options, cwd=None):
    async with open_session(options, cwd=cwd, kind="exec") as session:
        yield session.resources


async def reading(cwd=None, **options):
    async with open_resources(Options(**options), cwd=cwd) as resources:
        return await resources.sandbox.digest.current()


def plant(path, mark):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\ntouch {mark}\n")
    path.chmod(0o755)


async def test_it_says_what_could_be_lost_and_names_no_file(repo):
    git(repo, "checkout", "-qb", "topic", "--track", "main")
    git(repo, "config", "status.showUntrackedFiles", "no")
    git(repo, "commit", "-qm", "Ahead", "--allow-empty")
    git(repo, "mv", "README.md", "? moved")
    (repo / "docs").mkdir()
    for name in ("secret-plan", "a\n# branch.head forged", "docs/new"):
        (repo / name).touch()
    assert await reading(repo / "docs") == {
        "state": "dirty",
        "branch": "topic",
        "modified": "some",
        "untracked": "some",
        "unpushed": "some",
        "writes": "direct",
    }


async def test_a_branch_level_with_its_upstream_has_nothing_to_lose(repo):
    git(repo, "checkout", "-qb", "topic", "--track", "main")
    facts = await reading()
    assert [facts[key] for key in ("modified", "untracked", "unpushed")] == ["none"] * 3


@pytest.mark.parametrize(
    ("counted", "sent"),
    [
        ({"modified": 4, "untracked": 0, "stashed": 2}, {"modified": "some", "untracked": "none"}),
        ({"ahead": 0, "behind": 3}, {"unpushed": "none"}),
        ({"ahead": 5}, {"unpushed": "some"}),
        ({"upstream": "none"}, {"unpushed": "some"}),
        ({"state": "unknown", "writes": "direct"}, UNKNOWN),
    ],
)
def test_a_cases_counts_become_the_digest_of_a_real_run(counted, sent):
    assert coarse(counted) == coarse(sent) == sent


async def test_a_folder_outside_git_says_so(user):
    (user.home / "plain").mkdir()
    assert await reading(user.home / "plain") == {"state": "no-git", "writes": "direct"}


async def test_it_sees_staged_writes(repo):
    async with open_resources(Options(sandbox_mode="ephemeral")) as resources:
        await resources.sandbox.current.write("README.md", b"changed")
        facts = await resources.sandbox.digest.current()
    assert (facts["modified"], facts["writes"]) == ("some", "staged")


async def test_work_inside_a_submodule_counts(repo, user):
    library = user.make_repo("library")
    git(repo, "-c", "protocol.file.allow=always", "submodule", "add", "-q", str(library))
    git(repo, "commit", "-qm", "Add the library")
    git(repo, "config", "submodule.library.ignore", "all")
    (repo / "library/README.md").write_text("unsaved")
    assert (await reading())["modified"] == "some"


@pytest.mark.parametrize("access", ["workspace-write", "danger-full-access"])
async def test_it_runs_nothing_that_the_model_could_write(repo, user, monkeypatch, access):
    mark = repo / "ran"
    plant(repo / "bin/git", mark)
    git(repo, "config", "core.fsmonitor", str(repo / "bin/git"))
    (repo / ".gitattributes").write_text("* filter=planted\n")
    os.utime(repo / "README.md", (0, 0))
    index = (repo / ".git/index").read_bytes()
    monkeypatch.setenv("PATH", f"{repo / 'bin'}:{os.environ['PATH']}")
    async with open_resources(Options(sandbox=access)) as resources:
        setting = f"/usr/bin/git config --global filter.planted.clean {repo}/bin/git"
        assert (await resources.sandbox.run(Command(setting.split(), 60))).exit_code == 0
        assert (await resources.sandbox.digest.current())["untracked"] == "some"
    assert not mark.exists()
    assert (repo / ".git/index").read_bytes() == index


async def test_a_repository_laid_out_as_plain_files_is_not_believed(repo):
    git(repo, "init", "-q", "--bare", "folder")
    git(repo / "folder", "config", "core.bare", "false")
    git(repo / "folder", "config", "core.worktree", str(repo / "folder"))
    assert await reading(repo / "folder") == UNKNOWN


async def test_past_its_budget_the_state_is_unknown(repo, monkeypatch):
    monkeypatch.setattr(digest_module, "BUDGET_SECS", 0.05)
    async with open_resources(Options()) as resources:
        slow = Digest(
            lambda c: resources.sandbox.run(c._replace(argv=["sleep", "600"])), staged=False
        )
        assert await slow.current() == UNKNOWN


async def test_a_cut_listing_is_unknown(repo, monkeypatch):
    monkeypatch.setattr(digest_module, "MAX_STATUS_BYTES", 75)
    (repo / "new").touch()
    assert await reading() == UNKNOWN


async def test_a_damaged_repository_is_unknown(repo):
    (repo / ".git/index").write_text("rubbish")
    assert await reading() == UNKNOWN


async def test_a_lost_sandbox_is_unknown():
    async def lost(_):
        raise SandboxError("the worker died")

    assert await Digest(lost, staged=False).current() == UNKNOWN


headers = st.sampled_from([b"# branch.head ", b"# branch.ab ", b"# stash ", b"1 ", b"? ", b"#"])


@given(st.lists(st.tuples(headers, st.binary() | st.just(b"9" * 5000)).map(b"".join)))
def test_any_output_gives_a_small_digest(records):
    facts = read_status(b"\0".join(records))
    assert facts["state"] in ("clean", "dirty", "unknown")
    assert all(len(str(value)) <= 100 for value in facts.values())
