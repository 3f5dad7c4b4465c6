"""`[[credentials]]`, with real clients in the real sandbox."""

import base64
import gzip
import json
import shutil

import pytest

from cake.config.paths import cache_dir
from cake.config.settings import CredentialSettings
from cake.errors import SetupError
from tests.support.model import bash
from tests.support.sandbox import write
from tests.support.tokens import PLACEHOLDER, TOKEN, carries
from tests.support.user import require

BEARER = '-H "Authorization: Bearer $GH_TOKEN"'
HOSTS = ["docs.test", "index.test"]


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("GH_TOKEN", f"{TOKEN}\r\n")


def lent(*hosts):
    return [CredentialSettings(env="GH_TOKEN", hosts=hosts)]


@pytest.fixture
async def shell(native, service):
    """Runs a script in which $URL is the service, where the token is lent."""
    await native.open(credentials=lent("docs.test"))

    async def run(script, hosts=HOSTS):
        env = {"URL": f"https://docs.test:{service.port}"}
        hosts = [f"{host}:{service.port}" if host in HOSTS else host for host in hosts]
        done = await native.run(script, hosts=hosts, env=env)
        return "\n".join([done.output.decode(errors="replace"), *done.notes]).strip()

    return run


async def test_it_works_at_its_host_and_is_nowhere_inside(current_box, service, monkeypatch):
    monkeypatch.setenv("COPY", f"token {TOKEN}")
    await current_box.open(credentials=lent("docs.test"), env=["GH_TOKEN", "COPY"])
    script = (
        f"curl -sS {BEARER} https://docs.test:{service.port}/; echo; env;"
        " cat /proc/[0-9]*/environ $(dirname $SSL_CERT_FILE)/*.pem 2>/dev/null || true"
    )
    seen = await current_box.ok(script, hosts=HOSTS)
    assert seen.startswith("hello") and f"COPY=token {PLACEHOLDER}" in seen
    assert TOKEN not in seen and "PRIVATE KEY" not in seen and "BEGIN CERTIFICATE" in seen
    await current_box.close()
    assert not list((cache_dir() / "authorities").iterdir())


CLIENTS = {
    "curl": 'curl -sS -u "me:$GH_TOKEN" $URL',
    "python3": """python3 -c 'import os, urllib.request as u
headers = {"Authorization": "token " + os.environ["GH_TOKEN"]}
print(u.urlopen(u.Request(os.environ["URL"], headers=headers)).read().decode())'""",
    # It knows nothing of the proxy.
    "node": """node -e 'fetch(process.env.URL, {headers: {"X-Api-Key": process.env.GH_TOKEN}})
.then(reply => reply.text()).then(console.log)'""",
    "git": 'git -c http.extraHeader="Private-Token: $GH_TOKEN" ls-remote $URL/r | cut -d/ -f3',
}


@pytest.mark.parametrize("program", CLIENTS)
async def test_clients_trust_the_session(program, shell, service):
    require(shutil.which(program), program)
    service.page("/r/info/refs", f"{'1' * 40}\trefs/heads/hello\n")
    assert await shell(CLIENTS[program], [f"docs.test:{service.port}"]) == "hello"


async def test_it_needs_the_usual_grant(shell, service):
    assert 'hosts: ["docs.test"]' in await shell(f"curl -sS {BEARER} $URL", [])
    assert not service.requests


async def test_another_host_keeps_its_own_tls_and_gets_the_placeholder(shell, service, serve):
    other = serve()
    service.page("/away", status=302, location=f"https://index.test:{other.port}/")
    script = f"curl -sv --location-trusted {BEARER} $URL/away 2>&1 | grep issuer:"
    said = await shell(script, ["docs.test", f"index.test:{other.port}"])
    first, second = said.splitlines()
    assert "O=cake" in first and "CN=authority" in second
    assert [headers["authorization"] for _, headers in other.requests] == [f"Bearer {PLACEHOLDER}"]


@pytest.mark.parametrize(
    "options",
    [
        "-H 'Host: index.test'",
        "-H 'Host: docs.test:1'",
        "--request-target https://index.test/",
        "--request-target @index.test/",
        "-X TRACE",
    ],
)
async def test_a_request_for_elsewhere_gets_no_token_even_as_the_second(options, shell, service):
    said = await shell(
        f"curl -s {BEARER} $URL $URL --next -w %{{num_connects}} {BEARER} {options} $URL"
    )
    assert said.startswith("hellohellocake: The sandbox lent no token") and "\n0\n" in said
    assert len(service.requests) == 2 and len(service.clients) == 1


async def test_only_headers_that_could_hold_a_login_are_swapped(shell, service):
    await shell(
        f'curl -s {BEARER} -A $GH_TOKEN -e $GH_TOKEN -H "X-Forwarded-Host: index.test" -r 0-3'
        ' -H "X-Title: $GH_TOKEN" -H "Idempotency-Key: $GH_TOKEN" -H "X-Author: $GH_TOKEN"'
        " -d $GH_TOKEN $URL/$GH_TOKEN"
    )
    ((line, headers),) = service.requests
    assert [name for name, value in headers.items() if TOKEN in value] == ["Authorization"]
    assert line == f"POST /{PLACEHOLDER}" and headers["content-length"] == str(len(PLACEHOLDER))
    assert "x-forwarded-host" not in headers and "range" not in headers


async def test_another_header_takes_it_once_the_user_names_it(shell, native):
    script = 'curl -s -H "X-Team: $GH_TOKEN" $URL'
    assert "`header` in [[credentials]]" in await shell(script)
    await native.open(
        credentials=[CredentialSettings(env="GH_TOKEN", hosts=HOSTS, header="X-Team")]
    )
    assert await shell(script) == "hello"


async def test_a_server_is_not_asked_to_pack_what_would_pass_packed(shell, service):
    await shell(f"curl -s --compressed {BEARER} $URL/a.gz $URL/a")
    assert [headers["accept-encoding"] for _, headers in service.requests] == ["identity", "gzip"]


async def test_an_upgrade_goes_only_without_a_token(shell, service):
    opened = """python3 -c 'import http.client, os, sys
link = http.client.HTTPSConnection(os.environ["URL"][8:])
headers = {"Upgrade": "websocket", "Connection": "Upgrade", "Key": sys.argv[1]}
link.request("GET", "/", headers=headers)
reply = link.getresponse()
if reply.status == 101: link.sock.sendall(sys.argv[1].encode() + b"\\n")
print(reply.status, reply.fp.readline().decode() if reply.status == 101 else "")'"""
    said = await shell(f"{opened} ping; {opened} $GH_TOKEN", [f"docs.test:{service.port}"])
    assert said.split() == ["101", "PING", "200"]


@pytest.mark.parametrize("packing", ["identity", "gzip", "deflate", "bytewise"])
async def test_an_echo_is_masked(packing, shell, service):
    bearer = await shell(f"curl -si --suppress-connect-headers {BEARER} $URL/echo/{packing}")
    said, *encoded = json.loads(bearer.splitlines()[-1])
    assert said == f"Bearer {PLACEHOLDER}" and TOKEN not in bearer
    assert all(PLACEHOLDER in each for each in encoded)
    basic = await shell(f"curl -s --compressed -u me:$GH_TOKEN $URL/echo/{packing}")
    assert base64.b64decode(json.loads(basic)[0][6:]).decode() == f"me:{PLACEHOLDER}"
    assert len(service.with_token) == 2


async def test_a_packing_that_cannot_be_searched_is_withheld(shell):
    said = await shell(f"curl -s {BEARER} $URL/echo/br")
    assert "withheld a reply" in said and TOKEN not in said


async def test_large_bodies_arrive_whole_and_a_broken_one_fails(shell, service):
    packed = gzip.compress(bytes(5_000_000))
    service.page("/big", packed, content_encoding="gzip")
    service.page("/a.tgz", packed, content_encoding="gzip", content_type="application/x-tar")
    service.page("/cut", packed[:-20], content_encoding="gzip")
    said = await shell(
        f"curl -s {BEARER} $URL/big | tee /tmp/big | wc -c; curl -s {BEARER} $URL/a.tgz | wc -c;"
        f" curl -s {BEARER} -T /tmp/big $URL; curl -so /dev/null {BEARER} $URL/cut || echo cut"
    )
    assert said.split() == ["5000000", str(len(packed)), "{}cut"]


@pytest.mark.parametrize("flaw", ["another name", "a planted authority"])
async def test_a_server_that_cannot_be_verified_gets_nothing(
    flaw, native, service, certificates, repo, monkeypatch
):
    host = "other.test" if flaw == "another name" else "docs.test"
    if flaw == "a planted authority":
        monkeypatch.delenv("CURL_CA_BUNDLE")
        monkeypatch.setenv("SSL_CERT_FILE", shutil.copy(certificates / "ca.pem", str(repo)))
    await native.open(credentials=lent(host))
    done = await native.run(f"curl -sk {BEARER} https://{host}:{service.port}/", hosts=[host])
    assert "cannot verify" in done.notes[0] and not service.requests


async def test_a_client_with_its_own_authorities_is_told_why_it_fails(shell):
    said = await shell("sed '/END/q' $SSL_CERT_FILE >/tmp/one; curl -s --cacert /tmp/one $URL")
    assert "Make the program trust $SSL_CERT_FILE" in said


async def test_plain_http_carries_it_only_to_this_machine(both, serve):
    local, unlisted, far = serve(tls=False), serve(tls=False), serve(tls=False)
    places = [f"127.0.0.1:{each.port}" for each in (local, unlisted)]
    await both.open(credentials=lent("docs.test", f"localhost:{local.port}"), allow_hosts=places)
    near = f"{BEARER} http://{places[0]}/ http://{places[1]}/"
    away = f"{BEARER} http://docs.test:{far.port}/"
    script = f"curl -s {near}; curl -s --noproxy '' {near}; curl -s {away}; curl -sp {away}"
    done = await both.run(script, hosts=HOSTS)
    assert done.output == b"hellowho?hellowho?who?who?" and "Use https://" in done.notes[0]
    assert not unlisted.with_token and not far.with_token


async def test_the_users_proxy_sees_only_a_tunnel(company_proxy, shell, service):
    assert await shell(f"curl -sS {BEARER} $URL") == "hello"
    ((place, headers),) = company_proxy.seen
    assert place == f"docs.test:{service.port}" and not carries(headers)


async def test_no_authority_is_made_for_a_command_that_cannot_reach_the_host(shell):
    assert "authorities" not in await shell("env", ["index.test"])
    assert not list((cache_dir() / "authorities").glob("*/*"))


@pytest.mark.parametrize(
    ("host", "value", "problem"),
    [
        ("*", TOKEN, "any server"),
        ("https://docs.test/", TOKEN, "without scheme"),
        ("docs.test", f"{TOKEN}\nX: y", "line break"),
    ],
)
async def test_a_bad_entry_is_refused(host, value, problem, native, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", value)
    with pytest.raises(SetupError, match=problem) as caught:
        await native.open(credentials=lent(host))
    assert TOKEN not in str(caught.value)


def test_a_run_uses_the_users_entry_and_never_a_projects(model, repo, user, serve):
    mine, theirs = serve(tls=False), serve(tls=False)
    places = [f"127.0.0.1:{each.port}" for each in (mine, theirs)]
    entries = [{"env": "GH_TOKEN", "hosts": places[:1]}, {"env": "UNSET_ONE", "hosts": ["a.test"]}]
    user.configure(sandbox={"allow_hosts": places}, credentials=entries)
    entry = f'env = "GH_TOKEN"\nhosts = ["{places[1]}"]\n'
    write(
        repo / ".cake/settings.toml", f"[[credentials]]\n{entry}[[profiles.p.credentials]]\n{entry}"
    )
    model.script(bash(f"echo $GH_TOKEN; curl -s {BEARER} http://{places[0]}/ http://{places[1]}/"))
    done = user.cake("--trust-project", "--profile", "p", "Ask both.")
    assert f"{PLACEHOLDER}\nhellowho?" in model.results[0] and not theirs.with_token
    assert "only in your own settings" in done.stderr and "UNSET_ONE is not set" in done.stderr
    sent = json.dumps(model.requests, default=str)
    assert f"$GH_TOKEN at {places[0]}" in sent and TOKEN not in sent and "UNSET_ONE" not in sent
