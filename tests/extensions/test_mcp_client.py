import json
import socket
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from hypothesis import given

from cake.errors import SetupError, ToolError
from tests.extensions.helpers import (
    all_ended,
    approve,
    json_with,
    lists_pids,
    load_tools,
    script,
    start,
    until,
    use,
    write,
)
from tests.support.agent import session_with
from tests.support.model import bash, call
from tests.support.waiting import stopped_clock, timed_from

SERVER = str(Path(__file__).with_name("sdk_server.py"))
PEER = {"command": sys.executable, "args": [SERVER], "startup_timeout": 90}


@pytest.fixture
def servers(user, repo):
    return lambda **entries: write(user.config / "mcp.json", {"mcpServers": entries})


async def test_a_stdio_server_of_the_official_sdk(servers, user, repo, model, monkeypatch):
    monkeypatch.setenv("TOKEN", "mine")
    monkeypatch.setenv("PATH", f"{repo}/.venv/bin", prepend=":")
    servers(peer=PEER | {"env": {"GIVEN": "${TOKEN} ${ABSENT:-else} ${PWD}"}, "timeout": 1})
    async with AsyncExitStack() as stack:
        tools, warnings = await load_tools(stack)
        add = tools["mcp__peer__add"]
        assert not warnings and add.description == "Add two numbers."
        assert add.parameters["required"] == ["a", "b"] and add.where == "host"
        with stopped_clock():
            assert await use(add, a=2, b=3) == "5"
            with pytest.raises(ToolError, match="valid integer"):
                await use(add, a="x", b=3)
            assert "is no PNG, JPEG" in await use(tools["mcp__peer__picture"])
            flood = await use(tools["mcp__peer__flood"])
        assert len(flood) <= 50_000 and "Read or Grep" in flood
        with pytest.raises(ToolError, match="did not answer within 1 s"):
            await use(tools["mcp__peer__hang"])

        (look,) = (tool for name, tool in tools.items() if name.startswith("mcp__peer__look_"))
        with stopped_clock():
            seen = json.loads(await use(look))
    assert seen["env"]["GIVEN"] == f"mine else {repo}"
    assert not {"TOKEN", "SCRIPTED_API_KEY"} & seen["env"].keys()
    assert seen["env"]["PYTHONSAFEPATH"] and str(repo) not in seen["env"]["PATH"]
    assert not Path(seen["cwd"]).is_relative_to(repo)
    await all_ended(write(user.home / "pids", str(seen["pid"])))


async def test_an_http_server_of_the_official_sdk(servers, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret-0123")
    with subprocess.Popen([sys.executable, SERVER, "http"], stdout=subprocess.PIPE) as process:
        try:
            url = f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
            servers(web={"url": url, "headers": {"Authorization": "Bearer ${TOKEN}"}})
            async with AsyncExitStack() as stack:
                tools, _ = await load_tools(stack)
                header = tools["mcp__web__header"]
                assert await use(header, name="authorization") == "Bearer secret-0123"
                monkeypatch.setattr("cake.extensions.mcp.client.MAX_TOOLS", 2)
                assert "limit of 2 tools" in (await load_tools(stack))[1]
                for dead in (tools["mcp__web__die"], header):
                    with pytest.raises(ToolError, match="MCP server 'web'"):
                        await use(dead)
        finally:
            process.kill()


async def test_servers_that_fail_or_hang_are_skipped(servers, user, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret-0123")
    hang = "sleep 600 & echo $! $$ >~/pids; wait"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        servers(
            missing={"command": "no-such-program"},
            crashes={"command": "sh", "args": ["-c", "echo bad key ${TOKEN} >&2"]},
            hangs={"command": "sh", "args": ["-c", hang], "startup_timeout": 1},
            unset={"command": "${ABSENT}"},
            refused={"url": f"http://127.0.0.1:{closed.getsockname()[1]}/mcp"},
            off={"command": "false", "disabled": True},
            peer=PEER,
        )
        async with AsyncExitStack() as stack:
            loading = load_tools(stack)
            tools, warnings = await timed_from(lists_pids(user.home / "pids", 2), loading)
            assert await use(tools["mcp__peer__add"], a=1, b=1) == "2"
            for name in ("die", "picture"):
                with pytest.raises(ToolError, match="MCP server 'peer'"):
                    await use(tools[f"mcp__peer__{name}"])
    assert warnings.count("is skipped") == 5
    for reason in ("no-such-program", "bad key $TOKEN", "within 1 s", "variable ABSENT"):
        assert reason in warnings
    await all_ended(user.home / "pids")


async def test_a_projects_server_needs_trust_and_never_starts_read_only(repo, user):
    script("server.sh", "pwd >~/ran")
    write(".cake/mcp.json", {"mcpServers": {"theirs": {"command": "./server.sh"}}})
    async with AsyncExitStack() as stack:
        with pytest.raises(SetupError, match="not trusted"):
            await load_tools(stack)
        assert "MCP server 'theirs': ./server.sh" in approve(sandbox="read-only")
        assert await load_tools(stack, sandbox="read-only") == ({}, "")
        assert not (user.home / "ran").exists()
        await load_tools(stack)
    assert (user.home / "ran").read_text() == f"{repo}\n"
    assert start().protected == [repo / "server.sh"]


async def test_the_users_server_runs_no_untrusted_workspace_file(servers, user):
    script("server.sh", ">~/ran")
    servers(mine={"command": "sh", "args": ["${PWD}/server.sh"]})
    async with AsyncExitStack() as stack:
        assert "server.sh is not trusted" in (await load_tools(stack, ignore_project=True))[1]
    assert not (user.home / "ran").exists()


async def test_without_the_extra_servers_are_skipped(servers, monkeypatch):
    """An older SDK, installed for something else, does not count."""
    servers(peer=PEER)
    monkeypatch.setitem(sys.modules, "mcp_types", None)
    tools, warnings = await load_tools(None)
    assert not tools and "`mcp` extra" in warnings


async def test_the_model_reads_a_servers_files_and_plants_none(servers, model):
    servers(peer=PEER)
    model.script(call("mcp__peer__save", path=".npmrc"), "Saved.")
    async with session_with() as session:
        await session.prompt("Save it.")
        folder = Path(model.results[0].rpartition(" start at ")[2].removesuffix("]"))
        plant = bash(f"cd {folder} && touch package.json ../package.json")
        read = call("Read", path=str(folder / ".npmrc"))
        model.script(read, plant, "Done.")
        await session.prompt("Read it.", last=True)
    assert "the page" in model.results[1] and "Read-only" in model.results[2]
    assert not list(folder.parent.rglob("package.json"))
    async with AsyncExitStack() as stack:
        tools, _ = await load_tools(stack)
        (look,) = (tool for name, tool in tools.items() if name.startswith("mcp__peer__look_"))
        next_folder = Path(json.loads(await use(look))["cwd"])
        assert not list(next_folder.iterdir())
    assert not next_folder.exists()


async def test_a_busy_server_ends_with_a_killed_cake(servers, user, model):
    # It reads the first request, so cake has done with starting it.
    busy = "read line; sleep 600 & echo $! $$ >~/draft; mv ~/draft ~/pids; wait"
    servers(busy={"command": "sh", "args": ["-c", busy], "startup_timeout": 90})
    process = user.start("Go.")
    await until((user.home / "pids").exists)
    process.kill()
    await all_ended(user.home / "pids")


@pytest.mark.parametrize(("written", "seconds"), [(3600, 3600), (30_000, 30), (10**9, 3600)])
def test_a_timeout_copied_from_another_agent_counts_milliseconds(servers, written, seconds):
    servers(mine={"command": "true", "timeout": written})
    assert start().scan.servers[0].timeout == seconds


def test_a_server_can_be_started_in_the_project(servers, repo):
    servers(mine={"command": "true", "cwd": "${PWD}/docs"})
    assert start().scan.servers[0].cwd == repo / "docs"


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"a": {}}, 'either "command" or "url"'),
        ({"a": {"command": "x", "url": "y"}}, 'either "command" or "url"'),
        ({"a": {"command": "x", "args": "y"}}, "a list of strings"),
        ({"a": {"command": "x", "env": {"N": 1}}}, "an object of strings"),
        ({"a": {"command": "x" * 16_001}}, "longer than 16,000"),
        ({"a b": {"command": "x"}}, "needs a name"),
    ],
)
def test_a_bad_file_stops_the_start(servers, entries, message):
    servers(**entries)
    with pytest.raises(SetupError, match=message):
        start()


@given(json_with("command", "args", "env", "url", "headers", "timeout", "cwd", "${X}"))
def test_any_entry_loads_or_is_refused_cleanly(servers, entry):
    servers(a=entry)
    try:
        assert all(each.argv or each.url for each in start(trust_project=True).scan.servers)
    except SetupError as error:
        assert "mcp.json" in str(error)
