"""Every model setting changes the request, or is refused by name."""

from datetime import date

import pytest

from cake.config.settings import ModelSettings
from cake.errors import SetupError
from cake.providers.conversation import Delta, Request
from cake.providers.presets import PRESETS, vendor_of
from tests.providers.wire import APIS, BASH, HELLO, says

REQUEST = Request("Be brief.", HELLO.items, [BASH], cache_key="session-1")
VALUES = {
    "model": "m2",
    "provider_headers": {"X-Team": "a"},
    "providers": ["fast"],
    "max_output_tokens": 5000,
    "temperature": 0,
    "top_p": 0.5,
    "stop": ["END"],
    "seed": 0,
    "frequency_penalty": 0,
    "presence_penalty": 1,
    "tool_choice": "none",
    "parallel_tool_calls": False,
    "response_format": {"type": "json_object"},
    "reasoning_effort": "low",
    "reasoning_summary": "auto",
    "reasoning_max_tokens": 2000,
    "reasoning_enabled": False,
}
TESTED_ELSEWHERE = {
    *("name", "base_url", "api_key_env", "api_type", "provider", "context_window"),
    *("prompt_caching", "reasoning_exclude", "api_key_command"),
    *("price_input", "price_output", "price_cache_read", "price_cache_write"),
}
DIALECTS = [(api, None) for api in APIS] + [
    (preset.get("api_type", "chat_completions"), name) for name, preset in PRESETS.items()
]


@pytest.mark.parametrize(("api", "provider"), [*DIALECTS, ("chat_completions", "openai")])
async def test_each_field_takes_effect_or_is_refused(wire, api, provider):
    assert VALUES.keys() | TESTED_ELSEWHERE == ModelSettings.model_fields.keys()
    await wire.body_for(REQUEST, api, provider=provider)
    for name, value in VALUES.items():
        try:
            await wire.body_for(REQUEST, api, provider=provider, **{name: value})
        except SetupError as error:
            assert f"cannot use {name}" in str(error)
            wire.answers.clear()
        else:
            assert wire.seen[-1] != wire.seen[0], name


@pytest.mark.parametrize(
    ("provider", "fields", "expected"),
    [
        ("openai", {"max_output_tokens": 9}, {"max_completion_tokens": 9}),
        ("ollama", {"max_output_tokens": 9}, {"max_tokens": 9}),
        ("openrouter", {"reasoning_max_tokens": 9}, {"reasoning": {"max_tokens": 9}}),
        ("openrouter", {"providers": ["a"]}, {"provider": {"only": ["a"]}}),
        ("openrouter", {}, {"plugins": [{"id": "context-compression", "enabled": False}]}),
        ("vllm", {"reasoning_max_tokens": 9}, {"thinking_token_budget": 9}),
        ("llama.cpp", {"reasoning_max_tokens": 9}, {"reasoning_budget_tokens": 9}),
        ("deepseek", {"reasoning_enabled": False}, {"thinking": {"type": "disabled"}}),
        ("gemini", {"reasoning_enabled": True}, {"reasoning_effort": "medium"}),
    ],
)
async def test_dialects(wire, provider, fields, expected):
    assert expected.items() <= (await wire.body_for(HELLO, provider=provider, **fields)).items()


async def test_an_unknown_server_gets_common_fields_only(wire):
    body = await wire.body_for(REQUEST)
    assert body.keys() == {"model", "stream", "stream_options", "messages", "tools"}


@pytest.mark.parametrize(
    ("api", "provider", "mark"),
    [
        ("anthropic", None, "'cache_control'"),
        ("responses", None, "session-1"),
        ("chat_completions", "openai", "session-1"),
        ("chat_completions", "openrouter", "'cache_control'"),
        ("chat_completions", "llama.cpp", "'cache_prompt': True"),
    ],
)
async def test_caching_is_on_until_turned_off(wire, api, provider, mark):
    fields = {"provider": provider, "model": "anthropic/claude"}
    assert mark in str(await wire.body_for(REQUEST, api, **fields))
    assert mark not in str(await wire.body_for(REQUEST, api, prompt_caching=False, **fields))


@pytest.mark.parametrize("api", APIS)
async def test_excluded_reasoning_is_hidden_but_still_goes_back(wire, api):
    wire.script(says(api, "Hi", thought="Hmm"))
    heard = []
    reply = await wire.open(api, reasoning_exclude=True).complete(HELLO, heard.append)
    assert (heard, reply.items[0].text) == ([Delta("text", "Hi")], "")
    assert "'Hmm'" in str(await wire.body_for(Request("", [*HELLO.items, *reply.items]), api))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"base_url": "localhost:8080"}, "not a URL"),
        ({"base_url": "http://llm.test:99999"}, "not a URL"),
        ({"base_url": "http://[bad"}, "not a URL"),
        ({"api_key_env": "UNSET_KEY"}, "set the UNSET_KEY environment variable"),
        ({"response_format": {"since": date(2020, 1, 1)}}, "response_format"),
        ({"api_type": "responses", "response_format": {"json_schema": 1}}, "response_format"),
        ({"provider": "olama"}, "unknown provider 'olama'"),
        ({"provider_headers": {"X-A": "a\r\nX-B: b"}}, "entry 'X-A'"),
        ({"provider_headers": {"Content-Length": "1"}}, "entry 'Content-Length'"),
        ({"reasoning_enabled": False, "reasoning_effort": "low"}, "both on and off"),
        ({"api_type": "anthropic", "reasoning_max_tokens": 10}, "at least 1024"),
    ],
)
async def test_settings_that_cannot_work(wire, fields, message):
    with pytest.raises(SetupError, match=message):
        wire.open(**fields)


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_is_recognised(name):
    assert vendor_of(ModelSettings(**PRESETS[name])) == name
