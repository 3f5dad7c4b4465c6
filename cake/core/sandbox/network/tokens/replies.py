"""Takes lent tokens out of replies, in the spellings in which a server may repeat them."""

import json
import zlib
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from cake.core.sandbox.network.tokens.loans import Loan
from cake.core.secrets.mask import Masker, in_base64

_PIECE = 256 << 10
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_SHORTEST_SPELLING = 8
PACKED = (b"gzip", b"x-gzip", b"deflate")


def masks_for(loans: Iterable[Loan]) -> dict[bytes, bytes]:
    masks: dict[bytes, bytes] = {}
    for loan in loans:
        for secret in loan.secrets():
            spellings = [each for each in _spellings(secret) if len(each) >= _SHORTEST_SPELLING]
            masks |= dict.fromkeys([secret, *spellings], loan.placeholder.encode())
    return masks


def _spellings(secret: bytes) -> Iterator[bytes]:
    escaped = json.dumps(secret.decode("latin-1"))[1:-1].encode()
    yield from (secret.lower(), secret.upper(), escaped, escaped.replace(b"/", b"\\/"))
    yield from (quote(secret).encode(), quote(secret, safe="").encode(), secret.hex().encode())
    yield from in_base64(secret)


class MaskedBody:
    """Gives the body unpacked, if it is `packed`. Raises `zlib.error` for a damaged one."""

    def __init__(self, masker: Masker, *, packed: bool) -> None:
        self._stream = masker.stream()
        self._packed = packed
        self._unpacker: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        return map(self._stream.feed, self._unpacked(data) if self._packed else [data])

    def flush(self) -> bytes:
        if self._unpacker:
            raise zlib.error("it ends early")
        return self._stream.flush()

    def _unpacked(self, data: bytes) -> Iterator[bytes]:
        """In pieces, since a few bytes can unpack to more than memory holds."""
        piece = b""
        while data or (self._unpacker and len(piece) == _PIECE):
            unpacker = self._unpacker or zlib.decompressobj(_GZIP_OR_ZLIB)
            piece = unpacker.decompress(data, _PIECE)
            data = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
            self._unpacker = None if unpacker.eof else unpacker
            yield piece
