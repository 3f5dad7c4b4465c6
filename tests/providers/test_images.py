import json
import random
import socket
import struct
import zlib
from io import BytesIO

import pytest
from PIL import Image

from cake.core.sandbox.worker.image_bounds import ImageBounds
from cake.providers import scaling
from cake.providers.conversation import Message, ProviderError, Request, ToolCall, ToolResult
from cake.providers.images import ImageSender
from cake.providers.scaling import MAX_ENCODED_BYTES, BadImage, is_image, prepare
from tests.providers.sdk import BODIES, fits
from tests.providers.wire import APIS, document, says
from tests.support.images import BLUE, RED, colours_sent, images_sent, png, saved


def shown(data):
    image = prepare("a", data)
    return Image.open(BytesIO(image.read())), image.caption


def near(pixels, colour, at=(0, 0)):
    return all(abs(a - b) < 12 for a, b in zip(pixels.getpixel(at), colour, strict=True))


@pytest.mark.parametrize(
    ("mode", "value", "kind", "colour"),
    [
        *(("RGB", RED, kind, RED) for kind in ("png", "jpeg", "gif", "webp", "bmp", "tiff")),
        ("CMYK", (0, 255, 255, 0), "jpeg", RED),
        ("CMYK", (0, 255, 255, 0), "tiff", RED),
        ("I;16", 0x8080, "png", (128, 128, 128)),
        ("I;16B", 0x4040, "tiff", (64, 64, 64)),
        ("1", 1, "png", (255, 255, 255)),
    ],
)
def test_colours_survive(mode, value, kind, colour):
    pixels, caption = shown(saved(Image.new(mode, (16, 8), value), kind))
    assert near(pixels, colour) and caption == "a, 16x8 pixels"


def test_measurements_are_spread_from_black_to_white():
    pixels = Image.new("F", (2, 1), 0.25)
    pixels.putpixel((1, 0), 0.5)
    pixels, _ = shown(saved(pixels, "tiff"))
    assert near(pixels, (0, 0, 0)) and near(pixels, (255, 255, 255), (1, 0))


@pytest.mark.parametrize("kind", ["jpeg", "png", "tiff"])
def test_a_photo_is_turned_upright_and_loses_its_metadata(kind):
    pixels, exif = Image.new("RGB", (64, 32), RED), Image.Exif()
    pixels.paste(BLUE, (0, 0, 32, 32))
    exif[0x0112], exif[0x013B] = 6, "Artist"
    pixels, caption = shown(saved(pixels, kind, exif=exif))
    assert pixels.size == (32, 64) and "32x64" in caption and not pixels.getexif()
    assert near(pixels, BLUE, (30, 2)) and near(pixels, RED, (2, 60))


@pytest.mark.parametrize("kind", ["gif", "png", "webp"])
def test_an_animation_shows_its_first_frame_and_says_so(kind):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in (RED, BLUE))
    pixels, caption = shown(saved(first, kind, save_all=True, append_images=[second]))
    assert near(pixels, RED) and "first of its frames" in caption


@pytest.mark.parametrize(("ink", "behind"), [(0, 255), (255, 0)])
def test_a_drawing_stands_out_from_its_transparent_ground(ink, behind):
    pixels = Image.new("RGBA", (2, 1), (ink, ink, ink, 0))
    pixels.putpixel((1, 0), (ink, ink, ink, 255))
    pixels, caption = shown(saved(pixels))
    assert near(pixels, [behind] * 3) and near(pixels, [ink] * 3, (1, 0))
    assert "transparent" in caption


def test_noise_and_slivers_come_within_the_limits():
    noise = Image.frombytes("RGB", (900, 900), random.Random(1).randbytes(900 * 900 * 3))
    assert len(prepare("a", saved(noise, "bmp")).read()) <= MAX_ENCODED_BYTES
    assert shown(png(size=(9000, 1)))[0].size == (2048, 1)


def claiming(side):
    data = png()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        *((claiming(side), "megapixel") for side in (9000, 12_000, 60_000)),
        (png()[:60], "damaged"),
        (png()[:12], "damaged"),
        (b"", "no PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "no PNG"),
        (png() + bytes(32 << 20), "32 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_cause(data, cause):
    with pytest.raises(BadImage, match=cause):
        prepare("a", data)


def decode_with(monkeypatch, code):
    """Stands for a decoder that an image has taken over."""
    command = scaling.worker_command("images", "PIL")
    at = command.index("-c") + 1
    taken_over = f"import worker.images as m, os, socket\n{code}\nm.pillow.open = attack\nmain()"
    command[at] = command[at].replace(" main()", f"\n{taken_over}")
    monkeypatch.setattr(scaling, "worker_command", lambda *_: command)


NO_NAMESPACES = "from worker import mounts; mounts.enter_namespaces = lambda **_: os.close(-1)"
NO_LANDLOCK = "from worker import rules; rules.running_abi = lambda: 0"


@pytest.mark.parametrize("kernel", ["", NO_NAMESPACES, NO_LANDLOCK])
def test_the_decoder_has_no_files_and_no_keys(kernel, tmp_path, monkeypatch):
    (decoy := tmp_path / "decoy").write_text("mine")
    monkeypatch.setenv("SOME_KEY", "secret")
    attack = f"""{kernel}
def attack(*_, **__):
    got = [os.environ.get("SOME_KEY")]
    for mode in "ra":
        try: got.append(open({str(decoy)!r}, mode).mode)
        except OSError: got.append("closed")
    raise ValueError(got)"""
    decode_with(monkeypatch, attack)
    with pytest.raises(BadImage, match="None, 'closed', 'closed'"):
        prepare("a", png())


def test_the_decoder_has_no_network(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"socket.socket().connect({server.getsockname()})"
        decode_with(monkeypatch, f"attack = lambda *_, **__: {connect}")
        with pytest.raises(BadImage, match="Errno"):
            prepare("a", png())


@pytest.mark.parametrize("said", [b"", b'{"kind": "png/../x", "size": [1, 1], "facts": ""}\n'])
def test_a_decoder_that_dies_or_lies_costs_only_its_image(said, monkeypatch):
    decode_with(monkeypatch, f"attack = lambda *_, **__: (os.write(1, {said!r}), os._exit(1))")
    with pytest.raises(BadImage, match="its decoder failed"):
        prepare("a", png())


def test_text_that_begins_like_an_image_is_text():
    assert not any(map(is_image, (b"BMW makes cars\n", b"GIF89a is a format\n", b"II* note")))


def conversation(size=(40, 30)):
    items = [
        Message("user", "Compare.", images=(prepare("mine.png", png(RED, size)),)),
        ToolCall("a", "Read", "{}"),
        ToolCall("b", "Read", "{}"),
        ToolResult("a", "[Image]", images=(prepare("yours.png", png(BLUE)),)),
        ToolResult("b", "text"),
    ]
    return Request("Be brief.", items)


@pytest.mark.parametrize("api", APIS)
async def test_images_go_in_each_vendors_own_form_and_size(wire, api):
    body = await wire.body_for(conversation((3000, 1000)), api)
    assert fits(body, BODIES[api]) and colours_sent(body) == [RED, BLUE]
    assert images_sent(body)[0].size == ((1568, 522) if api == "anthropic" else (2048, 682))
    if api == "chat_completions":
        assert [m["role"] for m in body["messages"][-3:]] == ["tool", "tool", "user"]


@pytest.mark.parametrize(
    ("api", "status", "message", "takes_none"),
    [
        ("anthropic", 400, "this model does not support image input", True),
        ("responses", 404, "No endpoints found that support image input", True),
        ("chat_completions", 500, "image input is not supported - hint: mmproj", True),
        ("chat_completions", 400, "unknown variant `image_url`, expected `text`", True),
        ("chat_completions", 422, "content must be a string", False),
        ("anthropic", 400, "Could not process image", False),
    ],
)
async def test_refused_images_become_notes(wire, api, status, message, takes_none):
    wire.script(document({"error": {"message": message}}, status), says(api, "1"), says(api, "2"))
    provider, request, heard = wire.open(api), conversation(), []
    assert (await provider.complete(request, heard.append, retries=0)).text == "1"
    body = wire.seen[-1].body
    assert fits(body, BODIES[api]) and not images_sent(body)
    assert json.dumps(body).count("You cannot see this image") == 2
    assert "without the images" in heard[0].text
    new = Message("user", "And this?", images=(prepare("new.png", png((1, 2, 3))),))
    await provider.complete(request._replace(items=[*request.items, new]))
    assert colours_sent(wire.seen[-1].body) == ([] if takes_none else [(1, 2, 3)])


async def test_images_are_not_blamed_for_another_fault(wire):
    refusal = document({"error": {"message": "bad temperature"}}, 400)
    wire.script(refusal, refusal, says("chat_completions", "ok"))
    provider, request = wire.open(), conversation()
    with pytest.raises(ProviderError, match="bad temperature"):
        await provider.complete(request)
    await provider.complete(request)
    assert colours_sent(wire.seen[-1].body) == [RED, BLUE]


async def test_a_decoder_that_failed_is_not_tried_again_on_the_event_loop(monkeypatch):
    image = prepare("a", saved(Image.new("RGB", (16, 8), RED), "png"))
    sender, message, tries = ImageSender(ImageBounds(4, 16)), Message("user", "See."), []
    message = message._replace(images=(image,))
    monkeypatch.setattr(scaling, "_decode", lambda *args: tries.append(args) or ({}, b""))
    await sender.encode_ahead([message])
    assert "cannot see" in sender.split(message)[0] and len(tries) == 1
