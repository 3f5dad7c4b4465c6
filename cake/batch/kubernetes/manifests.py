"""The objects that a batch puts in a cluster, as plain data."""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

import yaml

from cake.batch.kubernetes.plan import PodPlan
from cake.batch.tasks import BatchTask
from cake.config.settings import Settings
from cake.errors import SetupError

Json = dict[str, Any]

LABEL = "cake-batch"
INDEX = "batch.kubernetes.io/job-completion-index"
PLAN_FOLDER, RESULTS_FOLDER, WORK_FOLDER = "/plan", "/results", "/work"
SECRET_PREFIX = "CAKE_SECRET_"
"""So that a pod knows which of its variables are the Secret's."""

_USER = 10001
_READER_SECONDS = 3600
"""It ends by itself if the client never comes back."""
_REQUESTS = {"cpu": "250m", "memory": "1Gi", "ephemeral-storage": "1Gi"}
_LIMITS = {"cpu": "2", "memory": "4Gi", "ephemeral-storage": "20Gi"}


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


class Manifests:
    def __init__(self, plan: PodPlan, settings: Settings, out: Path, jobs: int) -> None:
        self.plan = plan
        self.cluster = settings.kubernetes
        self._settings, self._out, self._jobs = settings, out, jobs
        self.wants_namespaces = settings.sandbox.backend == "native"
        self.setup = _digest(
            plan.model_dump(exclude={"tasks"}),
            self.cluster.model_dump(exclude={"start_timeout_secs", "namespace"}),
        )
        """Changes with all that the pods are given, except the tasks."""
        asked = [(task.id, task.fingerprint) for task in plan.tasks]
        self.name = f"cake-{_digest(str(out), self.setup, asked)}"
        self.claim = self.cluster.claim or self.name
        self._parts = plan.parts()
        self._task_spec()  # It refuses a bad `pod`, before anything is asked of a cluster.

    def only(self, tasks: list[BatchTask]) -> "Manifests":
        plan = self.plan.model_copy(update={"tasks": tasks})
        return Manifests(plan, self._settings, self._out, self._jobs)

    def objects(self) -> list[Json]:
        """The Job comes last, so where it exists, the rest does."""
        claims = [] if self.cluster.claim else [self._claim()]
        maps = [self._config_map(n, *part) for n, part in enumerate(self._parts.items())]
        return [*claims, *maps, self._job()]

    def as_yaml(self) -> str:
        # Through JSON, or a part that is used twice would become an alias.
        objects = json.loads(json.dumps(self.objects()))
        return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, explicit_start=True)

    def task_pod(self) -> Json:
        """As the Job would make it."""
        return self._object("v1", "Pod", self.name) | {"spec": self._task_spec()}

    def reader_pod(self) -> Json:
        """Holds the whole claim open for the client. It has no Secret, and runs no task."""
        requests = _REQUESTS | self.cluster.requests
        spec = self._pod_spec(
            {
                "name": "reader",
                "command": ["sleep", str(_READER_SECONDS)],
                "resources": {"requests": requests, "limits": requests},
                "volumeMounts": [{"name": "results", "mountPath": RESULTS_FOLDER}],
            },
            [],
        )
        spec["terminationGracePeriodSeconds"] = 1
        return self._object("v1", "Pod", f"{self.name}-reader") | {"spec": spec}

    def _object(self, version: str, kind: str, name: str) -> Json:
        metadata = {"name": name, "labels": self._labels()}
        metadata |= {"namespace": self.cluster.namespace} if self.cluster.namespace else {}
        return {"apiVersion": version, "kind": kind, "metadata": metadata}

    def _labels(self) -> Json:
        return {"app.kubernetes.io/name": "cake", LABEL: self.name}

    def _claim(self) -> Json:
        spec: Json = {
            "accessModes": [self.cluster.access_mode],
            "resources": {"requests": {"storage": self.cluster.claim_size}},
        }
        if self.cluster.storage_class is not None:
            spec["storageClassName"] = self.cluster.storage_class
        return self._object("v1", "PersistentVolumeClaim", self.name) | {"spec": spec}

    def _config_map(self, number: int, file: str, data: bytes) -> Json:
        if file.endswith(".json"):
            content = {"data": {file: data.decode()}}
        else:
            content = {"binaryData": {file: base64.b64encode(data).decode()}}
        head = self._object("v1", "ConfigMap", f"{self.name}-{number}")
        return head | {"immutable": True} | content

    def _job(self) -> Json:
        count = len(self.plan.tasks)
        cannot_start = {"containerName": "task", "operator": "In", "values": [SetupError.exit_code]}
        rules = [
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
            {"action": "FailJob", "onExitCodes": cannot_start},
        ]
        spec = {
            "completionMode": "Indexed",
            "completions": count,
            "parallelism": min(self._jobs, count),
            "backoffLimitPerIndex": self.cluster.retries,
            "podFailurePolicy": {"rules": rules},
            "template": {"metadata": {"labels": self._labels()}, "spec": self._task_spec()},
        }
        return self._object("batch/v1", "Job", self.name) | {"spec": spec}

    def _task_spec(self) -> Json:
        cluster = self.cluster
        fields = {
            "CAKE_JOB": "metadata.labels['batch.kubernetes.io/controller-uid']",
            "CAKE_INDEX": f"metadata.annotations['{INDEX}']",
        }
        # The cluster expands $(NAME) in a command or a variable, so no user's text goes in one.
        container: Json = {
            "name": "task",
            "command": ["cake-pod"],
            "workingDir": WORK_FOLDER,
            "env": [
                {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
                for name, path in fields.items()
            ],
            "resources": {
                "requests": _REQUESTS | cluster.requests,
                "limits": _LIMITS | cluster.limits,
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [
                # Its own folder only, so that it can neither read nor forge another's results.
                {
                    "name": "results",
                    "mountPath": RESULTS_FOLDER,
                    "subPathExpr": "$(CAKE_JOB)/$(CAKE_INDEX)",
                },
                {"name": "plan", "mountPath": PLAN_FOLDER, "readOnly": True},
                {"name": "work", "mountPath": WORK_FOLDER},
                {"name": "tmp", "mountPath": "/tmp"},
            ],
        }
        if cluster.secret:
            container["envFrom"] = [
                {"prefix": SECRET_PREFIX, "secretRef": {"name": cluster.secret}}
            ]
        maps = [{"configMap": {"name": f"{self.name}-{n}"}} for n in range(len(self._parts))]
        volumes: list[Json] = [
            {"name": "plan", "projected": {"sources": maps}},
            {"name": "work", "emptyDir": {}},
            {"name": "tmp", "emptyDir": {}},
        ]
        spec = self._pod_spec(container, volumes)
        if self.wants_namespaces:
            spec["hostUsers"] = False
            spec["containers"][0]["securityContext"] |= {
                "procMount": "Unmasked",
                "seccompProfile": {"type": "Unconfined"},
                "appArmorProfile": {"type": "Unconfined"},
            }
        return spec

    def _pod_spec(self, container: Json, volumes: list[Json]) -> Json:
        walls = {
            "privileged": False,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        }
        results = {"name": "results", "persistentVolumeClaim": {"claimName": self.claim}}
        spec: Json = {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": _USER,
                "runAsGroup": _USER,
                "fsGroup": _USER,
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [container | {"image": self.cluster.image, "securityContext": walls}],
            "volumes": [results, *volumes],
        }
        if self.cluster.access_mode == "ReadWriteOnce":  # Only one node can mount the claim.
            together = {
                "labelSelector": {"matchLabels": {LABEL: self.name}},
                "topologyKey": "kubernetes.io/hostname",
            }
            rule = {"requiredDuringSchedulingIgnoredDuringExecution": [together]}
            spec["affinity"] = {"podAffinity": rule}
        if taken := spec.keys() & self.cluster.pod.keys():
            raise SetupError(f"cake sets {min(taken)} itself; take it out of pod in [kubernetes]")
        return spec | self.cluster.pod


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Quoted, or kubectl would read such text as "y" and "1e3" as a truth value and a number.
        is_plain = text[:1].isalpha() and text.lower() not in ("y", "n")
        style = None if is_plain else "'"
        if "\n" in text:
            style = "|"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
