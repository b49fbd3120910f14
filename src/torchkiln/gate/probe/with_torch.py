"""Imports torch once, then tries it out. Each use runs in a fork of that process, so none can spoil another."""

from __future__ import annotations

import contextlib
import functools
import getpass
import importlib.util
import os
import pwd
import re
import traceback
from typing import Any, Callable, Iterator

from . import elf, imports, variables
from .distributions import text_of
from .isolation import Child, attempt

_CACHE_MODULES = ("runtime.cache_dir_utils", "runtime.runtime_utils", "utils", "codecache")  # it has moved about


def run(extensions: dict[str, str], modules: dict[str, str], import_seconds: float) -> Iterator[dict[str, Any]]:
    """Import torch, try each use of it, and yield the results.

    A use that hangs is left to the caller's deadline, and the last `trying` then names it.
    """
    nameless = None
    if not any(os.environ.get(name) for name in ("LOGNAME", "USER", "LNAME", "USERNAME")):
        nameless = Child(_as_nameless_user)  # before the import, which may itself ask for the name
        os.environ["USER"] = "torchkiln"  # so that this one fault does not fail the other uses too

    import torch

    arch_flags = getattr(torch._C, "_cuda_getArchFlags", None)  # torch.cuda.get_arch_list() needs a GPU
    yield {
        "imported": True,
        "version": str(torch.__version__),
        "cuda": torch.version.cuda,
        "archs": ((arch_flags and arch_flags()) or "").split(),
        "loaded": sorted(set(re.findall(r"(?m) (/.*\.so[.\d]*)$", text_of("/proc/self/maps")))),
    }

    yield {"trying": "cuDNN"}
    cudnn = Child(_cudnn_version).wait()
    yield dict(cudnn.facts, cudnn_error=cudnn.error)
    uses: dict[str, Callable[[], object]] = {
        "numpy": _exchange_arrays,
        "cpp_extension": lambda: importlib.import_module("torch.utils.cpp_extension"),
        "torchvision": _use_torchvision,
        "variables": variables.make_torch_read_them,
    }
    for name, use in uses.items():
        yield {"trying": name}
        yield {f"{name}_error": attempt(use)}
    errors = {}
    for path in extensions:
        yield {"trying": path}
        errors[path] = attempt(functools.partial(_load, path, extensions))
    yield {"load_errors": errors}
    yield from imports.try_each(modules, import_seconds)
    yield {"trying": "a user with no name"}
    yield {"asks_for_user_name": nameless.wait().facts.get("asker") if nameless else None}


def _cudnn_version() -> list[dict[str, Any]]:
    """Ask for cuDNN's version with the cards hidden, as torch refuses to answer if it sees one that cuDNN dropped."""
    import torch

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return [{"cudnn": torch.backends.cudnn.version() if torch.version.cuda else None}]


def _exchange_arrays() -> None:
    import numpy
    import torch

    if torch.from_numpy(numpy.arange(3.0)).add(1).numpy().tolist() != [1, 2, 3]:
        raise ValueError("an array came back changed")


def _use_torchvision() -> None:
    import torch

    spec = importlib.util.find_spec("torchvision")
    if spec and spec.origin not in (None, "namespace"):  # an uninstall can leave an empty folder
        boxes, scores = torch.tensor([[0.0, 0.0, 1.0, 1.0]]), torch.tensor([1.0])
        importlib.import_module("torchvision").ops.nms(boxes, scores, 0.5)


def _load(path: str, extensions: dict[str, str]) -> None:
    """Load a library as its package would, after the package's other libraries that it needs."""
    import ctypes  # here, so that a Python without it can still say so

    siblings = {os.path.basename(each): each for each in extensions if extensions[each] == extensions[path]}
    others = {each: package for each, package in extensions.items() if each != path}
    for name in elf.read(path).needed:
        if siblings.get(name, path) != path:
            _load(siblings[name], others)
    try:
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    except OSError as error:
        # Some packages prepare the ground on import, by loading what the library leaves undefined.
        with contextlib.suppress(Exception):
            importlib.import_module(extensions[path])
        try:
            ctypes.CDLL(path)
        except OSError:
            raise error from None


def _as_nameless_user() -> Iterator[dict[str, Any]]:
    """Import torch as if /etc/passwd lacked this user id, and yield the file that then fails, if one does."""

    def no_such_user(uid: int) -> pwd.struct_passwd:
        raise KeyError(f"getpwuid(): uid not found: {uid}")

    pwd.getpwuid = no_such_user
    try:
        import torch

        folder = os.path.dirname(torch.__file__)
        if os.path.isdir(f"{folder}/_inductor"):
            importlib.import_module("torch._dynamo")
        for name in _CACHE_MODULES:
            if "def cache_dir(" in text_of(f"{folder}/_inductor/{name.replace('.', '/')}.py"):
                importlib.import_module(f"torch._inductor.{name}").cache_dir()
                break
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        asked = [index for index, frame in enumerate(frames) if frame.name == getpass.getuser.__name__]
        if asked:
            yield {"asker": frames[asked[0] - 1].filename}
