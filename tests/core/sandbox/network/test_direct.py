"""Plain TCP out of the sandbox: listed ports of this machine, and hosts by their names."""

import asyncio
import os
import socket
from contextlib import AsyncExitStack

import pytest

from cake.agent import events
from cake.core.sandbox.network import names
from cake.core.sandbox.network.addresses import ApprovedHost, StandingHost
from tests.support.agent import answer_with, heard, session_with
from tests.support.internet import PUBLIC
from tests.support.model import bash

BODY = os.urandom(1 << 20)


def greet(host, port):
    """Prints the server's first line."""
    return f"head -n1 </dev/tcp/{host}/{port}"


@pytest.fixture
async def greeter(free_port):
    """Starts servers that speak first, and return what they were sent once it has ended."""

    async def serve(reader, writer):
        writer.write(b"welcome\n")
        try:
            writer.write(await reader.read())
        except ConnectionError:
            pass
        finally:
            writer.close()

    async def start(address="127.0.0.1", serve=serve):
        server = await asyncio.start_server(serve, address, free_port())
        stack.callback(server.close)
        return server.sockets[0].getsockname()[1]

    async with AsyncExitStack() as stack:
        yield start


@pytest.fixture
def real_routes(monkeypatch):
    """Connections go to the loopback address that they name."""
    monkeypatch.setattr(socket.socket, "connect", socket.SocketType.connect)


async def test_a_listed_port_is_plain_tcp_by_each_of_its_names(
    both, greeter, internet, real_routes, repo
):
    internet.names["localhost"] = ["127.0.0.1"]
    four, named, six, other = [
        await greeter(address) for address in ("127.0.0.1", "127.0.0.1", "::1", "127.0.0.9")
    ]
    listed = [f"127.0.0.1:{four}", f"localhost:{named}", f"[::1]:{six}", f"127.0.0.9:{other}"]
    await both.open(allow_hosts=listed)
    for port in (four, named, six):
        script = "; ".join(greet(host, port) for host in ("localhost", "127.0.0.1", "::1"))
        assert await both.ok(script) == "welcome\n" * 3
    assert await both.ok(greet("127.0.0.9", other)) == "welcome\n"
    await both.fails(greet("127.0.0.1", other))

    (repo / "body").write_bytes(BODY)
    done = await both.python(
        f"import socket\nline = socket.create_connection(('localhost', {four}))\n"
        "body = open('body', 'rb').read()\nline.sendall(body)\nline.shutdown(socket.SHUT_WR)\n"
        "assert line.makefile('rb').read() == b'welcome\\n' + body"
    )
    assert done.exit_code == 0, done.output


async def test_a_service_on_the_other_family_is_pointed_out(both, greeter, real_routes, free_port):
    six, down = await greeter("::1"), free_port()
    await both.open(allow_hosts=[f"127.0.0.1:{six}", f"127.0.0.1:{down}"])
    done = await both.run(greet("localhost", six))
    assert not done.output and f'"localhost:{six}"' in done.notes[1]
    assert len((await both.run(greet("localhost", down))).notes) == 1


async def test_a_server_is_told_why_a_listed_port_is_in_use(native, free_port):
    await native.open(allow_hosts=[f"localhost:{(port := free_port())}"])
    bind = "import socket; s = socket.create_server(('', {0})); socket.create_server(('', {0}))"
    assert "allow_hosts" in (await native.python(bind.format(port))).notes[0]
    assert not (await native.python(bind.format(free_port()))).notes


async def test_the_proxy_takes_no_port_that_the_kernel_may_have_given_a_service(both):
    shown = await both.ok("cat /proc/sys/net/ipv4/ip_local_port_range; echo ${http_proxy##*:}")
    _, highest, proxy = map(int, shown.split())
    assert proxy > highest


async def test_a_server_that_has_finished_speaking_still_hears(native, greeter, repo):
    received = asyncio.Future()

    async def serve(reader, writer):
        writer.write_eof()
        received.set_result(await reader.read())
        writer.close()

    port = await greeter(serve=serve)
    (repo / "body").write_bytes(BODY)
    await native.open(allow_hosts=[f"127.0.0.1:{port}"])
    await native.ok(f"exec 3<>/dev/tcp/127.0.0.1/{port}; cat <&3; cat body >&3")
    assert await received == BODY


async def test_an_unlisted_port_is_closed_and_the_note_is_given_only_where_it_is_true(
    both, greeter, free_port
):
    port, elsewhere = await greeter(), await greeter("127.0.0.9")
    done = await both.fails(greet("localhost", port))
    assert done.refused_hosts == [f"127.0.0.1:{port}"]
    assert f'"127.0.0.1:{port}" to [sandbox] allow_hosts' in done.notes[0]
    assert (await both.fails(greet("0.0.0.0", port))).refused_hosts == done.refused_hosts

    own_server = f"python3 -c \"import socket; s = socket.create_server(('', {port}));"
    own_server += f" socket.create_connection(('127.0.0.1', {port}))\""
    for script in (
        greet("localhost", free_port()),
        greet("localhost", elsewhere),
        f"echo localhost:{port}: Connection refused; false",
        *([f"{greet('localhost', port)}; {own_server}"] if both.backend == "native" else []),
    ):
        done = await both.run(script)
        assert not done.notes and not done.refused_hosts, script


async def test_a_silent_failure_is_explained_but_not_blamed_on_another_command(native, greeter):
    port = await greeter()
    quiet = f"import socket; socket.socket().connect_ex(('127.0.0.1', {port}))"
    assert (await native.python(quiet)).refused_hosts == [f"127.0.0.1:{port}"]
    await native.ok(in_background(f"({greet('localhost', port)}) 2>/tmp/log"))
    assert not (await native.run(RESUME)).notes
    assert (await native.run("cat /tmp/log")).refused_hosts == [f"127.0.0.1:{port}"]


async def test_a_denied_port_is_not_offered(native, greeter):
    port = await greeter()
    await native.open(deny_hosts=["127.0.0.1"])
    done = await native.fails(greet("127.0.0.1", port))
    assert "deny_hosts" in done.notes[0] and not done.refused_hosts


def in_background(script):
    """Leaves a process that runs `script` when a later command runs `RESUME`."""
    later = f"(set +e; read </tmp/go; ({script}) >/tmp/got 2>&1) >/dev/null 2>&1 &"
    return f"rm -f /tmp/go /tmp/got; mkfifo /tmp/go /tmp/got; {later}"


RESUME = "echo >/tmp/go; cat /tmp/got"


async def test_only_the_users_answer_opens_a_local_port(both, greeter):
    port = await greeter()
    place, script = f"127.0.0.1:{port}", greet("localhost", port)
    by_proxy = f"curl -sSpm9 --noproxy '' telnet://{place} -x $http_proxy"
    for attempt in (script, by_proxy):
        judged = await both.run(attempt, hosts=[place, f"localhost:{port}", "127.0.0.1"])
        assert b"welcome" not in judged.output and judged.refused_hosts == [place]

    once = [ApprovedHost(place)]
    assert await both.ok(f"{script}; {in_background(script)}", hosts=once) == "welcome\n"
    assert await both.ok(f"{RESUME}; echo mine; {script}", hosts=once) == "mine\nwelcome\n"
    await both.fails(script)

    await both.ok(in_background(script), hosts=[StandingHost(place)])
    assert await both.ok(RESUME) == "welcome\n"


@pytest.mark.parametrize(
    ("decision", "reached"),
    [("deny", [0, 0, 0]), ("once", [0, 1, 0]), ("session", [0, 1, 1]), ("project", [0, 1, 1])],
)
async def test_the_user_is_asked_about_a_local_port(repo, model, greeter, decision, reached):
    port = await greeter()
    model.script(*[bash(greet("localhost", port), hosts=[f"127.0.0.1:{port}"])] * 3)
    async with session_with(patience=None) as session:
        answer_with(session, decision)
        await session.prompt("Go.")
    assert heard(session, events.Question)[0].hosts == [f"127.0.0.1:{port}"]
    assert [result.count("welcome") for result in model.results] == reached
    assert "will not help" not in model.results[0]


async def test_a_granted_name_is_relayed_for_its_command_alone(both, greeter, internet):
    port = await greeter()
    script, hosts = greet("docs.test", port), [f"docs.test:{port}"]
    refused = await both.fails(script)
    assert refused.refused_hosts == ["docs.test"] and not internet.looked_up

    address = (await both.ok("getent ahosts docs.test", hosts=hosts)).split()[0]
    by_address = greet(address, port)
    assert await both.ok(f"{script}; {in_background(by_address)}", hosts=hosts) == "welcome\n"
    # The port is open while this one runs, and the earlier command's process knows where.
    assert await both.ok(f"{script}; {RESUME}; {script}", hosts=hosts) == "welcome\n" * 2
    assert internet.dialled == [PUBLIC] * 3
    assert b"refused" in (await both.fails(by_address)).output


async def test_a_relayed_connection_ends_with_its_grant(native, greeter):
    port = await greeter()
    left = f"exec 3</dev/tcp/docs.test/{port}; read <&3; {in_background('cat <&3; echo ended')}"
    await native.ok(left, hosts=[f"docs.test:{port}"])
    assert await native.ok(RESUME) == "ended\n"


async def test_a_grant_with_a_port_covers_no_other(native, greeter):
    port, other = await greeter(), await greeter()
    for script in (greet("docs.test", other), f"curl -sSpm9 -x $http_proxy docs.test:{other}"):
        done = await native.run(script, hosts=[f"docs.test:{port}"])
        assert b"welcome" not in done.output and done.refused_hosts


async def test_any_port_of_a_name_that_the_user_allowed_works_for_that_command(
    native, greeter, repo
):
    (repo / "port").write_text(str(port := await greeter()))
    script = f"{greet('docs.test', '$(<port)')}; getent ahostsv4 docs.test"
    done = await native.run(script, hosts=[ApprovedHost("docs.test")])
    greeting, address, *_ = done.output.decode().split()
    assert greeting == "welcome" and not done.notes
    assert b"refused" in (await native.fails(greet(address, port))).output
    # Only the look-up tells the worker of a grant, so here the model is asked to repeat the call.
    unresolved = await native.run(greet(address, port), hosts=[ApprovedHost("docs.test")])
    assert f'hosts: ["docs.test:{port}"]' in unresolved.notes[0]


@pytest.mark.parametrize("way", ["", "--noproxy '*'"])
async def test_a_port_that_the_judge_never_saw_must_be_asked_for(native, site, repo, way):
    (repo / "port").write_text(str(site.port))
    script = f"curl -fs {way} http://docs.test:$(<port)/"
    refused = await native.run(script, hosts=["docs.test"])
    assert refused.refused_hosts == [f"docs.test:{site.port}"] and not site.seen
    assert f'hosts: ["docs.test:{site.port}"]' in refused.notes[0]
    assert await native.ok(script, hosts=refused.refused_hosts) == "hello"


@pytest.mark.parametrize("login", ["", "ada@", "ada:a-decoy-password@"])
async def test_a_grant_covers_the_port_in_the_users_package_settings(
    native, site, repo, monkeypatch, login
):
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{login}docs.test:{site.port}/simple")
    (repo / "port").write_text(str(site.port))
    assert await native.ok("curl -fs http://docs.test:$(<port)/", hosts=["docs.test"]) == "hello"


async def test_localhost_keeps_both_families(native, tmp_path, monkeypatch):
    monkeypatch.setattr(names, "HOSTS_FILE", tmp_path / "hosts")
    names.HOSTS_FILE.write_text("127.0.0.1 localhost\n::1 localhost\n")
    found = await native.ok("getent ahosts localhost")
    assert {"127.0.0.1", "::1"} <= set(found.split())


async def test_a_port_that_is_written_beside_a_granted_name_works_at_once(both, greeter):
    assert await both.ok(greet("docs.test", await greeter()), hosts=["docs.test"]) == "welcome\n"


async def test_a_number_beside_a_granted_name_need_not_be_a_port(native, greeter):
    script = greet("docs.test", await greeter()) + " # At 10:00, for 99999 s."
    assert await native.ok(script, hosts=["docs.test"]) == "welcome\n"


async def test_a_relay_obeys_the_address_rules(native, greeter, internet):
    port = await greeter()
    internet.names |= {
        "inner.test": ["127.0.0.1"],
        "db.corp.test": [PUBLIC],
        "no.corp.test": [PUBLIC],
    }
    await native.open(allow_hosts=[f"*.corp.test:{port}"], deny_hosts=["no.corp.test"])
    assert await native.ok(greet("db.corp.test", port)) == "welcome\n"
    for host, setting in (("inner.test", "loopback"), ("no.corp.test", "deny_hosts")):
        done = await native.run(greet(host, port), hosts=[f"{host}:{port}"])
        assert not done.output and setting in done.notes[0]
    assert internet.dialled == [PUBLIC]


async def test_low_ports_are_relayed_without_a_capability(both, internet):
    attempts = []
    internet.dead.add(PUBLIC)
    await both.open(call={"on_connection": attempts.append})
    script = f"{greet('docs.test', 22)}; {greet('docs.test', 443)}; grep CapEff /proc/self/status"
    assert (await both.ok(script, hosts=["docs.test"])).split() == ["CapEff:", "0" * 16]
    assert [(each.port, each.allowed) for each in attempts] == [(22, True), (443, True)]


async def test_a_listed_address_is_served_on_the_sandboxs_own_loopback(native):
    await native.open(allow_hosts=[f"{PUBLIC}:5432"])
    table = await native.ok("cat /proc/net/tcp")
    assert f"{socket.inet_aton(PUBLIC)[::-1].hex().upper()}:1538 00000000:0000 0A" in table


async def test_names_in_the_hosts_file_go_through_the_rules(native, greeter, tmp_path, monkeypatch):
    text = f"127.0.0.1 localhost app.test other.test # mine\r\n\n{PUBLIC} docs.test\n"
    monkeypatch.setattr(names, "HOSTS_FILE", tmp_path / "hosts")
    names.HOSTS_FILE.write_text(text)
    port = await greeter()
    await native.open(allow_hosts=[f"other.test:{port}", f"docs.test:{port}"])
    assert await native.ok("cat /etc/hosts") == "127.0.0.1 localhost app.test\n"
    script = f"{greet('docs.test', port)}; {greet('other.test', port)}"
    assert await native.ok(script) == "welcome\n" * 2


@pytest.mark.parametrize(
    "packet", [b"", bytes(12), bytes(12) + b"\xff\xff", bytes(12) + b"\1\xff\0\0\1\0\1"]
)
def test_a_damaged_query_names_no_host(packet):
    assert names.Query(packet).name is None
