"""An interrupt ends work that can be ended, and never cuts short what must finish."""

import asyncio
import fcntl
import threading

import pytest

from cake.agent import events
from cake.agent.session import Busy
from cake.core.concurrency import together
from cake.errors import CakeError
from cake.presentation.changes import revise
from tests.support.agent import heard, session_with
from tests.support.model import bash, block, call
from tests.support.waiting import until


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


async def test_an_interrupt_beats_an_approval_in_the_same_moment(repo, model):
    model.judge = lambda asked: block()
    model.script(bash("touch ran"))
    async with session_with(patience=60) as session:
        task = session.start("Go.")
        await until(lambda: session.permissions.open_questions)
        session.permissions.answer(session.permissions.open_questions[0].question_id, "once")
        await session.interrupt()
        assert (await task).subtype == "interrupted"
    assert not (repo / "ran").exists()


async def test_an_interrupt_works_after_a_subagent_has_failed(repo, model, release):
    def damage(body):
        session.permissions.rules = broken
        return [call("Fetch", url=f"http://{name}.test/") for name in "ab"]

    def broken():
        raise CakeError("damaged")

    model.judge = lambda asked: block()
    model.script(call("Agent", task="Look."), damage, lambda body: release.wait(120) and "")
    async with session_with() as session:
        task = session.start("Go.")
        await until(lambda: len(model.requests) == 3)
        await session.interrupt()
        done, _ = await asyncio.wait([task], timeout=60)
        release.set()
    assert done and task.result().subtype == "interrupted"


async def test_a_stalled_compaction_can_be_interrupted(repo, model, release):
    (repo / "page.txt").write_text("some words on a line\n" * 150)
    model.script(*(call("Read", path="page.txt") for _ in range(6)), "Done.")
    model.script(lambda body: release.wait(120) and "")
    async with session_with() as session:
        await session.prompt("Read.")
        compacting = asyncio.create_task(session.compact())
        await until(lambda: len(model.requests) == 8)
        await session.interrupt()
        with pytest.raises(CakeError, match="interrupted"):
            await asyncio.wait_for(compacting, 60)
        assert (await session.prompt("Go on.")).result == "Done."


@pytest.mark.parametrize("closing", [False, True])
async def test_an_apply_runs_to_its_end_with_the_sandbox_down(
    repo, model, release, closing, monkeypatch
):
    begun = threading.Event()

    def slowly(review, **asked):
        begun.set()
        release.wait(60)
        return revise(review, **asked)

    monkeypatch.setattr("cake.agent.revising.revise", slowly)
    model.script(bash("touch staged"))
    async with session_with(sandbox_mode="overlay") as session:
        await session.prompt("Go.")
        applying = asyncio.create_task(session.revise("apply"))
        await until(begun.is_set)
        applying.cancel()
        waiter = asyncio.create_task(session.aclose()) if closing else applying
        done, _ = await asyncio.wait([waiter], timeout=0.3)
        release.set()
        await asyncio.wait([waiter, applying])
        assert not done and (repo / "staged").exists()
        assert "reviewed" in heard(session, events.Said)[-1].content


async def test_a_session_does_one_thing_at_a_time_and_nothing_once_closed(repo, model):
    async with session_with() as session:
        task = session.start("Go.")
        with pytest.raises(Busy):
            session.start("And this.")
        with pytest.raises(Busy):
            await session.revise("undo")
        await task
    with pytest.raises(CakeError, match="closed"):
        session.start("More.")


@pytest.mark.parametrize("name", ["ffffffff", "latest"])
async def test_a_switch_that_is_refused_costs_no_ephemeral_work(repo, model, name):
    model.script(bash("echo kept > draft"), "Done.", bash("cat draft"))
    async with session_with(sandbox_mode="ephemeral") as session:
        await session.prompt("Write.")
        with pytest.raises(CakeError):
            await session.switch(resume=name)
        await session.prompt("Read.")
    assert model.results[-1].startswith("kept")


async def test_a_refused_apply_costs_no_ephemeral_work(repo, model):
    model.script(bash("echo kept > draft"), "Done.", bash("cat draft"))
    async with session_with(sandbox_mode="ephemeral") as session:
        await session.prompt("Write.")
        with pytest.raises(CakeError, match="ephemeral"):
            await session.revise("apply")
        await session.prompt("Read.")
    assert model.results[-1].startswith("kept")


async def test_an_interrupted_command_gets_its_result_and_its_check(repo, model):
    model.script(bash("echo x > .git/commondir; touch started; sleep 600"))
    async with session_with() as session:
        task = session.start("Go.")
        await until((repo / "started").exists)
        await session.interrupt()
        await task
        assert "partly run" in heard(session, events.Returned)[0].output
        assert "commondir" in heard(session, events.Notice)[0].text


async def test_the_last_task_ends_background_jobs_before_it_sums_up(repo, model):
    model.script(bash("exec 9> lock; flock 9; sleep 600 &"))
    async with session_with() as session:
        await session.prompt("Go.", last=True)
        with (repo / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert "exit:0" in model.results[0]


async def test_an_interrupt_is_not_lost_in_a_neighbours_failure():
    async def fail_while_ending():
        try:
            await asyncio.sleep(60)
        finally:
            raise CakeError("failed")

    task = asyncio.create_task(together([fail_while_ending(), asyncio.sleep(60)]))
    for _ in range(3):
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
