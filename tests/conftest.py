import signal
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.support.loopback import reserved_port
from tests.support.model import ScriptedModel
from tests.support.user import User

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of whichever modules are imported by then, so even seeded
# examples would depend on the tests that ran earlier. It has no setting for this.
providers._get_local_constants = lambda: providers._local_constants

# Under nohup, or in the background of a script, each cake would inherit their being ignored.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    """Every test runs as somebody with an empty home and no keys."""
    someone = User(tmp_path, monkeypatch)
    yield someone
    someone.end_processes()


@pytest.fixture(autouse=True)
def patient_digest(monkeypatch):
    """On a slow machine, too, the judge is told the repository's true state."""
    monkeypatch.setattr("cake.core.judge.digest.BUDGET_SECS", 60)


@pytest.fixture
def free_port():
    """Gives ports where nothing listens, which stay this test's own."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(reserved_port())


@pytest.fixture
def repo(user, monkeypatch):
    """A git repository with one commit, as the working directory."""
    path = user.make_repo("project")
    monkeypatch.chdir(path)
    return path


@pytest.fixture
def model(user):
    """A scripted model that the user's settings name as agent and judge."""
    with ScriptedModel() as scripted:
        user.use_model(scripted)
        yield scripted
