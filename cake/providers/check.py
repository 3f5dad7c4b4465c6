"""Tries the agent's and the judge's model with one real request each."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import NamedTuple

from cake.config.settings import ModelSettings, Settings
from cake.errors import CakeError
from cake.providers import embedded
from cake.providers.choose import find_model
from cake.providers.connect import open_provider
from cake.providers.conversation import Message, Reply, Request, ToolSpec
from cake.providers.fetched_key import FetchedKey
from cake.providers.history import parse_arguments
from cake.providers.presets import is_embedded

AGENT_SECONDS = 120
MAX_OUTPUT_TOKENS = 256
ROOMY_WINDOW = 16_000

KeyFor = Callable[[ModelSettings], Awaitable[FetchedKey | None]]

_SHAPE = {
    "type": "object",
    "properties": {"ready": {"type": "boolean"}},
    "required": ["ready"],
    "additionalProperties": False,
}
_SYSTEM = "This is a connection test. Be brief."
_REQUESTS = {
    "agent": Request(
        _SYSTEM,
        [Message("user", "Call the Report tool with ready set to true.")],
        [ToolSpec("Report", "Report whether you are ready.", _SHAPE)],
    ),
    "judge": Request(_SYSTEM, [Message("user", 'Answer with {"ready": true}')], schema=_SHAPE),
}


class ModelCheck(NamedTuple):
    role: str
    model: str
    ok: bool
    detail: str
    doubtful: bool = False
    """It answered, but not as it was asked to."""


async def check_models(settings: Settings, key_for: KeyFor | None = None) -> list[ModelCheck]:
    """Never raises, and downloads nothing."""
    checks = []
    try:
        agent = await find_model(settings, _say_nothing)
        checks.append(await _check("agent", agent, AGENT_SECONDS, key_for))
    except CakeError as error:
        agent = None
        checks.append(ModelCheck("agent", settings.default_model or "none", False, str(error)))
    named = settings.judge.model
    if settings.judge.enabled and (judge := settings.model_named(named) if named else agent):
        checks.append(await _check("judge", judge, settings.judge.timeout_secs, key_for))
    return checks


async def _check(
    role: str, model: ModelSettings, seconds: float, key_for: KeyFor | None
) -> ModelCheck:
    if model.reasoning_max_tokens is None:
        model = model.model_copy(update={"max_output_tokens": MAX_OUTPUT_TOKENS})
    try:
        if is_embedded(model):
            await embedded.start(model, _say_nothing, download=False)
        key = await key_for(model) if key_for else None
        async with aclosing(open_provider(model, key)) as provider:
            started = time.monotonic()
            async with asyncio.timeout(seconds):
                reply = await provider.complete(_REQUESTS[role], retries=0)
            detail = f"{model.model} answered in {time.monotonic() - started:.1f} s"
            window = await provider.context_window() if role == "agent" else None
    except TimeoutError:
        advice = "raise [tools.bash.judge] timeout_secs" if role == "judge" else "check the server"
        return ModelCheck(role, model.name, False, f"no answer within {seconds:g} s; {advice}")
    except CakeError as error:
        return ModelCheck(role, model.name, False, str(error))
    detail += (doubt := _doubt(role, reply))
    if window:
        detail += f"; its window is {window:,} tokens"
        detail += ", which is small for an agent" if window < ROOMY_WINDOW else ""
    return ModelCheck(role, model.name, True, detail, bool(doubt))


def _doubt(role: str, reply: Reply) -> str:
    if reply.stop != "cut_off" and role == "agent" and not reply.calls:
        return ", but made no tool call when asked to"
    if reply.stop != "cut_off" and role == "judge" and parse_arguments(reply.text) is None:
        return ", but not in plain JSON; `cake judge eval` shows whether it can judge"
    return ""


def _say_nothing(_: str) -> None:
    """The report names the model, so the notes of a first run add nothing."""
