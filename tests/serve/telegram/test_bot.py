import asyncio
import json
import re

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from cake.config.options import LATEST
from cake.config.project import find_project
from cake.errors import SetupError
from cake.serve.schedules import Schedules
from cake.serve.settings import TelegramSettings
from cake.serve.telegram import bot as bot_module
from cake.serve.telegram import chat as chat_module
from cake.serve.telegram.api import BotApi, split_message
from cake.store.sessions import UnknownSession, find_session
from tests.serve.helpers import Held, serving, start_server
from tests.serve.telegram.bot_api import ADA, TOKEN, Telegram
from tests.support.model import bash, block
from tests.support.waiting import until


@pytest.fixture
def telegram(repo, model, user, monkeypatch):
    monkeypatch.setenv("TELEGRAM_BOT_TOKEN", TOKEN)
    with Telegram() as stand_in:

        def configure(**settings):
            usual = {"allowed_user_ids": [ADA], "base_url": stand_in.url, "send_interval_secs": 0}
            (user.config / "serve.toml").write_text(tomli_w.dumps({"telegram": usual | settings}))

        configure()
        stand_in.configure = configure
        yield stand_in


@pytest.mark.parametrize(
    ("settings", "token", "cause"),
    [
        ({"allowed_user_ids": []}, TOKEN, "needs .telegram. allowed_user_ids"),
        ({}, "", "BotFather"),
        ({}, TOKEN + "x", "refused the token"),
        ({"mode": "bind"}, TOKEN, "mode is overlay"),
    ],
)
async def test_it_refuses_to_start(telegram, monkeypatch, settings, token, cause):
    telegram.configure(**settings)
    monkeypatch.setenv("TELEGRAM_BOT_TOKEN", token)
    with pytest.raises(SetupError, match=cause):
        async with serving(telegram=True):
            pass


def test_plain_http_is_only_for_loopback(monkeypatch):
    monkeypatch.setenv("TELEGRAM_BOT_TOKEN", TOKEN)
    for url in ("http://localhost:8081", "https://bots.example"):
        BotApi(TelegramSettings(base_url=url))
    for url in ("http://bots.example", "bots.example", "http://["):
        with pytest.raises(SetupError, match="needs https"):
            BotApi(TelegramSettings(base_url=url))


def test_only_a_bot_off_this_machine_takes_the_users_proxy(monkeypatch):
    monkeypatch.setenv("TELEGRAM_BOT_TOKEN", TOKEN)
    monkeypatch.setenv("ALL_PROXY", "gopher://proxy.example")
    BotApi(TelegramSettings(base_url="http://localhost:8081"))
    with pytest.raises(SetupError, match="ALL_PROXY is not"):
        BotApi(TelegramSettings(base_url="https://bots.example"))


async def test_a_task_is_staged_and_reviewed_from_the_chat(telegram, repo, model):
    model.script(bash("echo one > 'a b.txt'; echo two > c.txt"), "See https://x.example")
    async with serving(telegram=True, sandbox_mode="bind"):
        await telegram.ask("/diff", "no session yet")
        await telegram.ask("/etc/motd is not a command", "Next: /diff, /apply or /discard")
        assert not (repo / "c.txt").exists()
        assert "+one" in await telegram.ask("/diff@cake_bot", "+two")
        telegram.write("/discard@other_bot")
        await telegram.ask("/apply 'a b.txt'", "Applied: 1 added")
        await telegram.ask("/discard", "Discarded: 1 added")
        assert [path.name for path in repo.glob("*.txt")] == ["a b.txt"]
        await telegram.ask("/undo", "`/redo` takes this back")
        await telegram.ask("/redo c.txt", "no undo took anything at c.txt")
        await telegram.ask("/undo --commands x", "needs a number")
        await telegram.ask("/redo 'a b.txt'", "Redid")
        assert (repo / "a b.txt").exists()
        with pytest.raises(UnknownSession):
            find_session(find_project(), LATEST)
    assert all(sent["link_preview_options"]["is_disabled"] for sent in telegram.sent)
    assert not any("parse_mode" in sent for sent in telegram.sent)


async def test_a_diff_shows_all_that_apply_would_bring(telegram, model):
    model.script(bash("git commit -q --allow-empty -m Unseen"), "Done.", bash("echo x > Makefile"))
    async with serving(telegram=True):
        await telegram.ask("Commit.", "/apply")
        assert "Unseen" in await telegram.ask("/diff", "")
        await telegram.ask("Write.", "/apply")
        assert "Can run code later" in await telegram.ask("/diff", "+x")


async def test_a_diff_masks_the_values_of_secret_files_only(telegram, repo, model):
    (repo / ".env").write_text("OLD_KEY=Xk29fj3Lq8wZ\nTOKEN=Vb71kq2Zt0pL\n")
    model.script(bash("sed -i 1d .env; grep TOKEN .env > run.sh"))
    async with serving(telegram=True):
        await telegram.ask("Tidy.", "/apply")
        shown = await telegram.ask("/diff", "+TOKEN=Vb71kq2Zt0pL")
    assert "-OLD_KEY=[secret:OLD_KEY:" in shown and "\n TOKEN=[secret:TOKEN:" in shown


async def test_a_chat_never_has_more_than_its_mode_of_today(telegram, repo, model):
    model.script(bash("touch first"), "Done.", bash("touch second"))
    for mode in ("bind", "ephemeral"):
        telegram.configure(mode=mode)
        async with serving(telegram=True, sandbox_mode="bind"):
            await telegram.ask("Go.", "1 added")
            await telegram.ask(f"/cron add {mode} @yearly Go", "next")
    assert ((repo / "first").exists(), (repo / "second").exists()) == (True, False)
    assert [each.mode for each in Schedules(find_project()).all()] == [None, "ephemeral"]


async def test_a_damaged_session_does_not_block_its_chat(telegram, user):
    for _ in range(2):
        async with serving(telegram=True):
            assert await telegram.ask("Go.", "") == "Done."
        for path in user.data.glob("sessions/*.jsonl"):
            path.write_text("")


async def test_the_other_commands(telegram, repo, model):
    skill = repo / ".agents/skills/tidy"
    skill.mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: tidy\ndescription: Tidies up.\n---\nTidy.\n")
    model.script(held := Held())
    async with serving(telegram=True, heartbeat=True) as server:
        for text, reply in (
            ("/help", "/cron add"),
            ("/aply", "there is no /aply"),
            ("", "only read text"),
            ("/skills", "tidy: Tidies up."),
            ("/mcp", "no MCP"),
            ("/heartbeat", "interval_secs = 1200"),
            ("/cron add night 0 3 1 1 * Fix the tests", "night: 0 3 1 1 *"),
            ("/cron add year @yearly Say hello twice", "  Say hello twice"),
            ("/cron add bad 0 3", "write /cron add"),
            ("/cron remove night", "Removed"),
        ):
            await telegram.ask(text, reply)
        assert "night" not in await telegram.ask("/cron", "year")
        telegram.write("Think.")
        await until(held.reached.is_set)
        await telegram.ask("More.", "/stop it")
        await telegram.ask("/stop", "interrupted")
        await telegram.ask("Hello.", "Done.")
        await telegram.ask("/compact", "ompact")
        await telegram.ask("/new", "new session")
        await telegram.ask("Fresh.", "Done.")
        assert len(await server.client.sessions()) == 2
        assert "Hello." not in str(model.requests[-1])


async def test_strangers_old_messages_and_odd_updates_start_nothing(telegram, model):
    telegram.write("From a stranger.", user=7)
    telegram.write("From a stranger in Ada's chat.", user=7, chat=ADA)
    telegram.write("From yesterday.", age=bot_module.STALE_SECONDS + 5)
    telegram.push({"edited_message": {}})
    telegram.push({"message": {"chat": {"id": ADA}, "date": 0, "text": "From a channel."}})
    async with serving(telegram=True):
        await telegram.ask("/help", "/diff")
        await until(lambda: not telegram.updates)
    assert (model.requests, telegram.texts(7), len(telegram.texts())) == ([], [], 2)
    assert "while I was off" in telegram.texts()[0]


async def test_a_question_needs_its_own_code(telegram, model):
    model.judge = lambda asked: block()
    model.script(bash("echo first"), bash("echo \x1b[2Jsecond\u200b\n\nSafe."))
    async with serving(telegram=True):
        first = re.search(r"/allow_\w+", await telegram.ask("Go.", "echo first"))[0]
        await telegram.ask("/allow", "no open question")
        second = await telegram.ask(first, "echo \\x1b[2Jsecond")
        assert "second\\u200b\n┃ \n┃ Safe." in second
        await telegram.ask(first, "no open question")
        await telegram.ask(re.search(r"/deny_\w+", second)[0] + " Not that.", "Done.")
    assert model.results[0].startswith("first")
    assert "Blocked" in model.results[1] and "Not that." in model.results[1]


async def test_a_restart_keeps_the_session_and_repeats_no_message(telegram, model):
    telegram.forgetful = True
    for text in ("First.", "Second."):
        async with serving(telegram=True):
            await telegram.ask(text, "Done.")
    asked = [m["content"] for m in model.requests[-1]["messages"] if m["role"] == "user"]
    asked = [text.partition("\n")[0] for text in asked]
    assert (len(model.requests), asked[-2:]) == (2, ["First.", "Second."])


async def test_an_idle_session_expires_and_its_changes_stay(telegram, model, monkeypatch):
    model.script(bash("touch made"))
    async with serving(telegram=True) as server:
        await telegram.ask("First.", "/apply")
        await telegram.ask("/diff", "made")
        later = chat_module.time.time() + 3601
        clock = {"time": lambda: later, "monotonic": chat_module.time.monotonic}
        monkeypatch.setattr(chat_module, "time", type("Clock", (), clock))
        await telegram.ask("/diff", "made")
        await telegram.ask("Second.", "No files changed")
        _, old = await server.client.sessions()
        assert f"stay staged: cake diff {old.session_id[:8]}" in telegram.texts()[-3]
        assert "made" in await (await server.client.resume(old.session_id)).patch()


async def test_chats_have_their_own_sessions_up_to_the_cap(telegram, model):
    telegram.configure(max_sessions=2)
    model.script(held := Held(), "Done.", also_held := Held())
    async with serving(telegram=True) as server:
        telegram.write("One.", chat=-1)
        await until(held.reached.is_set)
        await telegram.ask("Two.", "Done.", chat=-2)
        assert "One." not in str(model.requests[-1])
        while not also_held.reached.is_set():  # The second chat is idle once its reply is out.
            telegram.write("Three.", chat=-3)
            await asyncio.to_thread(also_held.reached.wait, 1)
        assert len(server.pool.open) == 2
        await telegram.ask("Four.", "Every session is at work", chat=-4)


async def test_long_replies_are_split_and_rate_limits_are_kept(telegram, model):
    telegram.configure(messages_per_minute=2)
    reply = "".join(f"{number} 🍰🍰🍰\n" for number in range(1500)) + "The end"
    model.script(reply)
    telegram.failures["sendMessage"] += [429, 429]
    telegram.failures["getUpdates"] += [502]
    async with serving(telegram=True):
        await telegram.ask("Go.", "No files changed")
        assert "".join(telegram.texts()[:-1]) == reply
        await telegram.ask("/help", "/diff")
        await telegram.ask("Dropped.", "2 messages a minute")
    assert len(model.requests) == 1


@given(st.lists(st.tuples(st.sampled_from("a🍰\n"), st.integers(0, 5000)), max_size=6))
def test_split_parts_fit_and_lose_no_word(runs):
    text = "".join(character * count for character, count in runs)
    parts = list(split_message(text))
    assert all(part.strip() and len(part.encode("utf-16-le")) <= 8192 for part in parts)
    assert "".join(parts).replace("\n", "") == text.replace("\n", "")


async def test_the_token_reaches_no_log_transcript_command_hook_or_chat(
    telegram, repo, model, user, monkeypatch
):
    monkeypatch.setenv("CAKE_LOG", "debug")
    user.configure(sandbox={"env": ["*"]})
    hook = {"type": "command", "command": f"env > {user.home}/hook-env"}
    hooks = {"version": 1, "hooks": {"UserPromptSubmit": [{"hooks": [hook]}]}}
    (user.config / "hooks.json").write_text(json.dumps(hooks))
    model.script(bash("env"), f"You pasted {TOKEN}")
    telegram.failures["getUpdates"] += [500]
    process, _ = start_server(user, "--telegram")
    await telegram.ask(f"Here is {TOKEN}", "You pasted [key]")
    assert "CAKE_LOG=debug" in model.results[0] and TOKEN not in model.results[0]
    telegram.failures["getUpdates"] += [409]
    telegram.write("/help")
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, "another poller" in errors) == (3, True)
    assert "trouble at /bot[key]" in errors and TOKEN not in errors
    assert "HOME=" in (user.home / "hook-env").read_text()
    files = [path for path in user.home.rglob("*") if path.is_file()]
    assert [path for path in files if TOKEN.encode() in path.read_bytes()] == []
