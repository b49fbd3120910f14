"""Derives the fix for a failed import or command from the owner of what failed: a package, a library or a folder."""

import re
from collections.abc import Sequence
from itertools import takewhile

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchkiln import compat
from torchkiln.gate.checks.facts import Case, SymbolOwner, runs_as_root
from torchkiln.gate.findings import listed

# How a program says that it has no driver, which the gate gives only to jobs that ask for a GPU.
NEEDS_DRIVER = re.compile(
    r"lib(cuda|nvidia-[\w-]+|nvcuvid|nvoptix)\.so\b|undefined symbol: (cu|nvml)[A-Z](?!NN)|no NVIDIA driver|nvidia-smi"
    r"|no CUDA(-capable)? (GPUs?|devices?)|0 active drivers|driver version is insufficient|InsufficientDriver"
    r"|NVML Shared Library Not Found|CUDA_ERROR_NO_DEVICE|CUDA (driver library|is not available|Setup failed)"
    r"|requires (a GPU|CUDA)",
    re.IGNORECASE,
)
CANNOT_WRITE = re.compile(r"Permission denied|cannot cache function")  # the second is how numba says it
_LACKS_A_NAME = re.compile(r"(?:cannot import name '\w+' from|module|No module named(?= '\w+\.)) '(\w+)")
_OF_PYTHON = re.compile(r"^<frozen |/lib/python[\d.]+/(?!(site|dist)-packages/)")
_TOP_LEVEL = re.compile(r"/(?:site|dist)-packages/(\w+)")
# The packages that are of no use without a program, with that program and its apt package.
PROGRAMS = {
    "ffmpeg-python": ("ffmpeg", "ffmpeg"),
    "openai-whisper": ("ffmpeg", "ffmpeg"),
    "whisperx": ("ffmpeg", "ffmpeg"),
    "pdf2image": ("pdftoppm", "poppler-utils"),
    "pytesseract": ("tesseract", "tesseract-ocr"),
}
_PACKAGES = {
    "libGL": "libgl1",
    "libEGL": "libegl1",
    "libGLU": "libglu1-mesa",
    "libGLX": "libglx0",
    "libOpenGL": "libopengl0",
    "libOSMesa": "libosmesa6",
    "libOpenCL": "ocl-icd-libopencl1",
    "libglib-2.0": "libglib2.0-0",
    "libgthread-2.0": "libglib2.0-0",
    "libgobject-2.0": "libglib2.0-0",
    "libgio-2.0": "libglib2.0-0",
    "libgfortran": "libgfortran5",
    "libgcc_s": "libgcc-s1",
    "libmpi": "libopenmpi-dev",
    "libopenblas": "libopenblas0",
    "libz": "zlib1g",
    "libbz2": "libbz2-1.0",
    "libcrypto": "libssl3",
    "libxcb": "libxcb1",
    "libusb-1.0": "libusb-1.0-0",
    "libcairo": "libcairo2",
    "libtk8.6": "libtk8.6",
    "libtcl8.6": "libtcl8.6",
    "libturbojpeg": "libturbojpeg0-dev",
    "libjpeg": "libjpeg-dev",
    **dict.fromkeys(["libavutil", "libavcodec", "libavformat", "libavdevice", "libavfilter", "libswscale"], "ffmpeg"),
}
# Packages that look for a library or a program themselves, and say so in their own words.
_OWN_WORDS = {
    "libsndfile|sndfile library": "libsndfile1",
    "PortAudio library": "libportaudio2",
    "libmagic": "libmagic1",
    "zbar shared library": "libzbar0",
    "no library called .cairo": "libcairo2",
    "MagickWand shared library": "libmagickwand-dev",
    "Bad git executable": "git",
    "load libtorchcodec": "ffmpeg",
}
_MISSING = re.compile(r"(?P<name>lib[\w.+-]*?)\.so(?:\.(?P<major>\d+))?[.\d]*: cannot open shared object")
_NOT_FROM_APT = re.compile(r"lib(torch|c10|caffe2|cu(?!rl|ps)|nv|nccl|npp|mkl)")


def for_error(case: Case, error: str, traceback: Sequence[str] = (), package: str | None = None) -> str:
    """Return the fix for an error with these files in its traceback. `package` is the one that was imported."""
    owners = _owners(case, traceback, package)
    if line := install_line(error):
        opencv = next((name for name in owners if re.fullmatch("opencv.*python", name)), None)
        return f"{line} Or install {opencv}-headless in its place." if opencv else line
    if CANNOT_WRITE.search(error) and not runs_as_root(case.image):
        fix = f"The image's user, {case.image.user}, cannot open or write what this needs. Give it a home, and `chown` "
        fix += "or `COPY --chown` the folders that it uses."
        return f"{fix} numba writes to NUMBA_CACHE_DIR, if that is set." if "numba" in owners else fix
    if (library := owner_of_symbol(case, error)) and library.package != "torch":
        return for_library(case, library)
    for owner in owners:
        if wanted := _known_to_work(case, owner, error):
            return f'Run `pip install "{wanted}"`, or for a row put that in `packages`.'
    for owner in owners:
        if unmet := _unmet_requirements(case, owner):
            wanted = " ".join(f'"{line}"' for line in unmet)
            reasons = listed(f"{line} ({found})" for line, found in unmet.items())
            return f"{owner} requires {reasons}. Run `pip install {wanted}`, or resolve all packages in one lock."
    if error.startswith("it hung"):
        return "Raise `timeout` if this machine is slow. The gate has no network for an import to wait on."
    return _for_missing_code(case, error, owners[0] if owners else None)


def _for_missing_code(case: Case, error: str, owner: str | None) -> str:
    lacking = _LACKS_A_NAME.search(error)
    provider = lacking and case.facts.modules.get(lacking[1])
    user = f"{owner} {case.facts.packages.get(owner, '')}".strip() if owner else "The image's own code"
    if provider and provider != owner:
        fix = f"{user} was written for another release of {provider} than {case.facts.packages.get(provider)}."
        if provider in ("torch", "torchvision", "torchaudio"):
            return f"{fix} Use a release of {owner or 'that code'} that goes with it."
        return f"{fix} Pin the {provider} that it was released with, or update {owner or 'that code'}."
    if owner in case.facts.editable_folders and (not lacking or provider == owner):
        return f"{owner} is an editable install, so look at its source in {case.facts.editable_folders[owner]}."
    if absent := re.search(r"(?:No module named|Could not import module) ['\"]?([\w.]*\w)", error):
        if owner:
            return f"{user} imports {absent[1]}, and does not require it. Install the package that provides it."
        return f"Copy {absent[1]} into the image, where Python looks for it, or install the package that provides it."
    if re.match(r"(Syntax|Indentation|Tab)Error", error):
        return f"{user} is not valid for Python {case.facts.python}. It may need a newer one."
    if owner is None:
        return "Correct the image's own code, or the packages that it calls."
    return f"Install a release of {owner} that works with torch {case.torch.version} and the other packages."


def _owners(case: Case, traceback: Sequence[str], package: str | None) -> list[str]:
    """Return the packages in a traceback, the last one first. torch is never the one to change."""
    frames = [path for path in reversed(traceback) if not _OF_PYTHON.search(path)]
    # A package that calls the image's own code, as uvicorn does, is not to blame for what that code then does.
    modules = [match[1] for match in takewhile(bool, map(_TOP_LEVEL.search, frames)) if match]
    owners = [*map(case.facts.modules.get, modules), package]
    return list(dict.fromkeys(owner for owner in owners if owner and owner != "torch"))


def owner_of_symbol(case: Case, error: str) -> SymbolOwner | None:
    """Return the library that should export the symbol that an error calls undefined, if the probe found one."""
    return next((each for each in case.facts.symbol_owners if re.search(rf"\b{each.symbol}\b", error)), None)


def for_library(case: Case, library: SymbolOwner) -> str:
    """Return the fix for a library that lacks a symbol."""
    seen, package = f"{library.symbol} belongs in {library.name}", library.package
    if package is None:
        return (
            f"{seen}, and {library.path} is too old to have it. Install a newer one, or take its folder off "
            "LD_LIBRARY_PATH if a package brings its own."
        )
    version = case.facts.packages.get(package)
    if library.was_replaced:
        return (
            f"{seen}, and {library.path} is not the file that {package} installed. "
            f"Run `pip install --force-reinstall --no-deps {package}=={version}`."
        )
    for user in ("torch", *case.facts.requirements):
        for line in _unmet_requirements(case, user):
            if canonicalize_name(re.split("[<>=!~]", line)[0]) == package:
                return f'{seen}, and {user} needs another {package} than {version}. Run `pip install "{line}"`.'
    return f"{seen}, which {package} {version} provides. Install a release of {package} that has it."


def _known_to_work(case: Case, package: str, error: str) -> str | None:
    """Return the requirement that fixes the error, where the table of releases has one."""
    torch = case.torch.version or ""
    if package == "tensorboard" and "distutils" in error:
        return compat.limits(torch).get("setuptools")
    working, version = compat.working_releases(torch).get(package), case.version_of(package)
    if working and not (version and SpecifierSet(working).contains(version, prereleases=True)):
        return package + working
    if "No module named 'pkg_resources'" in error:
        return compat.limits(torch).get("setuptools", "setuptools<81")  # later ones warn of its end, then lack it
    partner = compat.partners(torch, case.cuda).get(package)
    if partner and partner != case.facts.packages.get(package, "").partition("+")[0]:
        return f"{package}=={partner}"
    return None


def _unmet_requirements(case: Case, package: str) -> dict[str, str]:
    """Return what the image has instead of each requirement that it does not meet. torch itself stays as it is."""
    unmet = {}
    for requirement in case.requirements_of(package):
        version = case.version_of(requirement.name)
        line = f"{requirement.name}{requirement.specifier}"
        if requirement.name == "torch":
            continue
        if version is None:
            unmet[line] = "not installed"
        elif not requirement.specifier.contains(version, prereleases=True):
            unmet[line] = f"the image has {version}"
    return unmet


def install_line(error: str) -> str | None:
    """Return the advice to install an apt package, if the error says that a system library is missing."""
    package = _apt_package(error)
    if package is None:
        return None
    if package == "libgl1":  # OpenCV and Qt go on to miss GLib
        package += " libglib2.0-0"
    return apt_line(package)


def apt_line(packages: str) -> str:
    """Return the advice to install these apt packages."""
    names = ", ".join(f'"{name}"' for name in packages.split())
    return f"Run `apt-get install {packages}`, or for a row set apt = [{names}]."


def _apt_package(error: str) -> str | None:
    for words, package in _OWN_WORDS.items():
        if re.search(words, error):
            return package
    missing = _MISSING.search(error)
    if not missing or _NOT_FROM_APT.match(missing["name"]) or re.search(r"-[0-9a-f]{8}$", missing["name"]):
        return None  # a name that ends in a hash is a wheel's own copy
    if missing["name"] in _PACKAGES:
        return _PACKAGES[missing["name"]]
    name = missing["name"].lower().replace("_", "-")
    if missing["major"] is None:
        return f"{name}-dev"
    # Debian's policy names a library's package after its soname.
    return f"{name}-{missing['major']}" if name[-1].isdigit() else f"{name}{missing['major']}"
