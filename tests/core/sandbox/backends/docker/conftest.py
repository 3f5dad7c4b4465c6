import io
import os

import pytest

from cake.core.sandbox.backends.docker.engine import Engine
from tests.support.box import Box
from tests.support.docker import require_image


@pytest.fixture
def engine():
    require_image()
    made = Engine()
    with made.api:
        yield made


@pytest.fixture
async def box(repo, monkeypatch):
    made = Box("docker", monkeypatch)
    yield made
    for sandbox in made.opened:
        await sandbox.aclose()


@pytest.fixture
def tag(engine):
    """An image name of this test's own."""
    name = f"cake-test-{os.urandom(6).hex()}:latest"
    yield name
    if engine.api.images(name):
        engine.api.remove_image(name)


@pytest.fixture
def derive(engine, tag):
    """Makes an image from the test image and some more lines."""

    def build(lines):
        recipe = io.BytesIO(f"FROM {require_image()}\nLABEL test={tag}\n{lines}".encode())
        steps = list(engine.api.build(fileobj=recipe, tag=tag, rm=True, decode=True))
        assert not any("error" in step for step in steps), steps
        return tag

    return build


@pytest.fixture
def made_by(engine):
    """The containers and volumes of one cake process."""

    def find(pid):
        mine = {"label": f"cake.process={pid}"}
        volumes = engine.api.volumes(filters=mine)["Volumes"] or []
        return engine.api.containers(all=True, filters=mine) + volumes

    return find
