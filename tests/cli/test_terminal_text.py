"""Text from a model or a repository cannot drive the terminal that shows it."""

import os
import pty
import select

import pexpect
import pytest

from cake.agent import events
from cake.cli.records import stream_event
from cake.cli.terminal import confirm, say
from cake.config.project import find_project
from cake.store.rules import RememberedApproval, save_rules
from tests.support.agent import run_task
from tests.support.model import bash
from tests.support.user import CAKE

TITLE = "\x1b]0;owned\x07"


@pytest.mark.parametrize(
    "args",
    [
        ["sessions", "show"],
        ["sessions", "search", "owned"],
        ["rules"],
        ["bash", "check", "--diagnostic", "--", "true"],
    ],
)
async def test_what_is_stored_or_reported_is_spelt_out(repo, model, args):
    model.script(bash("true"), f"All {TITLE} done.")
    await run_task()
    save_rules(find_project(), [RememberedApproval(TITLE, ())])
    model.judge = lambda asked: f"Hm {TITLE}"
    shown = pexpect.run(" ".join([CAKE, *(f"'{arg}'" for arg in args)]), encoding="utf-8")
    assert "owned" in shown and TITLE not in shown


def test_a_warning_in_colour_is_spelt_out(capsys):
    say(TITLE, "red")
    assert capsys.readouterr().err == "\\x1b]0;owned\\x07\n"


def test_a_question_is_spelt_out_and_ignores_keys_typed_before_it(monkeypatch):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"y\n")
    select.select([terminal], [], [])

    def ask(text, **_):
        assert TITLE not in text
        os.write(keyboard, b"n\n")
        return stdin.readline() == "y\n"

    with open(terminal) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        monkeypatch.setattr("click.confirm", ask)
        assert not confirm(TITLE)
    os.close(keyboard)


def test_what_only_a_provider_reads_stays_out_of_the_stream(capsys):
    stream_event(events.Said("assistant", "Hello.", {"signature": "sealed"}))
    printed = capsys.readouterr().out
    assert "Hello." in printed and "sealed" not in printed
