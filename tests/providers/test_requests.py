import json
from itertools import pairwise, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.providers import history
from cake.providers.conversation import (
    Message,
    Reasoning,
    Request,
    ToolCall,
    ToolResult,
)
from cake.providers.history import EncodedTurns
from cake.providers.schemas import for_anthropic, for_openai
from tests.providers.wire import APIS, BASH, CLOSE, HELLO, KEY, says

SCHEMA = {
    "type": "object",
    "properties": {"minimum": {"type": "integer", "minimum": 1}},
    "required": ["minimum"],
    "additionalProperties": False,
}
AWKWARD = [
    Message("developer", "House rules."),
    Message("user", "One \udc80"),
    Message("user", "Two"),
    Reasoning("Foreign", {"origin": "elsewhere", "signature": "x"}),
    Message("user", ""),
    Message("assistant", " "),
    ToolCall("functions.Bash:0" + "x" * 60, "no such.tool", '{"command": "l'),
    ToolCall("b", "Bash", '{"timeout": NaN}'),
    ToolResult("functions.Bash:0" + "x" * 60, "", is_error=True),
    Message("developer", "A hook's note."),
    ToolResult("b", "fine"),
    Message("assistant", "Done"),
]
SHARED = {"max_output_tokens": 4000, "tool_choice": "required", "parallel_tool_calls": False}
SAMPLING = {"temperature": 0, "top_p": 0.5}
EVERYTHING = {
    "chat_completions": SAMPLING
    | {"stop": ["END"], "seed": 0, "frequency_penalty": 1, "presence_penalty": 0},
    "responses": SAMPLING | {"reasoning_summary": "auto"},
    "anthropic": {"stop": ["END"], "reasoning_max_tokens": 2000},
}


@pytest.mark.parametrize("api", APIS)
async def test_requests_fit_the_vendors_types(wire, api):
    from tests.providers.sdk import BODIES, fits

    vendor = "anthropic" if api == "anthropic" else "openai"
    wire.script(says(api, "Hi", '{"command":"ls"}', None if api == "chat_completions" else "Hm"))
    reply = await wire.open(api, provider=vendor).complete(HELLO)
    items = [*AWKWARD, *HELLO.items, *reply.items, ToolResult("call_1", "done")]
    request = Request("Be brief.", items, [BASH], SCHEMA, "session-1")
    for fields in ({}, SHARED | EVERYTHING[api] | {"reasoning_effort": "high"}):
        body = await wire.body_for(request, api, provider=vendor, **fields)
        assert fits(body, BODIES[api])
        assert b"null" not in wire.seen[-1].raw
        assert b"functions.Bash" not in wire.seen[-1].raw
        assert b"no such.tool" not in wire.seen[-1].raw
    assert not fits(body | {"max_tokenz": 1}, BODIES[api])
    assert not fits(body | {"tools": [body["tools"][0] | {"novel": 1}]}, BODIES[api])


async def test_chat_templates_get_one_system_message_and_alternating_turns(wire):
    messages = (await wire.body_for(Request("Be brief.", AWKWARD)))["messages"]
    roles = "system user assistant user assistant tool tool user assistant user"
    assert [message["role"] for message in messages] == roles.split()
    assert messages[0]["content"] == "Be brief.\n\nHouse rules."
    assert messages[1]["content"] == "One ?\n\nTwo"
    assert [call["function"]["arguments"] for call in messages[4]["tool_calls"]] == ["{}", "{}"]
    assert "A hook's note." in messages[7]["content"]


@pytest.mark.parametrize("items", [AWKWARD, AWKWARD[5:], [AWKWARD[0], *AWKWARD[5:]]])
async def test_anthropic_gets_alternating_turns_and_no_empty_block(wire, items):
    messages = (await wire.body_for(Request("", items), "anthropic"))["messages"]
    assert messages[0]["role"] == messages[-1]["role"] == "user"
    assert all(one["role"] != two["role"] for one, two in pairwise(messages))
    assert [b["type"] for b in messages[-3]["content"]] == ["tool_result", "tool_result", "text"]
    assert messages[-3]["content"][0]["tool_use_id"] == messages[-4]["content"][0]["id"]
    for message in messages:
        assert message["content"]
        assert all(b.get("text", b.get("content", "x")).strip() for b in message["content"])


@pytest.mark.parametrize(("first", "second"), list(product(APIS, APIS)))
async def test_a_session_resumes_on_any_provider(wire, first, second):
    wire.script(says(first, "Hi", '{"command":"ls"}', "Secret plan"))
    reply = await wire.open(first).complete(HELLO)
    request = Request("", [*HELLO.items, *reply.items, ToolResult("call_1", "done")], [BASH])
    sent = json.dumps(await wire.body_for(request, second))
    assert sent.count("call_1") == 2
    assert ("Secret plan" in sent) == (first == second)
    assert ("sealed" in sent) == (first == second != "chat_completions")
    assert "Secret plan" not in json.dumps(await wire.body_for(request, second, model="other"))


async def test_gemini_is_told_that_a_call_came_from_another_model(wire):
    body = await wire.body_for(Request("", AWKWARD), provider="gemini")
    assert "skip_thought_signature_validator" in str(body["messages"][4]["tool_calls"][0])


ITEM = st.sampled_from(AWKWARD)


@given(st.lists(st.tuples(st.integers(0, 12), st.lists(ITEM, max_size=5)), max_size=8))
def test_the_cache_never_changes_what_is_sent(edits):
    def sent(history):
        known, last = history.encode(list(items))
        return known.turns + last

    def translate(turn):
        return [{"turn": repr(turn)}]

    cached, items = EncodedTurns(translate), [AWKWARD[1]]
    for keep, added in edits:
        items = items[: keep + 1] + added
        assert sent(cached) == sent(EncodedTurns(translate))


async def test_old_turns_are_not_encoded_again(wire, monkeypatch):
    encoded = []
    monkeypatch.setattr(history, "replayable_arguments", lambda call: encoded.append(call) or "{}")
    provider, items = wire.open(), [Message("user", "Go")]
    for turn in range(20):
        items += [ToolCall(f"c{turn}", "Bash", "{}"), ToolResult(f"c{turn}", "ok")]
        wire.script(*[says("chat_completions", "ok")] * 2)
        await provider.complete(Request("", [Message("developer", "Rebuilt"), *items]))
        await provider.complete(HELLO)
    assert len(encoded) == 20


async def test_a_long_history_arrives_whole_even_on_a_stale_connection(wire):
    items = [Message(("user", "assistant")[n % 2], f"{n}" * 30_000) for n in range(99)]
    provider = wire.open()
    wire.script(says("chat_completions", "ok"), [CLOSE], says("chat_completions", "ok"))
    for length in (51, 99):
        await provider.complete(Request("", items[:length]), retries=0)
        sent = [message["content"] for message in wire.seen[-1].body["messages"]]
        assert sent == [item.content for item in items[:length]]


def test_schemas_are_fitted():
    assert for_openai(SCHEMA)["strict"]
    assert not for_openai(SCHEMA | {"required": []})["strict"]
    assert not for_openai({"type": "object", "anyOf": [SCHEMA]})["strict"]
    unbounded = SCHEMA | {"properties": {"minimum": {"type": "integer"}}}
    assert for_anthropic({"type": "object", "anyOf": [SCHEMA]}) == {"anyOf": [unbounded]}
    assert unbounded != SCHEMA


async def test_headers_and_paths(wire):
    await wire.body_for(HELLO, "anthropic", provider="anthropic")
    await wire.body_for(HELLO, "anthropic", provider="anthropic", temperature=0.5)
    await wire.body_for(HELLO, "anthropic", base_url=wire.url.removesuffix("v1"))
    await wire.body_for(
        HELLO, base_url=f" {wire.url}/?api-version=1 ", provider_headers={"x_title": "Mine"}
    )
    await wire.body_for(HELLO, "responses", api_key_env=None)
    current, sampled, gateway, azure, keyless = wire.seen
    assert current.headers["authorization"] == f"Bearer {KEY}"
    assert current.headers["anthropic-version"] == "2026-10-21"
    assert sampled.headers["anthropic-version"] == "2023-06-01"
    assert (gateway.path, gateway.headers["x-api-key"]) == ("/v1/messages", KEY)
    assert (azure.path, azure.headers["x-title"]) == ("/v1/chat/completions?api-version=1", "Mine")
    assert (keyless.path, keyless.body["store"]) == ("/v1/responses", False)
    assert "authorization" not in keyless.headers
