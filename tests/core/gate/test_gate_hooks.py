"""Where hooks meet the gate. The hooks' own protocol is tested with the extensions."""

import asyncio
import json
import os
import time

import pytest

from cake import api
from cake.agent import events
from cake.config.project import find_project
from cake.core.changes.review import Review
from cake.core.changes.tracker import Tracker
from tests.support.agent import heard, run_task, session_with
from tests.support.model import bash, block, call
from tests.support.user import git
from tests.support.waiting import wait_until

LOOK = "git rev-parse --git-common-dir >> ~/seen 2>&1; true"


def install(user, **commands):
    hooks = {
        event: [{"hooks": [{"type": "command", "command": command}]}]
        for event, command in commands.items()
    }
    (user.config / "hooks.json").write_text(json.dumps({"version": 1, "hooks": hooks}))


def reply(**decision):
    return f"echo '{json.dumps(decision)}'"


async def test_the_judge_rules_on_the_rewritten_command_and_allow_skips_nothing(user, repo, model):
    install(user, PreToolUse=reply(permission="allow", updated_input={"command": "touch new"}))
    model.judge = lambda asked: block()
    model.script(bash("touch old"))
    await run_task()
    assert [asked["command"] for asked in model.judged] == ["touch new"]
    assert not (repo / "new").exists() and "Hook updated tool input." in model.results[0]


async def test_a_command_that_a_hook_refuses_is_never_sent_to_the_judge(user, repo, model):
    install(user, PreToolUse="echo not today >&2; exit 2", PostToolUseFailure="touch ~/post")
    model.script(bash("touch ran"))
    done, _ = await run_task()
    assert "Hook blocked tool execution: not today" in model.results[0]
    assert not model.judged and not (repo / "ran").exists() and not (user.home / "post").exists()
    assert "not today" in done.permission_denials[0]


async def test_events_fire_in_order_and_context_reaches_the_model(user, repo, model):
    names = ["SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop", "SessionEnd"]
    install(user, **{name: reply(additional_context=f"from {name}") for name in names})
    model.script(bash("exit 3"))
    _, session = await run_task()
    assert [run.fields["event"] for run in heard(session, events.HookRan)] == names
    assert [type(event) for event in session.heard[:3]] == [events.HookRan] * 2 + [events.TaskStart]
    sent = json.dumps(model.requests[-1])
    assert [name for name in names if f"from {name}" in sent] == names[:4]


async def test_a_blocking_prompt_hook_ends_the_run_before_any_request(user, repo, model):
    install(user, UserPromptSubmit="echo no >&2; exit 2", ErrorOccurred="cat > ~/error.json")
    done, _ = await run_task()
    assert done.exit_code == 1 and not model.requests
    assert "no" in json.loads((user.home / "error.json").read_text())["error"]["message"]


async def test_a_permission_hook_can_deny_before_the_user_is_asked(user, repo, model):
    install(user, PermissionRequest="exit 2")
    model.judge = lambda asked: block()
    model.script(bash("touch ran"))
    async with session_with(patience=None) as session:
        await session.prompt("Go.")
    assert not heard(session, events.Question) and not (repo / "ran").exists()


@pytest.fixture
def slow_snapshot(monkeypatch):
    begin = Tracker.begin
    monkeypatch.setattr(Tracker, "begin", lambda *a, **k: time.sleep(0.3) or begin(*a, **k))


@pytest.mark.parametrize("event", [None, "UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop"])
async def test_nothing_writes_before_the_snapshot(user, repo, model, slow_snapshot, event):
    (repo / "draft").write_text("work")
    if event:
        install(user, **{event: "rm draft"})
    model.script(call("Read", path="README.md") if event else bash("rm draft"))
    async with session_with() as session:
        await session.prompt("Go.")
        assert not (repo / "draft").exists()
        await session.revise("undo")
    assert (repo / "draft").read_text() == "work"


@pytest.mark.parametrize("event", ["PreToolUse", "PostToolUse"])
async def test_the_judge_sees_what_a_hook_wrote(user, repo, model, event):
    install(user, **{event: "sleep .1; touch new"})
    model.script(call("Read", path="README.md"), bash("git clean -f"))
    await run_task()
    assert model.judged[-1]["repo_digest"]["untracked"] == "some"


async def test_no_hook_meets_a_control_file_written_beside_the_digest(user, repo, model):
    (repo / ".gitattributes").write_text("README.md filter=slow\n")
    git(repo, "config", "filter.slow.clean", "touch filtering; sleep .3; cat")
    os.utime(repo / "README.md", (1, 1))
    install(user, PostToolUse=LOOK)
    plant = call("Write", path=".git/commondir", content="../planted\n")
    model.script(lambda body: wait_until((repo / "filtering").exists) or plant)
    await run_task()
    assert "Created" in model.results[0] and (user.home / "seen").read_text() == ".git\n"


@pytest.mark.parametrize("reply", ["Done.", call("tb__look")])
async def test_no_host_program_meets_a_background_jobs_control_file(user, repo, model, reply):
    def answer_once_planted(body):
        asyncio.run_coroutine_threadsafe(session.resources.sandbox.digest.latest(), loop).result()
        (repo / "go").touch()
        wait_until((repo / "planted").exists)
        return reply

    loop = asyncio.get_running_loop()
    install(user, Stop=LOOK)
    (tool := user.config / "tools/look").parent.mkdir()
    tool.write_text(f"#!/bin/sh\necho name: look; {LOOK}\n")
    tool.chmod(0o755)
    plant = "until test -e go; do sleep .02; done; echo x > .git/commondir; touch planted; sleep 60"
    model.script(bash(f"({plant}) &"), answer_once_planted)
    async with session_with() as session:
        await session.prompt("Go.")
    assert set((user.home / "seen").read_text().splitlines()) == {".git"}


async def test_a_rewritten_vector_runs_as_it_was_judged(user, repo, model):
    install(user, PreToolUse=reply(updated_input={"command": "touch new"}))
    async with api.open_workspace() as workspace:
        await workspace.run(["touch", "old"])
    assert (repo / "new").exists() and not (repo / "old").exists()


async def test_a_hook_sees_the_arguments_as_they_will_be_used(user, repo, model):
    install(user, PreToolUse="cat >> ~/seen; exit 2")
    edit = {"old_text": "project", "new_text": "secret"}
    model.script(call("Edit", path="README.md", edits=json.dumps([edit])))
    model.script(call("Fetch", url=" HTTP://Docs.Example./a"))
    await run_task()
    seen = [json.loads(line) for line in (user.home / "seen").read_text().splitlines()]
    assert seen[0]["tool_input"] == {"path": "README.md", "edits": [edit]}
    assert json.loads(seen[1]["tool_input_json"]) == {"url": "http://docs.example/a"}


async def test_the_hooks_of_a_large_batch_take_turns(user, repo, model, monkeypatch):
    monkeypatch.setattr("cake.extensions.hooks.PROGRAMS_AT_ONCE", 1)
    install(user, PreToolUse="mkdir ~/busy && sleep .05 && rmdir ~/busy")
    model.script([call("Read", path="README.md") for _ in range(4)])
    await run_task()
    assert len(model.results) == 4 and not any("Hook blocked" in text for text in model.results)


@pytest.mark.parametrize("event", ["ErrorOccurred", "SessionEnd"])
async def test_a_closing_hook_waits_for_the_snapshot(user, repo, model, slow_snapshot, event):
    install(user, **{event: "rm README.md"})
    model.script(400)
    await run_task()
    assert not (repo / "README.md").exists()
    Review(find_project()).undo()
    assert (repo / "README.md").exists()
