"""Batches on a real cluster. `.ci/kubernetes` starts one and runs these; the suite does not."""

import json
import os
import re
import signal
import subprocess
import threading
from itertools import count
from pathlib import Path

import pytest
import yaml

from tests.batch.conftest import Tasks
from tests.support.forge import PASSWORD, Forge, sshd
from tests.support.loopback import reserved_port
from tests.support.model import ScriptedModel, block
from tests.support.user import API_KEY, git
from tests.support.waiting import wait_until

NODE, IMAGE = os.environ["CAKE_TEST_NODE"], os.environ["CAKE_TEST_POD_IMAGE"]
ADMIN = os.environ["KUBECONFIG"]
HEADER = "header-token-0123456789"
LANDLOCK = ("--sandbox-backend", "landlock")
PATIENCE = 300
_numbers = count()


class OnNode:
    """Pods have a network of their own, and reach the node at its address."""

    def server_bind(self):
        self.server_address = (NODE, 0)
        super().server_bind()


class NodeModel(OnNode, ScriptedModel):
    pass


class NodeForge(OnNode, Forge):
    pass


class Namespace:
    """A restricted one with a volume, where cake has just the Role that the manual gives."""

    def __init__(self, user, folder, monkeypatch):
        self.name = f"batch-{next(_numbers)}"
        self.user, self.volume = user, folder / "volume"
        self.kubectl("create", "namespace", self.name)
        self.enforce("restricted")
        wait_until(lambda: self.names("serviceaccounts"))
        manual = (Path(__file__).parents[2] / "docs/kubernetes.md").read_text()
        self.apply(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
        account = f"--serviceaccount={self.name}:default"
        self.kubectl("create", "rolebinding", "cake", "--role=cake-batch", account)
        own = yaml.safe_load(Path(ADMIN).read_text())
        own["users"][0]["user"]["token"] = self.kubectl("create", "token", "default").strip()
        own["contexts"][0]["context"]["namespace"] = self.name
        (folder / "kubeconfig").write_text(json.dumps(own))
        monkeypatch.setenv("KUBECONFIG", str(folder / "kubeconfig"))
        self.volume.mkdir()
        self.add_volume()
        self.configure()

    def kubectl(self, *words, input=None):
        command = ["kubectl", "--kubeconfig", ADMIN, "--namespace", self.name, *words]
        done = subprocess.run(command, input=input, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def apply(self, text):
        self.kubectl("apply", "--filename", "-", input=text)

    def enforce(self, level):
        label = f"pod-security.kubernetes.io/enforce={level}"
        self.kubectl("label", "--overwrite", "namespace", self.name, label)

    def configure(self, **keys):
        usual = {"image": IMAGE, "secret": "keys", "storage_class": self.name}
        self.user.configure(kubernetes=usual | {"requests": {"cpu": "50m"}} | keys)

    def store(self, **entries):
        head = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}}
        self.apply(json.dumps(head | {"stringData": entries}))

    def add_volume(self):
        """With no provisioner here, each claim needs one."""
        anywhere = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}
        spec = {
            "storageClassName": self.name,
            "capacity": {"storage": "10Gi"},
            "accessModes": ["ReadWriteMany", "ReadWriteOnce"],
            "local": {"path": str(self.volume)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [anywhere]}},
        }
        head = {"apiVersion": "v1", "kind": "PersistentVolume"}
        name = f"volume-{next(_numbers)}"
        self.apply(json.dumps(head | {"metadata": {"name": name}, "spec": spec}))

    def names(self, kinds, *selection):
        return self.kubectl("get", kinds, "--output=name", *selection).split()

    def wait_for_job(self):
        self.kubectl("wait", "job", "--all", "--for=condition=Complete", f"--timeout={PATIENCE}s")

    def assert_empty(self):
        assert self.names("jobs,pods,configmaps,pvc", "--selector=cake-batch") == []
        assert [path for path in self.volume.rglob("*") if path.is_file()] == []


@pytest.fixture
def model(user):
    with NodeModel() as scripted:
        scripted.url = f"http://{NODE}:{scripted.server_port}/v1"
        user.use_model(scripted, provider_headers={"x-token": HEADER})
        yield scripted


@pytest.fixture
def tasks(user, model, repo):
    return Tasks(user, model)


@pytest.fixture
def url(user, repo):
    """A repository behind a login, which the user's own git knows."""
    git(user.home, "clone", "--bare", repo, "forge/project.git")
    with NodeForge(user.home / "forge") as forge:
        address = f"{NODE}:{forge.server_port}"
        (user.home / ".git-credentials").write_text(f"http://ada:{PASSWORD}@{address}\n")
        git(user.home, "config", "--global", "credential.helper", "store")
        yield f"http://{address}/project.git"


@pytest.fixture
def space(user, url, tmp_path, monkeypatch):
    namespace = Namespace(user, tmp_path, monkeypatch)
    namespace.store(
        SCRIPTED_API_KEY=API_KEY,
        MODEL_SCRIPTED_X_TOKEN=HEADER,
        GIT_CREDENTIALS=(user.home / ".git-credentials").read_text(),
    )
    yield namespace
    print(namespace.kubectl("get", "pods,events"))
    namespace.kubectl("delete", "jobs,pods", "--all", "--wait=false")


def hold_back(tasks, word):
    """Keeps the model from answering the task with `word`, until the second event is set."""
    reached, released = threading.Event(), threading.Event()

    def wait(text):
        if word in text:
            reached.set()
            released.wait(PATIENCE * 2)

    tasks.before_agent = wait
    return reached, released


def assert_no_key(*texts):
    assert [key for key in (API_KEY, HEADER, PASSWORD) for text in texts if key in text] == []


def test_a_lost_pod_and_a_killed_client_give_the_patches_of_a_local_run(tasks, url, space):
    lines = {
        "text": {"run": "echo '$(CAKE_INDEX) $HOME é' >>README.md && git commit -qam More"},
        "slow": {"run": "head -c 3000000 /dev/zero | tr '\\0' '\\377' >slow; chmod +x slow"},
        "red": {"run": "rm README.md", "until": "false"},
    }
    tasks.write(**{name: line | {"repo": url} for name, line in lines.items()})
    flags = (*LANDLOCK, "--jobs", 2, "--set", "limits.max_checks=1")
    tasks.run(*flags, expect=1)
    local = tasks.out.rename(tasks.out.with_name("local"))
    tasks.begun.clear()

    reached, released = hold_back(tasks, "slow")
    client = tasks.start("--kubernetes", *flags)
    wait_until(lambda: client.poll() is not None or tasks.patch("text").exists(), PATIENCE)
    assert client.poll() is None, client.communicate()
    assert reached.wait(PATIENCE)
    client.kill()
    [job] = space.names("jobs")
    [lost] = space.names("pods", "--selector=batch.kubernetes.io/job-completion-index=1")
    space.kubectl("delete", lost)
    released.set()
    space.wait_for_job()
    logs = space.kubectl("logs", "--selector=cake-batch", "--tail=-1")
    assert "slow passed" in logs
    assert_no_key(logs, space.kubectl("get", "jobs,pods,configmaps,events", "--output=yaml"))

    done = tasks.run("--kubernetes", *flags, expect=1)
    assert f"going on with the Job {job.partition('/')[2]}" in done.stderr
    assert [tasks.result(name)["status"] for name in lines] == ["passed", "passed", "failed"]
    for name in lines:
        assert tasks.patch(name).read_bytes() == (local / name / "change.patch").read_bytes() != b""
    assert [tasks.begun.count(line["run"]) for line in lines.values()] == [1, 2, 1]
    assert sorted(os.listdir(tasks.out)) == sorted(os.listdir(local))
    space.assert_empty()
    assert "nothing to do" in tasks.run("--kubernetes", *flags, expect=1).stderr


LOOK = (
    "id -u; env; cat /proc/[0-9]*/environ /work/home/.git-credentials /plan/* "
    "/work/home/.config/cake/settings.toml; touch /results/forged /work/out/forged; true"
)
# Into the patch, where nothing is masked.
SEEN = f"({LOOK}) 2>&1 | tr '\\0' '\\n' >seen"


def assert_walls_held(tasks):
    seen = tasks.patch("look").read_text()
    assert "+10001\n" in seen and "/results/forged" in seen and '"tasks"' not in seen
    assert_no_key(*(file.read_text() for file in (tasks.out / "look").iterdir()))


def test_refused_namespaces_are_told_and_landlock_keeps_the_walls(tasks, url, space, model):
    model.judge = lambda asked: block() if "README" in asked["command"] else '{"verdict":"allow"}'
    tasks.write(look={"run": SEEN, "repo": url}, judged={"run": "rm README.md", "repo": url})
    native = tasks.run("--kubernetes", "--sandbox-backend", "native", expect=3).stderr
    assert "PodSecurity" in native and "--sandbox-backend landlock" in native
    refused = tasks.run("--kubernetes", "--jobs", 1, expect=3).stderr
    print(refused)
    assert "Kubernetes cluster" in refused and "--sandbox-backend landlock" in refused
    assert tasks.begun == []
    space.assert_empty()

    space.add_volume()
    tasks.run("--kubernetes", *LANDLOCK, expect=1)
    assert_walls_held(tasks)
    assert "judge block" in tasks.result("judged")["error"]
    assert "rm README.md" in tasks.begun and tasks.patch("judged").read_text() == ""


def test_the_full_sandbox_runs_where_a_pod_may_make_namespaces(tasks, space, user, tmp_path):
    """It also clones over SSH, from a server that only the node's own network reaches."""
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nesting"}
    space.apply(json.dumps(runtime | {"metadata": {"name": "nesting"}}))
    space.enforce("privileged")
    pod = {"runtimeClassName": "nesting", "hostNetwork": True}
    space.configure(pod=pod, access_mode="ReadWriteOnce")
    with reserved_port() as port, sshd(tmp_path / "ssh", port):
        space.store(
            SCRIPTED_API_KEY=API_KEY,
            MODEL_SCRIPTED_X_TOKEN=HEADER,
            SSH_PRIVATE_KEY=(tmp_path / "ssh/id").read_text().strip(),
            SSH_KNOWN_HOSTS=(tmp_path / "ssh/known").read_text(),
        )
        url = f"ssh://root@127.0.0.1:{port}{user.home}/forge/project.git"
        tasks.write(look={"run": SEEN, "repo": url})
        tasks.run("--kubernetes")
    assert_walls_held(tasks)
    assert '"native"' in (tasks.out / "look/transcript.jsonl").read_text()
    space.assert_empty()


def test_a_large_dry_run_is_applied_interrupted_and_fetched_after_its_job_is_gone(
    tasks, url, space
):
    padded = f"touch a\n{os.urandom(700_000).hex()}"
    tasks.write(a={"run": "touch a", "repo": url}, b={"run": padded, "repo": url, "ref": "absent"})
    space.configure(retries=0)
    flags = ("--kubernetes", *LANDLOCK)
    reached, released = hold_back(tasks, "touch a")
    space.apply(tasks.run(*flags, "--dry-run").stdout)
    assert len(space.names("configmaps", "--selector=cake-batch")) > 1
    client = tasks.start(*flags)
    wait_until(lambda: client.poll() is not None or tasks.patch("b").exists(), PATIENCE)
    client.send_signal(signal.SIGINT)
    assert "stays in the cluster" in client.communicate()[1] and client.returncode == 130
    assert "absent" in tasks.result("b")["error"]
    assert reached.wait(PATIENCE)
    released.set()
    space.kubectl("wait", "job", "--all", "--for=condition=Failed", f"--timeout={PATIENCE}s")
    space.kubectl("delete", "jobs", "--all")
    tasks.run(*flags, expect=1)
    assert tasks.result("a")["status"] == "passed" and tasks.begun == ["touch a"]
    space.assert_empty()


def test_a_quota_of_one_pod_and_a_claim_of_ones_own_are_enough(tasks, url, space):
    space.kubectl("create", "quota", "one", "--hard=pods=1")
    spec = {"accessModes": ["ReadWriteMany"], "storageClassName": space.name}
    spec["resources"] = {"requests": {"storage": "1Gi"}}
    head = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "own"}}
    space.apply(json.dumps(head | {"spec": spec}))
    space.configure(claim="own")
    tasks.write(a={"run": "touch a", "repo": url}, b={"run": "touch b", "repo": url})
    tasks.run("--kubernetes", *LANDLOCK)
    space.assert_empty()
    assert space.names("pvc") == ["persistentvolumeclaim/own"]


def test_a_task_whose_pods_keep_dying_is_an_error_with_the_reason(tasks, url, space):
    small = {"memory": "24Mi"}
    space.configure(retries=0, limits=small, requests=small | {"cpu": "50m"})
    tasks.write(a={"run": "true", "repo": url})
    tasks.run("--kubernetes", *LANDLOCK, expect=1)
    assert re.search("out of memory|exit 137", tasks.result("a")["error"])
    space.assert_empty()


@pytest.mark.parametrize(
    ("keys", "change", "words"),
    [
        ({"secret": "absent"}, "", 'secret "absent" not found'),
        ({"image": "NO IMAGE"}, "", "check --pod-image"),  # Not a name, so no pull is tried.
        ({"image": IMAGE.replace("/cake:", "/pause:")}, "", "has no cake-pod"),
        ({"storage_class": "absent", "start_timeout_secs": 3}, "", "has no volume yet"),
        ({"start_timeout_secs": 5}, "create quota none --hard=pods=0", "exceeded quota"),
        ({"pod": {"hostNetwork": True}}, "", "PodSecurity"),
        ({"pod": {"nodeSelecter": {}}}, "", "nodeSelecter"),
        ({"namespace": "default"}, "", "you may not create jobs"),
        ({}, "create secret generic other", "MODEL_SCRIPTED_X_TOKEN"),
    ],
)
def test_what_keeps_a_job_from_starting_is_told(tasks, url, space, keys, change, words):
    space.configure(**keys, **({"secret": "other"} if "other" in change else {}))
    if change:
        space.kubectl(*change.split())
    tasks.write(a={"run": "true", "repo": url})
    told = tasks.run("--kubernetes", *LANDLOCK, expect=3).stderr
    print(told)
    assert words in told.split(" to do, ")[1]
    space.assert_empty()
