"""Makes torch read its environment variables, some of which it otherwise reads only when it first uses a GPU."""

from __future__ import annotations

import functools
import importlib
import os
import re
import time
from typing import Any

from . import elf
from .isolation import Child

_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def names() -> list[str]:
    return sorted(name for name in os.environ if re.match(r"(PY)?TORCH(?!KILN)", name))


def refused(deadline: float) -> dict[str, str]:
    """Return torch's error for each variable whose value it refuses.

    This imports torch once for each variable, so it is called only after a failure.
    """

    def error_with(*kept: str) -> str | None:
        return Child(functools.partial(_read_only, kept)).wait(deadline).error

    if not names() or time.monotonic() > deadline or error_with():
        return {}
    errors = {name: error_with(name) for name in names()}
    return {name: error for name, error in errors.items() if error and time.monotonic() < deadline}


def make_torch_read_them() -> None:
    import torch

    if any(name.startswith(("TORCHINDUCTOR", "TORCHDYNAMO")) for name in names()) and hasattr(torch, "compile"):
        importlib.import_module("torch._inductor.config")
        importlib.import_module("torch._dynamo.config")
    if not torch.version.cuda:
        return
    for name in _ALLOCATOR:
        if os.environ.get(name):
            _read_allocator_settings(torch, name)
    if os.environ.get("TORCH_CUDA_ARCH_LIST"):
        _read_arch_list()


def _read_only(kept: tuple[str, ...]) -> list[dict[str, Any]]:
    for name in set(names()).difference(kept):
        del os.environ[name]
    make_torch_read_them()
    return []


def _read_allocator_settings(torch: Any, name: str) -> None:
    libraries = [elf.read(f"{os.path.dirname(torch.__file__)}/lib/{each}.so") for each in ("libc10", "libc10_cuda")]

    def knows(word: str) -> bool:
        return any(elf.mentions(library, word.encode(), b"") for library in libraries)

    # This release may not read it, and with that backend torch asks the driver before it reads on.
    if not knows(name) or any("cudaMallocAsync" in os.environ.get(each, "") for each in _ALLOCATOR):
        return
    if hasattr(torch.cuda.memory, "_set_allocator_settings"):
        torch.cuda.memory._set_allocator_settings(os.environ[name])
        return
    for option in re.findall(r"(\w+) *:", os.environ[name]):  # before 1.13 only a GPU makes torch read it
        if not knows(option):
            raise ValueError(f"this torch has no allocator option {option}")


def _read_arch_list() -> None:
    try:
        read = importlib.import_module("torch.utils.cpp_extension")._get_cuda_arch_flags
    except (ImportError, AttributeError):  # a fact of its own
        return
    if os.environ["TORCH_CUDA_ARCH_LIST"] != "native":  # which asks the GPU
        read()
