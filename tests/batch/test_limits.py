from itertools import count

import pytest

from tests.support.model import ALLOW, Failure


def test_a_rate_limit_fails_nothing(tasks, user, model):
    user.configure(tools={"bash": {"judge": {"retry_budget_secs": 0}}})
    tasks.write(a="touch a", b="touch b")
    asked, judged = count(), count()
    tasks.before_agent = lambda text: 429 if next(asked) < 1 else None
    model.judge = lambda request: 429 if next(judged) < 3 else ALLOW
    tasks.run()
    assert [tasks.result(id)["files"] for id in "ab"] == [1, 1]


@pytest.mark.parametrize("refusal", [401, Failure(429, {"code": "insufficient_quota"})])
def test_a_refused_key_stops_the_batch(tasks, refusal):
    tasks.write(a="true", b="true")
    tasks.before_agent = lambda text: refusal
    assert "stopped early" in tasks.run("--jobs", 1, expect=1).stderr
    assert tasks.result("a")["status"] == "error"
    assert not (tasks.out / "b").exists()


def test_max_cost_covers_the_whole_run(tasks, user, model):
    user.use_model(model, price_input=0, price_output=200_000)  # A dollar for each reply.
    user.configure(tools={"bash": {"judge": {"enabled": False}}})
    tasks.write(a="true", b="true", c="true")
    done = tasks.run("--jobs", 1, "--max-cost", 2.5, expect=1)
    assert "spent $3.00" in done.stderr and "judge is OFF" in done.stderr
    assert "1 of 3 passed, 1 ended in an error, 1 not done; $3.00" in done.stdout
