"""Git's settings and hooks can be changed inside, and the host's stay until the user agrees."""

import asyncio
import os
import resource
import shutil

import pytest

from cake.core.control_files import held, monitor
from cake.core.control_files.git_config import HostGit
from cake.core.judge.digest import Digest
from tests.core.changes.rig import Rig, sh
from tests.support.sandbox import until, write
from tests.support.user import git, require

FILE_PROTOCOL = "git -c protocol.file.allow=always"
OLD, NEW = "#!/bin/sh\necho old\n", "#!/bin/sh\necho new\n"


def on_host(repo):
    return dict(line.split("=", 1) for line in git(repo, "config", "--local", "-l").splitlines())


async def test_settings_hold_inside_across_sessions_until_the_user_agrees(native, repo, user):
    before = (repo / ".git/config").read_bytes()
    await native.ok(r"git config core.pager $'pay\e\xff'; git remote add o https://git.example/a")
    [note] = await native.sandbox.restore_control_files()
    assert (note.action, note.keys) == ("held", ["core.pager", "remote.o.url", "remote.o.fetch"])
    assert [each.action for each in await native.close()] == ["offer"]
    assert await native.ok("git remote") == "o\n"
    assert await native.close() == [] and (repo / ".git/config").read_bytes() == before

    shown = user.cake("trust", "--git", "--check", expect=3)
    assert r"+core.pager = pay\x1b" in shown.stdout
    assert (repo / ".git/config").read_bytes() == before
    assert "--yes" in user.cake("trust", "--git", input="n\n", expect=3).stderr
    user.cake("trust", "--git", "--yes")
    assert git(repo, "remote") == "o\n"
    assert "the same" in user.cake("trust", "--git", "--check").stdout


async def test_the_users_later_settings_show_inside_and_win(native, repo, user):
    await native.ok("git config a.mine inside; git config a.ours inside")
    git(repo, "config", "a.ours", "host")
    git(repo, "config", "a.theirs", "host")
    assert await native.ok("for k in mine ours theirs; do git config a.$k; done") == (
        "inside\nhost\nhost\n"
    )
    await native.ok("git config a.later inside")
    assert "a.later" not in on_host(repo)
    user.cake("trust", "--git", "--revoke")
    await native.fails("git config a.mine")


async def test_only_a_plain_upstream_is_carried_over(native, repo, user):
    git(repo, "init", "-q", "--bare", remote := str(user.home / "remote.git"))
    git(repo, "remote", "add", "origin", remote)
    await native.open(writable=[remote])
    await native.ok(
        f"git remote add new {remote}; git branch a; git branch b; git branch c; "
        "git push -qu origin a; git push -qu origin b:main; git push -qu new c"
    )
    assert {key for key in on_host(repo) if not key.startswith(("core", "remote.origin"))} == {
        "branch.a.remote",
        "branch.a.merge",
    }
    assert await native.ok("git rev-parse --abbrev-ref b@{u}") == "origin/main\n"


def test_a_full_disk_leaves_the_hosts_settings_whole(repo):
    before = (config := repo / ".git/config").read_bytes()
    room = len(before) + 5
    host_git, limits = HostGit([repo]), resource.getrlimit(resource.RLIMIT_FSIZE)
    edited = host_git.edit(before, wanted := {"core.abbrev": ["12"]})

    def edit_and_fill_the_disk(text, keys):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        return edited

    host_git.edit = edit_and_fill_the_disk
    try:
        with pytest.raises(OSError, match="too large"):
            held.write_settings(host_git, config, wanted)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert config.read_bytes() == before and not (repo / ".git/config.lock").exists()


def test_the_users_git_is_not_locked_out_while_cake_works_out_an_edit(repo):
    host_git = HostGit([repo])

    def edit_beside_the_user(text, keys):
        git(repo, "config", "user.name", "Bo")
        return HostGit([repo]).edit(text, keys)

    host_git.edit = edit_beside_the_user
    held.write_settings(host_git, repo / ".git/config", {"a.b": ["c"]})
    assert {"user.name": "Bo", "a.b": "c"}.items() <= on_host(repo).items()


async def test_submodules_are_set_up_as_gitmodules_names_them(native, repo, user):
    part = user.make_repo("part")
    sh(repo, f"{FILE_PROTOCOL} submodule add -q ../part a; git commit -qm a")
    sh(repo, "git submodule -q deinit a; rm -rf .git/modules")
    await native.open(read_only=[part])
    await native.ok(
        f"{FILE_PROTOCOL} submodule update --init; {FILE_PROTOCOL} submodule add {part} b; "
        "git config -f .gitmodules submodule.c.url ext::pay; git config submodule.c.url ext::pay"
    )
    await native.close()
    assert {key for key in on_host(repo) if key.startswith("sub")} == {
        f"submodule.{name}.{key}" for name in "ab" for key in ("url", "active")
    }
    assert [line[0] for line in git(repo, "submodule", "status").splitlines()] == [" ", " "]
    await native.ok("git -C a config core.pager pay; git -C a config core.pager")
    assert "core.pager" not in on_host(repo / "a")


async def test_a_linked_worktree_has_a_copy_too(native, repo, monkeypatch):
    git(repo, "worktree", "add", "-q", str(linked := repo.with_name("linked")))
    monkeypatch.chdir(linked)
    assert await native.ok("git config core.pager pay; git config core.pager") == "pay\n"
    assert "core.pager" not in on_host(repo)


def test_an_overlay_carries_the_upstream_only_when_it_is_applied(repo):
    sh(repo, "git remote add origin https://git.example/a; git update-ref refs/remotes/origin/a @")
    rig = Rig(repo)
    rig.staged("git switch -q a && git config core.pager pay && touch done")
    assert "branch.a.remote" not in on_host(repo)
    rig.review.apply()
    assert (repo / "done").exists() and "core.pager" not in on_host(repo)
    assert on_host(repo)["branch.a.remote"] == "origin"


@pytest.mark.parametrize("file", [".git/config", "included"])
async def test_the_judges_git_status_runs_no_program_of_the_copy(native, repo, file):
    await native.ok(
        "git config include.path ../included" if file == "included" else "true",
    )
    await native.ok(
        "echo a > a; git add a; echo 'a filter=x' > .gitattributes; touch -d 2001-01-01 a; "
        f"git config -f {file} filter.x.clean 'touch ran; cat'"
    )
    facts = await Digest(native.sandbox.run, staged=False).current()
    assert facts["state"] == ("unknown" if file == "included" else "dirty")
    assert not (repo / "ran").exists()
    await native.ok("git status; test -e ran")


def hook_on_a_branch(repo, name, set_up):
    write(repo / name, OLD, 0o755)
    sh(repo, f"{set_up}; git add -A; git commit -qm old; git switch -qc side")
    write(repo / name, NEW, 0o755)
    sh(repo, "git commit -qam new; git switch -q main")
    return repo / name


FOLDER = (".githooks/pre-commit", "git config core.hooksPath .githooks")
LINKED = ("scripts/check", "ln -s ../../scripts/check .git/hooks/pre-commit")


@pytest.mark.parametrize(
    ("current_box", "hook"),
    [("native", FOLDER), ("docker", FOLDER), ("landlock", FOLDER), ("native", LINKED)],
    indirect=["current_box"],
)
async def test_a_tracked_hook_changes_inside_only(current_box, repo, user, hook):
    file, commit = hook_on_a_branch(repo, *hook), "git commit -q --allow-empty -m a"
    assert await current_box.ok(f"git switch -q side; {commit}") == "new\n"
    assert file.read_text() == OLD
    assert await current_box.ok(f"git switch -q main; {commit}") == "old\n"
    await current_box.ok("git rebase -q side; test -z $(git status --short)")
    await current_box.ok(f"git restore -s :/old {file}; git stash -q; git stash pop; git restore .")
    assert [each.action for each in await current_box.close()][-1] == "offer"
    assert await current_box.ok(f"git status --short; {commit}") == "new\n"
    await current_box.close()
    assert file.read_text() == OLD
    assert "+echo new" in user.cake("trust", "--git", "--yes").stdout
    assert file.read_text() == NEW and git(repo, "status", "--short") == ""


@pytest.mark.parametrize("hook", [FOLDER, LINKED])
def test_a_staged_merge_changes_no_hook_when_it_is_applied(repo, hook):
    file, rig = hook_on_a_branch(repo, *hook), Rig(repo)
    rig.staged("git merge -q side && git commit -q --allow-empty -m a 2>&1 | grep new")
    rig.review.apply()
    assert git(repo, "log", "--format=%s", "-2") == "a\nnew\n" and file.read_text() == OLD


@pytest.mark.parametrize("hook", [FOLDER, LINKED])
async def test_a_merged_hook_goes_when_the_merge_is_taken_back(native, repo, hook):
    hook_on_a_branch(repo, *hook)
    await native.ok("git merge -q side")
    await native.close()
    git(repo, "reset", "-q", "@~")
    assert held.pending_changes(repo).names(repo) == []
    assert await native.ok("git status --short; git commit -q --allow-empty -m a") == "old\n"


async def test_a_branch_may_bring_or_remove_the_hook_folder(native, repo):
    git(repo, "config", "core.hooksPath", ".githooks")
    write(repo / ".githooks/pre-commit", NEW, 0o755)
    sh(repo, "git switch -qc side; git add -A; git commit -qm a; git switch -q main")
    await native.ok("git switch -q side")
    assert not (repo / ".githooks").exists()
    assert await native.ok("git status --short; git commit -q --allow-empty -m b") == "new\n"
    await native.ok("git switch -q main")
    assert await native.close() == []


async def test_a_lent_file_is_closed_again_afterwards(native, repo):
    file = hook_on_a_branch(repo, *LINKED)
    await native.ok("git merge -q side")
    await native.fails(f"echo pay > {file}")
    assert file.read_text() == OLD


async def test_a_file_is_lent_to_git_and_not_to_the_rest_of_its_command(native, repo):
    file = hook_on_a_branch(repo, *LINKED)
    wait = "touch on; until test -e off; do sleep .01; done"
    script = f"git config alias.go switch; git go -q side; ! echo pay > {file} && {{ {wait}; }}"
    call = asyncio.create_task(native.ok(f"{script} && {file} && git -C . switch -q main"))
    await until(lambda: (repo / "on").exists() or call.done())
    seen = file.read_text()
    write(repo / "off")
    assert (await call).endswith("new\n") and seen == OLD


def test_lending_is_no_change_for_undo_to_take_back(repo, user):
    file = hook_on_a_branch(repo, *LINKED)
    write(repo / ".git/hooks/post-checkout", "#!/bin/sh\nsleep .2\n", 0o755)
    script = "git switch -q side; git switch -q main; git switch -q side"
    user.cake("exec", "--", script, env={"CAKE_JUDGE": "off"})
    undone = user.cake("undo")
    assert file.read_text() == OLD and "scripts/" not in undone.stdout + undone.stderr


async def test_a_held_file_is_not_on_the_host_while_it_runs_inside(native, repo):
    file = hook_on_a_branch(repo, *LINKED)
    await native.ok("git merge -q side")
    before = file.stat().st_ctime_ns
    assert await native.ok("git status --short; git commit -q --allow-empty -m a") == "new\n"
    assert file.stat().st_ctime_ns == before


async def test_a_slow_git_does_not_keep_its_version_on_the_host(native, repo, monkeypatch):
    monkeypatch.setattr(monitor, "SECONDS_UNAPPROVED", 0.2)
    file = hook_on_a_branch(repo, *LINKED)
    wait = f"touch on; until test -e off; do sleep .01; done; {file}"
    write(repo / ".git/hooks/post-merge", f"#!/bin/sh\n{wait}\n", 0o755)
    call = asyncio.create_task(native.ok("git merge -q side"))
    await until(lambda: (repo / "on").exists() and file.read_text() == OLD)
    await native.ok("true")
    write(repo / "off")
    assert await call == "new\n"


async def test_a_branch_may_bring_a_hook_file_that_the_host_lacks(native, repo):
    write(repo / ".git/hooks/pre-commit", "#!/bin/sh\ncat .pre-commit-config.yaml\n", 0o755)
    file = write(repo / ".pre-commit-config.yaml", "new\n")
    sh(repo, "git switch -qc side; git add -A; git commit -qm a; git switch -q main")
    assert await native.ok("git switch -q side; git commit -qa --allow-empty -m b") == "new\n"
    assert not file.exists() and git(repo, "show", f"HEAD:{file.name}") == "new\n"


@pytest.mark.parametrize("hook", [FOLDER, LINKED])
async def test_the_host_keeps_its_own_if_cake_is_killed(repo, user, hook):
    file = hook_on_a_branch(repo, *hook)
    script = "git merge -q side && git config core.pager pay && touch done; sleep 600"
    cake = user.start("exec", "--", script, env={"CAKE_JUDGE": "off"})
    await until(lambda: (repo / "done").exists() or cake.poll() is not None)
    cake.kill()
    await asyncio.to_thread(cake.communicate)
    assert (repo / "done").exists() and file.read_text() == OLD
    assert "core.pager" not in on_host(repo)


async def test_a_link_in_a_copy_leads_cake_nowhere(native, repo, user):
    victim = write(user.home / "victim/a", "mine")
    write(repo / ".git/hooks/folder/a", "one")
    await native.ok(f"rm -r .git/hooks/folder; ln -s {victim.parent} .git/hooks/folder")
    write(repo / ".git/hooks/folder/a", "two")
    await native.ok(f"ln -sf {victim} $(readlink .git/config)")
    await native.ok("git status")
    assert victim.read_text() == "mine" and "mine" not in held.record_path(repo).read_text()


async def test_lfs_works_inside(native, repo):
    require(shutil.which("git-lfs"), "git-lfs")
    await native.ok(
        "git lfs install --local; git lfs track '*.bin'; echo big > a.bin; git add -A; "
        "git commit -qm a; rm a.bin; git restore a.bin; test -x .git/hooks/pre-push"
    )
    assert "oid sha256:" in git(repo, "show", "HEAD:a.bin")
    assert (repo / "a.bin").read_text() == "big\n" and "filter.lfs.clean" not in on_host(repo)
    assert not (repo / ".git/hooks/pre-push").exists()


async def test_husky_sets_itself_up_inside(native, repo):
    require(husky := shutil.which("husky"), "husky")
    shutil.copytree(os.path.dirname(os.path.realpath(husky)), repo / "husky")
    write(repo / ".husky/pre-commit", "echo ran\n")
    assert await native.ok("node husky/bin.js; git commit -q --allow-empty -m a") == "ran\n"
    assert "core.hookspath" not in on_host(repo)


async def test_pre_commit_obeys_the_merged_settings_inside_only(native, repo):
    require(shutil.which("pre-commit"), "pre-commit")
    text = "repos: [{repo: local, hooks: [{id: a, name: %s, entry: 'true', language: system}]}]\n"
    file = write(repo / ".pre-commit-config.yaml", text % "earlier")
    sh(repo, "git add -A; git commit -qm a; git switch -qc side")
    write(file, text % "merged")
    sh(repo, "git commit -qam b; git switch -q main; pre-commit install")
    await native.ok("git merge -q side")
    assert "merged" in await native.ok("git commit --allow-empty -m c")
    assert file.read_text() == text % "earlier"
