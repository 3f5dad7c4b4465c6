"""What a reply cost, in US dollars. `None` is unknown, and is never taken for free."""

import hashlib
import os
import re
import sys
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from cake.config.paths import cache_dir
from cake.config.settings import ModelSettings
from cake.core.sandbox.network.addresses import is_local
from cake.errors import CakeError, SetupError
from cake.providers.conversation import Usage
from cake.providers.presets import is_embedded, vendor_of
from cake.store.records import Stored

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation

_SELF_HOSTED = ("ollama", "llama.cpp", "vllm")


class _Rates(NamedTuple):
    """For a million tokens."""

    prompt: float
    cache_read: float
    cache_write: float
    output: float


class _Listing(Stored):
    """What the price list says of one model at one server."""

    valid_for: str
    rates: _Rates | None
    up_to: int
    """For a longer prompt, the list itself must be asked."""


def price_of(model: ModelSettings, usage: Usage) -> float | None:
    """By the entry's prices, else the provider's own figure, else the bundled price list."""
    # Every request has a prompt, so a server that counts none has not said what was used.
    counted = usage.input_tokens > 0
    if model.price_input is not None and model.price_output is not None:
        if counted or model.price_input == model.price_output == 0:
            prompt, cached = model.price_input, (model.price_cache_read, model.price_cache_write)
            read, write = (prompt if price is None else price for price in cached)
            return _at_rates(_Rates(prompt, read, write, model.price_output), usage)
        return usage.charged
    if usage.charged is not None:
        return usage.charged
    if _is_self_hosted(model):
        return 0.0
    return _at_list_prices(model, usage) if counted else None


def require_price(model: ModelSettings) -> None:
    # OpenRouter states the cost in every reply.
    if vendor_of(model) != "openrouter" and price_of(model, Usage(input_tokens=1)) is None:
        raise SetupError(
            f"--max-cost cannot hold, since the price of model {model.name!r} ({model.model}) is"
            " unknown; set price_input and price_output in its [[models]] entry, in US dollars for"
            " a million tokens, or to 0 if it is free"
        )


def _is_self_hosted(model: ModelSettings) -> bool:
    """An address on this machine is not enough, since it may be a gateway to a paid model."""
    if is_embedded(model):
        return True
    if vendor_of(model) not in _SELF_HOSTED or model.model.endswith((":cloud", "-cloud")):
        return False
    with suppress(ValueError):
        return not model.api_key_env or is_local(urlsplit(model.base_url).hostname or "")
    return False


def _at_rates(rates: _Rates, usage: Usage) -> float:
    fresh = max(usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens, 0)
    return (
        fresh * rates.prompt
        + usage.cached_tokens * rates.cache_read
        + usage.cache_write_tokens * rates.cache_write
        + usage.output_tokens * rates.output
    ) / 1e6


def _at_list_prices(model: ModelSettings, usage: Usage) -> float | None:
    url = re.sub(r":\d+(?=/|$)", "", model.base_url)  # The list names no ports.
    listed = _listing(model.model, url, datetime.now(UTC).date().isoformat())
    prompt = max(usage.input_tokens, usage.cached_tokens + usage.cache_write_tokens)
    if prompt <= listed.up_to:
        return listed.rates and _at_rates(listed.rates, usage)
    found = _look_up(model.model, url, usage)
    return float(found.total_price) if found else None


@cache
def _listing(name: str, url: str, day: str) -> _Listing:
    """Kept on the disk, since the list takes 0.2 s to load. Its prices may begin on any day."""
    package = find_spec("genai_prices")
    valid_for = f"{day} {package and package.origin and os.stat(package.origin).st_ctime_ns}"
    path = cache_dir() / "prices" / hashlib.sha256(repr((name, url)).encode()).hexdigest()[:24]
    with suppress(CakeError):
        if (kept := _Listing.load(path)) and kept.valid_for == valid_for:
            return kept
    rates, up_to = _flat_rates(name, url)
    listed = _Listing(valid_for=valid_for, rates=rates, up_to=up_to)
    with suppress(CakeError):
        listed.save(path)
    return listed


def _flat_rates(name: str, url: str) -> tuple[_Rates | None, int]:
    """The rates, found by pricing one token of each kind, and the longest prompt they hold for."""
    from genai_prices.types import TieredPrices, TimeOfDateConstraint

    one, two, read, write, output = (
        _look_up(name, url, usage)
        for usage in (
            Usage(input_tokens=1),
            Usage(input_tokens=2),
            Usage(input_tokens=1, cached_tokens=1),
            Usage(input_tokens=1, cache_write_tokens=1),
            Usage(output_tokens=1),
        )
    )
    if not (one and two and read and write and output):
        return None, 0 if one or read or write or output else sys.maxsize
    conditions = one.model.prices if isinstance(one.model.prices, list) else []
    by_the_hour = any(isinstance(each.constraint, TimeOfDateConstraint) for each in conditions)
    has_fee = two.total_price != 2 * one.total_price
    if by_the_hour or has_fee or any(each.model is not one.model for each in (read, write, output)):
        return None, 0
    tiered = [price for price in vars(one.model_price).values() if isinstance(price, TieredPrices)]
    up_to = min((tier.start for price in tiered for tier in price.tiers), default=sys.maxsize)
    return _Rates(*(float(each.total_price * 10**6) for each in (one, read, write, output))), up_to


def _look_up(name: str, url: str, usage: Usage) -> "PriceCalculation | None":
    # Slow to import. It fetches only through `UpdatePrices`, which cake never uses.
    import genai_prices

    cached = usage.cached_tokens + usage.cache_write_tokens
    counts = genai_prices.Usage(
        input_tokens=max(usage.input_tokens, cached),
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        output_tokens=usage.output_tokens,
    )
    # A server that the list lacks is taken to pass on the price of the model's maker.
    for server in (url, None):
        with suppress(LookupError, ValueError):
            found = genai_prices.calc_price(counts, name, provider_api_url=server)
            # The list also names models whose price it does not know.
            if found.total_price or (server and name.endswith(":free")):
                return found
    return None
