"""Checks that each CUDA library that torch opens is present, undamaged, readable and not shadowed by another copy."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from torchkiln.compat import numbers
from torchkiln.gate.checks.facts import Case, Library, runs_as_root
from torchkiln.gate.findings import Finding, Level, listed

_WHEEL = re.compile(
    r"nvidia-(?P<part>cuda-runtime|cuda-nvrtc|cuda-cupti|cublas|cudnn|cufft|curand|cusolver|cusparse|nccl|nvjitlink)"
    r"(-cu(?P<major>\d\d))?"
)
# From CUDA 13 most wheels have no suffix, and only these are numbered like CUDA itself.
_NUMBERED_LIKE_CUDA = ("cuda-runtime", "cuda-nvrtc", "cuda-cupti", "cublas", "nvjitlink")


def _reinstall(library: Library) -> str:
    if library.package is None:
        return "Install the package that provides it, in the version that torch was built for."
    if library.from_conda:
        return "Reinstall the conda package that provides it, with `conda install --force-reinstall`."
    return f"Run `pip install --force-reinstall --no-deps {library.package}=={library.package_version}`."


def _is_nvrtc_for_cudnn(library: Library) -> bool:
    return library.name.startswith("libnvrtc.so") and library.opener.startswith("libcudnn")


def missing(case: Case) -> Iterator[Finding]:
    lost = [each for each in case.facts.libraries if not (each.path or each.misnamed or _is_nvrtc_for_cudnn(each))]
    if lost:
        first = lost[0]
        folder = PurePosixPath(first.package_path or "").parent
        yield Finding(
            "cuda-library-missing",
            "error",
            f"The loader cannot find {listed(f'{each.name} (for {each.opener})' for each in lost)}.",
            f"Add {folder} to LD_LIBRARY_PATH." if first.package_path else _reinstall(first),
        )


def nvrtc_name(case: Case) -> Iterator[Finding]:
    libraries = case.facts.libraries
    real = next((each.path for each in libraries if re.match(r"libnvrtc[.-](?!builtins)", each.name) and each.path), "")
    for each in libraries:
        if each.misnamed or (not each.path and _is_nvrtc_for_cudnn(each)):
            purpose = "to compile kernels at run time" if each.misnamed else "for some convolutions"
            yield Finding(
                "nvrtc-name-missing",
                "warning",
                f"{each.opener} opens {each.name} {purpose}, and the loader cannot find that name.",
                f"Link {each.misnamed or real or 'libnvrtc'} as {each.name}, in a folder on LD_LIBRARY_PATH.",
            )


def damaged(case: Case) -> Iterator[Finding]:
    broken = [each for each in case.facts.libraries if each.damage and not each.is_another_copy]
    if broken:
        seen = listed(f"{each.path} is {each.damage}" for each in broken)
        yield Finding("cuda-library-damaged", "error", f"{seen}.", _reinstall(broken[0]))


def unreadable(case: Case) -> Iterator[Finding]:
    closed = [each for each in case.facts.libraries if each.closed]
    parts = sorted({part for part in (case.facts.executable_closed, *(each.closed for each in closed)) if part})
    if parts:
        # A cluster may have made the probe another user than the image's root.
        for_everyone = not runs_as_root(case.image) and not all(each.readable for each in closed)
        who = "The image's own user" if for_everyone else "Another user, as with `docker run --user`,"
        yield Finding(
            "cuda-library-unreadable",
            "error" if for_everyone else "warning",
            f"{who} cannot open {listed(parts)}, which torch needs.",
            f"Run `chmod -R a+rX` on {'it' if len(parts) == 1 else 'them'}, or install under /opt.",
        )


def shadowed(case: Case) -> Iterator[Finding]:
    harmful = {each.name: (each, level) for each in case.facts.libraries if (level := _harm(each, case))}
    fix = "Take that folder off LD_LIBRARY_PATH, or remove the copy: torch's wheels bring their own libraries."
    if harmful:
        first = next(iter(harmful.values()))[0]
        yield Finding(
            "cuda-library-shadowed",
            "error" if any(level == "error" for _, level in harmful.values()) else "warning",
            f"The loader takes {listed(each.path or '' for each, _ in harmful.values())}, and not the copy "
            f"of {first.package} {first.package_version} in {PurePosixPath(first.package_path or '').parent}.",
            fix,
        )
    elif case.torch.cudnn_error and all(each.path and not each.damage for each in case.facts.libraries):
        yield Finding(
            "cuda-library-shadowed",
            "error",
            f"torch refuses the cuDNN that it finds: {case.torch.cudnn_error}",
            "Install the cuDNN that this torch requires, and take any other off LD_LIBRARY_PATH.",
        )


def _harm(library: Library, case: Case) -> Level | None:
    if not library.is_another_copy:
        return None
    if library.damage:
        return "error"
    if library.name.startswith("libcudnn"):  # its parts work only with those of the very same release
        cudnn = [each for each in case.facts.libraries if each.name.startswith("libcudnn")]
        is_mixed = not all(each.is_another_copy for each in cudnn)
        return "error" if is_mixed or case.torch.cudnn_error else "warning"
    own = numbers(library.package_version or "") if library.package != "torch" else ()
    other = numbers(library.version or "")
    if own and other and other[:2] >= own[:2]:
        return None  # within a major version, NVIDIA keeps these compatible
    return "error" if library.name.startswith("libnvJitLink") and (other or not case.torch.imported) else "warning"


def two_cuda_majors(case: Case) -> Iterator[Finding]:
    major = numbers(case.cuda)[0]
    others = [
        f"{name} {version}" for name, version in case.facts.packages.items() if _major(name, version) not in (0, major)
    ]
    others += [
        f"{each.package} (linked against CUDA {each.cuda_major})"
        for each in case.facts.extensions
        if each.cuda_major not in (None, major)
    ]
    if others:
        yield Finding(
            "two-cuda-majors",
            "warning",
            f"torch is built for CUDA {case.cuda}, but the image also holds {listed(others)}.",
            f"Install the CUDA {major} builds of the packages that brought these, and uninstall the rest.",
        )


def _major(name: str, version: str) -> int:
    """Return the CUDA major version that one of NVIDIA's library wheels is for, or 0 for any other package."""
    match = _WHEEL.fullmatch(name)
    if match and match["major"]:
        return int(match["major"])
    leading = next(iter(numbers(version)), 0)
    return leading if match and match["part"] in _NUMBERED_LIKE_CUDA and leading >= 13 else 0


def executable_stack(case: Case) -> Iterator[Finding]:
    refuses = numbers(case.facts.glibc or "") >= (2, 41)
    allowed = "glibc.rtld.execstack=2" in case.facts.env.get("GLIBC_TUNABLES", "")
    asking = [each.path or "" for each in case.facts.libraries if each.executable_stack and refuses and not allowed]
    for error in (case.torch.error, *case.torch.load_errors.values()):
        asking += re.findall(r"(\S+): cannot enable executable stack", error or "")
    if asking:
        yield Finding(
            "executable-stack",
            "error",
            f"glibc {case.facts.glibc} refuses the executable stack that is asked for by "
            f"{listed(PurePosixPath(path).name for path in asking)}.",
            "Use a base with glibc 2.40 or older, such as Debian 12, or run `patchelf --clear-execstack` on each.",
        )
