"""The relay between the sandbox's loopback and the egress proxy."""

import asyncio
import hashlib
import os

import pytest

BODY = os.urandom(3 << 20)


@pytest.fixture
async def address():
    """A server that answers with a hash of what it was sent, and then with `BODY`."""

    async def serve(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        size = int(head.partition(b"content-length:")[2].partition(b"\r")[0] or 0)
        body = hashlib.sha256(await reader.readexactly(size)).digest() + BODY
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        await writer.drain()
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.mark.parametrize("tunnel", ["", "--proxytunnel"])
async def test_large_bodies_cross_in_both_directions(box, repo, address, tunnel):
    heard = []
    (repo / "upload").write_bytes(BODY)
    await box.open(allow_hosts=[address], call={"on_connection": heard.append})
    curl = f"curl -sS --noproxy '' {tunnel} -H Expect: --data-binary @upload http://{address}/"
    await box.ok(f"for n in 1 2 3; do {curl} > got$n & done; wait")
    for name in ("got1", "got2", "got3"):
        assert (repo / name).read_bytes() == hashlib.sha256(BODY).digest() + BODY
    assert [each.allowed for each in heard] == [True] * 3


async def test_a_refusal_reaches_the_result(current_box):
    done = await current_box.fails("curl -sSf http://ungranted.test/")
    assert done.refused_hosts == ["ungranted.test"] and "hosts" in done.notes[0]


async def test_connections_past_the_limit_are_refused_at_once(native):
    done = await native.python(
        "import os, socket\n"
        "port = int(os.environ['http_proxy'].rpartition(':')[2])\n"
        "clients = [socket.create_connection(('127.0.0.1', port)) for _ in range(257)]\n"
        "assert clients.pop().recv(99).startswith(b'HTTP/1.1 503')\n"
        "for client in clients:\n"
        "    client.sendall(b'GET http://a.test/ HTTP/1.1\\r\\nHost: a.test\\r\\n\\r\\n')\n"
        "    assert client.recv(99).startswith(b'HTTP/1.1 4')\n"
        "    client.close()"
    )
    assert done.exit_code == 0, done.output


async def test_without_a_network_there_is_no_proxy_and_the_note_says_so(mounted_box):
    await mounted_box.open(network="none")
    assert await mounted_box.ok("env | grep -ci _proxy || true") == "0\n"
    assert await mounted_box.ok("tail -n +2 /proc/net/route") == ""
    done = await mounted_box.fails("echo 'connect: Network is unreachable'; false")
    assert "--sandbox-network judged" in done.notes[0]
