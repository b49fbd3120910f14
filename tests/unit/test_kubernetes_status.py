"""States that the test node does not produce, and an API server that misbehaves."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from torchkiln.errors import MachineError
from torchkiln.oci.image import ImageConfig
from torchkiln.row import Kubernetes
from torchkiln.runners.base import Job, Outcome
from torchkiln.runners.kubernetes.runner import KubernetesRunner
from torchkiln.runners.kubernetes.status import Ended, is_transient, of_pod, without_pod

JOB = Job(ImageConfig("image@sha256:0", "linux/amd64"), ("true",), 60)
KILLED = {"terminated": {"exitCode": 137, "reason": "Error"}}


def pod(state=None, **status):
    # A sidecar that a mesh has injected comes first, and never ends.
    containers = [{"name": "proxy", "state": {"running": {}}}, {"name": "gate", "state": state}] if state else []
    return {"metadata": {"name": "pod"}, "status": {"containerStatuses": containers, **status}}


def waiting(reason, message=""):
    return pod({"waiting": {"reason": reason, "message": message}})


def start_error(message):
    return pod({"terminated": {"exitCode": 128, "reason": "StartError", "message": message}})


def condition(kind, status, reason):
    return [{"type": kind, "status": status, "reason": reason}]


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (pod(KILLED, reason="Evicted", message="The node was low on resource: memory."), "low on resource"),
        (pod(KILLED, conditions=condition("DisruptionTarget", "True", "PreemptionByScheduler")), "Preemption"),
        (pod(phase="Failed", reason="UnexpectedAdmissionError", message="no healthy devices"), "no healthy devices"),
        (pod({"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}}), "ContainerStatusUnknown"),
        (pod(phase="Failed", initContainerStatuses=[{"name": "setup", "state": KILLED}]), "setup: Error"),
        (start_error("error running hook #0: nvidia-container-cli: libnvidia-ml.so.1: no such file"), "libnvidia-ml"),
        (start_error('exec: "nvidia-container-runtime": executable file not found in $PATH'), "nvidia-container"),
        (waiting("CreateContainerConfigError", 'secret "token" not found'), 'secret "token"'),
        (waiting("ErrImagePull", "401 Unauthorized"), "401 Unauthorized"),
        (waiting("ImagePullBackOff", "Back-off pulling image"), "manifest unknown"),
    ],
)
def test_what_the_cluster_did_is_never_the_images_fault(given, said):
    with pytest.raises(MachineError, match=said):
        of_pod(given, lambda: ["Failed to pull image: manifest unknown", "Error: ErrImagePull"])


@pytest.mark.parametrize(
    ("given", "code"),
    [
        (pod({"terminated": {"exitCode": 3, "reason": "Error"}}), 3),
        (start_error('unable to start container process: exec: "python": executable file not found in $PATH'), 127),
        (waiting("CreateContainerError", "container create failed: executable file `python` not found in $PATH"), 127),
        (start_error('unable to start container process: exec: "/entry.sh": permission denied'), 126),
        (start_error('chdir to cwd ("/app") set in config.json failed: not a directory'), 126),
    ],
)
def test_what_the_image_did_is_an_exit_code(given, code):
    state = of_pod(given, list)
    assert isinstance(state, Ended)
    assert state.exit_code == code


@pytest.mark.parametrize(
    ("given", "stuck"),
    [
        (waiting("ContainerCreating"), False),
        (pod(conditions=condition("PodScheduled", "False", "SchedulingGated")), False),
        (pod(conditions=condition("PodScheduled", "False", "Unschedulable")), True),
        (waiting("ErrImagePull", "dial tcp: i/o timeout"), True),
        (waiting("ErrImagePull", "unexpected status: 503 Service Unavailable"), True),
    ],
)
def test_queues_and_pulls_get_more_time_than_obstacles(given, stuck):
    assert of_pod(given, list).stuck is stuck


def test_a_job_in_a_queue_waits():
    assert not without_pod({"spec": {"suspend": True}}, list).stuck


@pytest.mark.parametrize(("asked", "expected"), [("8Gi", True), ("16384Mi", True), ("17Gi", False)])
def test_a_quota_is_waited_for_only_if_the_pod_can_ever_fit(asked, expected):
    amounts = f"requested: cpu=500m,memory={asked}, used: cpu=2,memory=12Gi, limited: cpu=2,memory=16Gi"
    assert is_transient(f'pods "p" is forbidden: exceeded quota: team, {amounts}') is expected


@pytest.mark.parametrize("text", [None, "", "[]", "users: hunter2: x", "current-context: a\ncontexts: 3", "hunter2"])
def test_a_bad_kubeconfig_is_named_but_not_quoted(tmp_path, monkeypatch, text):
    path = tmp_path / "config"
    if text is not None:
        path.write_text(text)
    monkeypatch.setenv("KUBECONFIG", str(path))
    with pytest.raises(MachineError, match=str(path)) as raised:
        KubernetesRunner(Kubernetes()).run(JOB)
    assert "hunter2" not in str(raised.value)


@pytest.fixture
def answers(tmp_path, monkeypatch):
    """The (status, body) pairs that an API server on loopback gives, in order."""
    script = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = script.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        do_GET = do_POST = do_DELETE = answer

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        kubeconfig = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
        }
        (tmp_path / "config").write_text(json.dumps(kubeconfig))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        yield script
        server.shutdown()
    assert script == []


def test_an_outage_neither_fails_the_step_nor_runs_it_twice(answers):
    answers += [
        (504, "Gateway Timeout"),
        (409, {"message": 'jobs.batch "torchkiln" already exists'}),
        (200, {"metadata": {"uid": "1"}}),
        (200, {"items": [pod({"terminated": {"exitCode": 0, "reason": "Completed"}}) | {"spec": {"nodeName": "n7"}}]}),
        (200, "unable to retrieve container logs for containerd://1"),
        (200, "done"),
        (500, "the Job's time to live will do"),
    ]
    outcome = KubernetesRunner(Kubernetes()).run(JOB)
    assert (outcome, outcome.node, outcome.replaced_user) == (Outcome(0, "done"), "n7", "root")
    assert "runAsUser` in the pod template to the id of root" in outcome.replaced_user_hint
