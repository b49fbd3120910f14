"""Makes the runner's few calls to a cluster. docs/kubernetes.md has the Role that allows exactly these."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import urllib3
import yaml
from kubernetes import client, config

from torchkiln.errors import MachineError
from torchkiln.row import Kubernetes
from torchkiln.runners.kubernetes.job import CONTAINER, Manifest

OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
CONNECT_AND_READ_TIMEOUTS = (5, 30)
# A node that has lost a log says so in place of it, with status 200.
LOST_LOG = ("unable to retrieve container logs for ", "failed to try resolving symlinks in path ")
KUBECONFIG_HINT = "Set KUBECONFIG, or `context` under [kubernetes]. `kubectl config get-contexts` lists the contexts."


class ApiError(MachineError):
    """Reports a failed call. `status` is the HTTP status, or 0 if nothing answered."""

    def __init__(self, doing: str, status: int, said: str) -> None:
        if status == 0:
            hint = "Check the network, and the kubeconfig's server and certificate authority."
        elif status == 401:
            hint = "The cluster did not accept the kubeconfig's credentials. Log in again."
        elif status == 403 and " cannot " in said and " resource " in said:
            hint = "Check the namespace, and give this user the Role in docs/kubernetes.md."
        elif "denied" in said:
            hint = "Change the pod template to suit the cluster's policies. See docs/kubernetes.md."
        else:
            hint = ""
        super().__init__(f"Kubernetes could not {doing}: {said}", hint)
        self.status = status
        self.said = said


class Cluster:
    """Talks to one namespace. Objects are plain JSON, so a template may use fields that the client does not know."""

    def __init__(self, settings: Kubernetes) -> None:
        configuration = client.Configuration()
        default_namespace = _log_in(configuration, settings.context)
        configuration.retries = False  # the runner retries, and can be interrupted while it does
        self.namespace = settings.namespace or default_namespace
        self._host = configuration.host
        api = client.ApiClient(configuration)
        self._core, self._untyped = client.CoreV1Api(api), client.CustomObjectsApi(api)
        self._jobs = ("batch", "v1", self.namespace, "jobs")

    def create_job(self, manifest: Manifest, *, dry_run: bool = False) -> Manifest:
        options = {"field_validation": "Strict"} | ({"dry_run": "All"} if dry_run else {})
        create = self._untyped.create_namespaced_custom_object
        return self._json("create the gate's Job", create, *self._jobs, manifest, **options)

    def job(self, name: str) -> Manifest:
        return self._json("read the gate's Job", self._untyped.get_namespaced_custom_object, *self._jobs, name)

    def delete_job(self, name: str) -> None:
        # Left to its default, a Job orphans its pods.
        delete = self._untyped.delete_namespaced_custom_object
        self._call(f"delete the Job {name}", delete, *self._jobs, name, propagation_policy="Background")

    def create_files(self, manifest: Manifest) -> Manifest:
        create = self._core.create_namespaced_config_map
        return self._json("create the gate's ConfigMap", create, self.namespace, manifest)

    def pod(self, job: str) -> Manifest | None:
        selector = f"job-name={job}"
        pods = self._json(
            "find the gate's pod", self._core.list_namespaced_pod, self.namespace, label_selector=selector
        )
        return next(iter(pods["items"]), None)

    def events(self, about: str) -> list[Manifest]:
        """Return the events about an object, oldest first."""
        selector = f"involvedObject.name={about}"
        events = self._json("list events", self._core.list_namespaced_event, self.namespace, field_selector=selector)
        return sorted(events["items"], key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")

    def log(self, pod: str) -> str:
        read = self._core.read_namespaced_pod_log
        log = self._call("read the log of the gate's pod", read, pod, self.namespace, container=CONTAINER)
        text = log.decode(errors="replace")
        if text.startswith(LOST_LOG):
            raise ApiError("read the log of the gate's pod", 502, text.strip())
        return text

    def _json(self, doing: str, method: Callable[..., Any], *args: object, **options: object) -> Manifest:
        try:
            return dict(json.loads(self._call(doing, method, *args, **options)))
        except ValueError as error:
            raise ApiError(doing, 0, f"{self._host} does not answer as an API server does.") from error

    def _call(self, doing: str, method: Callable[..., Any], *args: object, **options: object) -> bytes:
        try:
            response = method(*args, **options, _preload_content=False, _request_timeout=CONNECT_AND_READ_TIMEOUTS)
            return bytes(response.data)
        except client.ApiException as error:
            try:
                said = json.loads(error.body)["message"]
            except (TypeError, ValueError, KeyError):
                said = error.reason
            raise ApiError(doing, error.status or 0, str(said)) from error
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise ApiError(doing, 0, f"no answer from {self._host} ({error})") from error


def _log_in(configuration: Any, context: str | None) -> str:
    """Finds credentials where kubectl would, and returns the namespace that goes with them."""
    # Read here because the client reads KUBECONFIG only once, when it is imported.
    paths = os.environ.get("KUBECONFIG") or "~/.kube/config"
    has_kubeconfig = any(Path(path).expanduser().is_file() for path in paths.split(os.pathsep))
    is_in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and not context and not os.environ.get("KUBECONFIG")
    if not has_kubeconfig and not is_in_pod:
        raise MachineError(f"There is no kubeconfig at {paths}.", KUBECONFIG_HINT)
    try:
        if not has_kubeconfig:
            config.load_incluster_config(configuration)
            return OWN_NAMESPACE.read_text().strip()
        merged = config.kube_config.KubeConfigMerger(paths).config
        loader = config.kube_config.KubeConfigLoader(merged, active_context=context, config_base_path=None)
        loader.load_and_set(configuration)
        return str(loader.current_context["context"].get("namespace") or "default")
    except (config.ConfigException, OSError) as error:
        raise MachineError(f"Kubernetes cannot be reached with {paths}: {error}", KUBECONFIG_HINT) from error
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):  # their text may quote a credential
        raise MachineError(f"{paths} is not a valid kubeconfig.", KUBECONFIG_HINT) from None
