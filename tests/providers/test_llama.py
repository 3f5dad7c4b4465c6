"""All three adapters against the real llama.cpp server."""

import asyncio
import json
from contextlib import aclosing

import pytest

from cake.providers.anthropic import AnthropicAdapter
from cake.providers.chat import ChatAdapter
from cake.providers.connect import open_provider
from cake.providers.conversation import (
    ContextOverflow,
    Message,
    ProviderError,
    Request,
    ToolCall,
    ToolResult,
)
from cake.providers.responses import ResponsesAdapter
from cake.providers.scaling import prepare
from tests.providers.wire import APIS, BASH, HELLO
from tests.support.images import png
from tests.support.llama import KEY_VARIABLE, WINDOW, llama  # noqa: F401


@pytest.fixture
def opened(request):
    server = request.getfixturevalue("llama")
    return lambda api, **fields: aclosing(open_provider(server.settings(api_type=api, **fields)))


@pytest.mark.parametrize("api", APIS)
async def test_a_conversation(llama, api):  # noqa: F811
    # The bare adapter, since this model's template would have its calls carried as JSON.
    adapters = zip(APIS, (ChatAdapter, ResponsesAdapter, AnthropicAdapter), strict=True)
    settings = llama.settings(api_type=api, max_output_tokens=3)
    async with aclosing(dict(adapters)[api](settings)) as provider:
        items = [
            Message("developer", "House rules."),
            Message("user", "List the files \udc80"),
            ToolCall("call.1", "Bash", '{"command": "l'),
            ToolResult("call.1", "a.py"),
            Message("user", "Now tell a long story."),
        ]
        for _ in range(2):
            heard = []
            reply = await provider.complete(Request("Hi.", items, [BASH]), heard.append, retries=0)
            assert reply.text == "".join(piece.text for piece in heard) != ""
            assert (reply.stop, reply.usage.output_tokens) == ("cut_off", 3)
            items += [*reply.items, Message("user", "Tell it at length.")]
        assert 0 < reply.usage.cached_tokens < reply.usage.input_tokens
        assert await provider.context_window() == WINDOW
        await asyncio.gather(*(provider.complete(HELLO, retries=0) for _ in range(3)))
        with pytest.raises(ContextOverflow):
            await provider.complete(Request("", [Message("user", "word " * WINDOW)]))


@pytest.mark.parametrize("api", ["chat_completions", "responses"])
async def test_a_schema_is_enforced(opened, api):
    async with opened(api, provider="llama.cpp") as provider:
        schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
        schema["additionalProperties"] = False
        reply = await provider.complete(Request("", HELLO.items, schema=schema))
    assert (json.loads(reply.text), reply.stop) == ({"a": 1}, "end")


@pytest.mark.parametrize("api", APIS)
async def test_a_wrong_key_is_refused(opened, monkeypatch, api):
    monkeypatch.setenv(KEY_VARIABLE, "wrong-key")
    async with opened(api) as provider:
        with pytest.raises(ProviderError, match="HTTP 401"):
            await provider.complete(HELLO)


@pytest.mark.parametrize("api", APIS)
async def test_a_model_without_vision_answers_all_the_same(opened, api):
    images = (prepare("red.png", png()),)
    asked, read = Message("user", "Look."), ToolCall("a", "Bash", "{}")
    for items in (
        [asked._replace(images=images)],
        [asked, read, ToolResult("a", "x", False, images)],
    ):
        async with opened(api, max_output_tokens=1) as provider:
            heard = []
            reply = await provider.complete(Request("Hi.", items), heard.append, retries=0)
            assert reply.usage.input_tokens and "without the images" in heard[0].text
