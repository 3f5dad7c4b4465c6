import asyncio
import io
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from cake.cli.main import main
from cake.config.settings import JudgeSettings, ModelSettings
from cake.core.judge.client import JudgeClient
from cake.core.judge.digest import Digest
from cake.core.judge.judge import Judge
from cake.core.sandbox.interface import Finished
from cake.providers.connect import open_provider


class Tree:
    """A repository whose state a test sets, for the rules about when a digest is read."""

    def __init__(self):
        self.modified = 0
        self.untracked = 0
        self.readings = 0
        self.digest = Digest(self.status, staged=False)

    async def status(self, _command):
        self.readings += 1
        output = (
            b"# branch.head main\0" + b"1 .M file\0" * self.modified + b"? file\0" * self.untracked
        )
        await asyncio.sleep(0)
        return Finished(0, output)


@pytest.fixture
def tree():
    return Tree()


@pytest.fixture
async def make_judge(model, tree):
    opened = []

    def make(rubric="", provider=None, screen=None, **settings):
        entry = ModelSettings(name="scripted", model="scripted-1", base_url=model.url)
        provider = provider or open_provider(entry)
        # Not validated, so that a timeout can be shorter than a user may set.
        settings = JudgeSettings.model_construct(**settings)
        client = JudgeClient(settings, provider, rubric, screen)
        opened.extend([Judge(settings, client, Path("/shop"), tree.digest), provider])
        return opened[-2]

    yield make
    for each in opened:
        await each.aclose()


@pytest.fixture
def judge(make_judge):
    return make_judge()


@pytest.fixture
def until():
    async def wait(condition):
        async with asyncio.timeout(20):
            while not condition():
                await asyncio.sleep(0.002)

    return wait


@pytest.fixture
def bodies(model):
    """Each request body that the model gets."""
    seen, answer = [], model.answer
    model.answer = lambda body: seen.append(body) or answer(body)
    return seen


@pytest.fixture
def cake(monkeypatch, capsys):
    """Runs the program's `main` in this process, which spares each test its start-up."""
    # A spare worker would outlive a test that needs no sandbox.
    monkeypatch.setattr("cake.cli.launch.prestart", lambda: None)

    def run(*args, input=""):
        monkeypatch.setattr(sys, "argv", ["cake", *map(str, args)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(input.encode())))
        with pytest.raises(SystemExit) as ended:
            main()
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code, stdout=stdout, stderr=stderr)

    return run
