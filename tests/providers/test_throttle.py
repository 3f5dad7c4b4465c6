import asyncio

import pytest

from cake.config.settings import ModelSettings
from cake.providers import throttle
from cake.providers.conversation import ProviderError, Reply, Usage
from cake.providers.throttle import RateLimited, Throttle, paced

MODEL = ModelSettings(name="m", model="m", base_url="http://model.test")


async def answer():
    return Reply([], Usage())


async def test_one_refusal_holds_back_every_other_request():
    shared, sent = Throttle(), []

    async def refuse():
        sent.append(1)
        raise RateLimited("429", retryable=True, retry_after=600)

    with shared.applied():
        requests = [asyncio.create_task(paced(MODEL, refuse)) for _ in range(3)]
    await asyncio.sleep(0)
    assert (sent, shared.seconds_to_wait > 0) == ([1], True)
    assert await paced(MODEL, answer)
    shared.stop("enough")
    assert list(map(str, await asyncio.gather(*requests, return_exceptions=True))) == ["enough"] * 3


async def test_refusals_are_outlasted_until_they_amount_to_a_quota(monkeypatch):
    monkeypatch.setattr(throttle, "FIRST_PAUSE_SECONDS", 0.001)
    waits = [0.001] * 20

    async def send():
        if waits:
            raise RateLimited("429", retryable=True, retry_after=waits.pop())
        return await answer()

    with (shared := Throttle()).applied():
        assert await paced(MODEL, send)
        waits.append(86_400)
        with pytest.raises(ProviderError):
            await paced(MODEL, send)
    assert "over an hour" in shared.stopped


async def test_a_request_that_starts_during_another_is_throttled_too():
    async def start_another():
        shared.stop("enough")
        with pytest.raises(ProviderError, match="enough"):
            await asyncio.create_task(paced(MODEL, answer))
        return await paced(MODEL, answer)

    with (shared := Throttle()).applied():
        assert await paced(MODEL, start_another)
