"""Inspection: the probe collects facts inside an image, and the checks judge them outside."""

from dataclasses import dataclass

from torchkiln.gate.findings import Finding
from torchkiln.gate.runner import Runner, Subject
from torchkiln.matrix.row import Claims


@dataclass(frozen=True)
class Contents:
    """What an image holds, as far as the probe could see."""

    torch: str | None = None  # without its local part
    cuda: str | None = None  # "11.7", or "cpu"
    python: str | None = None
    cudnn: str | None = None
    archs: tuple[str, ...] = ()
    oldest_driver: str | None = None
    glibc: str | None = None
    nvcc: str | None = None

    @property
    def summary(self) -> str:
        real = [arch for arch in self.archs if arch.startswith("sm_")]
        parts = [
            self.torch and f"torch {self.torch}",
            self.cuda and ("CPU build" if self.cuda == "cpu" else f"CUDA {self.cuda}"),
            self.cudnn and f"cuDNN {self.cudnn}",
            real and " to ".join(dict.fromkeys([real[0], real[-1]])),
            self.nvcc and f"nvcc {self.nvcc}",
            not self.torch and self.glibc and f"glibc {self.glibc}",
        ]
        return ", ".join(part for part in parts if isinstance(part, str) and part) or "no torch"


@dataclass(frozen=True)
class Inspection:
    contents: Contents
    findings: tuple[Finding, ...]
    python: tuple[str, ...] = ("python",)  # the command that starts the Python that has torch
    through_entrypoint: bool = False  # that command works only after the image's own entrypoint


def inspect(runner: Runner, image: Subject, claims: Claims, timeout: float) -> Inspection:
    raise NotImplementedError
