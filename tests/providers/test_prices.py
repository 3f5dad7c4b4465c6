"""The rates that are kept from the price list give what the list itself would."""

import pytest
from genai_prices.data import providers

from cake.config.paths import cache_dir
from cake.config.settings import ModelSettings
from cake.providers import prices
from cake.providers.conversation import Usage

USAGES = [
    Usage(input_tokens=9000, cached_tokens=5000, cache_write_tokens=700, output_tokens=30),
    Usage(input_tokens=900_000, output_tokens=1),
]


@pytest.fixture(autouse=True)
def new_process(user):
    prices._listing.cache_clear()


def priced(name, usage=USAGES[0], url="https://llm.example/v1"):
    return prices.price_of(ModelSettings(name="m", model=name, base_url=url), usage)


@pytest.mark.parametrize("vendor", ["anthropic", "google", "perplexity"])
def test_each_model_costs_what_the_list_says(vendor):
    (listed,) = (each for each in providers if each.id == vendor)
    for model in listed.models:
        for usage in USAGES:
            found = prices._look_up(model.id, "https://llm.example/v1", usage)
            assert priced(model.id, usage) == (found and pytest.approx(float(found.total_price)))


def test_prices_by_the_hour_are_not_kept():
    assert prices._flat_rates("deepseek-chat", "https://llm.example/v1") == (None, 0)


@pytest.mark.parametrize("name", ["gpt-4o", "house"])
def test_a_later_run_needs_no_list(name, monkeypatch):
    first = priced(name)
    prices._listing.cache_clear()
    monkeypatch.setattr(prices, "_look_up", None)
    assert priced(name) == first


@pytest.mark.parametrize(
    "text", ["rubbish", '{"version":1,"valid_for":"2020-01-01 0","rates":[9,9,9,9],"up_to":99999}']
)
def test_damaged_or_old_rates_are_looked_up_again(text):
    first = priced("gpt-4o")
    (kept,) = (cache_dir() / "prices").iterdir()
    kept.write_text(text)
    prices._listing.cache_clear()
    assert priced("gpt-4o") == first
