import json
import signal
import threading

import pytest

from cake.agent import attempts
from cake.agent.resources import Operator
from cake.config.options import Options
from cake.config.project import find_project
from cake.errors import SandboxError
from tests.support.docker import run_flags
from tests.support.forge import PASSWORD, Forge
from tests.support.images import images_sent, png
from tests.support.model import bash, call
from tests.support.user import git
from tests.support.waiting import wait_until

CHECK = "sh check.sh"
FIX = "echo good > value"
LONG_FIX = f"{FIX}; seq 5 > notes"


@pytest.fixture
def project(user, repo):
    (repo / "tests").mkdir()
    (repo / "tests/test_value.sh").write_text("grep -q good value\n")
    (repo / "check.sh").write_text("date > log.txt; . tests/test_value.sh\n")
    (repo / "value").write_text("bad\n")
    (repo / ".gitignore").write_text("build/\n")
    git(repo, "add", "-A")
    git(repo, "commit", "-qm", "Add a check")
    user.configure(limits={"max_checks": 1})
    return repo


@pytest.fixture
def cast(user, project, model):
    """Gives each attempt a model with its own replies, and returns the flags that run them."""

    def flags(*scripts, **fields):
        replies = {f"m{n}": list(script) for n, script in enumerate(scripts, 1)}
        entry = user.settings["models"][0] | fields
        user.configure(
            default_model="m1", models=[entry | {"name": name, "model": name} for name in replies]
        )

        def answer(body):
            own = replies[body["model"]]
            reply = own.pop(0) if own else f"Done by {body['model']}."
            return reply(body) if callable(reply) else reply

        model.script(*[answer] * 200)
        names = [word for name in replies for word in ("--model", name)]
        return ["--attempts", len(scripts), "--until", CHECK, *names]

    return flags


def each_runs(*commands):
    return [[bash(command)] for command in commands]


def result(user, flags, *more, **how):
    return json.loads(user.cake(*flags, "--output-format", "json", *more, "fix it", **how).stdout)


def standings(record):
    return [row["standing"] for row in record["attempts"]]


def transcripts(user):
    return "".join(path.read_text() for path in user.data.glob("sessions/*.jsonl"))


def test_bare_commands_mean_the_winner_though_it_finished_first(user, project, model, cast):
    def after_the_winner(_):
        wait_until(lambda: "task_complete" in transcripts(user))
        return bash(LONG_FIX)

    done = user.cake(*cast([bash(FIX)], [after_the_winner]), "fix it")
    assert done.stdout == "Done by m1.\n" and f"[2] $ {LONG_FIX}" in done.stderr
    first, second = (line.split() for line in done.stderr.splitlines() if line[:2] in ("1 ", "2 "))
    assert " ".join(first[2:]) == "m1 passed +1 -1 in 1 file $0.00 winner"
    assert " ".join(second[2:]) == "m2 passed +6 -1 in 2 files $0.00 a larger change"
    assert (project / "value").read_text() == "bad\n"
    assert "notes" not in user.cake("diff").stdout
    assert "notes" in user.cake("diff", second[1]).stdout

    user.cake("apply")
    assert (project / "value").read_text() == "good\n"
    assert second[1] in user.cake("apply", expect=1).stderr
    assert "+good" in user.cake("diff").stdout and not (project / "notes").exists()
    assert user.cake("--continue", "go on").stdout == "Done by m1.\n"
    assert "Discarded 1 attempt" in user.cake("discard", "--attempts").stderr
    user.cake("diff", second[1], expect=3)


def test_who_may_win(user, project, cast):
    output = "mkdir build; seq 99 > build/x; seq 99 > a.o"
    flags = cast(
        *each_runs(
            "true",
            "echo true > tests/test_value.sh",
            "echo true > check.sh",
            f"{FIX}; echo hidden >> .gitignore; seq 9 > hidden",
            f"{FIX}; echo true > tests/test_new.sh; {output}",
            f"{FIX}; echo 1 > other",
        ),
        [401],
    )
    record = result(user, flags, "--apply-on-success")
    expected = ["failed", "changed_tests", "changed_check", "larger", "won", "tied", "failed"]
    assert standings(record) == expected and record["winner"] == 5
    assert record["attempts"][4]["diff"] == {"files": 2, "added": 2, "removed": 1}
    assert record["session_id"] == record["attempts"][4]["session_id"]
    assert (project / "tests/test_new.sh").exists() and not (project / "other").exists()


def test_without_a_winner_nothing_is_meant_until_one_is_named(user, project, cast):
    (project / "value").write_text("good\n")
    flags = cast([bash("touch older"), "Done."], [bash("echo worse > value")])
    user.cake("--sandbox-mode", "overlay", "an earlier task")
    record = result(user, flags, "--apply-on-success", expect=1)
    assert standings(record) == ["no_change", "failed"]
    assert record["winner"] is record["session_id"] is None and "no attempt won" in record["error"]
    for command in ("diff", "apply", "discard"):
        assert "no winning attempt" in user.cake(command, expect=1).stderr
    assert "--resume" in user.cake("--continue", "go on", expect=3).stderr
    assert not (project / "older").exists()

    user.cake("--resume", record["attempts"][1]["session_id"], "go on")
    assert "+worse" in user.cake("diff").stdout


def test_attempts_share_nothing(user, project, model, cast):
    together = threading.Barrier(2, timeout=60)

    def once_both_have(reply):
        return lambda _: (together.wait(), reply)[1]

    def script(name):
        listen = "import socket, time; s = socket.create_server(('127.0.0.1', 8123));"
        leave = (
            f"touch ~/left-{name} /tmp/left-{name} left-{name}; git config left.{name} 1;"
            f' python3 -c "{listen} print(flush=True); time.sleep(600)" 2>&1 >/tmp/up &'
            " until [ -s /tmp/up ]; do sleep 0.02; done"
        )
        look = f"{FIX}; echo ~/left-* /tmp/left-* left-*; git config --get-regexp left"
        return [bash(leave), once_both_have(bash(look)), call("Remember", text="A note.")]

    user.cake("exec", "--", "touch ~/left-before")
    record = result(user, cast(script("a"), script("b")))
    assert standings(record) == ["won", "tied"]
    last = {body["model"]: body["messages"] for body in model.requests}
    for name, own, other in (("m1", "a", "b"), ("m2", "b", "a")):
        seen = [m["content"] for m in last[name] if m["role"] == "tool"][1].replace("-before", "!")
        assert seen.count(f"left-{own}") == 3 and f"left.{own}" in seen and "left!" in seen
        assert f"left-{other}" not in seen and f"left.{other}" not in seen
    assert not (user.data / "memory").exists()
    assert user.cake("exec", "--", "cd; ls -d left-*").stdout == "left-before\n"


def test_no_attempt_pushes(user, project, cast, tmp_path):
    git(project, "clone", "-q", "--bare", "--template=", ".", tmp_path / "app.git")
    with Forge(tmp_path) as forge:
        host, push = f"127.0.0.1:{forge.server_port}", "git push origin main:new"
        (user.home / ".git-credentials").write_text(f"http://ada:{PASSWORD}@{host}\n")
        git(project, "config", "--global", "credential.helper", "store")
        git(project, "remote", "add", "origin", f"http://{host}/app.git")
        user.configure(git={"push": ["origin"]}, sandbox={"allow_hosts": [host]})
        assert result(user, cast([bash(f"git fetch && {FIX}; {push}")]))["winner"] == 1
        assert "new" not in git(tmp_path / "app.git", "branch")
        user.cake("exec", "--", push)


def test_under_docker_with_an_image_and_piped_input(user, project, model, cast):
    (user.home / "bug.png").write_bytes(png())
    flags = [*cast(*each_runs(LONG_FIX, FIX)), *run_flags(), "--image", user.home / "bug.png"]
    record = result(user, flags, input="a log")
    assert standings(record) == ["larger", "won"]
    assert all(images_sent(body) and "a log" in json.dumps(body) for body in model.requests)
    user.cake("apply", record["attempts"][0]["session_id"])
    assert (project / "notes").exists()
    assert "Done by m1." in user.cake("sessions", "show").stdout


async def test_one_that_cannot_start_leaves_the_others(project, cast, monkeypatch):
    async def start(project, options, operator, real=attempts.start_session):
        if options.model == "m2":
            raise SandboxError("no room")
        return await real(project, options, operator)

    monkeypatch.setattr(attempts, "start_session", start)
    cast(*each_runs("true", FIX, FIX))
    run = attempts.Attempts(find_project(), Options(until=CHECK), 3, ["m1", "m2", "m3"])
    await run.run("fix it", [], Operator(), lambda *_: None)
    assert [each.standing for each in run.all] == ["failed", "not_started", "won"]


def test_one_limit_covers_them_all(user, cast):
    # Each reply costs $1, so neither attempt could reach the limit alone.
    scripts = [[bash(f"echo {n}") for n in range(3)] for _ in range(2)]
    flags = cast(*scripts, price_output=200_000)
    record = result(user, flags, "--max-cost", 4.5, env={"CAKE_JUDGE": "off"}, expect=2)
    assert "reached max_cost" in [row["reason"] for row in record["attempts"]]
    assert 5 <= record["cost"]["total"] <= 6


def test_an_interrupt_keeps_a_finished_winner_and_applies_nothing(user, project, cast):
    flags = cast(*each_runs(LONG_FIX, f"{FIX}; sleep 600"))
    process = user.start(*flags, "--apply-on-success", "fix it")
    wait_until(lambda: "task_complete" in (text := transcripts(user)) and "sleep 600" in text)
    user.cake("apply", expect=1)
    process.send_signal(signal.SIGINT)
    _, said = process.communicate(timeout=60)
    assert process.returncode == 130 and "Attempt 1 won" in said
    assert (project / "value").read_text() == "bad\n" and "notes" in user.cake("diff").stdout


def test_the_users_own_work_meanwhile_is_neither_counted_nor_lost(user, project, cast):
    def meanwhile(_):
        (project / "tests/test_mine.sh").write_text("true\n")
        git(project, "add", "-A")
        git(project, "commit", "-qm", "Mine")
        (project / "value").write_text("mine\n")
        return "Done."

    flags = [*cast([bash(f"git status; {FIX}"), meanwhile]), "--output-format", "stream-json"]
    done = user.cake(*flags, "--apply-on-success", "fix it", expect=1)
    *events, last = map(json.loads, done.stdout.splitlines())
    assert {event["attempt"] for event in events} == {1}
    assert last["type"] == "attempts_complete" and "both sides" in last["error"]
    assert last["attempts"][0]["diff"]["files"] == 1
    assert (project / "value").read_text() == "mine\n"


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--attempts 0 --until true", "range"),
        ("--attempts 1000 --until true", "32"),
        ("--attempts 2", "--until"),
        ("--model a --model b", "--attempts 2"),
        ("--attempts 2 --until true --continue", "--fork"),
        ("--attempts 2 --until true --sandbox-mode bind", "overlay"),
        ("--attempts 2 --until true --sandbox read-only", "workspace-write"),
        ("--attempts 2 --until true --sandbox-backend landlock", "overlay"),
        ("--attempts 2 --until true --sandbox-network host", "ports"),
        ("--attempts 2 --until true --model scripted --model nope", "unknown model"),
        ("--attempts 2 --until true --model scripted --model openai", "set OPENAI_API_KEY"),
    ],
)
def test_refusals_come_before_any_request(user, repo, model, flags, advice):
    assert advice in user.cake(*flags.split(), "fix it", expect=3).stderr
    assert not model.requests and not transcripts(user)
