"""cake or its worker dies, or a second cake joins in."""

import json
import random
import threading
import time

import psutil
import pytest

from tests.support.agent import assert_paired
from tests.support.model import bash, call
from tests.support.sandbox import workers
from tests.support.waiting import wait_until


def files(repo):
    return {path.name: path.read_bytes() for path in repo.iterdir() if path.is_file()}


def finish(process, status=0):
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == status and "Traceback" not in stderr, stderr


@pytest.mark.parametrize("seed", range(4))
def test_a_killed_run_resumes_and_is_undone(user, repo, work, model, seed):
    before, chance = files(repo), random.Random(seed)
    model.script(
        bash("echo lost > draft.txt; touch new"),
        call("Write", path="README.md", content="rewritten\n"),
        bash("rm draft.txt; echo /nowhere > .git/commondir; sleep 600"),
    )
    process = user.start("Rework it.")
    wait_until(lambda: len(model.requests) + len(model.judged) > seed)
    time.sleep(chance.uniform(0, 0.05))
    started = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    finish(process, -9)
    wait_until(lambda: not any(map(alive, started)))
    assert not (repo / ".git/commondir").exists()

    model.replies.clear()
    user.cake("--continue", "Go on.")
    assert "Rework it." in json.dumps(model.requests[-1])
    assert_paired(model.requests[-1])
    if files(repo) != before:
        user.cake("undo")
    assert files(repo) == before


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_worker_that_dies_is_replaced_by_one_with_the_same_walls(user, work, secret, model):
    model.script(bash("rm draft.txt; sleep 600"), bash(f"cat {secret}; echo alive"))
    process = user.start("Tidy up.")
    wait_until(lambda: not work.exists())
    worker, *_ = workers()
    started = worker.children(recursive=True)
    worker.kill()
    finish(process)
    wait_until(lambda: not any(map(alive, started)))
    lost, later = model.results
    assert lost.startswith("Error:") and "alive" in later and "hunter2" not in later
    assert model.judged[-1]["command"].startswith("cat")
    user.cake("undo")
    assert work.read_text() == "a day's work\n"


def test_two_cakes_in_one_project_keep_both_their_work(user, repo, work, model):
    both = threading.Barrier(2, timeout=60)

    def reply(body):
        both.wait()
        last = body["messages"][-1]
        return "Done." if last["role"] == "tool" else bash(f"touch {last['content']}")

    model.script(*[reply] * 4)
    runs = [user.start("--sandbox-mode", "overlay", "run", name) for name in ("apple", "melon")]
    for process in runs:
        finish(process)
    for transcript in user.data.glob("sessions/*.jsonl"):
        assert transcript.read_text().count('"type":"verdict"') == 1
    for process in [user.start("apply", path.stem) for path in user.data.glob("sessions/*")]:
        finish(process)
    assert set(files(repo)) == {"README.md", "draft.txt", "apple", "melon"}


def test_a_second_cake_cannot_take_over_a_running_session(user, repo, work, model):
    model.script(bash("rm draft.txt; until test -e go; do sleep .02; done"))
    first = user.start("Tidy up.")
    wait_until(lambda: not work.exists())
    assert "another cake" in user.cake("--continue", "Me too.", expect=3).stderr
    (transcript,) = user.data.glob("sessions/*")
    user.cake("sessions", "rm", transcript.stem, expect=3)
    (repo / "go").touch()
    finish(first)
    user.cake("undo")
    assert work.read_text() == "a day's work\n"
