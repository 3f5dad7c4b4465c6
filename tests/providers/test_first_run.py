import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import aclosing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from cake.agent.models import ProviderCache
from cake.config.options import Options
from cake.config.project import find_project
from cake.config.settings import ModelSettings, Settings
from cake.core.sandbox.environment import open_environment
from cake.core.secrets.keys import key_values
from cake.core.trust.config import load_trusted
from cake.errors import SetupError
from cake.providers import embedded
from cake.providers.check import check_models
from cake.providers.choose import choose_model, find_model
from cake.providers.connect import open_provider
from cake.providers.conversation import ProviderError
from cake.providers.presets import PRESETS, VENDORS, is_embedded, small_partner
from tests.providers.wire import HELLO, KEY, STALL, refusal, says
from tests.support.llama import small_model
from tests.support.model import Failure, bash, call
from tests.support.waiting import timed_from, wait_until

CHAT = "chat_completions"


class Hub(BaseHTTPRequestHandler):
    """Serves the small model under any name, as Hugging Face would."""

    def do_HEAD(self):
        self.server.asked.append(self.path)
        self.send_response(200 if "missing" not in self.path else 404)
        self.send_header("x-repo-commit", "a" * 40)
        self.send_header("etag", "b" * 64)
        self.send_header("content-length", small_model().stat().st_size)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        with small_model().open("rb") as file:
            self.connection.sendfile(file)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch):
    """Each place that a first run looks at is a port of the test's own, where nothing listens."""
    monkeypatch.setattr(embedded, "servers", {})
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
        monkeypatch.setenv("OLLAMA_HOST", f":{port}")
        monkeypatch.setenv("LLAMA_ARG_PORT", str(port))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{port}")
        yield
    for server in embedded.servers.values():
        server.stop()


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


async def found(**settings):
    said = []
    return await find_model(Settings(**settings), said.append), "\n".join(said)


async def test_configured_models_are_chosen_in_silence(wire, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    one, two = wire.settings(name="one"), wire.settings(name="two")
    assert await found(models=[one]) == (one, "")
    assert await found(models=[one, two], default_model="two") == (two, "")
    with pytest.raises(SetupError, match="one, two"):
        await found(models=[one, two])


async def test_a_key_then_ollama_then_llama_then_the_embedded_model(wire, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", f"0.0.0.0:{wire.port}")
    monkeypatch.setenv("LLAMA_ARG_PORT", str(wire.port))
    monkeypatch.setenv("ANTHROPIC_API_KEY", " ")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    names = ["big:cloud", "embed", "newest", "loaded"]
    wire.pages = {
        "/api/tags": {"models": [{"name": name} for name in names]},
        "/api/ps": {"models": [{"name": "loaded"}]},
        "/api/show": lambda seen: {"capabilities": [] if b"embed" in seen.raw else ["tools"]},
        "/props": {"default_generation_settings": {"n_ctx": 8}},
        "/v1/models": {"data": [{"id": "served"}]},
    }
    model, said = await found()
    assert (model.api_type, wire.looked_up) == ("responses", [])
    assert "OPENAI_API_KEY" in said
    assert KEY not in said
    assert (await found(default_model="ollama"))[0].model == "loaded"
    assert not any(KEY in str(seen.headers) for seen in wire.looked_up)

    monkeypatch.delenv("OPENAI_API_KEY")
    del wire.pages["/api/ps"]
    model, said = await found()
    assert (model.model, model.provider, model.base_url) == ("newest", "ollama", wire.url)
    assert "using newest (from Ollama)" in said

    wire.pages["/api/show"] = None
    model, said = await found()
    assert (model.model, model.provider, is_embedded(model)) == ("served", "llama.cpp", False)
    assert "ollama pull" in said

    wire.pages["/props"] = {"some": "other program"}
    assert is_embedded((await found())[0])

    monkeypatch.setattr(embedded, "installed", lambda: False)
    with pytest.raises(SetupError, match=r"OPENAI_API_KEY.*`local` extra"):
        await found()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gpt", "unknown model 'gpt'"),
        ("ollama", "found no ollama server"),
        ("absent.gguf", "no model file"),
        ("hf:file.gguf", "hf:OWNER/REPOSITORY/FILE.gguf"),
        ("hf:a/missing/file.gguf", "the download failed"),
        ("~/text.gguf", "not a GGUF file"),
        ("~/torn.gguf", "cannot start the embedded model"),
    ],
)
async def test_a_model_that_cannot_be_had(user, hub, name, message):
    (user.home / "text.gguf").write_text("<html>")
    with small_model().open("rb") as file:
        (user.home / "torn.gguf").write_bytes(file.read(5000))
    with pytest.raises(SetupError, match=message):
        await choose_model(Settings(default_model=name), print)


@pytest.mark.parametrize("address", ["not a host", "http://llm.test:99999"])
@pytest.mark.parametrize("variable", ["OLLAMA_HOST", "OPENAI_BASE_URL"])
async def test_a_bad_address_names_its_variable(monkeypatch, variable, address):
    monkeypatch.setenv(variable, address)
    monkeypatch.setenv("OPENAI_API_KEY", KEY * (variable != "OLLAMA_HOST"))
    with pytest.raises(SetupError, match=variable):
        await found()


@pytest.mark.parametrize(
    ("name", "variable"), [(name, each) for name in VENDORS for each in VENDORS[name].url_variables]
)
async def test_a_gateway_gets_the_key_and_both_models(wire, monkeypatch, name, variable):
    monkeypatch.setenv(variable, f" http://ada:secret@127.0.0.1:{wire.port}/team/ ")
    monkeypatch.setenv(PRESETS[name]["api_key_env"], KEY)
    model, said = await found()
    assert f"at http://127.0.0.1:{wire.port}/team" in said
    for each in (model, small_partner(model)):
        assert f":{wire.port}/team" in each.base_url
        wire.script(says(each.api_type, "ok"))
        async with aclosing(open_provider(each)) as provider:
            await provider.complete(HELLO)
        assert wire.seen[-1].headers["authorization"] == f"Bearer {KEY}"
    assert [seen.body["model"] for seen in wire.seen] == [model.model, VENDORS[name].small_model]


async def test_a_gateway_with_a_token_never_sees_the_vendors_key(wire, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "gateway-token")
    direct, _ = await found()
    assert direct == ModelSettings(**PRESETS["anthropic"])

    monkeypatch.setenv("ANTHROPIC_BASE_URL", wire.url)
    model, _ = await found()
    assert model.base_url == wire.url
    wire.script(says("anthropic", "ok"))
    async with aclosing(open_provider(model)) as provider:
        await provider.complete(HELLO)
    assert wire.seen[0].headers["authorization"] == "Bearer gateway-token"
    assert "x-api-key" not in wire.seen[0].headers


async def test_a_gateway_without_responses_is_asked_for_chat_completions(wire, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", wire.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    model, _ = await found()
    assert model.base_url == wire.url
    wire.script(refusal(404, "Not Found"), says(CHAT, "one"), says(CHAT, "two"))
    async with aclosing(open_provider(model)) as provider:
        assert [(await provider.complete(HELLO)).text for _ in range(2)] == ["one", "two"]
    assert [seen.path for seen in wire.seen] == ["/v1/responses", *["/v1/chat/completions"] * 2]


async def test_googles_general_key_comes_after_a_local_server(wire, monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", KEY)
    model, _ = await found()
    assert (model.name, model.api_key_env) == ("gemini", "GOOGLE_API_KEY")
    monkeypatch.setenv("LLAMA_ARG_PORT", str(wire.port))
    wire.pages["/props"] = {"default_generation_settings": {"n_ctx": 8}}
    assert (await found())[0].name == "llama-cpp"


@pytest.mark.parametrize("variable", [v for each in VENDORS.values() for v in each.key_variables])
def test_each_key_is_withheld_and_redacted(monkeypatch, variable):
    monkeypatch.setenv(variable, KEY)
    assert KEY not in open_environment(Settings()).values()
    assert KEY in key_values()


@pytest.mark.parametrize(
    "job",
    [
        {"tools": {"bash": {"judge": {"model": "openai"}}}},
        {"tools": {"bash": {"judge": {"fast_model": "openai"}}}},
        {"compact": {"model": "openai"}},
        {"agent": {"subagent_model": "openai"}},
    ],
)
async def test_a_helper_is_the_agent_only_by_name_or_as_the_last_resort(wire, monkeypatch, job):
    helper, other = wire.settings(name="openai"), wire.settings(name="other")
    monkeypatch.setattr(embedded, "installed", lambda: False)
    model, said = await found(models=[helper], **job)
    assert (model, "is the agent too" in said) == (helper, True)

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    model, _ = await found(models=[helper], **job)
    assert (model.model, model.name) == (PRESETS["openai"]["model"], "openai-agent")
    assert await found(models=[helper], default_model="openai", **job) == (helper, "")
    assert await found(models=[helper, other], **job) == (other, "")


def test_a_gateway_without_the_small_model_still_runs_commands(user, repo, model):
    usual, refused = model.answer, []

    def answer(body):
        if body["model"] == PRESETS["openrouter"]["model"]:
            return usual(body)
        refused.append(body["model"])
        return Failure(404, {"code": "model_not_found"})

    model.answer = answer
    (user.config / "settings.toml").unlink()
    model.script(*(bash(f"echo ran {number}") for number in range(5)))
    user.cake("task", env={"OPENROUTER_BASE_URL": model.url, "OPENROUTER_API_KEY": KEY})
    assert [f"ran {number}" in result for number, result in enumerate(model.results)] == [True] * 5
    assert set(refused) == {VENDORS["openrouter"].small_model}
    assert len(refused) <= 3


def test_a_task_warns_once_of_ollamas_small_window(user, repo, model):
    loaded = json.dumps({"models": [{"name": "scripted-1", "context_length": 16384}]})

    class Ollama(model.RequestHandlerClass):
        def do_GET(self):
            self._send(200, loaded) if model.requests else self._send(404, "{}")

    model.RequestHandlerClass = Ollama
    user.use_model(model, provider="ollama", context_window=64_000)
    model.script(call("Read", path="README.md"), "Done.")
    said = user.cake("task").stderr
    assert said.count("OLLAMA_CONTEXT_LENGTH") == 1
    assert "16,384" in said


async def test_the_embedded_model_is_fetched_once_and_answers_only_to_its_key(hub, repo):
    (repo / "xllamacpp.py").write_text("raise SystemExit('imported from the project')")
    assert "not downloaded" in (await check_models(Settings()))[0].detail
    assert hub.asked == []

    said = []
    model = await choose_model(Settings(), said.append)
    assert "embedded" in said[0]
    assert "downloaded 98 of 98 MB" in said
    (server,) = embedded.servers.values()
    process = psutil.Process(server.pid)
    listening = [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    assert server.key not in f"{process.cmdline()} {process.environ()} {os.environ} {model}"
    stranger = ModelSettings(name="a", model="b", base_url=server.wait_for_url())
    async with aclosing(open_provider(stranger)) as provider:
        with pytest.raises(ProviderError, match="401"):
            await provider.complete(HELLO)

    server.stop()
    hub.asked.clear()
    async with aclosing(open_provider(model.model_copy(update={"max_output_tokens": 2}))) as again:
        assert (await again.complete(HELLO)).text
        assert is_embedded(again.model)
    assert hub.asked == []


async def test_interrupting_a_download_ends_it(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        task = asyncio.create_task(
            choose_model(Settings(), lambda text: "fetching" in text and task.cancel())
        )
        with pytest.raises(asyncio.CancelledError):
            await task
    assert [server.running for server in embedded.servers.values()] == [False]


def test_the_server_dies_with_a_killed_cake():
    script = f"""
from cake.providers.embedded import EmbeddedServer
server = EmbeddedServer({str(small_model())!r}, 512)
server.wait_for_url()
print(server.pid, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        server = psutil.Process(int(parent.stdout.readline()))
        parent.kill()

    def is_gone():
        try:
            return server.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(is_gone)


async def test_each_model_is_checked_with_one_request(wire):
    models = [wire.settings(name="big", context_window=4096), wire.settings(name="small")]

    def check_with(timeout):
        tools = {"bash": {"judge": {"model": "small", "timeout_secs": timeout}}}
        return check_models(Settings(models=models, default_model="big", tools=tools))

    wire.script(says(CHAT, "", '{"ready":true}'), refusal(503, "Busy"), says(CHAT, "No"), [STALL])
    first = await check_with(60)
    second = await timed_from(lambda: len(wire.seen) == 4, check_with(1))
    assert [check[:3] for check in first] == [("agent", "big", True), ("judge", "small", False)]
    assert "small for an agent" in first[0].detail
    assert "no tool call" not in first[0].detail and not first[0].doubtful
    assert "Busy" in first[1].detail
    assert "no tool call" in second[0].detail and second[0].doubtful
    assert "timeout_secs" in second[1].detail
    assert len(wire.seen) == 4


async def test_a_judge_that_is_off_is_not_checked(wire):
    settings = Settings(
        models=[wire.settings(api_key_env="UNSET_KEY")],
        tools={"bash": {"judge": {"enabled": False, "model": "gone"}}},
    )
    assert [check[:3] for check in await check_models(settings)] == [("agent", "wire", False)]


def test_cake_models(user, repo):
    hosted = {"name": "big", "model": "m\x1b[2J", "base_url": "https://ada:pw@llm.test/v1?key=k"}
    small = {"name": "small", "model": "m2", "base_url": "http://llm.test", "api_key_env": "A_KEY"}
    judge = {"bash": {"judge": {"model": "small"}}}
    user.configure(default_model="big", models=[hosted, small], tools=judge)
    rows = [line.split() for line in user.cake("models", env={"A_KEY": KEY}).stdout.splitlines()]
    assert rows[1:] == [
        ["big", "agent", "m\\x1b[2J", CHAT, "https://llm.test/v1", "none", "needed"],
        ["small", "judge", "m2", CHAT, "http://llm.test", "A_KEY", "(set)"],
    ]


def test_cake_models_shows_what_a_first_run_would_use(user, repo):
    (record,) = json.loads(user.cake("models", "--json", env={"GEMINI_API_KEY": KEY}).stdout)
    assert (record["name"], record["roles"]) == ("gemini", ["agent", "judge"])


async def test_a_found_agent_stays_a_choice_beside_a_helper(wire, user, repo, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", wire.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    helper = {"name": "openai", "model": "small", "base_url": wire.url}
    user.configure(models=[helper], compact={"model": "openai"})
    trusted = load_trusted(find_project(), Options())
    async with aclosing(ProviderCache(trusted.settings, trusted, print)) as providers:
        agent = await providers.get()
        assert providers.names == ["openai", "openai-agent"]
        assert await providers.get("openai-agent") is agent


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a socket to another user")
@pytest.mark.parametrize(
    ("name", "variable"), [("ollama", "OLLAMA_HOST"), ("llama-cpp", "LLAMA_ARG_PORT")]
)
async def test_another_persons_server_is_used_only_when_named(wire, monkeypatch, name, variable):
    wire.pages = {
        "/api/tags": {"models": [{"name": "served"}]},
        "/api/show": {"capabilities": ["tools"]},
        "/props": {"default_generation_settings": {"n_ctx": 8}},
        "/v1/models": {"data": [{"id": "served"}]},
    }
    monkeypatch.setattr("cake.providers.choose.OLLAMA_PORT", str(wire.port))
    monkeypatch.setattr("cake.providers.choose.LLAMA_PORTS", [str(wire.port)])
    monkeypatch.delenv(variable)
    (listener,) = (
        each.fd
        for each in psutil.Process().net_connections()
        if each.status == "LISTEN" and each.laddr.port == wire.port
    )
    for owner in (0, 998, 62000):
        os.fchown(listener, owner, -1)
        assert (await found(default_model=name))[0].model == "served"
    os.fchown(listener, 54321, -1)
    said = []
    with pytest.raises(SetupError, match="found no"):
        await find_model(Settings(default_model=name), said.append)
    assert "another user (uid 54321)" in said[0]
    monkeypatch.setenv(*said[0].rpartition(" ")[2].split("="))
    assert (await found(default_model=name))[0].model == "served"
