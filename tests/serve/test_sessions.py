import asyncio
import gc
import json
from contextlib import aclosing

import psutil
import pytest

from cake.agent import events
from cake.agent.handle import Handle
from cake.client import RemoteSession, ServerError
from tests.serve.helpers import Held, obey_prompts, run, serving, take_until, tasks_done
from tests.support.model import bash, block
from tests.support.waiting import until


async def refusal(call):
    with pytest.raises(ServerError) as caught:
        await call
    return caught.value.status, str(caught.value)


def test_a_remote_session_has_every_method_of_a_handle():
    assert {name for name in vars(Handle) if name[0] != "_"} <= set(vars(RemoteSession))


async def test_work_is_staged_then_reviewed_applied_and_undone(repo, model):
    model.script(bash("echo one > a.txt; echo two > 'b c.txt'; echo 3 > d.txt"), "Wrote them.")
    async with serving() as server:
        session = await server.client.create()
        await session.send("Write.")
        assert (await tasks_done(session))[-1].result == "Wrote them."
        assert not (repo / "a.txt").exists()
        assert (await session.status()).pending_changes == 3
        assert (await session.changes())["state"] == "staged"
        assert "+one" in await session.patch()
        assert "+one" not in await session.patch(["b c.txt"])
        whole = await server.http.get(f"/v1/sessions/{session.id[:8]}/patch")
        assert whole.text == await session.patch()
        await session.revise("discard", ["d.txt"])
        assert "2 added" in (await session.revise("apply"))[0]
        assert sorted(path.name for path in repo.glob("*.txt")) == ["a.txt", "b c.txt"]
        await session.revise("undo")
        assert not list(repo.glob("*.txt"))
        assert (await refusal(session.revise("apply")))[0] == 409


async def test_a_busy_session_refuses_to_close_and_can_be_interrupted(repo, model):
    model.script(held := Held())
    async with serving() as server:
        session = await server.client.create()
        await session.send("Think.")
        await until(held.reached.is_set)
        assert (await server.http.post(f"/v1/sessions/{session.id}/close")).status_code == 409
        await session.interrupt()
        assert (await tasks_done(session))[-1].subtype == "interrupted"
        await session.send("Again.")
        assert (await tasks_done(session, 2))[-1].subtype == "success"


async def test_a_question_is_answered_remembered_and_revoked(repo, model):
    model.judge = lambda asked: block()
    model.script(bash("echo ran"))
    async with serving() as server:
        session = await server.client.create()
        await session.send("Go.")
        async with aclosing(session.stream()) as stream:
            _, question = (await take_until(stream, events.Question))[-1]
            assert (await refusal(session.answer("other", "once")))[0] == 409
            await session.answer(question.question_id, "session")
            await take_until(stream)
        assert model.results[0].startswith("ran")
        assert len((await session.status()).rules) == 1
        await session.revoke(0)
        assert (await session.status()).rules == []
        assert (await refusal(session.revoke(0)))[0] == 409


async def test_a_question_that_nobody_answers_is_a_denial(repo, model):
    model.judge = lambda asked: block()
    model.script(bash("touch ran"))
    async with serving(patience=0.05) as server:
        session = await server.client.create()
        await session.send("Go.")
        heard = await tasks_done(session)
        assert [e.decision for e in heard if isinstance(e, events.Answered)] == ["deny"]
        assert await session.patch() == ""


async def test_a_fork_has_the_history_the_staged_changes_and_the_terms(repo, model):
    obey_prompts(model)
    async with serving() as server:
        parent = await server.client.create(network="none")
        await parent.send(run("echo parent > a.txt"))
        await tasks_done(parent)
        child = await parent.fork()
        await child.send(run("echo child >> a.txt"))
        await tasks_done(child, 2)
        assert "+parent\n+child" in await child.patch()
        assert "child" not in await parent.patch()
        assert (await child.status()).walls["network"] == "none"
        parents = {info.session_id: info.parent_id for info in await server.client.sessions()}
        assert parents == {parent.id: None, child.id: parent.id}


async def test_switching_ends_the_events_and_frees_the_session_left(repo, model):
    async with serving() as server:
        session = await server.client.create()
        first = session.id
        await session.send("Hello.")
        async with aclosing(session.stream()) as stream:
            await take_until(stream)
            await session.switch()
            assert [event async for event in stream] == []
        assert [pooled.id for pooled in server.pool.open] == [session.id] != [first]
        await session.switch(resume=first[:8])
        assert [info.session_id for info in await session.sessions()] == [first]
        await session.switch(fork=first)
        assert session.id != first
        assert (await tasks_done(session))[-1].result == "Done."


@pytest.mark.parametrize(
    "asked", [{"mode": "bind"}, {"network": "host"}, {"access": "danger-full-access"}]
)
async def test_a_client_cannot_ask_for_more_than_the_server_has(repo, model, asked):
    async with serving() as server:
        status, message = await refusal(server.client.create(**asked))
        assert status == 403
        assert "cake serve --sandbox" in message
        assert await server.client.sessions() == []


async def test_terms_outlast_a_restart_and_shrink_with_the_server(repo, model, user):
    [scripted] = user.settings["models"]
    user.configure(models=[scripted, scripted | {"name": "other"}])
    async with serving(sandbox_mode="bind", sandbox_network="host") as server:
        tight = await server.client.create(access="read-only", network="none")
        wide = await server.client.create()
        await wide.use_model("other")
        assert (await wide.status()).walls["network"] == "host"
        assert (await refusal(wide.use_model("nope")))[0] == 400
    async with serving() as server:
        walls = (await (await server.client.resume(tight.id)).status()).walls
        assert (walls["access"], walls["network"]) == ("read-only", "none")
        status = await (await server.client.resume(wide.id)).status()
        assert (status.walls["mode"], status.walls["network"]) == ("overlay", "judged")
        assert status.model == "other"


async def test_direct_writers_take_turns_so_that_each_undo_is_its_own(repo, model):
    model.script(bash("touch first"), held := Held(), bash("touch staged"), "Done.")
    async with serving(sandbox_mode="bind") as server:
        first, second = await server.client.create(), await server.client.create()
        staged = await server.client.create(mode="overlay")
        await first.send("One.")
        await until(held.reached.is_set)
        status, message = await refusal(second.send("Two."))
        assert (status, first.id[:8] in message) == (409, True)
        await staged.send("Beside it.")
        await tasks_done(staged)
        assert (await refusal(staged.revise("apply")))[0] == 409
        held.release.set()
        await tasks_done(first)
        model.script(bash("touch second"))
        await second.send("Two.")
        await tasks_done(second)
        await staged.revise("apply")
        await first.revise("undo")
    assert {path.name for path in repo.iterdir()} == {".git", "README.md", "second", "staged"}


async def test_an_idle_session_gives_up_its_sandbox_and_comes_back(repo, model):
    obey_prompts(model)
    before = set(psutil.Process().children())
    async with serving(idle=0.1) as server:
        session = await server.client.create()
        await until(lambda: not server.pool.open)
        async with aclosing(session.stream()) as stream:
            await session.send(run("sleep 0.4; echo kept > a.txt"))
            assert (await take_until(stream))[-1][1].subtype == "success"
            await until(lambda: not server.pool.open and set(psutil.Process().children()) <= before)
            gc.collect()
            await session.send(run("cat a.txt"))
            heard = [event for _, event in await take_until(stream)]
        assert model.results[-1].startswith("kept")
        assert [e.subject for e in heard if isinstance(e, events.ToolStarted)] == ["cat a.txt"]


async def test_a_full_server_closes_an_idle_session_or_refuses(repo, model):
    model.script(*(held := [Held(), Held()]))
    async with serving(max_sessions=2) as server:
        sessions = [await server.client.create() for _ in range(3)]
        assert {pooled.id for pooled in server.pool.open} == {sessions[1].id, sessions[2].id}
        for session, reply in zip(sessions, held, strict=False):
            await session.send("Think.")
            await until(reply.reached.is_set)
        assert (await refusal(server.client.create()))[0] == 503


async def test_another_project_s_session_is_not_served(repo, model, user, monkeypatch):
    monkeypatch.chdir(user.make_repo("other"))
    async with serving() as server:
        foreign = await server.client.create()
    monkeypatch.chdir(repo)
    async with serving() as server:
        for path in ("", "/events", "/diff"):
            assert (await server.http.get(f"/v1/sessions/{foreign.id}{path}")).status_code == 404


@pytest.mark.timeout(600)
async def test_50_sessions_of_20_commands_each_get_exactly_their_own_events(repo, model):
    obey_prompts(model)

    async def work(number):
        session = await server.client.create()
        commands = [f"echo {number}-{step} | tee -a log.txt" for step in range(20)]
        await session.send("Hello.")
        async with aclosing(session.stream()) as stream:
            last, _ = (await take_until(stream))[-1]
            await everyone.wait()
            await session.send(run(*commands))
            taken = await take_until(stream, events.ToolFinished)
        # The connection breaks in mid-task, and the reader comes back.
        async with aclosing(session.stream(taken[-1][0])) as stream:
            taken += await take_until(stream)
        assert len({last, *(event_id for event_id, _ in taken)}) == len(taken) + 1
        for kind, field, expected in (
            (events.Verdict, lambda e: e.command, commands),
            (events.ToolStarted, lambda e: e.subject, commands),
            (events.ToolFinished, lambda e: e.subject, commands),
            (events.Called, lambda e: json.loads(e.arguments)["command"], commands),
            (events.Returned, lambda e: f"echo {e.output.split()[0]} | tee -a log.txt", commands),
            (events.TaskComplete, lambda e: (e.session_id, e.subtype), [(session.id, "success")]),
        ):
            assert [field(event) for _, event in taken if isinstance(event, kind)] == expected
        added = [line for line in (await session.patch()).splitlines() if line[:2] != "++"]
        assert added[-20:] == [f"+{number}-{step}" for step in range(20)]

    everyone = asyncio.Barrier(50)
    async with serving() as server, asyncio.TaskGroup() as group:
        for number in range(50):
            group.create_task(work(number))
