"""A pod's program, with scratch folders for its volumes."""

import os
import subprocess
import sys

import pytest
import yaml

from cake.batch.kubernetes.archive import ARCHIVE, unpack
from cake.batch.kubernetes.plan import PodPlan
from tests.support.forge import PASSWORD, Forge
from tests.support.user import API_KEY, git

PROGRAM = """
import sys, pathlib
from cake.batch.kubernetes.pod import TaskPod
from cake.cli.launch import launch
sys.exit(launch(TaskPod(pathlib.Path(sys.argv[1])).run))
"""


@pytest.fixture
def pod(tasks, user, repo, tmp_path):
    root = tmp_path / "pod"
    for name in ("plan", "results", "work"):
        (root / name).mkdir(parents=True)
    git(user.home, "clone", "--bare", repo, "forge/project.git")

    def run(line, *flags, **secret):
        tasks.write(a=line | {"repo": f"http://{address}/project.git"})
        flags += ("--pod-image", "cake", "--secret", "keys", "--sandbox-backend", "landlock")
        printed = tasks.run("--kubernetes", "--dry-run", *flags).stdout
        (root / "plan/plan.json").write_text(
            list(yaml.safe_load_all(printed))[1]["data"]["plan.json"]
        )
        secret["GIT_CREDENTIALS"] = f"http://ada:{PASSWORD}@{address}\r\n"
        variables = {f"CAKE_SECRET_{name}": value for name, value in secret.items()}
        variables |= {"CAKE_INDEX": "0", "PATH": os.defpath, "HOME": str(root / "work/home")}
        command = [sys.executable, "-c", PROGRAM, root]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        if (root / "results" / ARCHIVE).exists():
            [task] = PodPlan.read(root / "plan").tasks
            unpack((root / "results" / ARCHIVE).read_bytes(), tasks.out, task)
        return done

    with Forge(user.home / "forge") as forge:
        address = f"127.0.0.1:{forge.server_port}"
        yield run


def test_settings_arrive_keys_stay_hidden_and_a_failed_task_is_no_failed_pod(
    pod, tasks, user, model
):
    (user.home / "rubric.md").write_text("Our own rubric.")
    (user.config / "AGENTS.md").write_text("Our own habits.")
    user.configure(
        tools={"bash": {"judge": {"rubric_file": "~/rubric.md"}}},
        limits={"max_checks": 1, "max_processes": "unlimited"},
    )
    asked, answer = [], model.answer
    model.answer = lambda body: asked.append(str(body)) or answer(body)
    look = "(env; cat ../../../home/.git-credentials) >seen 2>&1"
    done = pod({"run": look, "until": "false"}, SCRIPTED_API_KEY=API_KEY, OTHER="other-value")
    assert done.returncode == 0, done.stderr
    assert (tasks.result("a")["status"], tasks.result("a")["check"]["runs"]) == ("failed", 1)
    assert "Our own rubric." in str(asked) and "Our own habits." in str(asked)
    seen = tasks.patch("a").read_text()
    assert "Permission denied" in seen
    assert [key for key in (API_KEY, PASSWORD, "other-value") if key in seen] == []


def test_a_missing_key_ends_the_job_and_a_failed_clone_is_left_to_the_cluster(pod, tasks):
    done = pod({"run": "true"})
    assert done.returncode == 3 and "SCRIPTED_API_KEY" in done.stderr and "Secret" in done.stderr
    assert pod({"run": "true", "ref": "absent"}, SCRIPTED_API_KEY=API_KEY).returncode == 1
    assert tasks.result("a")["status"] == "error"
