"""Makes any image an upright PNG or JPEG of a size that an API takes, in a confined process."""

import re
import subprocess
import threading
from hashlib import sha256

from cake.core.sandbox.prestart import worker_command, worker_environment
from cake.core.sandbox.worker import wire
from cake.core.sandbox.worker.image_bounds import ImageBounds
from cake.errors import SetupError, explained
from cake.store.images import Image
from cake.text import one_line

MAX_SOURCE_BYTES = 32 << 20
MAX_SOURCE_PIXELS = 64_000_000
MAX_IMAGES = 20
"""In one request. With `MAX_ENCODED_BYTES`, they come to 20 MB in base64."""
MAX_ENCODED_BYTES = 750_000

_SIGNATURE = re.compile(
    rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a.*\0|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*", re.DOTALL
)
_DECODE_SECONDS = 120
# A large image takes hundreds of megabytes to decode, and reads overlap.
_one_at_a_time = threading.Lock()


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
    answer, content = _decode(name, data, bounds)
    if "too_large" in answer:
        limit = MAX_SOURCE_PIXELS // 1_000_000
        raise BadImage(f"{name} is over the {limit} megapixel limit; crop or scale it")
    # An image that has taken the decoder over chooses this answer.
    match answer:
        case {"kind": "png" | "jpeg" as kind, "size": [int(wide), int(high)], "facts": str(facts)}:
            if min(wide, high) > 0:
                file = f"{sha256(content).hexdigest()[:32]}.{kind}"
                return Image(file, f"{name}, {one_line(facts, 200)}", wide, high, content)
    cause = one_line(str(answer.get("damaged", "its decoder failed")), 100)
    raise BadImage(f"{name} is damaged ({cause}); save it again")


def _decode(name: str, data: bytes, bounds: ImageBounds) -> tuple[wire.Fields, bytes]:
    request = {"bounds": bounds, "most_pixels": MAX_SOURCE_PIXELS, "most_bytes": MAX_ENCODED_BYTES}
    try:
        with _one_at_a_time, explained(f"decode {name}", BadImage):
            done = subprocess.run(
                worker_command("images", "PIL"),
                input=wire.pack(request, data),
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=worker_environment(),
                start_new_session=True,
                timeout=_DECODE_SECONDS,
            )
        return wire.unpack(done.stdout)
    except (subprocess.TimeoutExpired, ValueError, RecursionError):
        return {}, b""
