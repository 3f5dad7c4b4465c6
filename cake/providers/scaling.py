"""Makes any image an upright PNG or JPEG of a size that an API takes. Pillow loads on use."""

from __future__ import annotations

import math
import re
import threading
import warnings
from hashlib import sha256
from io import BytesIO
from typing import TYPE_CHECKING, NamedTuple

from cake.errors import SetupError
from cake.store.images import Image
from cake.text import one_line

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

MAX_SOURCE_BYTES = 32 << 20
MAX_SOURCE_PIXELS = 64_000_000
MAX_IMAGES = 20
"""In one request. With `MAX_ENCODED_BYTES`, they come to 20 MB in base64."""
MAX_ENCODED_BYTES = 750_000

# Pillow knows many more, some of which it hands to other programs.
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")
_SIGNATURE = re.compile(
    rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a.*\0|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*", re.DOTALL
)
_JPEG_QUALITIES = (90, 75, 50, 25, 5)
# A large image takes hundreds of megabytes to decode, and reads overlap.
_one_at_a_time = threading.Lock()


class ImageBounds(NamedTuple):
    edge: int
    pixels: int

    def fit(self, width: int, height: int) -> tuple[int, int]:
        scale = min(1, self.edge / max(width, height), math.sqrt(self.pixels / (width * height)))
        return max(int(width * scale + 1e-6), 1), max(int(height * scale + 1e-6), 1)


OPENAI_BOUNDS = ImageBounds(2048, 2048 * 1152)
"""The largest, and so the size at which images are stored."""
ANTHROPIC_BOUNDS = ImageBounds(1568, 1_150_000)


class BadImage(SetupError):
    pass


def is_image(data: bytes) -> bool:
    return _SIGNATURE.match(data[:1024]) is not None


def prepare(name: str, data: bytes, bounds: ImageBounds = OPENAI_BOUNDS) -> Image:
    """Always encodes anew, which also leaves behind metadata such as a photo's location."""
    name = one_line(name, 200)
    if len(data) > MAX_SOURCE_BYTES:
        raise BadImage(f"{name} is over the {MAX_SOURCE_BYTES >> 20} MiB limit; scale it down")
    if not is_image(data):
        raise BadImage(f"{name} is no PNG, JPEG, GIF, WebP, BMP or TIFF image; convert it to one")
    with _one_at_a_time, warnings.catch_warnings(action="ignore"):
        pixels, facts, is_photo = _decode(name, data, bounds)
        content, kind = _encode(pixels, is_photo)
    file = f"{sha256(content).hexdigest()[:32]}.{kind}"
    return Image(file, ", ".join([name, *facts]), *pixels.size, content)


def _decode(name: str, data: bytes, bounds: ImageBounds) -> tuple[Pixels, list[str], bool]:
    """The pixels to show, what the model should know of the original, and whether that is JPEG."""
    from PIL import Image as pillow
    from PIL import ImageOps, UnidentifiedImageError

    pixels: Pixels
    try:
        pixels = pillow.open(BytesIO(data), formats=_FORMATS)
        width, height = pixels.size
        is_photo = pixels.format in ("JPEG", "MPO")
        has_frames = not is_photo and getattr(pixels, "is_animated", False)
        pixels.draft(None, bounds.fit(width, height))  # A JPEG can be decoded at a smaller size.
        if math.prod(as_stored := pixels.size) > MAX_SOURCE_PIXELS:
            raise pillow.DecompressionBombError
        ImageOps.exif_transpose(pixels, in_place=True)
        if pixels.size != as_stored:
            width, height = height, width
        pixels = _eight_bit(pixels)
        pixels = pixels.resize(bounds.fit(width, height), pillow.Resampling.LANCZOS, reducing_gap=3)
    except pillow.DecompressionBombError:
        limit = MAX_SOURCE_PIXELS // 1_000_000
        raise BadImage(f"{name} is over the {limit} megapixel limit; crop or scale it") from None
    except Exception as error:  # Decoders meet bad bytes with errors of many kinds.
        cause = "bad header" if isinstance(error, UnidentifiedImageError) else str(error)
        raise BadImage(f"{name} is damaged ({one_line(cause, 100)}); save it again") from error
    facts = [f"{width}x{height} pixels"]
    if has_frames:
        facts.append("only the first of its frames")
    if pixels.mode == "RGBA":
        pixels = _flattened(pixels, facts)
    return pixels, facts, is_photo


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
    from PIL import Image as pillow
    from PIL import ImageStat

    alpha = pixels.getchannel("A")
    is_light = alpha.getbbox() and ImageStat.Stat(pixels.convert("L"), alpha).mean[0] > 200
    colour = "black" if is_light else "white"
    if alpha.getextrema() != (255, 255):
        facts.append(f"transparent parts shown {colour}")
    flat = pillow.new("RGB", pixels.size, colour)
    flat.paste(pixels, mask=alpha)
    return flat


def _encode(pixels: Pixels, is_photo: bool) -> tuple[bytes, str]:
    """PNG keeps small text sharp, so it comes first for all but photos."""
    pixels.info.clear()
    ways = [("jpeg", quality) for quality in _JPEG_QUALITIES]
    for kind, quality in ways if is_photo else [("png", 0), *ways]:
        pixels.save(output := BytesIO(), kind, quality=quality)
        if output.tell() <= MAX_ENCODED_BYTES:
            break
    return output.getvalue(), kind
