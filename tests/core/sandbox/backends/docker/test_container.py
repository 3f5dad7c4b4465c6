"""What is particular to a container. tests/sandbox tries the walls that all backends share."""

import asyncio
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest

from cake.core.sandbox.backends.docker.mounts import Mounts
from cake.core.sandbox.limits.bounds import Bounds
from cake.errors import SandboxError
from tests.support.sandbox import tree, until, write
from tests.support.user import git
from tests.tools.harness import open_tools

__all__ = ["open_tools"]


async def test_one_confined_container_serves_every_call(box, engine, repo, made_by):
    umask = os.umask(0o027)
    try:
        sandbox = await box.open(cpus=0.5)
    finally:
        os.umask(umask)
    status = await box.ok("cat /proc/self/status; touch made; whoami; ls /sys/class/net")
    for line in ("CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"):
        assert line in status
    assert status.endswith("\nlo\n")
    made = (repo / "made").stat()
    assert (made.st_uid, made.st_gid, made.st_mode & 0o777) == (os.geteuid(), os.getegid(), 0o640)
    assert "127.0.0.1" in await box.ok("getent ahosts localhost && getent ahosts $HOSTNAME")
    assert " ro," in await box.ok("grep ' / ' /proc/mounts")
    for script in ("touch /.cake/support/boot.py", "ls /.cake/closed", "chmod 777 /.cake/closed"):
        await box.fails(script)
    assert b"busy" in (await box.fails("mv .git old")).output
    limits = "cd /sys/fs/cgroup; cat pids.max cpu.max pids/pids.max cpu*/cpu.cfs_quota_us || true"
    assert {str(Bounds(processes=4096).process_ceiling), "50000"} <= set(
        (await box.ok(limits)).split()
    )
    assert "cake sandbox build" in (await box.fails("no-such-program")).notes[-1]

    found = engine.api.inspect_container(sandbox.container.name)
    assert not found["ExecIDs"] and not found["LogPath"] and len(made_by(os.getpid())) == 1
    await box.close()
    assert made_by(os.getpid()) == []


async def test_podman_gets_only_mounts_that_it_takes(box, user):
    write(user.home / ".ssh/id_decoy", "decoy")
    container = (await box.open(read_only=[str(user.home)])).container
    # From pkg/util/mount_opts.go, which refuses any other.
    known = {"exec", "ro", "mode", "size", "U", "notmpcopyup"}
    for owner in ((0, 0), (1000, 1000)):
        mounts = Mounts(container.policy, container.files.folder, owner, {}, podman=True)
        assert user.home / ".ssh" in mounts.tmpfs and not mounts.tmpfs.keys() & mounts.mounts.keys()
        for options in mounts.sized_tmpfs(1 << 30).values():
            assert {"notmpcopyup"} <= {word.split("=")[0] for word in options.split(",")} <= known
    odd = replace(container.policy, readable=[write(user.home.parent / "a,rw")])
    with pytest.raises(SandboxError, match="Podman cannot mount"):
        Mounts(odd, container.files.folder, (0, 0), {}, podman=True)


async def test_the_engines_socket_is_never_shown(box, engine, monkeypatch):
    with tempfile.TemporaryDirectory() as short:
        monkeypatch.setenv("DOCKER_HOST", f"unix://{short}/engine")
        Path(short, "engine").symlink_to(engine.socket)
        for grant in ("sockets", "read_only", "writable"):
            with pytest.raises(SandboxError, match="controls a container engine"):
                await box.open(**{grant: [engine.socket]})
        await box.open(read_only=[engine.socket.parent])
    await box.ok(f"test -e {engine.socket}; test ! -S {engine.socket}")


async def test_the_tools_work_on_the_images_own_programs(derive, open_tools, repo, user):
    # An image's PATH may name folders that commands can write.
    write(repo / "bin/python3", "#!/bin/sh\necho planted", 0o755)
    image = derive(f"ENV PATH={repo}/bin:/usr/bin GREETING=hello CARGO_HOME=/usr/cargo\nUSER 7")
    tools = await open_tools(sandbox={"image": image})
    said = await tools.bash("echo $GREETING ${CARGO_HOME-unset} $UID; python3")
    assert f"hello unset {os.geteuid()}\nplanted" in said.text
    assert "README.md:1" in await tools.text("Grep", pattern="project")
    assert "README.md" in await tools.text("Glob", pattern="*.md")


async def test_variables_that_name_the_hosts_files_stay_out(box, repo, user, monkeypatch):
    bundle, key = write(user.home / "company.pem", "roots"), write(user.home / ".ssh/id")
    variables = {"PYTHONPATH": f"{repo}/src", "NODE_PATH": "/opt/node", "CC": "clang"}
    variables |= {"SSL_CERT_FILE": str(bundle), "PIP_CERT": str(key), "WANTED": "/opt/wanted"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    await box.open(env=["WANTED"])
    seen = await box.ok("echo $PYTHONPATH $NODE_PATH $CC $PIP_CERT $WANTED; cat $SSL_CERT_FILE")
    assert seen == f"{repo}/src /opt/wanted\nroots"


async def test_full_access_lifts_the_read_only_mounts_and_keeps_the_other_walls(box, repo, user):
    secret = write(user.home / ".ssh/id")
    await box.open("danger-full-access")
    assert await box.ok("git config alias.a b; ls /sys/class/net") == "lo\n"
    await box.fails(f"cat {secret}")
    assert await box.close() == []
    assert git(repo, "config", "alias.a") == "b\n"


async def test_a_command_killed_for_memory_is_reported_and_the_session_goes_on(box):
    await box.open(memory="64m")
    await box.ok("touch /tmp/same")
    hog = "python3 -c 'b\"x\" * (1 << 30)'"
    for script, code in ((hog, 137), (f"{hog} | cat", 0)):
        done = await box.run(script, is_shown=True)
        assert done.exit_code == code and "memory limit of 64 MB" in done.notes[0]
        assert "--sandbox-memory" in done.notes[0]
    await box.ok("test -e /tmp/same")
    assert (await box.run("kill -9 $$")).notes == []


async def test_a_link_in_the_private_home_does_not_move_a_mount(box, repo, user):
    docs = write(user.home / "notes/docs/a", "shown").parent
    await box.ok(f"ln -s {repo} ~/notes")
    await box.close()
    before = tree(repo)
    await box.open(read_only=[docs])
    assert await box.ok("touch ~/notes/mine; cat ~/notes/docs/a") == "shown"
    assert tree(repo) == before
    assert {path.lstat().st_uid for path in user.home.rglob("*")} == {os.geteuid()}


async def test_a_thrown_away_home_is_writable_around_its_mounts(box, user):
    await box.open("read-only", call={"readable": [write(user.home / ".cache/a/b/c").parent]})
    await box.ok("mkdir ~/.cache/pip; cat ~/.cache/a/b/c")


async def test_a_restart_follows_no_link_and_leaves_no_placeholder(box, engine, repo, user):
    hook, other = write(repo / "hook"), write(repo / "other")
    sandbox = await box.open(call={"protected": [hook, other]})
    other.unlink()
    await box.ok("true")
    assert not other.exists()
    hook.unlink()
    hook.symlink_to(write(user.home / ".ssh/id"))
    with pytest.raises(SandboxError, match="has become a link"):
        await box.run("cat hook")
    assert not engine.api.containers(all=True, filters={"name": sandbox.container.name})


async def test_a_start_that_is_cancelled_leaves_nothing(box, made_by):
    opening = asyncio.create_task(box.open())
    await until(lambda: made_by(os.getpid()))
    opening.cancel()
    await asyncio.wait([opening])
    for sandbox in box.opened:
        await sandbox.aclose()
    assert made_by(os.getpid()) == []


async def test_a_container_lost_to_memory_says_so_and_comes_back(box, repo):
    sandbox, began = await box.open(memory="48m"), time.time()
    # The kernel takes the worker last, so the command has to stand in for it.
    hog = "python3 -c 'b\"x\" * (200 << 20)'"
    end = "until [ -e go ]; do sleep .02; done; kill -9 $(cut -d' ' -f4 /proc/$PPID/stat)"
    call = asyncio.create_task(box.run(f"{hog}; {end}; sleep 60"))
    await until(lambda: sandbox.container.ran_out_of_memory(began))
    write(repo / "go")
    with pytest.raises(SandboxError, match="memory limit of 48 MB"):
        await call
    await box.ok("true")
