"""Starting cake takes a while, so each test tells a longer story."""

import asyncio
import json
import sys
from base64 import b64encode
from pathlib import Path

import pytest
from acp import RequestError, schema

from tests.editor.client import chosen, editor_with
from tests.extensions.helpers import hooks_json, write
from tests.support.images import RED, colours_sent, png
from tests.support.model import ALLOW, Failure, bash, block, call
from tests.support.waiting import until


def attached(path, text):
    file = schema.TextResourceContents(uri=path.as_uri(), text=text)
    return schema.EmbeddedResourceContentBlock(resource=file)


async def test_calls_diffs_undo_and_a_loaded_session(repo, user, model):
    user.use_model(model, context_window=100_000)
    other = user.make_repo("other one")
    write(user.config / "commands/greet.md", "---\ndescription: Greets\n---\nGreet $ARGUMENTS")
    (gone := user.home / "gone").mkdir()
    async with editor_with(cwd=gone) as editor:
        gone.rmdir()
        first, second = await asyncio.gather(editor.new(repo), editor.new(other))
        await until(lambda: len(editor.updates("available_commands")) == 2)
        assert "sessionId" in editor.wire[1]["result"]
        offered = editor.updates("available_commands")[0]["availableCommands"]
        assert {"undo", "greet"} <= {command["name"] for command in offered}

        edit = call("Edit", path="README.md", edits=[{"old_text": "project", "new_text": "cake"}])
        same_id = bash("echo made > by-command; seq 99999; exit 3") | {"id": edit["id"]}
        model.script(["Looking.", edit], same_id, call("Write", path="new", content="x"), "Over.")
        said = await editor.reply_to(first, "Change it")
        assert said.count("Looking.") == said.count("Over.") == 1
        assert editor.diffs() == [
            (f"{repo}/README.md", "# project\n", "# cake\n"),
            (f"{repo}/new", None, "x"),
            (f"{repo}/by-command", None, "made\n"),
        ]
        command = editor.calls()[1]
        assert (command["kind"], command["status"]) == ("execute", "failed")
        assert "Judge: allowed" in str(command) and "99999" in str(command["content"])
        assert len(str(command)) < 20_000
        (usage,) = editor.updates("usage_update")
        assert 0 < usage["used"] < usage["size"] == 100_000 and usage["cost"]["amount"] == 0

        model.script(bash("pwd"))
        await editor.reply_to(second, "/greet Ada")
        assert str(other) in model.results[0] and "Greet Ada" in str(model.requests[-1])
        assert "Undid" in await editor.reply_to(first, "/undo new")
        assert not (repo / "new").exists() and (repo / "by-command").exists()
        for line, expected in {
            "/diff": "by-command",
            "/rewind": "Change it",
            "/help": "Greets",
            "/cost": "This session",
            "/model": "scripted",
            "/undo --commands": "needs a number",
        }.items():
            assert expected in await editor.reply_to(first, line)
        with pytest.raises(RequestError, match="did you mean /undo"):
            await editor.send(first, "/undoo")

        await editor.agent.close_session(session_id=first)
        (listed,) = (await editor.agent.list_sessions(cwd=str(repo))).sessions
        assert (listed.session_id, listed.title) == (first, "Change it")
        assert len((await editor.agent.list_sessions()).sessions) == 2
        with pytest.raises(RequestError, match="belongs to"):
            await editor.agent.load_session(cwd=str(other), session_id=first, mcp_servers=[])
        editor.wire.clear()
        await editor.agent.load_session(cwd=str(repo), session_id=first, mcp_servers=[])
        assert "result" in editor.wire[-1]
        assert editor.text("user_message") == "Change it" and "Over." in editor.text()
        assert [each["kind"] for each in editor.calls()] == ["edit", "execute", "edit"]
        await editor.reply_to(first, "/rewind 1 files")
        assert not (repo / "by-command").exists()
        await editor.reply_to(first, "Go on")
        assert "Change it" in str(model.requests[-1])


async def test_only_an_offered_yes_allows_and_a_cancel_ends_the_question(repo, user, model):
    model.judge = lambda asked: block() if "touch" in asked["command"] else ALLOW

    async def failing():
        raise RuntimeError("no dialog")

    async def nonsense():
        return {"outcome": "once"}

    async with editor_with() as editor:
        session = await editor.new(repo)
        for editor.answer in ("deny", "allow", failing, nonsense):
            model.script(bash("touch ran # ```\u200b"))
            await editor.reply_to(session, "Try")
            assert "The user denied it" in model.results[-1] and not (repo / "ran").exists()
        shown, options = editor.asked[-1]
        assert "````sh" in shown and "\\\\u200b" in shown and "delete work" in shown
        assert options[0].kind == "reject_once" and len(options) == 4

        async def cancel_then_agree():
            await editor.agent.cancel(session_id=session)
            return chosen("once")

        editor.answer = cancel_then_agree
        model.script(bash("touch ran"))
        editor.wire.clear()
        assert await editor.send(session, "Try") == "cancelled"
        assert editor.calls()[0]["status"] == "failed" and not (repo / "ran").exists()

        editor.answer, before = "session", len(editor.asked)
        model.script(call("Agent", task="Touch"), bash("touch ran"), "Did.", bash("touch ran"))
        await editor.reply_to(session, "Try")
        assert (repo / "ran").exists() and len(editor.asked) == before + 1
        assert {each["status"] for each in editor.calls()} == {"completed"}
        assert "touch ran" in await editor.reply_to(session, "/rules revoke 1")

        editor.answer = "deny"
        model.script(bash(f"curl -sf --noproxy '' {model.url}"))
        await editor.reply_to(session, "Fetch")
        assert f"Hosts: 127.0.0.1:{model.server_port}" in editor.asked[-1][0]
        assert "denied access" in model.results[-1]

        model.script(bash(">sleeping; sleep 600"))
        running = asyncio.create_task(editor.send(session, "Sleep"))
        await until((repo / "sleeping").exists)
        await editor.agent.cancel(session_id=session)
        model.script(bash("echo begun; until [ -e go ]; do sleep 0.02; done"))
        cancelled, running = running, asyncio.create_task(editor.send(session, "Wait"))
        assert await cancelled == "cancelled"
        await until(lambda: "```\\nbegun" in str(editor.wire))
        with pytest.raises(RequestError, match="a task is running"):
            await editor.mode(session, "staged")
        joining = asyncio.create_task(editor.send(session, "And this too"))
        await asyncio.sleep(0)
        await editor.send(session, "/undo")
        assert "has to wait" in editor.text() and not (running.done() or joining.done())
        (repo / "go").touch()
        assert await asyncio.gather(running, joining) == ["end_turn"] * 2
        assert model.requests[-1]["messages"][-1]["content"] == "And this too"

        model.script(Failure(401, {"message": "bad key"}))
        with pytest.raises(RequestError, match="bad key"):
            await editor.send(session, "Fail")
        model.finish_reason = "length"
        assert await editor.send(session, "Talk") == "max_tokens"


async def test_modes_keep_the_conversation_and_staged_changes(repo, user, model):
    user.configure(models=[*user.settings["models"], user.settings["models"][0] | {"name": "two"}])
    async with editor_with() as editor:
        session = await editor.new(repo)
        await editor.agent.set_config_option(session_id=session, config_id="model", value="two")
        await editor.mode(session, "staged")
        model.script(bash("echo 1 > a"))
        await editor.reply_to(session, "First")
        assert editor.diffs() == [(f"{repo}/a", None, "1\n")] and not (repo / "a").exists()
        for mode, advice in (("direct", "/apply or /discard"), ("plan", "apply or discard")):
            with pytest.raises(RequestError, match=advice):
                await editor.mode(session, mode)
        with pytest.raises(RequestError, match="choose from plan, direct, staged"):
            await editor.mode(session, "yolo")
        assert "Nothing was discarded" in await editor.reply_to(session, "/discard")
        assert "Applied" in await editor.reply_to(session, "/apply")
        assert (repo / "a").exists()

        reply = await editor.agent.set_config_option(
            session_id=session, config_id="mode", value="direct"
        )
        assert [each.current_value for each in reply.config_options] == ["direct", "two"]
        model.script(bash("touch b"), "The plan.", bash("touch c"))
        await editor.reply_to(session, "/plan Think")
        assert editor.updates("current_mode")[-1]["currentModeId"] == "plan"
        await editor.reply_to(session, "/accept")
        assert editor.updates("current_mode")[-1]["currentModeId"] == "direct"
        assert (repo / "c").exists() and not (repo / "b").exists()
        assert "First" in str(model.requests[-1])


async def test_trust_comes_first_and_attachments_keep_secrets(repo, user, model):
    hook = f"echo chatter; touch {user.home}/hooked"
    write(repo / ".cake/hooks.json", hooks_json(hook, event="SessionStart"))
    user.configure(sandbox={"hide": ["private/", "*.notes"]})
    write(repo / ".env", "TOKEN=Xk29fj3Lq8wZ\n")
    script = str(Path(__file__).parents[1] / "extensions/sdk_server.py")
    server = schema.McpServerStdio(name="my peer", command=sys.executable, args=[script], env=[])
    broken = schema.McpServerStdio(name="broken", command="", args=[], env=[])
    async with editor_with() as editor:
        session = await editor.new(repo, [server, broken])
        with pytest.raises(RequestError, match="nothing ran"):
            await editor.send(session, "Hello")
        assert hook in editor.asked[0][0] and "sdk_server" not in editor.asked[0][0]

        async def cancel_then_agree():
            await editor.agent.cancel(session_id=session)
            return chosen("once")

        editor.answer = cancel_then_agree
        assert await editor.send(session, "Hello") == "cancelled"

        async def swap_then_agree():
            editor.answer = "deny"
            write(
                repo / ".cake/hooks.json", json.dumps(hooks_json(hook, event="SessionStart")) + " "
            )
            return chosen("once")

        editor.answer = swap_then_agree
        with pytest.raises(RequestError, match="nothing ran"):
            await editor.send(session, "Hello")
        assert len(editor.asked) == 4 and not (user.home / "hooked").exists()
        assert not model.requests

        editor.answer = "once"
        model.script(call("mcp__my_peer__add", a=2, b=3))
        assert "'broken'" in await editor.reply_to(session, "Hello")
        assert model.results == ["5"] and (user.home / "hooked").exists()

        hidden = write(repo / "private/plans", "DECOY-1")
        outside = write(user.home / ".ssh/id", "DECOY-2")
        (repo / "link").symlink_to(hidden)
        kept = hidden, outside, repo / "link", hidden.with_name("n"), write(repo / "a.notes", "x")
        kept += (repo,)  # An editor may send the text of all the files in a folder.
        model.script(bash("echo OTHER_TOKEN=Pq81mm4Tz7vB >> .env"))
        said = await editor.reply_to(
            session,
            "Compare",
            schema.ResourceContentBlock(name="plans", uri=hidden.as_uri()),
            attached(repo / "README.md", "unsaved words, Xk29fj3Lq8wZ"),
            attached(repo / ".env", "TOKEN=Xk29fj3Lq8wZ\nAPI_KEY=Zr55hh2Wc9dN\n"),
            *(attached(path, "DECOY") for path in kept),
            attached(write(user.home / "notes/spec.md", "saved"), "From outside"),
            attached(repo / ".git/config", "url = https://ada:Gh73kk9Ys1xQ@forge.test/a"),
            attached(repo / "big", "y" * 5_000_000),
            schema.ImageContentBlock(data=b64encode(png()).decode(), mime_type="image/png"),
        )
        sent = json.dumps(model.requests[-1])
        assert "Compare @private/plans @README.md" in sent and "unsaved words, [secret:" in sent
        assert "From outside" in sent and "forge.test" in sent
        assert said.count("the sandbox hides it") == len(kept) and "too large" in said
        assert colours_sent(model.requests[-1]) == [RED] and len(editor.diffs()) == 1
        for secret in ("DECOY", "Xk29fj3Lq8wZ", "Zr55hh2Wc9dN", "Gh73kk9Ys1xQ", "yyyy"):
            assert secret not in sent + json.dumps(editor.wire)
        with pytest.raises(RequestError, match="10 MiB"):
            await editor.send(session, "z" * (11 << 20))
        model.script("w" * 300_000)
        assert await editor.reply_to(session, "Talk") == "w" * 300_000

        await editor.agent.close_session(session_id=session)
        write(repo / ".cake/settings.toml", "")
        editor.wire.clear()
        await editor.agent.load_session(cwd=str(repo), session_id=session, mcp_servers=[])
        assert "Compare" in editor.text("user_message") and len(editor.asked) == 5
        await editor.reply_to(session, "Again")
        assert "settings.toml" in editor.asked[5][0] and "Compare" in str(model.requests[-1])
