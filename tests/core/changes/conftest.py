import pytest

from tests.core.changes.rig import Rig


@pytest.fixture
def backend():
    """What mounts the overlays, unless a test is parametrised over it."""
    return "native"


@pytest.fixture
def rig(repo, backend):
    """Runs shell commands as prompts in a git repository."""
    with Rig(repo, backend) as made:
        yield made


@pytest.fixture
def plain(user, monkeypatch, backend):
    """The same in a folder without git."""
    folder = user.home / "plain"
    folder.mkdir()
    monkeypatch.chdir(folder)
    with Rig(folder, backend) as made:
        yield made
