"""Reads what a cluster says about a Job and its pods."""

from collections.abc import Iterator
from typing import NamedTuple

from cake.batch.kubernetes.manifests import INDEX, Json
from cake.errors import SetupError
from cake.text import one_line

_PULL_ADVICE = (
    "check --pod-image, and for a private registry set imagePullSecrets in [kubernetes] pod"
)
_WILL_NOT_PASS = {
    "InvalidImageName": _PULL_ADVICE,
    "ErrImageNeverPull": _PULL_ADVICE,
    "ImagePullBackOff": _PULL_ADVICE,
    "CreateContainerConfigError": "check that the Secret is in the Job's namespace",
}
_CLAIM_ADVICE = (
    "In [kubernetes], name a storage_class that offers ReadWriteMany or a claim of your own,"
    ' or set access_mode = "ReadWriteOnce", which keeps the pods on one node'
)


class Obstacle(NamedTuple):
    kind: str
    """One of each kind is told."""
    text: str
    is_lasting: bool = False


def indexes(job: Json, key: str) -> set[int]:
    """The Job lists them as in "0,3-5"."""
    spans = (span.split("-") for span in job["status"].get(key, "").split(",") if span)
    return {index for span in spans for index in range(int(span[0]), int(span[-1]) + 1)}


def ending(job: Json) -> Json | None:
    """The condition that says how the Job ended, if it has."""
    conditions = (each for each in job["status"].get("conditions", ()) if each["status"] == "True")
    return next((each for each in conditions if each["type"] in ("Complete", "Failed")), None)


def index_of(pod: Json) -> int | None:
    """None for the reader."""
    index = pod["metadata"].get("annotations", {}).get(INDEX)
    return None if index is None else int(index)


def phase(pod: Json) -> str:
    """A deleted pod on a lost node would be Running for good."""
    return "Deleted" if "deletionTimestamp" in pod["metadata"] else str(pod["status"]["phase"])


def _state(pod: Json, name: str) -> Json:
    states = (each["state"].get(name) for each in pod["status"].get("containerStatuses", ()))
    return next(filter(None, states), {})


def setup_fault(pods: list[Json]) -> str | None:
    """What a pod said when it found that no task can run."""
    for ended in (_state(pod, "terminated") for pod in pods):
        if ended.get("exitCode") == SetupError.exit_code:
            return str(ended.get("message", "")).strip() or None
    return None


def why_lost(pods: list[Json], index: int) -> str:
    own = [pod for pod in pods if index_of(pod) == index and phase(pod) == "Failed"]
    if not own:
        return "the cluster gave up on it, after its pods were lost or deleted"
    last = max(own, key=lambda pod: str(pod["metadata"]["creationTimestamp"]))
    ended = _state(last, "terminated")
    if ended.get("reason") == "OOMKilled":
        cause = "it ran out of memory; raise limits.memory in [kubernetes]"
    else:
        said = last["status"].get("message") or ended.get("message", "")[-300:].strip()
        cause = f"{said} (exit {ended.get('exitCode')})"
    return f"the cluster gave up on it, since its last pod failed: {one_line(cause)}"


def pod_obstacles(pod: Json) -> Iterator[Obstacle]:
    waiting, ended = _state(pod, "waiting"), _state(pod, "terminated")
    if advice := _WILL_NOT_PASS.get(waiting.get("reason", "")):
        said = one_line(waiting.get("message") or waiting["reason"], 600)
        yield Obstacle(waiting["reason"], f"a pod cannot start: {said}; {advice}", True)
    if ended.get("reason") == "StartError" and "executable file not found" in ended["message"]:
        text = "the image has no cake-pod; build it from sandbox/batch.Dockerfile"
        yield Obstacle("StartError", text, True)


def claim_obstacles(claim: Json | None, name: str) -> Iterator[Obstacle]:
    if claim is None:
        yield Obstacle("no claim", f"there is no claim {name} in this namespace", True)
    elif claim["status"]["phase"] != "Bound":
        yield Obstacle("unbound", f"the claim {name} has no volume yet. {_CLAIM_ADVICE}")


def event_obstacles(events: list[Json]) -> Iterator[Obstacle]:
    for event in events:
        if event.get("type") == "Warning" or event.get("reason") == "FailedBinding":
            reason = event.get("reason", "")
            yield Obstacle(reason, one_line(f"{reason}: {event.get('message', '')}", 600))
