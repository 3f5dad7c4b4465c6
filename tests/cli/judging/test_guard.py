import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.cli.judging.other_agents import MAX_PAYLOAD_BYTES, read_payload
from cake.errors import CakeError
from tests.support.docker import require_image
from tests.support.model import block


def payload(cwd="/shop", tool="Bash", **tool_input):
    event = {"session_id": "s", "hook_event_name": "PreToolUse", "cwd": str(cwd)}
    return json.dumps(event | {"tool_name": tool, "tool_input": tool_input})


def gemini(cwd, tool="run_shell_command", **tool_input):
    return payload(cwd, tool, **tool_input).replace("PreToolUse", "BeforeTool")


def cursor(root, event="preToolUse", **fields):
    return json.dumps(
        {"hook_event_name": event, "cwd": "", "workspace_roots": [str(root)]} | fields
    )


def decision(result):
    return json.loads(result.stdout)["hookSpecificOutput"]


def test_an_allow_leaves_the_other_agents_own_rules_in_force(cake, model, repo, user, monkeypatch):
    user.configure(sandbox={"mode": "overlay"})
    (repo / "new.txt").touch()
    monkeypatch.chdir(user.home)
    result = cake("guard", input=payload(repo, command="touch ran", description="Try it"))
    assert (result.status, result.stdout, (repo / "ran").exists()) == (0, "", False)
    asked = model.judged[0]
    assert (asked["command"], asked["reason"], asked["cwd"]) == ("touch ran", "Try it", str(repo))
    assert (asked["repo_digest"]["untracked"], asked["repo_digest"]["writes"]) == ("some", "direct")


@pytest.mark.parametrize(("reply", "word"), [(block(), "unsafe"), (401, "unavailable")])
def test_a_block_and_an_outage_deny_in_different_words(cake, model, repo, reply, word):
    model.judge = lambda _: reply
    answer = decision(cake("guard", input=payload(repo, command="make wipe")))
    assert (answer["hookEventName"], answer["permissionDecision"]) == ("PreToolUse", "deny")
    assert word in answer["permissionDecisionReason"]


def test_a_warning_becomes_context(cake, model, repo):
    model.judge = lambda _: '{"verdict": "warn", "code": "likely-mistake", "message": "Use -n."}'
    answer = decision(cake("guard", input=payload(repo, command="rg -rn x")))
    assert "Use -n." in answer["additionalContext"]
    assert "permissionDecision" not in answer


def test_a_bypass_is_announced(cake, model, repo, monkeypatch):
    monkeypatch.setenv("CAKE_JUDGE", "off")
    result = cake("guard", input=payload(repo, command="ls"))
    assert (list(json.loads(result.stdout)), model.judged) == (["systemMessage"], [])


def test_a_slow_judge_denies_before_the_hook_would_time_out(cake, model, repo, monkeypatch):
    monkeypatch.setattr("cake.cli.guard.DEADLINE_SECS", 0)
    answer = decision(cake("guard", input=payload(repo, command="ls")))
    assert answer["permissionDecision"] == "deny"


def test_where_no_sandbox_starts_the_state_is_unknown(cake, model, user):
    result = cake("guard", input=payload(user.home, command="ls"))
    assert (result.status, model.judged[0]["repo_digest"]["state"]) == (0, "unknown")


def test_every_failure_exits_with_the_status_that_blocks(cake, model, repo, user):
    good = payload(repo, command="ls")
    results = [
        cake("guard", input="not JSON"),
        cake("guard", input=payload("/a\0b", command="ls")),
        cake("guard", "--no-such-flag", input=good),
        cake("guard", "--model", "absent", input=good),
    ]
    (repo / ".cake").mkdir()
    (repo / ".cake/settings.toml").write_text("[tools.bash.judge]\nenabled = false\n")
    results.append(user.cake("guard", input=good, expect=2))
    assert [result.status for result in results[:-1]] == [2] * 4
    assert all(result.stderr and not result.stdout for result in results)
    assert "cake trust" in results[-1].stderr


@pytest.mark.parametrize(
    ("text", "key", "allowed"),
    [
        (gemini(".", command="make"), "decision", {}),
        (
            cursor(".", "beforeShellExecution", command="make"),
            "permission",
            {"permission": "allow"},
        ),
    ],
)
def test_gemini_and_cursor_are_answered_in_their_own_forms(cake, model, repo, text, key, allowed):
    assert json.loads(cake("guard", input=text).stdout) == allowed
    for ruling, word in ((block(), "delete work"), (401, "unavailable")):
        model.judge = lambda _, ruling=ruling: ruling
        answer = json.loads(cake("guard", input=text).stdout)
        assert answer[key] == "deny" and word in answer.get("reason", answer.get("agent_message"))


def test_cursor_is_never_met_with_silence(cake, repo):
    result = cake("guard", input=cursor(repo, tool_name="Read", tool_input={"path": "a"}))
    assert json.loads(result.stdout) == {"permission": "allow"}


def shell(**tool_input):
    return {"tool_name": "Shell", "tool_input": {"command": "ls", **tool_input}}


@pytest.mark.parametrize(
    ("text", "cwd"),
    [
        (payload(tool="Monitor", command="ls"), "/shop"),
        (payload(tool="PowerShell", command="ls"), "/shop"),
        (payload(command="ls", cwd="/shop", dir_path="/clean", working_directory="/c"), "/shop"),
        (gemini("/shop", command="ls", dir_path="web"), "/shop/web"),
        (cursor("/shop", **shell(cwd="")), "/shop"),
        (cursor("/shop", **shell(cwd="/other")), "/other"),
        (cursor("/shop", **shell(working_directory="web")), "/shop/web"),
        (cursor("/shop", "beforeShellExecution", command="ls", cwd="/other"), "/other"),
    ],
)
def test_a_command_is_judged_where_it_will_run(text, cwd):
    assert read_payload(text.encode())[1][:2] == (Path(cwd), "ls")


@pytest.mark.parametrize(
    ("text", "urls"),
    [
        (payload(tool="WebFetch", url="https://u@a.example/"), "https://u@a.example/"),
        (payload(tool="WebFetch", url=r"http://a.example\@b.test"), r"'http://a.example\@b.test'"),
        (payload(tool="Monitor", ws={"url": "wss://a.example"}), "wss://a.example"),
        (
            gemini("/shop", "web_fetch", prompt="Compare http://a.example/1 to http://a.example/2"),
            "http://a.example/1 http://a.example/2",
        ),
    ],
)
def test_a_fetch_is_a_command_with_its_host(text, urls):
    _, asked = read_payload(text.encode())
    assert (asked.command, asked.hosts) == (f"Fetch {urls}", ("a.example",))


def test_other_tools_pass():
    for text in (payload(tool="Read", path="a"), payload(tool="apply_patch", command="*** Begin")):
        assert read_payload(text.encode())[1] is None


def test_a_wait_that_cannot_be_cancelled_is_refused_too(user):
    code = "import cake.cli.guard as g; g.DEADLINE_SECS = g.GRACE_SECS = 0; g.guard_command([])"
    never_written, writer = os.pipe()
    with open(never_written) as stdin, open(writer):
        command = [sys.executable, "-c", code]
        done = subprocess.run(command, stdin=stdin, capture_output=True, timeout=50)
    assert done.returncode == 2 and b"not judged" in done.stderr


def test_each_documented_hook_refuses_in_words_when_cake_is_killed(user):
    page = (Path(__file__).parents[3] / "docs/guard.md").read_text()
    (command,) = set(re.findall(r'"command": "(.*)"', page))
    done = subprocess.run(["sh", "-c", f"cake() {{ return 137; }}; {command}"], capture_output=True)
    assert done.returncode == 2 and done.stderr


def test_the_guard_builds_no_image(cake, model, repo, user, monkeypatch):
    require_image()
    images = "cake.core.sandbox.backends.docker.image"
    monkeypatch.setattr(f"{images}.DEFAULT_IMAGE", "cake-test-absent:latest")
    monkeypatch.setattr(f"{images}.build_image", lambda *_: pytest.fail("it began a build"))
    user.configure(sandbox={"backend": "docker"})
    result = cake("guard", input=payload(repo, command="ls"))
    assert (result.status, model.judged[0]["repo_digest"]["state"]) == (0, "unknown")


def test_the_guard_fetches_no_model(user, repo):
    result = user.cake("guard", input=payload(repo, command="ls"), expect=2)
    assert "not downloaded" in result.stderr and "fetching" not in result.stderr


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        payload(),
        payload(command=["ls"]),
        payload(tool="Monitor"),
        payload(tool="PowerShell", script="ls"),
        payload(cwd="", command="ls"),
        gemini("/shop"),
        gemini("/shop", "web_fetch", prompt="a.example"),
        cursor("/shop", "beforeShellExecution"),
        payload(tool="WebFetch", url="https://["),
        payload(command="ls").replace("PreToolUse", "PostToolUse"),
        pytest.param("[" * 100_000, id="deep"),
        pytest.param(payload(command="ls") + " " * MAX_PAYLOAD_BYTES, id="huge"),
    ],
)
def test_a_doubtful_payload_is_refused(text):
    with pytest.raises(CakeError):
        read_payload(text.encode())


@given(st.integers(0, 130), st.integers(0, 9), st.binary(max_size=9))
def test_a_damaged_bash_payload_is_never_waved_through(start, cut, noise):
    data = payload(command="ls").encode()
    data = data[:start] + noise + data[start + cut :]
    try:
        assert read_payload(data)[1] or b'"Bash"' not in data
    except CakeError as error:
        assert "PreToolUse" in str(error)
