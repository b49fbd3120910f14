"""What a lock's header says that its row asked for, and whether the lock's pins give that."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Literal

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import BaseModel, ConfigDict, Field

from torchkiln import compat
from torchkiln.compat.torch_extra import requirements_on_linux
from torchkiln.errors import ConfigError
from torchkiln.matrix.requirements import MAX_LENGTH, name_of
from torchkiln.target import AMD64, ARCHITECTURES, NO_CUDA, Architecture
from torchkiln.wording import quoted

# Markers that cannot be evaluated from the header, which lacks Python's patch number and uv's other assumptions.
_UNKNOWN_MARKER = re.compile(r"python_full_version|implementation_version|platform_release|platform_version|extra")
# Fields of `Dependencies`. A header has each only if it is not empty.
OTHER_LISTS = ("constraints", "overrides", "preferred", "test_packages", "test_preferred")
# In bytes. A torch wheel that bundles CUDA's libraries has over 2 GB, and one for the CPU about 100 MB.
_SMALLEST_WITH_CUDA = 1_000_000_000


class Request(BaseModel):
    """Describes what a lock's header says that its row asked for, and checks that the lock's pins provide it."""

    model_config = ConfigDict(extra="allow", frozen=True)

    cuda: str = Field(pattern=r"^(cpu|[0-9]{1,2}\.[0-9]{1,3})$")
    torch: str = Field(pattern=r"^[0-9][0-9a-z.]{0,60}$")
    python: str = Field(pattern=r"^[0-9]\.[0-9]{1,3}$")
    flavor: str
    packages: list[Annotated[str, Field(max_length=MAX_LENGTH)]]
    overrides: list[Annotated[str, Field(max_length=MAX_LENGTH)]] = []
    source_packages: dict[str, dict[str, str | list[str]]] = {}
    platform: Literal["linux/amd64", "linux/arm64"] = "linux/amd64"

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.platform]

    def check_packages(self, versions: Mapping[str, str]) -> None:
        """Raise ConfigError unless each requested package has a matching pin.

        `versions` has each pin's version or URL.
        """
        wanted = requirements_on_linux(
            [f"torch=={self.torch}", *self.packages], self.python, architecture=self.architecture
        )
        urls = {(name_of(each), word) for each in self.packages for word in re.findall(r"https?://\S+", each)}
        overridden = set(map(name_of, self.overrides))
        if "torch" not in versions:
            raise ConfigError("is cut off, or has lost a pin: it has no torch.")
        for each in wanted:
            name = canonicalize_name(each.name)
            if name in overridden or _UNKNOWN_MARKER.search(str(each.marker)):
                continue
            if name not in versions:
                raise ConfigError(f"is cut off, or has lost a pin: it has no {name}.")
            if (name, versions[name]) not in urls and not _allows(each, versions[name]):
                raise ConfigError(f"has {name} {quoted(versions[name])}, and is for {quoted(str(each))}.")

    def check_build(self, version: str, variant: str | None) -> None:
        """Raise ConfigError if the pinned torch is for another CUDA.

        `variant` is its folder in the torch index, if any.
        """
        if "://" in version:
            return
        builds = {*re.findall(r"\+(cpu|cu[0-9]+)", version), *filter(None, [variant])}
        release = compat.release(self.torch, self.architecture)
        if not builds and release and release.pypi_cuda:
            builds = {compat.variant(release.pypi_cuda)}
        if others := builds - {compat.variant(self.cuda)}:
            raise ConfigError(f"has torch's build for {min(others)}, and is for {compat.variant(self.cuda)}.")

    def check_has_cuda(self, version: str, size: int, names: Collection[str]) -> None:
        """Raise ConfigError if a CUDA row on arm64 pins a CPU-only torch.

        PyTorch's index also lists the CPU's aarch64 wheels in its CUDA folders, under names that do not show it.
        """
        if self.architecture == AMD64 or self.cuda == NO_CUDA or "://" in version or "+cu" in version:
            return
        if size < _SMALLEST_WITH_CUDA and not any(name.startswith("nvidia-cudnn") for name in names):
            raise ConfigError(f"has torch's {self.architecture.uname} build for the CPU, and is for CUDA {self.cuda}.")


def _allows(requirement: Requirement, version: str) -> bool:
    try:
        return not requirement.url and requirement.specifier.contains(Version(version), prereleases=True)
    except ValueError:
        return False
