import json
import time

import pytest

from cake.api import LimitError, Options, open_workspace
from cake.config.settings import ModelSettings
from cake.errors import SetupError
from cake.providers.anthropic import AnthropicDraft
from cake.providers.conversation import Usage
from cake.providers.draft import openai_usage
from cake.providers.prices import price_of
from tests.support.agent import run_task, session_with
from tests.support.model import bash, call

# The scripted model counts five output tokens for a reply, so each costs a dollar.
A_DOLLAR = {"price_input": 0, "price_output": 200_000}
MILLION = Usage(input_tokens=1_000_000)


def entry(model="house", url="https://llm.example/v1", **fields):
    return ModelSettings(name="m", model=model, base_url=url, **fields)


def read():
    return call("Read", path="README.md")


def add_cheap_model(user, model, **prices):
    cheap = {"name": "cheap", "model": "cheap-1", "base_url": model.url, **prices}
    user.configure(models=[*user.settings["models"], cheap], agent={"subagent_model": "cheap"})


def warnings(request):
    return json.dumps(request["messages"]).count("nearly spent")


def test_the_entry_beats_the_providers_figure_which_beats_the_list():
    usage = openai_usage({"prompt_tokens": 1_000_000, "cost": 7}, "prompt", "completion")
    assert price_of(entry("gpt-4o", price_input=1, price_output=1), usage) == 1
    assert price_of(entry("gpt-4o"), usage) == 7
    assert price_of(entry("gpt-4o"), MILLION) == 2.5


@pytest.mark.parametrize(
    ("said", "charged"),
    [
        ({"cost": 1, "is_byok": True, "cost_details": {"upstream_inference_cost": 20}}, 21),
        ({"cost": 1, "is_byok": True}, None),
        *(({"cost": bad}, None) for bad in (-1, "1", True, float("nan"), {})),
    ],
)
def test_only_a_whole_and_sane_figure_is_taken(said, charged):
    assert openai_usage(said, "prompt", "completion").charged == charged


def test_cached_tokens_have_their_own_prices():
    listed = entry("claude-haiku-4-5", "https://api.anthropic.com/v1")
    draft = AnthropicDraft("", (), listed)
    counts = {"input_tokens": 1000, "output_tokens": 100}
    counts |= {"cache_read_input_tokens": 10_000, "cache_creation_input_tokens": 2000}
    draft.take({"type": "message_start", "message": {"usage": counts}})
    own = entry(price_input=1, price_output=5, price_cache_read=0.1, price_cache_write=1.25)
    assert price_of(listed, draft.usage) == price_of(own, draft.usage) == pytest.approx(0.005)
    assert price_of(entry(price_input=1, price_output=5), draft.usage) == pytest.approx(0.0135)


@pytest.mark.parametrize(
    ("model", "usage", "price"),
    [
        (entry(provider="embedded"), MILLION, 0),
        (entry("gpt-oss", "http://localhost:11434/v1"), MILLION, 0),
        (entry("house:cloud", "http://localhost:11434/v1"), MILLION, None),
        (entry(provider="vllm", api_key_env="KEY"), MILLION, None),
        (entry(url="http://localhost:4000/v1"), MILLION, None),
        (entry("gpt-4o"), Usage(), None),
        (entry(price_input=1, price_output=1), Usage(), None),
        (entry(price_input=0, price_output=0), Usage(), 0),
    ],
)
def test_free_is_told_from_unknown(model, usage, price):
    assert price_of(model, usage) == price


def test_every_spender_is_counted_and_subagents_get_their_model(user, model, repo):
    user.use_model(model, **A_DOLLAR)
    add_cheap_model(user, model, price_input=0, price_output=20_000)
    model.script(call("Agent", task="Look."), bash("true"), "Looked.", "Done.")
    done = user.cake("--output-format", "json", "go")
    asked = [request["model"] for request in model.requests]
    assert asked == ["scripted-1", "cheap-1", "cheap-1", "scripted-1"]
    shares = {"agent": 2, "subagents": 0.2, "compaction": 0, "judge": 1, "unpriced": []}
    assert json.loads(done.stdout)["cost"] == {"total": 3.2, **shares}
    assert "$3.20 in all; judge:" in done.stderr
    assert "tokens, $1.00" in done.stderr


async def test_a_session_adds_up_compaction_and_earlier_runs(user, model, repo):
    user.use_model(model, **A_DOLLAR)
    model.script("Long. " * 3000)
    _, first = await run_task()
    async with session_with(resume=first.id, max_cost=1.5) as session:
        model.script(read(), "Done.")
        assert (await session.prompt("More.")).cost["total"] == 2
        await session.compact()
        cost = (await session.status()).cost
    assert (cost["total"], cost["agent"], cost["compaction"]) == (4, 3, 1)


def test_max_cost_warns_once_and_then_ends_the_run(user, model, repo):
    user.use_model(model, **A_DOLLAR)
    model.script(*(read() for _ in range(4)), call("Write", path="late", content="x"))
    done = user.cake("--max-cost", "5", "go", expect=2)
    assert "spent $5.00" in done.stderr
    assert [warnings(request) for request in model.requests] == [0, 0, 0, 1, 1]
    assert not (repo / "late").exists()


async def test_the_model_hears_of_turns_and_time(user, model, repo):
    user.configure(limits={"max_turns": 4})
    model.script(read(), read(), read(), "Done.")
    await run_task()
    assert [warnings(request) for request in model.requests] == [0, 0, 1, 1]
    assert "2 turns, counting this one" in json.dumps(model.requests[-1])
    async with session_with() as session:
        session.deadline = time.monotonic()
        model.script(read(), "Done.")
        await session.prompt("Go.")
    assert "Left: 0 seconds" in json.dumps(model.requests[-1])


async def test_an_unknown_price_is_never_zero_and_refuses_a_limit(user, model, repo):
    user.use_model(model, **A_DOLLAR)
    add_cheap_model(user, model)
    with pytest.raises(SetupError, match=r"price of model 'cheap'.*price_input"):
        await run_task(max_cost=1)
    assert not model.requests
    model.script(call("Agent", task="Look."))
    done, _ = await run_task()
    assert (done.cost["total"], done.cost["agent"], done.cost["unpriced"]) == (None, 2, ["cheap"])


async def test_a_workspace_is_bounded_as_a_whole(user, model, repo):
    user.use_model(model, **A_DOLLAR)
    async with open_workspace(repo, Options(max_cost=2)) as workspace:
        await workspace.run("echo 1")
        await workspace.check("echo 2")
        with pytest.raises(LimitError):
            await workspace.run("touch late")
        assert workspace.cost() == 2
    assert not (repo / "late").exists()


@pytest.mark.parametrize("amount", [0, -1, float("nan"), float("inf"), "1", True])
def test_a_limit_is_an_amount(amount):
    with pytest.raises(SetupError, match="US dollars above 0"):
        Options(max_cost=amount)
