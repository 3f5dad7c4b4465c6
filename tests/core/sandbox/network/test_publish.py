"""Servers that commands start, as the user and the model meet them."""

import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
from contextlib import suppress
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import pytest

from cake.core.sandbox.network import publish
from cake.core.sandbox.worker import sockets
from tests.serve.helpers import obey_prompts, run, serving
from tests.support.model import bash, call
from tests.support.sandbox import until
from tests.support.user import require

ECHO = """
import contextlib, socket, sys
address = sys.argv[1]
family = socket.AF_INET6 if ":" in address else socket.AF_INET
server = socket.create_server((address, int(sys.argv[2])), family=family)
while True:
    with server.accept()[0] as client, contextlib.suppress(OSError):
        client.sendall(b"welcome\\n")
        client.sendall(client.makefile("rb").read())
"""


@pytest.fixture(autouse=True)
def internet():
    """These tests dial the published address itself."""


@pytest.fixture(autouse=True)
def echo(repo):
    (repo / "echo.py").write_text(ECHO)


def place(url):
    return urlsplit(url).hostname, urlsplit(url).port


async def exchange(url, data=b""):
    reader, writer = await asyncio.open_connection(*place(url))
    try:
        writer.write(data)
        writer.write_eof()
        return await reader.read()
    finally:
        writer.close()


async def test_servers_are_published_while_they_run(both):
    heard, body = [], os.urandom(1 << 20)
    with socket.create_server(("127.0.0.1", 0)) as listed:
        entry = f"127.0.0.1:{listed.getsockname()[1]}"
        await both.open(allow_hosts=[entry], call={"on_server": heard.append})
    bound = {"127.0.0.1": 80, "0.0.0.0": 18_001, "::1": 18_002, "::": 18_003}
    script = "".join(f"python3 echo.py {address} {port} & " for address, port in bound.items())
    await both.ok(f"{script} jobs -p >/tmp/servers")
    await until(lambda: len(heard) >= len(bound))
    assert {server.port for server in heard} == set(bound.values())
    for server in heard:
        assert await exchange(server.url, body) == b"welcome\n" + body
    (address,) = {place(server.url)[0] for server in heard}
    assert re.fullmatch(r"127\.\d{3}\.\d+\.\d+", address)

    await both.ok("kill $(cat /tmp/servers)")
    await until(lambda: sum(not server.running for server in heard) == len(bound))
    with pytest.raises(ConnectionRefusedError):
        await exchange(heard[0].url)


async def test_a_foreground_server_leaves_the_users_own_port_alone(native):
    heard = []
    await native.open(call={"on_server": heard.append})
    with socket.create_server(("127.0.0.1", 0)) as users:
        port = users.getsockname()[1]
        running = asyncio.create_task(native.run(f"python3 echo.py 127.0.0.1 {port}"))
        await until(lambda: heard)
        assert await exchange(heard[0].url) == b"welcome\n"
    done = await native.fails(f"curl -sSf {heard[0].url}")
    assert "localhost" in done.notes[0] and not done.notes[1:] and not done.refused_hosts
    running.cancel()
    await asyncio.wait([running])
    await native.close()
    with pytest.raises(ConnectionRefusedError):
        await exchange(heard[0].url)


async def test_the_user_can_start_a_server_on_the_same_number(native, monkeypatch, free_port):
    def start_own():
        with suppress(OSError), socket.create_server(("", port)):
            return True

    heard, port = [], free_port()
    await native.open(call={"on_server": heard.append})
    await native.ok(f"python3 echo.py 127.0.0.1 {port} &")
    await until(lambda: heard)
    assert start_own()
    # A page that has just loaded may connect to the number that its server believes it has.
    await exchange(heard[0].url)
    assert await exchange(f"http://{place(heard[0].url)[0]}:{port}") == b"welcome\n"
    monkeypatch.setattr(publish, "SECONDS_ON_OWN_NUMBER", 0)
    await exchange(heard[0].url)
    await until(start_own)


async def test_another_user_gets_no_answer(native, monkeypatch):
    heard = []
    await native.open(call={"on_server": heard.append})
    await native.ok("python3 echo.py 127.0.0.1 18001 &")
    await until(lambda: heard)

    async def first_line(**who):
        script = "head -n1 </dev/tcp/{}/{}".format(*place(heard[0].url))
        argv = ["/bin/bash", "-c", script]
        return await asyncio.to_thread(subprocess.check_output, argv, cwd="/", **who)

    assert await first_line() == b"welcome\n"
    if me := os.geteuid():  # Only root can be somebody else.
        monkeypatch.setattr(publish.os, "geteuid", lambda: me + 1)
    assert await first_line(**{} if me else {"user": 65534}) == b""


def test_a_client_that_has_hung_up_does_not_pass_for_root():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            ends = client.getsockname(), client.getpeername()
            assert sockets.find_client("tcp", *ends)[0] == os.geteuid()
        assert sockets.find_client("tcp", *ends) is None


@pytest.mark.parametrize("kind", ["task", "unattended"])
async def test_an_unattended_session_publishes_nothing_even_once_reopened(repo, model, kind):
    obey_prompts(model)
    prompt = run(f"python3 echo.py 127.0.0.1 18001 & {wait_for(18001)}")
    async with serving() as server:
        pooled = await server.pool.create(server.pool.unattended(None, None), kind)
        await (await server.pool.start(pooled, prompt))
    async with serving() as server:
        await (await server.pool.start(server.pool.find(pooled.id), prompt))
    assert ["http://127." in result for result in model.results] == [kind == "task"] * 2


async def test_nothing_is_published_without_a_network(native):
    heard = []
    await native.open(network="none", call={"on_server": heard.append})
    await native.ok(f"python3 echo.py 127.0.0.1 18001 & {wait_for(18001)}")
    assert not heard


def wait_for(port):
    return f"until (: </dev/tcp/localhost/{port}) 2>/dev/null; do sleep 0.05; done"


def test_the_model_and_the_user_are_given_the_url(model, repo, user):
    pages = []

    def visit(request):
        url = model.results[-1].split()[-1]
        pages.append(build_opener(ProxyHandler({})).open(f"{url}/echo.py").read().decode())
        return call("Read", path="echo.py")

    user.configure(sandbox={"allow_hosts": ["db.test:5432"]})
    serve = "mkfifo /tmp/go; (read </tmp/go; python3 -m http.server 18001) >/dev/null 2>&1 &"
    model.script(bash(serve), bash(f"echo >/tmp/go; {wait_for(18001)}"), visit)
    run = user.cake("Serve it.")
    assert pages == [ECHO]
    assert ["http://127." in result for result in model.results] == [False, True, False]
    assert model.results[1].split()[-1] in run.stderr
    prompt = json.dumps(model.requests[0])
    assert "db.test:5432" in prompt and "localhost is the sandbox's own" in prompt


VITE_CLIENT = """
const { createConnection } = require("net"), fs = require("fs"), url = new URL(process.argv[1]);
(async () => {
  await (await fetch(url + "main.js")).text();
  const line = createConnection(url.port, url.hostname);
  line.write(`GET / HTTP/1.1\\r\\nHost: ${url.host}\\r\\n`
    + "Upgrade: websocket\\r\\nConnection: Upgrade\\r\\n"
    + `Sec-WebSocket-Key: ${btoa("0123456789abcdef")}\\r\\nSec-WebSocket-Version: 13\\r\\n`
    + "Sec-WebSocket-Protocol: vite-hmr\\r\\n\\r\\n");
  // Vite may not be watching yet, so it is saved again until that is noticed.
  const save = () => { fs.appendFileSync("main.js", "// saved"); setTimeout(save, 200).unref(); };
  line.on("data", (data) => {
    if (data.includes('"connected"')) save();
    if (data.includes('"update"')) { console.log(`${data}`); line.destroy(); }
  });
})();
"""


async def test_vites_hot_reload_reaches_the_user(native, repo):
    require(shutil.which("vite"), "vite")
    heard = []
    (repo / "main.js").write_text("import.meta.hot.accept();\n")
    await native.open(call={"on_server": heard.append})
    await native.ok("vite >/tmp/log 2>&1 &")
    await until(lambda: heard)
    argv = ["node", "-e", VITE_CLIENT, heard[0].url]
    said = await asyncio.to_thread(subprocess.check_output, argv, cwd=repo, timeout=60)
    assert b'"path":"/main.js"' in said
