import json
import re
import stat
import sys
from pathlib import Path

import jsonschema
import pytest

from cake.agent.events import to_record
from cake.client import Client
from cake.serve.app import MAX_BODY_BYTES, MAX_MESSAGE_BYTES
from tests.serve.helpers import obey_prompts, run, serving, tasks_done
from tests.support.model import bash


async def test_every_operation_but_healthz_needs_the_token(repo, model):
    async with serving() as server:
        paths = (await server.http.get("/openapi.json")).json()["paths"]
        calls = [(method, path) for path in paths for method in paths[path]]
        assert len(calls) >= 20
        del server.http.headers["authorization"]
        for method, path in [*calls, ("get", "/openapi.json"), ("get", "/healthz/../v1/instance")]:
            for value in (None, "Bearer wrong", "Bearer", f"Basic {server.token}", b"Bearer \xff"):
                headers = {"authorization": value} if value else {}
                url = re.sub(r"{\w+}", "x", path)
                reply = await server.http.request(method, url, headers=headers)
                assert reply.status_code == (200 if path == "/healthz" else 401), (path, value)
        token_file = Path(server.instance.token_file)
        assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
        assert stat.S_IMODE(token_file.parent.stat().st_mode) == 0o700
    assert not token_file.exists()


async def test_foreign_hosts_and_origins_are_refused_even_with_the_token(repo, model):
    async with serving() as server:
        for headers, status in (
            ({"host": "rebound.example"}, 403),
            ({"host": "localhost.rebound.example:80"}, 403),
            ({"origin": "https://site.example"}, 403),
            ({"origin": "http://127.0.0.1:1"}, 403),
            ({"origin": "null"}, 403),
            ({"origin": server.instance.url}, 200),
            ({"host": "localhost:8000"}, 200),
        ):
            for path in ("/healthz", "/v1/instance"):
                assert (await server.http.get(path, headers=headers)).status_code == status


async def test_bad_bodies_are_refused_with_their_cause(repo, model):
    async def chunks():
        for _ in range(17):
            yield b" " * (MAX_BODY_BYTES // 16)

    async with serving() as server:
        session = await server.client.create()
        for path, content, status, cause in (
            ("messages", b" " * (MAX_MESSAGE_BYTES + 1), 413, "48 MiB"),
            ("interrupt", b" " * (MAX_BODY_BYTES + 1), 413, "1 MiB"),
            ("undo", chunks(), 413, "1 MiB"),
            ("messages", b"{", 400, "JSON"),
            ("messages", b"[" * 100_000, 400, "JSON"),
            ("messages", b"\xff", 400, "JSON"),
            ("messages", b"", 400, "content"),
            ("messages", b'{"content": " "}', 400, "content"),
            ("messages", b'{"content": "x", "sandbox": "off"}', 400, "sandbox: unknown key"),
            ("apply", b'{"path": ["a"]}', 400, "path: unknown key"),
            ("discard", b'{"paths": [""]}', 400, "paths.0"),
            ("discard", b'{"paths": ["a\\u0000"]}', 400, "paths.0"),
            ("permissions/x", b'{"decision": "yes"}', 400, "'once'"),
            ("nothing", b"", 404, "openapi.json"),
        ):
            reply = await server.http.post(f"/v1/sessions/{session.id}/{path}", content=content)
            assert (reply.status_code, cause in reply.json()["error"]) == (status, True), reply.text
        for name in ("", "nope", "%20", "%00", "x" * 5000):
            assert (await server.http.get(f"/v1/sessions/{name}")).status_code == 404
        assert model.requests == []


async def test_the_openapi_document_describes_what_is_sent(repo, model):
    model.script(bash("touch a"))
    async with serving() as server:
        document = (await server.http.get("/openapi.json")).json()
        session = await server.client.create()
        await session.send("Go.")
        for event in await tasks_done(session):
            schema = document | {"$ref": "#/components/schemas/Event"}
            jsonschema.Draft202012Validator(schema).validate(to_record(event))
        assert (await server.http.get("/v1/instance")).json()["ceiling"]["version"] == 1
        for path, method in (
            ("/v1/instance", "get"),
            ("/v1/sessions", "get"),
            ("/v1/sessions/{session_id}", "get"),
            ("/v1/sessions/{session_id}/apply", "post"),
        ):
            reply = await server.http.request(method, path.format(session_id=session.id))
            content = document["paths"][path][method]["responses"]["200"]["content"]
            schema = document | content["application/json"]["schema"]
            jsonschema.Draft202012Validator(schema).validate(reply.json())


PROBE = """
import http.client, json, os, sys, urllib.parse
url, token_file = sys.argv[1:]
def status(path, proxy):
    address = urllib.parse.urlsplit(proxy or url)
    connection = http.client.HTTPConnection(address.hostname, address.port, timeout=20)
    headers = {}
    if address.username:
        import base64
        pair = f"{address.username}:{address.password or ''}".encode()
        headers["Proxy-Authorization"] = "Basic " + base64.b64encode(pair).decode()
    try:
        connection.request("GET", (url if proxy else "") + path, headers=headers)
        return connection.getresponse().status
    except OSError:
        return None
def readable():
    try:
        return bool(open(token_file).read())
    except OSError:
        return False
routes = [None, *filter(None, [os.environ.get("http_proxy")])]
print(json.dumps({
    "statuses": [status(path, proxy) for proxy in routes for path in ("/healthz", "/v1/sessions")],
    "file": readable(),
    "environment": dict(os.environ),
}))
"""


@pytest.mark.parametrize(
    ("sandbox", "statuses"),
    [
        ({}, [None, None, 403, 403]),
        ({"network": "none"}, [None, None]),
        ({"network": "host"}, [200, 401]),
        ({"backend": "landlock"}, [None, None, 403, 403]),
        ({"backend": "landlock", "network": "host"}, [200, 401]),
        ({"allow_hosts": ["127.0.0.1"]}, [None, None, 200, 401]),
        ({"network": "host", "read_only": ["~/.local"], "env": ["*"]}, [200, 401]),
    ],
)
async def test_what_a_sandboxed_command_gets_of_the_server(repo, model, user, sandbox, statuses):
    (user.home / ".local").mkdir()
    user.configure(sandbox=sandbox)
    (repo / "probe.py").write_text(PROBE)
    obey_prompts(model)
    async with serving(patience=0) as server:
        session = await server.client.create()
        instance = server.instance
        python = Path(sys.executable).resolve()
        await session.send(run(f"{python} probe.py {instance.url} {instance.token_file}"))
        await tasks_done(session)
    seen = json.loads(model.results[0].splitlines()[0])
    assert (seen["statuses"], seen["file"]) == (statuses, False)
    assert server.token not in model.results[0]


async def test_the_client_sends_nothing_through_a_proxy(repo, model, monkeypatch):
    async with serving() as server:
        monkeypatch.setenv("http_proxy", model.url.removesuffix("/v1"))
        async with Client(str(server.instance.pid)) as client:
            assert await client.sessions() == []
