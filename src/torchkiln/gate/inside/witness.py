"""Says whether a GPU and its driver reached this container, without torch and whatever the image's variables say.

It runs inside the image, on Python 3.7 or later. Each line that it prints replaces the one before, so that a driver
that crashes or hangs still leaves an answer. Given arguments, it then becomes `python ARGUMENTS`, so that the answer is
about the very cards that this program gets.
"""

from __future__ import annotations

import glob
import json
import os
import subprocess
import sys
from typing import Any

COMPUTE_CAPABILITY = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


class DriverError(Exception):
    pass


def read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def mounted_drivers(root: str) -> list[str]:
    """The copies of libcuda that came from outside the image: as files from the toolkit, or in a folder on GKE."""
    found: list[str] = []
    for line in read(root + "/proc/self/mountinfo").splitlines():
        point = line.split()[4]
        if os.path.basename(point).startswith("libcuda.so"):
            found.append(root + point)
        elif point != "/":
            for folder in ("", "/lib64", "/lib"):
                found += glob.glob(glob.escape(root + point + folder) + "/libcuda.so.*")
    # The toolkit may also mount the image's forward-compatibility driver. The kernel's version comes first.
    kernel = read(root + "/proc/driver/nvidia/version").split()
    return sorted(found, key=lambda path: path.rpartition("libcuda.so.")[2] not in kernel)


def ask_driver(path: str, evidence: dict[str, Any]) -> None:
    from ctypes import CDLL, byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer

    driver = CDLL(path)

    def call(function: str, *arguments: object) -> None:
        code = getattr(driver, function)(*arguments)
        if code:
            name = c_char_p()
            driver.cuGetErrorName(code, byref(name))
            raise DriverError(name.value.decode() if name.value else f"CUDA error {code}")

    def number(function: str, *arguments: object) -> int:
        value = c_int()
        call(function, byref(value), *arguments)
        return value.value

    version = number("cuDriverGetVersion")
    call("cuInit", 0)
    cards = []
    for ordinal in range(number("cuDeviceGetCount")):
        device = number("cuDeviceGet", ordinal)
        name, context, free, total = create_string_buffer(256), c_void_p(), c_size_t(), c_size_t()
        call("cuDeviceGetName", name, len(name), device)
        call("cuDevicePrimaryCtxRetain", byref(context), device)
        call("cuCtxSetCurrent", context)
        call("cuMemGetInfo_v2", byref(free), byref(total))
        capability = [number("cuDeviceGetAttribute", part, device) for part in COMPUTE_CAPABILITY]
        cards.append({"name": name.value.decode(), "capability": capability, "free_mib": free.value >> 20})
    evidence.update(driver=path, driver_cuda=[version // 1000, version % 1000 // 10], cards=cards)


def tell(evidence: dict[str, Any]) -> None:
    print("\nGPU_EVIDENCE " + json.dumps(evidence), flush=True)


def main(root: str = "") -> None:
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    evidence: dict[str, Any] = {"device_files": glob.glob(root + "/dev/nvidia[0-9]*") + glob.glob(root + "/dev/dxg")}
    mounted = mounted_drivers(root)
    # Some sandboxes bring the driver without a mount. Then only a working one is known not to be the image's own.
    for path in mounted or ["libcuda.so.1"]:
        arrived = {"driver": path} if mounted else {}
        tell({**evidence, **arrived, "error": "it crashed or hung"})
        try:
            ask_driver(path, evidence)
        except (OSError, AttributeError):  # not loadable, like the 32-bit copy
            continue
        except DriverError as error:
            evidence.update(arrived, error=str(error))
        except ImportError:  # a Python without ctypes
            evidence.update(arrived)
        break
    tell(evidence)


if __name__ == "__main__":
    if sys.argv[1:]:
        subprocess.call([sys.executable, __file__], env={**os.environ, "LD_PRELOAD": ""})
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    main()
