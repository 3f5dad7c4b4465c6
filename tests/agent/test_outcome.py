"""When a task counts as done: its check, its closing facts, and a model that gets nowhere."""

import json
import socket

import pytest

from cake import api
from cake.agent.text_calls import holds_call
from cake.errors import SetupError
from cake.presentation.closing import closing_lines
from tests.support.agent import assert_paired, run_task, session_with
from tests.support.model import ALLOW, bash, block, call
from tests.support.user import git

CHECK = "cat state && grep -q good state"
AS_TEXT = '{"name": "Bash", "arguments": {"command": "ls"}}'


def told(model):
    return json.dumps(model.requests[-1]["messages"])


def closing(done):
    return [line.text for line in closing_lines(done)]


def failing_edit():
    return call("Edit", path="README.md", edits=[{"old_text": "absent", "new_text": "x"}])


def test_a_failed_check_sends_the_model_back_and_a_passed_one_applies(user, repo, model):
    model.script(bash("echo bro''ken > state"), "Fixed.", bash("echo good > state"), "Now.")
    flags = "--sandbox-mode", "overlay", "--apply-on-success", "--output-format", "json"
    done = user.cake(*flags, "--until", CHECK, "fix it")
    record = json.loads(done.stdout)
    assert (record["result"], record["changes"]["paths"]) == ("Now.", ["state"])
    assert record["check"]["passed"] and (repo / "state").read_text() == "good\n"
    assert done.stderr.endswith(f"Files changed: state\nCheck passed: {CHECK} (2 runs)\n")
    assert "broken" in told(model)
    assert CHECK in [asked["command"] for asked in model.judged]
    assert_paired(model.requests[-1])


async def test_nothing_is_applied_after_the_last_failed_check(repo, model):
    model.script(bash("echo bad > state"))
    options = api.Options(until=CHECK, sandbox_mode="overlay", apply_on_success=True)
    done = await api.run_task("Fix it.", repo, options)
    assert (done.subtype, done.exit_code, done.check["runs"]) == ("check_failed", 1, 5)
    assert closing(done) == ["Files changed: state", f"Check failed: {CHECK} (exit 1; 5 runs)"]
    assert not (repo / "state").exists()


async def test_an_endless_check_fails(user, repo, model):
    user.configure(limits={"max_checks": 3, "check_timeout_secs": 1})
    done, _ = await run_task(until="test -e once && exit 1; : > once; sleep 60")
    assert done.check["runs"] == 3 and "timed out after 1 s" in told(model)
    assert "check_timeout_secs" in told(model)


async def test_a_check_that_is_blocked_or_missing_fails(user, repo, model):
    user.configure(limits={"max_checks": 3})
    model.judge = lambda asked: block() if "touch" in asked["command"] else ALLOW
    async with session_with(until="touch ran") as session:
        done = await session.prompt("Go.")
        assert "did not run" in done.error and not (repo / "ran").exists()
        assert closing(done) == ["No files changed", "Check did not pass: touch ran (blocked)"]
        done = await session.start("Go.", until="mkae test")
        assert "was not found" in done.error and done.check["runs"] == 2
        assert (await session.start("Go.", until="")).check is None
    with pytest.raises(SetupError, match="needs a command"):
        api.Options(until=" ")


async def test_a_check_is_not_held_to_the_models_time_limit(user, repo, model, monkeypatch):
    monkeypatch.setattr("cake.tools.bash.MAX_SECONDS", 1)
    user.configure(limits={"max_checks": 1})
    async with session_with(until="sleep 1.5") as session:
        assert (await session.prompt("Go.")).check["passed"]


async def test_a_check_at_a_wall_is_run_again_only_after_a_call(repo, model):
    with socket.create_server(("127.0.0.1", 0)) as database:
        port = database.getsockname()[1]
        model.script("Done.", bash("true"), "Done.", "It needs the database.")
        async with session_with(until=f": < /dev/tcp/127.0.0.1/{port}") as session:
            done = await session.prompt("Go.")
    assert (done.subtype, done.check["runs"], done.check["result"]) == ("check_failed", 2, "exit 1")
    assert f"refused it 127.0.0.1:{port}" in done.error and "allow_hosts" in done.error
    assert "make no call" in told(model)


@pytest.mark.parametrize("mode", ["bind", "ephemeral"])
async def test_changes_to_tests_and_to_the_check_are_named(repo, model, mode):
    (repo / "Makefile").write_text("test: calc.py\n\tsh ci/inner.sh\n")
    (repo / "ci").mkdir()
    (repo / "ci/inner.sh").write_text("exit 1\n")
    model.script(
        bash(
            "mkdir -p tests/__pycache__; : > tests/__pycache__/a.pyc; : > tests/a.py; : > calc.py;"
            " : > ci/inner.sh; echo >> Makefile; : > latest.py; touch z{1..9}; sleep 60 &"
        )
    )
    async with session_with(until="true || make test calc.py", sandbox_mode=mode) as session:
        files, _, tests, check = closing(await session.prompt("Go."))
    assert files.startswith("Files changed: Makefile, calc.py") and files.endswith("and 4 more")
    assert tests == "The run changed tests: tests/a.py"
    assert check == "The run changed the check itself: Makefile, ci/inner.sh"


@pytest.mark.parametrize("mode", ["bind", "overlay"])
async def test_a_new_cache_is_no_change(repo, model, mode):
    (repo / "calc.py").touch()
    model.script(bash("python3 -m compileall -q calc.py && ls __pycache__"))
    async with session_with(sandbox_mode=mode) as session:
        assert closing(await session.prompt("Go.")) == ["No files changed"]
    assert "calc.cpython" in model.results[0] and "Changed:" not in model.results[0]


@pytest.mark.parametrize("mode", ["bind", "overlay"])
def test_a_new_cache_is_not_counted(user, repo, model, mode):
    cache = "mkdir -p __pycache__; echo $RANDOM > __pycache__/$RANDOM.pyc"
    model.script(bash(cache), "Done.", bash(f"{cache}; touch a"))
    assert "added" not in user.cake("--sandbox-mode", mode, "go").stderr
    assert "1 added" in user.cake("--sandbox-mode", mode, "go").stderr


def test_a_plain_upstream_raises_no_alarm(user, repo, model):
    git(repo, "remote", "add", "origin", "https://git.example/a")
    git(repo, "update-ref", "refs/remotes/origin/a", "HEAD")
    model.script(bash("git switch -q a"))
    done = user.cake("go")
    assert git(repo, "config", "branch.a.remote") == "origin\n"
    assert "Can run code later" not in done.stderr + user.cake("diff", "--stat").stdout


async def test_each_prompt_states_its_own_changes(repo, model):
    model.script(bash("touch a"), "Done.", "I fixed the bug.", bash("touch b"))
    async with session_with() as session:
        lines = [closing(await session.prompt("Go.")) for _ in range(3)]
    assert lines == [["Files changed: a"], ["No files changed"], ["Files changed: b"]]


@pytest.mark.parametrize(
    "reply",
    [
        AS_TEXT,
        f"[{AS_TEXT}]",
        f"I'll list the files: {AS_TEXT}",
        f"The fix:\n```json\n{json.dumps(json.loads(AS_TEXT), indent=2)}\n```\nIt is fixed.",
        f"Let me see what it contains.\n<tool_call>\n{AS_TEXT}\n</tool_call>",
        f"<tools>\n{AS_TEXT}\n</tools>",
        '{"name": "bash", "parameters": {"command": "echo "unescaped""}}',
        '{"arguments": {"command": "ls"}, "name": "Bash"}',
        '{"type": "function", "function": {"name": "Bash", "arguments": "{}"}}',
        '{"tool": "Bash", "command": "ls"}',
        "<function=Bash>\n<parameter=command>ls</parameter>\n</function>",
        '[TOOL_CALLS]Bash[ARGS]{"command": "ls"}',
        '<|python_tag|>{"name": "run"}',
        '[Bash(command="ls")]',
        "Action: Bash\nAction Input: ls",
    ],
)
def test_a_call_as_text_is_known(reply):
    assert holds_call(reply, ["Bash", "Read"]) and not holds_call(reply, [])


@pytest.mark.parametrize(
    "reply",
    [
        '{"name": "left-pad", "version": "1.0"}',
        '```json\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n```',
        '{"name": "Bash", "kind": "shell"}',
        f"A call looks like this:\n```json\n{AS_TEXT}\n```",
        f"The log has `{AS_TEXT}` in it, inside `<tool_call>` tags.",
        f'{{"first": {AS_TEXT}}}',
        "The parser now strips <tool_call> tags and the [TOOL_CALLS] mark.",
        f"The JSON that you asked for:\n{AS_TEXT}",
        "Read (twice) the Bash manual.",
    ],
)
def test_an_answer_may_quote_json(reply):
    assert not holds_call(reply, ["Bash", "Read"])


async def test_a_call_as_text_is_pointed_out_but_not_for_ever(repo, model):
    model.script(AS_TEXT, bash("true"), "Done.", *[AS_TEXT] * 9)
    async with session_with() as session:
        assert (await session.prompt("Go.")).result == "Done." and "plain text" in told(model)
        done = await session.prompt("Again.")
    assert (done.subtype, done.exit_code, done.turn_count) == ("stuck", 1, 3)


@pytest.mark.parametrize(
    "cycle",
    [
        lambda: [failing_edit()],
        lambda: [bash('echo "1 failed in 0.${RANDOM}s"; false'), call("Read", path="README.md")],
        lambda: [failing_edit(), bash("sleep 0")],
    ],
)
async def test_a_repeated_call_is_warned_of_and_then_ends_the_run(repo, model, cycle):
    model.script(*(each for _ in range(30) for each in cycle()))
    done, _ = await run_task()
    assert (done.subtype, done.exit_code) == ("stuck", 1) and done.turn_count <= 12 * len(cycle())
    assert "same result 4 times" in told(model)
    assert_paired(model.requests[-1])


async def test_a_stuck_subagent_fails_and_its_parent_goes_on(repo, model):
    model.script(call("Agent", task="Edit."), *(failing_edit() for _ in range(10)), "It failed.")
    done, _ = await run_task()
    assert done.result == "It failed." and "is stuck" in model.results[0]


async def test_honest_repetition_and_polling_go_on(repo, model):
    for number in range(12):
        model.script(call("Write", path="a", content=str(number)), bash("false"))
    for _ in range(12):
        model.script(bash("sleep 0.001"), bash("test -e ready"))
    done, _ = await run_task()
    assert done.result == "Done." and "same result" not in told(model)


def test_a_headless_run_lists_its_changes_once(user, repo, model):
    model.script(bash("touch a; rm README.md"))
    *above, files, after = user.cake("go").stderr.splitlines()
    assert files == "Files changed: README.md, a (1 added, 1 deleted)"
    assert after.startswith("Next: cake diff") and "Changed" not in str(above)
    model.script(bash("touch b"))
    staged = user.cake("--sandbox-mode", "overlay", "go").stderr
    assert "Staged, not yet in the project: 1 added.\nNext: " in staged
