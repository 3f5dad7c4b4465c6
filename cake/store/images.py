"""A session's images, each stored once in a folder beside the transcript, which only names them."""

import re
from collections.abc import Iterable
from pathlib import Path
from shutil import copytree
from typing import NamedTuple

from cake.errors import explained
from cake.store.files import write_private
from cake.store.sessions import Record, session_path

# No API counts a pixel higher, so estimates err towards making room early.
_PIXELS_PER_TOKEN = 750
_FILE = re.compile(r"[0-9a-f]{32}\.(png|jpeg)")


class Image(NamedTuple):
    file: str
    """A digest of the content, then `.png` or `.jpeg`."""
    caption: str
    """Where it came from, and what it was like there."""
    width: int
    height: int
    content: bytes | Path | None
    """None once it has been dropped to make room."""

    @property
    def media_type(self) -> str:
        return f"image/{self.file.partition('.')[2]}"

    @property
    def tokens(self) -> int:
        return self.width * self.height // _PIXELS_PER_TOKEN if self.content else 0

    def read(self) -> bytes:
        return self.content.read_bytes() if isinstance(self.content, Path) else self.content or b""


def image_folder(session_id: str) -> Path:
    return session_path(session_id).with_suffix(".images")


class ImageStore:
    def __init__(self, session_id: str) -> None:
        self._folder = image_folder(session_id)
        self._unrecorded: dict[str, bytes] = {}

    def keep(self, images: Iterable[Image], *, on_disk: bool) -> list[Record]:
        """What stands for them in an event."""
        records = []
        for image in images:
            if on_disk:
                # Also if it is there, so that showing an image again mends a damaged copy.
                with explained("store an image"):
                    write_private(self._folder / image.file, image.read())
            else:
                self._unrecorded[image.file] = image.read()
            records.append({name: getattr(image, name) for name in Image._fields[:-1]})
        return records

    def find(self, records: Iterable[Record] | None) -> tuple[Image, ...]:
        """Raises `ValueError`, `TypeError` or `KeyError` for a damaged record."""
        return tuple(map(self._find, records or ()))

    def _find(self, record: Record) -> Image:
        if not _FILE.fullmatch(file := record["file"]):
            raise ValueError("not the name of a stored image")
        content = self._unrecorded.get(file) or self._folder / file
        size = int(record["width"]), int(record["height"])
        return Image(file, str(record["caption"]), *size, content)

    def inherit(self, session_id: str, *, on_disk: bool) -> None:
        """A fork has its own copies, so that it outlives the session that it came from."""
        theirs = image_folder(session_id)
        if not on_disk:
            self._folder = theirs
        elif theirs != self._folder and theirs.is_dir():
            with explained("copy the session's images"):
                copytree(theirs, self._folder, dirs_exist_ok=True)
