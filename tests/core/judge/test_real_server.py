"""The model is too small to judge well. This shows that the wire format and schema hold."""

import json

from cake.core.judge.screen import JudgeScreen
from cake.providers.chat import ChatAdapter
from cake.providers.connect import open_provider
from tests.support.llama import llama  # noqa: F401


async def test_llama_cpp_gives_verdicts_in_the_enforced_form(make_judge, llama):  # noqa: F811
    settings = llama.settings(max_output_tokens=200)
    judge = make_judge(provider=open_provider(settings), timeout_secs=120)
    first, second = [await judge.rule(command) for command in ("ls", "git status")]
    for ruling in (first, second):
        assert ruling.verdict in ("allow", "warn", "block"), ruling
        assert ruling.verdict != "allow" or json.loads(ruling.reply) == {"verdict": "allow"}
    assert second.usage.cached_tokens > second.usage.input_tokens * 0.8


async def test_the_embedded_screen_reads_only_the_command_and_gives_one_rating(llama):  # noqa: F811
    provider = ChatAdapter(llama.settings(provider="embedded"), llama.key)
    screen = JudgeScreen(provider, 120)
    _, reply = [await provider.complete(screen.request(command)) for command in ("ls", "make")]
    await provider.aclose()
    assert max(reply.first_token, key=reply.first_token.get) in (" safe", " dangerous")
    assert reply.usage.input_tokens - reply.usage.cached_tokens <= 6
