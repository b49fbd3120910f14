"""What the gate asks of NVRTC and Triton for `target_gpus`. The real ones run in tests/full/test_gpu_packages.py."""

import json
import sys

import pytest

from support.gate_doubles import Recorder, report
from support.project import Project
from torchkiln.errors import MachineError
from torchkiln.gate.checks.facts import Library
from torchkiln.gate.inspection import Contents, Inspection
from torchkiln.gate.launcher import Launcher
from torchkiln.gate.target_compile import compile_for_targets
from torchkiln.row import Claims
from torchkiln.runners.base import Outcome
from torchkiln.runners.in_place import InPlaceRunner

LIBRARIES = (
    Library("libnvrtc.so.12", "libcudnn_engines_runtime_compiled.so.9", "/other/libnvrtc.so.12"),
    Library("libnvrtc.so.11.2", "libcaffe2_nvrtc.so", "/lib/libnvrtc.so.11.2"),
    Library("libnvrtc-builtins.so.11.7", "libnvrtc.so.11.2", "/lib/libnvrtc-builtins.so.11.7"),
)
NVRTC_REFUSES = "RuntimeError: nvrtc: error: invalid value for --gpu-architecture (-arch)"
PTXAS_REFUSES = "ptxas fatal : Value 'sm_89' is not defined for option 'gpu-name'"
LLVM_ABORTS = (
    "'sm_120' is not a recognized processor for this target (ignoring processor)\n"
    "LLVM ERROR: Cannot select: intrinsic %llvm.nvvm.shfl.sync.bfly.i32\n"
)


def said(*attempts, exit_code=0, then=""):
    fields = [dict(zip(("compiler", "arch", "result", "detail"), each, strict=False)) for each in attempts]
    return Outcome(exit_code, f"GATE_TARGETS {json.dumps({'attempts': fields})}\n{then}")


BOTH_PASS = said(("NVRTC", 89, "passed"), ("Triton", 89, "passed"))


@pytest.fixture
def gate(trial):
    trial.finds(libraries=LIBRARIES)
    return trial


def test_it_runs_without_a_gpu_even_in_a_gate_that_does_not_train(gate):
    assert gate(BOTH_PASS, found=None, target_gpus=("L4",)).passed
    assert gate.progress.steps["targets"] == "NVRTC for L4; Triton for L4"
    assert gate(BOTH_PASS, report(), target_gpus=("L4",)).passed
    job = gate.runner.jobs[0]
    assert job.gpus is None
    assert job.command[2:5] == ("89", "--nvrtc=/lib/libnvrtc-builtins.so.11.7", "--nvrtc=/lib/libnvrtc.so.11.2")


@pytest.mark.parametrize("targets", [(), ("H100",)])
def test_it_starts_no_job_without_a_target_that_torch_runs_on(gate, targets):
    assert gate(found=None, target_gpus=targets).passed and "targets" not in gate.progress.steps


@pytest.mark.parametrize(
    ("cuda", "torch", "newest"),
    [("10.2", "1.9.0", ["75"]), ("11.3", "1.12.1", []), ("11.7", "1.13.0", ["86"]), ("11.8", "2.0.0", [])],
)
def test_nvrtc_is_asked_for_ptx_only_where_torch_would_ask_for_it(gate, cuda, torch, newest):
    gate(BOTH_PASS, found=None, target_gpus=("L4",), cuda=cuda, torch=torch)
    assert [word.partition("=")[2] for word in gate.runner.jobs[0].command if "--newest" in word] == newest


@pytest.mark.parametrize(
    ("outcome", "seen", "fix"),
    [
        (said(("NVRTC", 89, "failed", NVRTC_REFUSES), ("Triton", 89, "passed")), "NVRTC cannot", "whose CUDA knows"),
        (said(("NVRTC", 89, "passed"), ("Triton", 89, "failed", PTXAS_REFUSES)), "gpu-name", "TRITON_PTXAS_PATH"),
        (
            said(("NVRTC", 89, "passed"), ("Triton", 89, "unfinished"), exit_code=134, then=LLVM_ABORTS),
            "LLVM ERROR",
            "newer torch",
        ),
        (Outcome(0, ""), "NVRTC cannot", "Install torch again"),
    ],
)
def test_a_compiler_that_fails_or_crashes_is_a_finding_that_can_be_waived(gate, outcome, seen, fix):
    verdict = gate(outcome, found=None, target_gpus=("L4",))
    [finding] = verdict.findings
    assert not verdict.passed and (finding.check, finding.level) == ("target-compile", "error")
    assert "for L4" in finding.seen and seen in finding.seen and fix in finding.fix
    assert gate(outcome, found=None, target_gpus=("L4",), waive=("target-compile",)).passed


def test_a_compiler_that_was_killed_for_memory_is_the_machines_fault(gate):
    with pytest.raises(MachineError, match="out of memory"):
        gate(said(("NVRTC", 89, "unfinished"), exit_code=137), found=None, target_gpus=("L4",))


def test_triton_is_not_judged_in_an_image_without_a_c_compiler(gate):
    gate.finds(can_compile=False)
    verdict = gate(said(("NVRTC", 89, "passed")), found=None, target_gpus=("L4",))
    assert verdict.passed and "Triton for L4 (the image has no C compiler)" in verdict.not_run
    assert "--triton" not in gate.runner.jobs[0].command


@pytest.mark.parametrize(
    ("source", "why"),
    [("raise ImportError", "Triton cannot be imported here"), ("jit = id", "does not know how to name a GPU")],
)
def test_a_triton_that_the_script_cannot_drive_is_not_judged(tmp_path, monkeypatch, source, why):
    Project(tmp_path).write("triton/__init__.py", source)
    Project(tmp_path).write("triton/language.py", "")
    subject = InPlaceRunner.open_image(sys.executable, Recorder())
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    inspection = Inspection(Contents(), (), torch_archs=("sm_60", "sm_70"))
    claims = Claims(cuda="11.7", target_gpus=("T4", "P100"))
    results = compile_for_targets(Launcher(subject.runner, subject.image, 60), claims, inspection)
    assert results.findings == ()
    assert results.not_run[0] == "Triton for P100 (torch.compile needs sm_70 or later)"
    assert results.not_run[1].startswith("Triton for T4") and why in results.not_run[1]
    assert results.not_run[2] == "NVRTC for P100 and T4 (torch opens none)"
