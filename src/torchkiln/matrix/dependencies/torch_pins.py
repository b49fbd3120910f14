"""Replaces a project's pins of torch and its companion wheels with the ones that the row chooses."""

import re
from dataclasses import dataclass, field

from packaging.requirements import Requirement
from packaging.version import Version

from torchkiln import compat
from torchkiln.matrix.dependencies.declared import Selection, is_pytorch_org, is_torch_index
from torchkiln.matrix.requirements import name_of, reconcile_with_torch, wheel_at
from torchkiln.target import NO_CUDA
from torchkiln.wording import listed

PARTNERS = ("torchvision", "torchaudio")
TRITONS = ("triton", "pytorch-triton", "pytorch-triton-rocm", "triton-rocm")
CUDA_WHEEL = re.compile(
    r"cuda-(toolkit|bindings)|nvidia-(cublas|cuda-(cupti|nvrtc|runtime)|cudnn|cufft|cufile|curand|cusolver"
    r"|cusparse|cusparselt|nccl|nvjitlink|nvshmem|nvtx)(-cu\d+)?"
)
# Some releases of torch need their own range of these, so a project's pins of them are only preferences.
ONLY_PREFERRED = ("sympy", "setuptools")


def goes_with_torch(name: str) -> bool:
    """Return whether the row's torch decides this package's release, as it does for torchvision and NVIDIA's wheels."""
    return name in ("torch", *PARTNERS, *TRITONS) or bool(CUDA_WHEEL.fullmatch(name))


def is_torch_build(name: str, index: str) -> bool:
    """Return whether a lock took this package from PyTorch's index, whose builds the row replaces by its own.

    A private index may have the same layout as a mirror of that index, so there only torch's own packages count.
    """
    return is_pytorch_org(index) or (is_torch_index(index) and goes_with_torch(name))


@dataclass
class TorchPins:
    """Adapts a project's requirements to the row's torch, and records which pins were replaced."""

    torch: str
    cuda: str
    selection: Selection
    has_torch_index: bool
    pinned: Version | None = None  # the project's torch
    replaced: list[str] = field(default_factory=list)
    preferred: list[str] = field(default_factory=list)

    def look_for_torch(self, line: str) -> None:
        """Record the version if this line pins torch. Call this for every line before calling `adapt`."""
        if name_of(line) == "torch":
            self.pinned = self._version_in(line) or self.pinned

    def adapt(self, line: str) -> str | None:
        """Return the requirement to use in place of a project's, or None to drop it.

        Raise ConfigError for a version range that excludes the row's torch.
        """
        name = name_of(line)
        is_of_torch = name in ("torch", *PARTNERS, *TRITONS, *ONLY_PREFERRED) or CUDA_WHEEL.fullmatch(name)
        version = self._version_in(line) if is_of_torch else None
        if version is None:
            return reconcile_with_torch(line, self.torch, self.cuda, self.selection.python, self.selection.architecture)
        if name == "torch":
            if "://" in line and self._is_same_release and version.local in (None, compat.variant(self.cuda)):
                return line
            extras = ",".join(sorted(Requirement(line).extras))
            rest = f"torch[{extras}]" if extras else None
            agrees = self._is_same_build and version in (self.pinned, Version(self.torch))
            return rest if agrees else self._replace(name, version, rest)
        if name in PARTNERS:
            return self._partner(name, version, line)
        if name in ONLY_PREFERRED:
            if self._is_same_release:
                return line
            self.preferred.append(f"{name}=={version}")
            return name
        is_compatible = self._is_same_build or (name in TRITONS and self._is_same_release and self.cuda != NO_CUDA)
        if is_compatible and (not version.local or self.pinned is None):
            return line
        return self._replace(name, version, None)

    @property
    def note(self) -> str:
        pins = [pin for pin in dict.fromkeys(self.replaced) if not CUDA_WHEEL.fullmatch(name_of(pin))]
        if wheels := len(set(self.replaced)) - len(pins):
            pins.append(f"{wheels} of NVIDIA's wheels")
        build = f"{self.torch}+{compat.variant(self.cuda)}"
        return f"The row chooses torch {build} and its wheels, in place of {listed(pins)}" if pins else ""

    @property
    def _is_same_release(self) -> bool:
        return self.pinned is None or Version(self.pinned.public) == Version(self.torch)

    @property
    def _is_on_pypi(self) -> bool:
        release = compat.release(self.torch, self.selection.architecture)
        return release is not None and release.pypi_cuda == self.cuda

    @property
    def _is_same_build(self) -> bool:
        if self.pinned is None:
            return True
        local = self.pinned.local
        return self._is_same_release and (local == compat.variant(self.cuda) if local else self._is_on_pypi)

    def _partner(self, name: str, version: Version, line: str) -> str | None:
        usual = compat.partners(self.torch, self.cuda).get(name)
        if "://" in line:
            return line if self._is_same_build else self._replace(name, version, name)
        matches_torch = version.public == usual or (self._is_same_release and (self.pinned or not usual))
        if not matches_torch:
            return self._replace(name, version, name)
        is_from_torch_index = self.has_torch_index or not self._is_on_pypi
        if version.local is None or (is_from_torch_index and version.local == compat.variant(self.cuda)):
            return line
        return self._replace(name, version, f"{name}=={version.public}")

    def _replace(self, name: str, version: Version, by: str | None) -> str | None:
        self.replaced.append(f"{name} {version}")
        return by

    def _version_in(self, line: str) -> Version | None:
        """Return the version that this line pins exactly, or None if it pins none or does not apply to the row."""
        parsed = Requirement(line)
        if not self.selection.marker_applies(str(parsed.marker or "")):
            return None
        if parsed.url:
            wheel = wheel_at(parsed.url)
            return wheel[1] if wheel else None
        for specifier in parsed.specifier:
            if specifier.operator == "==" and not specifier.version.endswith("*"):
                return Version(specifier.version)
        return None
