"""The size of image that an API takes."""

import math
from typing import NamedTuple


class ImageBounds(NamedTuple):
    edge: int
    pixels: int

    def fit(self, width: int, height: int) -> tuple[int, int]:
        scale = min(1, self.edge / max(width, height), math.sqrt(self.pixels / (width * height)))
        return max(int(width * scale + 1e-6), 1), max(int(height * scale + 1e-6), 1)
