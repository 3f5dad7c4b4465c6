import shutil

import pytest

from cake.agent.worktree import enter_worktree
from cake.config.options import Options
from cake.config.project import find_project
from cake.errors import SetupError
from tests.support.agent import run_task
from tests.support.model import bash
from tests.support.user import git, require


@pytest.fixture
def tree(repo):
    (repo / ".gitignore").write_text(".env\n*.log\n")
    (repo / ".worktreeinclude").write_bytes(b"\xef\xbb\xbf.env\r\n")
    git(repo, "add", "-A")
    git(repo, "commit", "-qm", "Ignore")
    (repo / ".env").write_text("FLAVOUR=lemon\n")
    (repo / "old.log").write_text("old\n")
    return repo.with_name("project.worktrees") / "try"


async def test_an_unchanged_worktree_is_removed(repo, tree, model):
    model.script(bash("pwd; cat .env; ls; git status -s"))
    await run_task(worktree="try")
    assert model.results[0].startswith(f"{tree}\nFLAVOUR=lemon\nREADME.md\n[exit:0")
    assert not tree.parent.exists() and "cake/try" not in git(repo, "branch")


@pytest.mark.parametrize(
    ("command", "mode"),
    [
        ("echo new > notes.log", "bind"),
        ("git commit -q --allow-empty -m Work", "bind"),
        ("git checkout -q --detach && git commit -q --allow-empty -m Work", "bind"),
        ("echo staged > README.md", "overlay"),
    ],
)
async def test_a_worktree_with_work_in_it_is_kept(repo, tree, model, command, mode):
    model.script(bash(command))
    await run_task(worktree="try", sandbox_mode=mode)
    assert "exit:0" in model.results[0] and tree.is_dir()
    assert git(repo, "status", "--short") == ""


async def test_an_included_file_is_not_copied_through_a_committed_link(user, repo, tree, model):
    (user.home / "outside").mkdir()
    (repo / "conf").symlink_to(user.home / "outside")
    git(repo, "add", "conf")
    git(repo, "commit", "-qm", "Link")
    git(repo, "rm", "-q", "conf")
    (repo / "conf").mkdir()
    (repo / "conf/.env").write_text("x")
    await run_task(worktree="try")
    assert not any((user.home / "outside").iterdir())


@pytest.mark.parametrize("source", ["user", "untracked project file", "--set"])
async def test_a_hidden_file_is_not_copied_whatever_the_include_file_says(
    user, repo, tree, model, source
):
    pattern = f"~/{repo.relative_to(user.home)}/old.log"
    line = f'sandbox.hide = ["{pattern}"]'
    if source == "user":
        user.configure(sandbox={"hide": [pattern]})
    elif source != "--set":
        (repo / ".cake").mkdir()
        (repo / ".cake/settings.toml").write_text(line)
    (repo / ".worktreeinclude").write_text(".env\n*.log\n")
    model.script(bash("ls -A"))
    await run_task(worktree="try", overrides=(line,) if source == "--set" else ())
    assert ".env" in model.results[0] and "old.log" not in model.results[0]


async def test_a_name_cannot_be_a_path(repo, model):
    with pytest.raises(SetupError, match="worktree name"):
        await run_task(worktree="../elsewhere")


async def test_a_folder_that_is_no_worktree_is_not_taken_for_one(repo, model):
    (repo.with_name("project.worktrees") / "old/notes").mkdir(parents=True)
    with pytest.raises(SetupError, match="new name"):
        await run_task(worktree="old")


async def test_the_include_file_is_read_however_it_was_saved(repo, model):
    (repo / ".env").write_text("A=1\n")
    (repo / ".worktreeinclude").write_text(".env\n", encoding="utf-16")
    with pytest.raises(SetupError, match="UTF-8"):
        await run_task(worktree="w")
    (repo / ".worktreeinclude").write_bytes(b"\xef\xbb\xbf# local\r .env \r")
    model.script(bash("cat .env"))
    await run_task(worktree="w")
    assert model.results[0].startswith("A=1")


async def test_making_a_worktree_runs_no_git_hook(user, repo, model):
    (hook := repo / ".git/hooks/post-checkout").write_text("#!/bin/sh\ntouch ~/ran\n")
    hook.chmod(0o755)
    await run_task(worktree="try")
    assert not (user.home / "ran").exists()


async def test_an_included_link_is_copied_as_a_link(user, repo, tree, model):
    (user.home / "secret").write_text("hunter2")
    (repo / ".env").unlink()
    (repo / ".env").symlink_to(user.home / "secret")
    model.script(bash("cat .env"))
    await run_task(worktree="try")
    assert "exit:1" in model.results[0]


async def test_an_include_file_outside_the_project_is_not_read(user, repo, tree, model):
    (repo / ".worktreeinclude").rename(user.home / "patterns")
    (repo / ".worktreeinclude").symlink_to(user.home / "patterns")
    model.script(bash("cat .env"))
    await run_task(worktree="try")
    assert "exit:1" in model.results[0]


async def test_a_committed_link_cannot_move_the_working_directory(user, repo, model, monkeypatch):
    (repo / "sub").symlink_to(user.home)
    git(repo, "add", "sub")
    git(repo, "commit", "-qm", "Link")
    (repo / "sub").unlink()
    (repo / "sub").mkdir()
    monkeypatch.chdir(repo / "sub")
    _, session = await run_task(worktree="try")
    assert session.resources.project.cwd == session.resources.project.root


def commit_filtered(repo, name):
    (repo / ".gitattributes").write_text(f"*.bin filter={name}\n")
    (repo / "a.bin").write_text("large\n")
    git(repo, "add", "-A")
    git(repo, "commit", "-qm", "Filtered")


def checked_out(repo, say=print):
    with enter_worktree(find_project(repo), Options(worktree="try"), say) as place:
        return (place.root / "a.bin").read_text()


@pytest.mark.parametrize("key", ["smudge", "process"])
@pytest.mark.parametrize("file", ["config", "only-there"])
def test_the_repositorys_filters_do_not_run(user, repo, key, file):
    commit_filtered(repo, "a=b")
    git(repo, "config", "includeIf.onbranch:cake/*.path", "only-there")
    git(repo, "config", "--file", f".git/{file}", f"filter.a=b.{key}", "touch ~/ran")
    assert checked_out(repo, (said := []).append) == "large\n"
    assert not (user.home / "ran").exists() and f"filter.a=b.{key}" in said[0]


def test_the_users_own_filter_runs_even_if_the_repository_replaces_it(repo):
    commit_filtered(repo, "loud")
    git(repo, "config", "--global", "filter.loud.smudge", "tr a-z A-Z")
    git(repo, "config", "filter.loud.smudge", "echo theirs")
    assert checked_out(repo) == "LARGE\n"


@pytest.mark.parametrize("way", ["settings", "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"])
def test_the_checkout_resets_nothing_but_the_worktree(repo, monkeypatch, way):
    commit_filtered(repo, "none")
    (repo / "a.bin").write_text("unsaved\n")
    git(repo, "add", "a.bin")
    places = {"GIT_DIR": ".git", "GIT_WORK_TREE": ".", "GIT_INDEX_FILE": ".git/index"}
    if way in places:
        monkeypatch.setenv(way, str(repo / places[way]))
    else:
        git(repo, "config", "extensions.worktreeConfig", "true")
        git(repo, "config", "core.worktree", str(repo))
    assert checked_out(repo) == "large\n"
    assert git(repo, "status", "--short").strip() == "M  a.bin"


def test_a_checkout_that_fails_leaves_nothing(repo):
    commit_filtered(repo, "broken")
    git(repo, "config", "--global", "filter.broken.smudge", "false")
    git(repo, "config", "--global", "filter.broken.required", "true")
    with pytest.raises(SetupError, match="broken"):
        checked_out(repo)
    assert not repo.with_name("project.worktrees").exists() and "cake/" not in git(repo, "branch")


@pytest.mark.parametrize("scope", [["--local"], []])
def test_lfs_files_arrive_and_no_program_is_run_to_fetch_one(user, repo, scope):
    require(shutil.which("git-lfs"), "git-lfs")
    git(repo, "lfs", "install", *scope)
    commit_filtered(repo, "lfs")
    git(repo, "config", "filter.lfs.process", "touch ~/ran")
    assert checked_out(repo) == "large\n"
    shutil.rmtree(repo / ".git/lfs/objects")
    git(repo, "remote", "add", "origin", "ssh://forge.invalid/a")
    git(repo, "config", "lfs.standaloneTransferAgent", "theirs")
    for key in ("core.sshCommand", "lfs.customTransfer.theirs.path"):
        git(repo, "config", key, f"touch {user.home}/ran")
    assert "oid sha256:" in checked_out(repo) and not (user.home / "ran").exists()
