"""Hangs, floods and lost workers."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import tracemalloc

import psutil
import pytest

from cake.core.sandbox.interface import Command
from cake.errors import SandboxError
from tests.support.sandbox import marker, of_workers, sleepers, tree, until


def daemons(mark):
    """Three ways to slip away, and then a wait."""
    return f"sleep {mark} & (setsid sleep {mark} &); (trap '' TERM HUP; sleep {mark} &); wait"


async def test_the_call_returns_when_the_shell_exits(box):
    mark = marker()
    assert await box.ok(f"sleep {mark} & setsid sleep {mark} & echo done") == "done\n"
    await until(lambda: len(sleepers(mark)) == 2)
    assert box.sandbox.lingers
    await box.close()
    assert not sleepers(mark)


async def test_a_timeout_ends_that_commands_descendants_and_no_others(box):
    earlier, mark = marker(), marker()
    await box.ok(f"setsid sleep {earlier} &")
    done = await box.run(f"echo begun; {daemons(mark)}", timeout=0.3)
    assert (done.timed_out, done.exit_code) == (True, 137)
    assert not sleepers(mark)
    await until(lambda: sleepers(earlier))
    await box.ok(f"kill $(grep -lx {earlier} -z /proc/[0-9]*/cmdline | cut -d/ -f3) || true")
    await until(lambda: not sleepers(earlier) and not box.sandbox.lingers)


@pytest.mark.parametrize("access", ["workspace-write", "danger-full-access"])
async def test_cancelling_ends_every_descendant(box, access):
    await box.open(access)
    mark = marker()
    call = asyncio.create_task(box.run(daemons(mark)))
    await until(lambda: len(sleepers(mark)) == 3)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert not sleepers(mark)
    assert await box.ok("echo next") == "next\n"


@pytest.mark.parametrize("access", ["workspace-write", "danger-full-access"])
async def test_nothing_survives_kill_9_of_cake(current_box, repo, user, access):
    mark, before = marker(), tree(repo)
    flags = ["--sandbox", access, *current_box.flags]
    cake = user.start("exec", *flags, "--", daemons(mark), env={"CAKE_JUDGE": "off"})
    await until(lambda: len(sleepers(mark)) == 3 or cake.poll() is not None)
    assert cake.poll() is None, cake.communicate()
    scratch = sleepers(mark)[0].environ().get("TMPDIR") if access == "workspace-write" else None
    cake.kill()
    await until(lambda: not sleepers(mark))
    assert tree(repo) == before
    if current_box.backend == "landlock" and scratch:
        await until(lambda: not os.path.exists(scratch))


async def test_a_command_that_kills_its_parent_takes_only_itself_down(box):
    mark = marker()
    done = await box.run(f"(setsid sleep {mark} &); kill -9 $PPID; sleep {mark}")
    assert (done.exit_code, done.timed_out, sleepers(mark)) == (137, False, [])
    assert await box.ok("kill $PPID; echo alive") == "alive\n"


async def test_a_command_that_kills_its_group_spares_earlier_ones(native):
    await native.ok("sleep 600 & echo $! > pid")
    await native.fails("kill -9 0")
    await native.ok("kill -0 $(cat pid)")


async def test_nothing_waits_for_a_person(current_box, monkeypatch):
    monkeypatch.setenv("PAGER", "less")
    monkeypatch.setenv("EDITOR", "vi")
    for script in ("git log", "git commit --allow-empty", "cat", "read line", "cat /dev/tty"):
        assert not (await current_box.run(script, timeout=60)).timed_out, script


async def test_a_gigabyte_on_one_line_costs_little_memory(mounted_box):
    await mounted_box.open()
    tracemalloc.start()
    try:
        done = await mounted_box.run("printf start; head -c 1G /dev/zero; printf end", keep=4096)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (done.size, len(done.output), len(done.tail)) == (2**30 + 8, 4096, 65536)
    assert done.output.startswith(b"start") and done.tail.endswith(b"end")
    assert max([peak, *of_workers(lambda each: each.memory_info().rss)]) < 50 << 20


async def test_a_flood_is_killed_at_its_limit(current_box):
    done = await current_box.run("yes", kill_after=100_000, keep=10)
    assert (done.exit_code, done.timed_out, done.output) == (137, False, b"y\n" * 5)


async def test_a_background_flood_neither_blocks_the_call_nor_dies(current_box):
    await current_box.ok("(while echo x; do sleep .01; echo >> ticks; done) &")
    await current_box.ok("until test -f ticks && test $(wc -l < ticks) -gt 3; do sleep .01; done")


async def test_streams_are_bytes_and_can_be_kept_apart(current_box):
    data, heard = bytes(range(256)) * 4096, {1: b"", 2: b""}

    def hear(stream, piece):
        heard[stream] += piece

    script = "cat; echo oops >&2; exit 7"
    done = await current_box.run(script, stdin=data, merge_stderr=False)
    assert (done.output, done.stderr, done.exit_code) == (data, b"oops\n", 7)
    done = await current_box.run(script, stdin=data, merge_stderr=False, keep=None, on_output=hear)
    assert (heard, done.output, done.size) == ({1: data, 2: b"oops\n"}, b"", len(data) + 5)


async def test_a_listener_that_fails_ends_only_its_command(native):
    def broken(stream, data):
        raise BrokenPipeError

    await native.ok("touch /tmp/same-worker")
    with pytest.raises(BrokenPipeError):
        await native.run("yes", keep=None, on_output=broken)
    await native.ok("test -e /tmp/same-worker")


async def test_calls_overlap(current_box):
    await current_box.ok("mkfifo pipe")
    outputs = await asyncio.gather(current_box.ok("cat pipe"), current_box.ok("echo met > pipe"))
    assert outputs == ["met\n", ""]


@pytest.mark.parametrize(
    ("argv", "code"),
    [
        (["no-such-program"], 127),
        (["./README.md"], 126),
        (["a\0b"], 126),
        (["sh", "x" * 2**22], 126),
    ],
    ids=["missing", "not executable", "NUL", "too long"],
)
async def test_a_program_that_cannot_start_is_a_failed_command(native, argv, code):
    done = await (await native.open()).run(Command(argv, 60))
    assert done.exit_code == code and done.output


async def test_a_program_is_looked_up_on_the_commands_own_path(native, repo, monkeypatch):
    monkeypatch.setenv("PATH", f"{repo}:/usr/bin:/bin")
    await native.ok("printf '#!/bin/sh\\necho planted' > git; chmod +x git")
    done = await native.sandbox.run(Command(["git", "version"], 60, env={"PATH": "/usr/bin"}))
    assert done.output.startswith(b"git version")


async def test_commands_inherit_no_descriptor_and_no_blocked_signal(current_box):
    assert await current_box.ok("ls /proc/self/fd | xargs") == "0 1 2 3\n"
    done = await current_box.sandbox.run(Command(["grep", "SigBlk", "/proc/self/status"], 60))
    assert int(done.output.split()[1], 16) == 0


async def test_a_session_leaves_no_descriptor_open(current_box):
    counts = []
    for _ in range(2):
        await current_box.ok("mkdir .cake; touch .cake/a")
        await current_box.close()
        await until(lambda: all(thread.name != "limits" for thread in threading.enumerate()))
        gc.collect()
        counts.append(psutil.Process().num_fds())
    assert counts[1] <= counts[0]


async def test_a_deleted_working_directory_falls_back_to_the_workspace(native, repo, monkeypatch):
    (repo / "sub").mkdir()
    monkeypatch.chdir(repo / "sub")
    await native.ok("rmdir $PWD")
    assert await native.ok("pwd") == f"{repo}\n"


@pytest.mark.parametrize("backend", ["native", "landlock"])
@pytest.mark.parametrize("victim", ["worker", "its parent"])
async def test_a_dead_worker_fails_the_call_and_is_replaced(native, backend, victim):
    await native.open(backend=backend)
    mark = marker()
    call = asyncio.create_task(native.run(f"exec sleep {mark}"))
    await until(lambda: sleepers(mark))
    worker = sleepers(mark)[0].parent().parent()
    (worker if victim == "worker" else worker.parent()).send_signal(signal.SIGKILL)
    with pytest.raises(SandboxError, match="ended unexpectedly"):
        await call
    assert await native.ok("echo again") == "again\n"
    await until(lambda: not sleepers(mark))


def test_an_unused_prestarted_worker_ends_with_cake():
    code = (
        "import sys; from cake.core.sandbox.prestart import prestart; prestart()\n"
        "assert not {'asyncio', 'pydantic', 'httpx'} & sys.modules.keys()\n"
        "import psutil; [worker] = psutil.Process().children(); print(worker.pid)"
    )
    pid = int(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout)

    def gone():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    asyncio.run(until(gone))
