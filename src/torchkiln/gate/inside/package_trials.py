"""Runs one small computation with onnxruntime, CuPy or JAX, and fails unless it ran on the GPU and came out right.

It runs inside the image, on Python 3.7 or later, in a fresh process for each package. onnxruntime and JAX fall back to
the CPU with no more than a warning, so a plain import or computation proves nothing.
"""

from __future__ import annotations

import argparse
import glob
import importlib
import importlib.util
import os
import sys
import tempfile
from typing import Any, Callable

SKIPPED = 77  # the exit code, after a line that says why
TOLERANCE = 1e-2  # a GPU may round float32 to TF32
ONNX_FLOAT, ONNX_IR_VERSION, ONNX_OPSET = 1, 7, 13


def has_file(package: str, pattern: str) -> bool:
    """Return whether a file in the package's folder matches the pattern. It does not import the package."""
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or []
    return any(glob.glob(os.path.join(glob.escape(folder), pattern)) for folder in folders)


def reason_to_skip(package: str) -> str | None:
    """Return why this package is meant for the CPU in this image, or None if it should use the GPU."""
    # The provider's library remains when the CPU's wheel overwrites onnxruntime-gpu, and that must fail.
    if package == "onnxruntime" and not has_file("onnxruntime", "capi/libonnxruntime_providers_cuda.so"):
        return "it is a build without CUDA"
    if package == "jax":
        if not has_file("jax_plugins", "xla_cuda*") and not has_file("jaxlib", "../jaxlib-*+cuda*"):
            return "it has no CUDA plugin"
        for variable in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
            if os.environ.get(variable, "").startswith("cpu"):
                return f"{variable} keeps it on the CPU"
    return None


def random_arrays(*shapes: tuple[int, ...]) -> list[Any]:
    import numpy

    generator = numpy.random.RandomState(0)
    return [generator.randn(*shape).astype("float32") for shape in shapes]


def require_close(found: Any, expected: Any) -> None:
    error = float(abs(found - expected).max() / abs(expected).max())
    if not error <= TOLERANCE:  # so that NaN fails
        raise ValueError(f"its numbers differ from the CPU's by {error:.1%}")


def protobuf(*fields: tuple[int, int | str | bytes]) -> bytes:
    """Encode a message from pairs of a field's number and its value. A nested message is given as bytes."""

    def varint(number: int) -> bytes:
        return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)

    message = b""
    for number, value in fields:
        if isinstance(value, int):
            message += varint(number << 3) + varint(value)
        else:
            content = value.encode() if isinstance(value, str) else value
            message += varint(number << 3 | 2) + varint(len(content)) + content
    return message


def onnx_model() -> bytes:
    """Return a model of `MatMul(Conv(image, filters), matrix)`, which uses both cuDNN and cuBLAS.

    The numbers are those of the fields in onnx.proto. An image that runs models need not have the onnx package.
    """

    def node(operator: str, left: str, right: str, output: str) -> bytes:
        return protobuf((1, left), (1, right), (2, output), (4, operator))

    def tensor(name: str) -> bytes:
        return protobuf((1, name), (2, protobuf((1, protobuf((1, ONNX_FLOAT))))))

    graph = protobuf(
        (1, node("Conv", "image", "filters", "features")),
        (1, node("MatMul", "features", "matrix", "result")),
        (2, "trial"),
        *((11, tensor(name)) for name in ("image", "filters", "matrix")),
        (12, tensor("result")),
    )
    return protobuf((1, ONNX_IR_VERSION), (7, graph), (8, protobuf((2, ONNX_OPSET))))


def try_onnxruntime(provider: str = "CUDAExecutionProvider") -> None:
    import numpy

    onnxruntime = importlib.import_module("onnxruntime")
    if provider not in onnxruntime.get_available_providers():
        raise RuntimeError("a build without CUDA has overwritten onnxruntime-gpu, so it runs on the CPU")
    if hasattr(onnxruntime, "preload_dlls"):  # from 1.21, this is its documented way to find NVIDIA's wheels
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(onnx_model(), providers=[provider])
    if session.get_providers()[0] != provider:
        raise RuntimeError("it fell back to the CPU")
    session.disable_fallback()
    image, filters, matrix = random_arrays((2, 8, 16, 16), (4, 8, 1, 1), (16, 16))
    [found] = session.run(None, {"image": image, "filters": filters, "matrix": matrix})
    require_close(found, numpy.einsum("nchw,fc->nfhw", image, filters[:, :, 0, 0]) @ matrix)


def try_cupy() -> None:
    """Use cuBLAS, and a kernel that NVRTC compiles. CuPy has no code for the CPU to fall back to."""
    import numpy

    os.environ["CUPY_CACHE_DIR"] = tempfile.mkdtemp()
    cupy = importlib.import_module("cupy")
    left, right = random_arrays((32, 64), (64, 16))
    found = cupy.sin(cupy.asarray(left)) @ cupy.asarray(right)
    require_close(found.get(), numpy.sin(left) @ right)


def try_jax(platform: str = "gpu") -> None:
    import numpy

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or it takes three quarters of the card
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    jax = importlib.import_module("jax")
    if jax.default_backend() != platform:
        raise RuntimeError("it fell back to the CPU")
    left, right = random_arrays((32, 64), (64, 16))
    found = jax.jit(lambda a, b: jax.numpy.sin(a) @ b)(left, right)
    require_close(numpy.asarray(found), numpy.sin(left) @ right)


TRIALS: dict[str, Callable[[], None]] = {"onnxruntime": try_onnxruntime, "cupy": try_cupy, "jax": try_jax}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=list(TRIALS))
    parser.add_argument("--after-torch", action="store_true", help="import torch first, which loads CUDA's libraries")
    options = parser.parse_args()
    reason = reason_to_skip(options.package)
    if reason:
        print(reason)
        return SKIPPED
    if options.after_torch:
        importlib.import_module("torch")
    TRIALS[options.package]()
    return 0


if __name__ == "__main__":
    sys.exit(main())
