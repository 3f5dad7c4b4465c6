"""TLS on top of a `Peer`. asyncio's own cannot start once the first bytes have been looked at."""

import ssl
from contextlib import suppress

from cake.core.sandbox.network.peer import CHUNK, Peer


class TlsPeer(Peer):
    def __init__(self, below: Peer, context: ssl.SSLContext, host: str | None = None) -> None:
        """With `host` we are the client, and the certificate must be for that name."""
        super().__init__(below.http.our_role, below.reader, below.writer)
        self._below = below
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, host is None, host)

    async def handshake(self) -> None:
        """Raises `OSError`, of which `ssl.SSLError` is a kind."""
        while True:
            try:
                self._tls.do_handshake()
                return await self._flush()
            except ssl.SSLWantReadError:
                await self._fill()

    async def write(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            await self._flush()

    async def end_output(self) -> None:
        with suppress(ssl.SSLError):  # It would wait for the other side's goodbye.
            self._tls.unwrap()
        await self._flush()
        await self._below.end_output()

    async def _read(self) -> bytes:
        data = bytearray()
        while True:
            try:
                while record := self._tls.read(CHUNK):
                    data += record
                return bytes(data)
            except (ssl.SSLZeroReturnError, ssl.SSLEOFError):
                return bytes(data)
            except ssl.SSLWantReadError:
                if data:
                    return bytes(data)
                await self._fill()

    async def _fill(self) -> None:
        await self._flush()
        if data := await self._below.read():
            self._incoming.write(data)
        else:
            self._incoming.write_eof()

    async def _flush(self) -> None:
        await self._below.write(self._outgoing.read())
