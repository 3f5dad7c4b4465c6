import pytest

from cake.agent.events import Verdict
from cake.presentation.verdicts import verdict_line, verdict_outcome


@pytest.mark.parametrize(
    ("verdict", "fields", "line"),
    [
        ("allow", {}, "allowed (0.25 s)"),
        ("warn", {"message": "Two\nlines."}, "warned (0.25 s): Two\\nlines."),
        ("block", {"overridden": True}, "blocked, but on the allowlist (0.25 s)"),
        ("unavailable", {"message": "No key."}, "judge unavailable (0.25 s): No key."),
        ("bypassed", {}, "NOT JUDGED (bypassed)"),
    ],
)
def test_a_verdict_is_one_line(verdict, fields, line):
    assert verdict_line(Verdict("1", "make", verdict, 250, {}, **fields)) == line


def test_an_approval_shows_only_where_the_command_needed_it():
    blocked, allowed = (Verdict("1", "make", verdict, 1, {}) for verdict in ("block", "allow"))
    assert verdict_outcome(blocked, approved=True) == "blocked, you allowed it"
    assert verdict_outcome(allowed, approved=True) == "allowed"
