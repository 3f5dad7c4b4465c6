import json
import os
import signal
import subprocess

import pytest

from tests.support.agent import assert_paired
from tests.support.model import bash, block, call
from tests.support.waiting import wait_until


def test_progress_goes_to_stderr_and_the_answer_to_stdout(user, repo, model):
    model.script(["Let me \x1b[2Jlook.", bash("printf '\\033]0;x\\007'")], "All \x1b[31mgood.")
    done = user.cake("--sandbox", "workspace-write", "look around")
    assert done.stdout == "All \\x1b[31mgood.\n"
    assert "look." in done.stderr and "[allowed (" in done.stderr and "judge: " in done.stderr
    assert "\x1b" not in done.stderr


def test_json_output(user, repo, model):
    record = json.loads(user.cake("--output-format", "json", "say done").stdout)
    assert record["result"] == "Done." and record["turns"] == 1 and record["cwd"] == str(repo)
    assert record["session_file"].endswith(f"{record['session_id']}.jsonl")
    assert record["usage"]["total_tokens"] > 0 and "error" not in record

    user.configure(limits={"max_turns": 1})
    model.script(bash("true"))
    failed = user.cake("--output-format", "json", "--no-session", "go on", expect=2)
    record = json.loads(failed.stdout)
    assert (record["result"], record["session_file"]) == (None, None)
    assert record["subtype"] == "limit_exceeded" and "max_turns" in record["error"]


def test_stream_json_and_its_replay(user, repo, model):
    model.judge = lambda asked: block()
    model.script(bash("rm README.md"))
    lines = user.cake("--output-format", "stream-json", "tidy up").stdout.splitlines()
    records = [json.loads(line) for line in lines]
    kinds = ["task_start", "message", "function_call", "function_call_output", "message"]
    assert [record["type"] for record in records] == [*kinds, "task_complete"]
    call_id = records[2]["call_id"]
    assert records[-1]["permission_denials"] == [f"Bash({call_id}): judge block: destructive-rm"]

    replay = user.cake("--output-format", "stream-json", "replay", records[0]["session_id"])
    meta, *rest = map(json.loads, replay.stdout.splitlines())
    assert meta["format_version"] == 4 and meta["git"]["branch"] == "main"
    assert [r["type"] for r in rest if r["type"] != "prompt_context"] == [*kinds, "task_complete"]


def test_piped_input(user, repo, model):
    user.cake("explain this", input="\ufeffsome log\n")
    assert model.requests[-1]["messages"][-1]["content"].endswith(
        "User request:\nexplain this\n\nStdin:\nsome log\n"
    )
    user.cake("-", input="the whole task")
    assert model.requests[-1]["messages"][-1]["content"].endswith("the whole task")
    assert "10 MiB" in user.cake("-", input="x" * (11 << 20), expect=3).stderr


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        ((), "there is no task"),
        (("dif",), "cake diff"),
        (("fix", "it"), 'cake "fix it"'),
        (("--sandbox", "open", "a task"), "workspace-write"),
        (("--model", "nope", "a task"), "scripted"),
        (("--continue", "a task"), "no session yet"),
        (("--continue", "--no-session", "a task"), "drop one"),
        (("--apply-on-success", "a task"), "--sandbox-mode overlay"),
    ],
)
def test_bad_usage_exits_3_before_any_request(user, repo, model, args, advice):
    assert advice in user.cake(*args, expect=3).stderr
    assert not model.requests and not list(user.data.glob("sessions/*"))


def test_a_provider_failure_exits_1(user, repo, model):
    model.script(401)
    assert "401" in user.cake("a task", expect=1).stderr


def test_the_judge_being_off_is_announced_and_recorded_and_leaves_the_walls(user, repo, model):
    model.script(bash(f"cat {user.config}/settings.toml"))
    done = user.cake("read settings", env={"CAKE_JUDGE": "off"})
    assert "judge is OFF" in done.stderr and not model.judged
    assert "base_url" not in model.results[0]
    assert "bypassed" in user.cake("sessions", "show").stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_session_resumes_after_a_signal_in_a_command(user, repo, model, number):
    model.script(bash("touch started; sleep 600"))
    process = user.start("--output-format", "stream-json", "first task")
    wait_until((repo / "started").exists)
    process.send_signal(number)
    stdout, _ = process.communicate(timeout=60)
    if number != signal.SIGKILL:
        assert process.returncode == 130
        assert json.loads(stdout.splitlines()[-1])["subtype"] == "interrupted"
    user.cake("--continue", "second task")
    assert "first task" in json.dumps(model.requests[-1])
    assert_paired(model.requests[-1])


def test_a_headless_run_imports_no_unused_feature(user, repo, model):
    model.script(bash("true"))
    done = user.cake("a task", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    heavy = ["rich", "prompt_toolkit", "docker", "mcp", "yaml", "jsonschema", "starlette"]
    assert "httpx._client" in imported and not imported.intersection(heavy)


@pytest.mark.parametrize("word", ["--help", "sessions"])
def test_quick_commands_import_no_heavy_library(user, repo, word):
    done = user.cake(word, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"pydantic", "httpx", "asyncio", "dulwich"}


def test_apply_on_success_applies_only_after_a_clean_finish(user, repo, model):
    flags = ("--sandbox-mode", "overlay", "--apply-on-success")
    model.script(bash("touch first"), 401, bash("touch second"))
    user.cake(*flags, "a task", expect=1)
    user.cake(*flags, "a task")
    assert not (repo / "first").exists() and (repo / "second").exists()


def test_a_reader_that_leaves_early_gets_no_traceback(user, repo, model):
    process = user.start("--output-format", "stream-json", "a task", stderr=subprocess.PIPE)
    process.stdout.close()
    assert "Traceback" not in process.stderr.read()


def test_a_subagents_warning_is_shown_and_a_refusal_only_once(user, repo, model):
    warning = {"verdict": "warn", "code": "likely-mistake", "message": "It retries in vain."}
    model.judge = lambda asked: json.dumps(warning)
    model.script(call("Agent", task="Go."), bash("for _ in 1 2 3; do curl -s http://a.test/; done"))
    shown = user.cake("a task").stderr
    assert "It retries in vain." in shown and shown.count("refused a connection") == 1


def test_an_answer_survives_a_legacy_encoding(user, repo, model):
    model.script("a → b")
    assert user.cake("a task", env={"PYTHONIOENCODING": "latin-1"}).stdout == "a \\u2192 b\n"


def test_a_closed_stdin_is_no_input(user, repo, model):
    assert user.cake("a task", preexec_fn=lambda: os.close(0)).stdout == "Done.\n"


def test_the_shell_completes_a_flags_values(user):
    words = {"_CAKE_COMPLETE": "bash_complete", "COMP_WORDS": "cake --sandbox-mode o"}
    assert user.cake(env=words | {"COMP_CWORD": "2"}).stdout == "plain,overlay\n"
