"""What a headless run tells the person who started it, and in which order."""

import json

import pytest

from tests.support.model import bash
from tests.support.user import git


def test_a_staged_run_ends_with_what_to_do_next(user, repo, model):
    model.script(bash("touch a"))
    shown = user.cake("--sandbox-mode", "overlay", "--until", "test -e a", "go").stderr
    *_, files, check, staged, after = shown.splitlines()
    assert (files, staged) == ("Files changed: a", "Staged, not yet in the project: 1 added.")
    assert check.startswith("Check passed") and after.startswith("Next: cake diff")


def test_attempts_name_the_model_that_was_found_once(user, repo, model, monkeypatch):
    (user.config / "settings.toml").unlink()
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    shown = user.cake("--attempts", "2", "--until", "true", "go", expect=None).stderr
    assert shown.count("no model is configured") == 1, shown


@pytest.mark.parametrize("mode", ["bind", "overlay"])
def test_diff_leaves_out_the_users_commit_that_the_run_pushed(user, repo, model, mode):
    git(repo, "remote", "add", "origin", "/tmp/pushed.git")
    model.script(bash("git checkout -qb side && git commit -qm first --allow-empty"), "Done.")
    user.cake("--sandbox-mode", mode, "go")
    git(repo, "commit", "-qm", "mine", "--allow-empty")
    mine = git(repo, "rev-parse", "HEAD").strip()
    push = f"git init -q --bare /tmp/pushed.git && git push origin {mine}:refs/heads/shared"
    model.script(bash(f"{push} && git commit -qm second --allow-empty"), "Done.")
    user.cake("--sandbox-mode", mode, "--continue", "push")
    summary = json.loads(user.cake("diff", "--json").stdout)
    assert "refs/remotes/origin/shared" in [ref["name"] for ref in summary["refs"]]
    assert [commit["subject"] for commit in summary["commits"]] == ["second", "first"]
