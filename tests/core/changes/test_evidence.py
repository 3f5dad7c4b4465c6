"""A write is the command's only for a reason. Without one it is named, and `Undo` spares it."""

import asyncio
import subprocess
import sys
import threading

import pytest

from cake import api
from cake.core.changes import evidence, observer
from cake.core.changes.authorship import Authorship
from cake.core.changes.observer import Observer
from tests.core.changes.test_authors import authors
from tests.core.changes.test_beside import BUSY, IDLE, MOMENTS, counts, moments, pause  # noqa: F401
from tests.core.gate.test_gate_hooks import install, run_task
from tests.support.waiting import wait_until

LOGS = "touch started; until [[ -e stop ]]; do echo $RANDOM > log; sleep .01; done"
BUILDS = "mkdir o; touch started; until [[ -e stop ]]; do echo x > o/$((++n)).o; sleep .01; done"


def wait_for_samples(count):
    MOMENTS.clear()
    wait_until(lambda: len([moment for moment in MOMENTS if moment.usage]) >= count)


async def beside(rig, command, users):
    def work():
        try:
            wait_until((rig.root / "started").exists)
            began = MOMENTS[-1].time
            wait_until(lambda: MOMENTS[-1].time > began + evidence.ROUTINE_NS)
            wait_for_samples(4)
            rig.sh(users)
            wait_for_samples(3)
        finally:
            rig.sh("touch stop")

    async with api.open_workspace() as workspace:
        rig.session = workspace.session_id
        await asyncio.gather(workspace.run(command), asyncio.to_thread(work))
    return authors(rig)


@pytest.mark.parametrize("command", [BUSY, LOGS, BUILDS])
async def test_nothing_of_the_users_passes_for_a_busy_commands(rig, model, command):
    rig.sh("mkdir d; echo old | tee gone moved emptied shared d/{1..20}")
    users = "rm -r gone d; mv moved there; : > emptied; echo mine >> shared; echo 1 > new"
    found = await beside(rig, f"echo run >> shared; {command}", users)
    for name in ("gone", "d/7", "moved", "there", "emptied"):
        assert found[name] == {"uncertain"}, name
    assert "run" not in found["new"] and found["shared"] > {"run"}
    assert all("run" in by for name, by in found.items() if name.startswith(("log", "o/1.")))


async def test_a_rename_to_a_name_like_the_commands_own_is_uncertain(rig, model):
    rig.sh("echo old > moved")
    found = await beside(rig, BUILDS, "mv moved o/mine.o")
    assert found["moved"] == found["o/mine.o"] == {"uncertain"}


async def test_a_save_that_is_larger_than_all_that_a_command_wrote_stays(rig, model):
    found = await beside(rig, LOGS, "seq 9999 > saved")
    assert "run" not in found["saved"]
    assert "other" in found["saved"] or not counts(rig)


@pytest.mark.parametrize(
    "command",
    [
        "sed -i s/1/2/ lib/*.py; rm -r build",
        "sh tidy.sh",
        "mkdir out; for n in {1..30}; do echo $n > out/$n; sleep .01; done",
        "echo 1 > debug.tmp; echo 1 > package-lock.json",
        "git checkout -q HEAD~",
        "git branch base; git branch -qu base; sleep .3",
        "exec > slow; for n in {1..99999}; do :; done; echo 1",
    ],
)
async def test_an_ordinary_command_stays_certain_however_late_it_writes(rig, model, command):
    rig.sh("mkdir lib build; echo 1 | tee lib/{1..20}.py build/out; echo '*.tmp' > .gitignore")
    rig.sh("echo 'rm lib/1.py; mv lib/2.py lib/two.py; : > lib/3.py' > tidy.sh")
    rig.sh("git add .; git commit -qm base")
    async with api.open_workspace() as workspace:
        rig.session = workspace.session_id
        await workspace.run(f"for n in {{1..99999}}; do :; done; {command}")
    assert set().union(*authors(rig).values()) == {"run"}


async def test_a_file_that_is_read_before_its_first_write_stays_the_commands(
    rig, model, monkeypatch
):
    attribute = Authorship.attribute

    def attribute_once_it_is_filled(self, known, batch, usage):
        if any(change.path.endswith("/result") for change, _ in batch):
            rig.sh("touch fill")
            wait_until((rig.root / "closed").exists)
        return attribute(self, known, batch, usage)

    monkeypatch.setattr(Authorship, "attribute", attribute_once_it_is_filled)
    monkeypatch.setattr(observer, "SAVE_NS", 10**12)
    waits = "until [[ -e {} ]]; do :; done".format
    command = f"touch started; {waits('open')}; {{ {waits('fill')}; echo 1; }} > result; : > closed"
    found = await beside(rig, f"{command}; {waits('stop')}", f"touch open; {waits('closed')}")
    assert found["result"] == {"run"}


async def test_two_sessions_that_write_at_once_do_not_take_each_others_work(rig, model):
    async def session(own, other):
        script = (
            f"touch {own}-up; until [[ -e {other}-up ]]; do sleep .01; done;"
            f"for n in {{1..15}}; do echo $n > {own}-$n; sleep .01; done;"
            f"touch {own}-done; until [[ -e {other}-done ]]; do sleep .01; done"
        )
        async with api.open_workspace() as workspace:
            await workspace.run(script)
            return workspace.session_id

    sessions = await asyncio.gather(session("a", "b"), session("b", "a"))
    for rig.session, own in zip(sessions, "ab", strict=True):
        for name, by in authors(rig).items():
            assert ("other" if name.startswith(own) else "run") not in by, name


async def test_what_another_session_does_without_writing_a_page_is_not_taken(rig, model):
    rig.sh("echo old | tee gone moved")
    waits = "touch started; until [[ -e made && ! -e gone && -e there ]]; do sleep .01; done"

    async def other(workspace):
        await asyncio.to_thread(wait_until, (rig.root / "started").exists)
        await workspace.run("touch made; rm gone; mv moved there")

    async with api.open_workspace() as first, api.open_workspace() as second:
        rig.session = first.session_id
        await asyncio.gather(first.run(waits), other(second))
    found = authors(rig)
    assert not [name for name in ("made", "gone", "moved", "there") if "run" in found[name]]


async def test_a_save_stays_while_the_recorder_is_behind_after_a_burst(rig, model, monkeypatch):
    saved, look = threading.Event(), Observer.look
    monkeypatch.setattr(Observer, "look", lambda *all_: saved.wait(20) and look(*all_))
    rig.sh("mkfifo gate; touch gone")

    def work():
        try:
            wait_until((rig.root / "started").exists)
            pause()
            rig.sh("echo mine > mine; rm gone")
            wait_for_samples(2)
        finally:
            rig.sh("echo > gate")
            saved.set()

    saved.set()
    async with api.open_workspace() as workspace:
        rig.session = workspace.session_id
        await workspace.run("true")
        saved.clear()
        await asyncio.gather(workspace.run(f"{IDLE}; echo run > run"), asyncio.to_thread(work))
    found = authors(rig)
    assert (found["mine"], found["gone"], found["run"]) == ({"other"}, {"other"}, {"run"})


async def test_a_log_that_is_written_just_as_a_command_starts_is_not_its_own(rig, model):
    script = "import os, time\nwhile True: os.write(1, b'line'); time.sleep(0.002)"
    with (
        (rig.root / "log").open("w") as log,
        subprocess.Popen([sys.executable, "-c", script], stdout=log) as program,
    ):
        try:
            wait_until(lambda: rig.read("log"))
            async with api.open_workspace() as workspace:
                rig.session = workspace.session_id
                await workspace.run("sleep .05; touch run")
        finally:
            program.kill()
    assert authors(rig)["log"] == {"other"}


@pytest.mark.parametrize("event", ["ErrorOccurred", "SessionEnd"])
async def test_a_closing_hook_waits_for_the_copy_of_a_dependency(rig, user, model, event):
    rig.sh("mkdir node_modules; touch package.json; echo patched > node_modules/f")
    install(user, **{event: "echo broken > node_modules/f"})
    model.script(400)
    await run_task()
    assert rig.read("node_modules/f") == "broken\n"
    rig.review.undo()
    assert rig.read("node_modules/f") == "patched\n"
