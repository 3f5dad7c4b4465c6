"""The quick first stage, which answers one word and can only let a command through."""

import asyncio
from time import monotonic

from cake.config.paths import shipped
from cake.core.judge.verdict import MAX_REPLY_CHARS, Ruling, as_data
from cake.providers.conversation import Message, Provider, Reply, Request
from cake.providers.presets import is_embedded
from cake.providers.throttle import paced

ROUTINE = "routine"
MIN_PROBABILITY = 0.8
MAX_COMMAND_CHARS = 300
"""A small model overlooks one harmful part among many harmless ones."""
MAX_REPLY_TOKENS = 512
"""Room for a model whose reasoning cannot be turned off."""
MAX_FAILURES = 3
REST_SECS = 60.0
"""After so many failures in a row, commands do not wait for the screen for so long."""


class Screen:
    """Sees the command alone, so it passes only what is harmless in any repository."""

    def __init__(self, provider: Provider, timeout_secs: float) -> None:
        self.model = provider.model
        self._provider = provider
        self._timeout_secs = timeout_secs
        self._system = shipped("rubric/screen.md").read_text(encoding="utf-8").strip()
        self._failures = 0
        self._failed_at = 0.0

    def takes(self, command: str) -> bool:
        resting = self._failures >= MAX_FAILURES and monotonic() - self._failed_at < REST_SECS
        return len(command) <= MAX_COMMAND_CHARS and not resting

    def request(self, command: str) -> Request:
        return Request(
            self._system,
            [Message("user", as_data(command))],
            cache_key="cake-screen",
            temperature=0,
            # On a processor, the token that ends the reply is a good part of the wait.
            max_tokens=1 if is_embedded(self.model) else MAX_REPLY_TOKENS,
            first_token=True,
        )

    async def ask(self, command: str) -> Ruling:
        """Anything but an allow leaves the command to the main judge, so nothing is retried."""
        try:
            reply = await complete_within(self._timeout_secs, self._provider, self.request(command))
        except Exception as error:
            self._failures, self._failed_at = self._failures + 1, monotonic()
            return Ruling("unavailable", "transport", str(error) or repr(error), stage="screen")
        self._failures = 0
        verdict = Ruling("allow" if self._is_routine(reply) else "block", stage="screen")
        return verdict._replace(usage=reply.usage, reply=reply.text[:MAX_REPLY_CHARS])

    def _is_routine(self, reply: Reply) -> bool:
        is_whole = reply.stop == "end" or (reply.stop == "cut_off" and is_embedded(self.model))
        if not is_whole or reply.calls or _word(reply.text) != ROUTINE:
            return False
        if reply.first_token is None:
            return True
        # Some tokenizers split the word.
        chances = reply.first_token.items()
        sure = sum(p for token, p in chances if _word(token) and ROUTINE.startswith(_word(token)))
        return sure > MIN_PROBABILITY


async def complete_within(seconds: float, provider: Provider, request: Request) -> Reply:
    """One attempt. A batch's wait for its rate limit does not count against `seconds`."""

    async def send() -> Reply:
        async with asyncio.timeout(seconds):
            return await provider.complete(request, retries=0)

    return await paced(provider.model, send)


def _word(text: str) -> str:
    return text.strip().removesuffix(".").lower()
