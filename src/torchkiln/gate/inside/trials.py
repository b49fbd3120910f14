"""Puts each of CUDA's libraries to work once, and compares the result with the CPU's in double precision.

It runs inside the image, on Python 3.7 and torch 1.9 or later. With --device=cpu the same code runs without a GPU.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import glob
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import traceback
from typing import Any, Callable, Optional

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

# The largest error, as a part of the largest value. A GPU may round float32 to TF32, which is as coarse as half.
TOLERANCE = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# What a CPU build says of a library that it was made without.
LEFT_OUT_OF_THE_BUILD = re.compile("not implemented for '(Half|BFloat16)'|not compiled with MKL|LAPACK")
NO_MAGMA = re.compile("MAGMA library not found|compiling PyTorch with MAGMA")
# Triton brings the assembler of CUDA 12, even beside a torch for CUDA 11.
TRITON_TOO_NEW = re.compile("Triton Error.*kernel image is invalid")
# Triton 2.1 says the first. Triton 2.0 lets the linker fail, and quotes its command.
TRITON_MISSES_DRIVER = re.compile(r"libcuda\.so cannot found|Command '.*'-lcuda'.*returned non-zero")
GPU_PACKAGES = ("onnxruntime", "cupy", "jax")  # each has a trial in package_trials.py
PACKAGE_SKIPPED = 77  # that script's exit code
# A package that falls back to the CPU logs the reason, and raises nothing.
LOGGED_CAUSE = re.compile(
    r"(?:Failed to load library|Unable to (?:load|use CUDA)|CUDA failure|Outdated cu|operation cu\w+\(.*failed).*"
)

Trial = Callable[[str], Optional[str]]  # takes the device, and may return a caveat to its pass


class Skip(Exception):
    """This torch or this card lacks what the trial is for."""


class ProcessFailed(Exception):
    """A trial's own process failed. The message is its last error, with any cause that it logged before."""

    def __init__(self, done: subprocess.CompletedProcess[str]) -> None:
        message = last_line(done.stderr) if done.returncode == 1 else ""
        message = message or f"exit code {done.returncode}: {last_line(done.stderr)}".rstrip(": ")
        cause = LOGGED_CAUSE.search(done.stderr)
        super().__init__(f"{message} ({cause[0]})" if cause and cause[0] not in message else message)
        self.log = done.stderr


def compare(function: Callable[..., Any], device: str, *inputs: Tensor, reference: Any = None) -> None:
    """Run `function` on the device and on the CPU, and raise if the results differ. It may return a list of tensors."""
    found = function(*(each.to(device) for each in inputs))
    expected = (reference or function)(*(each.double() for each in inputs))
    if not isinstance(found, list):
        found, expected = [found], [expected]
    for ours, theirs in zip(found, expected):
        require_close(ours, theirs, device, TOLERANCE[inputs[0].dtype])


def require_close(found: Tensor, expected: Tensor, device: str, tolerance: float) -> None:
    if found.device.type != device:
        raise ValueError(f"it ran on {found.device.type}")
    if found.shape != expected.shape:
        raise ValueError(f"it gave the shape {list(found.shape)}, and the CPU {list(expected.shape)}")
    error = float((found.cpu().double() - expected).abs().max() / expected.abs().max())
    if not error <= tolerance:  # so that NaN fails
        raise ValueError(f"its numbers differ from the CPU's by {error:.1%}")


def with_gradients(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def forward_and_back(*inputs: Tensor) -> list[Tensor]:
        leaves = [each.detach().requires_grad_() for each in inputs]
        output = function(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, output.detach())]

    return forward_and_back


def capability(device: str) -> tuple[int, int] | None:
    return tuple(torch.cuda.get_device_capability()) if device == "cuda" else None


def driver_cuda_major() -> int:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def driver_folders() -> list[str]:
    """Return the folders on LD_LIBRARY_PATH that hold the driver, which is how Apptainer and GKE provide it."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    return [folder for folder in folders if folder and os.path.exists(f"{folder}/libcuda.so.1")]


def triton_overlooked_driver(message: str) -> bool:
    """Return whether Triton failed because neither it nor the linker was told of the folder that has the driver."""
    folders = driver_folders()
    if not folders or not TRITON_MISSES_DRIVER.search(message):
        return False
    told = [*re.findall(r"'-L(.*?)'", message), *os.environ.get("LIBRARY_PATH", "").split(":")]
    linker_was_told = "'-lcuda'" in message and any(os.path.exists(f"{folder}/libcuda.so") for folder in told)
    return not linker_was_told


def require_card(device: str, oldest: tuple[int, int]) -> None:
    if (capability(device) or oldest) < oldest:
        raise Skip("it needs sm_{}{} or later".format(*oldest))


def is_installed(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin not in (None, "namespace")


def matmul(dtype: torch.dtype, device: str) -> None:
    if dtype == torch.bfloat16:
        require_card(device, (8, 0))
    left, right, bias = (torch.randn(*shape).to(dtype) for shape in [(64, 128), (96, 128), (96,)])
    compare(lambda a, b: a @ b.t(), device, left, right)
    compare(F.linear, device, left, right, bias)  # through cuBLASLt


def convolution(device: str) -> None:
    if device == "cuda" and not torch.backends.cudnn.is_available():
        raise Skip("this torch has no cuDNN")
    convolve = with_gradients(functools.partial(F.conv2d, padding=1))
    compare(convolve, device, torch.randn(4, 16, 16, 16), torch.randn(32, 16, 3, 3))


def fourier_transform(device: str) -> None:
    compare(lambda signal: torch.view_as_real(torch.fft.rfft2(signal)), device, torch.randn(4, 32, 48))


def linear_algebra(device: str) -> None:
    square = torch.randn(32, 32)
    positive = square @ square.t() + 32 * torch.eye(32)
    compare(torch.linalg.cholesky, device, positive)
    compare(torch.linalg.svdvals, device, positive)
    compare(torch.linalg.solve, device, positive, torch.randn(32, 4))


def sparse_matmul(device: str) -> None:
    mostly_zero = torch.randn(64, 64) * (torch.rand(64, 64) < 0.1)
    compare(
        lambda a, b: torch.sparse.mm(a.to_sparse(), b), device, mostly_zero, torch.randn(64, 16), reference=torch.mm
    )


def random_numbers(device: str) -> None:
    """Compare the deciles of random numbers with the normal distribution's, as each device draws different ones."""
    found = torch.randn(1_000_000, device=device).sort()[0][100_000::100_000]
    expected = torch.distributions.Normal(0.0, 1.0).icdf(torch.arange(1, 10) / 10).double()
    require_close(found, expected, device, TOLERANCE[torch.float32])


def attention(device: str) -> None:
    if not hasattr(F, "scaled_dot_product_attention"):
        raise Skip("it came with torch 2.0")

    def by_hand(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return (query @ key.transpose(-2, -1) / query.shape[-1] ** 0.5).softmax(-1) @ value

    dtype = torch.float16 if device == "cuda" else torch.float32  # the fused kernels are for half
    inputs = [torch.randn(2, 4, 64, 32).to(dtype) for _ in range(3)]
    compare(with_gradients(F.scaled_dot_product_attention), device, *inputs, reference=with_gradients(by_hand))


def runtime_kernel(device: str) -> None:
    values = torch.rand(1000) + 1
    if hasattr(torch, "asarray"):  # from torch 1.11, which compiles its special functions at their first call
        compare(torch.digamma, device, values)
        return

    def formula(x: Tensor) -> Tensor:
        return (x * x + 1).sin() * x

    fused = torch.jit.trace(formula, values.to(device))
    for _ in range(3):  # the fuser first watches two calls
        compare(fused, device, values, reference=formula)


def collectives(device: str) -> None:
    """Run NCCL with one rank, as it refuses two on one card. It still has to load, start and set the card up."""
    backend = "nccl" if device == "cuda" else "gloo"
    if not dist.is_available() or not getattr(dist, f"is_{backend}_available")():
        raise Skip(f"this torch has no {backend}")
    # Whatever network the image or the platform is set up for, the gate has only loopback.
    os.environ.update(NCCL_NET="Socket", NCCL_IB_DISABLE="1", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    os.environ["NCCL_DEBUG"] = "WARN"  # its exception does not say whether the host was the cause

    values = torch.randn(1000)
    # These must outlive the group. If its thread frees one, that waits for the GIL, and the group's end waits for it.
    total, gathered = values.to(device).clone(), torch.zeros(1000, device=device)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_reduce(total)
        dist.all_gather([gathered], total)
        require_close(gathered, values.double(), device, TOLERANCE[torch.float32])
    finally:
        dist.destroy_process_group()


def triton_operator(device: str) -> None:
    if not is_installed("torch._native") or not is_installed("triton"):
        raise Skip("this torch has no operator that uses Triton")
    before = triton_kernels()
    compare(torch.bmm, device, torch.randn(4, 64, 1), torch.randn(4, 1, 32))  # as in a rotary embedding
    if triton_kernels() == before:
        raise Skip("torch did not use Triton for it")


def triton_kernels() -> set[str]:
    """Return the kernels in Triton's cache. A Triton that failed to start leaves other files and folders there."""
    return set(glob.glob(f"{glob.escape(os.environ['TRITON_CACHE_DIR'])}/*/*.cubin"))


def compiled(options: argparse.Namespace, device: str) -> None:
    if not hasattr(torch, "compile"):
        raise Skip("it came with torch 2.0")
    if options.quick:
        raise Skip("it is slow on a CPU")
    if options.no_compiler:
        raise Skip("the image has no C compiler")
    if device == "cuda" and not is_installed("triton"):
        raise Skip("the image has no Triton")
    require_card(device, (7, 0))

    def formula(x: Tensor) -> Tensor:
        return (x.sin() * x + 1).softmax(-1)

    try:
        function = torch.compile(formula, fullgraph=True)
    except RuntimeError as error:
        if re.search("Python.* supported|supported on Python", str(error)):
            raise Skip("this torch lacks it on this Python") from error
        raise
    config = importlib.import_module("torch._dynamo").config
    if getattr(config, "disable", False):
        raise Skip("the image turns it off")
    config.suppress_errors = False
    compare(function, device, torch.randn(32, 64), reference=formula)
    if not os.listdir(os.environ["TORCHINDUCTOR_CACHE_DIR"]):
        raise Skip("the image turns it off")


def non_maximum_suppression(device: str) -> None:
    if not is_installed("torchvision"):
        raise Skip("the image has no torchvision")
    nms = importlib.import_module("torchvision").ops.nms
    corners = torch.randint(0, 50, (100, 2)).float()
    boxes = torch.cat([corners, corners + 20], 1)  # whole numbers, so that no overlap is near the threshold

    def kept(boxes: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).index_fill(0, nms(boxes, scores, 0.3333), 1)

    compare(kept, device, boxes, torch.randperm(100).float())


def import_with_driver(module: str, device: str) -> None:
    if device != "cuda":
        raise Skip("it needs a driver")
    done = run_python("-c", f"import torch, {module}")
    if done.returncode:
        raise ProcessFailed(done)


def gpu_package(package: str, device: str) -> str | None:
    """Run the package's trial in a fresh process, and return a caveat if it passes only after `import torch`."""
    if device != "cuda":
        raise Skip("it needs a GPU")
    script = os.path.join(os.path.dirname(os.path.abspath(__file__)), "package_trials.py")
    alone = run_python(script, package)
    if alone.returncode == PACKAGE_SKIPPED:
        raise Skip(last_line(alone.stdout))
    if alone.returncode == 0:
        return None
    after_torch = run_python(script, package, "--after-torch")
    if after_torch.returncode:
        raise ProcessFailed(after_torch)
    return f"it works only after `import torch`. Alone: {ProcessFailed(alone)}"


def run_python(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, *arguments], capture_output=True, errors="replace")


def last_line(text: str) -> str:
    return "".join(text.strip().splitlines()[-1:])


def one_line(text: str) -> str:
    """Return the text on one short line. It keeps both ends, as torch puts NVRTC's error after the kernel's source."""
    line = " ".join(re.sub(r"\x1b\[[\d;]*m", "", text).split())
    return line if len(line) <= 500 else f"{line[:300]} ... {line[-195:]}"


def all_trials(options: argparse.Namespace) -> dict[str, Trial]:
    return {
        # These start processes. They come first, as a card may admit only one process, or have room for only one.
        **{f"import {module}": functools.partial(import_with_driver, module) for module in options.modules},
        **{package: functools.partial(gpu_package, package) for package in GPU_PACKAGES if is_installed(package)},
        "cuBLAS half": functools.partial(matmul, torch.float16),
        "cuBLAS bfloat16": functools.partial(matmul, torch.bfloat16),
        "cuDNN": convolution,
        "cuFFT": fourier_transform,
        "cuSOLVER": linear_algebra,
        "cuSPARSE": sparse_matmul,
        "random numbers": random_numbers,
        "attention": attention,
        "NVRTC": runtime_kernel,
        "NCCL": collectives,
        "torchvision nms": non_maximum_suppression,
        "Triton operator": triton_operator,
        "torch.compile": functools.partial(compiled, options),
    }


def attempt(trial: Trial, device: str) -> tuple[str, str]:
    """Run one trial, and return its result with the reason or the caveat."""
    torch.manual_seed(0)
    try:
        caveat = trial(device)
    except Skip as skip:
        return "skipped", str(skip)
    except ProcessFailed as failure:
        print(failure.log)
        return "failed", one_line(str(failure))
    except Exception as error:
        if device == "cpu" and LEFT_OUT_OF_THE_BUILD.search(str(error)):
            return "skipped", "this torch lacks it on a CPU"
        if NO_MAGMA.search(str(error)):
            return "skipped", "this torch was built without MAGMA"
        if TRITON_TOO_NEW.search(str(error)) and driver_cuda_major() < 12:
            return "skipped", "its Triton needs a driver for CUDA 12"
        if triton_overlooked_driver(str(error)):
            return "skipped", "it fails on this host, as its Triton does not look for the driver on LD_LIBRARY_PATH"
        traceback.print_exc()
        return "failed", one_line(f"{type(error).__name__}: {error}")
    return "passed", one_line(caveat or "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--quick", action="store_true", help="leave out what is slow on a CPU")
    parser.add_argument("--no-compiler", action="store_true", help="the image has none, and promises none")
    parser.add_argument("--import", dest="modules", action="append", default=[], help="a module that needs a driver")
    options = parser.parse_args()

    # Empty, so that kernels which the image has cached cannot stand in for its compilers.
    for cache in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH"):
        os.environ[cache] = tempfile.mkdtemp()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ.setdefault("USER", "torchkiln")
    torch.set_num_threads(1)

    trials, card = all_trials(options), capability(options.device)
    done: list[dict[str, str]] = []

    def report() -> None:
        said = {"device": options.device, "capability": card, "done": done, "to_do": list(trials)[len(done) :]}
        print(f"\nGATE_TRIALS {json.dumps(said)}", flush=True)

    for name, trial in trials.items():
        report()
        result, detail = attempt(trial, options.device)
        done.append({"name": name, "result": result, "detail": detail})
    report()
    return int(any(each["result"] == "failed" for each in done))


if __name__ == "__main__":
    sys.exit(main())
