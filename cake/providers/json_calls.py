"""Carries tool calls for a llama.cpp model whose chat template has no form for them.

Each reply is one JSON object, held by the server's grammar to either one call or the answer. What
the model quotes stands inside a string, so it cannot be taken for a call.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from cake.providers.adapter import Adapter
from cake.providers.conversation import (
    Delta,
    Item,
    Listener,
    Message,
    ModelItem,
    Reasoning,
    Reply,
    Request,
    ToolCall,
    ToolResult,
    ToolSpec,
)
from cake.providers.history import Json, from_model, parse_arguments
from cake.text import unfence

MAX_PLAN_CHARS = 300
TEMPERATURE = 0.2
"""A model's own default suits chat, and makes a small one invent paths and lines."""

_INSTRUCTIONS = """\
# Tools
You act by calling these tools yourself. An argument marked ? is optional.
{tools}

# Replies
Each reply is one JSON object. It is a call, whose result comes back in <tool_response>:
{{"plan": "I will ...", "name": "TOOL", "arguments": {{...}}}}
or, once the work is done or if it needs no tool, your answer to the user:
{{"plan": "I will answer.", "answer": "..."}}"""

_AS_BEFORE = "You made this call before, and its result is the same. Take the next step instead."
"""Shown the same text again, a small model gives the same reply again."""

_EXAMPLE_TOOLS = {"Glob", "Read", "Edit"}


class JsonCalls:
    """Stands before an adapter, and does nothing where the template can carry calls itself."""

    def __init__(self, adapter: Adapter) -> None:
        self.model = adapter.model
        self._adapter = adapter
        self._needed: bool | None = None

    async def complete(
        self, request: Request, listener: Listener | None = None, *, retries: int = 4
    ) -> Reply:
        if request.tools and self._needed is None and self._adapter.vendor == "llama.cpp":
            self._needed = await self._template_lacks_calls()
        if not (request.tools and self._needed):
            reply = await self._adapter.complete(request, listener, retries=retries)
            if not request.tools or self._needed is not None:
                return reply
            # A server that did not say what it is gets asked only if its first reply has no call.
            self._needed = not reply.calls and await self._template_lacks_calls()
            if not self._needed:
                return reply
            if listener:
                listener(Delta("retry", "the model's template has no tool calls; asking for JSON"))
        if self.model.temperature is None:
            request = request._replace(temperature=TEMPERATURE)
        hear = _Decoder(listener).hear if listener else None
        return _read(await self._adapter.complete(_as_text(request), hear, retries=retries))

    async def context_window(self) -> int | None:
        return await self._adapter.context_window()

    async def aclose(self) -> None:
        await self._adapter.aclose()

    async def _template_lacks_calls(self) -> bool:
        endpoint = self._adapter.endpoint
        match await endpoint.look_up(f"{endpoint.root_path}/props"):
            case {"chat_template_caps": {"supports_tools": tools, "supports_tool_calls": calls}}:
                return not (tools and calls)
        return False


def _as_text(request: Request) -> Request:
    tools = "\n".join(
        f"- {tool.name} {_outline(tool.parameters)}: {tool.description}" for tool in request.tools
    )
    items = list(_as_messages(request.items))
    said = "\n".join([request.system, *(i.content for i in items if isinstance(i, Message))])
    if _EXAMPLE_TOOLS.issubset(tool.name for tool in request.tools):
        start = len(list(takewhile(_is_context, items)))
        items[start:start] = _example()
    return request._replace(
        system=f"{request.system}\n\n{_INSTRUCTIONS.format(tools=tools)}",
        items=items,
        tools=(),
        schema=_reply_schema([_narrowed(tool, said) for tool in request.tools]),
    )


def _is_context(item: Item) -> bool:
    return isinstance(item, Message) and item.role == "developer"


def _example() -> list[Message]:
    """A small model follows a worked task far better than rules."""
    turns = Path(__file__).with_name("json_calls_example.txt").read_text("utf-8").split("\n\n\n")
    return [Message("assistant" if n % 2 else "user", t.strip()) for n, t in enumerate(turns)]


def _narrowed(tool: ToolSpec, said: str) -> ToolSpec:
    """A small model fills in every argument that it may, so an optional one must be called for."""
    if tool.name not in _EXAMPLE_TOOLS:
        return tool
    schema = tool.parameters
    fields = {
        name: field
        for name, field in schema.get("properties", {}).items()
        if name in schema.get("required", ()) or f"{name}=" in said
    }
    return tool._replace(parameters=schema | {"properties": fields})


def _outline(schema: Any) -> str:
    """Far shorter than the schema, which counts where a processor reads the prompt."""
    match schema:
        case {"properties": dict(fields)}:
            required = schema.get("required") or ()
            named = (f"{n}{'' if n in required else '?'}: {_outline(f)}" for n, f in fields.items())
            return f"{{{', '.join(named)}}}"
        case {"items": items}:
            return f"[{_outline(items)}]"
        case {"enum": list(values)}:
            return " | ".join(map(json.dumps, values))
        case {"type": str(kind)}:
            return kind
    return "any"


def _reply_schema(tools: Sequence[ToolSpec]) -> Json:
    def shape(**fields: Json) -> Json:
        fields = {"plan": {"type": "string", "maxLength": MAX_PLAN_CHARS}} | fields
        return {"type": "object", "properties": fields, "required": list(fields)}

    calls = [shape(name={"const": tool.name}, arguments=_embeddable(tool)) for tool in tools]
    return {"type": "object", "anyOf": [*calls, shape(answer={"type": "string"})]}


def _embeddable(tool: ToolSpec) -> Json:
    """A reference counts from the top of its schema, so it would dangle inside another."""
    return {"type": "object"} if '"$ref"' in json.dumps(tool.parameters) else tool.parameters


def _as_messages(items: Sequence[Item]) -> Iterator[Item]:
    calls = {
        item.call_id: (item.name, item.arguments) for item in items if isinstance(item, ToolCall)
    }
    latest: dict[object, ToolResult] = {}
    for is_reply, turn in groupby(items, from_model):
        if is_reply:
            yield from _written(list(turn))
            continue
        for item in turn:
            if isinstance(item, ToolResult):
                call = calls.get(item.call_id, item.call_id)
                before, latest[call] = latest.get(call), item
                is_repeat = before and (before.output, before.images) == (item.output, item.images)
                note = f"\n{_AS_BEFORE}" if is_repeat else ""
                text = f"<tool_response>\n{item.output}\n</tool_response>{note}"
                yield Message("user", text, images=item.images)
            else:
                yield item


def _written(turn: Sequence[Item]) -> Iterator[Message]:
    """As the model would have written it. Another model's turn may hold several calls."""
    plan = "".join(item.text for item in turn if type(item) is Reasoning and not item.opaque)
    text = "\n\n".join(item.content for item in turn if isinstance(item, Message))
    calls: list[Json] = [
        {"name": item.name, "arguments": parse_arguments(item.arguments) or {}}
        for item in turn
        if isinstance(item, ToolCall)
    ]
    for fields in calls or [{"answer": text}]:
        yield Message("assistant", json.dumps({"plan": plan} | fields, ensure_ascii=False))


def _read(reply: Reply) -> Reply:
    """Anything but one whole object in the agreed form is text, and runs nothing."""
    item: ModelItem
    match parse_arguments(unfence(reply.text)) if reply.stop == "end" else None:
        case {"plan": str(plan), "answer": str(answer)}:
            item = Message("assistant", answer)
        case {"plan": str(plan), "name": str(name), "arguments": dict(arguments)}:
            item = ToolCall(f"call_{os.urandom(12).hex()}", name, json.dumps(arguments))
        case _:
            return reply
    thinking = [each for each in reply.items if isinstance(each, Reasoning)]
    return reply._replace(items=[*thinking, Reasoning(plan), item])


class _Decoder:
    """Passes on the plan and the answer as they stream in, without the JSON around them."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._text = ""
        self._told = {"plan": 0, "answer": 0}

    def hear(self, part: Delta | ToolCall) -> None:
        if not isinstance(part, Delta) or part.kind != "text":
            if isinstance(part, Delta) and part.kind == "retry":
                self._text, self._told = "", dict.fromkeys(self._told, 0)
            self._listener(part)
            return
        self._text += part.text
        with suppress(ValueError):
            so_far = from_json(
                self._text.lstrip().removeprefix("```json"), allow_partial="trailing-strings"
            )
            for key, told in self._told.items():
                if isinstance(so_far, dict) and (news := str(so_far.get(key, ""))[told:]):
                    self._told[key] += len(news)
                    self._listener(Delta("text" if key == "answer" else "thinking", news))
