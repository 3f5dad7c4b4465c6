"""What a reply cost, in US dollars. `None` is unknown, and is never taken for free."""

from contextlib import suppress
from urllib.parse import urlsplit

from cake.config.settings import ModelSettings
from cake.core.sandbox.network.addresses import is_local
from cake.errors import SetupError
from cake.providers.conversation import Usage
from cake.providers.presets import is_embedded, vendor_of

_SELF_HOSTED = ("ollama", "llama.cpp", "vllm")


def price_of(model: ModelSettings, usage: Usage) -> float | None:
    """By the entry's prices, else the provider's own figure, else the bundled price list."""
    # Every request has a prompt, so a server that counts none has not said what was used.
    counted = usage.input_tokens > 0
    if model.price_input is not None and model.price_output is not None:
        if counted or model.price_input == model.price_output == 0:
            return _at_own_prices(model, model.price_input, model.price_output, usage)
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


def _at_own_prices(model: ModelSettings, prompt: float, output: float, usage: Usage) -> float:
    read = prompt if model.price_cache_read is None else model.price_cache_read
    write = prompt if model.price_cache_write is None else model.price_cache_write
    fresh = max(usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens, 0)
    return (
        fresh * prompt
        + usage.cached_tokens * read
        + usage.cache_write_tokens * write
        + usage.output_tokens * output
    ) / 1e6


def _at_list_prices(model: ModelSettings, usage: Usage) -> float | None:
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
    for url in (model.base_url, None):
        with suppress(LookupError, ValueError):
            found = genai_prices.calc_price(counts, model.model, provider_api_url=url)
            # The list also names models whose price it does not know.
            if found.total_price or (url and model.model.endswith(":free")):
                return float(found.total_price)
    return None
