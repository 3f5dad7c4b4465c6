import asyncio
import socket
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake.config.proxy import basic
from cake.config.settings import SandboxSettings
from cake.core.sandbox.interface import ConnectionAttempt
from cake.core.sandbox.network import gateway
from cake.core.sandbox.network.proxy import EgressProxy
from tests.support.internet import PUBLIC

GET = b"GET / HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"


class Client:
    """Speaks raw bytes to a proxy of its own."""

    def __init__(self, resolver=None, **values):
        self.record = []
        self.proxy = EgressProxy(SandboxSettings(**values), self.record.append, resolver)

    async def open(self, data):
        ours, theirs = socket.socketpair()
        streams = await asyncio.open_connection(sock=theirs)
        self.served = asyncio.create_task(self.proxy.serve(*streams))
        self.reader, self.writer = await asyncio.open_connection(sock=ours)
        self.writer.write(data)

    async def rest(self):
        data = b""
        async with asyncio.timeout(20):
            with suppress(ConnectionError):
                while chunk := await self.reader.read(1 << 20):
                    data += chunk
            self.writer.close()
            await self.served
        return data

    async def ask(self, data):
        await self.open(data)
        return await self.rest()

    async def tunnel(self, place, grant):
        await self.open(head(f"CONNECT {place}", grant))
        assert (await self.reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")


def head(line, grant, *headers):
    login = [f"Proxy-Authorization: {basic(grant.login)}"] if grant else []
    return "\r\n".join([f"{line} HTTP/1.1", "Host: forged.test", *login, *headers, "", ""]).encode()


async def test_a_tunnel_goes_to_the_address_that_was_checked(site, internet):
    answers = iter([[PUBLIC], ["127.0.0.1"]])

    async def rebinding(name):
        return next(answers)

    client = Client(rebinding)
    with client.proxy.grant([f"docs.test:{site.port}"]) as grant:
        reply = await client.ask(head(f"CONNECT DOCS.test.:{site.port}", grant) + GET)
    assert reply.endswith(b"hello") and internet.dialled == [PUBLIC] and not internet.looked_up
    assert client.record == [ConnectionAttempt("docs.test", site.port, True, "granted")]
    assert grant.notes == grant.refused == []


async def test_plain_http_names_the_real_host_and_keeps_the_login_to_itself(site):
    client, body = Client(), b"x" * 3_000_000
    with client.proxy.grant([f"docs.test:{site.port}"]) as grant:
        line = f"POST http://docs.test:{site.port}?q"
        await client.open(head(line, grant, f"Content-Length: {len(body)}", "Expect: 100-continue"))
        assert b" 100 " in await client.reader.readuntil(b"\r\n\r\n")
        client.writer.write(body)
        assert (await client.rest()).endswith(b"Connection: close\r\n\r\n" + body)
    ((path, headers),) = site.seen
    assert (path, headers["host"]) == ("/?q", f"docs.test:{site.port}")
    assert "proxy-authorization" not in headers


async def test_an_ungranted_host_is_not_even_looked_up(site, internet):
    client = Client()
    with client.proxy.grant(["docs.test"]) as grant, client.proxy.grant(["other.test"]) as other:
        reply = await client.ask(head(f"CONNECT other.test:{site.port}", grant))
    assert reply.startswith(b"HTTP/1.1 403")
    assert internet.looked_up == internet.dialled == other.notes == []
    assert grant.refused == ["other.test"] and not client.record[0].allowed
    assert 'hosts: ["other.test"]' in grant.notes[0] and "allow_hosts" in grant.notes[0]


async def test_nobody_is_asked_for_what_a_grant_cannot_open(site):
    client = Client(deny_hosts=["docs.test"])
    with client.proxy.grant(["docs.test", "127.0.0.1"]) as grant:
        for host in ("docs.test", "127.1"):
            assert b" 403 " in await client.ask(head(f"GET http://{host}:{site.port}/", grant))
    assert grant.refused == site.seen == [] and len(grant.notes) == 2


async def test_a_grant_needs_its_own_login(site):
    client, line = Client(), f"CONNECT docs.test:{site.port}"
    with client.proxy.grant([f"docs.test:{site.port}"]) as ended:
        pass
    with client.proxy.grant([f"docs.test:{site.port}"]):
        assert b"has ended" in await client.ask(head(line, ended))
        assert b"Proxy-Authenticate: Basic" in await client.ask(head(line, None))
    assert [each.allowed for each in client.record] == [False, False]


async def test_a_tunnel_ends_with_its_grant_unless_the_user_listed_the_host(site):
    client = Client(allow_hosts=["other.test"])
    for host, survives in (("docs.test", False), ("other.test", True)):
        with client.proxy.grant([f"docs.test:{site.port}"]) as grant:
            await client.tunnel(f"{host}:{site.port}", grant)
        client.writer.write(GET)
        assert (await client.rest()).endswith(b"hello") == survives
    await client.tunnel(f"other.test:{site.port}", None)
    await client.proxy.aclose()
    assert await client.rest() == b""


async def test_a_grant_that_ends_during_the_look_up_opens_nothing(site, internet):
    asked, answer = asyncio.Event(), asyncio.Event()

    async def slow(name):
        asked.set()
        await answer.wait()
        return [PUBLIC]

    client = Client(slow)
    with client.proxy.grant([f"docs.test:{site.port}"]) as grant:
        await client.open(head(f"CONNECT docs.test:{site.port}", grant) + GET)
        await asked.wait()
    answer.set()
    assert await client.rest() == b"" and internet.dialled == []


async def test_dead_addresses(site, internet):
    internet.names["docs.test"] = ["11.0.0.1", PUBLIC]
    internet.dead.add("11.0.0.1")
    client, line = Client(), f"GET http://docs.test:{site.port}/"
    with client.proxy.grant([f"docs.test:{site.port}"]) as grant:
        assert (await client.ask(head(line, grant))).endswith(b"hello")
        internet.dead.add(PUBLIC)
        assert b" 502 " in await client.ask(head(line, grant))
    assert grant.notes == [f"Could not reach docs.test:{site.port}: Connection refused."]


async def test_tunnels_chain_to_the_users_proxy(site, company_proxy):
    client, place = Client(), f"docs.test:{site.port}"
    with client.proxy.grant([f"docs.test:{site.port}"]) as grant:
        assert (await client.ask(head(f"CONNECT {place}", grant) + GET)).endswith(b"hello")
        company_proxy.page(place, status=403)
        assert b"proxy answered 403" in await client.ask(head(f"CONNECT {place}", grant))
    assert company_proxy.seen[0][1]["proxy-authorization"] == basic("ada:p@ss")


async def test_no_second_request_rides_along_to_the_users_proxy(company_proxy):
    client, second = Client(), head("GET http://other.test/", None)
    with client.proxy.grant(["docs.test"]) as grant:
        await client.ask(head("GET http://docs.test/", grant) + second)
        both = ("Transfer-Encoding: chunked", "Content-Length: 0")
        await client.ask(head("POST http://docs.test/", grant, *both) + b"0\r\n\r\n")
    assert [path for path, _ in company_proxy.seen] == ["http://docs.test/"] * 2
    assert "content-length" not in company_proxy.seen[1][1]


@pytest.mark.parametrize(
    "data",
    [
        head("GET /", None),
        head("CONNECT docs.test", None),
        head("CONNECT docs.test:65536", None),
        head("GET https://docs.test/", None),
        head("GET http://docs.test@other.test/", None),
        head("GET http://docs.test/", None, "Long: " + "x" * 150_000),
        b"\x16\x03\x01 a TLS greeting",
    ],
    ids=range(7),
)
async def test_a_malformed_request_gets_400(data):
    client = Client(allow_hosts=["*"])
    assert (await client.ask(data)).startswith(b"HTTP/1.1 400") and not client.record


async def test_a_silent_client_is_dropped(monkeypatch):
    monkeypatch.setattr(gateway, "HEAD_SECONDS", 0.01)
    assert await Client().ask(b"CONN") == b""


PIECES = st.sampled_from([b"\r\n", b"\n", b" ", b":", b"@", b"[", b"]", b"/", b"#", b"%", b"."])


@settings(max_examples=400)
@given(
    st.sampled_from(["CONNECT docs.test:443", "POST http://[::1]:80/a?b", "GET http://docs.test"]),
    st.lists(
        st.tuples(st.integers(0, 120), st.integers(0, 3), PIECES | st.binary(max_size=3)),
        max_size=3,
    ),
)
def test_no_mangled_request_crashes_the_proxy_or_gets_out(internet, line, changes):
    data = bytearray(head(line, None, "Proxy-Authorization: Basic YTpi", "Content-Length: 0"))
    for at, length, piece in changes:
        data[at : at + length] = piece

    async def send():
        client = Client()
        with client.proxy.grant(["docs.test"]):
            await client.open(data)
            client.writer.write_eof()
            return await client.rest()

    assert asyncio.run(send())[:12] in (b"HTTP/1.1 400", b"HTTP/1.1 403", b"HTTP/1.1 407")
    assert internet.looked_up == internet.dialled == []
