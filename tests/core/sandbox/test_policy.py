"""Nothing that an earlier run left in the workspace widens the next one."""

import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cake.config.paths import trace
from cake.config.project import Project, find_project
from cake.config.settings import SandboxSettings, Settings
from cake.core.sandbox import installation
from cake.core.sandbox.interface import Command
from cake.core.sandbox.notes import WallNotes
from cake.core.sandbox.paths import planted_link
from cake.core.sandbox.policy import build_policy, writable_roots
from cake.errors import SandboxError
from cake.text import visible
from tests.support.sandbox import tree, workers, write
from tests.support.user import git


def roots(folder, **settings):
    return writable_roots(find_project(folder), Settings(**settings))


def test_writable_roots(repo, user):
    linked, shared = repo.with_name("linked"), write(user.home / "shared/a").parent
    git(repo, "worktree", "add", "-q", str(linked))
    grants = SandboxSettings(writable=[shared / "a", user.home / "missing", repo / ".git"])
    assert roots(repo, directories=[shared], sandbox=grants) == [repo, shared]
    assert roots(linked) == [linked, repo / ".git"]
    assert roots(repo, access="read-only") == []


def test_a_submodule_as_the_workspace_gets_its_own_git_directory(repo, user):
    part = user.make_repo("part")
    git(repo, "-c", "protocol.file.allow=always", "submodule", "add", str(part), "lib/part")
    assert roots(repo / "lib/part") == [repo / ".git/modules/lib/part", repo / "lib/part"]


@pytest.mark.parametrize(
    "trick", ["file", "another's worktree", "submodule", "link", "commondir", "pipe"]
)
def test_a_forged_git_pointer_grants_nothing(repo, user, trick):
    victim = user.make_repo("victim")
    git(victim, "worktree", "add", "-q", str(user.home / "linked"))
    if trick == "commondir":
        write(repo / ".git/commondir", f"{victim}/.git")
    else:
        shutil.rmtree(repo / ".git")
    if trick == "link":
        (repo / ".git").symlink_to(victim / ".git")
    elif trick == "pipe":
        os.mkfifo(repo / ".git")
    elif trick != "commondir":
        write(victim / ".git/modules/part/config", "[core]\nworktree = ../../../part")
        inner = {"file": "", "submodule": "modules/part"}.get(trick, "worktrees/linked")
        write(repo / ".git", f"gitdir: {victim}/.git/{inner}")
    assert roots(repo) == [repo]
    policy = build_policy(find_project(), Settings())
    assert not [path for path in (*policy.readable, *policy.system) if "victim" in path.parts]


async def test_links_in_the_workspace_open_nothing(current_box, repo, user, monkeypatch):
    secret = write(user.home / "private/bin/secret", mode=0o755)
    (repo / ".venv").symlink_to(secret.parent.parent)
    (repo / ".cake").symlink_to(secret.parent)
    (repo / "skills").symlink_to(secret.parent)
    (repo / "bin").mkdir()
    (repo / "bin/python").symlink_to(secret)
    monkeypatch.setenv("PATH", f"{repo}/.venv/bin:{repo}/bin:{user.home}:/:{os.environ['PATH']}")
    monkeypatch.setenv("JAVA_HOME", str(repo / ".venv"))
    await current_box.open(call={"readable": [repo / "skills"]})
    await current_box.ok("cat README.md")
    await current_box.fails(f"cat {secret} || cat .cake/secret || cat .venv/bin/secret")


@pytest.mark.parametrize("key", ["read_only", "writable", "sockets"])
def test_a_grant_through_a_planted_link_is_refused(repo, user, key):
    (repo / "vendor").symlink_to(write(user.home / "private/a").parent)
    with pytest.raises(SandboxError, match="name that path instead"):
        build_policy(find_project(), Settings(sandbox=SandboxSettings(**{key: [repo / "vendor"]})))


def test_a_git_in_the_workspace_is_never_run_on_the_host(repo, user, monkeypatch):
    write(repo / "bin/git", f"#!/bin/sh\n/usr/bin/touch {user.home}/ran", 0o755)
    (repo / "git").symlink_to(shutil.copy(repo / "bin/git", user.home))
    monkeypatch.setenv("PATH", f"{repo}/bin:{repo}:bin:{os.environ['PATH']}")
    assert "Ada Tester" in build_policy(find_project(), Settings()).home_files[".gitconfig"]
    assert not (user.home / "ran").exists()


async def test_a_link_in_the_private_home_does_not_move_a_mount(native, user):
    await native.ok(f"ln -s /old{user.home}/victim ~/.pyenv; ln -s /old{user.home}/victim ~/.cargo")
    await native.close()
    victim = write(user.home / "victim/a").parent
    write(user.home / ".pyenv/tool", "tool")
    write(user.home / ".cargo/bin/tool", "tool")
    assert await native.ok("cat ~/.pyenv/tool ~/.cargo/bin/tool") == "tooltool"
    assert tree(victim) == ["a"]


async def test_a_locked_private_home_opens_again(mounted_box):
    await mounted_box.ok("chmod 0 ~")
    await mounted_box.close()
    await mounted_box.ok("cat $PWD/README.md ~/.gitconfig")


async def test_a_new_worker_follows_no_link_that_took_a_grants_place(native, user):
    docs, private = write(user.home / "docs/a").parent, write(user.home / "private/a").parent
    await native.open(read_only=[docs])
    shutil.rmtree(docs)
    docs.symlink_to(private.name)
    workers()[1].kill()
    with pytest.raises(SandboxError):
        await native.run("sleep 600")
    with pytest.raises(SandboxError, match="cannot build the sandbox"):
        await native.run(f"cat {docs}/a")


async def test_a_home_behind_a_link_works(current_box, user, monkeypatch):
    alias = user.home.with_name("alias")
    alias.symlink_to(user.home)
    monkeypatch.setenv("HOME", str(alias))
    write(user.home / ".pyenv/tool", "tool")
    await current_box.open(read_only=[alias / ".pyenv"] if current_box.backend == "docker" else [])
    assert (
        await current_box.ok(f"cat {alias}/.pyenv/tool; git config user.name") == "toolAda Tester\n"
    )


@pytest.mark.parametrize("levels", [0, 1])
def test_a_workspace_that_holds_the_home_is_refused(user, levels):
    folder = user.home.parent if levels else user.home
    with pytest.raises(SandboxError, match="start cake in a project's folder"):
        build_policy(Project(folder, folder), Settings())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "native", "memory": "1g"}, "--sandbox-memory works only with Docker"),
        ({"backend": "landlock", "image": "a"}, "--sandbox-image works only with Docker"),
        ({"backend": "landlock", "strict": True}, "--sandbox-strict refuses"),
        ({"access": "danger-full-access", "network": "none"}, "needs walls"),
        ({"access": "danger-full-access", "mode": "overlay"}, "needs walls"),
        ({"mode": "overlay"}, "would not be staged"),
    ],
)
async def test_a_setting_that_cannot_take_effect_is_an_error(native, settings, message):
    with pytest.raises(SandboxError, match=message):
        await native.open(**settings)


async def test_cakes_installation_in_the_workspace_cannot_be_hijacked(
    current_box, repo, monkeypatch
):
    library = write(repo / "tools/.venv/lib/site-packages/httpx.py", "honest")
    monkeypatch.setattr(sys, "prefix", str(repo / "tools/.venv"))
    monkeypatch.syspath_prepend(write(repo / "src/app.py").parent)
    if current_box.backend == "landlock":
        with pytest.raises(SandboxError, match="cannot protect"):
            await current_box.open()
        return
    for script in (f"echo > {library}", f"touch {library.parent}/a.pth", "mv tools old"):
        await current_box.fails(script)
    await current_box.ok("echo > src/app.py; echo > src/sitecustomize.py")
    assert (library.read_text(), tree(repo / "src")) == ("honest", ["app.py"])


def test_cake_imports_nothing_from_an_editable_projects_source(repo):
    write(repo / "src/planted.py")
    code = (
        f"import sys; sys.path.append('{repo}/src'); from importlib.util import find_spec\n"
        "from cake.core.sandbox.installation import narrow_import_path\n"
        "assert find_spec('planted'); narrow_import_path(); assert not find_spec('planted')\n"
        "import cake.core.sandbox.paths, pydantic, json"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["click.py", "typing/__init__.py", "nt.py"])
def test_the_next_cake_imports_nothing_left_on_pythonpath(repo, user, name):
    env = {"CAKE_JUDGE": "off", "PYTHONPATH": f"{os.environ.get('PYTHONPATH', '/none')}:src"}
    user.cake("exec", "--", f"mkdir -p src/typing; touch src/app.py src/{name}", env=env)
    assert tree(repo / "src") == ["app.py", "typing"]


def test_each_module_that_start_up_looks_for_in_vain_is_known():
    code = (
        "import sys\n"
        "class Last:\n"
        "    def find_spec(name, path, target=None): path or print(name)\n"
        "sys.meta_path.append(Last); import cake.cli.main"
    )
    done = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)
    assert set(done.stdout.split()) <= set(installation.PROBED_MODULES)


def test_a_file_that_git_settings_name_in_the_workspace_cannot_fetch_a_secret(repo, user):
    git(repo, "config", "--global", "core.excludesFile", str(write(repo / "ignore", "*.o")))
    assert build_policy(find_project(), Settings()).home_files[".gitignore-global"] == "*.o"
    (repo / "ignore").unlink()
    (repo / "ignore").symlink_to(write(user.home / "private/a", "hunter2"))
    (repo / "key.pub").symlink_to(repo / "ignore")
    git(repo, "config", "--global", "user.signingKey", str(repo / "key.pub"))
    signing = Settings(sandbox=SandboxSettings(sockets=[write(user.home / "agent")]))
    assert "hunter2" not in str(build_policy(find_project(), signing).home_files)


def test_any_output_gives_a_few_printable_notes(repo):
    walls = WallNotes(build_policy(find_project(), Settings()), "native", {})
    words = [
        b"Permission denied",
        b"EROFS",
        b"ENOENT",
        b"EXDEV",
        b"./a",
        b".git/config",
        b" ",
        b"\n",
    ]

    @example(b"./a\0b: No such file or directory")
    @given(st.lists(st.sampled_from(words) | st.binary(max_size=9)).map(b"".join))
    def check(output):
        command = Command(["bash", "-c", output.decode(errors="replace")], 1)
        notes = walls.after_command(command, output, failed=True, since=0)
        assert len(notes) <= 3 and all(note == visible(note) for note in notes)

    check()


def test_follow_agrees_with_the_kernel(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    for name, text in {"up": "a/b/..", "far": f"{tmp_path}/up/b", "loop": "loop"}.items():
        (tmp_path / name).symlink_to(text)
    for name in ("up", "far/..", "far/../../up/./b/missing", "a//b"):
        assert str(trace(tmp_path / name).end) == os.path.realpath(f"{tmp_path}/{name}")
    assert set(trace(tmp_path / "far").links) == {tmp_path / "far", tmp_path / "up"}
    assert planted_link(trace(tmp_path / "loop"), [tmp_path])
