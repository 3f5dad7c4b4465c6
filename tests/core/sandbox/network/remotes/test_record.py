import os
import shutil

import pytest

from cake.core.sandbox.network.remotes.record import KnownRemotes
from cake.core.sandbox.network.remotes.urls import parse_url, submodule_address, without_secrets
from tests.support.user import git

URL = "https://forge.test/app.git"


def session(workspace, *grants):
    return KnownRemotes(workspace, [workspace, *grants])


def pending(workspace):
    known = session(workspace)
    known.refresh()
    return set(known.pending().values())


def test_what_came_during_a_killed_command_stays_in_doubt(repo):
    killed = session(repo)
    killed.begin()
    git(repo, "remote", "add", "origin", URL)
    os.close(killed._running)
    assert pending(repo) == {f"origin ({URL})"}
    git(repo, "remote", "add", "mine", URL)
    assert pending(repo) == {f"origin ({URL})"}


def test_a_repository_that_is_broken_for_a_while_hides_nothing(repo):
    known = session(repo)
    known.begin()
    git(repo, "remote", "add", "origin", URL)
    (repo / ".git/HEAD").rename(repo / "head")
    known.end()
    (repo / "head").rename(repo / ".git/HEAD")
    assert pending(repo)


def test_a_repository_that_comes_later_or_lies_in_a_grant_is_in_doubt(user, repo):
    (empty := user.home / "empty").mkdir()
    known = session(empty, repo)
    known.begin()
    known.end()
    git(empty, "init", "-q")
    for folder in (empty, repo):
        git(folder, "remote", "add", "origin", URL)
        assert pending(folder)


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_doubt_follows_a_repository_to_another_place(user, repo, carry):
    git(repo, "remote", "add", "origin", URL)
    known = session(repo)
    known.begin()
    git(repo, "remote", "add", "fork", URL)
    known.end()
    assert pending(carry(repo, user.home / "elsewhere")) == {f"fork ({URL})"}


def test_a_move_clears_no_repository_that_a_command_made(user, repo):
    known = session(repo)
    known.begin()
    git(repo, "init", "-q", "sub")
    git(repo / "sub", "remote", "add", "origin", URL)
    known.end()
    assert pending(repo.rename(user.home / "moved") / "sub")


def test_the_users_own_settings_are_in_doubt_where_commands_can_write(user, repo):
    git(repo, "remote", "add", "origin", URL)
    (repo / "dotfile").write_text("[credential]\nhelper = !echo password=s3cret\n")
    git(repo, "config", "--global", "include.path", repo / "dotfile")
    assert pending(repo) == {"credential.helper = !echo password=…"}


def test_worktrees_share_the_record(user, repo):
    git(repo, "remote", "add", "origin", URL)
    known = session(repo)
    known.begin()
    git(repo, "config", "url.https://other.test/.pushInsteadOf", "https://forge.test/")
    known.end()
    git(repo, "worktree", "add", "-q", user.home / "second")
    assert pending(user.home / "second") == {"origin (https://other.test/app.git)"}


@pytest.mark.parametrize(
    "text",
    [
        "../folder",
        "file:///srv/app.git",
        "ext::sh -c id",
        "http://forge.test/app.git",
        "ssh://-oProxyCommand=id/app",
        "-oProxyCommand=id@forge.test:app",
        "ssh://%60id%60@forge.test/app",
        "ssh://-Ffile/app",
        "forge.test:--upload-pack=id",
        "https://forge.test:port/app",
    ],
)
def test_other_addresses_are_not_relayed(text):
    assert parse_url(text) is None


@pytest.mark.parametrize(
    "base", ["https://forge.test/ada/app.git/", "git@forge.test:ada/app", "forge:app.git"]
)
def test_a_relative_submodule_is_where_git_looks(repo, base):
    git(repo, "remote", "add", "origin", base)
    (repo / ".gitmodules").write_text('[submodule "lib"]\npath = lib\nurl = ../lib.git\n')
    git(repo, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},lib")
    git(repo, "submodule", "-q", "init")
    assert submodule_address(base, "../lib.git") == git(repo, "config", "submodule.lib.url").strip()


def test_secrets_leave_the_settings_however_they_are_written(repo):
    (repo / "config").write_bytes(
        without_secrets(
            b'[remote "a"]\r\n url = "HTTPS://ada:s3@cret@forge.test/a@b"\r\n'
            b'[url "https://s3cret@forge.test/"]\n insteadOf = forge:\n'
            b"[http] extraHeader = Authorization: \\\n s3cret\n"
            b'[credential]\n helper = "!echo password=s3cret"\n helper = store\n'
        )
    )
    assert git(repo, "config", "-lf", "config").split() == [
        "remote.a.url=HTTPS://forge.test/a@b",
        "url.https://forge.test/.insteadof=forge:",
        "credential.helper=store",
    ]
