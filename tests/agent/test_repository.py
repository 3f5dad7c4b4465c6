import json

import pytest

from tests.support.agent import run_task
from tests.support.user import git


async def recorded():
    _, session = await run_task()
    return json.loads(session.transcript_path.read_text().partition("\n")[0])["git"]


@pytest.mark.parametrize(
    "step", ["status", "pack-refs --all", "checkout -q --detach", "worktree add -qb a/b ../linked"]
)
async def test_the_first_record_agrees_with_git(repo, model, monkeypatch, step):
    git(repo, "remote", "add", "origin", "https://ada:hunter2@forge.example/shop.git")
    git(repo, *step.split())
    here = repo.with_name("linked") if "worktree" in step else repo
    monkeypatch.chdir(here)
    commit, branch = git(here, "rev-parse", "HEAD", "--abbrev-ref", "HEAD").split()
    url = "https://forge.example/shop.git"
    assert await recorded() == {"repository_url": url, "branch": branch, "commit_hash": commit}


@pytest.mark.parametrize("head", ["ref: refs/heads/unborn", "ref: refs/heads/../../../README.md"])
async def test_a_head_that_names_no_commit_records_nothing(repo, model, head):
    (repo / ".git/HEAD").write_text(head)
    assert set((await recorded()).values()) == {None}


async def test_the_origin_is_read_as_git_reads_it(repo, model):
    with (repo / ".git/config").open("a") as config:
        config.write('[Remote "origin"]\n# url = old\nURL = "https://forge.example/a#"\\\nb ; c\n')
    assert (await recorded())["repository_url"] == git(repo, "remote", "get-url", "origin").strip()
