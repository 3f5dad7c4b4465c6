"""`api_key_command`: when it runs, and what may not make it run."""

import asyncio
import base64
import json
import time
from contextlib import aclosing
from itertools import count

import pytest
import tomli_w

from cake.config.options import Options
from cake.config.project import find_project
from cake.core.trust.config import load_trusted
from cake.errors import SetupError
from cake.extensions import key_command
from cake.extensions.key_command import KeyCommands
from cake.providers import fetched_key
from cake.providers.connect import open_provider
from cake.providers.conversation import ProviderError
from cake.providers.fetched_key import FetchedKey
from tests.providers.wire import APIS, HELLO, refusal, says
from tests.support.model import bash

TOKEN = "short-lived-token"


def counting(prefix=TOKEN):
    numbers = count(1)

    async def fetch():
        await asyncio.sleep(0)
        return f"{prefix}-{next(numbers)}"

    return FetchedKey(fetch)


def entry(command, url="http://llm.test/v1"):
    return {"name": "cloud", "model": "m1", "base_url": url, "api_key_command": command}


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


async def fetch(user, command, **options):
    user.configure(models=[entry(command)])
    trusted = load_trusted(find_project(), Options(**options))
    async with aclosing(KeyCommands(trusted)) as keys:
        return await keys.key_for(trusted.settings.models[0])


@pytest.mark.parametrize(("api", "status"), [*((api, 401) for api in APIS), ("anthropic", 403)])
async def test_requests_that_are_refused_together_fetch_one_new_key(wire, api, status):
    def answer(seen):
        sent = {seen.headers["authorization"][7:], seen.headers.get("x-api-key", f"{TOKEN}-2")}
        return says(api, "ok") if sent == {f"{TOKEN}-2"} else refusal(status, "Expired")

    wire.script(*[answer] * 10)
    await (key := counting()).get()
    async with aclosing(open_provider(wire.settings(api, api_key_env=None), key)) as provider:
        await asyncio.gather(*(provider.complete(HELLO) for _ in range(4)))
        await provider.complete(HELLO)
    assert key.latest == f"{TOKEN}-2"


async def test_a_second_refusal_is_final_and_shows_neither_key(wire):
    wire.script(*[refusal(401, f"Bad: {TOKEN}-1 {TOKEN}-2")] * 2)
    await (key := counting()).get()
    async with aclosing(open_provider(wire.settings(api_key_env=None), key)) as provider:
        with pytest.raises(ProviderError, match="api_key_command") as caught:
            await provider.complete(HELLO)
    assert (len(wire.seen), TOKEN in str(caught.value)) == (2, False)


async def test_a_key_is_kept_until_it_expires(monkeypatch):
    now = time.time()
    claims = base64.urlsafe_b64encode(json.dumps({"exp": now + 600}).encode()).decode()
    plain, stated = counting(), counting(f"head.{claims.rstrip('=')}.signature")
    for later, fetches in [(0, "11"), (500, "11"), (590, "12"), (1900, "23")]:
        monkeypatch.setattr(fetched_key.time, "time", lambda later=later: now + later)
        assert (await plain.get())[-1] + (await stated.get())[-1] == fetches


async def test_one_caller_that_gives_up_does_not_end_the_fetch():
    key = counting()
    impatient, patient = asyncio.create_task(key.get()), asyncio.create_task(key.get())
    await asyncio.sleep(0)
    impatient.cancel()
    assert await patient == f"{TOKEN}-1"


@pytest.mark.parametrize(
    "command", [rf"printf '\357\273\277 {TOKEN}\r\n'", f"echo Bearer {TOKEN}", ["echo", TOKEN]]
)
async def test_the_key_is_what_the_command_prints(user, repo, command):
    assert (await fetch(user, command)).latest == TOKEN


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"set -x; echo {TOKEN}; echo Sign in first >&2; exit 4", "status 4.*Sign in first"),
        (f"echo Welcome; echo {TOKEN}", "the key alone"),
        ("true", "printed no key"),
        ("no-such-program", "not found"),
        ("head -c 1000000 /dev/zero", "printed more than"),
    ],
)
async def test_a_failure_is_explained_without_the_output(user, repo, command, message):
    with pytest.raises(SetupError, match=f"model 'cloud'.*{message}") as caught:
        await fetch(user, command)
    assert TOKEN not in str(caught.value)


async def test_a_command_that_waits_is_ended(user, repo, monkeypatch):
    monkeypatch.setattr(key_command, "TIMEOUT_SECONDS", 0.1)
    with pytest.raises(SetupError, match="did not finish"):
        await fetch(user, "sleep 60")


async def test_no_program_of_the_models_is_found(user, repo, monkeypatch):
    script(repo / "bin/get-key", f"touch {repo}/ran; echo {TOKEN}")
    monkeypatch.setenv("PATH", f"{repo}/bin", prepend=":")
    for command, message in [
        ("get-key", "PATH lacks"),
        ("./bin/get-key", "not found"),
        (f"{repo}/bin/get-key", "not trusted"),
    ]:
        with pytest.raises(SetupError, match=message):
            await fetch(user, command)
    with pytest.raises(SetupError, match="not trusted"):
        await fetch(user, f"{repo}/bin/get-key", ignore_project=True)
    assert not (repo / "ran").exists()


async def test_a_script_that_has_changed_does_not_run_again(user, repo):
    script(repo / "get-key", f"echo {TOKEN}")
    key = await fetch(user, f"{repo}/get-key", trust_project=True)
    script(repo / "get-key", f"touch {repo}/ran; echo {TOKEN}")
    with pytest.raises(SetupError, match="changed during this run"):
        await key.get(refused=TOKEN)
    assert not (repo / "ran").exists()


def test_a_projects_command_runs_once_trusted_and_its_key_is_not_stored(user, repo, model):
    user.configure(default_model="cloud")
    script(repo / "get-key", f"echo run >> {user.home}/runs; echo {TOKEN}")
    (repo / ".cake").mkdir()
    priced = entry("./get-key", model.url) | {"price_input": 0, "price_output": 0}
    (repo / ".cake/settings.toml").write_text(tomli_w.dumps({"models": [priced]}))
    assert "not trusted" in user.cake("task", expect=3).stderr
    shown = user.cake("trust", "--yes")
    assert "key command of model 'cloud': ./get-key" in shown.stdout + shown.stderr
    assert not (user.home / "runs").exists()

    model.script(bash("env; echo touch ran >> get-key"), f"It is {TOKEN}.")
    user.cake("task")
    assert TOKEN not in model.results[0]
    assert "touch ran" not in (repo / "get-key").read_text()
    assert (user.home / "runs").read_text() == "run\n"
    stored = "".join(path.read_text() for path in user.data.rglob("*.jsonl"))
    assert "It is [key]." in stored


def test_commands_without_a_session_use_the_key_too(user, repo, model):
    user.configure(default_model="cloud", models=[entry(f"echo {TOKEN}", model.url)])
    user.cake("bash", "check", "ls")
    checks = json.loads(user.cake("doctor", "--json", expect=None).stdout)["models"]
    assert checks[0]["ok"]
    assert TOKEN not in user.cake("config").stdout
