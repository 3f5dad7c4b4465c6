"""A process that decodes one image, having first given up the user's files and the network.

It reads a request and the image from stdin, and writes the answer and a PNG or JPEG to stdout.
"""

import importlib
import math
import os
import signal
import sys
from contextlib import suppress
from io import BytesIO

from PIL import Image as pillow
from PIL import ImageOps, ImageStat, UnidentifiedImageError
from PIL.Image import Image as Pixels

from . import wire
from .image_bounds import ImageBounds
from .wire import Fields

# Pillow knows many more, some of which it hands to other programs.
_FORMATS = ("Png", "Jpeg", "Gif", "WebP", "Bmp", "Tiff")
_JPEG_QUALITIES = (90, 75, 50, 25, 5)


def main() -> None:
    for name in _FORMATS:  # Their shared libraries are out of reach afterwards.
        importlib.import_module(f"PIL.{name}ImagePlugin")
    if sys.platform == "linux":
        _confine([os.path.dirname(module.__file__ or "") for module in (os, pillow)])
    request, data = wire.unpack(sys.stdin.buffer.read())
    try:
        answer = _converted(request, data)
    except pillow.DecompressionBombError:
        answer = wire.pack({"too_large": True})
    except Exception as error:  # Decoders meet bad bytes with errors of many kinds.
        cause = "bad header" if isinstance(error, UnidentifiedImageError) else str(error)
        answer = wire.pack({"damaged": cause})
    wire.write_all(1, answer)
    os._exit(0)


def _confine(readable: list[str]) -> None:
    """With each wall that the kernel offers, since a session under Docker may have neither."""
    from . import kernel, mounts, rules

    shown = [("read", folder, os.path.realpath(folder)) for folder in readable]
    with suppress(OSError):
        mounts.enter_namespaces(own_network=True)
        plan = {"mounts": [("frame", "/dev", ""), *shown], "caches": {}, "pinned": []}
        mounts.build_root(plan, None)
        if child := os.fork():  # Only a child has the new process table.
            os.waitpid(child, 0)
            os._exit(0)
    kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
    kernel.leave_session_keyring()
    kernel.drop_privileges()
    if abi := rules.running_abi():
        paths = [("read", os.path.realpath(folder)) for folder in readable]
        rules.restrict({"paths": paths, "close_network": True}, abi, None)


def _converted(request: Fields, data: bytes) -> bytes:
    pixels: Pixels = pillow.open(BytesIO(data), formats=_FORMATS)
    width, height = pixels.size
    is_photo = pixels.format in ("JPEG", "MPO")
    has_frames = not is_photo and getattr(pixels, "is_animated", False)
    bounds = ImageBounds(*request["bounds"])
    pixels.draft(None, bounds.fit(width, height))  # A JPEG can be decoded at a smaller size.
    if math.prod(as_stored := pixels.size) > request["most_pixels"]:
        raise pillow.DecompressionBombError
    ImageOps.exif_transpose(pixels, in_place=True)
    if pixels.size != as_stored:
        width, height = height, width
    pixels = _eight_bit(pixels)
    pixels = pixels.resize(bounds.fit(width, height), pillow.Resampling.LANCZOS, reducing_gap=3)
    facts = [f"{width}x{height} pixels"]
    if has_frames:
        facts.append("only the first of its frames")
    if pixels.mode == "RGBA":
        pixels = _flattened(pixels, facts)
    content, kind = _encode(pixels, is_photo, request["most_bytes"])
    return wire.pack({"kind": kind, "size": pixels.size, "facts": ", ".join(facts)}, content)


def _eight_bit(pixels: Pixels) -> Pixels:
    # Pillow's own conversion clips at 255, which turns nearly all of a deeper image white.
    if pixels.mode.startswith("I;16"):
        pixels = pixels.convert("I").point(lambda value: value / 257)
    elif pixels.mode in ("I", "F"):
        pixels = pixels.convert("F")
        low, high = pixels.getextrema()
        assert isinstance(low, float) and isinstance(high, float)
        pixels = pixels.point(lambda value: (value - low) * (255 / (high - low or 1)))
    return pixels.convert("RGBA" if pixels.has_transparency_data else "RGB")


def _flattened(pixels: Pixels, facts: list[str]) -> Pixels:
    """Servers differ in what they put behind transparency, and black would hide black text."""
    alpha = pixels.getchannel("A")
    is_light = alpha.getbbox() and ImageStat.Stat(pixels.convert("L"), alpha).mean[0] > 200
    colour = "black" if is_light else "white"
    if alpha.getextrema() != (255, 255):
        facts.append(f"transparent parts shown {colour}")
    flat = pillow.new("RGB", pixels.size, colour)
    flat.paste(pixels, mask=alpha)
    return flat


def _encode(pixels: Pixels, is_photo: bool, most_bytes: int) -> tuple[bytes, str]:
    """PNG keeps small text sharp, so it comes first for all but photos."""
    pixels.info.clear()
    ways = [("jpeg", quality) for quality in _JPEG_QUALITIES]
    for kind, quality in ways if is_photo else [("png", 0), *ways]:
        pixels.save(output := BytesIO(), kind, quality=quality)
        if output.tell() <= most_bytes:
            break
    return output.getvalue(), kind
