"""Does each package that the image is there for import, and if not, what is the real cause?"""

import re
from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from torchkiln import compat
from torchkiln.gate.checks import extensions
from torchkiln.gate.checks.facts import Case, Import
from torchkiln.gate.checks.system_libraries import install_line
from torchkiln.gate.findings import Finding, Level, listed

# Inspection has none of these, on purpose.
_NEEDS_DRIVER = re.compile(
    r"lib(cuda|nvidia-[\w-]+|nvcuvid|nvoptix)\.so\b|undefined symbol: (cu|nvml)[A-Z]|no NVIDIA driver|nvidia-smi"
    r"|no CUDA(-capable)? (GPUs?|devices?)|0 active drivers|driver version is insufficient|InsufficientDriver"
    r"|NVML Shared Library Not Found|CUDA_ERROR_NO_DEVICE|CUDA (driver library|is not available|Setup failed)"
    r"|requires (a GPU|CUDA)",
    re.IGNORECASE,
)
_NEEDS_OUTSIDE = re.compile(
    r"name resolution|Name or service not known|Network is unreachable|NameResolutionError|\bDISPLAY\b"
)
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
    """The modules that need a driver to import."""
    return [each.module for each in _failed(case) if case.is_for_gpus and _NEEDS_DRIVER.search(each.error or "")]


def left_untried(case: Case) -> list[str]:
    """The modules that need a network or a display to import, which no step of the gate has."""
    return [each.module for each in _failed(case) if _NEEDS_OUTSIDE.search(each.error or "")]


def packages(case: Case) -> Iterator[Finding]:
    excused = {*left_for_the_gpu(case), *left_untried(case), *extensions.broken_packages(case)}
    for each in _failed(case):
        error = each.error or ""
        is_numpys = case.torch.numpy_error and "numpy" in error.lower()
        if each.module in excused or is_numpys or _missing_standard_module(case, error):
            continue
        installed = f"{each.package} {case.facts.packages.get(each.package, '')}".strip()
        yield Finding(
            "import-broken", "error", f"`import {each.module}` ({installed}) fails: {error}", _fix(case, each)
        )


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


def _fix(case: Case, failed: Import) -> str:
    error, package = failed.error or "", failed.package
    if line := install_line(error):
        headless = f" Or install {package}-headless in its place." if re.fullmatch("opencv.*python", package) else ""
        return line + headless
    if wanted := _known_to_work(case, failed):
        return f'Run `pip install "{wanted}"`, or for a row put that in `packages`.'
    if unmet := _unmet_requirements(case, package):
        return f"{package} requires {listed(unmet)}. Install them in one `pip install` with it, or in one lock."
    if error.startswith("it hung"):
        return "Raise `timeout` if this machine is slow. The gate has no network for an import to wait on."
    if absent := re.search(r"No module named '(\w+)'", error):
        return f"Install the package that provides {absent[1]}."
    return f"Install a release of {package} that works with torch {case.torch.version} and the other packages."


def _known_to_work(case: Case, failed: Import) -> str | None:
    """The requirement that mends it, where the table of releases has one."""
    torch, package = case.torch.version or "", failed.package
    if package == "tensorboard" and "distutils" in (failed.error or ""):
        return compat.limits(torch).get("setuptools")
    working, held = compat.working_releases(torch).get(package), case.version_of(package)
    if working and not (held and SpecifierSet(working).contains(held, prereleases=True)):
        return package + working
    if "No module named 'pkg_resources'" in (failed.error or ""):
        return compat.limits(torch).get("setuptools", "setuptools<81")  # later ones warn of its end, then lack it
    partner = compat.partners(torch, case.cuda).get(package)
    if partner and partner != case.facts.packages.get(package, "").partition("+")[0]:
        return f"{package}=={partner}"
    return None


def _unmet_requirements(case: Case, package: str) -> list[str]:
    unmet = []
    for requirement in case.requirements_of(package):
        held = case.version_of(requirement.name)
        wanted = f"{requirement.name}{requirement.specifier}"
        if held is None:
            unmet.append(f"{wanted} (not installed)")
        elif not requirement.specifier.contains(held, prereleases=True):
            unmet.append(f"{wanted} (the image has {held})")
    return unmet
