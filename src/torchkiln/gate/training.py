"""Trains on MNIST in the image, and checks the training's report against the row."""

import random
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import resources

from torchkiln.compat import numbers
from torchkiln.errors import ImageError, MachineError
from torchkiln.files import shipped
from torchkiln.gate.host_faults import Needs, blame_from_driver_probe, blame_from_output, blame_stand_in
from torchkiln.gate.launcher import Launcher, load_scripts, portable_bytes, read_report, without_markers
from torchkiln.row import Claims
from torchkiln.runners.base import FILES_DIR, Outcome
from torchkiln.target import NO_CUDA

MIN_ACCURACY = 0.95
DIGITS = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
NCCL_FAILED = re.compile(r"NCCL (error|WARN|timeout|communicator)|nccl\w+Error|collective operation timeout")
# The image may be set up for a cluster's network, and the gate has only loopback. NVLink and PCIe are still used.
ON_LOOPBACK = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo"}
OVER_SOCKETS = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}


@dataclass(frozen=True)
class Training:
    on_gpu: bool
    device: str
    accuracy: float
    seconds: float


@dataclass(frozen=True)
class Report:
    """This is the line that train/mnist.py prints under --json."""

    ok: bool
    error: str | None
    message: str
    device_type: str
    devices: tuple[str, ...]
    world_size: int
    backend: str | None
    accuracy: float
    seconds: float
    torch: str
    cuda: str | None
    python: str


def training_files() -> dict[str, bytes]:
    packaged = resources.files("torchkiln") / "train"  # in a zipapp it has no path
    folder = packaged if packaged.is_dir() else shipped("train")
    return {name: portable_bytes(folder / name) for name in ("mnist.py", *DIGITS)}


def train(launcher: Launcher, claims: Claims, needs: Needs) -> Training:
    """Train in the image. Raise ImageError if the image is at fault, and MachineError if the machine is."""
    outcome = _launch(launcher, {})
    report = read_report(Report, outcome.output, "MNIST_REPORT")
    if report is None or not report.ok or outcome.exit_code != 0:
        raise _failure(launcher, outcome, report, needs)
    if objection := _objection(report, launcher, claims):
        raise ImageError(objection, output=without_markers(outcome.output, "GPU_EVIDENCE"))
    names = list(dict.fromkeys(report.devices))
    device = f"{report.world_size} × {names[0]}" if report.world_size > 1 and len(names) == 1 else ", ".join(names)
    return Training(launcher.gpus is not None, device, report.accuracy, report.seconds)


def torchrun_arguments(ranks: int) -> tuple[str, ...]:
    """Return Python's arguments that start torchrun, in a form that torch 1.9 accepts too.

    The ranks meet on loopback, as the container has no other network.
    """
    port = random.randrange(20_000, 29_000)  # in place, torch's usual one may be taken
    return (
        *("-m", "torch.distributed.run", "--nnodes=1", f"--nproc_per_node={ranks}", "--max_restarts=0"),
        *("--master_addr=127.0.0.1", f"--master_port={port}"),
    )


def _ranks(launcher: Launcher) -> int:
    return launcher.gpus.count if launcher.gpus else 1


def _launch(launcher: Launcher, extra_env: Mapping[str, str]) -> Outcome:
    arguments = [f"{FILES_DIR}/mnist.py", "--json", f"--min-accuracy={MIN_ACCURACY}"]
    if _ranks(launcher) > 1:
        arguments = [*torchrun_arguments(_ranks(launcher)), *arguments, "--backend=nccl"]
        env = ON_LOOPBACK
    else:
        arguments += [] if launcher.gpus else ["--no-cuda"]
        env = {"WORLD_SIZE": "1", "RANK": "0"}  # an image made for a cluster may set others
    files = training_files()
    if launcher.gpus:  # another container may get other cards, so the driver probe looks at these first
        arguments, files = [f"{FILES_DIR}/driver_probe.py", *arguments], files | load_scripts("driver_probe.py")
    return launcher.run_python(*arguments, files=files, env={**env, **extra_env})


def _objection(report: Report, launcher: Launcher, claims: Claims) -> str:
    """Return what is wrong with a report that claims a pass, or an empty string."""
    asked = "cuda" if launcher.gpus else "cpu"
    if report.device_type != asked:
        return f"Training was asked of {asked}, but ran on {report.device_type}."
    if not MIN_ACCURACY <= report.accuracy <= 1:
        return f"Training reached {report.accuracy:.1%}, and the gate asks for {MIN_ACCURACY:.0%}."
    if report.world_size != _ranks(launcher) or len(report.devices) != _ranks(launcher):
        return f"Training was given {_ranks(launcher)} devices, but used {min(report.world_size, len(report.devices))}."
    if _ranks(launcher) > 1 and report.backend != "nccl":
        return f"The GPUs trained together over {report.backend}, not NCCL."
    for name, claimed, seen in [
        ("torch", claims.torch, report.torch),
        ("CUDA", claims.cuda, report.cuda or NO_CUDA),
        ("Python", claims.python, report.python),
    ]:
        if claimed and not _agrees(claimed, seen):
            return f"Training ran with {name} {seen}, but the image should hold {claimed}."
    return ""


def _agrees(claimed: str, seen: str) -> bool:
    """Return whether two versions match in the parts that both have: 3.10 matches 3.10.15, and not 3.1."""
    if not numbers(claimed) or not numbers(seen):
        return claimed == seen
    return all(ours == theirs for ours, theirs in zip(numbers(claimed), numbers(seen), strict=False))


def _failure(launcher: Launcher, outcome: Outcome, report: Report | None, needs: Needs) -> ImageError:
    shown = replace(outcome, output=without_markers(outcome.output, "GPU_EVIDENCE"))
    blame_from_output(shown, on_gpu=launcher.gpus is not None)
    blame_stand_in(shown, report.message if report else shown.output)
    hint = ""
    # A model that came as far as a poor accuracy had its GPU.
    if launcher.gpus and not (report and report.error == "accuracy"):
        blame_from_driver_probe(launcher, needs, outcome)
        _blame_links(launcher, shown)
        hint = "The GPU and its driver did reach the container, so the fault is in the image."
    if report and not report.ok:
        message = "Training failed: " + report.message.partition("\n")[0]
    elif outcome.exit_code == 0:
        message = "Training ended without its report, so nothing shows that it ran."
    else:
        message = f"Training {launcher.ending(outcome)}."
    return ImageError(message, hint, output=shown.output)


def _blame_links(launcher: Launcher, failed: Outcome) -> None:
    """Raise MachineError if the cards can train together only when NCCL avoids the host's direct links."""
    if _ranks(launcher) == 1 or not (failed.exit_code is None or NCCL_FAILED.search(failed.output)):
        return
    again = _launch(replace(launcher, node=failed.node), OVER_SOCKETS)
    report = read_report(Report, again.output, "MNIST_REPORT")
    if again.exit_code == 0 and report and report.ok:
        raise MachineError(
            "The GPUs train together only with NCCL_P2P_DISABLE=1 and NCCL_SHM_DISABLE=1, so the host's links between "
            "them are at fault.",
            "Check the host's PCIe ACS and IOMMU settings and its /dev/shm, or gate on one GPU.",
            output=failed.output,
        )
