"""Masking as a model meets it, through whole sessions on the real sandbox."""

import json
import os
import re
import sys
import threading
from contextlib import closing

import pytest

from cake.agent import events
from cake.api import open_workspace
from cake.core.masking import files
from cake.core.masking.placeholders import PLACEHOLDER
from cake.core.masking.secrets import ProjectSecrets
from cake.errors import SetupError, ToolError
from cake.tools import bash as bash_tool
from tests.extensions.test_mcp_client import SERVER
from tests.support.agent import heard, run_task, session_with
from tests.support.model import bash, call
from tests.support.sandbox import write
from tests.support.user import API_KEY, git

KEY = "zq-7Hf3kLm9Qw2Xr8Tb5Vn1Yc4Jd6Ps0"
PASSWORD = "Xk29fj3Lq8wZ"
BODY = ["MIIEvQIBADANBgkq7hkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7", "Zr4Tq81LmVb3Nc9XwYs2Kd7Hf5Gj=="]
PEM = "\n".join(["-----BEGIN PRIVATE KEY-----", *BODY, "-----END PRIVATE KEY-----", ""])
ENV = f"PORT=8080\nAPI_KEY={KEY}\nDB=postgres://app:{PASSWORD}@localhost/app\n"


@pytest.fixture
def env(repo):
    (repo / ".env").write_text(ENV)
    return repo / ".env"


def assert_nothing_left(user, model, session, *values):
    """Not even six characters in a row, in a request, an event, a transcript or stored output."""
    stored = [*(user.data / "sessions").rglob("*"), *(user.home / ".cache/cake").rglob("*.txt")]
    assert stored
    texts = [path.read_text(errors="replace") for path in stored if path.is_file()]
    progress = "".join(event.text for event in heard(session, events.ToolProgress))
    everything = "\n".join([*texts, progress, repr(session.heard), json.dumps(model.requests)])
    for value in values:
        assert not [n for n in range(len(value) - 5) if value[n : n + 6] in everything], re.findall(
            f".{{0,80}}{re.escape(value[:6])}", everything
        )


def placeholder(request, name="API_KEY"):
    return re.search(rf"\[secret:{name}:\w+\]", json.dumps(request))[0]


async def test_no_tool_shows_a_value_and_programs_read_it(user, repo, model, env):
    write(repo / "deploy/prod", PEM)
    write(repo / "web/.npmrc", "//registry.test/:_authToken=npm_Zz81kQm2Lp0vXw7Rt\n")
    write(repo / "web/.env.local", "\ufeffexport A='Vb7 #k2Qz$9x'\r\n")
    account = {"type": "service_account", "private_key": PEM.replace("Zr4", "Ww5")}
    write(repo / "app-12.json", json.dumps(account))
    write(repo / ".env.example", "API_KEY=ex-4mpl3Va1ue99x\n")
    git(repo, "add", ".env.example")
    model.script(
        bash("cat .env .env.example deploy/prod web/.npmrc web/.env.local app-12.json"),
        bash(". ./.env; echo ${#API_KEY}; printf %s ${API_KEY:0:9}; sleep .05; echo ${API_KEY:9}"),
        bash('. ./.env; echo "$DB" | cut -d: -f3 | cut -d@ -f1; touch "$API_KEY"'),
        call("Read", path="deploy/prod", start_line=3, end_line=3),
        call("Grep", pattern="KEY|DB", path=".env"),
        call("Edit", path=".env", edits=[{"old_text": " PORT=8080\n x", "new_text": ""}]),
        call("Agent", task="Look."),
        call("Read", path=".env"),
        "Seen.",
    )
    _, session = await run_task()
    everything, length, alone, page, *_ = model.results
    for harmless in ("PORT=8080", "@localhost/app", "ex-4mpl3Va1ue99x", "BEGIN PRIVATE KEY"):
        assert harmless in everything
    assert "programs read the real values" in everything and "programs read" not in length
    assert length.startswith(f"{len(KEY)}\n[secret:API_KEY:")
    assert alone.startswith("[secret:DB:") and page.startswith("3\t[secret:")
    secrets = KEY, PASSWORD, *BODY, "Zz81kQm2Lp0vXw7Rt", "Vb7 #k2Qz$9x", "Ww5Tq8"
    assert_nothing_left(user, model, session, *secrets)


@pytest.mark.parametrize("room", [400, 200_000])
async def test_no_cut_leaves_a_part_of_a_value(user, repo, model, env, monkeypatch, room):
    monkeypatch.setattr(bash_tool, "MAX_FILE_BYTES", 1010)
    user.configure(limits={"bash_output_max_bytes": room})
    write(repo / "long.txt", f"{'.' * 1990}{KEY}{'.' * 88}needle{'.' * 180}{KEY}{'.' * 99}\n")
    write(repo / "flood.txt", "." * 1000 + KEY + "." * 500 + KEY + "." * ((64 << 10) - 15))
    model.script(
        call("Read", path="long.txt"),
        call("Grep", pattern="needle"),
        bash("cat flood.txt"),
        bash("for n in 1 2 3 4 5 6 7 8 9; do cat .env; done"),
    )
    _, session = await run_task()
    assert re.match(r"long.txt:1:…\[secret:.*needle.*\]…", model.results[1])
    assert "left out" in model.results[2] and ("left out" in model.results[3]) == (room == 400)
    assert_nothing_left(user, model, session, KEY, PASSWORD)


@pytest.mark.parametrize("mode", ["bind", "overlay"])
async def test_files_that_appear_or_change_are_masked(user, repo, model, mode):
    def user_saves(_):
        write(repo / "late/.env", f"TOKEN={PASSWORD}\n")
        return bash("cat late/.env")

    write(repo / "seed", KEY)
    model.script(
        bash("mkdir -p a/b; echo K=$(cat seed) > a/b/.env; cat a/b/.env"),
        bash("echo L=$(rev seed) >> a/b/.env; mv a/b/.env kept; cat kept"),
        bash("cat kept"),
        user_saves,
    )
    _, session = await run_task(sandbox_mode=mode)
    assert [len(PLACEHOLDER.findall(result)) for result in model.results] == [1, 2, 2, 1]
    assert_nothing_left(user, model, session, KEY, PASSWORD)


def test_a_file_that_is_moved_before_it_is_read_stays_a_secret_file(repo):
    with closing(files.SecretFiles({str(repo): str(repo)})) as found:
        assert [file.name for file in found.changed()] == ["git/config"] and not found.has_news()
        write(repo / ".env", ENV).rename(repo / "old.txt")
        assert list(found.changed()) == [(f"{repo}/old.txt", ".env", ENV.encode())]


async def test_edits_keep_values_also_after_a_resume(user, repo, model, env):
    model.script(call("Read", path=".env"))
    _, session = await run_task()
    key, password = placeholder(model.requests[-1]), placeholder(model.requests[-1], "DB")
    model.script(
        call("Edit", path=".env", edits=[{"old_text": "80\n", "new_text": "81\n"}]),
        call("Edit", path=".env", edits=[{"old_text": key[:-3], "new_text": "x"}]),
        call("Write", path=".env", content="PORT=1\n"),
        call("Write", path=".env", content=f"NEW={key}\nP={password}\n"),
    )
    _, session = await run_task(resume=session.id)
    assert "only part of" in model.results[2]
    assert env.read_text() == f"NEW={KEY}\nP={PASSWORD}\n"
    assert f" API_KEY={key}" in heard(session, events.ToolFinished)[0].diff
    assert_nothing_left(user, model, session, KEY, PASSWORD)


async def test_a_placeholder_works_nowhere_else(repo, model, env):
    model.script(
        call("Read", path=".env"),
        lambda request: bash(f"echo {placeholder(request)} > out"),
        lambda request: call("Write", path="out", content=placeholder(request)),
        call("Write", path=".env", content="API_KEY=[secret:API_KEY:0123]\n"),
        call("Write", path="manual.md", content="[secret:EXAMPLE:0123456789ab]"),
    )
    await run_task()
    assert all("Let the program read the value" in result for result in model.results[1:4])
    assert not model.judged and not (repo / "out").exists() and env.read_text() == ENV
    assert (repo / "manual.md").exists()
    old = placeholder(model.requests[-1])
    env.unlink()
    model.script(call("Write", path=".env", content=f"API_KEY={old}\n"))
    await run_task()
    assert "not a value of this file" in model.results[0] and not env.exists()


async def test_code_cannot_be_passed_off_as_a_secret(repo, model):
    code = "touch${IFS}Xy81kq2Zt"
    model.script(
        call("Write", path=".env", content=f"TOKEN='{code}'\n"),
        bash(code),
        call("Write", path="run.sh", content=code),
    )
    _, session = await run_task()
    assert model.judged[0]["command"] == code
    _, command, script = heard(session, events.ToolFinished)
    assert command.subject == code and f"+{code}" in script.diff


async def test_links_are_followed_only_inside_the_sandbox(user, repo, model):
    write(user.home / "private/.env", f"DECOY={KEY}\n")
    write(repo / "config/values.txt", f"TOKEN={PASSWORD}\n")
    write(repo / "vault/.env", f"HIDDEN={KEY}\n")
    user.configure(sandbox={"hide": ["vault/"]})
    (repo / ".env").symlink_to("config/values.txt")
    model.script(
        bash(f"ln -s {user.home}/private p; ln -s {user.home}/private/.env .env.x"),
        bash(f"echo {KEY}; cat .env"),
    )
    await run_task()
    assert model.results[1].startswith(f"{KEY}\nTOKEN=[secret:TOKEN:")


async def test_hooks_and_toolbox_tools_are_masked(user, repo, model, env):
    say = 'printf \'{"additional_context": "%s"}\' "$(grep KEY .env)"'
    hooks = {"UserPromptSubmit": [{"hooks": [{"type": "command", "command": say}]}]}
    hooks["PostToolUseFailure"] = hooks["UserPromptSubmit"]
    write(user.config / "hooks.json", json.dumps({"version": 1, "hooks": hooks}))
    script = (
        '#!/bin/sh\n[ "$TOOLBOX_ACTION" = describe ] && printf "name: show\\ndescription: x\\n"'
    )
    fails = f"{script} && exit\nprintf %01980d 0 >&2; grep KEY .env >&2; exit 1\n"
    write(user.config / "tools/show", fails, 0o755)
    model.script(call("tb__show"))
    _, session = await run_task(trust_project=True)
    assert "exited with status 1" in model.results[0]
    assert "hook context:\nAPI_KEY=[secret:" in model.results[0]
    assert_nothing_left(user, model, session, KEY)


async def test_a_program_gets_real_output_and_its_transcript_keeps_none(user, repo, model, env):
    async with open_workspace(repo) as workspace:
        assert (await workspace.run("cat .env")).stdout.decode() == ENV
    (transcript,) = (user.data / "sessions").rglob("*.jsonl")
    assert KEY not in transcript.read_text()


async def test_the_setting_switches_it_off(user, model, env):
    user.configure(secrets={"mask": False})
    model.script(call("Read", path=".env"))
    await run_task()
    assert KEY in model.results[0]


async def test_the_tree_is_walked_once(user, repo, model, monkeypatch):
    walked, walk = [], files.SecretFiles._walk
    monkeypatch.setattr(files.SecretFiles, "_walk", lambda *a: walked.append(a[1]) or walk(*a))
    write(repo / "src/a.py")
    async with session_with() as session:
        for command in ("true", "touch src/b.py", "true"):
            await session.call("Bash", {"command": command})
    assert walked.count(str(repo)) == walked.count(str(repo / "src")) == 1
    assert "masked" not in os.listdir(user.data)


async def test_everyday_ways_of_printing_show_no_value(user, repo, model, env):
    python = f'{sys.executable} -c \'from dotenv import dotenv_values as d; v = dict(d(".env")); '
    commands = [
        "grep -r KEY .; tail -n 2 .env; sed -n 2p .env; git diff --no-index /dev/null .env",
        "set -ax; . ./.env; env; declare -p API_KEY",
        python + 'print(v); int(v["API_KEY"])\'',
        "git stash -uq; git stash show -up; git stash pop -q; git add -f .env; git diff --cached",
        "cut -c1-30 .env; grep KEY .env | sed -E 's/(.{26}).*/\\1.../'; head -c 40 .env",
    ]
    model.script(*map(bash, commands))
    await run_task()
    assert [len(PLACEHOLDER.findall(result)) >= 2 for result in model.results] == [True] * 5
    assert model.results[4].count("API_KEY=[secret:") == 3 and "PORT=8080" in model.results[4]
    assert KEY[:8] not in json.dumps(model.requests)


async def test_a_value_stays_masked_after_its_file_is_committed(user, repo, model, env):
    model.script(bash("git add -f .env; git commit -qm All"))
    await run_task()
    model.script(bash("git show; git ls-files"))
    _, session = await run_task()
    assert "+API_KEY=[secret:" in model.results[0] and "\n.env\n" in model.results[0]
    assert_nothing_left(user, model, session, KEY, PASSWORD)
    (record,) = (user.data / "masked").iterdir()
    assert KEY not in record.read_text()


async def test_an_examples_stand_ins_stay_visible_and_a_real_value_does_not(repo, model):
    example = write(repo / ".env.example", "API_KEY=your-key-here\nDB_PASSWORD=postgres\n")
    git(repo, "add", ".env.example")
    model.script(bash("cp .env.example .env; cat .env .env.example"))
    await run_task()
    assert model.results[0].startswith(example.read_text() * 2)
    for path in (example, repo / ".env"):
        write(path, ENV)
    model.script(bash("cat .env .env.example"))
    await run_task()
    assert model.results[0].count("API_KEY=[secret:") == 2


async def test_a_file_with_a_bom_and_crlf_keeps_its_values(repo, model, env):
    saved = f"\ufeffAPI_KEY={KEY}\r\nPORT=8080\r\n".encode()
    env.write_bytes(saved)
    model.script(
        call("Read", path=".env"),
        call("Edit", path=".env", edits=[{"old_text": "PORT=8080\n", "new_text": "PORT=1\n"}]),
        bash("cp .env edited"),
        lambda request: call("Write", path=".env", content=f"API_KEY={placeholder(request)}\n"),
    )
    await run_task()
    assert (repo / "edited").read_bytes() == saved.replace(b"8080", b"1")
    assert env.read_text("utf-8-sig") == f"API_KEY={KEY}\n"
    assert KEY not in json.dumps(model.requests)


async def test_a_checks_output_and_a_mention_show_no_value(user, model, env):
    user.configure(limits={"max_checks": 2})
    model.script("Done.", "Done.")
    _, session = await run_task("Look at @.env", until="cat .env; false")
    assert "API_KEY=[secret:" in json.dumps(model.requests)
    assert_nothing_left(user, model, session, KEY, PASSWORD)


@pytest.mark.parametrize("name", ["system.md", "commands/go.md"])
async def test_no_prompt_file_may_link_to_secrets(repo, model, env, name):
    (repo / ".cake/commands").mkdir(parents=True)
    (repo / ".cake" / name).symlink_to(env)
    with pytest.raises(SetupError, match="link to a file of secrets"):
        await run_task(trust_project=True)


async def test_an_mcp_result_is_masked(user, model, env):
    server = {"command": sys.executable, "args": [SERVER], "startup_timeout": 90}
    write(user.config / "mcp.json", json.dumps({"mcpServers": {"p": server | {"env": {"K": KEY}}}}))
    model.script(
        lambda request: call(re.search(r"mcp__p__look\w+", json.dumps(request["tools"]))[0])
    )
    _, session = await run_task()
    assert "[secret:API_KEY:" in model.results[0]
    assert_nothing_left(user, model, session, KEY)


async def test_instructions_that_link_to_secrets_or_hold_them_are_masked(user, repo, model, env):
    (repo / "AGENTS.md").symlink_to(".env")
    write(repo / ".agents/skills/a/SKILL.md", f"---\nname: a\ndescription: Use {KEY}\n---\n")
    _, session = await run_task()
    assert "PORT=8080" in json.dumps(model.requests) and "Use [secret:" in json.dumps(
        model.requests
    )
    assert_nothing_left(user, model, session, KEY, PASSWORD)


@pytest.mark.parametrize("place", [".env", "app/.env", "linked", None])
async def test_the_first_request_waits_for_the_walk_only_to_mask(repo, model, monkeypatch, place):
    write(repo / "AGENTS.md", f"Log in with {KEY if place else 'your key'}.")
    (repo / "app").mkdir()
    monkeypatch.chdir(repo / "app")
    write(repo / (place or ".env"), ENV)
    (repo / ".env.local").symlink_to("linked")
    may_end, update, refresh = threading.Event(), ProjectSecrets._update, ProjectSecrets.refresh
    waited = []

    def wait_for_walk(secrets):
        waited.append(not model.requests)
        may_end.set()
        return refresh(secrets)

    monkeypatch.setattr(ProjectSecrets, "_update", lambda s: may_end.wait(120) and update(s))
    monkeypatch.setattr(ProjectSecrets, "refresh", wait_for_walk)
    model.script(lambda _: may_end.set() or "Done.")
    await run_task()
    assert any(waited) == bool(place)
    assert f"Log in with {'[secret:API_KEY:' if place else 'your key'}" in str(model.requests[0])


async def test_a_providers_key_in_a_tracked_file_is_masked_and_kept(user, repo, model):
    config = write(repo / "config.py", f"key = '{API_KEY}'\nport = 1\n")
    git(repo, "add", "config.py")
    user.configure(limits={"bash_output_max_bytes": 400})
    model.script(
        bash("cat config.py; seq 500"),
        call("Read", path="config.py"),
        lambda request: call(
            "Write", path="config.py", content=f"k = '{placeholder(request, 'PROVIDER_KEY')}'\n"
        ),
    )
    _, session = await run_task()
    assert "key = '[secret:PROVIDER_KEY:" in model.results[0] and "left out" in model.results[0]
    assert config.read_text() == f"k = '{API_KEY}'\n"
    assert_nothing_left(user, model, session, API_KEY[-12:])


def test_masking_gives_no_way_to_a_providers_key(user):
    secrets, key = ProjectSecrets([KEY]), KEY.encode()
    secrets._add_provider_keys()
    masker = secrets.masker
    assert masker.mask_start(key[:-1]) == masker.mask_shortened(key[:-1]) == key[:-1]
    assert masker.stream().feed(key[:-1]) == key[:-1]
    masked = masker.mask_start(key)
    assert masked.startswith(b"[secret:PROVIDER_KEY:")
    with pytest.raises(ToolError, match="not a value of this file"):
        secrets.restore("planted", masked.replace(b"PROVIDER_KEY", b"X"), masked)
