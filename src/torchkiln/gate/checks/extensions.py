"""Checks that other packages' torch extensions load, and that they were compiled with GPU support."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath

from torchkiln import compat
from torchkiln.gate.checks.advice import install_line
from torchkiln.gate.checks.distributions import lost_libraries
from torchkiln.gate.checks.facts import Case, Extension
from torchkiln.gate.findings import Finding

# The driver is absent from the probe's container on purpose, and the stack has a check of its own.
_NOT_THIS_FAULT = re.compile(
    r"lib(cuda|nvidia-[\w-]+|nvcuvid|nvoptix)\.so[.\d]*: cannot open|undefined symbol: (cu|nvml)[A-Z]"
    r"|cannot enable executable stack"
)
_LACKS = re.compile(r"([^\s/]+): cannot open")
# No extension does without these. Anything else (FFmpeg, sox, MPI) serves a feature that an image may leave out.
_ESSENTIAL = re.compile(
    r"lib(torch|c10|caffe2|python|stdc\+\+|gcc_s|gomp|nccl|npp|nv|cu(dart|blas|dnn|fft|file|pti|rand|solver|sparse))"
)
_OTHER_TORCH = re.compile(
    r"undefined symbol: (_Z\w*(3c10|2at|5torch|6caffe2)|aoti_|torch_)|lib(torch|c10)(_c\w+)?\.so: "
)
_ABOUT_TORCH = re.compile(r"\b(py)?torch(vision)?\b(?!/)|C\+\+ ops", re.IGNORECASE)
_HAS_GPU_OPERATORS = {"torchvision", "pytorch3d", "detectron2", "mmcv", "torch_scatter", "torch_sparse"}


def by_package(case: Case) -> dict[str, list[Extension]]:
    packages = defaultdict(list)
    for extension in case.facts.extensions:
        packages[extension.package].append(extension)
    return packages


def is_compiled(case: Case, package: str) -> bool:
    """Return whether torchkiln compiled this package, as one of the row's `source_packages`."""
    paths = {path for each in case.facts.compiled for path in each.extensions}
    return any(each.package == package and each.path in paths for each in case.facts.extensions)


def is_torchvision_mismatched(case: Case) -> bool:
    """Return whether torchvision fails because it was built for another torch, and not for an ordinary reason."""
    error = case.torch.torchvision_error
    if not error or (case.torch.numpy_error and "numpy" in error.lower()):
        return False
    return bool(_load_error(case, "torchvision") or _ABOUT_TORCH.search(error))


def broken_packages(case: Case) -> set[str]:
    """Return the packages that already have a finding about their shared libraries."""
    return {package for package in by_package(case) if _load_error(case, package)} | set(lost_libraries(case))


def torchvision(case: Case) -> Iterator[Finding]:
    if "torchvision" in lost_libraries(case):
        return
    error = case.torch.torchvision_error if is_torchvision_mismatched(case) else _image_decoder_error(case)
    if not error:
        return
    release = compat.release(case.torch.version or "")
    wanted = f"torchvision=={release.torchvision}" if release else "the torchvision that goes with this torch"
    yield Finding(
        "torchvision-mismatch",
        "error",
        f"The operators of torchvision {case.facts.packages.get('torchvision', '')} do not work with "
        f"torch {case.torch.version}: {_load_error(case, 'torchvision') or error}",
        install_line(error) or f"Install {wanted}, from the same index as torch.",
    )


def _image_decoder_error(case: Case) -> str | None:
    """Return the error of loading torchvision's image decoders, of which `import torchvision` only warns."""
    for each in by_package(case).get("torchvision", []):
        error = case.torch.load_errors.get(each.path)
        if error and PurePosixPath(each.path).name.startswith("image") and not _NOT_THIS_FAULT.search(error):
            return error
    return None


def others(case: Case) -> Iterator[Finding]:
    for package in by_package(case):
        error = _load_error(case, package)
        if error and package != "torchvision" and package not in lost_libraries(case):
            fix = (
                f"Install a build of {package} for this torch and CUDA, or compile it here with "
                "`pip install --no-build-isolation`. For a row, name it in `source_packages`."
            )
            if is_compiled(case, package):
                fix = (
                    "Add a library that it lacks to the row's `apt`, or one of CUDA's to `packages`, such as "
                    "nvidia-curand. For a symbol, see that its setup.py compiles or links it."
                )
            yield Finding(
                "extension-broken",
                "error",
                f"The compiled operators of {package} do not load with torch {case.torch.version}: {error}",
                install_line(error) or fix,
            )


def compiled_for_another_torch(case: Case) -> Iterator[Finding]:
    """Report a source package that was compiled for another torch or CUDA. It may load, and fail later."""
    installed = (case.torch.version or "").partition("+")[0]
    for each in case.facts.compiled:
        if installed and (each.torch, each.cuda) != (installed, case.cuda):
            yield Finding(
                "extension-broken",
                "error",
                f"{each.name} was compiled for torch {each.torch}+{compat.variant(each.cuda)}, "
                f"and this is torch {installed}+{compat.variant(case.cuda)}.",
                "Leave torch as it was, or name the package in the `source_packages` of a row with this torch.",
            )


def _load_error(case: Case, package: str) -> str | None:
    """Return the error that keeps a package's extensions from working, if there is one.

    Packages ship optional libraries, and one for each FFmpeg or torch release. Those may fail to load while the package
    works.
    """
    errors = {each.path: case.torch.load_errors.get(each.path) for each in by_package(case).get(package, [])}
    failed = {path: error for path, error in errors.items() if error and not _NOT_THIS_FAULT.search(error)}
    working = {_family(path) for path in errors if path not in failed}
    is_excused = bool(working) or any(map(_lacks_an_option, failed.values()))
    is_excused = is_excused and not is_compiled(case, package)  # every library of that is for this very image
    for path, error in failed.items():
        is_main = PurePosixPath(path).name.startswith("_C.")
        if not is_excused or is_main or (_OTHER_TORCH.search(error) and _family(path) not in working):
            return error
    return None


def _lacks_an_option(error: str) -> bool:
    lacking = _LACKS.search(error)
    return lacking is not None and not _ESSENTIAL.match(lacking[1])


def _family(path: str) -> str:
    return re.sub(r"\d+|cpu|cuda|rocm", "", PurePosixPath(path).name)


def without_cuda(case: Case) -> Iterator[Finding]:
    for package, libraries in by_package(case).items():
        if is_compiled(case, package) or package in lost_libraries(case):
            continue
        if any(map(_should_have_kernels, libraries)) and not any(each.archs for each in libraries):
            yield Finding(
                "extension-without-cuda",
                "error",
                f"{package} was compiled without CUDA, so its operators fail on a GPU.",
                "Install its CUDA build. To compile it where no GPU is visible, as in a Docker build, "
                "set FORCE_CUDA=1 and TORCH_CUDA_ARCH_LIST.",
            )


def compiled_without_kernels(case: Case) -> Iterator[Finding]:
    for compiled in case.facts.compiled:
        libraries = [each for each in case.facts.extensions if each.path in compiled.extensions]
        has_signs = compiled.kernels or any(map(_should_have_kernels, libraries))
        should_have = dict(case.claims.kernels).get(compiled.name, has_signs)
        if should_have and not any(each.archs for each in libraries):
            yield Finding(
                "extension-without-cuda",
                "error",
                f"{compiled.name} was compiled without its CUDA kernels, as happens where a build sees no GPU.",
                "Give its entry of `source_packages` the variable that its setup.py reads, "
                'often env = { FORCE_CUDA = "1" }. If it is meant to have none, give it kernels = false.',
            )


def _should_have_kernels(library: Extension) -> bool:
    return library.package in _HAS_GPU_OPERATORS or library.says_cpu_only
