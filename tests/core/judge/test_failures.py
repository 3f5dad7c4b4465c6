"""No verdict means no run, and recovery is one retry inside one deadline."""

import asyncio
from pathlib import Path

import pytest

from cake.config.settings import JudgeSettings, ModelSettings
from cake.core.judge import client
from cake.core.judge.judge import Judge
from cake.providers.conversation import ContextOverflow, Message, ProviderError, Reply, Usage
from tests.support.model import ALLOW, bash

ALLOWED = [Message("assistant", ALLOW)]


class Failing:
    """A provider with a scripted outcome for each request. `None` never answers."""

    model = ModelSettings(name="failing", model="m", base_url="http://llm.test")

    def __init__(self, *outcomes):
        self.outcomes = list(outcomes)

    async def complete(self, request, listener=None, *, retries):
        outcome = self.outcomes.pop(0) or await asyncio.Future()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def aclose(self):
        pass


@pytest.fixture
def waits(monkeypatch):
    """The pauses and timeouts that the judge asks for, on a clock that skips them."""
    asked, sleep, timeout = [], asyncio.sleep, asyncio.timeout
    monkeypatch.setattr(client, "monotonic", lambda: sum(asked))
    monkeypatch.setattr(asyncio, "sleep", lambda s: (s and asked.append(s)) or sleep(0))
    monkeypatch.setattr(asyncio, "timeout", lambda s: asked.append(s) or timeout(0.01))
    return asked


@pytest.mark.parametrize(
    ("reply", "code", "requests"),
    [
        (503, "transport", 2),
        (429, "transport", 2),
        (401, "transport", 1),
        (404, "transport", 1),
        ("Looks fine to me.", "malformed", 1),
        ([ALLOW, bash("ls")], "malformed", 1),
    ],
)
async def test_a_failure_blocks_even_an_allowlisted_command(
    make_judge, model, monkeypatch, reply, code, requests
):
    monkeypatch.setattr(client, "DEFAULT_PAUSE_SECS", 0)
    model.judge = lambda _: reply
    ruling = await make_judge(allowlist=("ls",)).rule("ls")
    assert (ruling.verdict, ruling.code, ruling.permits) == ("unavailable", code, False)
    assert len(model.judged) == requests


@pytest.mark.parametrize(
    ("outcome", "code"),
    [
        (Reply(ALLOWED, Usage(), "refusal"), "refusal"),
        (Reply(ALLOWED, Usage(), "cut_off"), "malformed"),
        (ContextOverflow("too long"), "too-long"),
        (KeyError("a bug"), "internal"),
    ],
)
async def test_other_failures_block_without_a_retry(make_judge, outcome, code):
    provider = Failing(outcome, Reply(ALLOWED, Usage()))
    ruling = await make_judge(provider=provider).rule("ls")
    assert (ruling.code, ruling.permits, len(provider.outcomes)) == (code, False, 1)


@pytest.mark.parametrize(("chance", "verdict"), [(0.6, "block"), (0.95, "allow")])
async def test_an_allow_that_the_model_doubts_is_a_block(make_judge, chance, verdict):
    text = '{"worst_effect":"Publishes it.","verdict":"allow"}'
    reply = Reply(
        [Message("assistant", text)], Usage(), tokens=[("Publish", 0.3), ("allow", chance)]
    )
    ruling = await make_judge(provider=Failing(reply)).rule("make release")
    assert (ruling.verdict, "Publishes it." in ruling.message) == (verdict, verdict == "block")


async def test_a_judge_without_a_model_blocks(tree):
    ruling = await Judge(JudgeSettings(), None, Path("/shop"), tree.digest).rule("ls")
    assert (ruling.code, ruling.permits) == ("config", False)


async def test_the_retry_sends_the_same_request(judge, model, bodies):
    model.judge = lambda _: 503 if len(model.judged) == 1 else ALLOW
    assert (await judge.rule("ls")).verdict == "allow"
    assert bodies == [bodies[0]] * 2


@pytest.mark.parametrize(("budget", "expected"), [(15, [30, 15]), (90, [30, 30]), (0, [30])])
async def test_timeouts_share_one_deadline(make_judge, waits, budget, expected):
    judge = make_judge(provider=Failing(None, None, None), retry_budget_secs=budget)
    ruling = await judge.rule("ls")
    assert (ruling.code, ruling.permits, waits) == ("timeout", False, expected)


@pytest.mark.parametrize(
    ("retry_after", "verdict", "pauses"),
    [(2, "allow", [2]), (31, "allow", [31]), (60, "allow", [60]), (600, "unavailable", [])],
)
async def test_a_wait_of_up_to_a_minute_is_honoured(
    make_judge, waits, retry_after, verdict, pauses
):
    busy = ProviderError("busy", retryable=True, retry_after=retry_after)
    ruling = await make_judge(provider=Failing(busy, Reply(ALLOWED, Usage()))).rule("ls")
    assert (ruling.verdict, waits[1:2]) == (verdict, pauses)


async def test_a_budget_of_zero_turns_recovery_off(make_judge, model):
    model.judge = lambda _: 503
    assert not (await make_judge(retry_budget_secs=0).rule("ls")).permits
    assert len(model.judged) == 1


async def test_an_endpoint_that_refuses_the_schema_still_judges(judge, model):
    answer, refused = model.answer, []
    model.answer = lambda body: (
        (refused.append(body) or 400) if "response_format" in body else answer(body)
    )
    assert [(await judge.rule(command)).verdict for command in ("ls", "pwd")] == ["allow"] * 2
    assert len(refused) == 1


async def test_closing_the_judge_blocks_what_still_waits(make_judge, until):
    provider = Failing(None)
    judge = make_judge(provider=provider)
    waiting = asyncio.create_task(judge.rule("ls"))
    await until(lambda: not provider.outcomes)
    await judge.aclose()
    assert not (await waiting).permits
