"""The real `cake serve`, `cake ls`, `cake attach` and `cake schedule`."""

import asyncio
import json
import re
import socket
import subprocess
import sys
from contextlib import aclosing, closing
from datetime import UTC, datetime

import psutil
import pytest

from cake.agent import events
from cake.client import Client
from cake.client.registry import running, server_dir
from cake.config.project import find_project
from cake.errors import CakeError
from cake.serve.schedules import Schedule, Schedules
from cake.store.files import private_dir
from tests.serve.helpers import Held, obey_prompts, run, start_server, take_until
from tests.support.agent import assert_paired
from tests.support.model import bash, block
from tests.support.waiting import until, wait_until
from tests.tui.terminal import ANSWERABLE, DOWN, Terminal


async def test_after_kill_9_every_session_resumes_with_its_overlay(repo, model, user, free_port):
    obey_prompts(model)
    process, url = start_server(user, "--port", free_port())
    async with Client() as client:
        sessions = [await client.create() for _ in range(4)]
        unused = await client.create()
        streams = [session.stream() for session in sessions]
        heard = []
        for number, (session, stream) in enumerate(zip(sessions, streams, strict=True)):
            # Half of them are in mid-command when the server dies.
            await session.send(run(f"echo {number} > n.txt; rm README.md", f"sleep {number % 2}00"))
            heard.append(await take_until(stream, events.Returned))
            heard[-1] += await take_until(
                stream, events.Verdict if number % 2 else events.TaskComplete
            )
        workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.wait()
        await until(lambda: all(map(ended, workers)))
        assert running() == []

        # Whoever takes the port now is told nothing.
        with socket.create_server(("127.0.0.1", int(url.rpartition(":")[2]))) as squatter:
            with pytest.raises(CakeError, match="cake serve"):
                await unused.send("A private prompt.")
            squatter.setblocking(False)
            with pytest.raises(BlockingIOError):
                squatter.accept()
            process, _ = await asyncio.to_thread(start_server, user)

        for number, (session, stream) in enumerate(zip(sessions, streams, strict=True)):
            async with aclosing(stream):
                if number % 2:
                    heard[number] += await take_until(stream)
                    assert heard[number][-1][1].subtype == "interrupted"
                assert f"+{number}\n" in await session.patch()
                await session.send(run("cat n.txt; ls"))
                heard[number] += await take_until(stream)
            assert model.results[-1].split()[:2] == [str(number), "n.txt"]
            assert_paired(model.requests[-1])
            ids, all_events = zip(*heard[number], strict=True)
            assert len(set(ids)) == len(ids)
            assert sum(isinstance(event, events.Called) for event in all_events) == 3
        assert (await unused.status()).session_id == unused.id
        await sessions[3].revise("apply")
    assert [path.read_text() for path in repo.glob("*.*") if path.is_file()] == ["3\n"]


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_ls_a_second_server_and_a_clean_stop(repo, model, user):
    model.script(bash("sleep 100"))
    process, url = start_server(user)
    [listed] = json.loads(user.cake("ls", "--json").stdout)
    assert (listed["pid"], listed["url"], listed["workspace"]) == (process.pid, url, str(repo))
    assert listed["version"] == 1
    assert user.cake("ls").stdout.split()[:2] == [str(process.pid), url]
    assert "already has a server" in user.cake("serve", expect=3).stderr
    port, other = url.rpartition(":")[2], user.make_repo("other")
    assert "another --port" in user.cake("serve", "--port", port, cwd=other, expect=3).stderr
    async with Client(url) as client:
        session = await client.create()
        await session.send("Wait.")
        async with aclosing(session.stream()) as stream:
            await take_until(stream, events.Verdict)
            process.terminate()
            assert (await take_until(stream))[-1][1].subtype == "interrupted"
    assert process.wait(30) == 0
    assert "Traceback" not in process.stderr.read()
    assert not (user.home / ".cache/cake/cake.log").exists()
    assert "no server is running" in user.cake("attach", expect=3).stderr


def test_attach_asks_applies_forks_and_leaves_a_task_running(repo, model, user):
    model.judge = lambda asked: block()
    model.script(bash("echo hi > new.txt"), "All written.", held := Held("Went on."))
    start_server(user)
    with closing(Terminal("attach")) as cake:
        cake.see("overlay")
        cake.enter("write it", ANSWERABLE)
        cake.enter(DOWN * 2, "All written.", "Done in", "1 pending")
        cake.enter("/apply", "▸ [x] A  new.txt", "+hi")
        cake.enter("", "Applied")
        cake.enter("/undo", "Undid")
        cake.enter("/redo", "Redid")
        assert (repo / "new.txt").read_text() == "hi\n"
        cake.enter("/fork think on", "> think on", "Esc interrupts")
        assert cake.text.count("All written.") == 1
        cake.enter("!touch ran", "does not work through a server")
        cake.enter("one more thing", "queued: one more thing")
        assert not (repo / "ran").exists()
        cake.send("\x04")
        assert cake.ended() == 0
        way_back = re.search(r"cake (attach --resume \w+)", cake.text)[1]
    held.release.set()
    with closing(Terminal(*way_back.split())) as cake:
        cake.see("All written.", "Went on.", "> one more thing", "Done.")
        cake.enter("/sessions", "└ ")


def test_an_attached_terminal_outlasts_its_server(repo, model, user):
    model.script(bash("echo $((6 * 7)); sleep 600"), "Back again.")
    process, _ = start_server(user)
    with closing(Terminal("attach")) as cake:
        cake.see("overlay")
        cake.enter("wait", "│ 42")
        process.kill()
        process.wait()
        cake.see("the server does not answer")
        process, _ = start_server(user)
        cake.enter("go on", "Interrupted.", "Back again.", "Done in")
        process.kill()
        process.wait()
        cake.send("\x04")
        assert cake.ended() == 0


def test_after_kill_9_no_unattended_run_is_repeated_or_left_running(repo, model, user):
    obey_prompts(model)
    task = run("touch made; sleep 600")
    task_file = private_dir(server_dir(find_project())) / "HEARTBEAT.md"
    task_file.write_text(f"- [pending] beat: {task}\n")
    schedules, now = Schedules(find_project()), datetime.now(UTC)
    cron = f"{now.minute} {now.hour} * * *"
    due = now.timestamp() - 60
    schedules.add(Schedule(name="job", cron=cron, timezone="UTC", prompt=task, settled=due))
    process, _ = start_server(user, "--heartbeat")
    wait_until(lambda: len(list(user.data.glob("changes/*/sessions/*/overlay/*/**/made"))) == 2)
    process.kill()
    process.wait()
    start_server(user, "--heartbeat")
    assert "[failed] beat" in task_file.read_text()
    assert [each.last_outcome for each in schedules.all()] == ["the server stopped"]
    for session in json.loads(user.cake("sessions", "list", "--json").stdout):
        assert "made" in user.cake("diff", session["session_id"]).stdout
    assert len(model.requests) == 2


def test_without_the_extra_the_server_says_so_and_the_client_loads(repo):
    program = """
import sys
sys.modules.update(dict.fromkeys(["starlette", "uvicorn", "cronsim"]))
import cake.client
from cake.cli.main import main
main()
"""
    for command, status in (("serve", 3), ("schedule", 3), ("ls", 0)):
        done = subprocess.run([sys.executable, "-c", program, command], capture_output=True)
        assert (done.returncode, b"cake[serve]" in done.stderr) == (status, bool(status))
