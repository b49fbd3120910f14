"""Gathers everything that shapes a source package's wheel, and hashes it into the wheel's key."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from torchkiln import compat
from torchkiln.fingerprint import digest
from torchkiln.lock.file import Lock, Pin, Source
from torchkiln.row import Row, SourcePackage
from torchkiln.source_packages.known_packages import is_known, needs_of

FORMAT = 1  # part of every key. Raise it when the same source is to give another wheel.
KEY_LENGTH = 32
# These say how fast it is compiled, and not what comes of it.
ONLY_FOR_SPEED = ("MAX_JOBS", "NVCC_THREADS", "CMAKE_BUILD_PARALLEL_LEVEL")
# What is compiled on the default base of a runtime row runs on these too, so both flavors share one wheel.
NVIDIA_DEVEL = re.compile(r"nvidia/cuda:[\w.-]+-devel-ubuntu(22|24)\.04")


@dataclass(frozen=True)
class WheelSpec:
    package: SourcePackage
    source: Source
    pins: tuple[Pin, ...]  # what it is compiled with
    env: Mapping[str, str]
    kernels: bool  # its source has some
    key: str

    @property
    def name(self) -> str:
        return self.package.name

    @property
    def label(self) -> str:
        """Return the word that names this wheel in the image's history and in the content store."""
        return f"{self.name}=={self.key[:12]}"


def wheel_specs(row: Row, lock: Lock, arch_list: str) -> tuple[WheelSpec, ...]:
    sources = {source.name: source for source in lock.sources}
    packages = sorted(row.source_packages, key=lambda package: package.name)
    return tuple(_wheel_spec(row, lock, package, sources[package.name], arch_list) for package in packages)


def compile_base(row: Row) -> str:
    """Return the base to compile on. It is the row's own, so that the wheel needs no newer glibc than the image has."""
    links_system_libraries = any(package.apt for package in row.source_packages)  # whose names differ on Ubuntu
    if NVIDIA_DEVEL.fullmatch(str(row.base)) and not links_system_libraries:
        return f"python:{row.python}-slim-bookworm"
    return str(row.base)


def _wheel_spec(row: Row, lock: Lock, package: SourcePackage, source: Source, arch_list: str) -> WheelSpec:
    pins = lock.build_pins(source)
    env = _usual_env(row, package, source, pins, arch_list) | dict(package.env)
    has_kernels = source.has_cuda_files or is_known(package.name)
    kernels = has_kernels and not needs_of(package.name).has_no_kernels(source.version)
    inputs = {
        "format": FORMAT,
        "source": [package.name, source.hash, package.subdirectory],
        "pins": sorted(release_of(pin) for pin in pins if pin.name in source.shaped_by),
        "build_requires": sorted(package.build_requires),
        "env": {name: value for name, value in env.items() if name not in ONLY_FOR_SPEED},
        "entry": [sorted(package.apt), kernels, package.network, package.config_settings],
        "target": [row.target.architecture.name, row.cuda, compat.major_minor(str(row.python))],
        # By name: the same tag has the same compiler and glibc, and a new digest every few weeks.
        "images": [_without_digest(compile_base(row)), row.toolkit and _without_digest(row.toolkit)],
    }
    return WheelSpec(package, source, pins, env, kernels, digest(inputs)[:KEY_LENGTH])


def _usual_env(row: Row, package: SourcePackage, source: Source, pins: tuple[Pin, ...], archs: str) -> dict[str, str]:
    env = {}
    if row.target.has_cuda:
        gpus = map(compat.capability, archs.split(";"))
        env = {"TORCH_CUDA_ARCH_LIST": archs, **needs_of(package.name).env_for(gpus)}
    if package.kind in ("git", "folder") and any(pin.name == "setuptools-scm" for pin in pins):
        # It would ask git, and the build gets no history.
        tag = re.fullmatch(r"v?([0-9]{1,5}(\.[0-9]+)*)", package.revision)
        env["SETUPTOOLS_SCM_PRETEND_VERSION"] = tag[1] if tag else f"0+g{source.hash[:12]}"
    return env


def release_of(pin: Pin) -> list[str]:
    """Identify a release without its hashes, which grow as it gains wheels. Only a URL's file can change."""
    return [pin.name, pin.hashes[0] if "://" in pin.version else pin.version, pin.variant or ""]


def _without_digest(image: str) -> str:
    name = image.partition("@")[0]
    return name if ":" in name.rpartition("/")[2] else image
