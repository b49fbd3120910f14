"""Checks that the installed packages are complete, and compatible with torch and with each other."""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln import compat
from torchkiln.compat import numbers
from torchkiln.compat.torch_extra import requirements_on_linux, unmet_floor
from torchkiln.gate.checks.facts import Case
from torchkiln.gate.findings import Finding, Level, listed

_TRITONS = ("triton", "pytorch-triton")  # PyTorch's index has called it both
# An image may drop these with the programs that they serve.
_PLUG_IN = re.compile("ffmpeg|sox|video|decoder")


def torch_too_old(case: Case) -> Iterator[Finding]:
    if not case.torch.version:
        return
    # Most state the floor for a helper that nothing may use. transformers acts on it, whoever brought it in.
    for package in sorted({*case.facts.asked_for, "transformers"}):
        declared = case.facts.requirements.get(package, ())
        floor = unmet_floor(declared, case.torch.version, case.facts.python, case.claims.architecture)
        if floor:
            torch = case.torch.version.partition("+")[0]
            wanted = f"{package}[{floor[0]}]{compat.working_releases(torch).get(package, '')}"
            yield Finding(
                "torch-too-old",
                "error",
                f"{package} {case.facts.packages.get(package)} needs {floor[1]}, as its `{floor[0]}` extra says, "
                f"so it fails with torch {case.torch.version} or turns its torch support off.",
                f'Run `pip install "{wanted}" torch=={torch}` to get an older one, '
                "or for a row `torchkiln lock --upgrade`.",
            )


def missing_dependencies(case: Case) -> Iterator[Finding]:
    """Follow the requirements of what the lock was made for, and report each that is not installed."""
    roots = _applying(case, case.claims.locked)
    overridden = {_name(each) for each in map(Requirement, case.claims.overrides)}
    # An entry of `source_packages` may replace the requirements of its source.
    opaque = {each.name for each in case.facts.compiled}.difference(map(_name, roots))
    needed = [(_name(each), extra) for each in roots for extra in ("", *each.extras)]
    users: dict[str, str] = {}
    for user, extra in needed:  # grows with each dependency
        for wanted in _applying(case, case.facts.dependencies.get(user, ()) if user not in opaque else (), extra):
            name, rules = _name(wanted), [wanted]
            if name in overridden:
                rules = [rule for rule in _applying(case, case.claims.overrides) if _name(rule) == name]
            if rules and name not in case.facts.packages:
                users.setdefault(name, user)
            parts = {(name, extra) for rule in rules for extra in ("", *rule.extras)}
            needed += sorted(parts.difference(needed))
    if users:
        yield Finding(
            "dependency-missing",
            "error",
            f"The image lacks {listed(f'{name}, which {user} needs' for name, user in users.items())}.",
            "Run `torchkiln lock --upgrade`, or add it to `packages`. If a step of your own removes it on purpose, "
            "name it in `leave_out`.",
        )


def _applying(case: Case, lines: Iterable[str], extra: str = "") -> list[Requirement]:
    return requirements_on_linux(lines, case.facts.python, extra, case.claims.architecture)


def _name(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def source_versions(case: Case) -> Iterator[Finding]:
    """Report a source package whose version another package rejects.

    A lock cannot check this, because some sources reveal their version only when they are built.
    """
    for compiled in case.facts.compiled:
        installed = case.version_of(compiled.name)
        for user, line in compiled.required_by:
            for wanted in requirements_on_linux([line], case.facts.python, architecture=case.claims.architecture):
                if installed is not None and not wanted.specifier.contains(installed, prereleases=True):
                    yield Finding(
                        "source-version",
                        "error",
                        f"{user} needs {compiled.name}{wanted.specifier}, and the compiled one is {installed}.",
                        f"Name another release of it in `source_packages`, or another {user} in `packages`.",
                    )


def triton(case: Case) -> Iterator[Finding]:
    required = case.requirements_of("torch")
    pin = next((each for each in required if each.name.replace("_", "-") in _TRITONS), None)
    if pin is None:
        return
    installed = case.version_of(pin.name) or next(filter(None, map(case.version_of, _TRITONS)), None)
    wanted = f"{pin.name}{pin.specifier}"
    fix = f'Run `pip install "{wanted}"` after all other installs.'
    if installed is None:
        level: Level = "error" if case.claims.compiler else "warning"
        yield Finding("triton-mismatch", level, "There is no Triton, so torch.compile fails on a GPU.", fix)
        return
    pinned = [numbers(each.version) for each in pin.specifier]
    if pin.specifier.contains(installed, prereleases=True) or installed.release in pinned:
        return
    seen = f"torch {case.torch.version} needs {wanted} for torch.compile on a GPU, and the image has {installed}."
    is_another_patch = any(installed.release[:2] == each[:2] for each in pinned)
    yield Finding("triton-mismatch", "warning" if is_another_patch else "error", seen, fix)


def lost_libraries(case: Case) -> dict[str, dict[str, str]]:
    """Return each package's missing or damaged shared libraries, leaving out optional plug-ins."""
    found = {}
    for package, libraries in case.facts.lost_libraries.items():
        if needed := {path: fate for path, fate in libraries.items() if not _PLUG_IN.search(PurePosixPath(path).name)}:
            found[package] = needed
    return found


def damaged(case: Case) -> Iterator[Finding]:
    for package, libraries in lost_libraries(case).items():
        yield Finding(
            "package-damaged",
            "error",
            f"A compiled part of {package} is lost: {listed(f'{path} is {fate}' for path, fate in libraries.items())}.",
            f"Run `pip install --force-reinstall --no-deps {package}=={case.facts.packages.get(package)}`, "
            "and leave it out of any step that trims the image.",
        )


def clashes(case: Case) -> Iterator[Finding]:
    for clash in case.facts.clashes:
        names = dict.fromkeys(each.partition("==")[0] for each in clash.distributions)
        if clash.path:
            seen = (
                f"{listed(clash.distributions)} own the same files, such as {clash.path}, so one overwrote the other."
            )
            fix = f"Run `pip uninstall -y {' '.join(names)}`, then install only the one that you want."
        else:
            seen = f"{listed(clash.distributions)} are installed over each other, so their files are mixed."
            fix = f"Run `pip uninstall -y {' '.join(names)}` until it is gone, then install it once."
        yield Finding("packages-clash", "warning", seen, fix)
