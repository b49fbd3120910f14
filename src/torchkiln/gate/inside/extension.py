"""Builds a CUDA extension as `pip install` would, loads it, and with --run runs it.

It runs inside the image, on Python 3.7 or later. Each GATE_ line tells the gate how far it came.
"""

from __future__ import annotations

import importlib
import os
import re
import shutil
import subprocess
import sys
import tempfile

import torch
from torch.utils import cpp_extension

NAME = "torchkiln_gate_extension"
SOURCES = ["binding.cpp", "kernel.cu"]


def tell(name: str, value: str) -> None:
    print(f"\nGATE_{name} {value}", flush=True)


def arch_list(run: bool) -> str:
    """Return the image's TORCH_CUDA_ARCH_LIST, with this card added. torch cannot guess a list without a card."""
    own = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if own and not run:
        return own
    flags = torch._C._cuda_getArchFlags() or ""
    known = sorted((int(major), int(minor)) for major, minor in re.findall(r"sm_(\d+)(\d)\b", flags))
    if not run:
        # The middle one, since an nvcc of another minor version may know neither end.
        return "{}.{}".format(*known[len(known) // 2]) if known else "7.5"
    card = torch.cuda.get_device_capability()
    nearest = max((arch for arch in known if arch <= card), default=card)
    return ";".join(filter(None, [own, "{}.{}+PTX".format(*nearest)]))


def main() -> None:
    run = "--run" in sys.argv
    nvcc = os.path.join(cpp_extension.CUDA_HOME or "", "bin", "nvcc")
    if not cpp_extension.CUDA_HOME or not os.access(nvcc, os.X_OK):
        tell("NVCC", "missing")
        sys.exit(f"torch finds no nvcc: its CUDA_HOME is {cpp_extension.CUDA_HOME}.")
    tell("NVCC", " ".join(subprocess.check_output([nvcc, "--version"], text=True).split()))

    os.environ["TORCH_CUDA_ARCH_LIST"] = arch_list(run)
    os.chdir(tempfile.mkdtemp())
    for source in SOURCES:
        shutil.copyfile(os.path.join(os.path.dirname(os.path.abspath(__file__)), source), source)
    # Unlike cpp_extension.load, this way does without ninja.
    importlib.import_module("setuptools").setup(
        name=NAME,
        ext_modules=[
            cpp_extension.CUDAExtension(NAME, SOURCES, extra_compile_args={"cxx": ["-O0", "-g0"], "nvcc": []})
        ],
        cmdclass={"build_ext": cpp_extension.BuildExtension},
        script_args=["build_ext", "--inplace"],
    )
    sys.path.insert(0, os.getcwd())
    extension = importlib.import_module(NAME)
    tell("BUILT", os.environ["TORCH_CUDA_ARCH_LIST"])

    if run:
        numbers = torch.arange(1000, dtype=torch.float32)
        if not torch.equal(extension.add_one(numbers.cuda()).cpu(), numbers + 1):
            sys.exit("The extension's kernel gave wrong numbers.")
        tell("RAN", torch.cuda.get_device_name())


if __name__ == "__main__":
    main()
