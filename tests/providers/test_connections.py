import asyncio
import os
import socket
import ssl
import subprocess
import sys

import pytest

from cake.errors import SetupError
from cake.providers.conversation import ProviderError
from tests.providers.wire import CLOSE, HELLO, RESET, STALL, Wire, delta, head, says, sse

OK = says("chat_completions", "ok")


async def test_connections_are_shared_out_and_kept(wire):
    wire.script(*[OK] * 12)
    provider = wire.open()
    for _ in range(3):
        await asyncio.gather(*(provider.complete(HELLO) for _ in range(4)))
    assert wire.connections == 4


@pytest.mark.parametrize("ending", [CLOSE, RESET])
async def test_a_stale_connection_costs_no_retry(wire, ending):
    wire.script([ending], OK, [ending], OK)
    provider = wire.open()
    with pytest.raises(ProviderError):
        await provider.complete(HELLO, retries=0)
    for _ in range(2):
        assert (await provider.complete(HELLO, retries=0)).text == "ok"


async def test_a_request_that_was_half_answered_is_not_resent_for_free(wire):
    wire.script(OK, [OK[:9], CLOSE], OK)
    provider = wire.open()
    await provider.complete(HELLO)
    with pytest.raises(ProviderError):
        await provider.complete(HELLO, retries=0)


async def test_bytes_that_nobody_asked_for_answer_nothing(wire):
    stray = says("chat_completions", "stray")
    wire.script(OK + stray, OK, OK, OK)
    provider = wire.open()
    await provider.complete(HELLO)
    assert (await provider.complete(HELLO, retries=0)).text == "ok"
    wire.writers[-1].write(stray)
    assert (await provider.complete(HELLO, retries=0)).text == "ok"


async def test_cancelling_hangs_up_so_that_the_model_stops(wire):
    wire.script([head() + sse(delta(content="old")), STALL], OK)
    provider = wire.open()
    task = asyncio.create_task(provider.complete(HELLO, lambda _: task.cancel()))
    with pytest.raises(asyncio.CancelledError):
        await task
    await wire.writers[0].wait_closed()
    assert (await provider.complete(HELLO)).text == "ok"


async def test_a_server_that_is_not_running(wire):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        provider = wire.open(base_url=f"http://127.0.0.1:{unused.getsockname()[1]}/v1")
        with pytest.raises(ProviderError, match="that the server is running"):
            await provider.complete(HELLO)
        assert await provider.context_window() is None


async def test_certificates_are_verified(wire, tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)
    secure = await Wire().start(tls)
    secure.script(OK, OK)
    with pytest.raises(ProviderError, match="SSL_CERT_FILE"):
        await secure.open().complete(HELLO)
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    with pytest.raises(ProviderError, match="mismatch"):
        await secure.open(base_url=secure.url.replace("127.0.0.1", "localhost")).complete(HELLO)
    provider = secure.open()
    assert [(await provider.complete(HELLO)).text for _ in range(2)] == ["ok", "ok"]
    assert (len(secure.seen), secure.connections) == (2, 1)
    secure.script([CLOSE], OK)
    assert (await provider.complete(HELLO, retries=0)).text == "ok"
    assert secure.connections == 2
    await secure.aclose()


async def test_only_https_reads_the_certificates(wire, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    wire.script(OK)
    assert (await wire.open().complete(HELLO)).text == "ok"
    with pytest.raises(SetupError, match=r"SSL_CERT_FILE.*missing\.pem"):
        wire.open(base_url=wire.url.replace("http", "https"))


async def test_a_proxy_is_used_except_for_loopback(wire, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{wire.port}")
    wire.script(OK, [CLOSE], OK, OK)
    remote = wire.open(base_url="http://llm.test/v1")
    for provider in (remote, remote, wire.open()):
        await provider.complete(HELLO, retries=0)
    proxied = ["http://llm.test/v1/chat/completions"] * 3
    assert [seen.path for seen in wire.seen] == [*proxied, "/v1/chat/completions"]
    monkeypatch.setenv("HTTP_PROXY", "ftp://ada:hunter2@proxy.test")
    with pytest.raises(SetupError, match="cannot use the proxy"):
        wire.open(base_url="http://llm.test/v1")


def test_a_request_imports_nothing_it_does_not_use(model):
    script = f"""
import asyncio, contextlib, sys
from cake.cli.main import main
sys.argv = ["cake", "--version"]
with contextlib.suppress(SystemExit):
    main()  # The command, unlike a program that imports cake, may decide what httpx loads.
from cake.providers.connect import ModelSettings, open_provider
from cake.providers.conversation import Message, Request
provider = open_provider(ModelSettings(name="a", model="b", base_url="{model.url}"))
asyncio.run(provider.complete(Request("", [Message("user", "Hi")])))
print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", script], env=os.environ).split())
    assert b"cake.providers.chat" in loaded
    unused = b"rich pygments xllamacpp huggingface_hub"
    assert not loaded & set(unused.split())
