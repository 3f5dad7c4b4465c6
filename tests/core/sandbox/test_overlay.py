import os
import stat

import pytest

from cake.core.changes.roots import Layer
from cake.errors import SandboxError
from tests.support.sandbox import tree, write
from tests.support.user import git


def layer(user, lower):
    store = user.data / "overlays/odd, name: \\" / lower.name
    for name in ("upper", "work"):
        (store / name).mkdir(parents=True, exist_ok=True)
    return Layer(lower, store / "upper", store / "work")


async def stage(box, *layers):
    return await box.open(mode="overlay", call={"layers": layers})


async def test_writes_are_staged_at_the_workspaces_own_path_and_come_back(mounted_box, repo, user):
    write(repo / "old/a")
    staged, before = layer(user, repo), tree(repo)
    sandbox = await stage(mounted_box, staged)
    await sandbox.write("new", b"staged")
    script = "rm -r README.md old; mkdir old; git add -A; git commit -qm inside; pwd; cat new"
    assert await mounted_box.ok(script) == f"{repo}\nstaged"
    assert await mounted_box.close() == []
    assert tree(repo) == before
    assert stat.S_ISCHR((staged.upper / "README.md").lstat().st_mode)
    sandbox = await stage(mounted_box, staged)
    assert await sandbox.list_dir(".") == [".git", "new", "old"]
    assert await mounted_box.ok("git log -1 --format=%s; ls old") == "inside\n"


async def test_a_linked_worktrees_git_directory_is_staged_too(mounted_box, repo, user, monkeypatch):
    linked = repo.with_name("linked")
    git(repo, "worktree", "add", "-q", str(linked))
    monkeypatch.chdir(linked)
    await stage(mounted_box, layer(user, linked), layer(user, repo / ".git"))
    await mounted_box.ok("touch a; git add a; git commit -qm inside")
    assert git(linked, "log", "--format=%s") == "Start\n"


async def test_control_files_stay_protected(mounted_box, repo, user):
    write(repo / ".cake/settings.toml")
    staged = layer(user, repo)
    await stage(mounted_box, staged)
    await mounted_box.run("touch .git/hooks/a; echo >> .git/config")
    assert not {".git/hooks/a", ".git/config"} & {*tree(staged.upper)}
    for script in ("rm -r .cake", "mv .git old"):
        await mounted_box.fails(script)
    await mounted_box.fails(f"ls '{staged.upper}'")


async def test_a_control_file_that_apply_would_carry_is_not_staged(
    mounted_box, repo, user, monkeypatch
):
    monkeypatch.setenv("PATH", f"{repo}/bin:{os.environ['PATH']}")
    await stage(mounted_box, staged := layer(user, repo))
    await mounted_box.ok("mkdir bin; touch bin/git bin/other")
    assert len(await mounted_box.close()) == 1
    assert tree(staged.upper) == ["bin", "bin/other"]


async def test_renaming_an_old_directory_names_the_way_round(mounted_box, repo, user):
    write(repo / "old/a")
    git(repo, "add", "-A")
    await stage(mounted_box, layer(user, repo))
    assert "Use `mv`" in (await mounted_box.fails("git mv old new")).notes[0]
    await mounted_box.ok("mv old new; test -f new/a")


async def test_an_overlay_that_cannot_be_mounted_stops_the_run(native, repo, user):
    good = layer(user, repo)
    with pytest.raises(SandboxError, match="cannot stage writes"):
        await stage(native, good._replace(work=good.upper))
    with pytest.raises(SandboxError, match="cannot stage writes"):
        await native.open(backend="landlock", mode="overlay", call={"layers": [good]})


async def test_a_writable_folder_without_a_layer_stops_the_run(native, repo, user):
    shared = write(user.home / "shared/a").parent
    with pytest.raises(SandboxError, match=r"shared.* would not be staged"):
        await native.open(mode="overlay", writable=[shared], call={"layers": [layer(user, repo)]})


async def test_an_ephemeral_session_keeps_no_home(mounted_box, repo, user):
    await mounted_box.open(mode="ephemeral", call={"layers": [layer(user, repo)]})
    await mounted_box.ok("touch ~/note")
    await mounted_box.close()
    await mounted_box.fails("cat ~/note")
