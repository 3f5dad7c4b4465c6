import json
import sys
from pathlib import Path

import pytest

from cake.agent import events
from cake.agent.attachments import Attachment, attach, mentioned
from cake.api import run_task
from cake.errors import SetupError
from cake.store.images import image_folder
from tests.extensions.helpers import write
from tests.serve.helpers import serving, tasks_done
from tests.support.agent import assert_paired, heard, session_with
from tests.support.images import BLUE, RED, colours_sent, png
from tests.support.model import Failure, call

FULL = Failure(400, {"code": "context_length_exceeded", "message": "too long"})


@pytest.fixture(autouse=True)
def files(user, repo, model):
    (repo / "red.png").write_bytes(png(RED))
    (user.home / "blue.png").write_bytes(png(BLUE))


def read(path="red.png"):
    return call("Read", path=path)


async def test_images_are_stored_once_and_outlast_resume_and_fork(user, repo, model):
    (repo / "torn.png").write_bytes(png()[:60])
    (repo / "link.png").symlink_to(user.home / "blue.png")
    model.script([read(), read(), read("torn.png"), read("link.png")])
    done = await run_task("Look.", images=[user.home / "blue.png"])
    assert colours_sent(model.requests[-1]) == [BLUE, RED, RED]
    assert model.results[0] == "[Image: red.png, 40x30 pixels]"
    assert "damaged" in model.results[2] and model.results[3].startswith("Error")
    folder = image_folder(done.session_id)
    assert len(list(folder.iterdir())) == 2
    assert "iVBOR" not in folder.with_suffix(".jsonl").read_text()
    (repo / "red.png").unlink()
    for options in ({"fork": done.session_id, "no_session": True}, {"fork": done.session_id}):
        async with session_with(**options) as fork:
            await fork.prompt("Again.")
        assert colours_sent(model.requests[-1]) == [BLUE, RED, RED]
    user.cake("sessions", "rm", done.session_id)
    assert not folder.exists()
    for file in image_folder(fork.id).iterdir():
        if file.read_bytes() == png(BLUE):
            file.write_bytes(b"torn")
    user.cake("--resume", fork.id, "Again.")
    assert colours_sent(model.requests[-1]) == [RED, RED]
    assert "stored copy is lost" in json.dumps(model.requests[-1])


def test_the_flag_attaches_and_a_model_without_vision_goes_on(user, model):
    model.script(Failure(400, {"message": "this model does not support image input"}), "Blind.")
    user.cake("--image", "red.png", "--image", "~/blue.png", "--no-session", "Look.")
    assert [colours_sent(body) for body in model.requests] == [[RED, BLUE], []]
    assert "takes no images" in json.dumps(model.requests[-1])


async def test_a_bad_attachment_stops_before_the_model(user, repo, model):
    (repo / "link.png").symlink_to(user.home / "blue.png")
    async with session_with() as session:
        for names, cause in (
            (["README.md"], "no PNG"),
            (["absent.png"], "No such file"),
            (["link.png"], "cannot attach"),
            ([user.home], "not a regular file"),
            (["red.png"] * 21, "at most 20"),
        ):
            with pytest.raises(SetupError, match=cause):
                await session.prompt("Look.", images=[attach(name, repo) for name in names])
    assert not model.requests


def test_mentions():
    line = r"""(@a.png), @"b c.JPG" @d\ e.gif. @a.png x@2x.png @notes.md @f.png.txt @'g h.png'"""
    names = [Path(each.name).name for each in mentioned(line, "/project")]
    assert names == ["a.png", "b c.JPG", "d e.gif", "g h.png"]


async def test_old_images_go_before_any_text_and_a_rewind_brings_them_back(model):
    async with session_with() as session:
        model.script(read(), "Red.", FULL, "Blue.")
        await session.prompt("One.")
        await session.prompt("Two.", images=[Attachment("b", png(BLUE))])
        assert colours_sent(model.requests[-1]) == [BLUE] and not heard(session, events.Compacted)
        assert "removed to make room" in model.results[0]
        assert_paired(model.requests[-1])
    async with session_with(resume=session.id) as session:
        await session.prompt("Three.")
        assert colours_sent(model.requests[-1]) == [BLUE]
        moment = next(each for each in await session.moments() if "Two." in each.text)
        await session.rewind(moment.id, files=False, conversation=True)
        await session.prompt("Four.")
        assert colours_sent(model.requests[-1]) == [RED]


async def test_images_count_towards_the_window(user, repo, model):
    user.use_model(model, context_window=12_000)
    (repo / "big.png").write_bytes(png(BLUE, (2048, 1152)))
    model.script(read(), [read("big.png") for _ in range(3)])
    async with session_with() as session:
        await session.prompt("Look.")
    assert colours_sent(model.requests[-1]) == [BLUE] * 3


async def test_a_changing_image_is_no_repeat_and_a_request_holds_at_most_twenty(repo, model):
    def redraw(_):
        (repo / "red.png").write_bytes(png((len(model.requests), 0, 0)))
        return read()

    model.script(*[redraw] * 21)
    assert (await run_task("Watch.")).subtype == "success"
    assert [len(colours_sent(body)) for body in model.requests[-2:]] == [20, 10]
    assert colours_sent(model.requests[-1])[-1] == (21, 0, 0)


async def test_a_message_during_a_task_brings_its_image(model):
    model.script(read("README.md"))
    async with session_with() as session:
        images = await session.load_images([Attachment("b", png(BLUE))])
        task = session.start("Go.")
        assert session.steer("Like this.", images=images)
        await task
    assert colours_sent(model.requests[-1]) == [BLUE]


async def test_an_mcp_result_is_shown(user, repo, model):
    program = Path(__file__).parents[1] / "extensions/sdk_server.py"
    peer = {"command": sys.executable, "args": [str(program)], "startup_timeout": 90}
    write(user.config / "mcp.json", {"mcpServers": {"peer": peer}})
    model.script(call("mcp__peer__screenshot", path=str(repo / "red.png")))
    await run_task("Look.")
    assert colours_sent(model.requests[-1]) == [RED]


async def test_the_server_takes_data_and_paths_in_the_sandbox(user, model):
    async with serving() as server:
        session = await server.client.create()
        for image in ({"name": str(user.home / "blue.png")}, {"name": "a", "data": "A"}):
            body = {"content": "Look.", "images": [image]}
            reply = await server.http.post(f"/v1/sessions/{session.id}/messages", json=body)
            assert reply.status_code == 400
        large = Attachment("b", png(BLUE) + bytes(2 << 20))
        await session.send("Look.", images=[Attachment("red.png"), large])
        await tasks_done(session)
    assert [colours_sent(body) for body in model.requests] == [[RED, BLUE]]
