"""`[sandbox] hide`, on decoys."""

import os
import shutil
from contextlib import closing, suppress

import pytest

from cake.config.layers import parse_settings
from cake.config.load import resolve
from cake.config.options import Options
from cake.config.project import find_project
from cake.core.sandbox.hide import HiddenPaths
from cake.errors import SandboxError, SetupError
from tests.support.sandbox import write
from tests.support.user import git

# Without -q, one unreadable file makes grep fail whatever it found.
SEARCH = "grep -rsq hunter2 . ~"


async def test_hidden_paths_are_closed_and_the_rest_works(mounted_box, repo):
    files = [write(repo / name, "hunter2") for name in ("private/a", "a/b/x.pem", "conf/k/1")]
    write(repo / "a/conf/k/1", "open")
    sandbox = await mounted_box.open(hide=["private/", "*.pem", "/conf/k"])
    await mounted_box.fails(SEARCH)
    for file in files:
        with pytest.raises(OSError, match=r"\[sandbox\] hide"):
            await sandbox.read(str(file), limit=9)
    for script in ("mv a moved", "mv private moved", "rm a/b/x.pem", "echo > private/a"):
        await mounted_box.fails(script)
    assert await mounted_box.ok("git add -A; git status -s") == "A  a/conf/k/1\n"
    assert all(file.read_text() == "hunter2" for file in files)


async def test_what_the_user_saves_later_is_hidden_too(mounted_box, repo):
    write(repo / "private/a")
    key = write(repo / "old.pem")
    await mounted_box.open(hide=["private/", "*.pem"])
    await mounted_box.ok("touch /tmp/same-worker")
    write(repo / "harmless")
    await mounted_box.ok("cat /tmp/same-worker")
    os.replace(write(repo / "draft", "hunter2"), key)
    await mounted_box.fails(SEARCH)
    shutil.rmtree(repo / "private")
    write(repo / "private/a", "hunter2")
    await mounted_box.fails(SEARCH)
    write(repo / "new/new.pem", "hunter2")
    await mounted_box.fails(SEARCH)


async def test_no_grant_opens_a_hidden_path(current_box, user):
    data = write(user.home / "data/open").parent
    secrets = [write(data / name, "hunter2") for name in ("a/secret", "b/secret")]
    await current_box.open(read_only=[data, *secrets], hide=["~/data/a", f"{data}/b/"])
    await current_box.ok(f"cat {data}/open")
    await current_box.fails(f"cat {secrets[0]} || cat {secrets[1]}")


async def test_a_hidden_path_in_a_read_only_folder_is_absent(native, user):
    data = write(user.home / "data/open", "one").parent
    secrets = [write(data / name, "hunter2") for name in ("a/key", "b/key", "key")]
    write(data / "b/other")
    (data / "link").symlink_to("open")
    await native.open(read_only=[data], hide=["~/data/a", "~/data/b/key", "~/data/key"])
    assert await native.ok("cd ~/data; echo * b/*; cat link") == "b link open b/other\none"
    await native.fails(" || ".join(f"test -e {path}" for path in (data / "a", *secrets)))
    await native.fails("touch ~/data/new || echo >> ~/data/open || touch ~/data/b/new")
    assert "[sandbox] hide" in (await native.fails("ls ~/data/a")).notes[0]
    await native.ok("touch /tmp/same-worker")
    await native.ok("cat /tmp/same-worker")
    os.replace(write(data / "draft", "two"), data / "open")
    write(data / "b/new", "three")
    assert await native.ok("cat ~/data/open ~/data/b/new") == "twothree"


async def test_hidden_package_settings_are_not_copied(native, user):
    write(user.home / ".npmrc", "registry=https://hunter2.example")
    await native.open(hide=["~/.npmrc"])
    await native.fails(SEARCH)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hide": ["*.md"]}, "README.md, which git tracks"),
        ({"hide": ["private/"], "backend": "landlock"}, "Landlock alone cannot hide"),
        ({"hide": ["private/"], "access": "danger-full-access"}, "needs walls"),
        ({"hide": ["~/project"]}, "narrow the pattern"),
    ],
)
async def test_what_cannot_be_hidden_is_refused(native, repo, settings, message):
    write(repo / "private/a")
    with pytest.raises(SandboxError, match=message):
        await native.open(**settings)


async def test_landlock_alone_stops_once_a_match_appears(native, repo):
    await native.open(backend="landlock", hide=["private/"])
    secret = write(repo / "private/a")
    for _ in range(2):
        with pytest.raises(SandboxError, match="cannot hide"):
            await native.run("cat private/a")
    shutil.rmtree(secret.parent)
    await native.ok("true")


def test_a_project_can_only_add_to_the_list(repo):
    def settings(*lists):
        files = [parse_settings(f"[sandbox]\nhide = {each}", repo / "s", repo) for each in lists]
        return resolve(files, find_project(), Options()).settings

    assert settings(["a"], [], ["b"]).sandbox.hide == ("a", "b")
    for pattern in ("!a", "b\\n!a", "../a", ""):
        with pytest.raises(SetupError, match="hide in"):
            settings(["a"], f'["{pattern}"]')


@pytest.mark.parametrize("mode", ["bind", "overlay"])
def test_hidden_files_outlast_diff_apply_and_undo(repo, user, mode):
    files = [write(repo / name, "hunter2") for name in ("work/private/a", "work/b.pem")]
    plain = write(repo / "work/plain")
    user.configure(sandbox={"hide": ["private/", "*.pem"], "mode": mode})
    user.cake("exec", "--", "rm -rf work; echo new > new", env={"CAKE_JUDGE": "off"})
    diff = user.cake("diff").stdout
    assert "work/plain" in diff and "private" not in diff and "b.pem" not in diff
    if mode == "overlay":
        user.cake("apply")
    assert not plain.exists() and all(file.exists() for file in files)
    user.cake("undo")
    assert plain.exists() and all(file.read_text() == "hunter2" for file in files)
    assert git(repo, "status", "-s") == "?? work/\n"


@pytest.mark.parametrize(("pattern", "mode"), [("*.pem", 0o600), ("/a/b/x.pem", 0)])
async def test_a_closed_folder_does_not_shield_a_match(native, repo, pattern, mode):
    write(repo / "a/b/x.pem", "hunter2")
    (repo / "a").chmod(mode)
    await native.open(hide=[pattern])
    await native.fails("chmod 700 a; grep hunter2 a/b/x.pem")
    (repo / "a").chmod(0o700)


async def test_a_links_target_stays_hidden_when_the_link_goes(native, repo):
    (repo / "a.pem").symlink_to(write(repo / "target", "hunter2"))
    await native.open(hide=["*.pem"])
    await native.ok("rm a.pem; touch b.pem")
    await native.fails(SEARCH)


def test_asking_what_git_tracks_fetches_nothing(repo, tmp_path):
    write(repo / "far/a")
    git(repo, "add", "-A")
    git(repo, "commit", "-qm", "More")
    tree = git(repo, "rev-parse", "HEAD:far").strip()
    git(repo, "sparse-checkout", "set", "--cone", "--sparse-index", "private")
    (repo / ".git/objects" / tree[:2] / tree[2:]).unlink()
    git(repo, "config", "remote.origin.url", str(repo))
    git(repo, "config", "remote.origin.promisor", "true")
    git(repo, "config", "remote.origin.uploadpack", f"touch {tmp_path}/ran; false")
    write(repo / "private/a")
    with closing(HiddenPaths(["private/"], repo)) as hidden, suppress(SandboxError):
        hidden.check([repo])
    assert not (tmp_path / "ran").exists()
