"""Recognises failures that the machine caused, under any runner. None of them is recorded against an image."""

import re
from dataclasses import dataclass, replace

from torchkiln import compat
from torchkiln.errors import MachineError, is_disk_full
from torchkiln.gate.launcher import Launcher, load_scripts, read_report, without_markers
from torchkiln.runners.base import FILES_DIR, Outcome
from torchkiln.runners.faults import (
    CHECK_THE_HOST,
    FREE_THE_CARD,
    LAZY_LOADING_CUDA,
    NEEDED_MIB,
    cards_that_work,
    killed_for_memory,
    needed_mib,
    nothing_arrived,
)

KILLED = re.compile(r"Signal 9 \(SIGKILL\)|Killed signal terminated program|killed by signal: Killed")
CARD_FULL = re.compile(
    "CUDA out of memory|CUDA error: out of memory|Cuda failure.*out of memory|(CUBLAS|CUDNN)_STATUS_ALLOC_FAILED"
)
# How CUDA's libraries fail when they find no room. A broken library says the same, so it takes a full card too.
MAY_BE_FULL = re.compile(
    r"\bCU[A-Z]+(_STATUS)?_(NOT_INITIALIZED|INTERNAL_ERROR|(ALLOC|ALLOCATION|INITIALIZATION|EXECUTION)_FAILED)"
    r"|Unable to find a valid cuDNN algorithm|unable to find an engine|out of memory|CUDA_ERROR_OUT_OF_MEMORY"
)
CARD_BUSY = re.compile("busy or unavailable")
CARD_BROKEN = re.compile("uncorrectable (ECC|NVLink) error|GPU has fallen off the bus")
WANTS_NEWER_DRIVER = re.compile(
    "driver on your system is too old|driver version is insufficient|compiled with an unsupported toolchain"
    "|not supported in the installed CUDA driver"
)
DRIVER_MISMATCH = re.compile(
    r"(?i:error):? 80[34]\b|unsupported display driver|forward compatibility was attempted"
    r"|SYSTEM_DRIVER_MISMATCH|COMPAT_NOT_SUPPORTED|SystemDriverMismatch|CompatNotSupported"
)
WANTS_LINK = re.compile(
    r"libcuda\.so: cannot open shared object file|libcuda\.so cannot found"
    r"|(cannot find|unable to find library) -lcuda\b"
)
SHUT_OUT = re.compile("[Pp]ermission denied|own user cannot open")
NOT_AT_HOME = re.compile("has no (torch|`python`)|No module named|command not found")  # as after `pip install --user`
START_FABRIC_MANAGER = (
    "A machine with NVSwitch gives this error (802) until NVIDIA's Fabric Manager runs, in the driver's own version. "
    "Check `systemctl status nvidia-fabricmanager` on the host."
)
IN_THEIR_OWN_WORDS = {
    r"/tmp\w*/\S+: failed to map segment from shared object": (
        "This machine does not let a library load that was just compiled.",
        "Set TMPDIR to a folder that is not mounted with `noexec`, and check `ulimit -v`.",
    ),
    r"not found \(required by /\.singularity\.d/libs/": (
        "A library that Apptainer's --nv brought from the host needs a newer glibc than the image has.",
        "Use a newer base, or gate on a host with an older system.",
    ),
    r"NCCL WARN (Could not find real path|nvml\w+(\(.*\))? failed|Failed to open libnvidia-ml)": (
        "NCCL cannot learn from this host how its cards are connected.",
        "Check that `nvidia-smi topo -m` works in a container there, and that /sys is mounted.",
    ),
    r"server socket has failed to listen.*[Aa]ddress already in use": (
        "Another program has the port on which the ranks were to meet.",
        "Run again.",
    ),
}


@dataclass(frozen=True)
class SeenCard:
    name: str
    capability: tuple[int, int]
    free_mib: int | None = None


@dataclass(frozen=True)
class Evidence:
    """Holds what inside/driver_probe.py found, without torch, in a container like the one that failed."""

    device_files: tuple[str, ...] = ()
    driver: str | None = None  # the path of the host's libcuda
    driver_cuda: tuple[int, int] | None = None  # the newest CUDA that it knows
    error: str | None = None  # the name of the driver's own error
    cards: tuple[SeenCard, ...] | None = None  # None if the driver could not be asked
    compat_error: int | None = None  # from cuInit of a forward-compatibility driver that the host put first
    lacks_link: bool = False  # the host gave libcuda.so.1, and no libcuda.so


@dataclass(frozen=True)
class Needs:
    """Describes what an image requires of the machine's driver and cards."""

    cuda: str | None = None
    archs: tuple[str, ...] = ()


def blame_from_output(outcome: Outcome, *, on_gpu: bool) -> None:
    """Raise MachineError if a job's exit code or output alone shows that the machine caused its failure."""
    output = outcome.output
    if outcome.exit_code == 137 or KILLED.search(output):
        raise killed_for_memory(output)
    if is_disk_full(output):
        raise MachineError("The container ran out of disk.", "Free some with `torchkiln clean`.", output=output)
    for words, (message, advice) in IN_THEIR_OWN_WORDS.items():
        if re.search(words, output):
            raise MachineError(message, advice, output=output)
    if on_gpu and CARD_FULL.search(output):
        raise MachineError("The GPU ran out of memory.", FREE_THE_CARD, output=output)
    if on_gpu and CARD_BUSY.search(output):
        raise MachineError("The GPU is busy, and admits no other process.", FREE_THE_CARD, output=output)
    if on_gpu and (broken := CARD_BROKEN.search(output)):
        raise MachineError(f"The GPU failed: {broken[0]}.", "Name another card with `gpu`.", output=output)


def is_stand_ins_fault(outcome: Outcome, said: str) -> bool:
    """Return whether these words of a failure may be due to a cluster running the image as a different user."""
    user = outcome.replaced_user
    return bool(user and (SHUT_OUT.search(said) or (user != "root" and NOT_AT_HOME.search(said))))


def blame_stand_in(outcome: Outcome, said: str) -> None:
    """Raise MachineError if the failure may be due to a cluster running the image as a different user."""
    if is_stand_ins_fault(outcome, said):
        raise MachineError(
            f"The image failed under a stand-in for its own user, {outcome.replaced_user}, so it has not been judged.",
            outcome.replaced_user_hint,
            output=said,
        )


def blame_after_training(launcher: Launcher, needs: Needs, outcome: Outcome) -> None:
    """Raise MachineError if the machine caused the failure of a job other than training.

    Cards that have just trained can still be unsuitable for other code.
    """
    output = without_markers(outcome.output, "GPU_EVIDENCE")
    blame_from_output(replace(outcome, output=output), on_gpu=launcher.gpus is not None)
    blame_stand_in(outcome, output)
    if not launcher.gpus:
        return
    if "no kernel image is available" in output or WANTS_NEWER_DRIVER.search(output):
        blame_from_driver_probe(launcher, needs, outcome)
    elif _evidence(outcome.output) or any(sign.search(output) for sign in (DRIVER_MISMATCH, WANTS_LINK, MAY_BE_FULL)):
        evidence = _ask_driver_probe(launcher, outcome)
        _blame_delivery(evidence, launcher.gpus.count, output)
        _blame_shortage(evidence, needs, output)


def blame_from_driver_probe(launcher: Launcher, needs: Needs, failed: Outcome) -> None:
    """Raise MachineError unless the failed job had working cards that this image should be able to use."""
    output = without_markers(failed.output, "GPU_EVIDENCE")
    evidence = _ask_driver_probe(launcher, failed)
    _blame_delivery(evidence, launcher.gpus.count if launcher.gpus else 0, output)
    _blame_mismatch(evidence, needs, output)
    _blame_shortage(evidence, needs, output)


def _ask_driver_probe(launcher: Launcher, failed: Outcome) -> Evidence:
    evidence = _evidence(failed.output)
    # The image's own NVIDIA_DRIVER_CAPABILITIES may be what kept the driver out.
    if evidence is None or (evidence.device_files and evidence.driver is None):
        env = {"NVIDIA_DRIVER_CAPABILITIES": "compute,utility", "LD_PRELOAD": ""}
        nearby = replace(launcher, node=failed.node)
        said = nearby.run_python(f"{FILES_DIR}/driver_probe.py", files=load_scripts("driver_probe.py"), env=env).output
        evidence = _evidence(said)
        if evidence is None:
            # Inspection has just run this Python without a GPU, so the GPU is what made the difference.
            message = "With a GPU, the container could not even say what it had been given."
            output = without_markers(failed.output, "GPU_EVIDENCE")
            raise MachineError(message, CHECK_THE_HOST, output=f"{output}\n{said}")
    return evidence


def _evidence(output: str) -> Evidence | None:
    return read_report(Evidence, output, "GPU_EVIDENCE")


def _blame_delivery(evidence: Evidence, gpus: int, output: str) -> None:
    if not evidence.device_files:
        raise nothing_arrived("device", output=output)
    if evidence.driver is None:
        raise nothing_arrived("driver", output=output)
    if evidence.error in ("CUDA_ERROR_OUT_OF_MEMORY", "CUDA_ERROR_DEVICE_UNAVAILABLE"):
        raise MachineError(f"The GPU is full or busy ({evidence.error}).", FREE_THE_CARD, output=output)
    if evidence.error:
        advice = START_FABRIC_MANAGER if evidence.error == "CUDA_ERROR_SYSTEM_NOT_READY" else CHECK_THE_HOST
        raise MachineError(f"The host's driver fails even without torch: {evidence.error}.", advice, output=output)
    if evidence.cards is not None and len(evidence.cards) < gpus:
        message = f"Only {len(evidence.cards)} of the {gpus} GPUs that were asked for arrived in the container."
        raise MachineError(message, CHECK_THE_HOST, output=output)
    if evidence.compat_error:
        raise MachineError(
            "NVIDIA's Container Toolkit put the image's forward-compatibility driver before the host's, and it fails "
            f"on this card and driver: CUDA error {evidence.compat_error}.",
            "Update the host's driver. Or turn the toolkit's hook off: with CDI, run `nvidia-ctk cdi generate` with "
            "`--disable-hook enable-cuda-compat`; otherwise set `features.disable-cuda-compat-lib-hook` in its "
            "config.toml.",
            output=output,
        )


def _blame_shortage(evidence: Evidence, needs: Needs, output: str) -> None:
    """Raise MachineError if the host lacks libcuda.so or free memory, and the job failed for that reason."""
    if evidence.lacks_link and WANTS_LINK.search(output):
        raise MachineError(
            "The host gave the container its driver as libcuda.so.1 only. cuDNN 8 and Triton also need libcuda.so.",
            "Update NVIDIA's Container Toolkit to 1.17 or later, and run `nvidia-ctk cdi generate` again. Under WSL 2, "
            "CDI never makes that link: use the toolkit's legacy mode, or gate on a Linux host.",
            output=output,
        )
    if not MAY_BE_FULL.search(output):
        return
    is_lazy = evidence.driver_cuda is None or evidence.driver_cuda >= LAZY_LOADING_CUDA
    needed = needed_mib(needs.cuda, driver_loads_lazily=is_lazy)
    for card in evidence.cards or ():
        if card.free_mib is not None and card.free_mib < needed:
            message = f"The {card.name} has only {card.free_mib} MiB free, and this image needs {needed}."
            raise MachineError(message, FREE_THE_CARD, output=output)


def _blame_mismatch(evidence: Evidence, needs: Needs, output: str) -> None:
    if needs.cuda and evidence.driver_cuda and _too_old(evidence.driver_cuda, needs.cuda, output):
        driver = compat.toolkit_driver(needs.cuda)
        raise MachineError(
            "The host's driver goes up to CUDA {}.{}, too old for this image's {}.".format(
                *evidence.driver_cuda, needs.cuda
            ),
            f"Use a host with {f'driver {driver} or later' if driver else f'a driver for CUDA {needs.cuda}'}.",
            output=output,
        )
    for card in evidence.cards or ():
        if needs.archs and not compat.runs_on(needs.archs, card.capability):
            raise MachineError(
                "This image has no kernels for the host's {} (sm_{}{}).".format(card.name, *card.capability),
                f"{cards_that_work(needs.archs)} If it must run on this card, add the card to `target_gpus`.".strip(),
                output=output,
            )
        if card.free_mib is not None and card.free_mib < NEEDED_MIB:
            raise MachineError(f"The {card.name} has only {card.free_mib} MiB free.", FREE_THE_CARD, output=output)


def _too_old(driver_cuda: tuple[int, int], cuda: str, output: str) -> bool:
    """Return whether the driver is too old for this CUDA.

    An older driver of the same major version mostly works, so it counts only if CUDA itself complained.
    """
    wanted = compat.numbers(cuda)[:2]
    return driver_cuda < wanted and (driver_cuda[0] < wanted[0] or bool(WANTS_NEWER_DRIVER.search(output)))
