"""The gaps of Landlock alone, as the probes find them, and machines that refuse namespaces."""

import json
import subprocess

import pytest

from cake.cli.probes import WALLS, try_walls
from cake.config.settings import SandboxSettings, Settings
from cake.core.sandbox.backends import landlock_only
from cake.core.sandbox.backends.landlock_only import landlock_gaps
from cake.errors import SandboxError
from tests.support.sandbox import tree, write
from tests.support.user import CAKE, require


async def open_walls(backend, access="workspace-write", **sandbox):
    chosen = SandboxSettings(backend=backend, **sandbox)
    backend, holds, abi = await try_walls(Settings(access=access, sandbox=chosen))
    assert holds.keys() == WALLS.keys()
    assert holds.pop("project-sockets") == (abi >= 9 and backend != "none")
    return {name for name, held in holds.items() if not held}


async def test_the_probes_find_exactly_the_stated_gaps(current_box, user):
    assert await open_walls(**current_box.choice) == current_box.gaps.keys()
    assert set(tree(user.data)) <= {"git", "git/copies", "git/held", "git/remotes", "taken-out"}


@pytest.mark.parametrize("abi", range(1, 11))
async def test_each_older_abi_has_exactly_its_stated_gaps(abi, monkeypatch):
    if landlock_only.running_abi() < abi:
        pytest.skip(f"this kernel is older than Landlock ABI {abi}")
    monkeypatch.setattr(landlock_only, "running_abi", lambda: abi)
    assert await open_walls("landlock") == landlock_gaps(abi).keys()


async def test_the_probes_get_through_where_there_is_no_wall():
    assert await open_walls("auto", "danger-full-access") == WALLS.keys() - {
        "clean-up",
        "project-sockets",
    }


def without_namespaces(*words):
    """Runs cake in a namespace whose own limit allows no further one."""
    script = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"'
    require(subprocess.run(["unshare", "-Ur", "true"]).returncode == 0, "unshare")
    argv = ["unshare", "-Ur", "sh", "-c", script, "-", CAKE, *words]
    return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def test_auto_stops_before_the_first_request_until_the_gaps_are_accepted(repo, model):
    refused = without_namespaces("do the task")
    assert refused.returncode == 3 and not model.requests
    assert "the sysctl user.max_user_namespaces is 0" in refused.stderr
    assert "apparmor" not in refused.stderr.lower()
    for way_out in ("sysctl -w user.max", "--sandbox-backend docker", "--sandbox-backend landlock"):
        assert way_out in refused.stderr
    examined = without_namespaces("doctor", "--json", "--no-models")
    assert (examined.returncode, json.loads(examined.stdout)["backend"]) == (3, "landlock")

    landlock_only.obtain_consent("refused", SandboxSettings(), lambda question: True)
    accepted = without_namespaces("exec", "--", "echo ran")
    assert (accepted.returncode, accepted.stdout) == (0, "ran\n")
    for flag in (
        ["--sandbox-strict"],
        ["--sandbox-mode", "overlay"],
        ["--sandbox-backend", "native"],
    ):
        assert without_namespaces(*flag, "do the task").returncode == 3


def test_consent_is_asked_once_and_again_for_a_new_gap(monkeypatch):
    questions = []

    def ask(abi, answer):
        monkeypatch.setattr(landlock_only, "running_abi", lambda: abi)
        landlock_only.obtain_consent(
            "no", SandboxSettings(), lambda q: questions.append(q) or answer
        )

    with pytest.raises(SandboxError):
        ask(10, False)
    for abi in (10, 10, 4, 10):
        ask(abi, True)
    assert len(questions) == 3
    assert ["ssh-agent" in question for question in questions] == [False, False, True]
    with pytest.raises(SandboxError, match="no Landlock either"):
        ask(0, True)


def test_a_newer_record_of_consent_is_refused(user):
    user.data.mkdir(parents=True)
    (user.data / "landlock-accepted.json").write_text('{"version": 2}')
    with pytest.raises(SandboxError, match="newer cake"):
        landlock_only.obtain_consent("no", SandboxSettings(), None)


def test_a_stored_consent_holds_and_a_damaged_one_grants_nothing(user, monkeypatch):
    monkeypatch.setattr(landlock_only, "running_abi", lambda: 10)
    record = json.dumps({"version": 1, "gaps": sorted(landlock_gaps(10))})
    file = write(user.data / "landlock-accepted.json", record)
    landlock_only.obtain_consent("no", SandboxSettings(), pytest.fail)
    file.write_text(record[:-1])
    with pytest.raises(SandboxError, match="damaged; delete it"):
        landlock_only.obtain_consent("no", SandboxSettings(), None)
