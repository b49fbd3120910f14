"""Checks that torch, CUDA and Python are the row's versions, and that NumPy, pip and the compiler work with them."""

from collections.abc import Iterator

from packaging.version import InvalidVersion, Version

from torchkiln import compat
from torchkiln.gate.checks import advice
from torchkiln.gate.checks.advice import install_line
from torchkiln.gate.checks.facts import Case, Pip
from torchkiln.gate.findings import Finding
from torchkiln.target import Target


def torch_version(case: Case) -> Iterator[Finding]:
    claimed, installed = case.claims.torch, case.torch.version
    if claimed and installed and not _is_release(installed, claimed):
        yield Finding(
            "torch-version",
            "error",
            f"The image holds torch {installed}, not {claimed}.",
            f"A later install may have replaced it. Name torch=={claimed} in every `pip install`, "
            "or in a file that PIP_CONSTRAINT points to.",
        )


def _is_release(installed: str, claimed: str) -> bool:
    try:
        version, wanted = Version(installed), Version(claimed)
    except InvalidVersion:
        return installed == claimed
    if wanted.is_prerelease:
        return version.public == wanted.public
    from_source = version.pre == ("a", 0) and version.local is not None  # a release's tag builds as 2.1.0a0+git1234
    return version.release[: len(wanted.release)] == wanted.release and (from_source or not version.is_prerelease)


def cuda_build(case: Case) -> Iterator[Finding]:
    if case.other_accelerator:
        seen = f"torch {case.torch.version} was built for {case.other_accelerator}, which torchkiln cannot test."
        yield Finding("cuda-build", "error", seen, "Install a CUDA or a CPU build of torch.")
        return
    if not case.claims.cuda or not case.torch.version:
        return
    claimed = compat.major_minor(case.claims.cuda)
    if claimed != case.cuda:
        wanted = Target.parse(claimed).description
        yield Finding(
            "cuda-build",
            "error",
            f"torch {case.torch.version} was built for {case.target.description}, not for {wanted}.",
            f"Install the +{compat.variant(claimed)} build from PyTorch's own index. "
            "PyPI has only one build of each release.",
        )


def python_version(case: Case) -> Iterator[Finding]:
    claimed = compat.numbers(case.claims.python or "")
    if compat.numbers(case.facts.python)[: len(claimed)] != claimed:
        yield Finding(
            "python-version",
            "error",
            f"{case.facts.executable} is Python {case.facts.python}, not {case.claims.python}.",
            "Use a base with that Python and put it first on PATH, or correct `python`.",
        )


def torch_import(case: Case) -> Iterator[Finding]:
    if not case.torch.imported:
        error = case.torch.error or ""
        seen = f"`import torch` fails: {error}"
        fix = install_line(error) or "Fix what the other findings name, or else reinstall torch with its dependencies."
        if library := advice.owner_of_symbol(case, error):
            seen = f"`import torch` fails, as {library.name} lacks a symbol: {error}"
            fix = advice.for_library(case, library)
        yield Finding("torch-import", "error", seen, fix)
    elif case.torch.error:
        yield Finding(
            "probe-failed",
            "error",
            f"torch was imported, but trying {case.torch.trying} did not finish: {case.torch.error}",
            "Raise `timeout` if this machine is slow. Otherwise look for what the image runs when Python starts.",
        )


def numpy(case: Case) -> Iterator[Finding]:
    error, version = case.torch.numpy_error, case.facts.packages.get("numpy", "")
    if not error:
        return
    fix = f"Run `{_install(case, 'numpy')}` after all other installs."
    if "No module named 'numpy'" in error:
        yield Finding("numpy-missing", "warning", "NumPy is not installed, so `Tensor.numpy()` fails.", fix)
    else:
        seen = f"torch {case.torch.version} cannot exchange arrays with NumPy {version}".rstrip()
        yield Finding("numpy-mismatch", "error", f"{seen}: {error}", fix)


def cpp_extension(case: Case) -> Iterator[Finding]:
    error = case.torch.cpp_extension_error
    if error:
        yield Finding(
            "cpp-extension-broken",
            "warning",
            f"No extension can be built, as torch.utils.cpp_extension fails with "
            f"setuptools {case.facts.packages.get('setuptools', 'absent')}: {error}",
            f"Run `{_install(case, 'setuptools')}`.",
        )


def _install(case: Case, package: str) -> str:
    limit = compat.limits(case.torch.version or "").get(package)
    return f'pip install "{limit}"' if limit else f"pip install --upgrade {package}"


def unnamed_user(case: Case) -> Iterator[Finding]:
    if case.torch.asks_for_user_name:
        yield Finding(
            "unnamed-user",
            "warning",
            f"Under a user id with no name, as on OpenShift or with `docker run --user`, "
            f"{case.torch.asks_for_user_name} fails to look up the user.",
            "Add `ENV USER=torch`, unless the image has a user of its own: Python takes every user's name from there.",
        )


def compiler(case: Case) -> Iterator[Finding]:
    if case.facts.compiler_error:
        yield Finding(
            "compiler-missing",
            "error",
            f"The row promises a compiler, for torch.compile and extensions, but {case.facts.compiler_error}",
            "Install g++ and Python's headers (python3-dev for a distribution's Python).",
        )
    elif case.facts.c_compiler_error and _has_triton_operators(case):
        yield Finding(
            "compiler-missing",
            "error",
            f"torch {case.torch.version} compiles some ordinary operators with Triton on a GPU, "
            f"but {case.facts.c_compiler_error}",
            "Install gcc and Python's headers (python3-dev for a distribution's Python), "
            "or add `ENV TORCH_DISABLE_NATIVE_JIT=1`.",
        )
    elif case.facts.c_compiler_error and case.facts.has_c_compiler and case.is_for_gpus and case.version_of("triton"):
        yield Finding(
            "compiler-missing",
            "warning",
            f"The image has Triton and a C compiler, and cannot compile: {case.facts.c_compiler_error}",
            f"Install Python's headers (python{compat.major_minor(case.facts.python)}-dev for a distribution's Python) "
            "and libc6-dev, and leave them out of any step that trims the image.",
        )


def _has_triton_operators(case: Case) -> bool:
    """Return whether ordinary operators need Triton to work. From 2.15, torch falls back to its own kernels."""
    is_on = case.facts.env.get("TORCH_DISABLE_NATIVE_JIT") != "1" and "triton" in case.facts.packages
    return is_on and case.is_for_gpus and (2, 13) <= compat.numbers(case.torch.version or "") < (2, 15)


def pip_install(case: Case) -> Iterator[Finding]:
    for seen, fix in _pip_faults(case):
        yield Finding("pip-install-broken", "warning", f"`pip install` would fail in a derived image: {seen}", fix)


def _pip_faults(case: Case) -> Iterator[tuple[str, str]]:
    pip = case.facts.pip
    if not pip.present and not pip.other_installers:
        yield f"{case.facts.executable} has no pip.", _how_to_get_pip(pip)
    if pip.error:
        yield pip.error, "Reinstall pip, or fix its configuration."
    if pip.externally_managed:
        yield (
            "this Python is externally managed (PEP 668).",
            "Install torch in a virtual environment that is first on PATH, or add `ENV PIP_BREAK_SYSTEM_PACKAGES=1`.",
        )
    if pip.wants_venv:
        yield "pip is set to require a virtual environment, and torch is not in one.", "Unset `require-virtualenv`."
    if pip.dangling_settings:
        yield (
            f"pip's settings name what only the build had ({'; '.join(pip.dangling_settings)}).",
            "Give settings that only the build needs with ARG, not with ENV or in pip.conf.",
        )


def _how_to_get_pip(pip: Pip) -> str:
    if not pip.is_debians:
        return "Run `python -m ensurepip`, or `uv venv --seed`."
    # Debian turns ensurepip off for its own Python, and keeps it apart for virtual environments.
    if pip.in_venv:
        return "Run `apt-get install python3-venv`, and make the environment again."
    return "Run `apt-get install python3-pip`."
