import json
import os
import signal

import pexpect
import psutil
import pytest

from tests.support.model import bash
from tests.support.user import CAKE
from tests.support.waiting import wait_until

BUFFERED = {"PYTHONUNBUFFERED": ""}


def test_ctrl_c_ends_a_question_at_start_up(repo, model):
    (repo / ".cake").mkdir()
    (repo / ".cake/system.md").write_text("Be brief.")
    with pexpect.spawn(CAKE, ["a task"], encoding="utf-8", timeout=20) as terminal:
        terminal.expect_exact("[y/N]: ")
        wait_until(lambda: psutil.Process(terminal.pid).status() == psutil.STATUS_SLEEPING)
        terminal.sendintr()
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 130 and "Traceback" not in terminal.before


def interrupted_while_a_hook_winds_up(user, repo, model):
    slow = {"type": "command", "command": "touch ending; until test -e go; do sleep .02; done"}
    hooks = {"version": 1, "hooks": {"SessionEnd": [{"hooks": [slow | {"timeout": 30}]}]}}
    (user.config / "hooks.json").write_text(json.dumps(hooks))
    model.script(bash("touch started; sleep 600"))
    process = user.start("--output-format", "json", "a task")
    wait_until((repo / "started").exists)
    process.send_signal(signal.SIGINT)
    wait_until((repo / "ending").exists)
    process.send_signal(signal.SIGINT)
    assert any("once more" in line for line in process.stderr)
    return process


def test_a_second_ctrl_c_lets_the_run_wind_up(user, repo, model):
    process = interrupted_while_a_hook_winds_up(user, repo, model)
    (repo / "go").touch()
    assert process.wait(60) == 130
    assert json.loads(process.stdout.read())["error"] == "interrupted"


def test_a_third_ctrl_c_quits_at_once_and_the_run_can_be_undone(user, repo, model):
    process = interrupted_while_a_hook_winds_up(user, repo, model)
    process.send_signal(signal.SIGINT)
    assert process.wait(20) == 130
    (repo / "go").touch()
    user.cake("undo", "--", "started")
    assert not (repo / "started").exists()


def test_under_nohup_a_run_outlives_its_terminal(user, repo, model):
    model.script(bash("touch started; until test -e go; do sleep .02; done"))
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    process = user.start("a task")
    signal.signal(signal.SIGHUP, usual)
    wait_until((repo / "started").exists)
    process.send_signal(signal.SIGHUP)
    (repo / "go").touch()
    assert process.wait(60) == 0


def close_the_terminal(args, once_it_shows):
    with pexpect.spawn(CAKE, args, env=os.environ | BUFFERED, timeout=40) as terminal:
        terminal.expect_exact(once_it_shows)
        terminal.ptyproc.fileobj.close()
        return terminal.wait()


@pytest.mark.parametrize(
    "args",
    [["a task"], ["--output-format", "json", "a task"], ["exec", "--", "yes sleep"]],
    ids=" ".join,
)
def test_closing_the_terminal_interrupts_a_plain_run(repo, model, args):
    model.script(bash("sleep 600"))
    assert close_the_terminal(args, "sleep") == 130


def test_closing_the_terminal_ends_a_question_at_start_up(repo, model):
    (repo / ".cake").mkdir()
    (repo / ".cake/system.md").write_text("Be brief.")
    assert close_the_terminal(["a task"], "[y/N]: ") == 130


@pytest.mark.parametrize(
    ("stream", "args", "status"),
    [
        ("stderr", ["a task"], 0),
        ("stderr", ["sessions", "show", "unknown"], 3),
        ("stderr", ["sessions", "--unknown"], 3),
        ("stderr", ["guard"], 2),
        ("stdout", ["sessions", "list", "--json"], 1),
    ],
)
def test_output_that_cannot_be_written_leaves_a_true_status(
    user, repo, model, stream, args, status
):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as unread, open("/dev/full", "w") as full:
        for target in (unread, full):
            assert user.start(*args, env=BUFFERED, **{stream: target}).wait(60) == status


@pytest.mark.parametrize("descriptor", [1, 2])
def test_a_run_works_with_an_output_closed_from_the_start(user, repo, model, descriptor):
    model.script(bash("touch ran"))
    user.cake("a task", preexec_fn=lambda: os.close(descriptor))
    assert (repo / "ran").exists()
