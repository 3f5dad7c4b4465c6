"""Starts a batch's Job or finds it again, brings its results home, and removes it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath
from time import monotonic
from typing import ClassVar

from cake.batch.kubernetes import archive, status
from cake.batch.kubernetes.cluster import Cluster, ClusterRefusal, ClusterUnreachable
from cake.batch.kubernetes.manifests import LABEL, RESULTS_FOLDER, Json, Manifests
from cake.batch.kubernetes.status import Obstacle
from cake.batch.run import Batch
from cake.batch.tasks import BatchTask
from cake.batch.work import clear_work
from cake.core.masking.placeholders import Placeholders
from cake.errors import CakeError, SetupError
from cake.store.records import Stored
from cake.text import plural

Say = Callable[[str], None]

RECORD = ".cake-job.json"
POLL_SECONDS = 1.0
QUIET_SECONDS = 10.0
"""How long a pod may take to start before cake asks why."""
REMOVAL_SECONDS = 90


class JobRecord(Stored):
    """In the folder of results, from before the Job is made until it is removed."""

    WHEN_DAMAGED: ClassVar[str] = (
        f"delete it, and look for its Job with `kubectl get jobs -l {LABEL}`"
    )

    context: str
    namespace: str
    name: str
    uid: str | None = None
    setup: str
    claim: str
    reader: Json
    tasks: list[BatchTask]
    """By index. The cluster is never asked, since an id becomes a path."""
    signature: str = ""
    """The folder may lie in a project, and the record says what to start and what to delete."""

    def due_signature(self) -> str:
        return Placeholders().hash(b"job " + self.model_dump_json(exclude={"signature"}).encode())


class Stalled(SetupError):
    pass


async def run_on_cluster(batch: Batch, manifests: Manifests, cluster: Cluster, say: Say) -> None:
    """The caller holds the folder's lock."""
    try:
        if record := JobRecord.load(batch.out / RECORD):
            if record.signature != record.due_signature():
                raise SetupError(
                    f"{batch.out / RECORD} was not written by cake for this user and machine;"
                    f" {record.WHEN_DAMAGED}"
                )
            if (record.context, record.namespace) != (cluster.context, cluster.namespace):
                raise SetupError(
                    f"{batch.out} waits for the Job {record.name} in the namespace"
                    f" {record.namespace} of {record.context}; go back there, or delete"
                    f" {batch.out / RECORD} to forget it"
                )
            await ClusterJob(batch, record, manifests, cluster, say).resume()
        if rest := [task for task in manifests.plan.tasks if task.id not in batch.results]:
            manifests = manifests.only(rest)
            record = JobRecord(
                context=cluster.context,
                namespace=cluster.namespace,
                name=manifests.name,
                setup=manifests.setup,
                claim=manifests.claim,
                reader=manifests.reader_pod(),
                tasks=rest,
            )
            await ClusterJob(batch, record, manifests, cluster, say).start()
    finally:
        clear_work(batch.out)


class ClusterJob:
    def __init__(
        self, batch: Batch, record: JobRecord, manifests: Manifests, cluster: Cluster, say: Say
    ) -> None:
        self._batch, self._record = batch, record
        self._manifests, self._cluster = manifests, cluster
        self._say = say
        self._patience = manifests.cluster.start_timeout_secs
        self._selector = f"{LABEL}={record.name}"
        self._reader = record.reader["metadata"]["name"]
        self._asked = {task.id: task.fingerprint for task in batch.tasks}
        self._awaited = {
            index
            for index, task in enumerate(record.tasks)
            if task.id not in batch.results
            and self._asked.get(task.id, task.fingerprint) == task.fingerprint
        }
        """Also what the file has since dropped, which is paid for. Not a line that has changed."""
        self._told: set[str] = set()
        self._has_run = False
        self._replace_if_idle = False
        self._fault: str | None = None

    async def start(self) -> None:
        cluster, record = self._cluster, self._record
        await cluster.check_permissions()
        # One is there already if the user applied the output of --dry-run.
        if not (job := await cluster.get("jobs", record.name)):
            await self._check_admission()
            self._save()
            try:
                await self._remove_parts()
                for manifest in self._manifests.objects():
                    job = await cluster.create(manifest)
            except ClusterRefusal:
                await self._remove()
                raise
        assert job
        record.uid = job["metadata"]["uid"]
        self._save()
        self._say(f"cake: the Job is {record.name}, in {record.namespace} of {record.context}")
        await self._follow()
        if self._fault:
            raise SetupError(f"the Job stopped early: {self._fault}")

    async def resume(self) -> None:
        """A fault that ended the Job may be mended by now, so what it left gets a new one."""
        record = self._record
        if job := await self._cluster.get("jobs", record.name):
            record.uid = job["metadata"]["uid"]
        if not record.uid:
            await self._remove()
            return
        self._say(f"cake: going on with the Job {record.name} of an earlier run")
        self._replace_if_idle = record.setup != self._manifests.setup
        await self._follow()

    def _save(self) -> None:
        self._record.signature = self._record.due_signature()
        self._record.save(self._batch.out / RECORD)

    async def _check_admission(self) -> None:
        """The cluster would take the Job, and then refuse each of its pods."""
        try:
            await self._cluster.create(self._manifests.task_pod(), dryRun="All")
        except ClusterRefusal as error:
            if error.is_for_quota:  # Others' pods may end and make room.
                return
            if self._manifests.wants_namespaces:
                raise SetupError(
                    f"{error}\nThe native backend needs a pod that may make namespaces."
                    " --sandbox-backend landlock works without, and accepts weaker walls."
                ) from None
            raise

    async def _follow(self) -> None:
        try:
            await self._poll_to_the_end()
        except BaseException as error:
            if isinstance(error, Stalled) and not self._has_run:
                await self._remove()
                raise SetupError(f"no task has started, so the Job was removed: {error}") from None
            with suppress(CakeError, TimeoutError):
                await asyncio.wait_for(self._cluster.delete("pods", self._reader), 5)
            self._say(
                f"cake: the Job {self._record.name} stays in the cluster, and the same command"
                " fetches its results. To stop it and drop those:\n  kubectl delete"
                f" job,pod,configmap,pvc -n {self._record.namespace} -l {self._selector}"
            )
            raise
        await self._remove()

    async def _poll_to_the_end(self) -> None:
        self._moved_at = self._unhindered_at = monotonic()
        while True:
            try:
                if await self._poll():
                    return
                self._told.discard("unreachable")
            except ClusterUnreachable as error:
                self._tell(Obstacle("unreachable", str(error)))
                if monotonic() > self._moved_at + self._patience:
                    raise
            await asyncio.sleep(POLL_SECONDS)

    async def _poll(self) -> bool:
        """Whether there is nothing more to wait for."""
        cluster, record = self._cluster, self._record
        job = await cluster.get("jobs", record.name)
        pods = await cluster.find(
            "pods", labelSelector=self._selector, fieldSelector="status.phase!=Succeeded"
        )
        tasks = [pod for pod in pods if status.index_of(pod) is not None]
        running = [pod for pod in tasks if status.phase(pod) == "Running"]
        self._show(running)
        completed = status.indexes(job, "completedIndexes") if job else set()
        failed = status.indexes(job, "failedIndexes") if job else set()
        self._has_run = self._has_run or bool(running or completed or failed or not job)
        is_over = self._is_over(job, pods, bool(running))
        ready = self._awaited & (completed | failed)
        claim = await cluster.get("persistentvolumeclaims", record.claim)
        if not job and not (claim and claim["status"]["phase"] == "Bound"):
            return True
        obstacles: list[Obstacle] = []
        # At the end the reader also clears the claim.
        if ready or not job or (is_over and (completed or failed)):
            if await self._has_reader(pods, obstacles):
                await self._fetch(ready if job else await self._stored(), pods)
                return is_over
        elif is_over:
            return True
        elif len(tasks) < len(pods) and {"Pending", "Running"}.isdisjoint(map(status.phase, tasks)):
            await cluster.delete("pods", self._reader)  # It may hold the last place in a quota.
        await self._mind_obstacles(job, claim, pods, bool(running), obstacles)
        return False

    def _is_over(self, job: Json | None, pods: list[Json], is_running: bool) -> bool:
        if not job:
            self._fault = "it was deleted"
            return True
        if ending := status.ending(job):
            if ending["type"] == "Failed" and ending["reason"] != "FailedIndexes":
                self._fault = status.setup_fault(pods) or ending["message"]
            return True
        if self._replace_if_idle and is_running:
            self._replace_if_idle = False
            self._say(
                "warning: it keeps the settings that it started with. For the new ones, run"
                f" `kubectl delete job -n {self._record.namespace} {self._record.name}`"
            )
        return self._replace_if_idle

    def _show(self, running: list[Json]) -> None:
        self._batch.running.clear()
        for index in sorted(self._awaited.intersection(map(status.index_of, running))):
            self._batch.started(self._record.tasks[index])

    async def _has_reader(self, pods: list[Json], obstacles: list[Obstacle]) -> bool:
        """Starts it if need be."""
        phases = [status.phase(pod) for pod in pods if status.index_of(pod) is None]
        if phases in ([], ["Failed"]):
            await self._cluster.delete("pods", self._reader)  # It may have ended by itself.
            try:
                await self._cluster.create(self._record.reader)
            except ClusterRefusal as error:
                if error.status != 409:
                    obstacles.append(Obstacle("reader", f"results wait for a pod, and {error}"))
        return phases == ["Running"]

    @property
    def _folder(self) -> str:
        return f"{RESULTS_FOLDER}/{self._record.uid}"

    async def _stored(self) -> set[int]:
        """What the claim holds of a Job that is gone, as after a cluster's own clean-up."""
        command = ["find", self._folder, "-maxdepth", "2", "-name", archive.ARCHIVE]
        listing = await self._cluster.output(self._reader, command, archive.MAX_BYTES) or b""
        names = {PurePosixPath(path).parent.name for path in listing.decode().split()}
        return {index for index in self._awaited if str(index) in names}

    async def _fetch(self, indexes: set[int], pods: list[Json]) -> None:
        for index in sorted(indexes):
            task, out = self._record.tasks[index], self._batch.out
            path = f"{self._folder}/{index}/{archive.ARCHIVE}"
            data = await self._cluster.output(self._reader, ["cat", path], archive.MAX_BYTES)
            try:
                if data is None:
                    raise archive.BadArchive(status.why_lost(pods, index))
                result = archive.unpack(data, out, task)
            except archive.BadArchive as error:
                result = archive.unpack(archive.without_results(task, str(error)), out, task)
            self._awaited.remove(index)
            self._moved_at = monotonic()
            if task.id in self._asked:
                self._batch.finished(result)

    async def _mind_obstacles(
        self,
        job: Json | None,
        claim: Json | None,
        pods: list[Json],
        is_running: bool,
        obstacles: list[Obstacle],
    ) -> None:
        """Tells the user what holds the batch up, and gives up if nothing moves."""
        now, pending = monotonic(), [pod for pod in pods if status.phase(pod) == "Pending"]
        if is_running:
            self._moved_at = now
            self._unhindered_at = self._unhindered_at if pending else now
        obstacles += [each for pod in pods for each in status.pod_obstacles(pod)]
        is_late = now > self._moved_at + self._patience
        if is_late or now > self._unhindered_at + QUIET_SECONDS:
            self._unhindered_at = now
            obstacles += status.claim_obstacles(claim, self._record.claim)
            for each in filter(None, (job, claim, *pending[:1])):
                about = f"involvedObject.uid={each['metadata']['uid']}"
                events = await self._cluster.find("events", fieldSelector=about)
                obstacles += status.event_obstacles(events)
        if not is_running and (lasting := [each for each in obstacles if each.is_lasting]):
            raise Stalled(lasting[0].text)
        if is_late:
            raise Stalled(
                f"no pod has run for {plural(self._patience, 'second')};"
                " start_timeout_secs in [kubernetes] sets how long cake waits"
                + "".join(f"\n  - {text}" for text in {o.kind: o.text for o in obstacles}.values())
            )
        for obstacle in obstacles:
            self._tell(obstacle)

    def _tell(self, obstacle: Obstacle) -> None:
        if obstacle.kind not in self._told:
            self._told.add(obstacle.kind)
            self._say(f"cake: waiting: {obstacle.text}")

    async def _remove(self) -> None:
        await self._cluster.delete("jobs", self._record.name)
        if self._record.uid and self._has_run:
            # The volume may outlive the claim. There may be no reader.
            with suppress(ClusterUnreachable):
                await self._cluster.output(self._reader, ["rm", "-rf", self._folder], 0)
        await self._remove_parts()
        (self._batch.out / RECORD).unlink(missing_ok=True)

    async def _remove_parts(self) -> None:
        """Waits until they are gone, since the next Job may have the same name."""
        cluster, name = self._cluster, self._record.name
        await cluster.delete("pods", labelSelector=self._selector)
        await cluster.delete("configmaps", labelSelector=self._selector)
        await cluster.delete("persistentvolumeclaims", name)  # Never the user's own.
        deadline = monotonic() + REMOVAL_SECONDS
        while await cluster.get("persistentvolumeclaims", name) or await cluster.find(
            "pods", labelSelector=self._selector
        ):
            if monotonic() > deadline:
                self._say(f"warning: the cluster is still removing the parts of {name}")
                return
            await asyncio.sleep(POLL_SECONDS)
