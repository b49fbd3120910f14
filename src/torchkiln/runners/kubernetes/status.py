"""Interprets the status of a Job and its pod: still waiting, a result of the command, or a fault of the cluster.

Only a command that ran to its own end, or that the image lacks, says anything about the image.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from kubernetes.utils import parse_quantity

from torchkiln.errors import MachineError
from torchkiln.runners.base import IMAGE_CANNOT_START, OutOfResources
from torchkiln.runners.kubernetes.job import CONTAINER, Manifest

# The warnings among an object's events, oldest first. A function, because most polls need none.
Warnings = Callable[[], list[str]]

PULL_HINT = "The nodes must reach the staging registry. If it needs a login, add imagePullSecrets to the pod template."
ROOM_HINT = "Check `gpus`, and the pod template's selectors, tolerations and resources."
REFUSED_HINT = "Change the pod template to suit the namespace's quota and policies, or use another namespace."
DISRUPTED_HINT = "This says nothing about the image: run again. A priorityClassName in the pod template may help."
MEMORY_HINT = "Raise resources.limits.memory in the pod template."

PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "RegistryUnavailable")
CREATE_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
PASSING_TROUBLE = re.compile(
    r"timeout|timed out|deadline exceeded|context canceled|\bEOF\b|connection reset|too ?many ?requests|QPS"
    r"|\b50[0234] [A-Z]|status unknown for quota|cannot be fulfilled on resourcequotas|name is reserved"
    r"|RegistryUnavailable",
    re.IGNORECASE,
)
# A policy's words for a pod that heads for GPU nodes and asks for no GPU. GKE Autopilot's are the first.
GPU_NODES_RESERVED = re.compile(r"autogke-gpu-limitation|toleration|gke-accelerator", re.IGNORECASE)
# As runc and crun word them.
NO_COMMAND = re.compile(r'executable file .*not found|exec: ".*no such file or directory')
NODES_OWN_PROGRAM = re.compile(r"nvidia-container|nvidia-ctk|running .*hook|\"(runc|crun)\"")
NOT_EXECUTABLE = re.compile(r'exec: ".*(permission denied|is a directory)|exec format error')


class PodRefused(MachineError):
    """Reports that the cluster accepted a Job, and will never accept its pod."""


@dataclass(frozen=True)
class Waiting:
    reason: str
    hint: str = ""
    stuck: bool = False  # something is in the way, as opposed to a queue or a pull that takes its time


@dataclass(frozen=True)
class Running:
    pass


@dataclass(frozen=True)
class Ended:
    exit_code: int
    never_started: str = ""  # the runtime's message, in which case there is no log


def is_transient(refusal: str) -> bool:
    """Return whether a refused request can succeed later, as when others have used up a quota that is large enough."""
    quota = re.search(r"exceeded quota: .*requested: (\S+), used: \S+, limited: (\S+)", refusal)
    if not quota:
        return bool(PASSING_TROUBLE.search(refusal))
    requested, limited = (dict(re.findall(r"([^,=]+)=([^,]+)", amounts)) for amounts in quota.groups())
    return all(parse_quantity(requested.get(name, 0)) <= parse_quantity(limit) for name, limit in limited.items())


def without_pod(job: Manifest, warnings: Warnings) -> Waiting:
    if failed := _condition(job, "Failed") or _condition(job, "FailureTarget"):
        raise MachineError(f"The cluster ended the gate's Job: {_said(failed)}", DISRUPTED_HINT)
    if job["spec"].get("suspend"):
        return Waiting("the Job is suspended, as it is while a queue holds it", "Check the queue's capacity.")
    refusal = "".join(warnings()[-1:])
    if not refusal:
        return Waiting("the Job has no pod yet")
    if is_transient(refusal):
        return Waiting(refusal, REFUSED_HINT, stuck=True)
    raise PodRefused(f"The cluster refused the gate's pod: {refusal}", REFUSED_HINT)


def of_pod(pod: Manifest, warnings: Warnings) -> Waiting | Running | Ended:
    status = pod.get("status", {})
    state: Manifest = next((c["state"] for c in status.get("containerStatuses", []) if c["name"] == CONTAINER), {})
    # Before the exit code: a command that the cluster killed has one too.
    if why := _disruption(pod):
        raise MachineError(f"The cluster stopped the gate's pod: {why}", DISRUPTED_HINT)
    if "terminated" in state:
        return _ending(state["terminated"])
    if "running" in state:
        return Running()
    helpers = status.get("initContainerStatuses", [])
    if status.get("phase") == "Failed":
        ends = [f"{c['name']}: {_said(c['state']['terminated'])}" for c in helpers if "terminated" in c["state"]]
        raise MachineError(f"The gate's pod failed before its command started. {'; '.join(ends)}".strip())
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        return Waiting(_said(unscheduled), ROOM_HINT, stuck=unscheduled.get("reason") != "SchedulingGated")
    helpers_waiting = [c["state"].get("waiting", {}) for c in helpers]
    troubled = [w for w in helpers_waiting if w.get("reason") in PULL_FAILURES + CREATE_FAILURES]
    if troubled:
        return _before_start(troubled[0], warnings)
    waiting = state.get("waiting", {})
    if waiting.get("reason") in CREATE_FAILURES and (lacking := _lacks_command(waiting)):
        return lacking
    return _before_start(waiting, warnings)


def _before_start(waiting: Manifest, warnings: Warnings) -> Waiting:
    reason, said = waiting.get("reason"), _said(waiting)
    if reason in PULL_FAILURES:
        if reason == "ImagePullBackOff":  # older nodes give the cause only as an event
            said = next((text for text in reversed(warnings()) if "Failed to pull" in text), said)
        if is_transient(said):
            return Waiting(said, PULL_HINT, stuck=True)
        raise MachineError(f"The cluster cannot pull the image: {said}", PULL_HINT)
    if reason in CREATE_FAILURES:
        if is_transient(said):
            return Waiting(said, stuck=True)
        raise MachineError(f"The cluster cannot start the gate's container: {said}", "Check the pod template.")
    # An event outlives its cause, so it may explain a long wait but never cuts one short.
    return Waiting(" ".join([f"the pod is starting ({said or 'Pending'}).", *warnings()[-1:]]).rstrip("."))


def _ending(ended: Manifest) -> Ended:
    reason = ended.get("reason")
    if reason == "OOMKilled":
        raise OutOfResources("The gate's pod ran out of memory: OOMKilled.", MEMORY_HINT)
    if reason in (None, "Error", "Completed"):
        return Ended(ended["exitCode"])
    if lacking := _lacks_command(ended):
        return lacking
    raise MachineError(f"The node could not run the gate's container: {_said(ended)}")


def _lacks_command(state: Manifest) -> Ended | None:
    message = state.get("message", "")
    if NODES_OWN_PROGRAM.search(message) and 'container process: exec: "' not in message:
        return None
    if NO_COMMAND.search(message):
        return Ended(127, message)
    return Ended(126, message) if NOT_EXECUTABLE.search(message) or IMAGE_CANNOT_START.search(message) else None


def _disruption(pod: Manifest) -> str:
    if pod.get("status", {}).get("reason"):  # Evicted, NodeLost, UnexpectedAdmissionError, ...
        return _said(pod["status"])
    if target := _condition(pod, "DisruptionTarget"):
        return _said(target)
    return "it was deleted" if pod["metadata"].get("deletionTimestamp") else ""


def _condition(resource: Manifest, kind: str, value: str = "True") -> Manifest | None:
    conditions = resource.get("status", {}).get("conditions", [])
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, value)), None)


def _said(state: Manifest) -> str:
    return ": ".join(filter(None, [state.get("reason"), state.get("message")]))
