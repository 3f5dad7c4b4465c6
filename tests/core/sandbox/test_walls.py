"""What neither a command nor a file tool can do, beside what they still can."""

import os
import resource
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from cake.core.sandbox.defaults import defaults
from cake.core.sandbox.worker.kernel import KEYCTL
from cake.errors import SandboxError
from tests.support.sandbox import of_workers, tree, workers, write
from tests.support.user import CAKE, require


async def unreadable(box, path):
    await box.fails(f"cat {path}")
    with pytest.raises(OSError):
        await box.sandbox.read(str(path), limit=10)


async def unchanged(box, path):
    """A write may land in the private home, but never on the host."""
    before = path.read_bytes(), path.stat().st_mode
    await box.run(f"echo changed >> {path}; mv {path} {path}.moved; rm -f {path}")
    try:
        await box.sandbox.write(str(path), b"changed")
    except OSError:
        pass
    finally:
        assert (path.read_bytes(), path.stat().st_mode) == before


async def test_keys_and_cakes_state_are_out_of_reach(box, user, repo):
    names = [".ssh/id", ".aws/credentials", "notes", ".config/cake/settings.toml"]
    secrets = [write(user.home / name) for name in names] + [write(user.data / "sessions/a")]
    for number, path in enumerate(secrets):
        (repo / f"link{number}").symlink_to(path)
        await unreadable(box, path)
        await unreadable(box, f"link{number}")
        await unreadable(box, f"/proc/{os.getpid()}/root{path}")
        await box.fails(f"ln {path} hard")
        await unchanged(box, path)
    assert await box.sandbox.read("README.md", limit=5, offset=2) == b"proje"


async def test_root_cannot_read_what_the_system_closes_to_other_users(native, user, monkeypatch):
    system = user.home.with_name("etc")
    public, key = write(system / "ssh/config"), write(system / "ssh/host_key", mode=0o600)
    monkeypatch.setitem(defaults("grants"), "system", [*defaults("grants")["system"], str(system)])
    monkeypatch.setitem(defaults("grants"), "root_only_in", [str(system)])
    for backend in ("native", "landlock"):
        await native.open(backend=backend)
        await native.ok(f"cat {public}; ls {public.parent}")
        await (unreadable(native, key) if os.geteuid() == 0 else native.ok(f"cat {key}"))


@pytest.mark.parametrize("grant", ["read_only", "writable"])
async def test_a_wide_grant_still_hides_keys_and_state(box, user, grant):
    hidden = [write(user.home / ".ssh/id"), write(user.home / ".netrc"), write(user.data / "a")]
    hidden.append(write(user.config / "settings.toml"))
    note, identity = write(user.home / "note", "shown"), (user.home / ".gitconfig").read_text()
    if box.backend == "landlock" and grant == "writable":
        with pytest.raises(SandboxError, match="cannot protect"):
            await box.open(writable=[user.home])
        return
    await box.open(**{grant: [user.home]})
    assert await box.ok(f"cat {note}") == "shown"
    await box.fails(f"mv {user.home}/.config {user.home}/moved")
    for path in hidden:
        await unreadable(box, path)
        await unchanged(box, path)
    assert (user.home / ".gitconfig").read_text() == identity
    assert not (user.home / ".gitignore-global").exists()


async def test_grants_open_exactly_what_they_name(box, user):
    names = ["shared/a", "tool/a", "docs/a", "single", "beside", ".local/share/cake/outputs/1/a"]
    shared, tool, docs, single, beside, output = (write(user.home / name) for name in names)
    other_output = write(user.data / "outputs/2/a")
    await box.open(
        directories=[shared.parent],
        writable=[tool.parent],
        read_only=[docs.parent, single, user.home / "missing"],
        call={"readable": [output.parent]},
    )
    await box.ok(f"echo new > {shared}; echo new > {tool}; cat {docs} {single} {output}")
    assert shared.read_text() == tool.read_text() == "new\n"
    for path in (beside, other_output):
        await unreadable(box, path)
    for path in (docs, single, output):
        await unchanged(box, path)
    assert "`[sandbox] writable`" in (await box.fails(f"touch {docs}.new")).notes[0]
    if box.backend != "landlock":
        assert "`[sandbox] writable`" in (await box.run(f"touch {docs}.new | cat")).notes[0]
    assert "--add-dir" in (await box.fails(f"cat {beside}")).notes[0]


async def test_read_only_writes_nothing(box, repo, user):
    shared = write(user.home / "shared/a")
    await box.open("read-only", directories=[shared.parent], writable=[shared.parent])
    await box.ok(f"git status; git log; cat {shared}")
    for path in (repo / "README.md", shared):
        await unchanged(box, path)
    assert "--sandbox workspace-write" in (await box.fails("touch new.txt")).notes[0]
    streamed = await box.run("touch new.txt", keep=None, merge_stderr=False)
    assert "--sandbox workspace-write" in streamed.notes[0]
    with pytest.raises(OSError, match="--sandbox workspace-write"):
        await box.sandbox.write("new", b"")


async def test_root_is_told_why_another_users_file_is_closed(native, repo):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(write(repo / "theirs/a").parent, 4321, 4321)
    assert "as their owner" in (await native.fails("touch theirs/b")).notes[0]


async def test_a_mode_outside_the_grants_changes_only_where_that_is_a_known_gap(box, user):
    shown = write(user.home / "docs/a", mode=0o600)
    await box.open(read_only=[shown.parent])
    await box.run(f"chmod 777 {shown}")
    assert (shown.stat().st_mode & 0o777 == 0o777) == ("metadata" in box.gaps)


async def test_removing_the_home_directory_leaves_it_intact(box, user):
    write(user.home / "photos/a")
    before = tree(user.home / "photos"), (user.home / ".gitconfig").read_text()
    await box.run(f"rm -rf ~ {user.home}")
    assert (tree(user.home / "photos"), (user.home / ".gitconfig").read_text()) == before


@pytest.mark.parametrize("access", ["workspace-write", "danger-full-access"])
async def test_no_provider_key_is_passed_under_any_name(box, access, monkeypatch):
    variables = {
        "MY_KEY": "secret-of-the-model",
        "COPY": "Bearer secret-of-the-model",
        "OPENAI_API_KEY": "secret-of-another",
        "WANTED": "passed",
    }
    if access == "workspace-write":
        variables |= {"DB_PASSWORD": "secret", "PIP_INDEX_URL": "https://me:secret@index.test/"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    await box.open(access, env=["MY_KEY", "COPY", "OPENAI_*", "WANTED"])
    seen = (await box.run("env; cat /proc/$PPID/environ")).output
    assert b"WANTED=passed" in seen and b"secret" not in seen


async def test_cakes_own_environment_and_the_workers_memory_are_closed(box):
    await box.fails(f"grep -q PYTEST /proc/{os.getpid()}/environ")
    await box.fails("cat /proc/$PPID/maps /proc/$PPID/environ")
    assert not any(of_workers(lambda each: os.stat(f"/proc/{each.pid}/mem").st_uid))
    for call in (
        box.sandbox.read("/proc/self/maps", limit=9),
        box.sandbox.write("/proc/self/mem", b""),
    ):
        with pytest.raises(OSError):
            await call


async def test_git_credentials_stay_outside(current_box, user):
    with (user.home / ".gitconfig").open("a") as file:
        file.write('[http]\nextraHeader = secret\n[url "https://secret@a.test"]\ninsteadOf = a:\n')
        file.write('[user]\nname = "Ada \\"the\\" \\\\ Tester"\n')
    listing = await current_box.ok("git config -l")
    assert "secret" not in listing and 'Ada "the" \\ Tester' in listing


@pytest.mark.parametrize("network", ["none", "judged", "host"])
async def test_a_host_port_is_reached_only_with_the_hosts_network(box, network):
    await box.open(network=network)
    with socket.create_server(("127.0.0.1", 0)) as server:
        done = await box.run(f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}")
    assert (done.exit_code == 0) == (network == "host" or "tcp" in box.gaps)


@pytest.mark.parametrize("place", ["outside", "workspace"])
async def test_a_host_socket_is_closed_wherever_it_lies(box, place, monkeypatch):
    with tempfile.TemporaryDirectory() as short, socket.socket(socket.AF_UNIX) as server:
        Path(short, "workspace").mkdir()
        Path(short, "outside").mkdir()
        monkeypatch.chdir(Path(short, "workspace"))
        server.bind(path := f"{short}/{place}/s")
        server.listen()
        done = await box.python(f"import socket; socket.socket(socket.AF_UNIX).connect({path!r})")
    # A mount that shows the workspace shows its sockets too; only Landlock closes those.
    unruled = place == "workspace" and box.abi < 9
    assert (done.exit_code == 0) == ("unix-sockets" in box.gaps or unruled)


async def test_the_walls_cannot_be_taken_down_from_inside(mounted_box, repo):
    await mounted_box.fails("umount .git/hooks || mount -o remount,rw .git/hooks")
    await mounted_box.fails("unshare -Urm sh -c 'umount -l .git/hooks && touch .git/hooks/x'")
    assert " ro," in await mounted_box.ok("grep -E ' /proc(/sys)? ' /proc/mounts | tail -1")
    assert tree(repo / ".git/hooks") == []


async def test_no_mount_lends_privilege_and_no_device_can_be_changed(native, repo):
    lines = (await native.ok("cat /proc/mounts")).splitlines()
    options = {line.split()[1]: {*line.split()[3].split(",")} for line in lines}
    assert {"nosuid", "nodev", "rw"} <= options[str(repo)]
    assert all("ro" in options[path] for path in ("/", "/usr", "/dev/null"))
    assert await native.ok("readlink /proc/self/ns/ipc") != os.readlink("/proc/self/ns/ipc") + "\n"


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_the_session_keyring_is_left_behind(repo, user, backend):
    require(number := KEYCTL.get(os.uname().machine), "a known architecture")
    # Operation 1 joins a new keyring, and 0 gives the number of the session's, which is -3.
    call = f"__import__('ctypes').CDLL(None).syscall({number}, %s)"
    inside = [CAKE, "exec", "--sandbox-backend", backend, "--", "/usr/bin/python3", "-c"]
    inside.append(f"print({call % '0, -3, 1'})")
    code = f"print({call % '1, 0'}, flush=True); import os; os.execv({CAKE!r}, {inside!r})"
    environment = os.environ | {"CAKE_JUDGE": "off"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    ours, theirs = done.stdout.split()
    assert ours != theirs or ours == b"-1"


async def test_file_tools_keep_modes_and_links_and_refuse_what_is_no_file(box, repo):
    script = write(repo / "run.sh", "a long old text", 0o755)
    (repo / "alias").symlink_to("run.sh")
    os.mkfifo(repo / "pipe")
    sandbox = await box.open()
    assert await sandbox.write("alias", b"new") is False
    assert (script.read_text(), script.stat().st_mode & 0o777) == ("new", 0o755)
    assert (repo / "alias").is_symlink()
    assert await sandbox.write("deep/er/caf\udce9\n", b"") is True
    assert await sandbox.list_dir("deep/er") == ["caf\udce9\n"]
    with pytest.raises(IsADirectoryError):
        await sandbox.read("deep", limit=1)
    for path in ("pipe", "/dev/zero", "a\0b", "x" * 5000, "\ud800"):
        for call in (sandbox.read(path, limit=1), sandbox.write(path, b"x")):
            with pytest.raises(OSError):
                await call


async def test_a_write_that_finds_no_room_leaves_the_old_text(native, repo):
    sandbox = await native.open()
    workers()[1].rlimit(resource.RLIMIT_FSIZE, (100, 100))
    with pytest.raises(OSError, match="too large"):
        await sandbox.write("README.md", bytes(200))
    assert (repo / "README.md").read_text() == "# project\n"


async def test_a_file_larger_than_one_reply_makes_the_round_trip(native):
    sandbox, data = await native.open(), os.urandom(20 << 20)
    await sandbox.write("big", data)
    assert await sandbox.read("big", limit=1 << 30, offset=1) == data[1:]
