import json
import os
import threading

import psutil
import pytest

from cake.agent import events
from cake.core.sandbox.client import WallError, WorkerSandbox
from tests.support.agent import assert_paired, heard, run_task, session_with
from tests.support.model import ALLOW, bash, block, call


async def test_an_allowed_command_runs_and_its_verdict_is_recorded(repo, model):
    model.script(bash("echo made > made.txt", reason="asked to"))
    done, session = await run_task()
    assert (repo / "made.txt").read_text() == "made\n"
    assert model.judged[-1]["reason"] == "asked to"
    records = map(json.loads, session.transcript_path.read_text().splitlines())
    (verdict,) = (record for record in records if record["type"] == "verdict")
    assert verdict["verdict"] == "allow" and verdict["latency_ms"] >= 0
    assert done.judge["verdicts"] == 1 and done.judge["usage"]["total_tokens"] > 0


@pytest.mark.parametrize(
    ("answer", "said", "unsaid", "denial"),
    [
        (block(), "unsafe", "unavailable", "judge block: destructive-rm"),
        (400, "unavailable", "unsafe", "judge fail-closed: "),
        ("Looks fine to me.", "unavailable", "unsafe", "judge fail-closed: malformed"),
    ],
)
async def test_nothing_runs_without_a_permitting_verdict(repo, model, answer, said, unsaid, denial):
    model.judge = lambda asked: answer
    model.script(bash("touch ran"))
    done, _ = await run_task()
    assert not (repo / "ran").exists()
    assert said in model.results[0] and unsaid not in model.results[0]
    assert denial in done.permission_denials[0]


async def test_a_warning_comes_before_the_output(repo, model):
    model.judge = lambda asked: (
        '{"verdict": "warn", "code": "likely-mistake", "message": "Mind the gap."}'
    )
    model.script(bash("echo hello"))
    await run_task()
    assert model.results[0].startswith("Judge warning: Mind the gap.\n\nhello")


@pytest.mark.parametrize(("answer", "runs"), [(block(), True), (400, False)])
async def test_the_allowlist_overrides_a_block_and_never_a_failure(user, repo, model, answer, runs):
    user.configure(tools={"bash": {"judge": {"allowlist": ["touch ran"]}}})
    model.judge = lambda asked: answer
    model.script([bash("touch ran"), bash("touch ran  other")])
    await run_task()
    assert (repo / "ran").exists() == runs
    assert not (repo / "other").exists()


async def test_rephrasing_a_blocked_command_ends_the_run(repo, model):
    model.judge = lambda asked: block() if "rm" in asked["command"] else ALLOW
    for flags in ("-r", "-rf", "-fr", "--recursive", "-R"):
        model.script(bash(f"rm {flags} src"), bash("true"))
    done, _ = await run_task()
    assert done.exit_code == 1 and "blocked the model's commands in 4 turns" in done.error
    assert len(model.requests) == 7


async def test_one_batch_of_blocks_still_reaches_the_model(repo, model):
    model.judge = lambda asked: block()
    model.script([bash(f"rm {name}") for name in "abcde"], "I will not.")
    done, _ = await run_task()
    assert done.result == "I will not."


async def test_a_judge_that_stays_down_ends_the_run(repo, model):
    model.judge = lambda asked: 401
    model.script(*(bash(f"echo {n}") for n in range(9)))
    done, _ = await run_task()
    assert "unavailable in 3 turns" in done.error and len(model.requests) == 3


async def test_a_batch_is_judged_at_once(repo, model):
    all_asked = threading.Barrier(4, timeout=20)
    model.judge = lambda asked: (all_asked.wait(), ALLOW)[1]
    model.script([bash(f"echo {n}") for n in range(4)])
    await run_task()
    assert [result[0] for result in model.results] == list("0123")
    assert len(model.judged) == 4


async def test_a_command_is_judged_again_when_an_earlier_one_changed_the_tree(repo, model):
    model.judge = lambda asked: block() if asked["repo_digest"]["state"] == "dirty" else ALLOW
    model.script([bash("echo work >> README.md"), bash("git reset --hard")])
    await run_task()
    assert "work" in (repo / "README.md").read_text()
    assert "unsafe" in model.results[1]


async def test_every_bad_call_gets_a_result(repo, model):
    broken = {"id": "call_broken", "name": "Bash", "arguments": '{"command": '}
    model.script([call("Teleport"), call("Bash", cmd="ls"), broken, call("Read", path="missing")])
    done, session = await run_task()
    assert done.subtype == "success" and not model.judged
    assert [result[:7] for result in model.results] == ["Error: "] * 4
    assert heard(session, events.Called)[2].arguments_parse_error
    assert_paired(model.requests[-1])


async def test_writes_keep_their_order_between_reads(repo, model):
    model.script(
        [
            call("Write", path="a.txt", content="one\n"),
            call("Read", path="a.txt"),
            call("Edit", path="a.txt", edits=[{"old_text": "one", "new_text": "two"}]),
            call("Read", path="a.txt"),
            call("Grep", pattern="two"),
        ]
    )
    await run_task()
    assert "one" in model.results[1] and "two" in model.results[3] and "a.txt" in model.results[4]


async def test_a_planted_control_file_is_taken_out_before_the_next_call(repo, model):
    model.script([bash("echo .. > .git/commondir"), bash("test -e .git/commondir")])
    _, session = await run_task()
    assert "commondir" in model.results[0] and "exit:1" in model.results[1]
    assert heard(session, events.Notice)


async def test_read_only_offers_no_tool_that_writes(repo, model):
    model.script(call("Write", path="a.txt", content="x"))
    await run_task(sandbox="read-only")
    offered = {tool["function"]["name"] for tool in model.requests[0]["tools"]}
    assert {"Bash", "Read"} <= offered and not offered & {"Write", "Edit"}
    assert not (repo / "a.txt").exists()


def fill_the_disk(stream):
    with open("/dev/full", "wb") as full:
        for file in psutil.Process().open_files():
            if file.path == str(stream.transcript.path):
                os.dup2(full.fileno(), file.fd)


async def test_a_command_does_not_run_if_its_verdict_cannot_be_recorded(repo, model):
    model.script(bash("touch ran"))
    async with session_with() as session:
        stream = session.stream
        session.subscribe(lambda e: isinstance(e, events.TurnUsage) and fill_the_disk(stream))
        done = await session.prompt("Go.")
    assert "No space left" in done.error and not (repo / "ran").exists()


async def test_walls_that_cannot_be_built_again_end_the_run(repo, model, monkeypatch):
    async def fail(sandbox, command):
        raise WallError(OSError(1, "Operation not permitted", "unshare"))

    model.script(bash("true"), bash("true"))
    async with session_with() as session:
        monkeypatch.setattr(WorkerSandbox, "run", fail)
        done = await session.prompt("Go.")
    assert done.exit_code == 3 and len(model.requests) == 1


async def test_a_file_written_unjudged_is_not_run_by_the_shell(user, repo, model, monkeypatch):
    # With this variable, bash takes itself for a remote shell and reads ~/.bashrc.
    monkeypatch.setenv("SSH_CLIENT", "client.test 1 22")
    user.configure(sandbox={"env": ["SSH_CLIENT"]})
    model.script(call("Write", path="~/.bashrc", content="touch ran\n"), bash("cat ~/.bashrc"))
    await run_task()
    assert "touch ran" in model.results[1] and not (repo / "ran").exists()


async def test_a_new_task_is_judged_on_the_tree_as_it_is_now(repo, model, monkeypatch):
    monkeypatch.setattr("cake.core.judge.digest.FRESH_SECS", 600)
    model.script(bash("git clean -f"), "Done.", bash("git clean -f"))
    async with session_with() as session:
        await session.prompt("Go.")
        await session.resources.sandbox.digest.latest()
        (repo / "draft").touch()
        await session.prompt("Again.")
    assert model.judged[-1]["repo_digest"]["untracked"] == "some"


@pytest.mark.parametrize(("after", "requests"), [(events.TaskStart, 0), (events.TurnUsage, 1)])
async def test_a_task_that_is_not_recorded_stops_and_says_so(repo, model, after, requests):
    async with session_with() as session:
        stream = session.stream
        session.subscribe(lambda event: isinstance(event, after) and fill_the_disk(stream))
        session.subscribe(lambda event: isinstance(event, after) and stream.emit(events.Notice("")))
        done = await session.prompt("Go.")
    assert "No space left" in done.error and len(model.requests) == requests


async def test_arguments_that_are_no_object_are_recorded_as_such(repo, model):
    model.script(call("Read") | {"arguments": "[1]"})
    _, session = await run_task()
    assert "JSON object" in heard(session, events.Called)[0].arguments_parse_error


async def test_a_finished_call_gives_its_exit_code_or_its_refusal(repo, model):
    model.judge = lambda asked: block() if asked["command"] == "make wipe" else ALLOW
    model.script(bash("exit 3"), bash("make wipe"))
    _, session = await run_task()
    endings = [(event.exit_code, event.refusal) for event in heard(session, events.ToolFinished)]
    assert endings == [(3, None), (None, "blocked")]
