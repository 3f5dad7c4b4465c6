"""Makes a prompt of what the editor sends: text, links, images and whole files."""

import asyncio
import os
from base64 import b64decode
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from acp import schema

from cake.agent.attachments import Attachment
from cake.agent.resources import SessionResources
from cake.config.paths import cache_dir, config_dir, data_dir, trace
from cake.core.masking.placeholders import PLACEHOLDER
from cake.core.masking.secrets import EXPLANATION, ProjectSecrets
from cake.core.masking.values import GIT_CONFIG, secrets_in
from cake.core.sandbox.defaults import defaults
from cake.core.sandbox.hide import HiddenPaths
from cake.core.sandbox.paths import inside
from cake.editor.thread import fenced
from cake.errors import CakeError
from cake.providers.scaling import is_image
from cake.text import one_line

MAX_TYPED_CHARACTERS = 10 << 20
MAX_EMBEDDED_BYTES = 256 << 10
"""In one prompt. The model can read the rest in pages."""


def typed_line(blocks: Sequence[Any], cwd: Path) -> str:
    """The text, with each file's name where the user mentioned it."""
    line = ""
    for block in blocks:
        match block:
            case schema.TextContentBlock():
                words = block.text
            case schema.ResourceContentBlock():
                words = f"@{_name(block.uri, cwd)}"
            case schema.EmbeddedResourceContentBlock():
                words = f"@{_name(block.resource.uri, cwd)}"
            case schema.AudioContentBlock():
                raise CakeError("audio cannot be sent; type the prompt")
            case _:
                continue
        line += words if line[-1:].isspace() or words[:1].isspace() else f" {words}"
        if len(line) > MAX_TYPED_CHARACTERS:
            raise CakeError("the prompt is over the 10 MiB limit; put it in a file and name that")
    return line.strip()


async def attachments(
    blocks: Sequence[Any], resources: SessionResources, say: Callable[[str], None]
) -> tuple[list[str], list[Attachment]]:
    """The text of each file that came along, and the images."""
    texts, images, room = list[str](), list[Attachment](), MAX_EMBEDDED_BYTES
    for block in blocks:
        if isinstance(block, schema.ImageContentBlock):
            uri, content = block.uri or "from the editor", _decoded(block.data)
        elif isinstance(block, schema.EmbeddedResourceContentBlock):
            file: Any = block.resource
            is_blob = isinstance(file, schema.BlobResourceContents)
            uri = file.uri
            content = _decoded(file.blob) if is_blob else file.text.encode(errors="replace")
        else:
            continue
        name, path, problem = _name(uri, resources.project.cwd), _path(uri), ""
        if path is not None and await asyncio.to_thread(_is_hidden, path, resources):
            problem = "the sandbox hides it or a part of it, as a credential or by [sandbox] hide"
        elif isinstance(block, schema.ImageContentBlock) or is_image(content):
            images.append(Attachment(name, content))
        elif b"\0" in content:
            problem = "it is neither text nor an image"
        elif len(content) > room:
            problem = "it is too large to send whole"
        else:
            room -= len(content)
            text = await _masked(content, path, resources)
            texts.append(f"@{name}, as the editor has it:\n{fenced(text)}")
        if problem:
            say(note := f"{name} was left out: {problem}.")
            texts.append(f"[{note}]")
    if any(map(PLACEHOLDER.search, texts)):
        texts.append(EXPLANATION)
    return texts, images


def _decoded(data: str) -> bytes:
    try:
        return b64decode(data)
    except ValueError:
        raise CakeError("an attachment is not valid base64; attach it again") from None


def _path(uri: str) -> Path | None:
    if uri.lower().startswith("file:"):
        uri = unquote(urlsplit(uri).path, errors="surrogateescape")
    if not uri.startswith("/") or "\0" in uri:
        return None
    # The editor may have opened the project through a link, which the sandbox lacks.
    return Path(os.path.realpath(os.path.dirname(uri)), os.path.basename(uri))


def _name(uri: str, cwd: Path) -> str:
    if not (path := _path(uri)):
        return one_line(uri, 500)
    name = one_line(str(path.relative_to(cwd) if path.is_relative_to(cwd) else path), 4096)
    lines = one_line(uri.partition("#")[2], 40)
    return (f'"{name}"' if " " in name else name) + (f"#{lines}" if lines else "")


def _is_hidden(path: Path, resources: SessionResources) -> bool:
    """To attach a file is the user's own act, so it needs no grant. What is hidden stays so."""
    root = resources.project.root
    always = [*defaults("grants")["secrets"], data_dir(), cache_dir(), config_dir()]
    ends = (trace(Path(each).expanduser()).end for each in always)
    closed = [end for end in ends if not inside(root, [end])]
    if patterns := resources.settings.sandbox.hide:
        with closing(HiddenPaths(patterns, root)) as hidden:
            closed += hidden.paths
    places = path, trace(path).end
    # For a folder, an editor may send the text of all its files.
    return any(inside(p, closed) for p in places) or any(inside(p, places) for p in closed)


async def _masked(content: bytes, path: Path | None, resources: SessionResources) -> str:
    content = (await resources.sandbox.secrets.refresh()).mask(content)
    if path and resources.settings.secrets.mask:
        # The editor's copy may hold values that are not on the disk yet.
        unsaved = ProjectSecrets()
        name = GIT_CONFIG if path.match(".git/config") else path.name
        found = (s for s in secrets_in(name, content) if not PLACEHOLDER.search(s.text))
        unsaved.learn({str(path): found}, content)
        content = unsaved.masker.mask(content)
    return content.decode(errors="replace")
