"""Each layout that git supports works inside, and a pointer alone opens nothing."""

import pytest

from cake.config.project import find_project
from cake.config.settings import Settings
from cake.core.sandbox.policy import build_policy, closed_git_folders
from tests.core.changes.rig import sh
from tests.support.sandbox import write
from tests.support.user import git

# Each runs in the home, beside `project`, and makes `work`.
LAYOUTS = {
    "separate": "git clone -q --separate-git-dir=store project work",
    "separate and new": "git init -q --separate-git-dir=store work",
    "separate, sha256": (
        "git init -q --object-format=sha256 --separate-git-dir=store work; cd work; "
        "touch -d 2001-01-01 a; git add a"
    ),
    "behind a link": (
        "git clone -q --separate-git-dir=store project work; ln -s . way; "
        "echo gitdir: ../way/store > work/.git"
    ),
    "bare one's worktree": "git clone -q --bare project .bare; git -C .bare worktree add ../work",
    "relative worktree": (
        "git -C project worktree add ../work; echo ../../../../work/.git > "
        "project/.git/worktrees/work/gitdir; echo gitdir: ../project/.git/worktrees/work >work/.git"
    ),
    "core.worktree": (
        "mkdir work; git --git-dir=store --work-tree=work init -q; echo gitdir: ../store >work/.git"
    ),
    "link": "git clone -q project work; mv work/.git store; ln -s ../store work/.git",
    "shared": "git clone -q --shared project middle; git clone -q --shared middle work",
    "reference": "git clone -q --no-local --reference project project work",
    "submodule": (
        "git init -q top; git -C top -c protocol.file.allow=always submodule add ~/project in; "
        "ln -s top/in work"
    ),
}


@pytest.mark.parametrize(
    ("current_box", "name"),
    [*(("native", name) for name in LAYOUTS), ("docker", "behind a link"), ("docker", "shared")],
    indirect=["current_box"],
)
async def test_git_works_in_each_layout(current_box, user, monkeypatch, name):
    sh(user.home, LAYOUTS[name])
    monkeypatch.chdir(work := user.home / "work")
    await current_box.ok("touch new; git add new; git commit -qm inside; git fsck")
    await current_box.run("git config core.pager pay; touch $(git rev-parse --git-path hooks)/a")
    await current_box.close()
    assert git(work, "log", "-1", "--format=%s") == "inside\n"
    assert "pager" not in git(work, "config", "--local", "-l")
    assert not list(user.home.glob("[!.]*/**/hooks/a"))
    assert closed_git_folders(find_project(), Settings()) == {}


async def test_borrowed_objects_are_read_only(native, repo, user, monkeypatch):
    sh(user.home, LAYOUTS["reference"])
    monkeypatch.chdir(user.home / "work")
    await native.fails(f"touch {repo}/.git/objects/a")
    await native.fails(f"cat {repo}/.git/config")


@pytest.mark.parametrize(
    ("script", "setting"),
    [
        ("echo gitdir: ../project/.git > work/.git", "writable"),
        ("ln -s ../project/.git work/.git", "writable"),
        (
            "git clone -q --separate-git-dir=store project mine; cp -a mine/* mine/.git work",
            "writable",
        ),
        ("git init -q --bare store; echo gitdir: ../store > work/.git", "writable"),
        (
            "git init -q work; echo ~/project/.git/objects > work/.git/objects/info/alternates",
            "read_only",
        ),
    ],
)
def test_a_pointer_alone_opens_nothing(repo, user, monkeypatch, script, setting):
    work = write(user.home / "work/a").parent
    sh(user.home, script)
    monkeypatch.chdir(work)
    policy = build_policy(find_project(), Settings())
    assert (policy.writable, policy.readable) == ([work], [])
    assert list(closed_git_folders(find_project(), Settings()).values()) == [setting]
