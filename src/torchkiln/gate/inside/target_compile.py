"""Compiles a small kernel for each named GPU, with the image's own NVRTC and Triton. It needs no GPU and no driver.

It runs inside the image, on Python 3.7 or later. Each report replaces the one before, so the last one still says what
was being compiled if a compiler crashes.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import glob
import importlib.util
import json
import os
import sys
import tempfile
import traceback
from typing import Any, Callable

CUDA_SOURCE = b'extern "C" __global__ void sine(float* x) { x[threadIdx.x] = sinf(x[threadIdx.x]); }'
# Triton reads a kernel's source from its file.
TRITON_SOURCE = """
import triton
import triton.language as tl

@triton.jit
def softmax(values):
    places = values + tl.arange(0, 128)
    powers = tl.exp(tl.load(places))
    tl.store(places, powers / tl.sum(powers, 0))
"""
FIRST_NVRTC_WITH_MACHINE_CODE = (11, 1)
OLDEST_ARCH_OF_TORCH_COMPILE = 70


class Skip(Exception):
    """This compiler cannot be judged for this GPU."""


def compile_with_nvrtc(libraries: list[str], newest_arch: int | None, arch: int) -> None:
    """Compile as torch does: to machine code, or to PTX for `newest_arch` if the GPU is newer than that."""
    nvrtc = [ctypes.CDLL(path) for path in libraries][-1]
    nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
    major, minor, program, size = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    chosen = min(arch, newest_arch or arch)
    as_ptx = chosen < arch or (major.value, minor.value) < FIRST_NVRTC_WITH_MACHINE_CODE
    option = ctypes.c_char_p(f"--gpu-architecture={'compute' if as_ptx else 'sm'}_{chosen}".encode())

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), CUDA_SOURCE, b"sine.cu", 0, None, None)
    code = nvrtc.nvrtcCompileProgram(program, 1, ctypes.byref(option))
    if code:
        nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
        log = ctypes.create_string_buffer(size.value + 1)
        nvrtc.nvrtcGetProgramLog(program, log)
        raise RuntimeError((log.value or nvrtc.nvrtcGetErrorString(code)).decode(errors="replace"))
    get_size = nvrtc.nvrtcGetPTXSize if as_ptx else nvrtc.nvrtcGetCUBINSize
    if get_size(program, ctypes.byref(size)) or not size.value:
        raise RuntimeError("it produced no code")


@functools.lru_cache(maxsize=None)
def triton_kernel() -> Any:
    """Import Triton with the assembler that torch.compile would give it, and return the kernel to compile."""
    torch = importlib.util.find_spec("torch")
    own_ptxas = os.path.join(os.path.dirname(torch.origin or ""), "bin", "ptxas") if torch else ""
    if os.access(own_ptxas, os.X_OK):
        os.environ.setdefault("TRITON_PTXAS_PATH", own_ptxas)
    triton = importlib.util.find_spec("triton")
    if triton is None or triton.origin in (None, "namespace"):
        raise Skip("the image has no Triton")
    try:
        importlib.import_module("triton")
    except Exception as error:  # inspection reports that
        raise Skip("Triton cannot be imported here") from error
    folder = tempfile.mkdtemp()
    with open(os.path.join(folder, "torchkiln_kernel.py"), "w") as file:
        file.write(TRITON_SOURCE)
    sys.path.insert(0, folder)
    return importlib.import_module("torchkiln_kernel").softmax


def leave_out_launchers() -> None:
    """Keep Triton 2 from building and loading a launcher for each kernel, which links against the driver."""
    for name, module in list(sys.modules.items()):
        if name.startswith("triton.compiler"):
            for function in {"make_stub", "CompiledKernel"}.intersection(vars(module)):
                setattr(module, function, lambda *arguments, **options: None)


def triton_arguments(kernel: Any, arch: int) -> tuple[Any, dict[str, Any]]:
    """Return the source and the options that this release's `triton.compile` takes for that GPU."""
    compiler = importlib.import_module("triton.compiler")
    if not hasattr(compiler, "ASTSource"):  # 2.0 to 2.2
        leave_out_launchers()
        return kernel, {"signature": "*fp32", "cc": arch}
    if importlib.util.find_spec("triton.backends") is None:  # 2.3
        leave_out_launchers()
        return compiler.ASTSource(kernel, "*fp32"), {"target": ("cuda", arch)}
    target = importlib.import_module("triton.backends.compiler").GPUTarget("cuda", arch, 32)
    return compiler.ASTSource(kernel, {"values": "*fp32"}), {"target": target}


def compile_with_triton(arch: int) -> None:
    """Compile to machine code, and check that Triton's cache then holds it."""
    if arch < OLDEST_ARCH_OF_TORCH_COMPILE:
        raise Skip(f"torch.compile needs sm_{OLDEST_ARCH_OF_TORCH_COMPILE} or later")
    kernel = triton_kernel()
    try:
        source, options = triton_arguments(kernel, arch)
    except (ImportError, AttributeError, TypeError) as error:
        raise Skip("torchkiln does not know how to name a GPU to this release of Triton") from error
    # Each GPU gets an empty cache, so that neither the image's kernels nor another GPU's can stand in.
    cache = os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()
    importlib.import_module("triton").compile(source, **options)
    if not glob.glob(f"{glob.escape(cache)}/*/*.cubin"):
        raise RuntimeError("it produced no code")


def attempt(compile_for: Callable[[int], None], arch: int) -> dict[str, str]:
    try:
        compile_for(arch)
    except Skip as skip:
        return {"result": "skipped", "detail": str(skip)}
    except Exception as error:
        traceback.print_exc()
        return {"result": "failed", "detail": " ".join(f"{type(error).__name__}: {error}".split())[:500]}
    return {"result": "passed", "detail": ""}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archs", type=int, nargs="+", help="such as 89")
    parser.add_argument("--nvrtc", action="append", help="the path of NVRTC, after those of any libraries it opens")
    parser.add_argument("--newest-nvrtc-arch", type=int, help="torch compiles PTX for this in place of a newer GPU")
    parser.add_argument("--triton", action="store_true")
    options = parser.parse_args()
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()  # Triton may write there as it is imported

    compilers: dict[str, Callable[[int], None]] = {}
    if options.nvrtc:
        compilers["NVRTC"] = functools.partial(compile_with_nvrtc, options.nvrtc, options.newest_nvrtc_arch)
    if options.triton:
        compilers["Triton"] = compile_with_triton
    attempts: list[dict[str, Any]] = []
    for name, compile_for in compilers.items():
        for arch in options.archs:
            attempts.append({"compiler": name, "arch": arch, "result": "unfinished"})
            print(f"\nGATE_TARGETS {json.dumps({'attempts': attempts})}", flush=True)
            attempts[-1].update(attempt(compile_for, arch))
    print(f"\nGATE_TARGETS {json.dumps({'attempts': attempts})}", flush=True)


if __name__ == "__main__":
    main()
