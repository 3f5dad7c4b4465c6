"""What cake stores is private, holds no keys, and is found again."""

import asyncio
import json
import stat
import subprocess
import sys

import pytest

from cake.agent import events
from cake.agent.context.conversation import Conversation
from cake.agent.start import open_session
from cake.config.options import Options
from cake.config.project import find_project
from cake.errors import SetupError
from cake.store.log import log_path
from cake.store.sessions import Transcript, find_session, read_records
from tests.support.agent import run_task
from tests.support.model import bash, call
from tests.support.user import API_KEY, git


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_log_is_private_and_holds_no_key(model):
    program = f"from cake.store.log import logged; logged(ValueError('{API_KEY}'))"
    subprocess.run([sys.executable, "-c", program], check=True, umask=0)
    assert "ValueError: [key]" in log_path().read_text()
    assert (mode(log_path()), mode(log_path().parent)) == (0o600, 0o700)


async def test_no_login_stays_in_a_transcript(user, repo, model, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "token-0123456789")
    user.use_model(model, api_key_env="MY_TOKEN")
    git(repo, "remote", "add", "origin", "https://ada:hunter2@git.example/project")
    _, session = await run_task("Use token-0123456789.")
    stored = session.transcript_path.read_text()
    assert "https://git.example/project" in stored and "Use [key]." in stored


async def test_the_git_that_describes_a_session_is_not_the_projects(repo, model, monkeypatch):
    (repo / "bin").mkdir()
    (repo / "bin/git").write_text("#!/bin/sh\n: > ran\n")
    (repo / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", str(repo / "bin"), prepend=":")
    await run_task()
    assert not (repo / "ran").exists()


async def test_a_record_after_a_torn_line_survives(repo, model):
    _, session = await run_task()
    with session.transcript_path.open("a") as file:
        file.write('{"type":"mess')
    transcript = Transcript(session.id)
    transcript.append({"type": "notice"})
    transcript.close()
    assert list(read_records(session.id))[-2:] == [None, {"type": "notice"}]


async def test_a_message_that_holds_no_text_is_skipped(repo, model):
    _, session = await run_task()
    with session.transcript_path.open("a") as file:
        print(json.dumps({"type": "message", "role": "user", "content": 7}), file=file)
    done, resumed = await run_task(resume=session.id)
    assert done.result == "Done." and "1 damaged line" in resumed.said[0]


def test_a_result_without_its_call_is_left_out():
    history = Conversation(lambda _: ())
    history.follow(events.Returned("lost", "output"))
    assert not history.items


async def test_the_latest_session_is_a_task_of_this_project(user, repo, model, monkeypatch):
    model.script(call("Agent", task="Look."))
    _, ours = await run_task()
    for path in user.data.glob("sessions/*"):
        if path != ours.transcript_path:
            path.touch()
    monkeypatch.chdir(user.make_repo("other"))
    await run_task()
    assert find_session(find_project(repo), "latest") == ours.id


async def test_an_unattended_session_can_be_kept_empty_and_is_never_the_latest(repo, model):
    _, ours = await run_task()
    async with open_session(Options(), kind="unattended") as session:
        session.stream.disposable = False
        assert (await session.status()).model
    assert session.transcript_path.exists()
    assert find_session(find_project(), "latest") == ours.id


def test_a_prefix_of_two_sessions_names_neither(repo):
    for name in ("ab1", "ab2"):
        Transcript(name).close()
    with pytest.raises(SetupError, match="2 sessions"):
        find_session(find_project(), "ab")


@pytest.mark.parametrize("mode", ["overlay", "ephemeral"])
async def test_a_resumed_session_does_not_start_writing_directly(repo, model, mode):
    await run_task(sandbox_mode=mode)
    model.script(bash("touch new"))
    await run_task(resume="latest")
    assert not (repo / "new").exists()


async def test_a_fork_does_not_leave_staged_changes_behind(repo, model):
    model.script(bash("touch staged"))
    await run_task(sandbox_mode="overlay")
    with pytest.raises(SetupError, match="staged changes"):
        await run_task(fork="latest", sandbox_mode="bind")


async def test_a_switch_ends_the_events_and_can_come_back_to_the_past(repo, model):
    async def said(stream):
        return [event.content async for event in stream if isinstance(event, events.Said)]

    model.script("One.", bash("echo works"), "Two.")
    async with open_session(Options(), keeps_past=True) as session:
        first, reading = session.id, asyncio.create_task(said(session.events()))
        await session.prompt("First.")
        await session.switch()
        assert await reading == ["First.", "One."] and session.id != first
        await session.switch(resume=first)
        reading = asyncio.create_task(said(session.events()))
        await session.prompt("Second.")
    assert await reading == ["First.", "One.", "Second.", "Two."]
    assert model.results[-1].startswith("works")
