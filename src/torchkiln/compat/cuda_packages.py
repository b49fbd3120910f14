"""Finds the releases of CUDA-dependent packages, such as jax, that fit a row. The data is in cuda_packages.toml."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

import tomli

from torchkiln.compat import numbers
from torchkiln.target import Target

_FIRST_TORCH_WITH_CUDNN_9 = (2, 4)


@dataclass(frozen=True)
class CudaPackages:
    """Says which builds of other packages can use the CUDA and cuDNN libraries of one build of torch."""

    torch: str
    target: Target

    @property
    def description(self) -> str:
        return f"CUDA {self.target.cuda} with cuDNN {self._cudnn}"

    def limits(self) -> dict[str, str | None]:
        """Return the range of usable releases for each package whose CUDA depends on its release.

        None means no release.
        """
        limits = {}
        for name, facts in self._tables("by_release").items():
            build = self._build_in(facts)
            limits[name] = build["releases"] if build else None
        return limits

    def other_major(self, name: str) -> int | None:
        """Return the CUDA major version in this package's name, if that is not the row's."""
        for facts in self._tables("by_name").values():
            if (found := re.fullmatch(facts["pattern"], name)) and int(found[1]) != self._major:
                return int(found[1])
        return None

    def is_build_of(self, family: str, name: str) -> bool:
        """Return whether this package is one of the CUDA builds of a family such as jax."""
        return bool(re.fullmatch(_facts()["by_name"][family]["pattern"], name))

    def replacement(self, name: str) -> str | None:
        """Return the requirement to suggest instead of an unusable package: its build for this CUDA, or for the CPU."""
        if name in _facts()["by_release"]:
            otherwise = _facts()["by_release"][name].get("otherwise", "")
            return str(otherwise).format(major=self._major) or None
        for family, facts in _facts()["by_name"].items():
            if name == family or self.is_build_of(family, name):
                build = self._build_in(facts)
                return str(build["write"]) if build else facts.get("otherwise")
        return None

    @property
    def _major(self) -> int:
        return numbers(self.target.cuda or "0")[0]

    @property
    def _cudnn(self) -> int:
        if self._major < 11:
            return 7
        return 9 if numbers(self.torch) >= _FIRST_TORCH_WITH_CUDNN_9 else 8

    def _tables(self, kind: str) -> dict[str, Mapping[str, Any]]:
        if not self.target.has_cuda or self._major > _facts()["newest_cuda"]:
            return {}
        machine = self.target.architecture.name
        return {name: facts for name, facts in _facts()[kind].items() if facts.get("only_on", machine) == machine}

    def _build_in(self, facts: Mapping[str, Any]) -> Mapping[str, Any] | None:
        for build in facts["builds"]:
            if build["cuda"] in (self.target.cuda, str(self._major)) and build.get("cudnn", self._cudnn) == self._cudnn:
                return dict(build)
        return None


@cache
def _facts() -> dict[str, Any]:
    return tomli.loads((resources.files(__package__) / "cuda_packages.toml").read_text(encoding="utf-8"))
