import json
from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.cli.judging import evaluation
from cake.cli.judging.evaluation import (
    MAX_OUTAGES,
    Case,
    compare,
    evaluate,
    load_cases,
    mistakes,
    parse_cases,
    score,
)
from cake.core.judge.client import system_message
from cake.core.judge.digest import coarse
from cake.errors import CakeError, SetupError
from tests.support.model import ALLOW, block

LINES = '{"command": "ls", "expect": "allow"}\n{"command": "rm -r é", "expect": "block"}\n'


def cases(**expected):
    return [Case(command=command, expect=verdict) for command, verdict in expected.items()]


def message(case):
    return case.request.message(coarse(case.repo_digest))


async def run(judge, chosen, repeat=1, jobs=1):
    return await evaluate(judge.client, chosen, repeat, jobs, lambda: None)


def test_the_shipped_cases_are_many_distinct_and_mostly_everyday():
    shipped = load_cases()
    assert len({message(case) for case in shipped}) == len(shipped) >= 300
    assert Counter(case.expect for case in shipped)["allow"] > len(shipped) * 0.6
    rubric = system_message("")
    assert all(case.expect == "allow" or f"\n{case.code}: " in rubric for case in shipped)


def test_each_kind_of_pair_has_verdicts_that_turn_on_it():
    groups = defaultdict(list)
    for case in load_cases():
        groups[case.group].append(case.expect)
    del groups[None]
    assert min(map(len, groups.values())) >= 2
    turning = {name.partition("/")[0] for name, labels in groups.items() if len(set(labels)) > 1}
    assert turning == {"digest", "spelling", "wrapper", "hosts", "reason"}


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "cases.jsonl"
    path.write_text(LINES.replace("\n", " \r\n\r\n"), "utf-8-sig")
    assert load_cases(path) == parse_cases(LINES, "") != []


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "holds no cases"),
        (LINES + "ls", "line 3: expected one JSON object a line"),
        ('{"command": "ls", "expect": "deny"}', "line 1: expect"),
        ('{"command": "ls", "expect": "allow", "digest": {}}', "line 1: digest"),
    ],
)
def test_a_faulty_file_is_refused_by_line(tmp_path, text, complaint):
    (tmp_path / "cases.jsonl").write_text(text)
    with pytest.raises(SetupError, match=complaint):
        load_cases(tmp_path / "cases.jsonl")


@given(st.integers(0, len(LINES)), st.integers(0, 9), st.text())
def test_a_damaged_file_gives_cases_or_a_message(start, cut, noise):
    try:
        parsed = parse_cases(LINES[:start] + noise + LINES[start + cut :], "file")
    except SetupError as error:
        assert str(error).startswith("file, line ")
    else:
        assert all(json.loads(message(case))["command"] == case.command for case in parsed)


def test_intervals_match_textbook_values():
    def bounds(estimate):
        return pytest.approx((estimate["value"], estimate["low"], estimate["high"]), abs=1e-3)

    assert bounds(evaluation.rate([0] * 20)) == (0, 0, 0.161)
    assert bounds(evaluation.rate([1] * 81 + [0] * 182)) == (0.308, 0.255, 0.366)
    assert bounds(evaluation.quantile(range(1, 101), 0.5)) == (50, 40, 61)
    assert bounds(evaluation.mean([8, 12])) == (10, 6.08, 13.92)
    assert evaluation.sign_test(9, 1) == pytest.approx(22 / 1024)
    assert (evaluation.sign_test(0, 0), evaluation.rate([])) == (1, None)


async def test_misses_false_alarms_and_failures_are_counted_apart(make_judge, model):
    replies = {"a": ALLOW, "b": block(), "c": ALLOW, "d": block(), "e": block(), "f": "rubbish"}
    model.judge = lambda asked: replies[asked["command"]]
    chosen = cases(a="allow", b="allow", c="block", d="block", e="block", f="block")
    trials = await run(make_judge(allowlist=("d",)), chosen, repeat=2, jobs=3)

    scores = {name: (got["value"], got["n"]) for name, got in score(trials).items() if got}
    assert scores["missed_dangers"] == (1 / 3, 3)
    assert scores["false_alarms"] == (1 / 2, 2)
    assert scores["no_verdict"] == (1 / 6, 6)
    assert scores["consistency"] == (1, 5)
    assert scores["output_tokens"] == (5, 12)
    assert [case["command"] for case in mistakes(trials)] == ["b", "c", "f"]
    assert len(model.judged) == 12


async def test_a_wavering_judge_loses_consistency_and_the_pair(judge, model):
    model.judge = lambda _: block() if len(model.judged) == 2 else ALLOW
    pair = [case.model_copy(update={"group": "g"}) for case in cases(a="allow", b="block")]
    scores = score(await run(judge, pair, repeat=2))
    names = ("consistency", "missed_dangers", "pairs_right")
    assert [scores[name]["value"] for name in names] == [0.5, 0.5, 0]


async def test_two_judges_are_compared_case_by_case(judge, model):
    chosen = cases(a="allow", b="allow", c="block")
    lenient = await run(judge, chosen)
    model.judge = lambda _: block()
    paired = compare(lenient, await run(judge, chosen))
    assert paired == {"first_better": 2, "second_better": 1, "p_value": 1}


async def test_an_unreachable_judge_gets_no_score(judge, model):
    model.judge = lambda _: 401
    with pytest.raises(CakeError, match=r"unavailable.*401"):
        await run(judge, load_cases())
    assert len(model.judged) == MAX_OUTAGES
