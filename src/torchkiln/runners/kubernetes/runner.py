"""Runs each command as a batch Job in a cluster. Import this only for a row that asks for it."""

import math
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

from torchkiln.errors import ConfigError, KilnError, MachineError
from torchkiln.oci.image import ImageConfig
from torchkiln.progress import Progress
from torchkiln.row import Claims, Kubernetes
from torchkiln.runners.base import Gpus, Job, NoGpu, Outcome, Runner, Setup
from torchkiln.target import AMD64

try:
    from torchkiln.runners.kubernetes import status
    from torchkiln.runners.kubernetes.api import ApiError, Cluster
    from torchkiln.runners.kubernetes.job import (
        TEMPLATE_HINT,
        Manifest,
        files_manifests,
        job_manifest,
        keep_off_gpu_nodes,
        read_template,
        replaced_user,
    )
except ModuleNotFoundError as error:
    raise MachineError(
        f'runner = "kubernetes" needs the Kubernetes client, and {sys.executable} has no module {error.name!r}.',
        "Install torchkiln again from the same checkout, wheel or git URL with its `kubernetes` extra,\n"
        "or add the client to that environment: pip install 'kubernetes>=31'",
    ) from error

T = TypeVar("T")

WAIT_VARIABLE = "TORCHKILN_KUBERNETES_WAIT"


@dataclass(frozen=True)
class Timeouts:
    """Sets how many seconds to wait for the cluster. None of this counts against a step's own timeout."""

    start: int = 3600  # for a queue and a pull
    stuck: int = 900  # for a node or for quota; an autoscaler gives a new node as long
    outage: int = 60  # for an API server that has stopped answering
    keep: int = 300  # until the cluster deletes a finished Job that nobody came back for
    quiet: int = 15  # before the user is told what a pod is waiting for

    @classmethod
    def from_environment(cls) -> "Timeouts":
        wait = os.environ.get(WAIT_VARIABLE, "").strip()
        if not wait:
            return cls()
        if not wait.isdecimal() or not 0 < int(wait) < 10**8:
            raise ConfigError(f"{WAIT_VARIABLE} is {wait!r}.", "Give it a number of seconds, such as 7200.")
        return cls(start=int(wait), stuck=int(wait))


class KubernetesRunner(Runner):
    description = "takes the gate's Jobs"

    def __init__(
        self, settings: Kubernetes, progress: Progress | None = None, timeouts: Timeouts | None = None
    ) -> None:
        self._settings = settings
        self._progress = progress or Progress()
        self._timeouts = timeouts or Timeouts.from_environment()
        self._template = read_template(settings.pod_template)
        self._closed = threading.Event()
        self._live: set[str] = set()
        self._has_answered = False
        self._gpu_nodes_are_reserved = False  # for pods that ask for a GPU

    @classmethod
    def open(cls, setup: Setup) -> "KubernetesRunner":
        runner = cls(setup.row.kubernetes, setup.progress)
        runner.check(setup.row.platform)
        return runner

    @cached_property
    def _cluster(self) -> Cluster:
        return Cluster(self._settings)

    def find_gpus(self, claims: Claims, wanted: tuple[str, ...]) -> Gpus | NoGpu:
        if self._settings.gpus == 0:
            return NoGpu("[kubernetes] has gpus = 0", "Set it to 1 or more to train on the cluster's GPUs.")
        return Gpus(count=self._settings.gpus)

    def check(self, platform: str = AMD64.platform) -> None:
        """Tries the login and both kinds of Job with a dry run, so that a mistake shows before a long build."""
        jobs = [Job(ImageConfig("dry-run", platform), ("true",), timeout=1)]
        if self._settings.gpus:
            jobs.append(replace(jobs[0], gpus=Gpus(self._settings.gpus)))
        for job in jobs:
            self._where_allowed(job, lambda job: self._create_job(_new_name(), job, dry_run=True))

    def run(self, job: Job) -> Outcome:
        return self._where_allowed(job, self._run)

    def _where_allowed(self, job: Job, start: Callable[[Job], T]) -> T:
        """Start a job, and try again off the GPU nodes if the cluster reserves those.

        A pod without a GPU first tolerates GPU nodes, because they may be all that there are.
        """
        if job.gpus or self._gpu_nodes_are_reserved:
            return start(job)
        try:
            return start(job)
        except (ApiError, status.PodRefused) as error:
            if not status.GPU_NODES_RESERVED.search(error.message):
                raise
        self._gpu_nodes_are_reserved = True
        return start(job)

    def _run(self, job: Job) -> Outcome:
        self._pause(0)
        cluster, name = self._cluster, _new_name()
        try:
            # The Job comes first, and its pod waits for the files. So a ConfigMap has an owner from the start,
            # and wherever this process is killed, the Job's own deadline and time to live remove everything.
            uid = self._create_job(name, job)["metadata"]["uid"]
            self._live.add(name)
            for manifest in files_manifests(name, job, uid):
                self._create(partial(cluster.create_files, manifest))
            outcome = self._follow(name, job)
        except KilnError:
            self._pause(0)  # close() took the Job away: that is no fault of the cluster's
            raise
        finally:
            self._delete(name)  # live or not: the Job may exist though its creation seemed to fail
        self._pause(0)
        user = replaced_user(job, self._template)
        hint = (
            f"Set `securityContext.runAsUser` in the pod template to the id of {user}, or give the image's USER as a "
            "number other than 0."
        )
        return replace(outcome, replaced_user=user, replaced_user_hint=hint)

    def close(self) -> None:
        """Delete the running Jobs, and make `run` raise KeyboardInterrupt from now on. Any thread may call this."""
        self._closed.set()
        for name in self._live.copy():
            self._delete(name)

    def _pause(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise KeyboardInterrupt

    def _create_job(self, name: str, job: Job, *, dry_run: bool = False) -> Manifest:
        deadline = self._timeouts.start + math.ceil(job.timeout) + self._timeouts.outage
        manifest = job_manifest(name, job, self._template, deadline=deadline, keep=self._timeouts.keep)
        if self._gpu_nodes_are_reserved and not job.gpus:
            keep_off_gpu_nodes(manifest)
        try:
            created = self._create(partial(self._cluster.create_job, manifest, dry_run=dry_run))
        except ApiError as error:
            is_malformed = error.status in (400, 422) and "denied" not in error.said  # policies deny with these too
            if is_malformed and self._settings.pod_template:
                message = f"The cluster does not accept the pod template {self._settings.pod_template}: {error.said}"
                raise ConfigError(message, TEMPLATE_HINT) from error
            raise
        return created or self._retry(partial(self._cluster.job, name))

    def _create(self, create: Callable[[], Manifest]) -> Manifest | None:
        """Create an object, waiting for quota if needed. Return None if an earlier try had already created it."""
        wait = _Wait(self._timeouts, self._progress)
        while True:
            try:
                return self._retry(create)
            except ApiError as error:
                if error.status == 409 and "already exists" in error.said:
                    return None
                if error.status not in (403, 409) or not status.is_transient(error.said):
                    raise
                wait.report(status.Waiting(error.said, status.REFUSED_HINT, stuck=True))
            self._pause(1)

    def _follow(self, name: str, job: Job) -> Outcome:
        wait = _Wait(self._timeouts, self._progress)
        pod_name, node, out_of_time_at, interval = "", None, math.inf, 0.1
        while True:
            pod = self._retry(partial(self._cluster.pod, name))
            state: status.Waiting | status.Running | status.Ended
            if pod:
                pod_name, node = pod["metadata"]["name"], pod.get("spec", {}).get("nodeName")
                state = status.of_pod(pod, partial(self._warnings, pod_name))
            elif pod_name:
                said = [event.get("message", "") for event in self._retry(partial(self._cluster.events, pod_name))]
                message = " ".join(["The cluster removed the gate's pod.", *said[-2:]])
                raise MachineError(message, status.DISRUPTED_HINT)
            else:
                state = status.without_pod(self._retry(partial(self._cluster.job, name)), partial(self._warnings, name))

            if isinstance(state, status.Ended):
                return Outcome(state.exit_code, state.never_started or self._log(pod_name), node)
            if isinstance(state, status.Waiting):
                wait.report(state)
            elif time.monotonic() >= out_of_time_at or (job.kill_at and job.kill_at in self._log(pod_name)):
                # A lost node looks like a hung command, but gives no log, so this raises for it.
                return Outcome(None, self._log(pod_name), node)
            else:
                out_of_time_at = min(out_of_time_at, time.monotonic() + job.timeout)
            interval = min(interval * 1.15, 2)
            self._pause(max(0, min(interval, out_of_time_at - time.monotonic())))

    def _log(self, pod: str) -> str:
        return self._retry(partial(self._cluster.log, pod))

    def _warnings(self, about: str) -> list[str]:
        events = self._retry(partial(self._cluster.events, about))
        return [event.get("message", "") for event in events if event.get("type") == "Warning"]

    def _retry(self, call: Callable[[], T]) -> T:
        """Repeat a call during a short outage. A cluster that has never answered more likely has a wrong address."""
        give_up_at = time.monotonic() + (self._timeouts.outage if self._has_answered else 2)
        while True:
            try:
                result = call()
            except ApiError as error:
                self._has_answered |= error.status != 0
                if not (error.status in (0, 429) or error.status >= 500) or time.monotonic() >= give_up_at:
                    raise
                self._pause(1)
            else:
                self._has_answered = True
                return result

    def _delete(self, name: str) -> None:
        """Delete a Job. This never raises, so that it hides neither a result nor another error."""
        try:
            self._cluster.delete_job(name)
        except ApiError as error:
            if error.status != 404 and name in self._live:
                self._progress.warn(f"{error.message}\nThe cluster will delete it after its deadline.")
        self._live.discard(name)


class _Wait:
    """Times one wait for the cluster, reports its reason, and gives up when it has lasted too long."""

    def __init__(self, timeouts: Timeouts, progress: Progress) -> None:
        self._timeouts, self._progress = timeouts, progress
        self._since = self._moved_at = time.monotonic()
        self._told = ""

    def report(self, waiting: status.Waiting) -> None:
        now = time.monotonic()
        if not waiting.stuck:
            self._moved_at = now
        if now - self._since > self._timeouts.start or now - self._moved_at > self._timeouts.stuck:
            raise MachineError(
                f"The gate's pod did not start in {now - self._since:.0f} s: {waiting.reason}",
                f"{waiting.hint} To wait longer, set {WAIT_VARIABLE} to a number of seconds.".strip(),
            )
        # A quota's refusal names another pod on every try.
        reason = waiting.reason.rpartition(" is forbidden: ")[2]
        if now - self._since >= self._timeouts.quiet and reason != self._told:
            self._told = reason
            self._progress.note(f"Waiting for the cluster: {reason}")


def _new_name() -> str:
    return f"torchkiln-{secrets.token_hex(6)}"
