"""Requests to the cluster of the user's current context, with its errors in cake's terms."""

import asyncio
import json
import os
import time
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

import yaml
from kubernetes import client, config, stream

from cake.batch.kubernetes.manifests import Json
from cake.core.concurrency import in_daemon_thread
from cake.errors import CakeError, SetupError
from cake.text import one_line

Result = TypeVar("Result")

REQUEST_SECONDS = 60
TRANSFER_SECONDS = 1800
PERMISSIONS = {
    "jobs": ("create", "get", "delete"),
    "pods": ("create", "list", "delete", "deletecollection"),
    "pods/exec": ("create", "get"),
    "configmaps": ("create", "deletecollection"),
    "persistentvolumeclaims": ("create", "get", "delete"),
    "events": ("list",),
}
_OWN_NAMESPACE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_STDOUT, _STATUS = 1, 3


class ClusterUnreachable(CakeError):
    """It may work a moment later."""


class ClusterRefusal(SetupError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the cluster refuses: {one_line(message, 1000)}")
        self.status = status
        self.is_for_quota = "exceeded quota" in message


class Cluster:
    def __init__(self, namespace: str | None) -> None:
        self._configuration = client.Configuration()
        try:
            self.context, usual = self._load_context()
        except Exception as error:
            detail = "it is not YAML" if isinstance(error, yaml.YAMLError) else str(error)
            raise SetupError(
                f"found no usable kubeconfig in {self._file} ({one_line(detail, 300)});"
                " set KUBECONFIG, or choose a context with `kubectl config use-context`"
            ) from None
        self.namespace = namespace or usual
        self._api = client.ApiClient(self._configuration)

    @property
    def _file(self) -> str:
        return os.environ.get("KUBECONFIG") or "~/.kube/config"

    def _load_context(self) -> tuple[str, str]:
        """Its name and its namespace. In a pod with no kubeconfig, they are that pod's."""
        has_file = os.environ.get("KUBECONFIG") or os.path.exists(os.path.expanduser(self._file))
        if not has_file and os.path.exists(_OWN_NAMESPACE):
            config.load_incluster_config(self._configuration)
            with open(_OWN_NAMESPACE) as file:
                return "in-cluster", file.read().strip()
        config.load_kube_config(self._file, client_configuration=self._configuration)
        current = config.list_kube_config_contexts(self._file)[1]
        return current["name"], current["context"].get("namespace") or "default"

    async def check_permissions(self) -> None:
        """Now, and not when the tasks are paid for and their results cannot be fetched."""
        lacking = []
        for kind, verbs in PERMISSIONS.items():
            resource, _, part = kind.partition("/")
            asked = {"namespace": self.namespace, "resource": resource, "subresource": part}
            asked["group"] = "batch" if kind == "jobs" else ""
            for verb in verbs:
                body = {"spec": {"resourceAttributes": asked | {"verb": verb}}}
                path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
                if not (await self._request("POST", path, body))["status"]["allowed"]:
                    lacking.append(f"{verb} {kind}")
        if lacking:
            raise SetupError(
                f"in the namespace {self.namespace} of {self.context}, you may not"
                f" {', '.join(lacking)}; ask for that, or choose another with --namespace"
            )

    async def create(self, manifest: Json, **query: str) -> Json:
        path = self._path(f"{manifest['kind'].lower()}s")
        return await self._request("POST", path, manifest, fieldValidation="Strict", **query)

    async def get(self, kind: str, name: str) -> Json | None:
        return await self._if_present("GET", f"{self._path(kind)}/{name}")

    async def find(self, kind: str, **query: str) -> list[Json]:
        return list((await self._request("GET", self._path(kind), None, **query))["items"])

    async def delete(self, kind: str, name: str = "", **query: str) -> None:
        path = f"{self._path(kind)}/{name}".rstrip("/")
        await self._if_present("DELETE", path, propagationPolicy="Background", **query)

    async def output(self, pod: str, command: list[str], limit: int) -> bytes | None:
        """What `command` prints in `pod`, or its start once past `limit`. None if it fails."""

        def run() -> bytes | None:
            # With a client of its own, since `stream` alters the one that it is given.
            api = client.CoreV1Api(client.ApiClient(self._configuration))
            asked = {"command": command, "stdout": True, "binary": True, "_preload_content": False}
            asked["container"] = "reader"
            call = api.connect_get_namespaced_pod_exec
            with closing(stream.stream(call, pod, self.namespace, **asked)) as channels:
                data, heard = bytearray(), time.monotonic()
                while channels.is_open():
                    if piece := channels.read_channel(_STDOUT, timeout=1):
                        data += piece
                        heard = time.monotonic()
                    if len(data) > limit:
                        return bytes(data)
                    if time.monotonic() > heard + REQUEST_SECONDS:
                        raise TimeoutError
                status = json.loads(channels.read_channel(_STATUS))
            causes = status.get("details", {}).get("causes", ())
            if {"reason": "ExitCode", "message": "1"} in causes:
                return None
            if status["status"] != "Success":  # Such as a reader that was killed midway.
                raise ConnectionError(status.get("message"))
            return bytes(data)

        return await self._in_thread(run, TRANSFER_SECONDS)

    def _path(self, kind: str) -> str:
        group = "apis/batch/v1" if kind == "jobs" else "api/v1"
        return f"/{group}/namespaces/{self.namespace}/{kind}"

    async def _if_present(self, method: str, path: str, **query: str) -> Json | None:
        try:
            return await self._request(method, path, None, **query)
        except ClusterRefusal as error:
            if error.status != 404:
                raise
            return None

    async def _request(
        self, method: str, path: str, body: Json | None = None, **query: str
    ) -> Json:
        """As plain JSON, since the library's classes drop the fields that are newer than they."""

        def send() -> tuple[int, Json]:
            request = self._api.param_serialize(
                method,
                path,
                query_params=list(query.items()),
                header_params={"Accept": "application/json", "Content-Type": "application/json"},
                body=body,
                auth_settings=["BearerToken"],
            )
            response = self._api.call_api(*request, _request_timeout=REQUEST_SECONDS)
            return response.status, dict(json.loads(response.read()))

        status, answer = await self._in_thread(send, REQUEST_SECONDS)
        message = str(answer.get("message", status))
        if status == 401:
            raise SetupError(f"the cluster of {self.context} refuses your login; log in again")
        if status == 429 or status >= 500:
            raise ClusterUnreachable(
                f"the cluster of {self.context} fails: {one_line(message, 300)}"
            )
        if status >= 300:
            raise ClusterRefusal(status, message)
        return answer

    async def _in_thread(self, function: Callable[[], Result], seconds: float) -> Result:
        """In one that nothing waits for, since the library opens a websocket with no time limit."""
        try:
            return await asyncio.wait_for(in_daemon_thread(function), seconds)
        except Exception as error:  # The library lets those of urllib3, ssl and websocket through.
            cause = str(getattr(error, "reason", None) or error) or "no answer in time"
            raise ClusterUnreachable(
                f"cannot reach the cluster of {self.context}: {one_line(cause, 300)}"
            ) from None
