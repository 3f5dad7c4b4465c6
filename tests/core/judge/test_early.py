"""Speed without speculation: an early or remembered verdict counts for the same request only."""

import asyncio
import threading

import pytest

from cake.core.judge import digest as digest_module
from cake.core.judge import judge as judge_module
from cake.providers.conversation import Usage
from tests.support.model import ALLOW, block


def by_state(asked):
    return ALLOW if asked["repo_digest"]["state"] == "clean" else block()


@pytest.fixture
def ageless(monkeypatch):
    monkeypatch.setattr(digest_module, "FRESH_SECS", 3600)


@pytest.fixture
def always_old(monkeypatch):
    monkeypatch.setattr(digest_module, "FRESH_SECS", 0)


async def test_a_batch_is_judged_at_once(judge, model, tree, ageless):
    together = threading.Barrier(4, timeout=20)
    model.judge = lambda _: (together.wait(), ALLOW)[1]
    commands = ["ls", "pwd", "git log", "cat README.md"]
    for command in commands:
        judge.prefetch(command)
    rulings = [await judge.rule(command) for command in commands]
    assert all(r.permits and r.usage.output_tokens and not r.remembered for r in rulings)
    assert (len(model.judged), tree.readings) == (4, 1)


async def test_a_repeat_is_remembered_and_free(judge, model, tree):
    await judge.rule("make test")
    tree.digest.invalidate()
    again = await judge.rule("make test")
    assert (again.permits, again.remembered, again.usage) == (True, True, Usage())
    assert len(model.judged) == 1


async def test_ten_runs_between_edits_cost_two_verdicts(judge, model, tree):
    for run in range(10):
        judge.prefetch("make test")
        assert (await judge.rule("make test")).permits
        tree.modified, tree.untracked = (run + 1) % 4, run // 3
        tree.digest.invalidate()
    assert len(model.judged) == 2


async def test_a_repeat_is_not_blocked_for_work_that_is_not_there(judge, model, tree):
    model.judge = lambda asked: block() if asked["repo_digest"]["untracked"] == "some" else ALLOW
    verdicts = []
    for tree.modified, tree.untracked in [(0, 0), (1, 0), (1, 1), (0, 1)]:
        tree.digest.invalidate()
        verdicts.append((await judge.rule("git clean -fd")).verdict)
    assert verdicts == ["allow", "allow", "block", "block"]


@pytest.mark.parametrize("other", [("ls ", None, ()), ("ls", "why", ()), ("ls", None, ["a.test"])])
async def test_any_difference_is_a_new_question(judge, model, other):
    await judge.rule("ls")
    model.judge = lambda _: block()
    assert not (await judge.rule(*other)).permits


async def test_a_write_before_the_commands_turn_voids_its_early_verdict(judge, model, tree, until):
    model.judge = by_state
    judge.prefetch("git reset --hard")
    await until(lambda: model.judged and not judge.fetching)
    tree.modified = 1
    tree.digest.invalidate()
    ruling = await judge.rule("git reset --hard")
    assert (ruling.verdict, ruling.digest["modified"]) == ("block", "some")
    assert ruling.usage.output_tokens == 10, "both requests are paid for"


async def test_an_edit_by_the_user_while_the_judge_thinks_is_seen(judge, model, tree, always_old):
    def edit_meanwhile(asked):
        tree.modified = 1
        return by_state(asked)

    model.judge = edit_meanwhile
    assert (await judge.rule("git reset --hard")).verdict == "block"


async def test_an_old_digest_does_not_revive_a_remembered_allow(judge, model, tree, always_old):
    model.judge = by_state
    assert (await judge.rule("git reset --hard")).permits
    tree.modified = 1
    assert not (await judge.rule("git reset --hard")).permits


async def test_a_write_during_a_reading_starts_another(tree, ageless):
    reading = asyncio.create_task(tree.digest.current())
    while not tree.readings:
        await asyncio.sleep(0)
    tree.modified = 2
    tree.digest.invalidate()
    tree.digest.invalidate()
    assert ((await reading)["modified"], tree.readings) == ("some", 2)


async def test_a_tree_that_never_rests_is_judged_as_unknown(judge, model, tree, always_old):
    async def keep_writing(command):
        tree.modified = 1 - tree.modified
        return await tree.status(command)

    tree.digest._run = keep_writing
    ruling = await judge.rule("ls")
    assert (ruling.verdict, ruling.digest["state"]) == ("allow", "unknown")
    # The requests overlap, so they arrive in any order.
    assert ruling.digest in [asked["repo_digest"] for asked in model.judged]


async def test_a_failure_is_reported_once_and_not_kept(judge, model, until):
    model.judge = lambda _: "rubbish" if len(model.judged) == 1 else ALLOW
    judge.prefetch("ls")
    await until(lambda: model.judged and not judge.fetching)
    assert [(await judge.rule("ls")).verdict for _ in range(2)] == ["unavailable", "allow"]


async def test_an_early_failure_expires(judge, model, until, monkeypatch):
    monkeypatch.setattr(judge_module, "FAILURE_SECS", 0)
    model.judge = lambda _: "rubbish" if len(model.judged) == 1 else ALLOW
    judge.prefetch("ls")
    await until(lambda: model.judged and not judge.fetching)
    assert (await judge.rule("ls")).verdict == "allow"


async def test_memory_forgets_the_least_recently_used(judge, monkeypatch):
    monkeypatch.setattr(judge_module, "MAX_REMEMBERED", 2)
    remembered = [(await judge.rule(command)).remembered for command in "abacab"]
    assert remembered == [False, False, True, False, True, False]


async def test_a_huge_batch_does_not_flood_the_provider(judge, model, until):
    for number in range(100):
        judge.prefetch(f"echo {number}")
    await until(lambda: not judge.fetching)
    assert len(model.judged) == judge_module.MAX_EARLY


async def test_giving_up_on_a_verdict_does_not_spoil_it_for_another_caller(judge, model, until):
    release = threading.Event()
    model.judge = lambda _: (release.wait(20), ALLOW)[1]
    first, second = (asyncio.create_task(judge.rule("ls")) for _ in range(2))
    await until(lambda: model.judged)
    first.cancel()
    release.set()
    assert (await second).permits
    assert len(model.judged) == 1
