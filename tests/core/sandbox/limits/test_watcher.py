"""Every runaway here stops by itself, at a few hundred processes or megabytes."""

import asyncio
import os
import threading
from pathlib import Path

import pytest

from cake.core.changes.usage import UsageMeter
from cake.core.sandbox.limits.watcher import LimitWatcher
from tests.support.sandbox import marker, sleepers, until, workers

SMALL = {"max_memory_mb": 128, "max_processes": 40}
HOG = "python3 -c 'import time; held = b\"x\" * ({} << 20); time.sleep({})'"
FORKS = "for i in $(seq 200); do setsid sleep {} & done; wait"


async def shown(box, script):
    return await box.run(script, timeout=30, is_shown=True)


async def serve(box):
    mark = marker()
    await box.ok(f"echo kept > ${{TMPDIR:-/tmp}}/same; sleep {mark} >/dev/null 2>&1 &")
    await until(lambda: sleepers(mark))
    return mark


async def test_a_runaway_dies_and_the_session_and_its_server_live(current_box):
    box = current_box
    await box.open(limits=SMALL)
    server, forked = await serve(box), marker()
    for script, setting in (
        (HOG.format(300, 20), "max_memory_mb"),
        (FORKS.format(forked), "max_processes"),
    ):
        done = await shown(box, script)
        assert done.exit_code == 137 and not done.timed_out
        assert done.limit in setting
        assert (
            f"[limits] {setting}" in done.notes[0] and "background process (" not in done.notes[0]
        )
    assert not sleepers(forked) and sleepers(server)
    done = await shown(box, "cat ${TMPDIR:-/tmp}/same")
    assert (done.output, done.notes) == (b"kept\n", [])


@pytest.mark.parametrize("setting", SMALL)
async def test_a_runaway_in_the_background_dies_and_the_next_result_says_so(current_box, setting):
    box = current_box
    sandbox = await box.open(limits=SMALL)
    runaway = HOG.format(300, 200) if setting == "max_memory_mb" else FORKS.format(marker())
    await box.ok(f"mkfifo go; (cat go; {runaway}) >/dev/null 2>&1 &")
    await asyncio.to_thread(lambda: open("go", "w").close())
    await until(lambda: not sandbox.lingers)
    await box.ok("true")  # Like cake's own commands, whose results nobody reads.
    done = await shown(box, "true")
    assert done.exit_code == 0 and setting in done.notes[0]
    assert (await shown(box, "true")).notes == []


async def test_threads_count_as_processes(native):
    await native.open(limits=SMALL)
    start = "threading.Thread(target=time.sleep, args=[20]).start()"
    done = await native.python(f"import threading, time\nfor _ in range(60): {start}")
    assert done.exit_code == 137 and "max_processes" in done.notes[0]


async def test_reserved_addresses_shared_pages_and_mapped_files_are_free(current_box):
    await current_box.open(limits=SMALL)
    done = await current_box.python("""
import mmap, os, time
reserved = mmap.mmap(-1, 1 << 40, flags=mmap.MAP_PRIVATE, prot=0)
with open("big", "w+b") as file:
    file.truncate(150 << 20)
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
mapped[::4096]
shared = b"x" * (40 << 20)
for _ in range(8):
    if not os.fork():
        time.sleep(0.4)
        os._exit(0)
assert not any(os.wait()[1] for _ in range(8))
""")
    assert (done.exit_code, done.notes) == (0, [])


async def test_the_newcomer_dies_and_not_the_larger_server(native):
    await native.open(limits=SMALL)
    code = 'import time; held = b"x" * (80 << 20); open("up", "w"); time.sleep(200)'
    await native.ok(f"python3 -c '{code}' & echo $! > pid; until [ -e up ]; do sleep .02; done")
    assert (await shown(native, HOG.format(60, 20))).exit_code == 137
    await native.ok("kill -0 $(cat pid)")


async def test_temporary_folders_are_sized_count_as_memory_and_can_be_cleared(mounted_box):
    box = mounted_box
    await box.open(limits=SMALL)
    folders = "/tmp /var/tmp /dev/shm /run"
    done = await shown(box, f"for f in {folders}; do head -c 130M /dev/zero > $f/fill; done")
    assert done.exit_code == 1 and "max_memory_mb" in done.notes[0]
    assert 64 < int((await box.ok("du -cm /{tmp,var/tmp,dev/shm,run}/fill")).split()[-2]) <= 98
    done = await shown(box, HOG.format(70, 20))
    assert done.exit_code == 137 and "max_memory_mb" in done.notes[0]
    await box.ok(f"sleep .1; for f in {folders}; do rm $f/fill; done; {HOG.format(70, 0.2)}")


async def test_a_file_in_memory_without_a_name_counts(native):
    await native.open(limits=SMALL)
    done = await native.python(
        "import os, time\nfd = os.memfd_create('m')\n"
        "for _ in range(200): os.write(fd, bytes(1 << 20))\ntime.sleep(20)"
    )
    assert done.exit_code == 137 and "max_memory_mb" in done.notes[0]


async def test_a_command_without_walls_is_bounded_too(native):
    await native.open("danger-full-access", limits=SMALL)
    assert "max_memory_mb" in (await shown(native, HOG.format(300, 20))).notes[0]


async def test_unlimited_lifts_the_bounds(mounted_box):
    await mounted_box.open(limits=dict.fromkeys(SMALL, "unlimited"))
    await mounted_box.ok(f"{HOG.format(150, 0.2)} & {FORKS.format(0.2).replace('200', '60')}")


async def test_the_kernel_would_end_a_command_before_the_worker(current_box):
    assert await current_box.ok("cat /proc/self/oom_score_adj") == "1000\n"
    for process in workers()[:2]:
        with open(f"/proc/{process.pid}/oom_score_adj") as score:
            assert int(score.read()) < 1000


async def test_watching_leaves_the_sandbox_idle_and_ends_with_the_last_process(native, checks):
    sandbox = await native.open("workspace-write", network="none", limits=SMALL)
    mark = await serve(native)
    async with asyncio.timeout(60):
        is_idle = False
        while not is_idle:  # The command takes a while to come to rest.
            before = UsageMeter().sample(sandbox.top_pid)
            for _ in range(4):
                await checks.next()
            is_idle = UsageMeter().sample(sandbox.top_pid).is_idle_since(before)
    assert any(thread.name == "limits" for thread in threading.enumerate())
    sleepers(mark)[0].kill()
    await until(lambda: all(thread.name != "limits" for thread in threading.enumerate()))


@pytest.mark.skipif(os.geteuid() == 0, reason="RLIMIT_NPROC does not bind root")
async def test_the_kernel_refuses_forks_if_the_watch_falls_behind(native, monkeypatch):
    monkeypatch.setattr(LimitWatcher, "_check", lambda self: None)
    await native.open(limits=SMALL)
    done = await native.python(
        "import os, time\nfor _ in range(200):\n    if not os.fork():\n"
        "        time.sleep(20)\n        os._exit(0)"
    )
    assert b"Resource temporarily unavailable" in done.output


@pytest.mark.parametrize("box", ["landlock"], indirect=True)
async def test_without_mounts_a_commands_files_in_shared_memory_count_and_no_others(box, checks):
    ours, theirs = (Path(f"/dev/shm/cake-test-{marker()}") for _ in range(2))
    await box.open(limits=SMALL, read_only=[checks.folder])
    try:
        theirs.write_bytes(bytes(140 << 20))
        await box.ok(HOG.format(60, 0.2))
        fill = f"for i in $(seq 40); do head -c 5M /dev/zero; {checks.wait}; done > {ours}"
        done = await shown(box, fill)
        assert done.exit_code == 137 and "max_memory_mb" in done.notes[0]
        await box.ok(f"sleep .2; rm {ours}")
    finally:
        for path in (ours, theirs):
            path.unlink(missing_ok=True)
