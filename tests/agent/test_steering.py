"""Messages during a task, plan mode and the user's own commands, below the terminal."""

import asyncio
import json
import subprocess

import pytest

from cake.agent import events
from cake.errors import CakeError
from tests.extensions.helpers import hooks_json, write
from tests.serve.helpers import Held, serving, tasks_done
from tests.support.agent import assert_paired, heard, session_with
from tests.support.model import bash, call
from tests.support.user import CAKE
from tests.support.waiting import until


def told(model):
    return json.dumps(model.requests[-1]["messages"])


async def test_a_message_joins_the_next_request_after_its_hooks(repo, model, user):
    hook = "grep -q forbidden && exit 2; exit 0"
    write(user.config / "hooks.json", hooks_json(hook, event="UserPromptSubmit"))
    model.script(held := Held(bash("echo whole > a")), bash("echo 2 > b"), "Over.")
    async with session_with() as session:
        task = session.start("Begin.")
        await until(held.reached.is_set)
        for text in ("forbidden words", "Use tabs."):
            await session.send(text)
        held.release.set()
        assert (await task).result == "Over."
        assert (repo / "a").read_text() == "whole\n"
        assert model.requests[1]["messages"][-1] == {"role": "user", "content": "Use tabs."}
        assert_paired(model.requests[1])
        assert "forbidden" not in told(model)
        assert [event.content for event in heard(session, events.Unsent)] == ["forbidden words"]
    async with session_with(resume=session.id) as session:
        moments = await session.moments()
        assert [moment.is_prompt for moment in moments] == [True, False, False]
        await session.rewind(moments[-1].id, files=True, conversation=True)
        await session.prompt("Again.")
        assert ("Use tabs." in told(model), "echo 2" in told(model)) == (True, False)


async def test_a_message_ends_the_wait_for_a_job_but_not_the_job(repo, model):
    model.script(bash("sleep 60", background=True), call("Job", action="wait"), "Over.")
    async with session_with() as session:
        task = session.start("Build.")
        await until(lambda: any(call.name == "Job" for call in heard(session, events.ToolStarted)))
        await session.send("How far is it?")
        await task
        assert model.requests[-1]["messages"][-1]["content"] == "How far is it?"
        assert session.resources.sandbox.jobs.running


async def test_a_late_message_to_the_server_starts_the_next_task(repo, model):
    model.script(held := Held("First."), "Second.")
    async with serving() as server:
        session = await server.client.create()
        await session.send("Begin.")
        await until(held.reached.is_set)
        await session.send("!touch ran")
        await session.send("And this.")
        held.release.set()
        ends = [e for e in await tasks_done(session, 2) if isinstance(e, events.TaskComplete)]
        assert [done.result for done in ends] == ["First.", "Second."]
    assert told(model).index("!touch ran") < told(model).index("And this.")
    assert not (repo / "ran").exists()


@pytest.mark.parametrize("mode", ["bind", "overlay"])
async def test_plan_mode_is_read_only_until_the_user_ends_it(repo, model, mode):
    writing = bash("echo 1 > a"), call("Write", path="b", content="2")
    model.script(list(writing), "A plan.", bash("echo 1 > a"), "Did it.")
    async with session_with(sandbox_mode=mode) as session:
        await session.set_plan_mode(True)
        await session.prompt("Plan.")
        assert "ead-only" in model.results[0]
        assert "no tool is called 'Write'" in model.results[1]
        assert not {"a", "b"} & {path.name for path in repo.iterdir()}
        await session.set_plan_mode(False)
        await session.prompt("Go.")
        assert "A plan." in told(model)
        assert "+1" in await session.patch()
        if mode == "overlay":
            with pytest.raises(CakeError, match="staged changes"):
                await session.set_plan_mode(True)
            assert (await session.status()).pending_changes == 1


async def test_plan_mode_outlives_the_closing_of_a_served_session(repo, model):
    async with serving() as server:
        session = await server.client.create()
        await session.set_plan_mode(True)
        await session.send("Plan.")
        await tasks_done(session)
        await server.http.post(f"/v1/sessions/{session.id}/close")
        status = await session.status()
        assert (status.planning, status.walls["access"]) == (True, "read-only")


@pytest.mark.parametrize("place", ["", "--worktree side"])
def test_a_plan_without_a_terminal_says_how_to_go_on(repo, model, place):
    def cake(line):
        return subprocess.run(line, shell=True, input="", capture_output=True, text=True)

    model.script(bash("touch early"), "The plan.", bash("touch late"), "Did it.")
    planned = cake(f"{CAKE} {place} --plan '!touch argument'")
    assert (planned.returncode, planned.stdout) == (0, "The plan.\n")
    advice = planned.stderr.split("To carry it out: cake ")[1].splitlines()[0]
    assert cake(f"{CAKE} {advice}").stdout == "Did it.\n"
    root = repo.with_name(f"{repo.name}.worktrees") / "side" if place else repo
    assert {"early", "argument", "late"} & {path.name for path in root.iterdir()} == {"late"}


async def test_the_model_sees_the_users_command_masked_and_bounded(repo, model, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "made-up-9f8e7d6c5b4a")
    (repo / ".env").write_text("DB_PASSWORD=decoy-Zq81xLm4Tt7\n")
    async with session_with() as session:
        command = "cat .env; echo $DEPLOY_TOKEN >&2; seq 200000; exit 3"
        assert await session.run_as_user(command, lambda data: None) == 3
        await session.prompt("Look.")
    assert not any(value in told(model) for value in ("Zq81xLm4Tt7", "9f8e7d6c5b4a"))
    assert all(part in told(model) for part in ("[secret:", "[key]", "200000", "[exit:3]"))
    assert len(told(model)) < 50_000
    assert model.judged == []


async def test_the_users_command_meets_no_planted_file_and_undo_leaves_its_work(repo, model):
    plant = "until [ -e go ]; do sleep 0.02; done; echo ../x > .git/commondir; touch planted"
    model.script(bash(f"echo 1 > theirs; ({plant}; sleep 60) >/dev/null 2>&1 &"), "Over.")
    async with session_with() as session:
        await session.prompt("Begin.")
        (repo / "go").touch()
        await until((repo / "planted").exists)
        command = "echo 2 > mine; ! grep -qs x .git/commondir"
        assert await session.run_as_user(command, lambda data: None) == 0
        await session.prompt("Go on.")
        await session.rewind((await session.moments())[0].id, files=True, conversation=False)
    assert ((repo / "mine").exists(), (repo / "theirs").exists()) == (True, False)


async def test_an_interrupt_ends_the_users_command(repo, model):
    async with session_with() as session:
        shown = []
        running = asyncio.create_task(session.run_as_user("echo $((6*7)); sleep 60", shown.append))
        await until(lambda: shown)
        await session.interrupt()
        with pytest.raises(CakeError, match="interrupted"):
            await running
        await session.prompt("Look.")
    assert "42\\n[interrupted]" in told(model)


async def test_a_compaction_keeps_the_task_that_a_message_joined(repo, model):
    task = "Port the parser. " * 40 + "Keep its name."
    model.script(held := Held(bash("seq 2000")), bash("seq 2001"), bash("seq 2002"), "Over.")
    async with session_with() as session:
        running = session.start(task)
        await until(held.reached.is_set)
        await session.send("Use tabs.")
        held.release.set()
        await running
        await session.compact()
    assert f"The current task:\n{task}\n\nUse tabs." in heard(session, events.Compacted)[0].summary
