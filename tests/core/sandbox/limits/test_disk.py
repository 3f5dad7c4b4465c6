"""The disk is a small file system of the test's own, so no writer can go further than that."""

import asyncio
import os
import shutil
import subprocess

import pytest

from cake.core.changes.roots import Layer
from tests.support.model import bash
from tests.support.sandbox import until
from tests.support.user import require

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a small disk")

MB = 1 << 20
ONE_FILE = "for i in $(seq 200); do head -c 1M /dev/zero; {pause}; done > {folder}/fill"
MANY_FILES = "for i in $(seq 200); do head -c 1M /dev/zero > {folder}/fill$i; {pause}; done"


@pytest.fixture
def disk(tmp_path, request):
    (folder := tmp_path / "disk").mkdir()
    source = ["-t", "tmpfs", "-o", "size=96m", "small"]
    if getattr(request, "param", None) == "ext4":
        require(os.path.exists("/sbin/mkfs.ext4") and os.path.exists("/dev/loop-control"), "ext4")
        source = ["-o", "loop", tmp_path / "image"]
        subprocess.run(["/sbin/mkfs.ext4", "-q", "-m0", source[-1], "96M"], check=True)
    subprocess.run(["mount", *source, folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def stopped(done, disk):
    is_named = done.exit_code == 137 and "filling the disk" in done.notes[0]
    return is_named and shutil.disk_usage(disk).free > 4 * MB


@pytest.mark.parametrize("script", [ONE_FILE, MANY_FILES])
async def test_a_writer_is_stopped_with_room_left_and_rm_still_runs(disk, native, checks, script):
    await native.open(writable=[disk], read_only=[checks.folder])
    assert stopped(await native.run(script.format(folder=disk, pause=checks.wait)), disk)
    assert min(checks.pauses) < 0.05, "so near the limit, it checks more often than usual"
    await native.ok(f"head -c 2M /dev/zero > {disk}/note; sleep .1; rm {disk}/fill*")
    await native.ok(f"head -c 50M /dev/zero > {disk}/fits; sleep .1")


async def test_the_private_home_is_watched(disk, current_box, checks, monkeypatch):
    monkeypatch.setenv("CAKE_DATA_DIR", str(disk))
    await current_box.open(read_only=[checks.folder])
    assert stopped(await current_box.run(ONE_FILE.format(folder="~", pause=checks.wait)), disk)


async def test_an_overlay_is_watched(disk, mounted_box, checks, repo):
    for name in ("upper", "work"):
        (disk / name).mkdir()
    layers = [Layer(repo, disk / "upper", disk / "work")]
    await mounted_box.open(mode="overlay", read_only=[checks.folder], call={"layers": layers})
    assert stopped(await mounted_box.run(ONE_FILE.format(folder=".", pause=checks.wait)), disk)


async def test_a_command_is_not_blamed_for_what_someone_else_writes(disk, native, checks):
    await native.open(writable=[disk])
    busy = "head -c 20M /dev/zero > /dev/null; echo line; sleep .01"
    script = f"until [ -e {disk}/done ]; do {busy}; done > {disk}/log"
    running = asyncio.create_task(native.run(script))
    await until((disk / "log").exists)
    with open(disk / "theirs", "wb") as file:
        for _ in range(46):
            file.write(bytes(2 * MB))
            await checks.next()
    (disk / "done").touch()
    done = await running
    assert (done.exit_code, done.notes) == (0, [])


@pytest.mark.parametrize(
    ("disk", "script"),
    [("tmpfs", ONE_FILE), ("ext4", "fallocate -l 200M x")],
    indirect=["disk"],
)
def test_undo_works_after_a_disk_was_filled(disk, user, repo, model, monkeypatch, script):
    project = shutil.copytree(repo, disk / "project")
    monkeypatch.chdir(project)
    monkeypatch.setenv("CAKE_DATA_DIR", str(disk / "data"))
    before = {path.name: path.read_text() for path in project.iterdir() if path.is_file()}
    fill = script.format(folder=".", pause="sleep .01")
    model.script(bash(f"echo spoilt > README.md; {fill}"))
    ran = user.cake("Fill it.", cwd=project)
    assert "disk" in model.results[0], ran.stderr
    undone = user.cake("undo", cwd=project)
    after = {path.name: path.read_text() for path in project.iterdir() if path.is_file()}
    assert after == before, ran.stderr + undone.stdout + undone.stderr


async def test_a_disk_without_inodes_is_named(disk, native):
    subprocess.run(["mount", "-o", "remount,nr_inodes=300", disk], check=True)
    await native.open(writable=[disk])
    subprocess.run(["touch", *map(str, range(400))], cwd=disk, capture_output=True)
    assert f"{disk} is full" in (await native.run(f"touch {disk}/one-more")).notes[0]
    await native.ok(f"rm {disk}/*")
    assert "is full" not in str((await native.run("echo a > /dev/full")).notes)


async def test_a_maker_of_empty_files_is_stopped_with_inodes_left(disk, native):
    subprocess.run(["mount", "-o", "remount,nr_inodes=4000", disk], check=True)
    await native.open(writable=[disk])
    await native.ok(f"touch {disk}/fits{{1..2900}}; sleep .1; rm {disk}/fits1")
    await native.ok(f"sleep 600 > /dev/null 2>&1 & echo $! > /tmp/idle; rm {disk}/*")
    # It is slow enough near the limit for a watcher that stalls for many seconds.
    script = f"cd {disk}; touch {{1..2900}}; while touch x$((i++)); do sleep .02; done"
    done = await native.run(script)
    assert done.exit_code == 137 and "more files fit" in done.notes[0]
    assert os.statvfs(disk).f_favail > 0
    await native.ok(f"rm {disk}/*; kill $(< /tmp/idle)")
