"""Reads the libraries of every package, to learn which need CUDA's libraries and whether the image has those."""

from __future__ import annotations

import os
import re
from typing import Any, Iterable

from . import elf
from .distributions import Distribution
from .loader import Loader

# Each CUDA major gives these another name. cuDNN, NCCL, cuRAND, cuSOLVER and cuSPARSE keep theirs across some majors.
_TIED_TO_A_CUDA = re.compile(r"lib(cudart|cublas|cufft|nvrtc|npp|nvjpeg)\w*\.so\.\d")
_OF_NVIDIA = re.compile(r"lib(cu(dart|blas|dnn|fft|rand|solver|sparse|tensor)|nv(rtc|jpeg|infer|JitLink)|npp|nccl)")


def describe(installed: Iterable[Distribution], loader: Loader, loaded: Iterable[str]) -> list[dict[str, Any]]:
    """Return each library with GPU code that does not link to torch, and the CUDA libraries that it lacks."""
    libraries = {each.name: each.libraries() for each in installed}
    # Many packages load their own libraries, or those of NVIDIA's wheels, by path before they need them.
    at_hand = {os.path.basename(path) for paths in libraries.values() for path in paths if os.path.exists(path)}
    at_hand.update(elf.read(path).soname or "" for path in loaded)
    described = []
    for package, paths in libraries.items():
        if package == "torch" or any("/nvidia/" in path for path in paths):
            continue
        for library in map(elf.read, paths):
            choices = _needs(library)
            lacking = [
                names[0]
                for names in choices
                if not any(name in at_hand or loader.find(name, library) for name in names)
            ]
            if choices:
                described.append({"package": package, "path": library.path, "lacks": lacking})
    return described


def _needs(library: elf.Elf) -> list[list[str]]:
    """Return the CUDA libraries that this one needs. Any one name of each inner list will do."""
    if any(name.startswith(("libtorch", "libc10")) for name in library.needed):
        return []  # an extension, which is really loaded
    if any(map(_TIED_TO_A_CUDA.match, library.needed)):
        return [[name] for name in library.needed if _OF_NVIDIA.match(name)]
    if any(name == ".nv_fatbin" for name, _, _ in library.sections):  # as CTranslate2, it may open cuBLAS late
        names = elf.mentions(library, b"libcublas.so.", rb"\d+(?=\0)")
        return [names] if names else []
    return []


def symbol_owner(error: str, loader: Loader, installed: Iterable[Distribution]) -> dict[str, Any] | None:
    """Return the library that should export the symbol that an error calls undefined.

    That is the one which the symbol's version names, or else the one whose own symbols begin most like it.
    """
    match = re.search(r"(/[^\s:]+): (?:undefined )?symbol:? (\w+)(?:,? version (\S+))?", error)
    if not match:
        return None
    user, symbol = elf.read(match.group(1)), match.group(2)
    owners = {os.path.realpath(path): each for each in installed for path in each.libraries()}
    shipped = {os.path.basename(path): path for path in owners}
    paths = {name: loader.find(name, user) or shipped.get(name) for name in user.needed}
    likeness = {name: _likeness(symbol, elf.read(path)) for name, path in paths.items() if path}
    name = match.group(3) if match.group(3) in likeness else max(likeness, key=likeness.__getitem__, default="")
    if not name or (name != match.group(3) and likeness[name] < 4):
        return None
    path = os.path.realpath(paths[name] or "")
    owner = owners.get(path)
    return {
        "symbol": symbol,
        "name": name,
        "path": path,
        "package": owner and owner.name,
        "was_replaced": bool(owner and owner.has_changed(path)),
    }


def _likeness(symbol: str, library: elf.Elf) -> int:
    """Return how many characters of a symbol, after any prefix of C++'s, also begin one of the library's own."""
    names = set(elf.exports(library))
    shared = len(symbol)
    while shared and not any(name.startswith(symbol[:shared]) for name in names):
        shared = min(shared - 1, 24)
    return len(re.sub(r"^_Z[A-Z]*", "", symbol[:shared]))
