"""What both stages share: their shipped instructions and examples, and one timed request."""

import asyncio
import json

from cake.config.paths import shipped
from cake.providers.conversation import Message, Provider, Reply, Request
from cake.providers.throttle import paced

CONTROL_TOKEN = "<|"
"""A local server would read a text such as <|im_end|> as the end of the turn."""


def as_data(value: object) -> str:
    """ASCII JSON, which spells out invisible and look-alike characters."""
    return json.dumps(value, separators=(",", ":")).replace(CONTROL_TOKEN, "\\u003c|")


def rubric_text(name: str) -> str:
    return shipped(f"rubric/{name}").read_text(encoding="utf-8").strip()


def examples(stage: str) -> list[Message]:
    """As past turns, from which a small model learns far more than from its instructions."""
    turns = []
    for line in rubric_text(f"examples/{stage}.jsonl").splitlines():
        asked, answer = (
            part if isinstance(part, str) else as_data(part) for part in json.loads(line)
        )
        turns += [Message("user", asked), Message("assistant", answer)]
    return turns


async def complete_within(seconds: float, provider: Provider, request: Request) -> Reply:
    """One attempt. A batch's wait for its rate limit does not count against `seconds`."""

    async def send() -> Reply:
        async with asyncio.timeout(seconds):
            return await provider.complete(request, retries=0)

    return await paced(provider.model, send)
