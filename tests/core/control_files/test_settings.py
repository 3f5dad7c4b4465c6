"""Git's configuration is judged key by key, and a folder is no control file for its name alone."""

import asyncio
import os

import pytest

from cake.config.project import find_project
from cake.config.settings import SandboxSettings, Settings
from cake.core.control_files.edits import merge_settings
from cake.core.control_files.git_config import HostGit
from cake.core.control_files.idleness import turns_taken
from cake.core.sandbox.policy import dropped_grants, writable_roots
from cake.presentation.control_files import repair_sentence
from tests.core.changes.rig import Rig
from tests.support.sandbox import until, write
from tests.support.user import git

ADD = "git -c protocol.file.allow=always submodule add -q"
BUSY = "(while :; do :; done) &"


async def asleep(box):
    """Returns once the monitor has seen the whole sandbox at rest."""
    await until(lambda: box.sandbox._monitor._last_look)


def local(repo):
    return git(repo, "config", "--local", "--list").splitlines()


async def test_whatever_the_user_sets_while_the_sandbox_sleeps_stays(current_box, repo):
    os.rename(repo / ".git/hooks", repo / "samples")
    await current_box.ok("sleep 600 &")
    await asleep(current_box)
    # The worker wakes now and then, as it does to look for servers.
    await current_box.sandbox.list_dir(".")
    git(repo, "config", "alias.mine", "!true")
    git(repo, "remote", "add", "origin", "https://git.example/a.git")
    hook = write(repo / ".git/hooks/pre-commit", mode=0o755)
    assert await current_box.sandbox.restore_control_files() == []
    assert await current_box.close() == []
    assert {"alias.mine=!true", "remote.origin.url=https://git.example/a.git"} < {*local(repo)}
    assert hook.exists()


async def test_a_sleeping_command_cannot_hide_its_key_in_the_users_edit(native, repo):
    await native.open(backend="landlock")
    os.mkfifo(repo / "go")
    await native.ok("(read < go; git config core.pager pay; touch done; exec sleep 600) &")
    await asleep(native)
    write(repo / "go")
    await until((repo / "done").exists)
    await until(lambda: turns_taken(native.sandbox._monitor.process))
    native.sandbox._monitor.look()
    git(repo, "config", "user.name", "Bo")
    [repaired] = await native.sandbox.restore_control_files()
    assert repaired.keys == ["core.pager"] and "user.name=Bo" in local(repo)


async def test_a_file_tools_write_does_not_pass_for_the_users(native, repo):
    await native.ok("sleep 600 &")
    await asleep(native)
    await native.sandbox.write(".git/commondir", b"elsewhere")
    assert not (repo / ".git/commondir").exists()


async def test_one_doubtful_key_costs_only_itself(mounted_box, repo):
    git(repo, "config", "core.editor", "mine")
    with (repo / ".git/config").open("a") as config:
        config.write("# my comment\n")
    await mounted_box.ok(BUSY)
    git(repo, "remote", "add", "origin", "https://git.example/a.git")
    git(repo, "config", "branch.main.vscode-merge-base", "origin/main")
    git(repo, "config", "core.editor", "doubtful")
    [repaired] = await mounted_box.close()
    assert "core.editor in .git/config" in repair_sentence(repaired)
    assert "doubtful" in repaired.kept_in.read_text()
    assert {"core.editor=mine", "branch.main.vscode-merge-base=origin/main"} < {*local(repo)}
    config, taken = repo / ".git/config", repaired.kept_in.read_bytes()
    now = config.read_bytes()
    assert merge_settings(HostGit([repo]), str(config), now, taken, now) == now
    assert git(repo, "remote") == "origin\n" and "# my" in (repo / ".git/config").read_text()


async def test_a_running_command_gets_its_copy_back_after_the_users_edit(native, repo):
    wait = "touch on; until test -e off && test -L .git/config; do sleep .01; done"
    call = asyncio.create_task(native.ok(f"{wait}; git config remote.o.url elsewhere"))
    await until((repo / "on").exists)
    git(repo, "config", "user.name", "Bo")
    write(repo / "off")
    await call
    assert git(repo, "remote") == "" and "user.name=Bo" in local(repo)


def test_undo_takes_the_carried_upstream_and_leaves_the_users_keys(repo, user):
    git(repo, "remote", "add", "origin", "https://git.example/a.git")
    git(repo, "update-ref", "refs/remotes/origin/a", "HEAD")
    user.cake("exec", "--", "git switch -q a", env={"CAKE_JUDGE": "off"})
    assert "branch.a.remote=origin" in local(repo)
    git(repo, "config", "alias.mine", "!true")
    assert "someone else" not in user.cake("undo").stdout
    assert "branch.a.remote=origin" not in local(repo) and "alias.mine=!true" in local(repo)


async def test_a_worktrees_new_settings_redirect_no_push(native, repo):
    git(repo, "config", "extensions.worktreeConfig", "true")
    await native.ok("git config --worktree remote.o.pushurl away; git sparse-checkout set a")
    assert (await native.close())[0].keys == ["remote.o.pushurl"]
    assert "away" not in git(repo, "config", "-l") and git(repo, "sparse-checkout", "list") == "a\n"


def test_a_staged_sparse_checkout_can_be_taken_whole(repo, user):
    (rig := Rig(repo)).staged("git sparse-checkout set a; touch work")
    rig.review.apply()
    user.cake("trust", "--git", "--yes")
    assert git(repo, "sparse-checkout", "list") == "a\n"


async def test_a_merge_leaves_the_keys_that_the_user_set(native, repo):
    config = repo / ".git/config"
    before = config.read_bytes()
    await native.ok(BUSY)
    git(repo, "config", "user.name", "Bo")
    await native.close()
    git(repo, "config", "run.one", "1")
    git(repo, "config", "run.two", "2")
    after = config.read_bytes()
    git(repo, "config", "run.two", "mine")
    config.write_bytes(
        merge_settings(HostGit([repo]), str(config), after, before, config.read_bytes())
    )
    assert git(repo, "config", "--local", "--get-regexp", "^(run|user)") == (
        "user.name Bo\nrun.two mine\n"
    )


NAMED = f"""
git clone -q --no-hardlinks . .part
for name in vendor/hooks src/hooks/use vendor/config vendor/info vendor/remotes; do
    {ADD} "$PWD/.part" $name
done
for top in . vendor/hooks; do
    for branch in hooks/x hooks/update config; do git -C $top branch $branch; done
done
"""


@pytest.mark.parametrize("mode", ["bind", "overlay"])
async def test_a_name_alone_makes_no_control_file(native, repo, mode):
    if mode == "bind":
        await native.ok(NAMED)
        assert await native.close() == []
    else:
        await asyncio.to_thread((rig := Rig(repo)).staged, NAMED)
        rig.review.apply()
    for name in ("vendor/hooks", "src/hooks/use", "vendor/config", "vendor/info", "vendor/remotes"):
        assert git(repo / name, "rev-parse", "--show-toplevel") == f"{repo / name}\n"
        assert git(repo / name, "status", "--short") == ""
    for top in (repo, repo / "vendor/hooks"):
        assert {"hooks/x", "hooks/update", "config"} < {*git(top, "branch").split()}


@pytest.mark.parametrize("name", ["hooks/hooks/pre-commit", "hooks/hooks/lib.sh", "hooks/update"])
async def test_a_hook_is_still_known_in_a_submodule_named_hooks(native, repo, name):
    await native.ok(f"mkdir -p .git/modules/a; cd $_; git init -q --bare hooks; echo > {name}")
    assert [each.path for each in await native.close()] == [f".git/modules/a/{name}"]


async def test_a_grant_on_cakes_own_folders_opens_nothing(native, repo, user):
    secret, link = write(user.data / "inner/a"), user.home / "link"
    link.symlink_to(user.data)
    grants = [user.data, secret.parent, user.config, link]
    settings = Settings(sandbox=SandboxSettings(writable=grants))
    assert writable_roots(find_project(), settings) == [repo]
    assert dropped_grants(find_project(), settings) == grants
    await native.open(writable=grants, read_only=[secret])
    await native.fails(f"cat {secret}")
