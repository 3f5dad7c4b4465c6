"""Work that must just work inside."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.support.sandbox import marker, sleepers, tree, until, write
from tests.support.user import REAL_HOME, git, require

# The test image has neither Node nor Rust.
on_the_host = pytest.mark.parametrize("current_box", ["native", "landlock"], indirect=True)

GIT_WORK = """
echo 1 > a; git add -A; git commit -qm one; git switch -qc side-$$ HEAD~
echo 2 > b; git add -A; git stash -q; git stash pop -q; git commit -qm two
git rebase -q @{-1}; git rebase -qi HEAD~2; git tag v$$; git gc -q; git log -3 --format='%s %an'
"""


@pytest.mark.parametrize("place", ["root", "subdirectory", "worktree"])
async def test_git_works_with_the_users_identity(box, repo, place, monkeypatch):
    folder = {"root": repo, "subdirectory": repo / "sub", "worktree": repo.with_name("linked")}[
        place
    ]
    if place == "worktree":
        git(repo, "worktree", "add", "-q", str(folder))
    write(folder / "kept")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "zero")
    monkeypatch.chdir(folder)
    assert await box.ok(GIT_WORK) == "two Ada Tester\none Ada Tester\nzero Ada Tester\n"
    assert await box.close() == []
    assert git(folder, "log", "-1", "--format=%s") == "two\n"


async def test_new_repositories_survive_the_session(current_box, repo):
    await current_box.ok(
        "git init -q fresh; git clone -q . copy; git clone -q --bare . bare.git; "
        "git worktree add -q tree; git -C copy config user.name Bo; "
        "git -C copy -c protocol.file.allow=always submodule -q add $PWD part"
    )
    assert await current_box.close() == []
    assert git(repo / "copy", "config", "user.name") == "Bo\n"
    for name in ("tree", "copy/part", "bare.git"):
        assert git(repo / name, "log", "--format=%s") == "Start\n"


async def test_a_remote_branch_checks_out_without_complaint(current_box, repo):
    git(repo, "remote", "add", "origin", "https://git.example/a.git")
    git(repo, "update-ref", "refs/remotes/origin/feature", "HEAD")
    assert await current_box.ok("git checkout -q feature") == ""
    assert await current_box.close() == []


@pytest.mark.parametrize(
    "script", ["git branch -m renamed", "git switch -c mine --track origin/feature 2>&1 | cat"]
)
@pytest.mark.parametrize("mounted_box", ["docker"], indirect=True)
async def test_git_work_that_could_not_be_recorded_is_explained(mounted_box, repo, script):
    git(repo, "remote", "add", "origin", "https://git.example/a.git")
    git(repo, "update-ref", "refs/remotes/origin/feature", "HEAD")
    [note] = (await mounted_box.run(script)).notes
    assert "may have taken effect" in note
    assert git(repo, "branch", "--format=%(refname:short)") != "main\n"


async def test_an_archive_of_another_owner_unpacks(current_box):
    await current_box.ok("tar cf a.tar --owner=4321 README.md; mkdir out; tar xf a.tar -C out")


async def test_usual_options_stay_in_a_new_repository(native):
    options = (
        "receive.denyCurrentBranch=ignore tag.gpgSign=false remote.a.pushurl=../a gc.autoDetach=0"
    )
    await native.ok(f"git init -q new; for o in {options}; do git -C new config ${{o/=/ }}; done")
    await native.ok("git clone -q --bare . bare.git; git -C bare.git worktree add -q tree")
    await native.ok("ln -s README.md bare.git/tree/link")
    assert await native.close() == []


async def test_git_init_in_a_folder_without_git(current_box, repo):
    shutil.rmtree(repo / ".git")
    await current_box.ok("git init -q; git add -A; git commit -qm first")
    await current_box.ok("git remote add origin https://git.example/a.git")
    assert await current_box.close() == []
    assert git(repo, "remote") == "origin\n"


async def test_the_users_global_ignore_list_applies(current_box, user):
    write(user.home / ".config/git/ignore", "*.private\n")
    assert await current_box.ok("touch a.private; git status --porcelain") == ""


def wheel(folder):
    with zipfile.ZipFile(folder / "tiny-1-py3-none-any.whl", "w") as archive:
        archive.writestr("tiny.py", "print('tiny')")
        archive.writestr(
            "tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1"
        )
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("tiny-1.dist-info/RECORD", "")


async def test_venv_and_pip(mounted_box, repo):
    wheel(repo)
    script = "python3 -m venv v; v/bin/pip -q install --no-index tiny*.whl; v/bin/python -m tiny"
    # An emulated machine needs minutes for it.
    assert (await mounted_box.ok(script, timeout=600)).endswith("tiny\n")


async def test_pip_through_a_pyenv_shim(native, repo, user, monkeypatch):
    root = user.home / "pyenv"
    subprocess.run(["/usr/bin/python3", "-m", "venv", root / "versions/3"], check=True)
    write(root / "version", "3\n")
    pick = 'exec "$PYENV_ROOT/versions/$(cat "$PYENV_ROOT/version")/bin/$@"'
    write(root / "libexec/pyenv-exec", f"#!/bin/sh\n{pick}", 0o755)
    write(root / "shims/pip", '#!/bin/sh\nexec "$PYENV_ROOT/libexec/pyenv-exec" pip "$@"', 0o755)
    monkeypatch.setenv("PYENV_ROOT", str(root))
    wheel(repo)
    await native.ok("$PYENV_ROOT/shims/pip -q install --no-index --target got tiny*.whl")
    assert (repo / "got/tiny.py").exists()


async def test_uv(current_box, repo, user):
    require(uv := shutil.which("uv"), "uv")
    await current_box.open_with(uv)
    wheel(repo)
    cache = write(user.home / ".cache/uv/host").parent
    script = f"{uv} -q venv -p python3; {uv} pip install --offline tiny*.whl"
    output = await current_box.ok(f"{script}; .venv/bin/python -m tiny")
    assert output.endswith("\ntiny\n") and "hardlink" not in output
    assert tree(cache) == ["host"]


@on_the_host
async def test_npm(current_box, repo):
    require(shutil.which("npm"), "npm")
    write(repo / "package.json", "{}")
    write(repo / "tiny/package.json", '{"name": "tiny", "version": "1.0.0"}')
    write(repo / "tiny/index.js", "console.log('tiny')")
    script = "npm install -s --offline --install-links ./tiny; node -e 'require(\"tiny\")'"
    assert await current_box.ok(script) == "tiny\n"


@on_the_host
async def test_cargo(current_box, repo, user, monkeypatch):
    require(cargo := shutil.which("cargo"), "cargo")
    monkeypatch.setenv("RUSTUP_HOME", os.environ.get("RUSTUP_HOME", str(REAL_HOME / ".rustup")))
    programs = write(user.home / ".cargo/bin/host").parent
    write(repo / "Cargo.toml", '[package]\nname = "tiny"\nversion = "1.0.0"\nedition = "2021"')
    write(repo / "src/main.rs", 'fn main() { println!("tiny") }')
    assert await current_box.ok(f"{cargo} -q install --offline --debug --path .; tiny") == "tiny\n"
    await current_box.fails(f"touch {programs}/planted")
    assert tree(programs) == ["host"]


async def test_a_version_managers_toolchain_runs_through_a_venv_link(box, repo, user):
    names = [".pyenv/versions/3.99", ".local/share/uv/python/cpython-3.99", ".nvm/versions/node/v9"]
    prefixes = [user.home / name for name in names]
    script = '#!/bin/sh\ncat "$(dirname "$(realpath "$0")")/../lib/data"'
    (repo / ".venv/bin").mkdir(parents=True)
    for prefix in prefixes:
        write(prefix / "lib/data", prefix.name)
        (repo / ".venv/bin" / prefix.name).symlink_to(write(prefix / "bin/tool", script, 0o755))
    await box.open_with(*prefixes)
    for prefix in prefixes:
        assert await box.ok(f".venv/bin/{prefix.name}") == prefix.name
        await box.fails(f"echo >> {prefix}/bin/tool")


@pytest.mark.parametrize("box", ["native", "landlock", "landlock-3"], indirect=True)
async def test_a_program_linked_from_path_runs_with_its_libraries(box, user, monkeypatch):
    write(user.home / "apps/x/lib/data", "library")
    write(user.home / "apps/x/notes", "private")
    program = write(
        user.home / "apps/x/bin/x", f"#!/bin/sh\ncat {user.home}/apps/x/lib/data", 0o755
    )
    write(user.home / ".local/share/notes", "private")
    (user.home / ".local/bin").mkdir()
    (user.home / ".local/bin/x").symlink_to(program)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{user.home}/.local/bin")
    assert await box.ok("x") == "library"
    await box.fails(f"cat {user.home}/apps/x/notes || cat {user.home}/.local/share/notes")


PYTHON_WORK = """
import asyncio, multiprocessing, os
from multiprocessing import shared_memory
context = multiprocessing.get_context("fork")
with context.Pool(2) as pool, context.Manager() as manager:
    assert list(manager.list(pool.map(abs, [-1, -2]))) == [1, 2]
shared_memory.SharedMemory(create=True, size=8).unlink()
assert asyncio.run(asyncio.to_thread(abs, -1)) == 1
ours, theirs = os.openpty()
os.write(theirs, b"hi")
assert os.read(ours, 2) == b"hi"
"""


@pytest.mark.parametrize("access", ["workspace-write", "read-only", "danger-full-access"])
async def test_processes_and_devices_work_under_every_policy(box, access):
    await box.open(access)
    done = await box.python(PYTHON_WORK)
    assert done.exit_code == 0, done.output
    script = (
        "echo a >/dev/null; head -c3 /dev/urandom | wc -c; echo b >/dev/stdout; "
        "echo c >/dev/stderr; cat <(echo d); cat /dev/stdin; rm $(mktemp); yes | head -1 || true"
    )
    assert await box.ok(script, stdin=b"e\n") == "3\nb\nc\nd\ne\ny\n"


SERVER = """
import socket
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], flush=True)
while True: server.accept()[0].send(b"hello\\n")
"""


async def test_a_background_server_serves_the_next_call_and_ends_with_the_session(box, repo):
    write(repo / "server.py", SERVER)
    if box.backend == "landlock" and "tcp" not in box.gaps:
        await box.open(network="none")
        refused = await box.fails("python3 server.py")
        assert "--sandbox-network host" in refused.notes[-1]
    await box.open(network="host" if box.backend == "landlock" else "none")
    mark = marker()
    await box.ok(
        f"python3 server.py > port & sleep {mark} & until test -s port; do sleep .01; done"
    )
    assert await box.ok("head -1 < /dev/tcp/127.0.0.1/$(cat port)") == "hello\n"
    await until(lambda: sleepers(mark))
    await box.close()
    assert not sleepers(mark)


async def test_renames_and_hard_links_cross_project_directories(box, repo):
    hook = write(repo / "scripts/hook.sh")
    write(repo / "scripts/a")
    write(repo / "src/b")
    await box.open(call={"protected": [hook]})
    done = await box.python(
        "import os; os.rename('scripts/a', 'src/a'); os.link('src/b', 'scripts/b'); "
        "os.rename('src', 'scripts/src'); os.link('README.md', '.git/linked')"
    )
    assert done.exit_code == 0, done.output
    assert tree(repo / "scripts") == ["b", "hook.sh", "src", "src/a", "src/b"]


async def test_a_command_that_does_nothing_leaves_no_trace(box, repo):
    before = tree(repo)
    inside = await box.ok("find . -mindepth 1 -printf '%P\\n'")
    assert sorted(inside.split()) == tree(repo) == before
    await box.close()
    assert tree(repo) == before


async def test_a_commit_is_signed_through_the_agents_socket(box, repo, user, monkeypatch):
    require(shutil.which("ssh-agent"), "ssh-agent")
    key = user.home / ".ssh/id"
    key.parent.mkdir()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    for option in (
        ["gpg.format", "ssh"],
        ["user.signingkey", f"{key}.pub"],
        ["commit.gpgsign", "1"],
    ):
        git(repo, "config", "--global", *option)
    with tempfile.TemporaryDirectory() as short:
        socket = Path(short, "agent")
        monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
        with subprocess.Popen(["ssh-agent", "-Da", socket], stdout=subprocess.PIPE) as agent:
            try:
                agent.stdout.readline()
                subprocess.run(["ssh-add", "-q", key], check=True)
                await box.open(sockets=[socket])
                await box.ok("git commit -q --allow-empty -m signed")
                await box.fails(f"cat {key}")
            finally:
                agent.kill()
    assert "BEGIN SSH SIGNATURE" in git(repo, "cat-file", "-p", "HEAD")


async def test_the_private_home_is_kept_per_project(box, user, monkeypatch):
    await box.ok("echo kept > ~/note")
    await box.close()
    assert await box.ok("cat ~/note") == "kept\n"
    await box.close()
    monkeypatch.chdir(user.make_repo("other"))
    await box.fails("cat ~/note")
    assert not (user.home / "note").exists()


async def test_the_interpreter_that_runs_cake_is_there_for_the_search_tools(native):
    await native.open("read-only")
    await native.ok(f"{os.path.realpath(sys.executable)} -I -S -c 'import re, json'")
