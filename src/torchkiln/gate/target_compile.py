"""Checks that the image's run-time compilers, NVRTC and Triton, can compile for each of the row's `target_gpus`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torchkiln import compat
from torchkiln.gate.checks.facts import Library
from torchkiln.gate.findings import Finding, listed
from torchkiln.gate.host_faults import Needs, blame_after_training
from torchkiln.gate.inspection import Inspection
from torchkiln.gate.launcher import Launcher, load_scripts, read_report, without_markers
from torchkiln.gate.probe.credentials import scrub
from torchkiln.gate.trials import NEWER_PTXAS, NVRTC_REFUSES_CARD, PTXAS_REFUSES_CARD
from torchkiln.row import Claims
from torchkiln.runners.base import FILES_DIR, Outcome

MARKER = "GATE_TARGETS"
NVRTC_NAME = re.compile(r"libnvrtc(-[0-9a-f]{8})?\.so\.\d")  # old wheels add a hash to the name
LLVM_REFUSES_CARD = "is not a recognized processor"


@dataclass(frozen=True)
class TargetResults:
    findings: tuple[Finding, ...]
    not_run: tuple[str, ...]
    summary: str
    output: str = ""


@dataclass(frozen=True)
class _Attempt:
    compiler: str
    arch: int  # such as 89
    result: Literal["passed", "skipped", "failed", "unfinished"]
    detail: str = ""


@dataclass(frozen=True)
class _Report:
    attempts: tuple[_Attempt, ...]


def targets_to_compile_for(claims: Claims, inspection: Inspection) -> dict[int, str]:
    """Return the row's name for each target architecture, oldest first.

    A target that torch has no kernels for is left out, as `target-gpu` has reported it.
    """
    cards = sorted({compat.capability(gpu): gpu for gpu in claims.target_gpus}.items())
    return {
        major * 10 + minor: gpu
        for (major, minor), gpu in cards
        if compat.runs_on(inspection.torch_archs, (major, minor))
    }


def compile_for_targets(launcher: Launcher, claims: Claims, inspection: Inspection) -> TargetResults:
    """Compile a kernel for each target in one job, which needs no GPU."""
    targets = targets_to_compile_for(claims, inspection)
    arguments, skipped = [], {}
    if libraries := _nvrtc_libraries(inspection.libraries):
        arguments += [f"--nvrtc={path}" for path in libraries]
        if newest := _newest_nvrtc_arch(claims):
            arguments.append(f"--newest-nvrtc-arch={newest}")
    else:
        skipped["NVRTC"] = "torch opens none"
    if inspection.can_compile:
        arguments.append("--triton")
    else:
        skipped["Triton"] = "the image has no C compiler"

    script = "target_compile.py"
    outcome = launcher.run_python(f"{FILES_DIR}/{script}", *map(str, targets), *arguments, files=load_scripts(script))
    output = scrub(without_markers(outcome.output, MARKER), launcher.image.env)
    planned = [
        _Attempt(compiler, arch, "unfinished")
        for compiler in ("NVRTC", "Triton")
        if compiler not in skipped
        for arch in targets
    ]
    attempts = _attempts(planned, launcher, outcome, output)
    attempts += [_Attempt(compiler, arch, "skipped", why) for compiler, why in skipped.items() for arch in targets]

    findings = tuple(_findings(attempts, targets, output))
    if findings:
        blame_after_training(launcher, Needs(), replace(outcome, output=output))
    return TargetResults(findings, tuple(_not_run(attempts, targets)), _summary(attempts, targets), output)


def _nvrtc_libraries(libraries: Sequence[Library]) -> list[str]:
    """Return the paths of NVRTC's builtins and then of NVRTC, as torch would find them, or nothing if it opens none."""
    copies = [each for each in libraries if NVRTC_NAME.match(each.name)]
    nvrtc = min(copies, key=lambda each: each.opener.startswith("libcudnn"), default=None)
    if nvrtc is None or nvrtc.path is None:
        return []
    builtins = [each for each in libraries if each.name.startswith("libnvrtc-builtins")]
    return [*(each.path for each in builtins if each.path), nvrtc.path]


def _newest_nvrtc_arch(claims: Claims) -> int | None:
    """Return the architecture whose PTX torch compiles for any newer GPU, or None if it asks for the GPU's own.

    These limits are those of torch's `codegenOutputQuery`.
    """
    cuda = compat.numbers(claims.cuda or "")[:2]
    if cuda < (11, 0):
        return 75
    if cuda == (11, 0):
        return 80
    if cuda < (11, 8) and compat.numbers(claims.torch or "") >= (1, 13):
        return 86
    return None


def _attempts(planned: Sequence[_Attempt], launcher: Launcher, outcome: Outcome, output: str) -> list[_Attempt]:
    """Return the result of each planned attempt. If the process ended early, the one that it was on has failed."""
    report = read_report(_Report, outcome.output, MARKER) or _Report(())
    finished = [each for each in report.attempts if each.result != "unfinished"]
    attempts = [replace(each, detail=scrub(each.detail, launcher.image.env)) for each in finished]
    if left := planned[len(finished) :]:
        last_words = " ".join(output.strip().splitlines()[-2:])[-300:]
        ending = f"the process {launcher.ending(outcome)}: {last_words}".rstrip(": ")
        attempts.append(replace(left[0], result="failed", detail=ending))
        attempts += [replace(each, result="skipped", detail="the process had ended") for each in left[1:]]
    return attempts


def _findings(attempts: Sequence[_Attempt], targets: dict[int, str], output: str) -> Iterator[Finding]:
    failed = [each for each in attempts if each.result == "failed"]
    for compiler in dict.fromkeys(each.compiler for each in failed):
        own = [each for each in failed if each.compiler == compiler]
        user = "torch.compile" if compiler == "Triton" else "each operator that torch compiles at run time"
        gpus = listed(targets[each.arch] for each in own)
        seen = f"{compiler} cannot compile for {gpus}, so {user} fails there: {own[0].detail}"
        yield Finding("target-compile", "error", seen, _fix(own[0], output))


def _fix(failed: _Attempt, output: str) -> str:
    if NVRTC_REFUSES_CARD in failed.detail:
        return "Use a build of torch whose CUDA knows that GPU, and keep any other NVRTC off LD_LIBRARY_PATH."
    if failed.compiler == "NVRTC":
        return "Install torch again with its own CUDA libraries, and keep any others off LD_LIBRARY_PATH."
    if PTXAS_REFUSES_CARD in failed.detail:
        return NEWER_PTXAS
    if LLVM_REFUSES_CARD in output:
        return "This Triton is older than that GPU. Use a newer torch, with the Triton that it pins."
    return "Install the Triton that torch pins again, with its ptxas, and check any variable that starts with TRITON_."


def _not_run(attempts: Sequence[_Attempt], targets: dict[int, str]) -> Iterator[str]:
    skipped = [each for each in attempts if each.result == "skipped"]
    for compiler, why in dict.fromkeys((each.compiler, each.detail) for each in skipped):
        gpus = listed(targets[each.arch] for each in skipped if (each.compiler, each.detail) == (compiler, why))
        yield f"{compiler} for {gpus} ({why})"


def _summary(attempts: Sequence[_Attempt], targets: dict[int, str]) -> str:
    passed = [each for each in attempts if each.result == "passed"]
    parts = [
        f"{compiler} for {listed(targets[each.arch] for each in passed if each.compiler == compiler)}"
        for compiler in dict.fromkeys(each.compiler for each in passed)
    ]
    return "; ".join(parts) or "nothing was compiled"
