import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.cli.guard import MAX_PAYLOAD_BYTES, read_payload
from cake.errors import CakeError
from tests.support.model import block


def payload(cwd="/shop", tool="Bash", **tool_input):
    event = {"session_id": "s", "hook_event_name": "PreToolUse", "cwd": str(cwd)}
    return json.dumps(event | {"tool_name": tool, "tool_input": tool_input})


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


def test_a_fetch_is_a_command_with_its_host_and_other_tools_pass():
    asked = read_payload(payload(tool="WebFetch", url="https://u@docs.example/a").encode())
    assert (asked.command, asked.hosts) == ("Fetch https://u@docs.example/a", ("docs.example",))
    assert read_payload(payload(tool="Read", file_path="a").encode()) is None


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        payload(),
        payload(command=["ls"]),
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
        assert read_payload(data) or b'"Bash"' not in data
    except CakeError as error:
        assert "PreToolUse" in str(error)
