"""Checks that the image can reach the host's NVIDIA driver under Docker, enroot and Kubernetes."""

import posixpath
import re
from collections.abc import Iterator, Mapping

from torchkiln.gate.checks.facts import Case, DriverFile
from torchkiln.gate.findings import Finding, listed

_GKE_FOLDER = "/usr/local/nvidia/lib64"
_GPUS_IN_A_NODE = 8


def is_legacy(env: Mapping[str, str]) -> bool:
    """Return whether NVIDIA's runtime treats this as a legacy image.

    It gives such an image every device and capability, and requires a driver for its CUDA_VERSION.
    """
    return bool(env.get("CUDA_VERSION")) and not env.get("NVIDIA_REQUIRE_CUDA")


def devices_hidden(case: Case) -> Iterator[Finding]:
    value = case.facts.env.get("CUDA_VISIBLE_DEVICES", case.image.env.get("CUDA_VISIBLE_DEVICES"))
    if value is None:
        return
    fix = "Do not set it in the image. If only a build step needs it, set it on that RUN line."
    devices = [each.strip() for each in value.split(",")]
    if devices[0] != "0":  # CUDA stops at the first entry that is not a device, and one GPU is always number 0
        seen = f'CUDA_VISIBLE_DEVICES="{value}" hides the GPU, so training runs on the CPU and says nothing.'
        yield Finding("devices-hidden", "error", seen, fix)
    elif len(devices) < _GPUS_IN_A_NODE:
        yield Finding("devices-hidden", "warning", f'CUDA_VISIBLE_DEVICES="{value}" hides every further GPU.', fix)


def devices_not_requested(case: Case) -> Iterator[Finding]:
    value = case.image.env.get("NVIDIA_VISIBLE_DEVICES")
    if value in ("", "void", "none") or (value is None and not is_legacy(case.image.env)):
        yield Finding(
            "devices-not-requested",
            "warning",
            f"NVIDIA_VISIBLE_DEVICES is {_shown(value)}, so enroot and --runtime=nvidia give the container no GPU.",
            "Add `ENV NVIDIA_VISIBLE_DEVICES=all`.",
        )


def compute_capability(case: Case) -> Iterator[Finding]:
    value = case.image.env.get("NVIDIA_DRIVER_CAPABILITIES")
    if value is None and is_legacy(case.image.env):
        return
    if not {"compute", "all"} & {each.strip() for each in (value or "").split(",")}:
        # Docker's --gpus fills the variable in only where the image does not set it.
        where = "`docker run --gpus`, --runtime=nvidia and enroot leave" if value else "enroot leaves"
        yield Finding(
            "no-compute-capability",
            "error" if value else "warning",
            f"NVIDIA_DRIVER_CAPABILITIES is {_shown(value)}, so {where} out the CUDA driver.",
            "Add `ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility`.",
        )


def _shown(value: str | None) -> str:
    return "not set" if value is None else f'"{value}"'


def kubernetes_path(case: Case) -> Iterator[Finding]:
    folders = re.split("[:;]", case.facts.env.get("LD_LIBRARY_PATH", ""))
    if _GKE_FOLDER not in map(posixpath.normpath, folders):
        yield Finding(
            "no-kubernetes-driver-path",
            "warning",
            f"LD_LIBRARY_PATH lacks {_GKE_FOLDER}, where GKE mounts the driver, so torch sees no GPU there.",
            f"Add `ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:{_GKE_FOLDER}:$LD_LIBRARY_PATH`.",
        )


def _places(files: list[DriverFile]) -> str:
    return listed(each.path if each.source == "system" else f"{each.path} (through {each.source})" for each in files)


def stub(case: Case) -> Iterator[Finding]:
    stubs = [
        each
        for each in case.facts.driver_files
        if each.kind == "stub" and (each.before_host or each.source == "system")
    ]
    fix = "Keep the stubs off the loader's path. To link against them, use LIBRARY_PATH or -L."
    if hiding := [each for each in stubs if each.name != "libcuda.so"]:
        seen = f"The toolkit's stub hides the real driver (CUDA error 34): {_places(hiding)}."
        yield Finding("stub-driver-on-path", "error", seen, fix)
    elif stubs:
        seen = f"Code that opens the driver as libcuda.so, as cuDNN 8 does, gets the toolkit's stub: {_places(stubs)}."
        yield Finding("stub-driver-on-path", "warning", seen, fix)


def compat_driver(case: Case) -> Iterator[Finding]:
    first = [
        each
        for each in case.facts.driver_files
        if each.kind == "compat" and each.name == "libcuda.so.1" and (each.before_host or each.source == "system")
    ]
    if first:
        # Which of two folders in ld.so.conf wins depends on how the host mounts its driver.
        is_certain = any(each.source not in ("ld.so.conf", "system") for each in first)
        yield Finding(
            "compat-driver-first",
            "error" if is_certain else "warning",
            f"The forward-compatibility driver comes before the host's, which fails on a newer driver "
            f"or a GeForce card (CUDA errors 803 and 804): {_places(first)}.",
            "Take that folder off the loader's path. NVIDIA's runtime adds it on the hosts that need it.",
        )


def baked_in(case: Case) -> Iterator[Finding]:
    files = [each for each in case.facts.driver_files if each.kind == "driver" and each.name != "libcuda.so"]
    fix = "Remove it, and install no driver package in an image. Nor `docker commit` a container that had a GPU."
    if hiding := [each for each in files if each.before_host and each.source != "ld.so.conf"]:
        yield Finding("driver-baked-in", "error", f"A driver in the image hides the host's: {_places(hiding)}.", fix)
    elif present := [each for each in files if each.source in ("system", "ld.so.conf")]:
        seen = f"Part of a driver is in the image, and clashes with the host's on some hosts: {_places(present)}."
        yield Finding("driver-baked-in", "warning", seen, fix)
