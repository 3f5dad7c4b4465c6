import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.errors import SetupError, ToolError
from cake.extensions import toolbox
from cake.extensions.toolbox import parse_description
from tests.extensions.helpers import (
    all_ended,
    approve,
    json_with,
    load_tools,
    script,
    start,
    use,
    write,
)


def tool(path, description, body="cat", first=""):
    text = description if isinstance(description, str) else json.dumps(description)
    describe = f"{first}\nprintf %s {shlex.quote(text)}"
    return script(path, f'if [ "$TOOLBOX_ACTION" = describe ]; then {describe}; else {body}; fi')


@pytest.fixture
def box(user, repo):
    return user.config / "tools"


async def only(box, description, body="cat"):
    tool(box / "file", description, body)
    tools, warnings = await load_tools(None)
    assert not warnings
    (found,) = tools.values()
    return found


async def test_the_json_form(box, repo):
    args = {"who": ["string", "Whom"], "n": ["integer?", "Times"]}
    body = 'cat; echo "$AGENT $TOOLBOX_ACTION $CAKE_THREAD_ID $AGENT_THREAD_ID $PWD"'
    greet = await only(box, {"name": "greet", "description": "Hi.", "args": args}, body)
    assert (greet.name, greet.description, greet.where) == ("tb__greet", "Hi.", "host")
    assert greet.parameters["required"] == ["who"]
    assert await use(greet, who="Åse", n=None) == f'{{"who":"Åse"}}\ncake execute s1 s1 {repo}\n'
    with pytest.raises(ToolError, match="'who' is a required"):
        greet.parse({})


async def test_the_text_form(box):
    text = (
        "\ufeffname: t\r\n\r\ndescription: a\r\ndescription: b: c\r\nx: string An x\r\ny: boolean?"
    )
    found = await only(box, text)
    assert found.description == "a\nb: c" and found.parameters["required"] == ["x"]
    assert await use(found, x="a=b", y=True, z=[1, 2]) == "x=a=b\ny=true\nz=[1,2]\n"
    for arguments in ({"x": "a\ny=true"}, {"x": "a\r"}, {"x": "", "y=": 1}):
        with pytest.raises(ToolError, match="line breaks"):
            found.parse(arguments)


async def test_input_schema_wins_and_fetches_nothing(box, user):
    target = write(user.home / "schema.json", {"type": "integer"})
    schema = {"properties": {"a": {"enum": [1]}, "b": {"$ref": target.as_uri()}}}
    found = await only(box, {"name": "t", "inputSchema": schema, "args": "ignored"})
    assert found.parameters == {"type": "object"} | schema
    with pytest.raises(ToolError, match=r"\$\.a"):
        found.parse({"a": 2})
    with pytest.raises(ToolError, match="cannot be used"):
        found.parse({"b": 2})


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("", "needs a name"),
        ("name: a b", "needs a name"),
        ({"name": "a" * 61}, "needs a name"),
        ("name: a\nusage", "not `key: value`"),
        ("name: a\nx: string\nx: string", "twice"),
        ("name: a\nx: list Items", "must be one of"),
        ('{"name": "a",}', "not valid JSON"),
        ({"name": "a", "args": {"x": "string"}}, '"type", "description"'),
        ({"name": "a", "timeout": 0}, "timeout"),
        ({"name": "a", "sandboxed": "yes"}, "sandboxed"),
        ({"name": "a", "inputSchema": {"type": "array"}}, "an object"),
        ({"name": "a", "inputSchema": {"required": 1}}, "not a valid schema"),
    ],
)
def test_a_bad_description_says_why(description, message):
    with pytest.raises(ValueError, match=message):
        parse_description(description if isinstance(description, str) else json.dumps(description))


async def test_discovery_order_and_skips(box, user, monkeypatch):
    tool(box / "default", "name: default")
    tool(user.home / "one/b", "name: same", "echo b")
    tool(user.home / "one/a", "name: same", "echo a")
    tool(user.home / "two/0", "name: same", "echo two")
    tool(user.home / "two/1", "name: extra")
    for name in (".hidden", "notes.md", "notes.txt", "folder/inner"):
        tool(user.home / "one" / name, "name: skipped")
    tool(user.home / "one/plain", "name: skipped").chmod(0o644)
    monkeypatch.setenv("CAKE_TOOLBOX", f"{user.home}/one::{user.home}/missing")
    tools, warnings = await load_tools(None, toolbox=(user.home / "two",))
    assert list(tools) == ["tb__same", "tb__extra"] and not warnings
    assert await use(tools["tb__same"]) == "a\n"
    monkeypatch.setenv("CAKE_TOOLBOX", "")
    assert await load_tools(None) == ({}, "")


async def test_a_tool_that_hangs_is_skipped_with_a_warning(box, monkeypatch):
    monkeypatch.setattr(toolbox, "DESCRIBE_SECONDS", 0.05)
    script(box / "hangs", "sleep 600")
    tools, warnings = await load_tools(None)
    assert not tools and "timed out" in warnings


async def test_broken_tools_are_skipped_with_a_warning(box):
    script(box / "fails", "echo broken >&2; exit 3")
    script(box / "floods", "yes")
    write(box / "no-interpreter", "#!/missing\n", 0o755)
    tool(box / "sound", "name: sound")
    tools, warnings = await load_tools(None)
    assert list(tools) == ["tb__sound"]
    for reason in ("status 3: broken", "65,536 bytes", "did not run"):
        assert reason in warnings


async def test_too_many_programs_run_none(box, user, monkeypatch):
    monkeypatch.setattr(toolbox, "MAX_TOOLS", 0)
    tool(box / "t", "name: t", first=">~/ran")
    assert "the limit is 0" in (await load_tools(None))[1]
    assert not (user.home / "ran").exists()


async def test_twenty_descriptions_run_at_once(box, user):
    (user.home / "met").mkdir()
    meet = ">~/met/$$; until set -- ~/met/*; [ $# = 20 ]; do sleep 0.05; done"
    for number in range(20):
        tool(box / str(number), f"name: t{number}", first=meet)
    assert len((await load_tools(None))[0]) == 20


@pytest.mark.parametrize("options", [{"sandbox": "read-only"}, {"no_tools": True}])
async def test_nothing_is_even_described(box, user, options):
    tool(box / "t", "name: t", first=">~/ran")
    assert await load_tools(None, **options) == ({}, "")
    assert not (user.home / "ran").exists()


@pytest.mark.parametrize(
    ("rules", "described"),
    [
        ({"exclude_categories": ["toolbox"]}, False),
        ({"include_categories": ["fs_read"], "include": ["Bash"]}, False),
        ({"include_categories": ["toolbox"]}, True),
        ({"include": ["tb__t"]}, True),
    ],
)
async def test_a_toolbox_that_settings_rule_out_is_not_run(box, user, rules, described):
    user.configure(tools=rules)
    tool(box / "t", "name: t", first=">~/ran")
    await load_tools(None)
    assert (user.home / "ran").exists() == described


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("echo out; echo err >&2; exit 4", "status 4: err$"),
        ("echo out; exit 4", "status 4: out$"),
        ("yes | head -c 99999 >&2; exit 1", r"status 1: (y\n){1000}$"),
        ("sleep 600", "timed out after 1 s"),
    ],
)
async def test_failures_reach_the_model(box, body, message):
    timeout = 1 if "timed out" in message else 60
    with pytest.raises(ToolError, match=message):
        await use(await only(box, {"name": "t", "timeout": timeout}, body))


async def test_a_flood_is_cut_and_ended(box, user):
    text = await use(await only(box, "name: t", "sleep 600 & echo $! >~/pids; seq 20000; wait"))
    assert text.startswith("1\n2\n") and text[50_000:].startswith("\n[output cut at 50,000")
    await all_ended(user.home / "pids")


@pytest.mark.parametrize("name", ["t", "t$PWD"])
async def test_a_toolbox_in_the_workspace_is_trusted_whole(repo, user, name):
    flag = {"toolbox": (Path("tools"),)}
    tool(f"tools/{name}", "name: t", "echo fine", first=">~/ran")
    with pytest.raises(SetupError, match="cake trust --toolbox tools"):
        await load_tools(None, **flag)
    assert "not trusted" in (await load_tools(None, ignore_project=True, **flag))[1]
    assert not (user.home / "ran").exists()
    approve(**flag)
    assert start(**flag).protected == [repo / "tools"]
    found = (await load_tools(None, **flag))[0]["tb__t"]
    assert await use(found) == "fine\n"
    write("tools/library.sh", "")
    with pytest.raises(ToolError, match=r"library\.sh is not trusted"):
        await use(found)


async def test_the_users_link_to_a_workspace_tool_needs_trust(box, repo):
    box.mkdir()
    (box / "t").symlink_to(tool(repo / "t", "name: t"))
    assert "toolbox tool" in approve()
    found = (await load_tools(None))[0]["tb__t"]
    script(repo / "t", "echo changed")
    with pytest.raises(ToolError, match="changed during this run"):
        await use(found)


def test_a_repositorys_link_cannot_choose_the_toolbox(repo, user):
    (user.home / "bin").mkdir()
    (repo / "tools").symlink_to(user.home / "bin")
    with pytest.raises(SetupError, match="link out of the project"):
        start(trust_project=True, toolbox=(Path("tools"),))
    (repo / "here").symlink_to(".")
    with pytest.raises(SetupError, match="the whole project"):
        start(trust_project=True, toolbox=(Path("here"),))


@given(
    json_with("args", "inputSchema", "type", "string", "timeout", "description").map(
        lambda value: json.dumps(value | {"name": "a"} if isinstance(value, dict) else value)
    )
    | st.text("ab:? \n").map("name: a\n".__add__)
)
def test_any_description_is_an_object_schema_or_is_refused(text):
    try:
        described = parse_description(text)
    except ValueError:
        return
    assert described.parameters["type"] == "object"


async def test_a_script_that_is_not_executable_is_reported(box):
    write(box / "greet", "#!/bin/sh\n")
    write(box / "table.json", "{}")
    (warning,) = start().warnings
    assert "greet" in warning and "chmod +x" in warning
