"""Defines the errors about the machine that both the runners and the gate report."""

from collections.abc import Iterable

from torchkiln import compat
from torchkiln.errors import MachineError
from torchkiln.runners.base import OutOfResources

NEEDED_MIB = 1024
NEEDED_MIB_WITH_ALL_KERNELS = 2560  # a context that holds every kernel of torch and cuDNN can take 1.7 GB
LAZY_LOADING_CUDA = (11, 7)  # from here on a context holds only the kernels that are used
FREE_THE_CARD = "Wait for the card's other work (`nvidia-smi` lists it), or name another with `gpu` or TORCHKILN_GPU."
CHECK_THE_HOST = (
    "The fault is the host's, and the image has not been judged. Check that `nvidia-smi` works there, and then in a "
    "container: with `docker run --rm --gpus all debian:bookworm-slim nvidia-smi`, or `apptainer exec --nv`. "
    "On Kubernetes, check the node's device plugin."
)


def nothing_arrived(what: str, *, output: str = "") -> MachineError:
    return MachineError(
        f"The request for a GPU was accepted, but no {what} arrived in the container.", CHECK_THE_HOST, output=output
    )


def killed_for_memory(output: str) -> MachineError:
    return OutOfResources(
        "The container was killed, as happens when the machine runs out of memory.",
        "Give the engine, the pod or the job 4 GB of memory or more, or run fewer rows at once.",
        output=output,
    )


def needed_mib(cuda: str | None, *, driver_loads_lazily: bool) -> int:
    """Return how many MiB of free memory the gate needs on a card."""
    version = compat.numbers(cuda or "")
    if not driver_loads_lazily or () < version < LAZY_LOADING_CUDA:
        return NEEDED_MIB_WITH_ALL_KERNELS
    return NEEDED_MIB


def cards_that_work(archs: Iterable[str]) -> str:
    names = compat.gpus_for(archs)
    return f"It runs on: {', '.join(names)}." if names else ""
