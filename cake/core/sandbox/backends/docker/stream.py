"""Reads an attached container, whose stdout and stderr the engine sends as frames of one stream."""

import asyncio
import socket
import struct
from collections.abc import Iterable
from typing import SupportsIndex

_HEADER = struct.Struct("!B3xI")
_STDOUT = 1
_KEPT_ERRORS = 2000


class ContainerOutput(asyncio.StreamReader):
    """Gives the container's stdout, and keeps the end of its stderr."""

    def __init__(self) -> None:
        super().__init__(limit=1 << 20)
        self.errors = b""
        self._header = b""
        self._stream = self._left = 0

    def feed_data(self, data: Iterable[SupportsIndex]) -> None:
        rest = memoryview(bytes(data))
        while rest:
            size = self._left or _HEADER.size - len(self._header)
            piece, rest = rest[:size], rest[size:]
            if not self._left:
                self._header += piece
                if len(self._header) == _HEADER.size:
                    (self._stream, self._left), self._header = _HEADER.unpack(self._header), b""
                continue
            self._left -= len(piece)
            if self._stream == _STDOUT:
                super().feed_data(piece)
            else:
                self.errors = (self.errors + piece)[-_KEPT_ERRORS:]


async def open_streams(line: socket.socket) -> tuple[ContainerOutput, asyncio.StreamWriter]:
    loop, output = asyncio.get_running_loop(), ContainerOutput()
    protocol = asyncio.StreamReaderProtocol(output)
    transport, _ = await loop.create_unix_connection(lambda: protocol, sock=line)
    return output, asyncio.StreamWriter(transport, protocol, output, loop)
