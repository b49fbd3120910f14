"""Inspects an image: a probe collects facts inside it, and the checks judge those facts outside."""

import io
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources

from torchkiln.errors import MachineError
from torchkiln.gate import entrypoint, probe
from torchkiln.gate.checks import configuration, hardware, imports, judge
from torchkiln.gate.checks.advice import PROGRAMS
from torchkiln.gate.checks.facts import Case, Facts, Library, Torch, runs_as_root
from torchkiln.gate.findings import Finding
from torchkiln.gate.host_faults import blame_from_output, blame_stand_in
from torchkiln.gate.launcher import Launcher, portable_bytes, read_report
from torchkiln.gate.probe.credentials import scrub
from torchkiln.oci.image import ImageConfig
from torchkiln.row import Claims
from torchkiln.runners.base import FILES_DIR, Job, Outcome, Runner
from torchkiln.runners.faults import killed_for_memory
from torchkiln.target import Target

PROBE = "probe.pyz"
PYTHONS = ("python", "python3")
# An entrypoint may be a server that ignores its arguments, so it gets this long only as a last resort.
ENTRYPOINT_SECONDS = 120


@dataclass(frozen=True)
class Contents:
    """Lists the versions of torch, CUDA and Python in an image, and the GPUs and drivers that it supports."""

    torch: str | None = None  # without its local part
    cuda: str | None = None  # "11.7", or "cpu"
    python: str | None = None
    cudnn: str | None = None
    archs: tuple[str, ...] = ()
    oldest_driver: str | None = None
    glibc: str | None = None
    nvcc: str | None = None

    @property
    def target(self) -> Target | None:
        return None if self.cuda is None else Target.parse(self.cuda)

    @property
    def summary(self) -> str:
        real = [arch for arch in self.archs if arch.startswith("sm_")]
        parts = [
            self.torch and f"torch {self.torch}",
            self.target and (self.target.description if self.target.has_cuda else "CPU build"),
            self.cudnn and f"cuDNN {self.cudnn}",
            real and " to ".join(dict.fromkeys([real[0], real[-1]])),
            self.nvcc and f"nvcc {self.nvcc}",
            not self.torch and self.glibc and f"glibc {self.glibc}",
        ]
        return ", ".join(part for part in parts if isinstance(part, str) and part) or "no torch"


@dataclass(frozen=True)
class Inspection:
    contents: Contents
    findings: tuple[Finding, ...]
    python: tuple[str, ...] = ("python",)  # the command that starts the Python that has torch
    through_entrypoint: bool = False  # that command needs the image's own entrypoint, or is changed by it
    torch_archs: tuple[str, ...] = ()  # `contents.archs` before extensions narrowed them
    libraries: tuple[Library, ...] = ()  # those that torch opens
    gpu_imports: tuple[str, ...] = ()  # modules that need a driver to import
    not_run: tuple[str, ...] = ()
    can_compile: bool = True  # a C compiler works
    listing: tuple[str, ...] = ()
    case: Case | None = None  # all that the probe saw, if the image has torch


@dataclass(frozen=True)
class _Attempt:
    """Records one way of starting the probe, and its result."""

    launcher: Launcher
    outcome: Outcome
    facts: Facts | None
    entrypoint_findings: tuple[Finding, ...] = ()

    @property
    def reach(self) -> int:
        """Return a number for how far the probe got, so that the most informative of several failures is reported."""
        if self.facts is None:
            return 0 if self.outcome.exit_code == 127 else 1
        return 2 if self.facts.torch is None else 4 if self.facts.torch.imported else 3


def inspect(runner: Runner, image: ImageConfig, claims: Claims, timeout: float) -> Inspection:
    """Inspect an image without a GPU. Its problems become findings, and a fault of the machine raises MachineError."""
    findings = list(configuration.platform(image, claims.architecture))
    if findings or claims.flavor == "manylinux":
        if not runner.is_in_place:
            findings += configuration.credentials_left_in(image, {})
        return Inspection(Contents(), _errors_first(findings))

    attempt = _find_torch(Launcher(runner, image, timeout), claims)
    facts = attempt.facts
    found = Inspection(Contents(), (), attempt.launcher.python, attempt.launcher.through_entrypoint)
    findings += attempt.entrypoint_findings
    if facts is None:
        findings.append(_probe_failed(attempt))
    elif facts.machine not in (None, claims.architecture.uname):
        findings.append(_other_machine(facts, claims))
    elif facts.torch is None:
        findings.append(_no_torch(facts, runner))
        found = replace(found, contents=Contents(python=facts.python, glibc=facts.glibc, nvcc=facts.nvcc))
    else:
        _blame_memory(facts.torch)
        case = Case(facts, facts.torch, image, claims)
        findings += judge(case)
        found = replace(
            found,
            contents=_contents(case),
            torch_archs=facts.torch.archs,
            libraries=facts.libraries,
            gpu_imports=tuple(imports.left_for_the_gpu(case)),
            not_run=_not_run(case),
            case=case,
            can_compile=not facts.c_compiler_error,
            listing=facts.listing,
        )
    findings = [each for each in findings if each.check not in runner.cannot_judge]
    errors = [each.seen for each in findings if each.level == "error" and each.check not in claims.waive]
    blame_stand_in(attempt.outcome, "\n".join(errors))
    if not runner.is_in_place:
        findings += configuration.credentials_left_in(image, _credential_files(attempt))
    return replace(found, findings=_errors_first(findings))


def _not_run(case: Case) -> tuple[str, ...]:
    left_out = [f"import {name} (it needs a network or a display)" for name in imports.left_untried(case)]
    if not case.facts.files.is_complete:
        left_out.append("reading all of the image's files (it needs a longer `timeout`)")
    return tuple(left_out)


@cache
def probe_archive() -> bytes:
    """Return the probe as a zip file that Python can run. It is uncompressed, as an image's Python may lack zlib."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), "from torchkiln_probe.collect import main\nmain()\n")
        for file in sorted(resources.files(probe).iterdir(), key=lambda file: file.name):
            if file.name.endswith(".py"):
                archive.writestr(zipfile.ZipInfo(f"torchkiln_probe/{file.name}"), portable_bytes(file))
    return buffer.getvalue()


def _find_torch(launcher: Launcher, claims: Claims) -> _Attempt:
    launchers = [launcher]
    if launcher.image.entrypoint:  # it may activate a conda environment
        launchers.append(replace(launcher, through_entrypoint=True, timeout=min(launcher.timeout, ENTRYPOINT_SECONDS)))
    attempts = []
    for each in launchers:
        for python in PYTHONS:
            attempt = _run_probe(replace(each, python=(python,)), claims)
            if attempt.facts and attempt.facts.torch and attempt.facts.torch.imported:
                if each.timeout < launcher.timeout and _ran_out_of_time(attempt.facts.torch):
                    return _run_probe(replace(attempt.launcher, timeout=launcher.timeout), claims)  # it is no server
                return _as_users_start_it(attempt, attempt.facts.executable, claims)
            attempts.append(attempt)
            if attempt.outcome.exit_code is None or (attempt.facts and attempt.facts.torch):
                break  # `python3` would be the same Python
    best = max(attempts, key=lambda attempt: attempt.reach)
    if through := next((attempt for attempt in attempts if attempt.launcher.through_entrypoint), None):
        return replace(
            best, entrypoint_findings=tuple(entrypoint.findings(launcher.image, through.outcome, PYTHONS[0]))
        )
    return best


def _ran_out_of_time(torch: Torch) -> bool:
    errors = [torch.error, *(each.error for each in torch.imports)]
    return any(error and error.startswith("it hung") for error in errors)


def _as_users_start_it(attempt: _Attempt, executable: str, claims: Claims) -> _Attempt:
    """Run the probe again behind the entrypoint, if that changes which GPUs or libraries torch finds."""
    if attempt.launcher.through_entrypoint or not attempt.launcher.image.entrypoint:
        return attempt
    outcome = entrypoint.run_briefly(attempt.launcher)
    if not entrypoint.changes_variables(attempt.launcher.image, outcome):
        return replace(attempt, entrypoint_findings=tuple(entrypoint.findings(attempt.launcher.image, outcome)))
    through = replace(attempt.launcher, through_entrypoint=True)
    attempt = _run_probe(through, claims)
    if attempt.facts and attempt.facts.torch:
        return attempt
    return _run_probe(replace(through, python=(executable,)), claims)  # it has changed PATH too


def _run_probe(launcher: Launcher, claims: Claims) -> _Attempt:
    arguments = [f"--seconds={launcher.timeout * 0.8:.1f}"]  # so that it can still say what hung
    if claims.compiler or claims.flavor == "devel":
        arguments.append("--compiler")
    if launcher.runner.is_in_place:
        arguments.append("--in-place")
    arguments += [f"--package={name}" for name in claims.packages]
    if claims.locked:
        arguments.append("--dependencies")
        arguments += [f"--with-extras={line}" for line in (*claims.locked, *claims.overrides) if "[" in line]
    arguments += [f"--command={word}" for word in (*launcher.image.entrypoint, *launcher.image.cmd)]
    arguments += [f"--volume={volume}" for volume in launcher.image.volumes]
    arguments += sorted({f"--program={program}" for program, _ in PROGRAMS.values()})
    # A cluster may name the user that it puts in place of root, which would hide that the image does not.
    env = {} if launcher.image.env.get("USER") else {"USER": ""}
    outcome = launcher.run_python(f"{FILES_DIR}/{PROBE}", *arguments, files={PROBE: probe_archive()}, env=env)
    facts = _facts(outcome)
    if facts is None:
        blame_from_output(replace(outcome, output=scrub(outcome.output, launcher.image.env)), on_gpu=False)
    return _Attempt(launcher, outcome, facts)


def _facts(outcome: Outcome) -> Facts | None:
    return read_report(Facts, outcome.output, probe.MARK) if outcome.exit_code == 0 else None


def _blame_memory(torch: Torch) -> None:
    errors = [torch.error, torch.cudnn_error, torch.numpy_error, torch.cpp_extension_error, torch.torchvision_error]
    errors += [*torch.load_errors.values(), *(each.error for each in torch.imports)]
    if any(error and error.startswith("it died of SIGKILL") for error in errors):
        raise killed_for_memory("")


def _credential_files(attempt: _Attempt) -> dict[str, str]:
    """Return the settings files that hold credentials. Root's are included, as whoever pulls an image can read them."""
    if attempt.facts is None:
        return {}
    found, launcher = dict(attempt.facts.credential_files), attempt.launcher
    if attempt.facts.uid != 0 and not runs_as_root(launcher.image):
        command = (attempt.facts.executable, f"{FILES_DIR}/{PROBE}", "--only-credentials")
        with suppress(MachineError):  # a cluster may allow no root
            job = Job(launcher.image, command, launcher.timeout, {PROBE: probe_archive()}, user="0")
            as_root = _facts(launcher.runner.run(job))
            found.update(as_root.credential_files if as_root else {})
    return found


def _probe_failed(attempt: _Attempt) -> Finding:
    outcome, launcher = attempt.outcome, attempt.launcher
    if outcome.exit_code == 127 and "shared librar" not in outcome.output:
        return Finding(
            "probe-failed",
            "error",
            "The image has no `python` or `python3` on its PATH.",
            "Put the Python that has torch first on PATH, with ENV.",
        )
    ending = "said nothing" if outcome.exit_code == 0 else launcher.ending(outcome)
    lines = [line for line in scrub(outcome.output, launcher.image.env).splitlines() if probe.MARK not in line]
    last_words = " ".join(" ".join(lines[-3:]).split())[-400:]
    return Finding(
        "probe-failed",
        "error",
        f"The probe {ending}" + (f": {last_words}" if last_words else "."),
        f"See that `{launcher.python[-1]} -c 'import torch'` works in the image, and is Python 3.7 or later.",
    )


def _other_machine(facts: Facts, claims: Claims) -> Finding:
    """Report a Python for another CPU. buildx labels an image with the requested platform even if its base lacks it."""
    seen = f"The image says that it is for {claims.platform}, but its Python is an {facts.machine} program."
    return Finding("platform", "error", seen, f"Start from a base that has {claims.platform}.")


def _no_torch(facts: Facts, runner: Runner) -> Finding:
    fix = "Install it, or put the Python that has it first on PATH, with ENV. A shell's start-up files are not read."
    if runner.is_in_place:
        fix = "Install it, or name the Python that has it with --interpreter."
    return Finding("torch-import", "error", f"{facts.executable} has no torch.", fix)


def _contents(case: Case) -> Contents:
    torch, facts = case.torch, case.facts
    has_cuda = case.target.has_cuda
    return Contents(
        torch=torch.version and torch.version.partition("+")[0],
        cuda=case.cuda if torch.version and not case.other_accelerator else None,
        python=facts.python,
        cudnn=_cudnn_version(torch.cudnn) if torch.cudnn else None,
        archs=(hardware.usable_archs(case) or torch.archs) if has_cuda else (),
        oldest_driver=hardware.oldest_usable_driver(case) if has_cuda else None,
        glibc=facts.glibc,
        nvcc=facts.nvcc,
    )


def _cudnn_version(number: int) -> str:
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1_000)  # 8500 is 8.5, and 91002 is 9.10
    return f"{major}.{rest // 100}"


def _errors_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda each: each.level))
