"""Whose a write in a git directory is, while a command runs."""

import pytest

from tests.core.changes.git.turns import commit, during, run, state, user

MAIN = "refs/heads/main"


@pytest.mark.parametrize(
    "script",
    [
        commit("mine"),
        "git commit -q --amend -m Other",
        "git switch -qc mine",
        "echo 1 >> README.md; git stash -q",
        "git fetch -q . main:fetched",
        "git gc -q",
        "git worktree add -q ../other",
    ],
)
def test_what_the_users_git_adds_is_theirs(rig, script):
    found = during(rig, run("git status; git log"), user(script))
    assert found["other"]
    assert found["run"] | found["uncertain"] <= {"index"}


@pytest.mark.parametrize(
    "script",
    [
        "git reset -q --hard HEAD~",
        "git branch -qD old",
        "git stash drop -q",
        "echo rubbish > .git/refs/heads/main",
        "rm .git/packed-refs",
        "truncate -s 0 .git/index",
        "rm -f .git/objects/pack/*",
        "rm -r .git/refs",
        "chmod +x .git/HEAD",
        "echo one >> .git/info/exclude",
    ],
)
def test_a_loss_is_never_cleared_for_want_of_a_mark(rig, script):
    rig.sh(f"{commit('one')}; git branch old; echo 1 >> one; git stash -q; git gc -q")
    before = state(rig)[:-1]
    assert during(rig, user(script))["uncertain"]
    rig.review.undo()
    assert state(rig)[: len(before)] == before


@pytest.mark.parametrize(
    ("command", "author"),
    [
        ("env -i git commit", "uncertain"),
        ("python -c 'import pygit2'", "uncertain"),
        ("cp new .git/refs/heads/main", "uncertain"),
        ("make && git commit && git push https://forge.example/r.git", "other"),
    ],
)
def test_a_command_that_can_keep_out_of_the_log_is_not_cleared(rig, command, author):
    assert MAIN in during(rig, user(commit("one")), command=command)[author]


def test_a_ref_that_was_written_by_hand_is_not_cleared(rig):
    script = f"id=$(git commit-tree -p HEAD -m x HEAD^{{tree}}); echo $id > .git/{MAIN}"
    assert MAIN in during(rig, user(script))["uncertain"]


def test_a_rewind_in_another_worktree_is_not_the_runs(rig):
    rig.sh(f"{commit('one')}; git worktree add -q ../other")
    during(rig, run("git tag theirs"), user("git -C ../other reset -q --hard HEAD~"))
    rig.review.undo()
    assert state(rig, "../other") == ["main one", "other Start", "## other"]


def test_a_worktree_that_the_user_was_adding_is_not_locked_again(rig):
    add, unlock = "git worktree add -q --lock ../other", "git worktree unlock ../other"
    during(rig, run("git tag theirs"), user(add), user(unlock))
    rig.review.undo()
    assert "locked" not in rig.sh("git worktree list --porcelain").split()


def test_a_long_fetch_does_not_cover_the_users_commit(rig):
    server = f"GIT_TRACE2_EVENT=0 git -C {rig.root} commit -qm mine --allow-empty; git-upload-pack"
    found = during(rig, run(f"git fetch -q --upload-pack='{server}' . main:fetched"))
    assert (MAIN in found["other"], "refs/heads/fetched" in found["run"]) == (True, True)


def test_two_commits_that_were_seen_as_one_are_uncertain(rig):
    script = f"sleep 1; (unset GIT_TRACE2_EVENT; {commit('mine')}); sleep 1.1; {commit('theirs')}"
    assert MAIN in during(rig, run(script))["uncertain"]


def test_a_slow_hook_does_not_cover_the_users_work(rig):
    hook = rig.root / ".git/hooks/pre-commit"
    hook.write_text("#!/bin/sh\nsleep .03; GIT_TRACE2_EVENT=0 git tag mine; sleep .03\n")
    hook.chmod(0o755)
    found = during(rig, run(commit("theirs")))
    assert (MAIN in found["run"], found["other"]) == (True, {"refs/tags/mine"})


@pytest.mark.parametrize("where", ["../other", "../apart"])
def test_git_in_another_worktree_or_repository_covers_nothing_here(rig, where):
    rig.sh("git worktree add -q ../other; git clone -q . ../apart")
    # The editor stands for a user who commits while the run's git is at work.
    editor = f"env -i PATH=$PATH HOME=$HOME git -C {rig.root} commit -qm mine --allow-empty; true"
    found = during(rig, run(f"GIT_EDITOR='{editor}' git -C {where} commit -qem x --allow-empty"))
    assert MAIN in found["other"]


def test_a_spoilt_log_is_passed_over(rig):
    rubbish = """printf '{"event":"start"}\\n{"event":"start","sid":1,"time":2}\\n\\377\\n'"""
    assert MAIN in during(rig, run(f"{rubbish} > $GIT_TRACE2_EVENT; {commit('one')}"))["run"]


def while_git_is_at_work(command):
    """A line for git's log, as from a process that has not ended."""
    events = (
        '{"event":"start","sid":"s","time":"%s","argv":["git"]}\\n'
        f'{{"event":"cmd_name","sid":"s","time":"%s","name":"{command}"}}\\n'
    )
    return run(f"now=$(date -uIns); printf '{events}' $now $now >> $GIT_TRACE2_EVENT")


@pytest.mark.parametrize("command", ["add", "tag", "branch", "rebase"])
def test_git_that_makes_no_commit_does_not_cover_the_users(rig, command):
    users = f"{commit('mine')}; echo 1 >> mine; git stash store -m kept $(git stash create)"
    found = during(rig, while_git_is_at_work(command), user(users))
    assert {MAIN, "refs/stash"} <= found["other"]


@pytest.mark.parametrize(
    ("make", "ref"), [(commit("{0}"), MAIN), ("echo {0} >> README.md; git stash -q", "refs/stash")]
)
def test_one_entry_more_than_the_runs_git_made_is_uncertain(rig, make, ref):
    mine, theirs = make.format("mine"), make.format("theirs")
    assert ref in during(rig, run(f"(unset GIT_TRACE2_EVENT; {mine}); {theirs}"))["uncertain"]


def test_the_runs_own_series_of_commits_and_stashes_is_certain(rig):
    stash = "echo 1 >> one; git stash -q; echo 2 >> one; git stash -q; git stash pop -q"
    script = f"{commit('one')}; {commit('two')}; {stash}; git commit -qam x --amend"
    assert not during(rig, run(script), run("git branch -m renamed"))["uncertain"]
