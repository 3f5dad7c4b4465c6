"""Turns what the model wrote into a call of a known tool with valid arguments."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cake.core.gate.tool import Tool
from cake.errors import ToolError
from cake.providers.conversation import ToolCall


@dataclass
class Checked:
    """A valid call. Hooks may rewrite it, and add notes for its result."""

    call_id: str
    tool: Tool[Any]
    arguments: dict[str, Any]
    args: Any
    notes: list[str] = field(default_factory=list)

    @property
    def hook_fields(self) -> dict[str, Any]:
        arguments = self.tool.as_used(self.arguments, self.args)
        return {
            "match": self.tool.name,
            "tool_name": self.tool.name,
            "tool_use_id": self.call_id,
            "tool_input": arguments,
            "tool_input_json": json.dumps(arguments),
        }


def parse_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise ToolError(f"the arguments are not valid JSON ({error}); send them again") from error
    if not isinstance(arguments, dict):
        raise ToolError("the arguments must be a JSON object")
    return arguments


def validate(call: ToolCall, tools: Mapping[str, Tool[Any]]) -> Checked:
    if call.name not in tools:
        raise ToolError(f"no tool is called {call.name!r}; use one of: {', '.join(tools)}")
    tool, arguments = tools[call.name], parse_arguments(call.arguments)
    return Checked(call.call_id, tool, arguments, tool.parse(arguments))
