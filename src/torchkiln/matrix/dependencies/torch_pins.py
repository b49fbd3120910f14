"""A project pins the torch that it was last run with. The row chooses its own, and the wheels that go with that."""

import re
from dataclasses import dataclass, field

from packaging.requirements import Requirement
from packaging.version import Version

from torchkiln import compat
from torchkiln.matrix.dependencies.declared import Selection, is_pytorch_org, is_torch_index
from torchkiln.matrix.requirements import beside_torch, name_of, wheel_at
from torchkiln.target import NO_CUDA
from torchkiln.wording import listed

PARTNERS = ("torchvision", "torchaudio")
TRITONS = ("triton", "pytorch-triton", "pytorch-triton-rocm", "triton-rocm")
CUDA_WHEEL = re.compile(
    r"cuda-(toolkit|bindings)|nvidia-(cublas|cuda-(cupti|nvrtc|runtime)|cudnn|cufft|cufile|curand|cusolver"
    r"|cusparse|cusparselt|nccl|nvjitlink|nvshmem|nvtx)(-cu\d+)?"
)
# Some releases of torch need their own range of these. Their pins hold where the row's torch allows.
YIELDING = ("sympy", "setuptools")


def goes_with_torch(name: str) -> bool:
    return name in ("torch", *PARTNERS, *TRITONS) or bool(CUDA_WHEEL.fullmatch(name))


def is_torch_build(name: str, index: str) -> bool:
    """Return whether a lock took this package from PyTorch's index, whose builds the row replaces by its own.

    A private index may have the same layout as a mirror of that index, so there only torch's own packages count.
    """
    return is_pytorch_org(index) or (is_torch_index(index) and goes_with_torch(name))


@dataclass
class TorchPins:
    torch: str
    cuda: str
    selection: Selection
    has_torch_index: bool
    pinned: Version | None = None  # the project's torch
    replaced: list[str] = field(default_factory=list)
    preferred: list[str] = field(default_factory=list)

    def look_for_torch(self, line: str) -> None:
        """Every line must come here before any is fitted."""
        if name_of(line) == "torch":
            self.pinned = self._version_in(line) or self.pinned

    def fitted(self, line: str) -> str | None:
        """What is left of a requirement of the project's. ConfigError for a range that rules out the row's torch."""
        name = name_of(line)
        is_of_torch = name in ("torch", *PARTNERS, *TRITONS, *YIELDING) or CUDA_WHEEL.fullmatch(name)
        version = self._version_in(line) if is_of_torch else None
        if version is None:
            return beside_torch(line, self.torch, self.cuda, self.selection.python, self.selection.architecture)
        if name == "torch":
            if "://" in line and self._is_same_release and version.local in (None, compat.variant(self.cuda)):
                return line
            extras = ",".join(sorted(Requirement(line).extras))
            rest = f"torch[{extras}]" if extras else None
            agrees = self._is_same_build and version in (self.pinned, Version(self.torch))
            return rest if agrees else self._replace(name, version, rest)
        if name in PARTNERS:
            return self._partner(name, version, line)
        if name in YIELDING:
            if self._is_same_release:
                return line
            self.preferred.append(f"{name}=={version}")
            return name
        suits = self._is_same_build or (name in TRITONS and self._is_same_release and self.cuda != NO_CUDA)
        return line if suits and (not version.local or self.pinned is None) else self._replace(name, version, None)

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
        goes_with_torch = version.public == usual or (self._is_same_release and (self.pinned or not usual))
        if not goes_with_torch:
            return self._replace(name, version, name)
        is_from_torch_index = self.has_torch_index or not self._is_on_pypi
        if version.local is None or (is_from_torch_index and version.local == compat.variant(self.cuda)):
            return line
        return self._replace(name, version, f"{name}=={version.public}")

    def _replace(self, name: str, version: Version, by: str | None) -> str | None:
        self.replaced.append(f"{name} {version}")
        return by

    def _version_in(self, line: str) -> Version | None:
        """Of an exact pin that applies to the row."""
        parsed = Requirement(line)
        if not self.selection.suits(str(parsed.marker or "")):
            return None
        if parsed.url:
            wheel = wheel_at(parsed.url)
            return wheel[1] if wheel else None
        for specifier in parsed.specifier:
            if specifier.operator == "==" and not specifier.version.endswith("*"):
                return Version(specifier.version)
        return None
