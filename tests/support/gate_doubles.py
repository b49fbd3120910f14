"""What the gate's tests share: a scripted runner, a progress that remembers, and throwaway images."""

import io
import json
import uuid
from contextlib import contextmanager

from torchkiln.engine.images import read_config
from torchkiln.progress import Progress, Step
from torchkiln.runners.base import Outcome, Runner


def report(exit_code=0, **changes):
    """What train/mnist.py says after a good run on one card."""
    said = {
        "ok": True,
        "error": None,
        "message": "",
        "device_type": "cuda",
        "devices": ["NVIDIA A100"],
        "world_size": 1,
        "backend": None,
        "accuracy": 0.971,
        "seconds": 2.5,
        "torch": "2.0.0+cu117",
        "cuda": "11.7",
        "python": "3.10.15",
    }
    return Outcome(exit_code, f"epoch 1\nMNIST_REPORT {json.dumps(said | changes)}\n")


def evidence(**changes):
    """What the driver probe says where a healthy A100 has arrived."""
    said = {
        "device_files": ["/dev/nvidia0"],
        "driver": "/usr/lib/libcuda.so.550.54",
        "driver_cuda": [12, 4],
        "cards": [{"name": "NVIDIA A100", "capability": [8, 0], "free_mib": 39000}],
    }
    return Outcome(0, f"GPU_EVIDENCE {json.dumps(said | changes)}\n")


class ScriptedRunner(Runner):
    """Answers each job with the next outcome, or raises it."""

    open = find_gpus = None

    def __init__(self, *outcomes):
        self.outcomes = list(outcomes)
        self.jobs = []
        self.reserved = None

    @contextmanager
    def reserve(self, gpus):
        self.reserved = gpus
        try:
            yield
        finally:
            self.reserved = None

    def run(self, job):
        assert job.gpus == self.reserved, "a job's cards must be reserved while it runs"
        self.jobs.append(job)
        outcome = self.outcomes.pop(0)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome


class Recorder(Progress):
    def __init__(self):
        self.steps = {}  # each step's summary, or "failed"
        self.warnings = []

    @contextmanager
    def step(self, name):
        self.steps[name] = "failed"
        step = Step()
        yield step
        self.steps[name] = step.summary

    def warn(self, text):
        self.warnings.append(text)


@contextmanager
def derived(engine, base, *instructions):
    """The subject of an image that lasts for the block."""
    tag = f"gate-test:{uuid.uuid4().hex[:12]}"
    dockerfile = "\n".join([f"FROM {base}", f"LABEL test={tag}", *instructions])
    engine.client.images.build(fileobj=io.BytesIO(dockerfile.encode()), tag=tag, forcerm=True, network_mode="none")
    try:
        yield read_config(engine, tag)
    finally:
        engine.client.images.remove(tag, force=True)
