"""Tests the compilers of a `devel` or a `manylinux` image by building a small CUDA extension or library."""

import re
from dataclasses import dataclass

from torchkiln import compat
from torchkiln.gate.findings import Finding
from torchkiln.gate.host_faults import Needs, blame_after_training
from torchkiln.gate.launcher import Launcher, load_scripts, parse_marker, without_markers
from torchkiln.gate.probe.credentials import scrub
from torchkiln.gate.probe.listing import SYSTEM_SCRIPT
from torchkiln.row import Claims
from torchkiln.runners.base import FILES_DIR, Outcome


@dataclass(frozen=True)
class Toolchain:
    findings: tuple[Finding, ...]
    summary: str
    nvcc: str | None
    glibc: str | None
    output: str
    listing: tuple[str, ...] = ()  # the system's packages, where no probe has run


def try_toolchain(launcher: Launcher, claims: Claims, needs: Needs) -> Toolchain:
    if claims.flavor == "manylinux":
        what = "library"
        outcome = launcher.run_shell(
            load_scripts("library.sh")["library.sh"], {**load_scripts("kernel.cu"), "list.sh": SYSTEM_SCRIPT.encode()}
        )
    else:
        what = "extension"
        arguments = [f"{FILES_DIR}/extension.py", *(["--run"] if launcher.gpus else [])]
        outcome = launcher.run_python(*arguments, files=load_scripts("extension.py", "binding.cpp", "kernel.cu"))

    nvcc = _version(r"release (\d+\.\d+)", parse_marker(outcome.output, "GATE_NVCC"))
    glibc = _version(r"glibc (\d+\.\d+)", parse_marker(outcome.output, "GATE_GLIBC"))
    ran_on = parse_marker(outcome.output, "GATE_RAN")
    findings = _nvcc_findings(nvcc, claims) if nvcc else []
    if outcome.exit_code == 0 and nvcc and parse_marker(outcome.output, "GATE_BUILT") and (ran_on or not launcher.gpus):
        summary = f"nvcc {nvcc} built a CUDA {what}"
        summary += f", which ran on {ran_on}" if ran_on else f", on glibc {glibc}" if glibc else ""
    else:
        blame_after_training(launcher, needs, outcome)
        findings.append(_compile_finding(launcher, outcome, what, nvcc))
        summary = f"a CUDA {what} failed"
    listing = tuple((parse_marker(outcome.output, "GATE_LISTING") or "").split())
    return Toolchain(tuple(findings), summary, nvcc, glibc, without_markers(outcome.output, "GATE_[A-Z]+"), listing)


def _version(pattern: str, text: str | None) -> str | None:
    match = re.search(pattern, text or "")
    return match[1] if match else None


def _nvcc_findings(nvcc: str, claims: Claims) -> list[Finding]:
    if claims.cuda is None or compat.numbers(nvcc) == compat.numbers(claims.cuda)[:2]:
        return []
    seen = f"nvcc is from CUDA {nvcc}, but the image should hold CUDA {claims.cuda}."
    fix = f"Start from a base with the CUDA {claims.cuda} toolkit, or put that one first on PATH and in CUDA_HOME."
    if claims.flavor == "devel" and compat.numbers(nvcc)[:1] == compat.numbers(claims.cuda)[:1]:
        return [Finding("nvcc-version", "warning", f"{seen} torch accepts that; some extensions do not.", fix)]
    return [Finding("nvcc-version", "error", seen, fix)]


def _compile_finding(launcher: Launcher, outcome: Outcome, what: str, nvcc: str | None) -> Finding:
    output = outcome.output
    if parse_marker(output, "GATE_NVCC") == "missing":
        fix = "Start from a base with the CUDA toolkit, and set PATH and CUDA_HOME to it."
        return Finding("nvcc-version", "error", "The image has no nvcc where a build would look for it.", fix)

    cause = re.search(r"^.*(\berror:|\bfatal\b|Error: |cannot find -l|undefined (reference|symbol)).*", output, re.M)
    step = "Running" if parse_marker(output, "GATE_BUILT") else "Building"
    if outcome.exit_code is None or not cause:
        seen = f"{step} a small CUDA {what} {launcher.ending(outcome)}."
    else:
        seen = f"{step} a small CUDA {what} failed: {scrub(cause[0], launcher.image.env).strip()[:300]}"

    if re.search("unsupported GNU version|greater than the maximum required version", output):
        newest = compat.max_gcc(nvcc) if nvcc else None
        fix = (
            f"Make {f'g++ {newest} or older' if newest else 'an older g++'} the default: this nvcc refuses a newer one."
        )
    elif re.search("Unsupported gpu architecture|Unknown CUDA arch", output):
        fix = "Set TORCH_CUDA_ARCH_LIST to architectures that this nvcc and this torch know."
    elif header := re.search(r"fatal error: (\S+): No such file", output):
        fix = f"Install the development package that holds {header[1]}."
    elif library := re.search(r"(\S+): cannot open shared object file", output):
        fix = f"Put the folder that holds {library[1]} on LD_LIBRARY_PATH, or in ld.so.conf."
    else:
        fix = "The image needs nvcc, a g++ that it accepts, and the toolkit's headers and libraries."
    return Finding("cuda-compile", "error", seen, fix)
