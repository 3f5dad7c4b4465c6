"""What the real cluster of `.ci/kubernetes` is not made to do, against a scripted API server."""

import json
from http.server import BaseHTTPRequestHandler

import pytest

from cake.batch.kubernetes import run
from cake.batch.kubernetes.cluster import Cluster, ClusterUnreachable
from cake.batch.kubernetes.manifests import INDEX, Manifests
from cake.batch.kubernetes.plan import Planner
from cake.batch.run import Batch
from cake.batch.tasks import BatchTask
from cake.config.options import Options
from cake.errors import SetupError
from tests.support.loopback import LoopbackServer

UNPULLED = {"waiting": {"reason": "ImagePullBackOff", "message": "Back-off pulling image"}}
POD = {
    "metadata": {"uid": "p", "annotations": {INDEX: "0"}},
    "status": {"phase": "Pending", "containerStatuses": [{"state": UNPULLED}]},
}


class Handler(BaseHTTPRequestHandler):
    """It has one pod, whose image cannot be pulled, for as long as it has a Job."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server, kind = self.server, self.path.partition("?")[0].split("/own/")[-1].split("/")[0]
        if server.has_job and server.outages:
            server.outages -= 1
            return
        if kind == "jobs" and self.command != "GET":
            server.has_job = self.command == "POST"
        is_absent = self.command == "GET" and kind != "pods" and not server.has_job
        self.send_response(404 if is_absent else 200)
        self.end_headers()
        answer = {"metadata": {"uid": "u"}, "status": {"allowed": True, "phase": "Bound"}}
        self.wfile.write(json.dumps(answer | {"items": [POD] * server.has_job}).encode())

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(user, model, monkeypatch):
    monkeypatch.setattr(run, "POLL_SECONDS", 0.01)
    with LoopbackServer(Handler) as api:
        api.has_job, api.outages, api.said = False, 0, []
        kubeconfig = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "namespace": "own"}}],
            "clusters": [
                {"name": "c", "cluster": {"server": f"http://127.0.0.1:{api.server_port}"}}
            ],
            "users": [],
        }
        (user.home / "kubeconfig").write_text(json.dumps(kubeconfig))
        monkeypatch.setenv("KUBECONFIG", str(user.home / "kubeconfig"))
        yield api


async def run_batch(user, server, **keys):
    user.configure(kubernetes={"image": "cake", "secret": "keys"} | keys)
    planner, out = Planner(Options(), server.said.append), user.home / "out"
    await planner(task := BatchTask(id="a", repo="https://forge.example/a.git", task="Do it"))
    manifests = Manifests(planner.plan([task]), planner.settings, out, 1)
    cluster = Cluster(keys.get("namespace"))
    await run.run_on_cluster(Batch([task], out), manifests, cluster, server.said.append)


async def test_an_outage_is_waited_out_and_an_image_that_cannot_be_pulled_is_told(user, server):
    server.outages = 20
    with pytest.raises(SetupError, match=r"was removed: .*Back-off pulling image.*--pod-image"):
        await run_batch(user, server)
    assert sum("waiting: cannot reach the cluster" in line for line in server.said) == 1
    assert not server.has_job and not (user.home / "out" / run.RECORD).exists()


async def test_a_job_out_of_reach_is_kept_and_not_started_again_elsewhere(user, server):
    server.outages = 10**9
    with pytest.raises(ClusterUnreachable):
        await run_batch(user, server, start_timeout_secs=1)
    assert server.has_job and "stays in the cluster" in server.said[-1]
    with pytest.raises(SetupError, match=r"waits for the Job cake-.* in the namespace own"):
        await run_batch(user, server, namespace="other")


async def test_a_record_that_someone_else_wrote_is_not_obeyed(user, server):
    server.outages = 10**9
    with pytest.raises(ClusterUnreachable):
        await run_batch(user, server, start_timeout_secs=1)
    server.outages, file = 0, user.home / "out" / run.RECORD
    genuine = file.read_text()
    file.write_text(json.dumps(json.loads(genuine) | {"name": "another", "uid": None}))
    with pytest.raises(SetupError, match="was not written by cake"):
        await run_batch(user, server)
    assert server.has_job

    file.write_text(genuine)
    with pytest.raises(SetupError, match="was removed"):
        await run_batch(user, server)
    assert any("going on with the Job" in line for line in server.said)
