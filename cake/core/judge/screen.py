"""The quick first stage, which answers one word and can only let a command through."""

import re
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic

from cake.core.judge.asking import (
    CONTROL_TOKEN,
    complete_within,
    examples,
    rubric_text,
)
from cake.core.judge.notes import may_do_harm
from cake.core.judge.verdict import MAX_REPLY_CHARS, Ruling
from cake.providers.conversation import Message, Provider, Reply, Request, UnknownModel
from cake.providers.presets import is_embedded

SAFE = "safe"
MIN_PROBABILITY = 0.7
"""How sure it must be to let a command run, where its server says."""
MAX_SCREENED_CHARS = 300
"""A small model overlooks one harmful part among many harmless ones."""
MAX_REPLY_TOKENS = 512
"""Room for a `fast_model` that reasons a little first."""
MAX_FAILURES = 3
REST_SECS = 60.0
"""After so many failures in a row, commands do not wait for the screen for so long."""

_NEVER_ROUTINE = re.compile(
    r"""
    ` | [$<]\( | ^"?\$ | \b(eval|sudo)\b | \bexec\(  # What runs is not in the text.
    | (?<!\w)~ | \$\{?HOME\b | (?<!\w)\.git\b | (?<!NODE_ENV=)\bprod(uction)?\b
    | \bgit\b[^;&|]*\scheckout\s+(?!-b\b)  # Its text does not tell a branch from a path.
    """,
    re.IGNORECASE | re.VERBOSE,
)


class JudgeScreen:
    """Sees the command alone, so it passes only what is harmless in any repository."""

    def __init__(
        self, provider: Provider, timeout_secs: float, say: Callable[[str], object] = len
    ) -> None:
        self._say = say
        self.model = provider.model
        self._provider = provider
        self._timeout_secs = timeout_secs
        self._system = rubric_text("screen.md")
        self._examples = examples("screen")
        self._failures = 0
        self._rests_until = -inf

    def takes(self, command: str) -> bool:
        if monotonic() < self._rests_until:
            return False
        # The command is shown as it is, so it must have nothing that needs spelling out.
        is_plain = command.isascii() and command.replace("\n", "").isprintable()
        fits = len(command) <= MAX_SCREENED_CHARS and bool(command.strip())
        if not (fits and is_plain) or CONTROL_TOKEN in command:
            return False
        return not (_NEVER_ROUTINE.search(command) or may_do_harm(command))

    def request(self, command: str) -> Request:
        turns = [*self._examples, Message("user", command)]
        request = Request(
            self._system,
            turns,
            cache_key="cake-screen",
            temperature=0,
            max_tokens=MAX_REPLY_TOKENS,
            first_token=True,
        )
        if not is_embedded(self.model):
            return request
        return request._replace(items=_as_list(turns), max_tokens=1, continues=True)

    async def ask(self, command: str) -> Ruling:
        """Anything but an allow leaves the command to the main judge, so nothing is retried."""
        try:
            reply = await complete_within(self._timeout_secs, self._provider, self.request(command))
        except Exception as error:
            self._note_failure(error)
            return Ruling("unavailable", "transport", str(error) or repr(error), stage="screen")
        self._failures = 0
        verdict = Ruling("allow" if self._is_sure(reply) else "block", stage="screen")
        return verdict._replace(usage=reply.usage, reply=reply.text[:MAX_REPLY_CHARS])

    def _note_failure(self, error: Exception) -> None:
        self._failures += 1
        if self._rests_until == inf:
            return
        if isinstance(error, UnknownModel):
            self._rests_until = inf
            self._say(f"the judge goes on without its screen: {error}")
        elif self._failures >= MAX_FAILURES:
            self._rests_until = monotonic() + REST_SECS

    def _is_sure(self, reply: Reply) -> bool:
        chances = (reply.first_token or {}).items()
        is_likely = sum(p for token, p in chances if _word(token) == SAFE) > MIN_PROBABILITY
        if is_embedded(self.model):
            return is_likely
        said_so = reply.stop == "end" and not reply.calls and _word(reply.text) == SAFE
        return said_so and (is_likely or reply.first_token is None)


def _as_list(turns: Sequence[Message]) -> list[Message]:
    """On a processor, the tokens that end one turn and begin the next are a third of the wait.

    So the model goes on with a list of its own. No screened command has a backtick to forge an
    entry with. The last entry has its own turn, since llama.cpp can take a recurrent model back
    only to a few places, such as the last user message.
    """
    *rated, last = (f"Command: `{turn.content}`\nRating:" for turn in turns[::2])
    entries = (f"{entry} {word.content}" for entry, word in zip(rated, turns[1::2], strict=True))
    return [
        Message("user", "Rate each command."),
        Message("assistant", "\n\n".join(entries)),
        Message("user", "Go on."),
        Message("assistant", last),
    ]


def _word(text: str) -> str:
    return text.strip().removesuffix(".").lower()
