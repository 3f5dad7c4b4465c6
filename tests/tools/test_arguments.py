import json
import re
import subprocess
import sys
from contextlib import suppress

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake.config.project import Project
from cake.config.settings import Settings
from cake.errors import ToolError
from cake.tools.builtin import builtin_tools


@pytest.fixture
def declared(tmp_path):
    tools = builtin_tools(None, Project(tmp_path, tmp_path), Settings(), None, print)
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
    ]
    assert declared["Bash"].parameters["required"] == ["command"]


def test_what_each_tool_may_do(declared):
    def having(quality):
        return {name for name, tool in declared.items() if getattr(tool, quality)}

    assert having("usable_read_only") == {"Bash", "Read", "Grep", "Glob", "Fetch"}
    assert having("writes") == {"Bash", "Edit", "Write"}
    assert having("concurrent") == {"Read", "Grep", "Glob", "Fetch"}


def test_unused_features_are_not_imported():
    code = "import sys, cake.tools.builtin, cake.core.sandbox.network.proxy; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "cake.tools.fetch" in loaded
    assert not {"h11", "httpx", "psutil", "difflib", "html.parser"} & set(loaded)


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
    ["https://a.test", "a.test/x", "*.a.test", "a.test:443", "a b", "", "u@a.test", "ä.test"],
)
def test_hosts_are_plain_names(declared, host):
    with pytest.raises(ToolError, match="plain ASCII host names"):
        declared["Bash"].parse({"command": "ls", "hosts": [host]})


def test_the_judge_sees_the_whole_call(declared):
    bash = declared["Bash"]
    review = bash.review(
        bash.parse({"command": " ls ", "reason": "r", "hosts": ["A.test.", "a.test"]})
    )
    assert (review.command, review.reason, review.hosts) == (" ls ", "r", ("a.test",))


def test_common_slips_are_understood(declared):
    assert declared["Read"].parse({"path": "7", "start_line": "3", "end_line": None}) == (
        "7",
        3,
        None,
    )
    edits = '[{"old_text": "a", "new_text": ""}]'
    assert declared["Edit"].parse({"path": "f", "edits": edits}).edits == (("a", ""),)
    timeouts = [declared["Bash"].parse({"command": "x", "timeout": t}).timeout for t in (0, 9999)]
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
