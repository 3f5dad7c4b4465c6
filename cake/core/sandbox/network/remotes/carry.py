"""Moves git's bytes between the sandbox and a remote. A push is held whole until it is checked."""

import asyncio
import re
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO

import h11

from cake.config.paths import data_dir
from cake.core.sandbox.network.peer import Peer
from cake.core.sandbox.network.remotes.over_http import PIECE, HttpRemote
from cake.core.sandbox.network.remotes.over_ssh import SshRemote, SshStreams
from cake.core.sandbox.network.remotes.push import FLUSH, RelayError, packet_size, read_push
from cake.core.secrets.mask import Masker
from cake.store.files import private_dir

FETCH, PUSH = "git-upload-pack", "git-receive-pack"
MAX_REQUEST_BYTES = 2 << 30
_SPARE_BYTES = 256 << 20
_VERSION = re.compile(r"version=[012]")

CheckPush = Callable[[IO[bytes], bytes], Awaitable[bytes | None]]
"""Takes the request and the remote's refs, and gives the answer if the push is refused."""


def http_service(request: h11.Request, path: str) -> str:
    for service in (FETCH, PUSH):
        if (request.method, path) in ((b"GET", f"info/refs?service={service}"), (b"POST", service)):
            return service
    raise RelayError("it carries only git's fetch and push")


async def http(
    client: Peer, request: h11.Request, service: str, remote: HttpRemote, check: CheckPush
) -> None:
    given, headers = dict(request.headers), []
    protocol = given.get(b"git-protocol", b"").decode("latin-1")
    if service == FETCH and _VERSION.fullmatch(protocol):
        headers.append(("Git-Protocol", protocol))
    # A push goes on without it, so the server reads the very bytes that were checked.
    if service == FETCH and given.get(b"content-encoding") == b"gzip":
        headers.append(("Content-Encoding", "gzip"))
    posted = request.method == b"POST"
    kind = f"application/x-{service}-{'result' if posted else 'advertisement'}"
    head = h11.Response(status_code=200, headers=[("Content-Type", kind), ("Connection", "close")])
    with TemporaryFile(dir=private_dir(data_dir())) as body:
        await client.ask_for_body()
        while isinstance(event := await client.receive(), h11.Data):
            _hold(body, event.data)
        answer = None
        if posted and service == PUSH:
            answer = b""  # Before a large push, git tries an empty one.
            if read_push(body).updates:
                async with remote.request(PUSH, []) as pieces:
                    refs = b"".join([piece async for piece in pieces])
                answer = await check(body, refs)
        if answer is not None:
            await client.send(head)
            await client.send(h11.Data(answer))
        else:
            async with remote.request(service, headers, body if posted else None) as pieces:
                await client.send(head)
                # A server's hook may print the login. Packets keep their lengths.
                secrets = remote.secrets if posted and service == PUSH else []
                masked = Masker({secret: b"*" * len(secret) for secret in secrets}).stream()
                async for piece in pieces:
                    await client.send(h11.Data(masked.feed(piece)))
                await client.send(h11.Data(masked.flush()))
    await client.send(h11.EndOfMessage())


async def ssh(
    client: Peer, service: str, protocol: str, remote: SshRemote, check: CheckPush
) -> None:
    if service == PUSH:
        await _push_over_ssh(client, remote, check)
        return
    if service != FETCH:
        raise RelayError("it carries only git's fetch and push")
    async with remote.service(FETCH, protocol if _VERSION.fullmatch(protocol) else "") as server:
        upload = asyncio.create_task(_upload(client, server))
        try:
            await _download(server, client)
        finally:
            upload.cancel()


async def _push_over_ssh(client: Peer, remote: SshRemote, check: CheckPush) -> None:
    with TemporaryFile(dir=private_dir(data_dir())) as body:
        allowed = False
        try:
            async with remote.service(PUSH) as server:
                refs = await _section(server.reader)
                await client.write(refs)
                await _receive_push(client.reader, body)
                if (answer := await check(body, refs)) is not None:
                    await client.write(answer)
                    server.writer.write(FLUSH)
                    return
                allowed = server.reader.at_eof()
                if not allowed:
                    await _send_push(body, server, client)
        except RelayError:
            if not allowed:
                raise
        if allowed:  # The server hung up while the user thought it over.
            async with remote.service(PUSH) as server:
                if await _section(server.reader) != refs:
                    raise RelayError("the remote has changed meanwhile; fetch, and push again")
                await _send_push(body, server, client)


async def _section(reader: asyncio.StreamReader, limit: int = 1 << 28) -> bytes:
    """Packets up to a flush, as they came."""
    data = bytearray()
    while size := packet_size(head := await reader.readexactly(4)):
        data += head + await reader.readexactly(size)
        if len(data) > limit:
            raise RelayError("it names too many refs")
    return bytes(data + FLUSH)


async def _receive_push(reader: asyncio.StreamReader, body: IO[bytes]) -> None:
    commands = await _section(reader, 1 << 22)
    body.write(commands)
    if re.search(rb"\0[^\0]*\bpush-options\b", commands):
        body.write(await _section(reader, 1 << 16))
    if not all(update.deletes for update in read_push(body).updates):
        body.seek(0, 2)
        while data := await reader.read(PIECE):  # Git closes its end after the pack.
            _hold(body, data)


async def _send_push(body: IO[bytes], server: SshStreams, client: Peer) -> None:
    async def send() -> None:
        body.seek(0)
        with suppress(ConnectionError):
            while piece := body.read(PIECE):
                server.writer.write(piece)
                await server.writer.drain()
            server.writer.close()

    sending = asyncio.create_task(send())
    try:
        await _download(server, client)
    finally:
        sending.cancel()


async def _upload(client: Peer, server: SshStreams) -> None:
    with suppress(OSError):
        while data := await client.reader.read(PIECE):
            server.writer.write(data)
            await server.writer.drain()
    server.writer.close()


async def _download(server: SshStreams, client: Peer) -> None:
    while data := await server.reader.read(PIECE):
        await client.write(data)


def _hold(body: IO[bytes], data: bytes | bytearray) -> None:
    if body.tell() + len(data) > MAX_REQUEST_BYTES:
        raise RelayError("the request is larger than 2 GiB; push the commits in parts")
    if body.tell() > PIECE and shutil.disk_usage(data_dir()).free < _SPARE_BYTES:
        raise RelayError("the disk is too full to hold the push while it is checked")
    body.write(data)
