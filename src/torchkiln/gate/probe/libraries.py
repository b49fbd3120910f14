"""Finds every CUDA library that torch opens, at import or later, and checks the file that the loader would take."""

from __future__ import annotations

import filecmp
import glob
import os
import re
import stat
from typing import Any, Iterable

from . import elf
from .distributions import Distribution
from .loader import Loader

# Not libcuda: the driver comes from the host.
_WANTED = re.compile(
    r"lib(cudart|cublas|cudnn|cufft|cufile|cupti|curand|cusolver|cusparse|nccl|nvrtc|nvJitLink|nvToolsExt|nvshmem"
    r"|torch|c10|caffe2_nvrtc)"
)
_CORE = ("libtorch.so", "libtorch_python.so")
_AT_IMPORT = ("libtorch_global_deps.so", "libtorch_python.so")
_OPENED_LATE = ("libcaffe2_nvrtc.so", "libtorch_cuda_linalg.so")
_CUDNN_PARTS = {
    "8": ("ops_infer", "ops_train", "cnn_infer", "cnn_train", "adv_infer", "adv_train"),
    "9": ("graph", "ops", "cnn", "adv", "heuristic", "engines_precompiled", "engines_runtime_compiled"),
}


class DependencyWalk:
    """Follows the dependencies of torch's libraries. `loaded` lists the files that importing torch really mapped."""

    def __init__(self, loader: Loader, loaded: Iterable[str], installed: Iterable[Distribution]) -> None:
        self._loader = loader
        self._loaded = {elf.read(path).soname or os.path.basename(path): path for path in loaded}
        self._opened = dict(self._loaded)
        self._shipped = {
            os.path.basename(path): (path, each)
            for each in reversed(list(installed))
            if each.name == "torch" or each.name.startswith("nvidia-")
            for path in each.libraries()
            if "/stubs/" not in path
        }
        self._found: dict[str, dict[str, Any]] = {}

    def of(self, torch_folder: str, inherited: tuple[str, ...]) -> list[dict[str, Any]]:
        # conda keeps torch's libraries in its prefix, with links to only some of them in torch's folder.
        folders = [os.path.join(torch_folder, "lib")]
        folders += [os.path.dirname(path) for name, path in self._loaded.items() if name in _CORE]
        for name in _AT_IMPORT + _OPENED_LATE:
            paths = [os.path.join(folder, name) for folder in folders]
            if any(map(os.path.lexists, paths)) or name in self._shipped:
                self._visit(name, next(filter(os.path.isfile, paths), None), "torch", inherited)
        for name, path in self._loaded.items():
            if _WANTED.match(name):
                self._visit(name, path, "torch", inherited)
        return list(self._found.values())

    def _find(self, name: str, opener: elf.Elf, inherited: tuple[str, ...]) -> str | None:
        path, searched = self._opened.get(name), self._loader.find(name, opener, inherited)
        # The kernel reports a mapped file with its links resolved, but $ORIGIN is where the loader came upon it.
        if searched and (path is None or os.path.realpath(searched) == path):
            path = searched
        if path is None and not self._loaded and name in self._shipped and name in opener.needed:
            path = self._shipped[name][0]  # torch's own fallback, had the import got so far
        return path if path and os.path.isfile(path) else None

    def _visit(self, name: str, path: str | None, opener: str, inherited: tuple[str, ...]) -> None:
        if name in self._found:
            return
        self._found[name] = {"name": name, "opener": opener, "path": path, **self._shipped_copy(name, path)}
        if path is None:
            if name.startswith("libnvrtc-builtins") and name not in self._shipped and opener in self._found:
                self._found[name]["misnamed"] = _other_builtins(name, self._found[opener]["path"])
            return
        library = elf.read(path)
        self._found[name].update(
            damage=library.damage or _impostor(name, library),
            executable_stack=library.executable_stack,
            closed=closed_part(path),
            readable=os.access(path, os.R_OK),
            version=_version_in_name(path),
        )
        passed_on = (() if library.runpath else library.rpath) + inherited
        opened = {}
        for names in [[each] for each in library.needed if _WANTED.match(each)] + self._opens_late(name, library):
            paths = {each: self._find(each, library, inherited) for each in names}
            chosen = next((each for each in names if paths[each]), names[0])
            opened[chosen] = paths[chosen]
        # Breadth first, like the loader: what one library has opened, the next need not find for itself.
        self._opened.update({each: found for each, found in opened.items() if found})
        for each, found in opened.items():
            self._visit(each, found, name, passed_on)

    def _opens_late(self, name: str, library: elf.Elf) -> list[list[str]]:
        """Return the libraries that this one opens with dlopen. Any one name of each inner list will do."""
        cudnn = re.fullmatch(r"libcudnn\.so\.(\d+)", name)
        if cudnn:
            parts = {f"libcudnn_{part}.so.{cudnn.group(1)}" for part in _CUDNN_PARTS.get(cudnn.group(1), ())}
            parts.update(each for each in self._shipped if re.fullmatch(rf"libcudnn_\w+\.so\.{cudnn.group(1)}", each))
            return [[part] for part in sorted(parts)]
        if name.startswith(("libcudnn_cnn_infer", "libcudnn_engines_runtime_compiled")):
            names = elf.mentions(library, b"libnvrtc.so", rb"[.\d%a-z]*(?=\0)")
            # A name that it completes at run time is torch's own libnvrtc, which is followed anyway.
            return [names] if names and all(re.fullmatch(r"libnvrtc\.so(\.\d+)*", each) for each in names) else []
        if re.match(r"libnvrtc(-[0-9a-f]{8})?\.so", name):
            names = elf.mentions(library, b"libnvrtc-builtins", rb"[\w-]*\.so(\.\d+)*(?=\0)")
            return [names] if names else []
        return []

    def _shipped_copy(self, name: str, path: str | None) -> dict[str, Any]:
        if name not in self._shipped:
            return {}
        own, distribution = self._shipped[name]
        facts: dict[str, Any] = {"package": distribution.name, "package_version": distribution.version}
        facts["from_conda"] = distribution.installer == "conda"
        if os.path.isfile(own):
            facts["package_path"] = own
            facts["is_another_copy"] = path is not None and not _same(own, path)
        return facts


def _other_builtins(name: str, nvrtc: str) -> str | None:
    """Return NVRTC's builtins if they are there under another name. Old wheels renamed them, and NVRTC was not told."""
    beside = glob.glob(f"{glob.escape(os.path.dirname(nvrtc))}/libnvrtc-builtins*.so*")
    others = (path for path in sorted(beside) if os.path.basename(path) != name and os.path.isfile(path))
    return next(others, None)


def _same(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other) or filecmp.cmp(one, other, shallow=False)
    except OSError:
        return False


def _impostor(name: str, library: elf.Elf) -> str | None:
    def stem(file_name: str) -> str:
        return re.sub(r"(-[0-9a-f]{8})*\.so.*", "", file_name)  # wheels add a hash to the libraries they bundle

    def major(file_name: str) -> str:
        return file_name.partition(".so.")[2].partition(".")[0]

    soname = library.soname or name
    differs = stem(soname) != stem(name) or (major(name) and major(soname) and major(name) != major(soname))
    return f"really {soname}" if differs else None


def _version_in_name(path: str) -> str | None:
    """Return the full version in a toolkit library's file name, as in libcublas.so.11.11.3.6."""
    match = re.search(r"\.so\.(\d+(\.\d+){2,})$", os.path.realpath(path))
    return match.group(1) if match else None


def closed_part(path: str) -> str | None:
    """Return the file, or the outermost folder above it, that other users are not allowed to open."""
    closed = None
    for part in (os.path.abspath(path), os.path.realpath(path)):
        needed = stat.S_IROTH
        while part != "/":
            if not os.stat(part).st_mode & needed:
                closed = part
            part, needed = os.path.dirname(part), stat.S_IXOTH
    return closed
