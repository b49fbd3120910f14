"""Checks that the image's packages and Python's optional standard modules can be imported."""

import re
from collections.abc import Iterator

from torchkiln.gate.checks import advice, applications, extensions
from torchkiln.gate.checks.advice import install_line
from torchkiln.gate.checks.facts import Case, Import
from torchkiln.gate.findings import Finding, Level, listed

# Inspection has no network and no display, on purpose.
_NEEDS_OUTSIDE = re.compile(
    r"name resolution|Name or service not known|Network is unreachable|NameResolutionError|\bDISPLAY\b"
)
_NEEDS_TORCH_FIRST = re.compile(r"lib(torch|c10)\w*\.so|undefined symbol: _Z\w*(3c10|2at|5torch)")
# Without these torch, pip or a download fails, whatever else is installed.
_ESSENTIAL_MODULES = ("zlib", "ssl", "ctypes")
_HEADERS = {
    "zlib": "zlib1g-dev",
    "bz2": "libbz2-dev",
    "lzma": "liblzma-dev",
    "ssl": "libssl-dev",
    "sqlite3": "libsqlite3-dev",
    "ctypes": "libffi-dev",
    "pyexpat": "libexpat1-dev",
}


def left_for_the_gpu(case: Case) -> list[str]:
    """Return the modules that need a driver to import, which are tried again on the GPU."""
    return [each.module for each in _failed(case) if case.is_for_gpus and advice.NEEDS_DRIVER.search(each.error or "")]


def left_untried(case: Case) -> list[str]:
    """Return the modules that need a network or a display to import, which no step of the gate has."""
    return [each.module for each in _failed(case) if _NEEDS_OUTSIDE.search(each.error or "")]


def packages(case: Case) -> Iterator[Finding]:
    excused = {*left_for_the_gpu(case), *left_untried(case), *extensions.broken_packages(case)}
    explained = {*case.facts.lost_sources, *applications.unloadable_packages(case)}
    for each in _failed(case):
        error = each.error or ""
        is_numpys = case.torch.numpy_error and "numpy" in error.lower()
        if each.module in excused or each.package in explained or is_numpys or _missing_standard_module(case, error):
            continue
        level: Level = "error"
        if each.package.endswith("triton") and not (case.facts.has_c_compiler or case.claims.compiler):
            level = "warning"  # it could compile nothing anyway, so this is no worse than having no Triton
        yield Finding("import-broken", level, f"{_described(case, each)} fails: {error}", _fix(case, each))


def alone(case: Case) -> Iterator[Finding]:
    """Report the packages that import only with the libraries that torch has loaded."""
    work_after_torch = {each.module for each in case.torch.imports if not each.error}
    for each in case.facts.imports_alone:
        if not each.error or each.module not in work_after_torch or each.error.startswith("it hung"):
            continue
        if not _NEEDS_TORCH_FIRST.search(each.error):  # an extension's users know to import torch first
            seen = f"{_described(case, each)} fails unless torch was imported first: {each.error}"
            yield Finding("import-needs-torch", "warning", seen, _fix(case, each))


def _described(case: Case, failed: Import) -> str:
    installed = f"{failed.package} {case.facts.packages.get(failed.package, '')}".strip()
    return f"`import {failed.module}` ({installed})"


def _fix(case: Case, failed: Import) -> str:
    return advice.for_error(case, failed.error or "", failed.traceback, failed.package)


def standard_modules(case: Case) -> Iterator[Finding]:
    for module, error in case.facts.module_errors.items():
        users = [each.module for each in _failed(case) if _missing_standard_module(case, each.error or "") == module]
        seen = f"This Python lacks its standard module {module}"
        if users:
            seen += f", so {listed(users)} cannot be imported"
        rebuild = f"Use a whole Python, or build this one again with {_HEADERS[module]} installed."
        level: Level = "error" if users or module in _ESSENTIAL_MODULES else "warning"
        yield Finding("python-module-missing", level, f"{seen}: {error}", install_line(error) or rebuild)


def _failed(case: Case) -> list[Import]:
    failed = [each for each in case.torch.imports if each.error]
    if case.torch.torchvision_error and not extensions.is_torchvision_mismatched(case):
        failed.append(Import(module="torchvision", package="torchvision", error=case.torch.torchvision_error))
    return failed


def _missing_standard_module(case: Case, error: str) -> str | None:
    for module, own_error in case.facts.module_errors.items():
        if own_error.partition(": ")[2] in error or f"No module named '_{module}'" in error:
            return module
    return None
