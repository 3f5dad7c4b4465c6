"""What may stay of a control file that a command wrote, and what counts as one."""

import os
import shutil
import sys

import pytest

from cake.config.project import find_project
from cake.config.settings import SandboxSettings, Settings
from cake.core.control_files.read_only_mounts import ReadOnlyMounts
from cake.core.control_files.watch import Guard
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
        guard = Guard(policy(), mounted=False)
        guard.approve(guard.search())
        git(repo, "init", "-q", "--template=", folder)
        file = write(repo / folder / ".git" / name, text)
        sentences = guard.review(guard.search())
        assert (file.exists() and file.read_text() == text) == (text is plain) == (not sentences)


def test_what_hooks_and_settings_lead_to_is_sealed(repo, user):
    part = user.make_repo("part")
    git(repo, "-c", "protocol.file.allow=always", "submodule", "add", str(part), "part")
    git(repo / "part", "config", "core.hooksPath", "hooks")
    write(repo / ".git/hooks/pre-commit", "exec pre-commit --config=.pre-commit-config.yaml")
    git(repo, "config", "alias.check", "!sh check.sh")
    names = ["part/hooks/a", ".pre-commit-config.yaml", "check.sh", "tool", "other"]
    hook, manager, script, tool, other = (write(repo / name) for name in names)
    (repo / ".cake/tools").mkdir(parents=True)
    (repo / ".cake/tools/a").symlink_to(tool)
    sealed = policy().sealed
    assert {hook.parent, manager, script, tool} <= set(sealed) and other not in sealed


def test_cakes_settings_cannot_be_made_under_a_wide_grant(repo, user):
    user.config.rmdir()
    guard = Guard(policy(writable=[user.home]), mounted=False)
    planted = write(user.config / "settings.toml")
    assert guard.check(suspect=True) and not planted.exists()


def test_the_janitor_imports_nothing_that_a_command_can_write(repo, monkeypatch):
    monkeypatch.syspath_prepend(repo)
    kept = Guard(policy(), mounted=False).safe_import_path()
    assert str(repo) in sys.path and str(repo) not in kept and os.path.dirname(os.__file__) in kept


@pytest.fixture
def guard(repo):
    guard = Guard(policy(), mounted=False)
    guard.approve(guard.search())
    return guard


def test_a_pointer_that_went_away_comes_back_as_new(guard, repo, user):
    pointer = write(repo / "sub/.git", "gitdir: ../store")
    assert not guard.review(guard.search())
    pointer.unlink()
    (repo / "store").symlink_to(user.home)
    assert not guard.review(guard.search())
    write(pointer, "gitdir: ../store")
    assert guard.review(guard.search()) and not pointer.exists()


def test_no_setting_may_lead_through_a_link(guard, repo):
    git(repo, "init", "-q", "--template=", "sub")
    (repo / "link").symlink_to(".git")
    write(repo / "sub/.git/objects/info/alternates", f"{repo}/link/objects")
    assert guard.review(guard.search())


def test_nothing_new_stays_in_a_cake_folder(guard, repo):
    write(repo / "sub/.cake/hooks/a.sample")
    write(repo / "sub/.cake/a.log")
    assert guard.review(guard.search()) and not (repo / "sub/.cake").exists()


def test_without_mounts_even_a_plain_edit_of_the_projects_settings_is_undone(guard, repo):
    git(repo, "remote", "add", "origin", "https://git.example/a.git")
    assert guard.check(suspect=True) and git(repo, "remote") == ""


def test_a_hooks_log_may_grow_but_not_change(repo):
    log = write(repo / ".cake/a.log", "one\n")
    guard = Guard(policy(), mounted=False)
    write(log, "one\ntwo\n")
    write(repo / ".cake/logs/today")
    assert not guard.check(suspect=True)
    write(log, "one\n")
    write(repo / ".cake/b.log", mode=0o755)
    assert len(guard.check(suspect=True)) == 2 and log.read_text() == "one\ntwo\n"


def test_a_lock_hides_no_second_change(repo):
    shutil.rmtree(repo / ".git")
    git(repo, "config", "--global", "include.path", f"{repo}/locked/config")
    guard = Guard(policy(), mounted=False)
    for text in ("first", "second"):
        planted = write(repo / "locked/config", text)
        planted.parent.chmod(0)
        sentences = guard.check(suspect=True)
        planted.parent.chmod(0o700)
        assert sentences and not planted.exists()


def test_the_project_gets_no_git_directory_under_another_name(repo):
    shutil.rmtree(repo / ".git")
    guard = Guard(policy(), mounted=True)
    git(repo, "init", "-q", "--separate-git-dir=store")
    assert guard.check(suspect=True) and not (repo / ".git").exists()


def test_a_mount_that_could_not_be_renewed_is_not_relied_on(repo):
    seals = ReadOnlyMounts([config := repo / ".git/config"])
    for worked in (True, False):
        git(repo, "config", "user.name", str(worked))
        seals.update(suspect=False)
        seals.renewed(worked=worked)
        assert (config in seals.unbroken) == worked
    seals.close()


def test_a_link_on_the_way_to_cakes_data_cannot_be_redirected(repo, user, monkeypatch):
    (repo / "data").symlink_to(user.config.parent)
    monkeypatch.setenv("CAKE_DATA_DIR", str(repo / "data/state"))
    assert repo / "data" in policy().control
