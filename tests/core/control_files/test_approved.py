"""What may stay of a control file that a command wrote, and what counts as one."""

import os
import shutil
import sys

import pytest

from cake.config.project import find_project
from cake.config.settings import SandboxSettings, Settings
from cake.core.control_files.approved import ApprovedState
from cake.core.control_files.mounts import ReadOnlyMounts
from cake.core.sandbox.policy import build_policy
from tests.support.sandbox import write
from tests.support.user import git


def policy(**sandbox):
    return build_policy(find_project(), Settings(sandbox=SandboxSettings(**sandbox)))


@pytest.mark.parametrize(
    ("name", "plain", "armed"),
    [
        ("config", '[remote "a"]\nurl = https://a.test/', '[remote "a"]\nurl = ext::pay'),
        ("config", '[remote "a"]\nurl = ../a', '[remote "a"]\nurl = --upload-pack=pay'),
        ("config", "[core]\nworktree = ..", "[core]\nworktree = ../../.."),
        ("config", "[core]", "[core"),
        ("objects/info/alternates", "../../../.git/objects", "../../../../other"),
        ("objects/info/alternates", "../../../.git/objects", '"\\057other"'),
        ("rebase-merge/strategy", "ort", "../pay"),
        ("sequencer/opts", "[options]\nstrategy = ort", "[options]\nstrategy = a/pay"),
        ("worktrees/a/commondir", "../..\n", "../.. \n"),
    ],
)
def test_only_the_plain_form_stays_in_a_new_repository(repo, name, plain, armed):
    for folder, text in (("plain", plain), ("armed", armed)):
        state = ApprovedState(policy(), mounted=False)
        state.approve(state.search())
        git(repo, "init", "-q", "--template=", folder)
        file = write(repo / folder / ".git" / name, text)
        repairs = state.review(state.search())
        assert (file.exists() and file.read_text() == text) == (text is plain) == (not repairs)


def test_what_hooks_and_settings_lead_to_is_read_only(repo, user):
    part = user.make_repo("part")
    git(repo, "-c", "protocol.file.allow=always", "submodule", "add", str(part), "part")
    git(repo / "part", "config", "core.hooksPath", "hooks")
    write(repo / ".git/hooks/pre-commit", "exec pre-commit --config=.pre-commit-config.yaml")
    git(repo, "config", "alias.check", "!sh check.sh")
    names = ["part/hooks/a", ".pre-commit-config.yaml", "check.sh", "tool", "other"]
    hook, manager, script, tool, other = (write(repo / name) for name in names)
    (repo / ".cake/tools").mkdir(parents=True)
    (repo / ".cake/tools/a").symlink_to(tool)
    read_only = policy().read_only_mounts
    assert {hook.parent, manager, script, tool} <= set(read_only) and other not in read_only


def test_cakes_settings_cannot_be_made_under_a_wide_grant(repo, user):
    user.config.rmdir()
    state = ApprovedState(policy(writable=[user.home]), mounted=False)
    planted = write(user.config / "settings.toml")
    assert state.check(suspect=True) and not planted.exists()


def test_the_crash_cleanup_imports_nothing_that_a_command_can_write(repo, monkeypatch):
    monkeypatch.syspath_prepend(repo)
    kept = ApprovedState(policy(), mounted=False).safe_import_path()
    assert str(repo) in sys.path and str(repo) not in kept and os.path.dirname(os.__file__) in kept


@pytest.fixture
def state(repo):
    state = ApprovedState(policy(), mounted=False)
    state.approve(state.search())
    return state


def test_a_pointer_that_went_away_comes_back_as_new(state, repo, user):
    pointer = write(repo / "sub/.git", "gitdir: ../store")
    assert not state.review(state.search())
    pointer.unlink()
    (repo / "store").symlink_to(user.home)
    assert not state.review(state.search())
    write(pointer, "gitdir: ../store")
    assert state.review(state.search()) and not pointer.exists()


def test_no_setting_may_lead_through_a_link(state, repo):
    git(repo, "init", "-q", "--template=", "sub")
    (repo / "link").symlink_to(".git")
    write(repo / "sub/.git/objects/info/alternates", f"{repo}/link/objects")
    assert state.review(state.search())


def test_nothing_new_stays_in_a_cake_folder(state, repo):
    write(repo / "sub/.cake/hooks/a.sample")
    write(repo / "sub/.cake/a.log")
    assert state.review(state.search()) and not (repo / "sub/.cake").exists()


def test_without_mounts_even_a_plain_edit_of_the_projects_settings_is_undone(state, repo):
    git(repo, "remote", "add", "origin", "https://git.example/a.git")
    assert state.check(suspect=True) and git(repo, "remote") == ""


def test_a_hooks_log_may_grow_but_not_change(repo):
    log = write(repo / ".cake/a.log", "one\n")
    state = ApprovedState(policy(), mounted=False)
    write(log, "one\ntwo\n")
    write(repo / ".cake/logs/today")
    assert not state.check(suspect=True)
    write(log, "one\n")
    write(repo / ".cake/b.log", mode=0o755)
    assert len(state.check(suspect=True)) == 2 and log.read_text() == "one\ntwo\n"


def test_a_lock_hides_no_second_change(repo):
    shutil.rmtree(repo / ".git")
    git(repo, "config", "--global", "include.path", f"{repo}/locked/config")
    state = ApprovedState(policy(), mounted=False)
    for text in ("first", "second"):
        planted = write(repo / "locked/config", text)
        planted.parent.chmod(0)
        repairs = state.check(suspect=True)
        planted.parent.chmod(0o700)
        assert repairs and not planted.exists()


def test_the_project_gets_no_git_directory_under_another_name(repo):
    shutil.rmtree(repo / ".git")
    state = ApprovedState(policy(), mounted=True)
    git(repo, "init", "-q", "--separate-git-dir=store")
    assert state.check(suspect=True) and not (repo / ".git").exists()


def test_a_mount_that_could_not_be_renewed_is_not_relied_on(repo):
    mounts = ReadOnlyMounts([config := repo / ".git/config"])
    for worked in (True, False):
        git(repo, "config", "user.name", str(worked))
        mounts.update(suspect=False)
        mounts.renewed(worked=worked)
        assert (config in mounts.unbroken) == worked
    mounts.close()


def test_a_link_on_the_way_to_cakes_data_cannot_be_redirected(repo, user, monkeypatch):
    (repo / "data").symlink_to(user.config.parent)
    monkeypatch.setenv("CAKE_DATA_DIR", str(repo / "data/state"))
    assert repo / "data" in policy().control


def test_a_bare_repository_may_hold_its_own_worktree(state, repo):
    git(repo, "clone", "-q", "--bare", ".", "bare")
    git(repo / "bare", "worktree", "add", "-q", "tree")
    assert not state.review(state.search())
    assert git(repo / "bare/tree", "branch", "--show-current") == "tree\n"
