import json
import re
from contextlib import suppress

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake.config.project import Project
from cake.config.settings import Settings
from cake.errors import ToolError
from cake.tools.builtin import BUILTIN_NAMES, builtin_tools


@pytest.fixture
def declared(tmp_path):
    tools = builtin_tools(None, Project(tmp_path, tmp_path), Settings(), None, print, jobs=object())
    return {tool.name: tool for tool in tools}


def test_specs_are_valid_and_small(declared):
    specs = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        for tool in declared.values()
    ]
    assert len(json.dumps(specs)) < 4500
    for spec in specs:
        jsonschema.Draft202012Validator.check_schema(spec["parameters"])
    assert list(declared["Bash"].parameters["properties"]) == [
        "command",
        "timeout",
        "reason",
        "hosts",
        "background",
    ]
    assert declared["Bash"].parameters["required"] == ["command"]


def test_what_each_tool_may_do(declared):
    def having(quality):
        return {name for name, tool in declared.items() if getattr(tool, quality)}

    assert having("usable_read_only") == {"Bash", "Job", "Read", "Grep", "Glob", "Fetch"}
    assert having("writes") == {"Bash", "Edit", "Write"}
    assert having("concurrent") == {"Read", "Grep", "Glob", "Fetch"}


def test_schemas_hold_only_what_every_provider_accepts(declared):
    text = {"type": "string"}
    edit = {"type": "object", "properties": {"old_text": text, "new_text": text}}
    edits = {"type": "array", "items": edit | {"required": ["old_text", "new_text"]}}
    assert declared["Edit"].parameters == {
        "type": "object",
        "properties": {"path": text, "edits": edits},
        "required": ["path", "edits"],
    }
    end_line = declared["Read"].parameters["properties"]["end_line"]
    assert end_line == {"type": "integer", "description": "Inclusive."}


def test_the_names_are_those_of_the_tools(declared):
    assert tuple(declared) == BUILTIN_NAMES


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Read", {"file_path": "a"}, "`file_path` is unknown, `path` is missing. The arguments"),
        ("Bash", {"command": "ls", "cwd": "sub"}, "`cwd` is unknown"),
        ("Bash", {"command": ["ls"]}, '`command` must be a JSON string, not ["ls"]'),
        ("Bash", {"command": " \n"}, "must not be empty"),
        ("Bash", {"command": "echo \0"}, "NUL byte"),
        ("Bash", {"command": "é" * 60_001}, "120,002 bytes and the limit is 120,000"),
        ("Bash", {"command": "echo \ud800"}, "surrogate"),
        ("Write", {"path": "a", "content": "\ud800"}, "`content` holds half of a surrogate"),
        ("Bash", {"command": "ls", "\ud800": 1}, "surrogate"),
        ("Bash", {"command": "ls", "timeout": 10**400}, "must be a JSON number"),
        ("Bash", {"command": "ls", "reason": "r" * 2001}, "at most 2,000 characters, not 2,001"),
        ("Edit", {"path": "a", "edits": [3]}, "`edits[0]` must be a JSON object, not 3"),
        ("Bash", {"command": "ls", "timeout": True}, "must be a JSON number"),
        ("Bash", {"command": "ls", "timeout": "NaN"}, "must be a JSON number"),
        ("Bash", {"command": "ls", "hosts": "a.test"}, "must be a JSON array"),
        ("Read", {"path": "a", "start_line": 1.5}, "must be a JSON integer"),
        ("Read", {"path": "a", "start_line": -3}, "at least 0"),
        ("Edit", {"path": "a", "edits": []}, "`edits` must not be empty"),
        ("Edit", {"path": "a", "edits": [{"old_text": "a"}]}, "`edits[0].new_text` is missing"),
        ("Edit", {"path": "a", "edits": [{}] * 21}, "at most 20 items, not 21"),
    ],
)
def test_bad_arguments_say_what_to_change(declared, name, arguments, message):
    with pytest.raises(ToolError, match=re.escape(message)):
        declared[name].parse(arguments)


@pytest.mark.parametrize(
    "host",
    ["https://a.test", "a.test/x", "*.a.test", "a.test:0", "a b", "", "u@a.test", "ä.test"],
)
def test_hosts_are_plain_names(declared, host):
    with pytest.raises(ToolError, match="plain ASCII host names"):
        declared["Bash"].parse({"command": "ls", "hosts": [host]})


def test_the_judge_sees_the_whole_call(declared):
    bash = declared["Bash"]
    judged = bash.to_judge(
        bash.parse({"command": " ls ", "reason": "r", "hosts": ["A.test.", "a.test"]})
    )
    assert (judged.command, judged.reason, judged.hosts) == (" ls ", "r", ("a.test",))


def test_common_slips_are_understood(declared):
    args = declared["Read"].parse({"path": "7", "start_line": "3", "end_line": None})
    assert args.model_dump() == {"path": "7", "start_line": 3, "end_line": None}
    assert declared["Read"].parse({"path": "f", "end_line": 3.0}).end_line == 3
    edits = '[{"old_text": "a", "new_text": ""}]'
    (edit,) = declared["Edit"].parse({"path": "f", "edits": edits}).edits
    assert (edit.old_text, edit.new_text) == ("a", "")
    timeouts = [declared["Bash"].parse({"command": "x", "timeout": t}).seconds for t in (0, 9999)]
    assert timeouts == [1, 600]


KEYS = st.sampled_from(["old_text", "new_text", "other"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


VALID = {
    "Bash": {"command": "ls"},
    "Read": {"path": "f"},
    "Edit": {"path": "f", "edits": [{"old_text": "a", "new_text": "b"}]},
    "Fetch": {"url": "https://a.test"},
}


@settings(max_examples=200)
@given(VALUES)
def test_any_value_of_any_argument_is_parsed_or_refused(declared, value):
    for name, valid in VALID.items():
        tool = declared[name]
        for key in tool.parameters["properties"]:
            with suppress(ToolError):
                assert isinstance(tool.describe(tool.parse(valid | {key: value})), str)
