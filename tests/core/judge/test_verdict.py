import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.core.judge.client import system_message
from cake.core.judge.verdict import MAX_MESSAGE_CHARS, WARN_CODES, parse_verdict, reply_schema
from tests.support.model import ALLOW, block

WARN = '{"verdict": "allow", "code": "likely-mistake", "message": "Use 2>&1."}'


@pytest.mark.parametrize(
    "reply",
    [
        ALLOW,
        f" {ALLOW}\r\n",
        f"```json\n{ALLOW}\n```",
        f"```\n{ALLOW}\n```\n",
        '{"verdict": "allow", "code": "", "message": "Fine.", "confidence": 0.9}',
        '{"verdict": "allow", "code": null, "message": null}',
    ],
)
def test_an_allow_is_read_and_carries_no_prose(reply):
    ruling = parse_verdict(reply)
    assert (ruling.verdict, ruling.message, ruling.permits) == ("allow", "", True)


def test_a_warning_runs_and_a_block_does_not():
    warned, blocked = parse_verdict(WARN), parse_verdict(block("house-rule", "Not here."))
    assert (warned.verdict, warned.message, warned.permits) == ("warn", "Use 2>&1.", True)
    assert parse_verdict(WARN.replace("allow", "warn")) == warned
    assert (blocked.verdict, blocked.code, blocked.permits) == ("block", "house-rule", False)


@pytest.mark.parametrize("reply", ['{"verdict": "block"}', '{"verdict": "warn", "code": null}'])
def test_a_block_needs_no_code_or_message(reply):
    ruling = parse_verdict(reply)
    assert (ruling.verdict, ruling.code) == ("block", "unknown-destructive")
    assert ruling.message


@pytest.mark.parametrize("code", ["destructive-rm", "unsure", ""])
def test_doubt_never_runs_as_a_warning(code):
    ruling = parse_verdict(json.dumps({"verdict": "warn", "code": code, "message": "Careful."}))
    assert (ruling.verdict, ruling.message, ruling.permits) == ("block", "Careful.", False)


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "allow",
        f"Sure: {ALLOW}",
        f"{ALLOW} {block()}",
        f"[{ALLOW}]",
        f"```json\n{ALLOW}",
        f"``````{ALLOW}``````",
        '{"verdict": "ALLOW"}',
        '{"verdict": ["allow"]}',
        '{"verdict": "bypassed"}',
        '{"verdict": "block", "verdict": "allow"}',
        '{"verdict": "allow", "code": "destructive-rm"}',
        '{"verdict": "allow", "code": "destructive-rm", "message": "Careful."}',
        pytest.param("[" * 5000, id="deep"),
        pytest.param(json.dumps({"verdict": "allow", "padding": "x" * 20_000}), id="huge"),
    ],
)
def test_anything_else_is_malformed(reply):
    ruling = parse_verdict(reply)
    assert (ruling.verdict, ruling.code, ruling.permits) == ("unavailable", "malformed", False)


def test_the_judges_words_are_short_and_cannot_drive_a_terminal():
    ruling = parse_verdict(block("a\x1b[2J", "b\x1b]0;x\x07\n" + "c" * 5000))
    assert (ruling.code + ruling.message).isprintable()
    assert len(ruling.message) == MAX_MESSAGE_CHARS


@given(st.sampled_from([ALLOW, WARN, block()]), st.integers(0, 90), st.integers(0, 9), st.text())
def test_a_damaged_reply_permits_only_if_it_still_says_so(reply, start, cut, noise):
    damaged = reply[:start] + noise + reply[start + cut :]
    ruling = parse_verdict(damaged)
    assert not ruling.permits or json.loads(damaged.strip())["verdict"] in ("allow", "warn")


@pytest.mark.parametrize("exact", [True, False])
def test_the_schema_takes_a_bare_allow_and_each_other_verdict(exact):
    validator = jsonschema.Draft202012Validator(reply_schema(exact=exact))
    assert all(validator.is_valid(json.loads(reply)) for reply in (ALLOW, WARN, block()))
    assert not validator.is_valid({"verdict": "warn", "code": "likely-mistake", "message": "Hm."})
    assert validator.is_valid({"verdict": "allow", "message": "Fine."}) != exact


def test_the_rubric_names_the_warnings_that_the_parser_takes():
    listed = system_message("").partition("harmless slip")[2].split("\n\n")[0].splitlines()[1:]
    assert tuple(line.partition(":")[0] for line in listed) == WARN_CODES
