"""Overlays that the engine mounts: across backends, restarts and crashes."""

import asyncio
import os

import pytest

from cake.core.changes.roots import Layer
from cake.core.sandbox.backends.docker.engine import MACHINE, PROCESS, labels_for
from cake.errors import SandboxError
from cake.presentation.control_files import repair_sentence
from tests.core.changes.rig import Rig, sh
from tests.support.docker import require_image, run_flags
from tests.support.sandbox import until, write


@pytest.fixture
def layer(user, repo):
    for name in ("upper", "work"):
        (user.data / name).mkdir(parents=True)
    return Layer(repo, user.data / "upper", user.data / "work")


def owners(folder):
    return set(sh(folder, "find . -printf '%U\\n'", check=False).split())


def test_an_overlay_passes_between_the_backends(user):
    (folder := user.home / "odd, name: \\ ,ro").mkdir()
    with Rig(folder, "docker") as rig:
        rig.sh("mkdir d e; touch a b c d/old e/old")
        rig.staged("rm -r a b d; mkdir d; touch d/new", session="s")
        assert owners(user.home) == {str(os.geteuid())}
        rig.use("native")
        rig.staged("test ! -e b; echo 1 > a; rm -r c e; mkdir e; echo 2 > d/new", session="s")
        rig.use("docker")
        rig.staged("echo 3 > c; find . -type f | sort | xargs grep -c ''", session="s")
        assert rig.output == "./a:1\n./c:1\n./d/new:1\n"
        rig.review.apply()
        assert rig.sh("ls . d e; cat a d/new c") == ".:\na\nc\nd\ne\n\nd:\nnew\n\ne:\n1\n2\n3\n"


async def test_a_dead_container_is_replaced_with_the_staged_work(box, engine, layer, made_by):
    sandbox = await box.open(mode="overlay", call={"layers": [layer]})
    call = asyncio.create_task(box.run("rm README.md; echo kept > new; sleep 600"))
    await until((layer.upper / "new").exists)
    engine.api.kill(sandbox.container.name)
    with pytest.raises(SandboxError, match=r"ended unexpectedly; .* new one$"):
        await call
    assert await box.ok("ls") == "new\n"
    assert "restarted" in repair_sentence((await sandbox.restore_control_files())[0])
    assert await sandbox.restore_control_files() == []
    await box.close()
    assert made_by(os.getpid()) == []


@pytest.mark.parametrize("then", ["discard", "resume natively"])
async def test_nothing_outlives_a_killed_cake(user, repo, made_by, then):
    flags = [*run_flags(), "--sandbox-mode", "overlay"]
    script = "rm README.md; echo ready; sleep 600"
    cake = user.start("exec", *flags, "--", script, env={"CAKE_JUDGE": "off"})
    assert cake.stdout.readline() == "ready\n"
    assert len(made_by(cake.pid)) == 2
    cake.kill()
    await until(lambda: not made_by(cake.pid))
    if then == "discard":
        user.cake("discard", env={"DOCKER_HOST": f"unix://{repo}/no-engine"})
    else:
        [session] = user.data.glob("changes/*/sessions/*")
        await asyncio.to_thread(Rig(repo).staged, "echo again > README.md", session=session.name)
    assert owners(user.data) == {str(os.geteuid())}


async def test_leftovers_go_at_the_next_start_and_other_sessions_stay(box, engine, user, made_by):
    gone = user.start("--version")
    gone.communicate()
    kinds = {
        "crashed": {PROCESS: str(gone.pid)},
        "running": {},
        "elsewhere": {PROCESS: str(gone.pid), MACHINE: "another"},
    }
    names = {kind: f"cake-test-{kind}-{os.urandom(4).hex()}" for kind in kinds}
    try:
        for kind, name in names.items():
            labels = labels_for(name) | kinds[kind]
            engine.api.create_container(require_image(), "true", name=name, labels=labels)
            engine.api.create_volume(name, labels=labels)
        await box.open()
        # Another test's start may be the one that is removing it.
        await until(lambda: names["crashed"] not in str(made_by(gone.pid)))
        for listing in (engine.api.containers(all=True), engine.api.volumes()):
            assert [kind for kind in kinds if names[kind] in str(listing)] == [*kinds][1:]
    finally:
        for name in names.values():
            engine.remove(name)


async def test_a_protected_file_that_is_staged_as_deleted_stays_so(box, repo, layer):
    hook = write(repo / "scripts/hook")
    await box.open(mode="overlay", backend="native", image=None, call={"layers": [layer]})
    await box.ok("rm -r scripts")
    await box.close()
    await box.open(mode="overlay", call={"layers": [layer], "protected": [hook]})
    assert await box.ok("ls") == "README.md\n"


async def test_an_overlay_that_the_engine_cannot_mount_stops_the_run(box, layer, made_by):
    with pytest.raises(SandboxError, match=r"cannot stage writes.*CAKE_DATA_DIR"):
        await box.open(mode="overlay", call={"layers": [layer._replace(work=layer.upper)]})
    assert made_by(os.getpid()) == []
