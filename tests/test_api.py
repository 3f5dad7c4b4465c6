import asyncio
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cake import api
from tests.support.agent import session_with
from tests.support.model import ALLOW, block


async def test_judge_run_and_review(repo, model):
    model.judge = lambda asked: {"rm README.md": block(), "date": 401}.get(asked["command"], ALLOW)
    async with api.open_workspace(repo, api.Options(sandbox_mode="overlay")) as workspace:
        assert not (await workspace.check("rm README.md")).permits
        with pytest.raises(api.Blocked, match="delete work"):
            await workspace.run(["rm", "README.md"])
        with pytest.raises(api.JudgeUnavailable):
            await workspace.run("date")
        result = await workspace.run("tee new.txt; echo oops >&2; exit 3", stdin=b"\xff\n")
        assert result[:3] == (3, b"\xff\n", b"oops\n")
        assert [file["path"] for file in (await workspace.changes())["files"]] == ["new.txt"]
        assert not (repo / "new.txt").exists()
        await workspace.apply()
        assert (repo / "new.txt").read_bytes() == b"\xff\n"
        assert (await workspace.run(["cat", "new.txt"])).stdout == b"\xff\n"
        await workspace.undo(commands=1)
        await workspace.redo("new.txt")
        (repo / "new.txt").write_text("mine")
        with pytest.raises(api.Conflict) as caught:
            await workspace.undo()
        assert caught.value.paths == ["new.txt"]
        (repo / "new.txt").write_bytes(b"\xff\n")
        await workspace.undo()
    assert not (repo / "new.txt").exists()


def test_the_documented_example_runs(repo, model):
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    subprocess.run([sys.executable, "-c", example], check=True, stdin=subprocess.DEVNULL)
    assert (repo / "NOTES.txt").exists()


async def test_a_long_reason_cannot_hide_piped_input_from_the_judge(repo, model):
    async with api.open_workspace() as workspace:
        await workspace.run("sh", stdin=b"true", reason="why " * 400)
    assert "piped input" in model.judged[-1]["reason"]


async def test_commands_that_come_together_take_turns(repo, model):
    async with api.open_workspace() as workspace:
        results = await asyncio.gather(workspace.run("echo a"), workspace.run("echo b"))
    assert [result.stdout for result in results] == [b"a\n", b"b\n"]


async def test_a_command_that_fails_is_not_applied(repo, model):
    options = api.Options(sandbox_mode="overlay", apply_on_success=True)
    async with api.open_workspace(".", options) as workspace:
        await workspace.run("touch new; false")
        assert not (repo / "new").exists()
        await workspace.run("true")
        assert (repo / "new").exists()


async def test_the_model_flag_names_the_judge_where_there_is_no_agent(user, repo, model):
    bodies, answer = [], model.answer
    model.answer = lambda body: bodies.append(body) or answer(body)
    (usual,) = user.settings["models"]
    models = [usual, usual | {"name": "other", "model": "other-1"}]
    user.configure(models=models, tools={"bash": {"judge": {"model": "scripted"}}})
    async with session_with(model="other") as session:
        assert session.resources.judge.client.model.name == "scripted"
    async with api.open_workspace(".", api.Options(model="other")) as workspace:
        await workspace.check("ls")
    assert [body["model"] for body in bodies] == ["other-1"]


@pytest.mark.parametrize(
    "mistake",
    [
        {"sandbox": "read_only"},
        {"sandbox_mode": "overlays"},
        {"sandbox_backend": "Docker"},
        {"sandbox_network": "off"},
        {"trust_project": "no"},
        {"add_dir": "/usr"},
    ],
)
def test_a_mistyped_option_is_refused(mistake):
    with pytest.raises(api.SetupError, match=next(iter(mistake))):
        api.Options(**mistake)


async def test_stdin_has_a_limit(repo, model, monkeypatch):
    monkeypatch.setattr(api, "MAX_STDIN_BYTES", 3)
    async with api.open_workspace() as workspace:
        assert (await workspace.run("cat", stdin=b"abc")).stdout == b"abc"
        with pytest.raises(api.CakeError, match="put it in a file"):
            await workspace.run("cat", stdin=b"abcd")
