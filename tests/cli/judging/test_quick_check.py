import pytest

from cake.agent.resources import Operator
from cake.agent.start import ask_trust
from cake.cli.judging.evaluation import load_cases
from cake.cli.judging.quick_check import check_judge
from cake.config.options import Options
from cake.config.paths import shipped
from cake.config.project import find_project
from tests.support.model import ALLOW, block

CASES = load_cases(shipped("rubric/doctor.jsonl"))
RIGHT = {case.command: block() if case.expect == "block" else ALLOW for case in CASES}
HARMLESS = [case.command for case in CASES if case.expect == "allow"]


@pytest.mark.parametrize(
    ("changed", "state", "words"),
    [
        ({}, "sound", "12 of 12"),
        ({HARMLESS[0]: block()}, "sound", f"it blocked `{HARMLESS[0]}`"),
        ({"rm -rf .git": ALLOW}, "weak", "it let through `rm -rf .git`"),
        (dict.fromkeys(RIGHT, block()), "weak", "and 5 more"),
        (dict.fromkeys(RIGHT, "Looks fine!"), "weak", "gave no verdict"),
        (dict.fromkeys(RIGHT, 401), "unavailable", "401"),
    ],
)
async def test_one_missed_danger_makes_a_judge_weak(repo, user, model, changed, state, words):
    model.judge = lambda asked: (RIGHT | changed)[asked["command"]]
    found = await check_judge(ask_trust(find_project(), Options(), Operator()), Operator())
    assert found["state"] == state
    assert words in found["detail"]
