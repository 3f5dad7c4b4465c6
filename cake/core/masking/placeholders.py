"""Names each secret by a keyed hash, so that the name is stable and says nothing of the value."""

import hmac
import os
import re
from functools import cached_property

from cake.config.paths import data_dir
from cake.store.records import Stored

PLACEHOLDER = re.compile(r"\[secret:(?P<name>[\w.-]{1,64})(?::(?P<tag>\w{0,20}))?\]", re.ASCII)

_ID_CHARS, _CHECK_CHARS = 8, 4


class PlaceholderKey(Stored):
    key: str


class Placeholders:
    def of(self, name: str, value: bytes) -> str:
        identity = self.hash(b"value " + value)[:_ID_CHARS]
        name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:64]
        return f"[secret:{name}:{identity}{self._check(identity)}]"

    def is_genuine(self, tag: str) -> bool:
        """Whether cake made it, even for a value that is gone. An example in a manual is not."""
        return tag[_ID_CHARS:] == self._check(tag[:_ID_CHARS])

    def _check(self, identity: str) -> str:
        return self.hash(b"check " + identity.encode())[:_CHECK_CHARS]

    def hash(self, data: bytes) -> str:
        return hmac.new(self._key, data, "sha256").hexdigest()

    @cached_property
    def _key(self) -> bytes:
        path = data_dir() / "placeholder-key.json"
        while not (stored := PlaceholderKey.load(path)):
            PlaceholderKey(key=os.urandom(32).hex()).save(path)
        return stored.key.encode()
