"""Lists the runners that a row may name, and what each needs. No other file lists them."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Literal

from torchkiln.runners.base import Runner


@dataclass(frozen=True)
class RunnerKind:
    path: str  # "module:Class". It is imported only for a row that asks for it, as its client may be an extra.
    image_from: Literal["engine", "registry"]
    has_scheduler: bool = False  # it queues for its cards, so the gates of several rows may wait side by side
    takes_any_image: bool = False  # it needs no settings from a row, so `check` can use it


RUNNERS = {
    "docker": RunnerKind("torchkiln.runners.docker.runner:DockerRunner", "engine", takes_any_image=True),
    "kubernetes": RunnerKind("torchkiln.runners.kubernetes.runner:KubernetesRunner", "registry", has_scheduler=True),
    "apptainer": RunnerKind("torchkiln.runners.apptainer.runner:ApptainerRunner", "registry", takes_any_image=True),
    "slurm": RunnerKind("torchkiln.runners.slurm:SlurmRunner", "registry", has_scheduler=True),
}
# It also inspects an image on the machine that built it, whichever runner trains it.
DEFAULT_RUNNER = "docker"


def runner_class(name: str) -> type[Runner]:
    found: type[Runner] = resolve_name(RUNNERS[name].path)
    return found
