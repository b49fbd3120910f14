"""Describes what an image is built for: a CPU architecture, and a CUDA version or none."""

from dataclasses import dataclass

NO_CUDA = "cpu"  # what users, locks and JSON write in place of a CUDA version


@dataclass(frozen=True)
class Architecture:
    name: str  # in OCI, Docker and Kubernetes
    uname: str  # in `uname -m`, wheel tags and environment markers

    @property
    def platform(self) -> str:
        return f"linux/{self.name}"


AMD64 = Architecture("amd64", "x86_64")
ARM64 = Architecture("arm64", "aarch64")
ARCHITECTURES = {each.platform: each for each in (AMD64, ARM64)}


def architecture_named(name: str) -> Architecture | None:
    """Return the architecture with this OCI or `uname` name, or None."""
    return next((each for each in ARCHITECTURES.values() if name in (each.name, each.uname)), None)


@dataclass(frozen=True)
class Target:
    architecture: Architecture
    cuda: str | None  # "11.7", or None for no accelerator

    @classmethod
    def parse(cls, cuda: str, architecture: Architecture = AMD64) -> "Target":
        """Return the target for a validated `cuda` value, which is a dotted version or "cpu"."""
        return cls(architecture, None if cuda == NO_CUDA else cuda)

    @property
    def has_cuda(self) -> bool:
        return self.cuda is not None

    @property
    def id_part(self) -> str:
        """Return the target as ids, tags and nox sessions spell it: "cuda11.7" or "cpu"."""
        return f"cuda{self.cuda}" if self.has_cuda else NO_CUDA

    @property
    def description(self) -> str:
        """Return the target as messages spell it after "built for": "CUDA 11.7" or "the CPU"."""
        return f"CUDA {self.cuda}" if self.has_cuda else "the CPU"
