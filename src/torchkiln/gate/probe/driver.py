"""Finds files of NVIDIA's driver in the image, and where each stands in the loader's search order."""

from __future__ import annotations

import glob
import os
import re
from typing import Any

from . import elf
from .distributions import text_of
from .loader import DEBIAN_FOLDER, Loader

_OPENED = ("libcuda.so.1", "libnvidia-ml.so.1", "libcuda.so")
# What NVIDIA's runtime mounts for `compute` and `utility`.
_MOUNTED = re.compile(r"lib(cuda|cudadebugger|nvidia-(ml|cfg|nvvm|opencl|ptxjitcompiler|allocator))\.so\.[\d.]+")
_HOST_MOUNTS = ("/usr/local/nvidia", "/usr/lib/wsl", "/run/nvidia")
_LARGEST_STUB = 500_000  # stubs have tens of kilobytes, and the real libraries megabytes


def files(
    loader: Loader, opener: elf.Elf, inherited: tuple[str, ...], mounts: list[str], in_place: bool = False
) -> list[dict[str, Any]]:
    """Return the driver's files in the order in which the loader would find them for `opener`.

    With `in_place` the search ends at the first real driver, which is the host's.
    """
    # Once the search has passed the folders that Docker and GKE put the driver in, the image can no longer hide it.
    docker_folder = DEBIAN_FOLDER if os.path.exists("/etc/debian_version") else "/usr/lib64"
    ahead = {os.path.realpath(docker_folder), os.path.realpath("/usr/local/nvidia/lib64")}
    system = {os.path.realpath(folder) for folder in loader.system}

    found = [_describe(path, "LD_PRELOAD", True) for path in _preloaded(loader, opener)]
    cached = [os.path.dirname(path) for name, path in loader.cache if name in _OPENED]
    folders = loader.folders(opener, inherited)
    folders += [("ld.so.conf", folder) for folder in (*loader.configured, *cached)]
    folders += [("system", folder) for folder in loader.system]
    for source, folder in folders:
        is_system = os.path.realpath(folder) in system
        for path in _candidates(folder):
            name = os.path.basename(path)
            if is_system and (_MOUNTED.fullmatch(name) or (name in _OPENED and _is_stub(path))):
                found.append(_describe(path, "system", False))
            elif not is_system and name in _OPENED and os.path.isfile(path):
                found.append(_describe(path, source, bool(ahead)))
        if source in ("RPATH", "LD_LIBRARY_PATH", "RUNPATH"):
            ahead.discard(os.path.realpath(folder))
        if in_place and os.path.isfile(f"{folder}/libcuda.so.1") and not _is_stub(f"{folder}/libcuda.so.1"):
            break

    unique: dict[tuple[str, str], dict[str, Any]] = {}
    for each in found:
        if not _is_injected(each["path"], mounts) and not elf.read(each["path"]).foreign:
            folder, name = os.path.split(each["path"])
            unique.setdefault((os.path.realpath(folder), name), each)
    return list(unique.values())


def _candidates(folder: str) -> list[str]:
    return sorted(path for stem in ("libcuda", "libnvidia-") for path in glob.glob(f"{glob.escape(folder)}/{stem}*"))


def _preloaded(loader: Loader, opener: elf.Elf) -> list[str]:
    paths = [name if "/" in name else loader.find(name, opener) for name in loader.preload]
    present = [path for path in paths if path and os.path.isfile(path)]
    return [path for path in present if {os.path.basename(path), elf.read(path).soname}.intersection(_OPENED)]


def _describe(path: str, source: str, before_host: bool) -> dict[str, Any]:
    name, soname = os.path.basename(path), elf.read(path).soname
    # ldconfig links a library under its soname, and the loader knows a preloaded one by it.
    if source in ("ld.so.conf", "LD_PRELOAD") and soname in _OPENED:
        name = soname or name
    compat = any(part.startswith(("compat", "cuda-compat")) for part in os.path.realpath(path).split("/"))
    kind = "stub" if _is_stub(path) else "compat" if compat else "driver"
    return {"name": name, "path": path, "kind": kind, "source": source, "before_host": before_host}


def _is_stub(path: str) -> bool:
    if "/stubs/" in path or "/stubs/" in os.path.realpath(path):
        return True
    small = os.path.isfile(path) and os.path.getsize(path) < _LARGEST_STUB
    return small and bool(re.search("cuInit|nvmlInit", text_of(path)))


def _is_injected(path: str, mounts: list[str]) -> bool:
    """Return whether a file was mounted by the host, as some hosts give the driver to every container."""
    real = os.path.realpath(path)
    return any(real == mount or (mount.startswith(_HOST_MOUNTS) and real.startswith(mount + "/")) for mount in mounts)


def mount_points() -> list[str]:
    return [line.split()[4] for line in text_of("/proc/self/mountinfo").splitlines()]
