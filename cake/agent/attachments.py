"""Images that the user sends with a prompt."""

import asyncio
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cake.core.sandbox.interface import Sandbox
from cake.errors import explained
from cake.providers.scaling import MAX_IMAGES, MAX_SOURCE_BYTES, BadImage, prepare
from cake.store.images import Image

_SUFFIX = r"\.(?:png|jpe?g|gif|webp|bmp|tiff?)"
_MENTION = re.compile(
    rf"""(?<![^\s(])@(?:(["'])([^\n]{{1,4096}}?{_SUFFIX})\1"""
    rf"""|((?:\\.|[^\s\\]){{1,4096}}?{_SUFFIX})(?=[.,;:!?)]*(?:\s|$)))""",
    re.IGNORECASE,
)


class Attachment(NamedTuple):
    name: str
    data: bytes | None = None
    """With None, `name` is a path, which is read through the session's sandbox."""


def attach(path: str | Path, project: str | Path) -> Attachment:
    """A file that the user named, which may lie where no command can read."""
    path = Path(os.path.abspath(os.path.expanduser(path)))
    if path.is_relative_to(project):
        # It may be staged, and a command may have put a link to a hidden file in its place.
        return Attachment(str(path))
    with explained("attach an image", BadImage):
        if path.exists() and not path.is_file():
            raise BadImage(f"{path} is not a regular file; save the image in one")
        with path.open("rb") as file:
            return Attachment(str(path), file.read(MAX_SOURCE_BYTES + 1))


def mentioned(line: str, cwd: str) -> list[Attachment]:
    """The images that a typed line names as `@path`, in quotes or with escaped spaces if needed."""
    paths = (quoted or re.sub(r"\\(.)", r"\1", bare) for _, quoted, bare in _MENTION.findall(line))
    return [attach(Path(cwd, os.path.expanduser(path)), cwd) for path in dict.fromkeys(paths)]


async def load_attachments(attachments: Sequence[Attachment], sandbox: Sandbox) -> list[Image]:
    if len(attachments) > MAX_IMAGES:
        raise BadImage(f"a message takes at most {MAX_IMAGES} images; send the rest with the next")
    images = []
    for name, data in attachments:
        if data is None:
            with explained("attach an image", BadImage):
                data = await sandbox.read(name, limit=MAX_SOURCE_BYTES + 1)
        images.append(await asyncio.to_thread(prepare, name, data))
    return images
