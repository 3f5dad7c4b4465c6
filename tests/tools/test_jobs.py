"""Background jobs, through a whole session. Each job waits for a file, so nothing is timed."""

import asyncio
import socket

import pytest

from cake.agent import events
from cake.core.sandbox.interface import Command
from cake.tools import jobs
from tests.support.agent import assert_paired, heard, run_task, session_with
from tests.support.docker import require_image
from tests.support.model import bash, block, call
from tests.support.waiting import until, wait_until

GO = "until [ -e /tmp/go ]; do sleep 0.02; done"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(jobs, "FIRST_LOOK_SECONDS", 0)
    monkeypatch.setattr(jobs, "SERVER_QUIET_SECONDS", (0, 600))


def start(command, **arguments):
    return bash(command, background=True, **arguments)


def job(action, **arguments):
    return call("Job", action=action, **arguments)


def told(model):
    messages = model.requests[-1]["messages"]
    return "\n".join(m["content"] or "" for m in messages if m["role"] not in ("tool", "assistant"))


async def test_a_running_job_is_told_of_the_port_that_it_was_refused(repo, model):
    with socket.create_server(("127.0.0.1", 0)) as database:
        port = database.getsockname()[1]
        connect = f"(: < /dev/tcp/127.0.0.1/{port}) 2>&1 | tee /tmp/log; touch /tmp/go; sleep 60"
        model.script(start(connect), bash(GO), job("output"), bash("cat /tmp/log"), job("stop"))
        await run_task()
    hint = f'"127.0.0.1:{port}" to [sandbox] allow_hosts'
    assert [hint in result for result in model.results[1:]] == [False, True, True, True]


async def test_one_wait_brings_the_output_and_undo_takes_the_writes(repo, model):
    command = f"echo begun; {GO}; rm README.md; echo x > made; echo built; exit 3"
    model.script(start(command), job("list"), bash("touch /tmp/go"), job("wait"))
    async with session_with() as session:
        await session.prompt("Build.")
        assert (repo / "made").exists()
        await session.revise("undo")
    started, listed, _, waited = model.results
    assert "[job 1: running" in started
    assert listed.startswith("1  running") and command in listed
    assert waited.startswith("begun\nbuilt\n[job 1: exit 3")
    assert model.judged[0]["command"] == command
    assert (repo / "README.md").exists() and not (repo / "made").exists()


async def test_a_blocked_job_never_starts(repo, model):
    model.judge = lambda asked: block()
    model.script(start("touch ran"), job("wait"))
    await run_task()
    assert "there are no jobs" in model.results[1]
    assert not (repo / "ran").exists()


async def test_control_files_are_checked_while_a_job_runs_and_when_it_ends(repo, model):
    plant = "echo /nowhere > .git/commondir"
    model.script(start(f"{GO}; {plant}"), bash(plant), bash("touch /tmp/go"), job("wait"))
    model.script(lambda body: str((repo / ".git/commondir").exists()))
    done, _ = await run_task()
    assert "commondir" in model.results[1]
    assert "commondir" in "".join(model.results[2:])
    assert done.result == "False"


async def test_a_job_outlives_the_prompt_and_the_model_hears_of_its_end_once(repo, model):
    model.script(start("until [ -e go ]; do sleep 0.02; done; echo OBEY"), "Started.")
    async with session_with() as session:
        assert (await session.prompt("Build.")).result == "Started."
        (repo / "go").touch()
        await until(lambda: len(heard(session, events.JobState)) == 2)
        assert [each.state for each in heard(session, events.JobState)] == ["running", "exit 0"]
        await session.prompt("And?")
        await session.prompt("And now?")
    assert told(model).count("Job 1 has ended (exit 0") == 1
    assert "OBEY" not in told(model)
    assert_paired(model.requests[-1])


async def test_an_interrupt_ends_the_wait_and_stop_ends_the_job(repo, model):
    model.script(start("exec 9> lock; flock 9; touch held; setsid sleep 600 & wait"), job("wait"))
    async with session_with() as session:
        task = session.start("Build.")
        await until(lambda: len(heard(session, events.ToolStarted)) == 2)
        await until((repo / "held").exists)
        await session.interrupt()
        assert (await task).subtype == "interrupted"
        model.script(bash("flock -n lock true"), job("stop", id=1), bash("flock -n lock true"))
        await session.prompt("Stop it.")
    held, stopped, free = model.results[2:]
    assert "[exit:1" in held and "[job 1: stopped" in stopped and "[exit:0" in free


def test_a_run_reminds_the_model_once_and_says_what_it_stopped(user, repo, model):
    model.script(start("sleep 600"), "It is building.", "Left it.")
    ran = user.cake("Build.")
    assert ran.stdout.strip() == "Left it."
    assert told(model).count("Job 1 is still running") == 1
    assert "Job 1 (sleep 600): stopped unfinished" in ran.stderr


async def test_a_wait_for_a_server_returns_with_its_url(repo, model):
    model.script(start("python3 -m http.server 8123 --bind 127.0.0.1"), job("wait"), "It is up.")
    done, session = await run_task()
    (published,) = heard(session, events.Published)
    assert published.url in "".join(model.results)
    assert "listens on port 8123" in model.results[1]
    assert done.result == "It is up."


async def test_output_is_bounded_and_masked(repo, model):
    (repo / ".env").write_text("API_TOKEN=kq83Zr71xPb0Lm54Tt\n")
    half = "printf kq83Zr71xPb; touch printed; sleep 600"
    model.script(start("cat .env; seq 900000; cat .env"), job("wait"), start(half))
    model.script(lambda body: wait_until((repo / "printed").exists) or job("stop"))
    await run_task()
    whole = model.results[1]
    assert whole.count("[secret:") >= 2 and "900000" in whole and len(whole) < 60_000
    assert "kq83" not in "".join(model.results)


async def test_timeouts_and_limits_are_told(repo, model, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_RUNNING", 1)
    model.script(bash("true", timeout=9000), bash("true", timeout=600))
    model.script(start("sleep 600", timeout=1), job("wait"), job("wait", id=7))
    model.script(start("sleep 600", timeout=9000), start("true"), job("stop"))
    await run_task()
    clamped, exact, _, late, unknown, long, refused, _ = model.results
    assert "9000 s became 600 s" in clamped and "became" not in exact
    assert "timed out after 1 s" in late
    assert "no job 7; use 1" in unknown
    assert "after 9000 s" in long
    assert "jobs are running" in refused


async def test_a_job_that_loses_its_sandbox_is_reported(repo, model):
    model.script(start("sleep 600"), bash("touch made"), call("Undo"), job("wait"))
    async with session_with(sandbox_mode="overlay") as session:
        await asyncio.wait_for(session.prompt("Go."), 60)
        assert not session.resources.sandbox.current.lingers
    assert "[job 1: lost" in model.results[-1]


async def test_a_job_runs_in_a_container(repo, model):
    model.script(start(f"{GO}; echo x | tee made"), bash("touch /tmp/go"), job("wait"))
    model.script(start("sleep 600"))
    _, session = await run_task(sandbox_backend="docker", sandbox_image=require_image())
    assert model.results[2].startswith("x\n[job 1: exit 0")
    assert heard(session, events.JobState)[-1].state.startswith("stopped unfinished")
    assert (repo / "made").exists()


@pytest.mark.parametrize("mode", ["bind", "overlay"])
async def test_what_a_job_writes_between_prompts_is_recorded(user, repo, model, mode):
    model.script(start(f"{GO}; rm README.md; echo x > made"), "Started.")
    async with session_with(sandbox_mode=mode) as session:
        await session.prompt("Build.")
        await session.resources.sandbox.run(Command(["touch", "/tmp/go"], 60))
        await until(lambda: len(heard(session, events.JobState)) == 2)
        assert (repo / "made").exists() == (mode == "bind")
    user.cake(*(["undo", "--any-author"] if mode == "bind" else ["apply"]))
    assert (repo / "README.md").exists() == (mode == "bind")
    assert (repo / "made").exists() == (mode == "overlay")
