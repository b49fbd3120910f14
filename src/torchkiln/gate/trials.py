"""Runs inside/trials.py in the image, which tries each CUDA library that MNIST does not use, and judges its report."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torchkiln import compat
from torchkiln.gate.findings import Finding, Level
from torchkiln.gate.host_faults import Needs, blame_after_training
from torchkiln.gate.inspection import Inspection
from torchkiln.gate.launcher import Launcher, load_scripts, read_report, without_markers
from torchkiln.gate.probe.credentials import scrub
from torchkiln.row import Claims
from torchkiln.runners.base import FILES_DIR, Outcome

NVRTC_REFUSES_CARD = "invalid value for --gpu-architecture"
PTXAS_REFUSES_CARD = "not defined for option 'gpu-name'"
# Kernels run on later cards of their generation, but these libraries and compilers refuse a card that they do not know.
UNKNOWN_CARD = re.compile(
    "CUFFT_INTERNAL_ERROR"
    "|CU(SOLVER|SPARSE)_STATUS_(INTERNAL_ERROR|EXECUTION_FAILED|ARCH_MISMATCH|NOT_SUPPORTED)"
    "|when calling `cusparseCreate"
    f"|{NVRTC_REFUSES_CARD}|{PTXAS_REFUSES_CARD}"
)
NEWER_PTXAS = "Set TRITON_PTXAS_PATH to the ptxas of a CUDA that knows the card, or use a newer torch."
PACKAGE_FIXES = {
    "onnxruntime": (
        "Install only onnxruntime-gpu, in a build for CUDA {major} and this cuDNN, with each library that it loads."
    ),
    "cupy": "Install only cupy-cuda{major}x, with the CUDA libraries and headers that it loads.",
    "jax": 'Install "jax[cuda{major}]" in a release that accepts the CUDA libraries that torch pins.',
}


@dataclass(frozen=True)
class Trial:
    name: str
    result: Literal["passed", "skipped", "failed"]
    detail: str = ""  # why it was skipped, how it failed, or a caveat to its pass


@dataclass(frozen=True)
class Tried:
    trials: tuple[Trial, ...]
    findings: tuple[Finding, ...]
    output: str


@dataclass(frozen=True)
class _Report:
    """The script prints a report before each trial, so the last report names the trial that crashed."""

    device: str
    capability: tuple[int, int] | None
    done: tuple[Trial, ...]
    to_do: tuple[str, ...]


def run_trials(launcher: Launcher, claims: Claims, inspection: Inspection) -> Tried:
    outcome = _launch(launcher, inspection)
    report = read_report(_Report, outcome.output, "GATE_TRIALS")
    trials = _trials(launcher, outcome, report)
    failed = [each for each in trials if each.result == "failed"]
    if failed:
        blame_after_training(launcher, Needs(claims.cuda, inspection.contents.archs), outcome)
    card = report.capability if report else None
    findings = tuple(_finding(each, claims, _is_untargeted_newer_card(card, claims)) for each in failed)
    findings += tuple(_caveat(each) for each in trials if each.result == "passed" and each.detail)
    return Tried(trials, findings, without_markers(outcome.output, "(GATE_TRIALS|GPU_EVIDENCE)"))


def summary_of(trials: Sequence[Trial], *, on_gpu: bool) -> str:
    results = [each.result for each in trials]
    counts = [f"{results.count(result)} {result}" for result in ("passed", "failed", "skipped") if result in results]
    return ", ".join(counts) + (" on the GPU" if on_gpu else " on the CPU")


def _launch(launcher: Launcher, inspection: Inspection) -> Outcome:
    arguments = [f"{FILES_DIR}/trials.py", *(f"--import={module}" for module in inspection.gpu_imports)]
    files = load_scripts("trials.py", "package_trials.py")
    if not inspection.can_compile:
        arguments.append("--no-compiler")
    if launcher.gpus:
        return launcher.run_python(
            f"{FILES_DIR}/driver_probe.py", *arguments, "--device=cuda", files=files | load_scripts("driver_probe.py")
        )
    return launcher.run_python(*arguments, "--device=cpu", "--quick", files=files)


def _trials(launcher: Launcher, outcome: Outcome, report: _Report | None) -> tuple[Trial, ...]:
    """Return the reported trials, plus a failed one if the script crashed, hung or printed no report."""
    last_words = " ".join(without_markers(outcome.output, "(GATE_TRIALS|GPU_EVIDENCE)").strip().splitlines()[-2:])
    ending = f"the process {launcher.ending(outcome)}: {last_words[-300:]}".rstrip(": ")
    if report is None or report.device != ("cuda" if launcher.gpus else "cpu"):
        trials = [Trial("start", "failed", f"{ending}, with no report from the device")]
    else:
        trials = list(report.done)
        if report.to_do:
            trials.append(Trial(report.to_do[0], "failed", ending))
            trials += [Trial(name, "skipped", f"{report.to_do[0]} ended the process") for name in report.to_do[1:]]
        elif outcome.exit_code != 0 and not any(each.result == "failed" for each in trials):
            trials.append(Trial("exit", "failed", ending))
    return tuple(Trial(each.name, each.result, scrub(each.detail, launcher.image.env)) for each in trials)


def _is_untargeted_newer_card(card: tuple[int, int] | None, claims: Claims) -> bool:
    """Return whether the card came out after the image's CUDA, and the row does not promise to work on it."""
    if card is None or card in map(compat.capability, claims.target_gpus):
        return False
    return compat.predates(claims.cuda or "", card)


def _finding(failed: Trial, claims: Claims, is_newer_card: bool) -> Finding:
    seen = f"The trial of {failed.name} failed: {failed.detail}"
    level: Level = "error"
    if is_newer_card and UNKNOWN_CARD.search(failed.detail):
        level = "warning"
        fix = f"CUDA {claims.cuda} is older than this card. If the image must work on it, use a newer CUDA."
    elif failed.name.startswith("import "):
        fix = "Install a build of that package for this torch and CUDA."
        return Finding("import-broken", level, f"`{failed.name}` fails on the GPU too: {failed.detail}", fix)
    elif failed.name in PACKAGE_FIXES:
        fix = PACKAGE_FIXES[failed.name].format(major=(claims.cuda or "").partition(".")[0])
    elif PTXAS_REFUSES_CARD in failed.detail:
        fix = NEWER_PTXAS
    elif failed.name in ("torch.compile", "Triton operator"):
        fix = "The image needs the Triton that torch pins, gcc and Python's headers."
    elif failed.name == "NCCL":
        fix = "Install the NCCL that torch pins, and keep any other off LD_LIBRARY_PATH."
    else:
        fix = "Install torch again with its own CUDA libraries, and keep any others off LD_LIBRARY_PATH."
    if failed.name == "torch.compile":
        return Finding("torch-compile", level, seen, fix)
    return Finding("gpu-trial", level, seen, fix)


def _caveat(passed: Trial) -> Finding:
    fix = f"Put the folders of the CUDA libraries on LD_LIBRARY_PATH, or import torch before {passed.name}."
    return Finding("gpu-trial", "warning", f"The trial of {passed.name} passed, but {passed.detail}", fix)
