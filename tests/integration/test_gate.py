"""The gate in the real torch image, on the CPU."""

import json
import re
from dataclasses import replace

import pytest

from support.gate_doubles import Recorder, derived
from torchkiln.engine.images import read_config
from torchkiln.errors import MachineError
from torchkiln.gate.gate import run_gate
from torchkiln.gate.host_faults import Needs
from torchkiln.gate.launcher import Launcher, load_scripts, parse_marker
from torchkiln.gate.training import torchrun_arguments, train, training_files
from torchkiln.row import Claims
from torchkiln.runners.base import FILES_DIR, Gpus, NoGpu
from torchkiln.runners.docker.runner import DockerRunner

ROW = Claims(cuda="11.7", torch="2.0.0", python="3.10")


class Hollow(DockerRunner):
    """Accepts a request for a GPU and passes none on, so that no second engine needs a copy of torch."""

    def run(self, job):
        return super().run(replace(job, gpus=None))


def test_it_trains_as_any_user_and_then_runs_the_users_tests(engine, torch_image):
    claims = Claims(tests=("python -c 'import torch'", "echo on the way; false\ntrue"), gpu_tests=("nvidia-smi",))
    progress, asked = Recorder(), []
    with derived(engine, torch_image, "USER 4321", "ENV WORLD_SIZE=4") as image:
        verdict = run_gate(
            DockerRunner(engine),
            image,
            claims,
            device=lambda completed: asked.append(completed) or NoGpu("There is none."),
            timeout=300,
            progress=progress,
        )
    assert asked == [replace(claims, cuda="11.7", torch="2.0.0")]
    assert verdict.training.accuracy >= 0.95 and verdict.training.device == "CPU" and not verdict.on_gpu
    assert ["not tested on a GPU" in warning for warning in progress.warnings] == [True]
    assert not verdict.passed and "exit code 1: echo on the way" in verdict.failure
    assert verdict.output == "on the way\n"
    skipped = ["cuBLAS half", "Triton operator", "torch.compile"]
    assert [each.name for each in verdict.trials if each.result != "passed"] == skipped and len(verdict.trials) == 13
    assert [entry.partition(" (")[0] for entry in verdict.not_run] == [
        *skipped,
        "the image's own command",
        "gpu_test: nvidia-smi",
    ]


def test_each_trial_notices_wrong_numbers_and_torch_compile_works_for_any_user(engine, torch_image):
    """The first pass plays a device that garbles what it is given, and draws from another distribution."""
    program = f"""
import runpy, torch
trials = runpy.run_path("{FILES_DIR}/trials.py")
options = type("Options", (), dict(modules=[], quick=True))
real_to, real_randn = torch.Tensor.to, torch.randn
torch.Tensor.to = lambda self, where: self.flip(list(range(self.dim()))) if where == "cpu" else real_to(self, where)
torch.randn = lambda *shape, device=None: real_randn(*shape) * (1.5 if device else 1)
for name, trial in trials["all_trials"](options).items():
    print("OFF", name, "=", *trials["attempt"](trial, "cpu"))
torch.Tensor.to, torch.randn = real_to, real_randn
trials["main"]()
"""
    with derived(engine, torch_image, "USER 12345") as image:
        output = (
            Launcher(DockerRunner(engine), image, 300)
            .run_python("-c", program, "--device=cpu", files=load_scripts("trials.py"))
            .output
        )
    off = re.findall(r"OFF .* = (\w+) (.*)", output)
    assert [result for result, detail in off if "differ from the CPU's" in detail] == ["failed"] * 10, output
    assert json.loads(parse_marker(output, "GATE_TRIALS"))["done"][-1] == {
        "name": "torch.compile",
        "result": "passed",
        "detail": "",
    }


def test_a_gpu_that_never_arrives_is_the_machines_fault(engine, torch_image):
    launcher = Launcher(Hollow(engine), read_config(engine, torch_image), 300, gpus=Gpus())
    with pytest.raises(MachineError, match="no device arrived") as raised:
        train(launcher, ROW, Needs())
    assert "torch cannot use CUDA" in raised.value.output


def test_the_launcher_joins_two_ranks_without_a_network(engine, torch_image):
    launcher = Launcher(DockerRunner(engine), read_config(engine, torch_image), 300)
    script = (f"{FILES_DIR}/mnist.py", "--json", "--no-cuda", "--epochs=1", "--backend=gloo")
    outcome = launcher.run_python(*torchrun_arguments(2), *script, files=training_files())
    assert outcome.exit_code == 0, outcome.output
    assert json.loads(parse_marker(outcome.output, "MNIST_REPORT"))["devices"] == ["CPU", "CPU"]
