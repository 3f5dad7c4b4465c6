"""Tool calls for a chat template that has no form for them."""

import json
import re
from contextlib import aclosing

import pytest

from cake.providers.connect import open_provider
from cake.providers.conversation import Message, Request, ToolCall, ToolResult, ToolSpec
from tests.providers.wire import BASH, delta, says, stream
from tests.support.llama import llama  # noqa: F401

API = "chat_completions"
ASKED = Request("Be brief.", [Message("user", "List the files")], [BASH])
CALL = json.dumps({"plan": "I will look.", "name": "Bash", "arguments": {"command": "ls"}})


def template(wire, tools=True, calls=False):
    caps = {"supports_tools": tools, "supports_tool_calls": calls}
    wire.pages["/props"] = {"chat_template_caps": caps}


def by_letter(text, finish="stop"):
    return stream(*(delta(content=letter) for letter in text), delta(finish), "[DONE]")


@pytest.mark.parametrize("caps", [(True, False), (False, True), (False, False)])
async def test_a_call_and_its_result_travel_as_plain_messages(wire, caps):
    template(wire, *caps)
    provider = wire.open(provider="llama.cpp")
    wire.script(by_letter(CALL), by_letter(CALL))
    reply = await provider.complete(ASKED)
    (call,) = reply.calls
    assert (call.name, json.loads(call.arguments), reply.text) == ("Bash", {"command": "ls"}, "")

    items = [*ASKED.items, *reply.items, ToolResult(call.call_id, "a.py")]
    await provider.complete(ASKED._replace(items=items))
    body = wire.seen[-1].body
    system, _, said, result = body["messages"]
    assert "tools" not in body and "- Bash {command?: string}: Run it." in system["content"]
    assert said == {"role": "assistant", "content": CALL}
    assert result == {"role": "user", "content": "<tool_response>\na.py\n</tool_response>"}
    assert len(wire.looked_up) == 1


@pytest.mark.parametrize(
    ("text", "finish"),
    [
        (json.dumps({"plan": CALL, "answer": CALL}), "stop"),
        (f"The file says: {CALL}", "stop"),
        (f"{CALL} is what it says.", "stop"),
        (f"<tool_call>{CALL}</tool_call>", "stop"),
        (CALL, "length"),
    ],
)
async def test_a_quoted_or_cut_off_call_is_no_call(wire, text, finish):
    template(wire)
    wire.script(by_letter(text, finish))
    heard = []
    reply = await wire.open(provider="llama.cpp").complete(ASKED, heard.append)
    assert CALL in reply.text
    assert not any(isinstance(each, ToolCall) for each in (*reply.items, *heard))


@pytest.mark.parametrize("form", ["{}", "```json\n{}\n```"])
async def test_the_answer_streams_without_its_json(wire, form):
    template(wire)
    answer = 'Say "é"\n\U0001f370'
    wire.script(by_letter(form.format(json.dumps({"plan": "Done.", "answer": answer}))))
    heard = []
    reply = await wire.open(provider="llama.cpp").complete(ASKED, heard.append)
    assert "".join(part.text for part in heard if part.kind == "text") == reply.text == answer
    assert "".join(part.text for part in heard if part.kind == "thinking") == "Done."


async def test_a_call_that_brings_nothing_new_is_pointed_out(wire):
    template(wire)
    wire.script(by_letter(CALL))
    items = list(ASKED.items)
    for n, (command, output) in enumerate([("ls", "a"), ("pwd", "a"), ("ls", "a"), ("ls", "b")]):
        call = ToolCall(str(n), "Bash", json.dumps({"command": command}))
        items += [call, ToolResult(call.call_id, output)]
    await wire.open(provider="llama.cpp").complete(ASKED._replace(items=items))
    results = wire.seen[-1].body["messages"][3::2]
    assert ["call before" in each["content"] for each in results] == [False, False, True, False]


async def test_a_template_with_calls_is_left_to_carry_them(wire):
    template(wire, calls=True)
    assert "response_format" not in await wire.body_for(ASKED, provider="llama.cpp")
    assert wire.seen[-1].body["tools"]


async def test_an_unnamed_server_is_found_out_by_its_first_reply(wire):
    template(wire)
    wire.script(says(API, "<tool_call>ls</tool_call>"), by_letter(CALL))
    heard = []
    assert (await wire.open().complete(ASKED, heard.append)).calls
    assert [part.kind for part in heard[:2]] == ["text", "retry"]


async def test_the_real_server_enforces_the_form(request):
    """This model's template has no tools. A schema that the server refused would be left out."""
    linked = {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"type": "string"}}}
    settings = request.getfixturevalue("llama").settings(provider="llama.cpp", max_output_tokens=8)
    async with aclosing(open_provider(settings)) as provider:
        reply = await provider.complete(ASKED._replace(tools=[BASH, ToolSpec("Mine", "", linked)]))
    assert re.match(r'\s*(```json\s*)?{\s*"plan', reply.text)


async def test_a_worked_task_comes_first_and_arguments_wait_until_called_for(wire):
    template(wire)
    fields = {"path": {"type": "string"}, "start_line": {"type": "integer"}}
    shape = {"type": "object", "properties": fields, "required": ["path"]}
    tools = [ToolSpec(name, "Do it.", shape) for name in ("Glob", "Read", "Edit")]
    provider = wire.open(provider="llama.cpp")
    for task, offered in (("Mend it", False), ("Go on with start_line=9", True)):
        wire.script(by_letter(CALL))
        items = [Message("developer", "Facts."), Message("user", task)]
        await provider.complete(Request("Be brief.", items, tools))
        body = wire.seen[-1].body
        system, practice, *_, last = (message["content"] for message in body["messages"])
        assert system.endswith("Facts.") and "practice" in practice and last.endswith(task)
        assert ("start_line" in json.dumps(body["response_format"])) == offered
