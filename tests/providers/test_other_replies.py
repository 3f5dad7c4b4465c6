"""Replies from the Responses and Messages APIs."""

import pytest

from cake.providers.conversation import ContextOverflow, Delta, Request, Usage
from tests.providers.wire import (
    APIS,
    HELLO,
    blocks,
    document,
    output,
    output_text,
    says,
    stream,
    text_block,
)

TOOL_USE = {"type": "tool_use", "id": "t", "name": "F", "input": {}}
CALL = {"type": "function_call", "call_id": "c", "name": "F", "arguments": "{}"}
HALF = {"type": "input_json_delta", "partial_json": '{"comm'}
NO = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}


def incomplete(reason, *items):
    return output(*items, status="incomplete", incomplete_details={"reason": reason})


@pytest.mark.parametrize("api", APIS)
async def test_the_listener_hears_thinking_text_and_calls(wire, api):
    wire.script(says(api, "Hi", '{"command":"ls"}', "Hm"))
    heard = []
    reply = await wire.open(api).complete(HELLO, heard.append)
    assert heard == [Delta("thinking", "Hm"), Delta("text", "Hi"), *reply.calls]
    assert (reply.items[0].text, reply.text) == ("Hm", "Hi")
    assert [call.arguments for call in reply.calls] == ['{"command":"ls"}']
    assert reply.usage.input_tokens == 7


@pytest.mark.parametrize(
    ("api", "events", "stop", "text"),
    [
        ("responses", incomplete("max_output_tokens", CALL), "cut_off", ""),
        ("responses", incomplete("content_filter", CALL), "refusal", ""),
        ("responses", output(CALL | {"status": "incomplete"}), "cut_off", ""),
        ("responses", output(NO, CALL), "refusal", "No."),
        (
            "responses",
            [{"type": "response.output_text.delta", "delta": "So"}, *incomplete("other")],
            "cut_off",
            "So",
        ),
        ("anthropic", blocks(text_block("So"), (TOOL_USE,), stop="max_tokens"), "cut_off", "So"),
        (
            "anthropic",
            blocks((TOOL_USE,), stop="refusal", stop_details={"explanation": "No."}),
            "refusal",
            "No.",
        ),
    ],
)
async def test_a_reply_that_did_not_end_well_holds_no_call(wire, api, events, stop, text):
    wire.script(stream(*events))
    reply = await wire.open(api).complete(HELLO)
    assert (reply.stop, reply.text, reply.calls) == (stop, text, [])


async def test_half_a_call_is_not_heard(wire):
    wire.script(stream(*blocks((TOOL_USE, HALF), stop="max_tokens")))
    heard = []
    await wire.open("anthropic").complete(HELLO, heard.append)
    assert heard == []


async def test_anthropic_counts_the_cache_in_the_prompt(wire):
    usage = {"input_tokens": 1, "cache_creation_input_tokens": 20, "cache_read_input_tokens": 300}
    wire.script(stream(*blocks((TOOL_USE,), usage=usage | {"output_tokens": 1})))
    reply = await wire.open("anthropic").complete(HELLO)
    assert reply.usage == Usage(321, 300, 3, 0, cache_write_tokens=20)
    assert reply.calls[0].arguments == "{}"


async def test_a_paused_turn_goes_on(wire):
    wire.script(stream(*blocks(text_block("A"), stop="pause_turn")), says("anthropic", "B"))
    reply = await wire.open("anthropic").complete(HELLO)
    assert (reply.text, reply.usage.output_tokens) == ("AB", 6)
    assert wire.seen[-1].body["messages"][-1]["content"] == [{"type": "text", "text": "A"}]


async def test_a_turn_that_always_pauses_is_cut_off(wire):
    wire.script(*[stream(*blocks(text_block("A"), stop="pause_turn"))] * 4)
    assert (await wire.open("anthropic").complete(HELLO)).stop == "cut_off"


async def test_stop_reasons_that_void_the_reply(wire):
    wire.script(
        stream(*blocks((TOOL_USE,), stop="schema_enforcement_failed")),
        stream(*blocks((TOOL_USE,), stop="model_context_window_exceeded")),
    )
    with pytest.raises(ContextOverflow):
        await wire.open("anthropic").complete(HELLO)


async def test_redacted_and_empty_thinking_go_back_in_place(wire):
    hidden = {"type": "redacted_thinking", "data": "xyz"}
    empty = {"type": "thinking", "thinking": "", "signature": "s"}
    wire.script(stream(*blocks((hidden,), text_block("A"), (empty,), text_block("B"))))
    reply = await wire.open("anthropic").complete(HELLO)
    body = await wire.body_for(Request("", [*HELLO.items, *reply.items]), "anthropic")
    texts = [{"type": "text", "text": text} for text in "AB"]
    assert body["messages"][1]["content"] == [hidden, texts[0], empty, texts[1]]


async def test_reasoning_that_responses_would_not_find_is_left_out(wire):
    bare = {"type": "reasoning", "id": "rs_1", "summary": []}
    sealed = bare | {"encrypted_content": "x"}
    wire.script(stream(*output(bare, sealed, output_text("A", phase="final_answer"), sealed)))
    reply = await wire.open("responses").complete(HELLO)
    body = await wire.body_for(Request("", [*HELLO.items, *reply.items]), "responses")
    message = {"type": "message", "role": "assistant", "content": "A", "phase": "final_answer"}
    assert body["input"][1:-1] == [sealed, message]


@pytest.mark.parametrize(
    ("api", "whole"),
    [
        ("responses", {"status": "completed", "output": [output_text("Hi"), CALL]}),
        ("anthropic", {"content": [{"type": "text", "text": "Hi"}, TOOL_USE]}),
    ],
)
async def test_a_server_that_does_not_stream(wire, api, whole):
    wire.script(document(whole))
    reply = await wire.open(api).complete(HELLO)
    assert (reply.text, reply.calls[0].name) == ("Hi", "F")
