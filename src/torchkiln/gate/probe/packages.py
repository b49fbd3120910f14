"""Describes the torch extensions of the installed packages, by reading their files without loading them."""

from __future__ import annotations

import json
import os
import re
import sys
import sysconfig
from contextlib import suppress
from typing import Any, Iterator

from . import elf
from .distributions import Distribution, name_in, text_of

_TORCH_LIBRARY = re.compile(r"lib(torch|c10)(_cpu|_cuda\w*|_python)?\.so")
_NOT_EXTENSIONS = {"torch", "caffe2", "functorch", "nvfuser", "nvidia"}  # torch's own, and what it stands on
_NEVER_IMPORTED = re.compile(r"\..*|.*-.*|__pycache__|build|include|node_modules")
_MOST_FOLDERS = 100_000


def extension_files(installed: dict[str, Distribution]) -> dict[str, str]:
    """Return each library that is linked against torch, with the name of its package."""
    standard = os.path.realpath(os.path.dirname(os.__file__))
    roots = [root for root in sys.path if os.path.isdir(root) and os.path.realpath(root) not in (standard, "/")]
    roots += filter(None, (each.editable_folder for each in installed.values()))

    found: dict[str, tuple[str, str]] = {}
    for root in roots:
        for path in _shared_libraries(root):
            package = _top_level(path, root)
            # As on import, a package hides its namesakes further down the path.
            hidden = any(os.path.isfile(f"{each}/{package}/__init__.py") for each in roots[: roots.index(root)])
            if not hidden and any(map(_TORCH_LIBRARY.fullmatch, elf.read(path).needed)):
                found.setdefault(os.path.realpath(path), (path, package))
    for each in filter(_stamp, installed.values()):  # their kernels may be in a library that does without torch
        for path in each.libraries():
            if elf.gpu_archs(elf.read(path)):
                found.setdefault(os.path.realpath(path), (path, _top_level(path, each.root)))
    return dict(found.values())


def _top_level(path: str, root: str) -> str:
    return os.path.relpath(path, root).split(os.sep)[0].split(".")[0]


def describe_compiled(installed: dict[str, Distribution], extensions: dict[str, str]) -> list[dict[str, Any]]:
    """Describe the distributions that torchkiln has compiled, each with its own files among `extensions`."""
    described = []
    for each in filter(_stamp, installed.values()):
        own = set(map(os.path.realpath, each.libraries()))
        paths = [path for path in extensions if os.path.realpath(path) in own]
        lines = ((other.name, line) for other in installed.values() for line in other.requires())
        required_by = [pair for pair in lines if name_in(pair[1]) == each.name]
        described.append({**_stamp(each), "name": each.name, "extensions": paths, "required_by": required_by})
    return described


def _stamp(distribution: Distribution) -> dict[str, Any]:
    with suppress(ValueError, LookupError, TypeError):
        stamp = json.loads(text_of(f"{distribution.folder}/torchkiln.json"))
        return {"torch": str(stamp["torch"]), "cuda": str(stamp["cuda"]), "kernels": bool(stamp["kernels"])}
    return {}


def _shared_libraries(root: str) -> Iterator[str]:
    this_python = sysconfig.get_config_var("EXT_SUFFIX") or ""
    for count, (folder, children, files) in enumerate(os.walk(root)):
        if count > _MOST_FOLDERS:
            return
        skipped = _NOT_EXTENSIONS if folder == root else ()
        children[:] = sorted(name for name in children if name not in skipped and not _NEVER_IMPORTED.fullmatch(name))
        for name in sorted(files):
            if name.endswith(".so") and (".cpython-" not in name or name.endswith(this_python)):
                yield os.path.join(folder, name)


def lost_libraries(distribution: Distribution) -> dict[str, str]:
    """Return each of a distribution's libraries that is gone or damaged, with what is wrong with it."""
    fates = {path: elf.read(path).damage if os.path.exists(path) else "gone" for path in distribution.libraries()}
    return {path: fate for path, fate in fates.items() if fate}


def describe_extension(path: str, package: str) -> dict[str, Any]:
    library = elf.read(path)
    archs = elf.gpu_archs(library)
    runtimes = [re.match(r"libcudart\b.*\.so\.(\d+)", name) for name in library.needed]
    return {
        "package": package,
        "path": path,
        "archs": archs,
        "cuda_major": next((int(match.group(1)) for match in runtimes if match), None),
        "says_cpu_only": not archs and not any(runtimes) and _says_cpu_only(library),
    }


def _says_cpu_only(library: elf.Elf) -> bool:
    """Return whether a library has a message such as "Not compiled with GPU support" among its constants."""
    return any(
        elf.mentions(library, prefix, rb"(GPU|CUDA)")
        for verb in (b"compiled", b"built")
        for prefix in (b"ot " + verb + b" with ", verb + b" without ")
    )
