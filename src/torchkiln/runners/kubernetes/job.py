"""Completes the user's pod template into the manifests of a batch Job and its ConfigMaps."""

import base64
import copy
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from torchkiln.errors import ConfigError
from torchkiln.runners.base import FILES_DIR, Job
from torchkiln.wording import size_text

Manifest = dict[str, Any]

CONTAINER = "gate"
LABELS = {"app.kubernetes.io/managed-by": "torchkiln"}
STAND_IN_USER = 65532
CONFIGMAP_BYTES = 2**20
MOST_FILES_BYTES = 32_000_000  # for one job, as they pass through the cluster's database
GPU = "nvidia.com/gpu"
SLICE_OF_GPU = re.compile(r"nvidia\.com/(mig-.+|gpu\.shared)")
# The labels and taints that lead to GPU nodes. On GKE a compute class, a machine family or a reservation does too.
GPU_NODE_KEYS = ("nvidia.com/", "cloud.google.com/")
TEMPLATE_HINT = "A pod template is one YAML document with `metadata` and `spec`, as in a Pod. See docs/kubernetes.md."


# These models check only what this module reads. The API server checks all the rest, strictly.
class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Named(Open):
    name: str


class Mount(Open):
    mountPath: str


class Resources(Open):
    requests: dict[str, Any] = {}
    limits: dict[str, Any] = {}


class Container(Open):
    env: list[Named] = []
    resources: Resources = Resources()
    securityContext: dict[str, Any] = {}
    volumeMounts: list[Mount] = []


class Spec(Open):
    # A second container would keep the Job alive after the gate has ended.
    containers: list[Container] = Field(default=[], max_length=1)
    nodeSelector: dict[str, str] = {}
    securityContext: dict[str, Any] = {}
    tolerations: list[dict[str, Any]] = []
    volumes: list[Named] = []


class Metadata(BaseModel):
    model_config = ConfigDict(extra="forbid")
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Template(BaseModel):
    model_config = ConfigDict(extra="forbid")
    metadata: Metadata = Metadata()
    spec: Spec = Spec()


def read_template(path: Path | None) -> Manifest:
    """Read a pod template, which may be a Pod, a PodTemplate, or only their `metadata` and `spec`."""
    try:
        document = yaml.safe_load(path.read_bytes()) if path else None
    except OSError as error:
        raise ConfigError(f"The pod template {path} cannot be read: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a secret
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{where}: {error.problem}.", TEMPLATE_HINT) from error
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not YAML.", TEMPLATE_HINT) from error
    if isinstance(document, dict):
        document.pop("apiVersion", None)
        kind = document.pop("kind", "Pod")
        if kind not in ("Pod", "PodTemplate"):
            raise ConfigError(f"{path} is a {kind}, not a pod template.", TEMPLATE_HINT)
        document = document.get("template", []) if kind == "PodTemplate" else document
    if isinstance(document, dict) and isinstance(document.get("metadata"), dict):
        for key in ("name", "generateName", "namespace", "creationTimestamp"):
            document["metadata"].pop(key, None)
    try:
        return Template.model_validate({} if document is None else document).model_dump()
    except ValidationError as error:
        lines = [f"{path}: {'.'.join(map(str, e['loc'])) or 'the document'}: {e['msg']}" for e in error.errors()]
        raise ConfigError("\n".join(lines), TEMPLATE_HINT) from error


def job_manifest(name: str, job: Job, template: Manifest, *, deadline: int, keep: int) -> Manifest:
    """Return a Job that the cluster ends after `deadline` seconds, and deletes `keep` seconds after its end."""
    metadata, pod = copy.deepcopy(template["metadata"]), copy.deepcopy(template["spec"])
    metadata["labels"] |= LABELS
    container = pod["containers"][0] if pod["containers"] else Container().model_dump()
    container.pop("command", None)
    container.pop("args", None)
    container |= {"name": CONTAINER, "image": job.image.reference}
    container["args" if job.through_entrypoint else "command"] = [_as_text(word) for word in job.command]
    pod |= {"containers": [container], "restartPolicy": "Never"}
    pod.setdefault("automountServiceAccountToken", False)
    pod.setdefault("enableServiceLinks", False)
    pod.setdefault("terminationGracePeriodSeconds", 1)
    pod["nodeSelector"]["kubernetes.io/arch"] = job.image.platform.split("/")[1]  # one template serves both
    # Without a GPU too: the template's selector may name only GPU nodes, and these then have the image already.
    if not any(toleration.get("key") == GPU for toleration in pod["tolerations"]):
        pod["tolerations"].append({"key": GPU, "operator": "Exists", "effect": "NoSchedule"})
    if job.node:  # not `nodeName`, which would go round the scheduler and fail if the node's cards are taken
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [job.node]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        pod["affinity"] = (pod.get("affinity") or {}) | {"nodeAffinity": required}

    _set_resources(pod, container, job.gpus.count if job.gpus else 0)
    _set_env(container, job, has_stand_in_user=_restrict(pod, container, job))
    if job.files:
        sources = [{"configMap": {"name": each}} for each in _shares(name, job)]
        pod["volumes"].append({"name": "torchkiln-files", "projected": {"sources": sources, "defaultMode": 0o555}})
        container["volumeMounts"].append({"name": "torchkiln-files", "mountPath": FILES_DIR, "readOnly": True})
    _add_scratch(pod, container, "/dev/shm", {"medium": "Memory"})
    if container["securityContext"].get("readOnlyRootFilesystem"):  # recent torch cannot train without a /tmp
        _add_scratch(pod, container, "/tmp", {})

    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {**metadata, "name": name},  # queues read their labels from the Job
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": deadline,
            "ttlSecondsAfterFinished": keep,
            "template": {"metadata": metadata, "spec": pod},
        },
    }


def keep_off_gpu_nodes(manifest: Manifest) -> None:
    """Remove the tolerations, selectors and affinity that would lead a Job's pod to a GPU node."""
    pod = manifest["spec"]["template"]["spec"]
    pod["tolerations"] = [each for each in pod["tolerations"] if not str(each.get("key")).startswith(GPU_NODE_KEYS)]
    selector = pod["nodeSelector"]
    pod["nodeSelector"] = {key: value for key, value in selector.items() if not key.startswith(GPU_NODE_KEYS)}
    affinity = pod.get("affinity") or {}
    if any(key in str(affinity.get("nodeAffinity")) for key in GPU_NODE_KEYS):
        del affinity["nodeAffinity"]


def replaced_user(job: Job, template: Manifest) -> str | None:
    """Return the image's user, if this job's pod runs as the stand-in user instead."""
    pod = copy.deepcopy(template["spec"])
    container = pod["containers"][0] if pod["containers"] else Container().model_dump()
    user = job.image.user.partition(":")[0]
    return ("root" if user in ("", "0") else user) if _restrict(pod, container, job) else None


def files_manifests(name: str, job: Job, owner_uid: str) -> list[Manifest]:
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": owner_uid}
    return [
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": share, "labels": LABELS, "ownerReferences": [owner]},
            "immutable": True,
            "binaryData": {file: base64.b64encode(content).decode() for file, content in files.items()},
        }
        for share, files in _shares(name, job).items()
    ]


def _shares(name: str, job: Job) -> dict[str, dict[str, bytes]]:
    """Divide a job's files among ConfigMaps, and return them by the name of each ConfigMap."""
    if (size := sum(map(len, job.files.values()))) > MOST_FILES_BYTES:
        raise ConfigError(
            f"`test_files` and `test_packages` come to {size_text(size)} when packed, "
            f"and a Job on Kubernetes takes {size_text(MOST_FILES_BYTES)}.",
            "Put large packages in `packages`, and large data in a volume of the pod template.",
        )
    shares: list[dict[str, bytes]] = []
    for file, content in job.files.items():
        if not shares or sum(map(len, [content, *shares[-1].values()])) > CONFIGMAP_BYTES:
            shares.append({})
        shares[-1][file] = content
    return {f"{name}-{number}": files for number, files in enumerate(shares)}


def _as_text(value: str) -> str:
    """Escape `$`, as Kubernetes expands `$(NAME)` in commands and variables."""
    return value.replace("$", "$$")


def _add_scratch(pod: Manifest, container: Manifest, path: str, empty_dir: Manifest) -> None:
    if not any(mount["mountPath"].rstrip("/") == path for mount in container["volumeMounts"]):
        name = "torchkiln" + path.replace("/", "-")
        pod["volumes"].append({"name": name, "emptyDir": empty_dir})
        container["volumeMounts"].append({"name": name, "mountPath": path})


def _set_resources(pod: Manifest, container: Manifest, gpus: int) -> None:
    resources = container["resources"]
    requests, limits = resources["requests"], resources["limits"]
    # A ResourceQuota refuses a pod that leaves these out.
    ranks = max(gpus, 1)
    for name, request, limit in (("cpu", "500m", str(2 * ranks)), ("memory", "2Gi", f"{8 * ranks}Gi")):
        if name not in requests and name not in limits:
            requests[name], limits[name] = request, limit

    nvidia = [name for name in (*limits, *requests) if name.startswith("nvidia.com/")]
    card = next(filter(SLICE_OF_GPU.fullmatch, nvidia), GPU)
    for name in (GPU, card) if gpus else nvidia:
        requests.pop(name, None)
        limits.pop(name, None)
    if not gpus:
        resources.pop("claims", None)
        pod.pop("resourceClaims", None)
    elif not resources.get("claims"):
        limits[card] = str(gpus)


def _restrict(pod: Manifest, container: Manifest, job: Job) -> bool:
    """Make a pod meet Pod Security `restricted`, unless the template says otherwise.

    Return whether that took a stand-in for the image's user.
    """
    shared, own = pod["securityContext"], container["securityContext"]
    shared.setdefault("seccompProfile", {"type": "RuntimeDefault"})
    own.setdefault("allowPrivilegeEscalation", bool(own.get("privileged")))
    own.setdefault("capabilities", {"drop": ["ALL"]})
    if job.user is not None:
        user, _, group = job.user.partition(":")
        own["runAsUser"] = int(user)
        if group:
            own["runAsGroup"] = int(group)
    chosen = shared | own
    shared.setdefault("runAsNonRoot", chosen.get("runAsUser") != 0)
    # A node cannot tell that a named user is not root, so it refuses to start one.
    image_user = job.image.user.partition(":")[0]
    is_non_root = image_user.isdecimal() and int(image_user) != 0
    if is_non_root or "runAsUser" in chosen or chosen.get("runAsNonRoot") is False:
        return False
    own["runAsUser"] = STAND_IN_USER
    return True


def _set_env(container: Manifest, job: Job, *, has_stand_in_user: bool) -> None:
    defaults = {}
    if has_stand_in_user:  # it has no passwd entry, and tests that pass under Docker expect a name and a home
        home = job.image.env.get("HOME", "/root")
        defaults = {"USER": job.image.env.get("USER") or "torchkiln", "HOME": "/tmp" if home == "/root" else home}
    required = dict(job.env)
    if not job.gpus:  # where NVIDIA's runtime is the default, the image's own `all` would take every card unasked
        required["NVIDIA_VISIBLE_DEVICES"] = "void"

    def entries(values: dict[str, str]) -> dict[str, Manifest]:
        return {name: {"name": name, "value": _as_text(value)} for name, value in values.items()}

    from_template = {entry["name"]: entry for entry in container["env"]}
    container["env"] = list((entries(defaults) | from_template | entries(required)).values())
