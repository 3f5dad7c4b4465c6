"""Images to give to cake, and those that a model was sent."""

import json
import re
from base64 import b64decode
from io import BytesIO

from PIL import Image

RED, BLUE = (255, 0, 0), (0, 0, 255)


def saved(pixels, kind="png", **options):
    pixels.save(output := BytesIO(), kind, **options)
    return output.getvalue()


def png(colour=RED, size=(40, 30)):
    return saved(Image.new("RGB", size, colour))


def images_sent(body):
    found = re.findall(r'(?:;base64,|"data": ")([\w+/=]+)', json.dumps(body))
    return [Image.open(BytesIO(b64decode(data))) for data in found]


def colours_sent(body):
    return [image.getpixel((0, 0)) for image in images_sent(body)]
