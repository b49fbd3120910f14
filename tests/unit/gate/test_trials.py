"""What the gate makes of the trials' report. The script itself runs in the integration tests."""

import json
from contextlib import nullcontext
from dataclasses import replace

import pytest

from support.gate_doubles import ScriptedRunner, evidence
from torchkiln.errors import MachineError
from torchkiln.gate.inspection import Contents, Inspection
from torchkiln.gate.launcher import Launcher
from torchkiln.gate.trials import Trial, run_trials
from torchkiln.oci.image import ImageConfig
from torchkiln.row import Claims
from torchkiln.runners.base import Gpus, Outcome

ARCHS = ("sm_70", "sm_80", "sm_86")
INSPECTION = Inspection(Contents(archs=ARCHS), (), torch_archs=ARCHS)
CARD = Gpus()


def said(*done, to_do=(), exit_code=None, device="cuda", card=(8, 0), **seen):
    trials = [dict(zip(("name", "result", "detail"), each, strict=False)) for each in done]
    report = {"device": device, "capability": card, "done": trials, "to_do": to_do}
    code = int(any(each[1] == "failed" for each in done)) if exit_code is None else exit_code
    return Outcome(code, f"{evidence(**seen).output}\nGATE_TRIALS {json.dumps(report)}\nlast words\n")


def tried(outcome, gpus=CARD, inspection=INSPECTION, **claims):
    runner = ScriptedRunner(outcome)
    with runner.reserve(gpus) if gpus else nullcontext():
        launcher = Launcher(runner, ImageConfig("id", "linux/amd64"), 9, gpus=gpus)
        return run_trials(launcher, Claims(**{"cuda": "11.7", **claims}), inspection), runner.jobs[0]


def levels(outcome, **claims):
    return [(each.check, each.level) for each in tried(outcome, **claims)[0].findings]


def test_on_a_gpu_nothing_is_left_out_and_what_needs_a_driver_is_imported():
    outcome = said(("cuFFT", "passed"), ("cuBLAS bfloat16", "skipped", "it needs sm_80 or later"))
    found, job = tried(outcome, inspection=replace(INSPECTION, gpu_imports=("cupy",)))
    assert found.trials == (Trial("cuFFT", "passed"), Trial("cuBLAS bfloat16", "skipped", "it needs sm_80 or later"))
    assert (found.findings, found.output.strip()) == ((), "last words")
    assert job.command[-2:] == ("--import=cupy", "--device=cuda") and "--quick" not in job.command


def test_a_cpu_leaves_out_what_is_slow_and_an_image_without_a_compiler_what_needs_one():
    _, job = tried(said(device="cpu", card=None), gpus=None, inspection=replace(INSPECTION, can_compile=False))
    assert job.command[-3:] == ("--no-compiler", "--device=cpu", "--quick")


@pytest.mark.parametrize(
    ("name", "check"), [("cuSOLVER", "gpu-trial"), ("torch.compile", "torch-compile"), ("import cupy", "import-broken")]
)
def test_a_failure_is_a_finding_with_the_trials_name(name, check):
    [finding] = tried(said(("cuFFT", "passed"), (name, "failed", "its numbers differ")))[0].findings
    assert (finding.check, finding.level) == (check, "error")
    assert name in finding.seen and "its numbers differ" in finding.seen


@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        (
            said(("cuDNN", "passed"), to_do=["cuFFT", "NVRTC"], exit_code=139),
            "cuFFT failed: the process ended with exit",
        ),
        (said(to_do=["cuFFT"], exit_code=0), "cuFFT failed"),
        (replace(said(to_do=["cuFFT"]), exit_code=None), "cuFFT failed: the process did not finish"),
        (said(("cuFFT", "passed"), exit_code=134), "exit code 134: last words"),
        (said(("cuFFT", "passed"), device="cpu"), "no report from the device"),
        (Outcome(0, evidence().output), "no report from the device"),
    ],
)
def test_a_script_that_falls_short_never_passes(outcome, words):
    [finding] = tried(outcome)[0].findings
    assert finding.level == "error" and words in finding.seen


def test_a_card_that_this_cuda_predates_is_only_a_warning_unless_the_row_targets_it():
    refused = ("cuFFT", "failed", "RuntimeError: cuFFT error: CUFFT_INTERNAL_ERROR")
    assert levels(said(refused, card=(8, 9))) == [("gpu-trial", "warning")]
    assert levels(said(refused, card=(8, 9)), target_gpus=("L4",)) == [("gpu-trial", "error")]
    assert levels(said(refused, card=(8, 6))) == [("gpu-trial", "error")]
    assert levels(said(("cuFFT", "failed", "its numbers differ"), card=(8, 9))) == [("gpu-trial", "error")]


REFUSALS = [
    ("cuFFT", "RuntimeError: cuFFT error: CUFFT_INTERNAL_ERROR"),
    ("NVRTC", "RuntimeError: nvrtc: error: invalid value for --gpu-architecture (-arch)"),
    ("cuSOLVER", "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`"),
    ("cuSPARSE", "RuntimeError: CUDA error: operation not supported when calling `cusparseCreate(handle)`"),
]


@pytest.mark.parametrize(("name", "error"), REFUSALS)
@pytest.mark.parametrize(
    ("cuda", "card", "level"),
    [
        ("11.7", (8, 9), "warning"),
        ("11.8", (8, 9), "error"),
        ("13.2", (8, 9), "error"),
        ("11.7", (6, 1), "error"),
        ("12.8", (12, 1), "warning"),
        ("12.9", (12, 1), "error"),
    ],
)
def test_a_refusal_is_excused_only_before_the_first_cuda_that_knows_the_card(name, error, cuda, card, level):
    assert levels(said((name, "failed", error), card=card), cuda=cuda) == [("gpu-trial", level)]


def test_an_assembler_that_is_older_than_torchs_cuda_is_named_as_the_cause():
    refused = ("torch.compile", "failed", "ptxas fatal : Value 'sm_121a' is not defined for option 'gpu-name'")
    [finding] = tried(said(refused, card=(12, 1)), cuda="13.0")[0].findings
    assert finding.level == "error" and "TRITON_PTXAS_PATH" in finding.fix


def test_what_the_host_lacks_is_not_held_against_the_image():
    failure = ("torch.compile", "failed", "/usr/bin/ld: cannot find -lcuda")
    assert levels(said(failure)) == [("torch-compile", "error")]
    with pytest.raises(MachineError, match=r"libcuda\.so\.1 only"):
        tried(said(failure, lacks_link=True))


def test_a_package_that_misses_the_gpu_gets_its_own_advice():
    found, job = tried(said(("cupy", "failed", "libnvrtc.so.12: cannot open shared object file")), cuda="13.2")
    [finding] = found.findings
    assert (finding.check, finding.level) == ("gpu-trial", "error") and "cupy-cuda13x" in finding.fix
    assert "package_trials.py" in job.files


def test_a_pass_with_a_caveat_is_a_warning():
    assert levels(said(("cupy", "passed", "it works only after `import torch`"))) == [("gpu-trial", "warning")]
