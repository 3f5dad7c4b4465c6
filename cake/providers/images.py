"""What one model is sent for each image: the image at its API's size, or a note in its place."""

import asyncio
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from cake.core.sandbox.worker.image_bounds import ImageBounds
from cake.providers.conversation import ContextOverflow, Item, Message, ProviderError, ToolResult
from cake.providers.exchange import Rejected
from cake.providers.scaling import MAX_IMAGES, BadImage, prepare
from cake.store.images import Image

_MAY_HAVE_IMAGES = (Message, ToolResult)
_TAKES_NONE = re.compile(
    r"\b(support|accept)\w*.{0,30}\b(image|vision|multi.?modal)"
    r"|\b(image|vision|multi.?modal).{0,40}\b(not|only) (supported|allowed|enabled)"
    r"|not a (multi.?modal|vision)|mmproj|unknown variant .(input_)?image",
    re.IGNORECASE,
)


class WireImage(NamedTuple):
    caption: str
    media_type: str
    base64: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


def images_in(items: Iterable[Item]) -> list[Image]:
    """Those that have not been dropped, oldest first."""
    return [
        image
        for item in items
        if isinstance(item, _MAY_HAVE_IMAGES) and item.images
        for image in item.images
        if image.content
    ]


@lru_cache(maxsize=2 * MAX_IMAGES)
def _encoded(image: Image, bounds: ImageBounds) -> WireImage:
    """Raises `OSError` if the stored file is not what it was."""
    content = image.read()
    if not sha256(content).hexdigest().startswith(image.file.partition(".")[0]):
        raise OSError("the stored image is damaged")
    scaled = image._replace(content=content)
    if bounds.fit(image.width, image.height) != (image.width, image.height):
        scaled = prepare(image.caption, content, bounds)
    return WireImage(image.caption, scaled.media_type, b64encode(scaled.read()).decode())


class ImageSender:
    def __init__(self, bounds: ImageBounds) -> None:
        self.takes_none = False
        self._bounds = bounds
        self._refused: set[str] = set()
        self._ready: dict[Image, WireImage | str] = {}
        """Failures too, or the decoder would be tried again on the event loop."""

    async def encode_ahead(self, items: Sequence[Item]) -> int:
        """Does the slow part off the event loop. Returns the bytes that the images will take."""
        self._ready = {}
        if not (images := images_in(items)):
            return 0
        shown = await asyncio.to_thread(lambda: [*map(self._wire, images)])
        self._ready = dict(zip(images, shown, strict=True))
        return sum(len(each.base64) for each in shown if isinstance(each, WireImage))

    def split(self, item: Message | ToolResult) -> tuple[str, list[WireImage]]:
        """The item's text, with a note for each image that is not sent, and those that are."""
        texts, shown = [item.content if isinstance(item, Message) else item.output], []
        for image in item.images:
            if isinstance(wire := self._wire(image), WireImage):
                shown.append(wire)
            else:
                texts.append(f"[You cannot see this image ({image.caption}): {wire}.]")
        return "\n".join(texts), shown

    def _wire(self, image: Image) -> WireImage | str:
        """The image, or why it is left out."""
        if self.takes_none:
            return "this model takes no images. Say so if it matters, and do not guess"
        if image.file in self._refused:
            return "the model's server refused it. Say so if it matters, and do not guess"
        if not image.content:
            return "it was removed to make room. If you need it, get it again"
        try:
            return self._ready.get(image) or _encoded(image, self._bounds)
        except (OSError, BadImage):
            return "its stored copy is lost. If you need it, get it again"

    def may_have_caused(self, error: ProviderError, items: Sequence[Item]) -> bool:
        # Servers without vision answer 400, 404 or 500, and not all of them name the cause.
        if self.takes_none or isinstance(error, ContextOverflow):
            return False
        if not (isinstance(error, Rejected) or _TAKES_NONE.search(str(error))):
            return False
        return any(image.file not in self._refused for image in images_in(items))

    @contextmanager
    def withheld(self, error: ProviderError, items: Sequence[Item]) -> Iterator[None]:
        """Leaves the images out from now on, unless the request fails without them too."""
        suspects = {image.file for image in images_in(items)} - self._refused
        self.takes_none = _TAKES_NONE.search(str(error)) is not None
        self._refused |= suspects
        try:
            yield
        except BaseException:
            self.takes_none = False
            self._refused -= suspects
            raise
