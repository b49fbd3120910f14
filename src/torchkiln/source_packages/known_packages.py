"""Knows what some well-known packages need in order to compile. The data is in known_packages.toml."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources

import tomli

from torchkiln.compat import Capability, capability, numbers


@dataclass(frozen=True)
class BuildNeeds:
    """Lists what one package needs in order to compile. known_packages.toml explains each field."""

    env: Mapping[str, str] = field(default_factory=dict)
    build_requires: Sequence[str] = ()
    links: Sequence[str] = ()
    gb_per_job: float = 4
    oldest_gpu: str = "1.0"
    oldest_gpu_from: str = ""
    no_kernels_from: str = ""
    needs_cuda: bool = False
    repository: str = ""

    def has_no_kernels(self, version: str) -> bool:
        return bool(self.no_kernels_from) and numbers(version) >= numbers(self.no_kernels_from)

    def supports(self, gpu: Capability, version: str = "") -> bool:
        return gpu >= capability(self.oldest_gpu) or numbers(version) < numbers(self.oldest_gpu_from)

    def env_for(self, gpus: Iterable[Capability]) -> dict[str, str]:
        majors = sorted({gpu[0] for gpu in gpus if self.supports(gpu)})
        dotted = ";".join(f"{major}.0" for major in majors)
        return {name: value.format(families=dotted.replace(".", ""), dotted=dotted) for name, value in self.env.items()}


def needs_of(package: str) -> BuildNeeds:
    return _known().get(package, BuildNeeds())


def is_known(package: str) -> bool:
    """Return whether the package is in known_packages.toml. All of those have CUDA kernels."""
    return package in _known()


@cache
def _known() -> dict[str, BuildNeeds]:
    text = (resources.files(__package__) / "known_packages.toml").read_text(encoding="utf-8")
    return {name: BuildNeeds(**facts) for name, facts in tomli.loads(text).items()}
