import asyncio
import json
import os
import subprocess

import pytest
from mcp import Client, StdioServerParameters

from tests.extensions.helpers import hooks_json, until, write
from tests.support.model import ALLOW, block
from tests.support.user import CAKE


def connect(*flags, mode="auto"):
    target = StdioServerParameters(
        command=CAKE, args=["mcp", "serve", *flags], env=dict(os.environ)
    )
    return Client(target, mode=mode)


async def use(client, name, **arguments):
    result = await client.call_tool(name, arguments)
    return result.is_error, result.content[0].text


async def test_the_official_client_gets_the_gate_and_the_walls(repo, user, model):
    secret = write(user.home / ".ssh/id", "PRIVATE")
    write(user.config / "hooks.json", hooks_json("echo no edits >&2; exit 2", matcher="Edit"))
    model.judge = lambda asked: block() if "rm" in asked["command"] else ALLOW
    async with connect() as client:
        names = {tool.name for tool in (await client.list_tools()).tools}
        assert names == {"Bash", "Job", "Read", "Edit", "Write", "Grep", "Glob"}
        assert not (await use(client, "Write", path="a", content="text"))[0]
        assert "text" in (await use(client, "Bash", command="cat a"))[1]
        failed, said = await use(client, "Bash", command="rm a")
        assert failed and "delete work" in said
        edits = [{"old_text": "text", "new_text": "other"}]
        assert "no edits" in (await use(client, "Edit", path="a", edits=edits))[1]
        assert "PRIVATE" not in (await use(client, "Bash", command=f"cat {secret}"))[1]
        assert (await use(client, "Read", path=str(secret)))[0]
        write(repo / ".env", "TOKEN=Xk29fj3Lq8wZ\n")
        assert (await use(client, "Read", path=".env"))[1].startswith("1\tTOKEN=[secret:TOKEN:")
        assert "use one of" in (await use(client, "Remember", text="x"))[1]

        hanging = asyncio.create_task(use(client, "Bash", command=">started; sleep 600"))
        await until((repo / "started").exists)
        hanging.cancel()
        both = await asyncio.gather(*(use(client, "Bash", command=f"echo {n}x") for n in (1, 2)))
        assert [text[:2] for _, text in both] == ["1x", "2x"]
    assert (repo / "a").read_text() == "text"
    assert model.requests == [] and len(model.judged) == 6


async def test_an_older_client_and_a_read_only_project(repo, user, model, monkeypatch):
    monkeypatch.chdir(user.home)
    async with connect("--project", str(repo), "-s", "read-only", mode="legacy") as client:
        assert "Write" not in {tool.name for tool in (await client.list_tools()).tools}
        assert "# project" in (await use(client, "Bash", command="touch a; cat README.md"))[1]
    assert not (repo / "a").exists()


async def test_a_clients_changes_can_wait_for_review(repo, user, model):
    async with connect("--sandbox-mode", "overlay") as client:
        await use(client, "Write", path="a", content="staged\n")
    assert not (repo / "a").exists()
    user.cake("apply")
    assert (repo / "a").read_text() == "staged\n"


@pytest.mark.parametrize(("end", "status"), [("terminate", 130), ("communicate", 0)])
def test_it_ends_on_a_signal_or_when_stdin_closes(repo, user, model, end, status):
    process = user.start("mcp", "serve", stdin=subprocess.PIPE)
    process.stdin.write('nonsense\n{"jsonrpc": "2.0", "id": 7, "method": "ping"}\n')
    process.stdin.flush()
    while json.loads(process.stdout.readline()).get("id") != 7:
        pass
    getattr(process, end)()
    assert process.wait(30) == status


def test_an_untrusted_project_is_not_served(repo, user, model):
    write(".cake/settings.toml", "")
    assert "cake trust" in user.cake("mcp", "serve", input="", expect=3).stderr
