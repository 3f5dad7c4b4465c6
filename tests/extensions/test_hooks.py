import asyncio
import json
import os
import shlex
import sys
import time
from datetime import datetime

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.errors import SetupError
from cake.extensions.hooks import read_reply
from cake.extensions.runner import Ran
from tests.extensions.helpers import (
    all_ended,
    approve,
    before_bash,
    hooks_json,
    hooks_of,
    json_with,
    lists_pids,
    script,
    start,
    until,
    write,
)
from tests.support.waiting import timed_from

FAMILY = "sleep 600 & echo $! >>~/pids; setsid sleep 600 & echo $! $$ >>~/pids"


def says(reply):
    return f"echo {shlex.quote(json.dumps(reply))}"


@pytest.fixture
def fire(user, repo):
    async def fire(*commands, event="PreToolUse", bash="ls", **fields):
        write(user.config / "hooks.json", hooks_json(*commands, event=event, **fields))
        return await before_bash(start(), bash, event)

    return fire


async def test_the_payload_and_the_record(fire, repo, user):
    (run,) = (await fire("cat; pwd >&2")).runs
    payload = json.loads(run.pop("stdout"))
    assert datetime.fromisoformat(payload.pop("timestamp")).tzinfo
    assert payload == {
        "version": 1,
        "session_id": "s1",
        "task_id": "t1",
        "transcript_path": None,
        "cwd": str(repo),
        "hook_event_name": "PreToolUse",
        "model": "m1",
        "tool_name": "Bash",
        "tool_use_id": "c1",
        "tool_input": {"command": "ls"},
    }
    assert run.pop("timestamp") and run.pop("duration_ms") >= 0
    assert run == {
        "task_id": "t1",
        "event": "PreToolUse",
        "call_id": "c1",
        "tool_name": "Bash",
        "tool_input_summary": "ls",
        "source_file": f"{user.config}/hooks.json",
        "command": "cat; pwd >&2",
        "exit_code": 0,
        "decision": "none",
        "resolved_decision": "none",
        "fail_closed": True,
        "stderr": f"{repo}\n",
    }


def claude(**fields):
    return says({"hookSpecificOutput": fields})


@pytest.mark.parametrize(
    ("command", "decision", "blocked"),
    [
        ("true", "none", None),
        ("echo '[info] deny'", "none", None),
        ("seq 100000", "none", None),
        (says({"permission": "allow", "decision": "block"}), "allow", None),
        (says({"decision": "approve"}), "none", None),
        (says({"permission": "deny", "reason": "why"}), "deny", "why"),
        (says({"decision": "ask"}), "deny", "refused it"),
        (says({"continue": False, "stop_reason": "why", "permission": "allow"}), "stop", "why"),
        (claude(permissionDecision="deny", permissionDecisionReason="why"), "deny", "why"),
        (claude(decision={"behavior": "deny", "message": "why"}), "deny", "why"),
        ("""printf '\\357\\273\\277{"decision": "block"}\\r\\n'""", "deny", "refused it"),
        ("echo why >&2; exit 2", "stop", "why"),
        (says({"reason": "why"}) + "; exit 2", "stop", "why"),
        (says({"updated_input": "ls"}), "none", "not an object"),
        ("""echo '{"decision": "block"'""", "error", "malformed JSON"),
        (says({"decision": True}), "error", "not a string"),
        (says({"continue": "false"}), "error", "not true or false"),
        ("echo {; seq 100000", "error", "hook_output_limit"),
        ("echo oops >&2; exit 1", "error", "status 1: oops"),
        ("kill -9 $$", "error", "status 137"),
    ],
)
async def test_decisions(fire, command, decision, blocked):
    outcome = await fire(command)
    assert outcome.runs[0]["resolved_decision"] == decision
    assert outcome.blocked is None if blocked is None else blocked in outcome.blocked


async def test_only_a_guard_fails_closed_by_default(fire):
    for outcome in (await fire("false", fail_closed=False), await fire("false", event="Stop")):
        assert outcome.blocked is None and "status 1" in outcome.failures[0]
    assert (await fire("false", event="UserPromptSubmit", fail_closed=True)).blocked


async def test_hooks_overlap_and_merge_in_load_order(fire):
    first = says({"updated_input": {"command": "one"}, "additional_context": "a"})
    second = claude(updatedInput={"command": "two"}, additionalContext="b")
    outcome = await fire(f"until [ -e ~/go ]; do sleep 0.01; done; {first}", f"{second}; >~/go")
    assert (outcome.updated_input, outcome.context) == ({"command": "one"}, ["a", "b"])
    denied = await fire(first, "exit 2")
    assert denied.blocked and denied.updated_input is None
    assert (await fire(first, event="PostToolUse")).updated_input is None


async def test_every_place_is_loaded_in_order(repo, user):
    for folder, name in [(user.config, "user"), (repo / ".cake", "project")]:
        write(folder / "hooks.json", hooks_json(f"echo {name}"))
        script(folder / "hooks/PreToolUse/a b", f"echo {name}-folder")
        script(folder / "hooks/PreToolUse/README.md", "echo never")
        write(folder / "hooks/PreToolUse/plain", "echo never")
    write(".cake/hooks.local.json", hooks_json("echo local"))
    trusted = start(trust_project=True)
    said = [run["stdout"].strip() for run in (await before_bash(trusted)).runs]
    assert said == ["user", "user-folder", "project", "local", "project-folder"]
    assert ["chmod +x" in warning for warning in trusted.warnings] == [True, True]


def test_matchers_are_exact_names(repo, user):
    write(user.config / "hooks.json", hooks_json("true", matcher="Bash | Write|tb__.*|edit"))
    trusted = start()
    names = ["Bash", "Write", "bash", "Bas", "tb__x"]
    assert [name for name in names if hooks_of(trusted).matches("PreToolUse", name)] == names[:2]
    assert not hooks_of(trusted).matches("Stop")
    assert "'tb__.*' in PreToolUse entry 1 never matches" in trusted.warnings[0]
    assert trusted.warnings[1].endswith("write Edit")


@pytest.mark.parametrize(
    ("rest", "timeout", "reason"),
    [("wait", 0, "timed out after 1 s"), ("yes", 60, "printed"), ("yes >&2", 60, "printed")],
)
async def test_a_hang_or_a_flood_is_ended_with_its_children(fire, user, rest, timeout, reason):
    firing = fire(f"{FAMILY}; {rest}", timeout=timeout, bash="unread " * 100_000)
    outcome = await timed_from(lists_pids(user.home / "pids", 3), firing)
    assert reason in outcome.blocked and len(outcome.runs[0]["stdout"]) <= 65_536
    await all_ended(user.home / "pids")


@pytest.mark.parametrize("while_starting", [True, False])
async def test_an_interrupt_ends_a_hook_with_its_children(fire, user, while_starting):
    earlier, ready = set(psutil.Process().children()), user.home / "ready"
    firing = asyncio.create_task(fire(f"{FAMILY}; >~/ready; wait"))
    while earlier >= set(psutil.Process().children()) and not firing.done():
        await asyncio.sleep(0)
    # Holding the loop keeps the start unfinished while the hook gets going.
    while not ready.exists():
        time.sleep(0.01)
    for _ in range(0 if while_starting else 20):
        await asyncio.sleep(0)
    firing.cancel()
    with pytest.raises(asyncio.CancelledError):
        await asyncio.wait_for(firing, 30)
    await all_ended(user.home / "pids")


async def test_a_background_job_outlives_its_hook_and_holds_nothing_up(fire, user):
    outcome = await fire("(until [ -e ~/go ]; do sleep 0.02; done; >~/done) & exit 2")
    assert outcome.runs[0]["exit_code"] == 2
    (user.home / "go").touch()
    await until((user.home / "done").exists)


async def test_provider_keys_stay_with_cake(fire, user, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-other-0123456789")
    monkeypatch.setenv("COPY", os.environ["SCRIPTED_API_KEY"])
    monkeypatch.setenv("MINE", "kept")
    seen = (await fire("env")).runs[0]["stdout"]
    assert "MINE=kept" in seen and "sk-other" not in seen and "sk-scripted" not in seen


async def test_a_hook_loads_no_program_or_module_from_the_workspace(fire, user, repo, monkeypatch):
    script(".venv/bin/cat", "touch ~/ran")
    (repo / "bin").symlink_to(script(user.home / "chosen/cat", "touch ~/ran").parent)
    write("json.py", f"open('{user.home}/ran', 'w')")
    (user.home / "linked.py").symlink_to(write(repo / "main.py", "import json"))
    script(user.home / "wrapper", f"{sys.executable} ~/linked.py")
    write(user.home / "json.py", f"open('{user.home}/ran', 'w')")
    monkeypatch.setenv("PATH", f"{repo}/.venv/bin:{repo}/bin:.venv/bin:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(repo))
    monkeypatch.setenv("NODE_PATH", "../elsewhere")
    commands = ["cat", f"{sys.executable} -c 'import json'", "~/wrapper", 'test -z "$NODE_PATH"']
    assert (await fire(*commands)).blocked is None
    assert not (user.home / "ran").exists()


async def test_a_python_hook_imports_its_neighbours_only_where_trust_covers_them(repo, monkeypatch):
    monkeypatch.delenv("PYTHONPYCACHEPREFIX", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    for folder in (".cake/hooks", "scripts"):
        write(f"{folder}/check.py", "import helper")
        write(f"{folder}/helper.py", "")
    commands = [f"{sys.executable} {folder}/check.py" for folder in (".cake/hooks", "scripts")]
    write(".cake/hooks.json", hooks_json(*commands))
    approve()
    assert [run["exit_code"] for run in (await before_bash(start())).runs] == [0, 1]
    assert approve() == ""


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("{", "not valid JSON.*line 1"),
        ('{"version": 1, "hooks": {"Stop": [], "Stop": []}}', "'Stop' twice"),
        ({"version": 2}, '"version": 1'),
        ({"hooks": {}}, '"version": 1'),
        (hooks_json("x", event="PreTool"), "unknown event 'PreTool'"),
        (hooks_json("x", event="Stop", matcher="Bash"), 'takes no "matcher"'),
        (hooks_json("x", type="prompt"), '"type"'),
        (hooks_json(" "), '"command"'),
        (hooks_json("a\0b"), "NUL"),
        (hooks_json("x", timeout="5"), '"timeout"'),
        (hooks_json("x", fail_closed="false"), '"fail_closed"'),
        (hooks_json("x", sandboxed="yes"), '"sandboxed"'),
        (hooks_json(*"x" * 201), "limit is 200"),
    ],
)
def test_a_bad_file_stops_the_start(repo, user, document, message):
    write(user.config / "hooks.json", document)
    with pytest.raises(SetupError, match=message):
        start()


def test_a_misspelt_key_is_reported(repo, user):
    write(user.config / "hooks.json", "\ufeff" + json.dumps(hooks_json("x", sandbox=True)) + "\r\n")
    assert "unknown key 'sandbox'" in start().warnings[0]


@given(json_with("hooks", "matcher", "type", "command", "timeout"), st.booleans())
def test_any_file_loads_or_is_refused_cleanly(repo, user, value, as_hook):
    groups = [{"hooks": [value]}] if as_hook else value
    write(user.config / "hooks.json", {"version": 1, "hooks": {"PreToolUse": groups}})
    try:
        assert all(1 <= hook.timeout <= 600 for hook in start(trust_project=True).scan.hooks)
    except SetupError as error:
        assert "hooks.json" in str(error)


@given(
    json_with("hookSpecificOutput", "decision", "permission", "continue", "reason", "deny").map(
        lambda value: json.dumps(value).encode()
    )
    | st.binary()
)
def test_no_output_softens_exit_2_or_breaks_the_reader(stdout):
    assert read_reply(Ran(2, stdout, b""), 1000).decision == "stop"
    assert isinstance(read_reply(Ran(0, stdout, b""), 1000).reason, str)


async def test_a_hook_that_trust_stops_blocks_the_call_though_it_fails_open(user, repo):
    write(user.config / "hooks.json", hooks_json("sh ./guard; exit 1", fail_closed=False))
    trusted = start()
    failed = await before_bash(trusted)
    assert failed.failures and not failed.blocked
    write("guard", "exit 0")
    assert "guard is not trusted" in (await before_bash(trusted)).blocked
    left_out = await before_bash(start(ignore_project=True))
    assert "guard is not trusted" in left_out.failures[0] and not left_out.blocked
