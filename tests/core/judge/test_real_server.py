"""The model is too small to judge well. This shows that the wire format and schema hold."""

import json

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
