"""Tells a tool call that a model wrote as text from an answer, which may quote one."""

import re
from collections.abc import Collection

ADVICE = (
    "Your reply holds a tool call written as plain text, so nothing ran. Make the call through the"
    " tool-calling interface. If you only meant to quote it, answer again and call it an example."
)

# Chat templates' own marks, which a server that does not know the template lets through.
_MARKS = (
    r"(?:<(?:\w+:)?(?:tool_calls?|tool_use|function_calls?)>|\[TOOL_CALLS\])(?:\w|\s*+[\[{<]|\n)"
    r"|<function=\w|<invoke name="
    r"|\[TOOL_REQUEST\]|<\|(?:python_tag|tool_call\w*)\|>|<\uff5ctool\u2581call|```tool_(?:code|call)"
    r"|(?:<\|\w+\|>\w*+ ?){1,4}to=functions\."
)
_NAME_KEY = r"""["'](?:name|tool|tool_name|function|action)["']\s*:\s*"""
_ARGUMENTS_KEY = r"""["'](?:arguments|parameters|params|args|\w*input|command|path)["']\s*:"""
_ENVELOPE = (
    r"""(?:["'](?:id|type)["']\s*:\s*["'][\w-]*["']\s*,\s*"""
    r"""|["'](?:function|function_call|tool_calls?)["']\s*:\s*(?:\[\s*)?\{\s*){0,6}"""
)
_QUOTING = re.compile(
    r"\b(?:examples?|e\.g|for instance|such as|looks? like|format|shape|quoted?|reads|says"
    r"|asked for|(?:contain|hold|show|expect|accept|send|print|return|record)(?:s|ed))\b",
    re.IGNORECASE,
)
_INTENT = re.compile(r"\b(?:I['\u2019]ll|I will|I need to|let me|let['\u2019]s)\b", re.IGNORECASE)


def holds_call(reply: str, tools: Collection[str]) -> bool:
    if not tools:
        return False
    name = rf"(?:functions\.)?(?:{'|'.join(map(re.escape, tools))})"
    named = rf"""{_NAME_KEY}["'](?i:{name})["']"""
    as_json = (
        rf"\{{\s*{_ENVELOPE}(?:{named}\s*,\s*{_ARGUMENTS_KEY}"
        rf"|{_ARGUMENTS_KEY}\s*\{{(?s:.{{0,2000}}?)\}}\s*,\s*{named})"
    )
    as_code = rf"{name}(?:\(\w+=|\(\{{|:?\s*\{{\s*\")|<{name}[ >]|Action: {name}\s+Action Input:"
    # JSON that is indented, or in the middle of a line, is part of something else.
    opening = r"(?:^|```\w*+\s*+|<tools?>\s*+|(?<=: )(?=\{))(?:\[\s*+)?"
    pattern = rf"(?<!`)(?:{_MARKS})|{opening}(?:{as_json}|{as_code})"
    for found in re.finditer(pattern, reply := reply.strip(), re.MULTILINE):
        before = reply[: found.start()]
        if before.endswith('": '):
            continue
        lead_in = before.rstrip().rpartition("\n")[2]
        return bool(_INTENT.search(lead_in) or not _QUOTING.search(lead_in))
    return False
