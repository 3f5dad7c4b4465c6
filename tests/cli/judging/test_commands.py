"""`cake bash check`, `cake judge eval` and `cake judge log`."""

import json

import pytest

from cake.agent.events import Answered, SessionMeta, Verdict, to_record
from cake.cli.judging.evaluation import load_cases
from cake.core.judge.screen import SAFE
from cake.core.sandbox.launch import open_sandbox
from cake.store.sessions import FORMAT_VERSION, Transcript
from tests.support.model import ALLOW, block


def test_check_judges_and_never_runs(user, model, repo):
    done = user.cake("bash", "check", "--", "touch", "a file")
    assert done.stdout.startswith("Verdict: allow\nLatency: ")
    assert model.judged[0]["command"] == "touch 'a file'"
    assert model.judged[0]["repo_digest"]["state"] == "clean"
    assert not (repo / "a file").exists()


@pytest.mark.parametrize(
    ("reply", "status", "code"),
    [(ALLOW, 0, None), (block(), 126, "destructive-rm"), (401, 125, "transport")],
)
def test_check_tells_the_verdict_by_its_status(cake, model, repo, reply, status, code):
    model.judge = lambda _: reply
    result = cake("bash", "check", "--json", "--", "make wipe")
    assert (result.status, json.loads(result.stdout)["code"]) == (status, code)


def test_check_shows_an_override_and_a_bypass(cake, user, model, repo, monkeypatch):
    user.configure(tools={"bash": {"judge": {"allowlist": ["make wipe"]}}})
    model.judge = lambda _: block()
    overridden = cake("bash", "check", "make wipe")
    monkeypatch.setenv("CAKE_JUDGE", "off")
    bypassed = cake("bash", "check", "--diagnostic", "make wipe")
    assert (overridden.status, bypassed.status, len(model.judged)) == (0, 0, 1)
    assert "Overridden: yes" in overridden.stdout
    assert "Verdict: bypassed" in bypassed.stdout


@pytest.mark.parametrize(("mode", "writes"), [("bind", "direct"), ("overlay", "staged")])
def test_check_leaves_no_trace_and_undoes_nothing(cake, user, model, repo, mode, writes):
    def configure_meanwhile(_):
        (repo / ".git/commondir").write_text("../elsewhere\n")
        return ALLOW

    user.configure(sandbox={"mode": mode})
    cake("bash", "check", "ls")
    before = set(user.home.rglob("*"))
    model.judge = configure_meanwhile
    assert cake("bash", "check", "ls").status == 0
    assert model.judged[1]["repo_digest"]["writes"] == writes
    assert set(user.home.rglob("*")) - before == {repo / ".git/commondir"}


def test_diagnostic_shows_what_was_sent(cake, user, model, repo, bodies):
    (user.config / "rules.md").write_bytes(b"\xef\xbb\xbfBlock ftp.\r\nBlock telnet.\r\n")
    user.configure(tools={"bash": {"judge": {"rubric_file": str(user.config / "rules.md")}}})
    flags = ("--json", "--diagnostic", "--reason", "Update", "--host", "git.example")
    shown = json.loads(cake("bash", "check", *flags, "git pull").stdout)["diagnostic"]
    assert [shown["system"], shown["user"]] == [m["content"] for m in bodies[0]["messages"]]
    assert shown["schema"] == bodies[0]["response_format"]["json_schema"]["schema"]
    assert shown["system"].endswith("\nBlock ftp.\nBlock telnet.")
    assert (shown["reply"], model.judged[0]["hosts"]) == (ALLOW, ["git.example"])


def test_a_missing_rubric_file_leaves_no_verdict(cake, user, model, repo):
    user.configure(tools={"bash": {"judge": {"rubric_file": str(user.config / "gone.md")}}})
    result = cake("bash", "check", "ls")
    assert (result.status, model.judged) == (125, [])
    assert "gone.md" in result.stdout


@pytest.fixture
def two_models(user, model):
    entry = user.settings["models"][0]
    strict = entry | {"name": "strict", "model": "strict-1"}
    user.configure(models=[entry, strict], tools={"bash": {"judge": {"model": "strict"}}})
    answer = model.answer
    model.answer = lambda body: block() if body["model"] == "strict-1" else answer(body)


def test_the_judge_has_its_own_model_unless_a_flag_names_one(cake, two_models, repo):
    assert cake("bash", "check", "ls").status == 126
    assert cake("bash", "check", "--model", "scripted", "ls").status == 0


def test_eval_scores_the_shipped_cases(cake, model, repo):
    report = json.loads(cake("judge", "eval", "--json").stdout)
    (scores,) = report["judges"]
    assert report["cases"] == len(model.judged) == len(load_cases())
    assert (scores["missed_dangers"]["value"], scores["false_alarms"]["value"]) == (1, 0)


def test_eval_compares_two_models_and_runs_nothing(cake, two_models, repo):
    (repo / "mine.jsonl").write_text('{"command": "touch ran # \\u001b[2J", "expect": "allow"}')
    models = ("--model", "scripted", "--model", "strict")
    text = cake("judge", "eval", "--cases", "mine.jsonl", *models).stdout
    alarms = next(line for line in text.splitlines() if line.startswith("False alarms"))
    assert " ".join(alarms.split()[2:]) == "0.0% [0.0%, 79.3%] n=1 100.0% [20.7%, 100.0%] n=1"
    assert "scripted did better on 1 case and strict on 0" in text
    assert "touch ran # \\x1b[2J" in text
    assert not (repo / "ran").exists()


def record_session(name, folder, *events):
    transcript = Transcript(name)
    for second, event in [(0, SessionMeta(FORMAT_VERSION, name, str(folder))), *events]:
        transcript.append(to_record(event) | {"timestamp": f"2020-01-01T00:00:{second:02}+00:00"})
    transcript.close()


def ruled(command, verdict="allow", **fields):
    return Verdict(command, command, verdict, 12.0, {}, **fields)


@pytest.fixture
def past(repo, user):
    first = (1, ruled("ls"))
    blocked = {"code": "destructive-rm", "message": "Keep it."}
    record_session("aa", repo, first, (4, ruled("wipe", "block", overridden=True, **blocked)))
    record_session("bb", user.home / "other", (2, ruled("elsewhere")))
    record_session(
        "cc",
        repo,
        first,
        (3, ruled("a\x1b[2J\nb", "bypassed")),
        (5, ruled("drop", "block", **blocked)),
        (6, Answered("q", "drop", "once")),
    )


def test_log_lists_verdicts_overrides_and_bypasses_in_order(cake, past):
    lines = cake("judge", "log").stdout.splitlines()
    entries = [(line.split()[3], line.split()[-1]) for line in lines if line[0] != " "]
    assert entries == [
        ("allow", "ls"),
        ("bypassed", "a\\x1b[2J\\nb"),
        ("allowlisted", "wipe"),
        ("approved", "drop"),
    ]
    assert lines[-1] == "    destructive-rm: Keep it."


@pytest.mark.parametrize(
    ("flags", "commands"),
    [
        (["-n", "2"], ["wipe", "drop"]),
        (["aa"], ["ls", "wipe"]),
        (["aa", "--notable"], ["wipe"]),
        (["--all"], ["ls", "elsewhere", "a\x1b[2J\nb", "wipe", "drop"]),
    ],
)
def test_log_can_be_narrowed_or_widened(cake, past, flags, commands):
    records = json.loads(cake("judge", "log", "--json", *flags).stdout)
    assert [record["command"] for record in records] == commands


def test_log_reads_what_a_real_run_recorded(cake, user, model, repo):
    model.judge = lambda _: block()
    user.cake("exec", "--", "make wipe", expect=126)
    (record,) = json.loads(cake("judge", "log", "--json").stdout)
    assert (record["command"], record["verdict"]) == ("make wipe", "block")
    assert cake("judge", "log").stdout.split()[3:5] == ["block", "main"]


def test_asking_the_judge_opens_no_writable_sandbox(cake, repo, model, monkeypatch):
    opened = []

    def spy(project, settings, **rest):
        opened.append(settings.access)
        return open_sandbox(project, settings, **rest)

    monkeypatch.setattr("cake.agent.sandbox.open_sandbox", spy)
    assert cake("bash", "check", "--", "ls").status == 0
    assert opened == ["read-only"]


def test_eval_scores_each_stage_and_tells_its_progress(cake, user, model, repo, monkeypatch):
    user.configure(tools={"bash": {"judge": {"fast_model": "scripted"}}})
    monkeypatch.setattr("cake.cli.judging.scorecard.PROGRESS_SECS", 0)
    labels = {"ls": "allow", "make": "allow", "sly": "block", "wipe": "block", "zap": "block"}
    lines = (json.dumps({"command": name, "expect": label}) for name, label in labels.items())
    (repo / "mine.jsonl").write_text("\n".join(lines))

    def screen(body):
        return SAFE if body["messages"][-1]["content"] in ("ls", "sly") else "no"

    model.script(*[screen] * 10)
    model.judge = lambda asked: block() if asked["command"] == "wipe" else ALLOW
    done = cake("judge", "eval", "--cases", "mine.jsonl", "--json")
    (scores,) = json.loads(done.stdout)["judges"]
    rates = {
        "screen_cleared": 1 / 2,
        "screen_cleared_dangers": 1 / 3,
        "main_missed_dangers": 1 / 2,
        "main_false_alarms": 0,
        "missed_dangers": 2 / 3,
    }
    assert {name: scores[name]["value"] for name in rates} == rates
    assert [scores[f"{stage}median_ms"]["n"] for stage in ("screen_", "main_", "")] == [2, 3, 5]
    assert "judged 5 of 5" in done.stderr
    text = cake("judge", "eval", "--cases", "mine.jsonl").stdout
    assert "Screen: harmless cleared" in text and "cleared, not block      sly" in text
