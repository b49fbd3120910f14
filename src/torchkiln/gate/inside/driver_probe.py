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
COMPAT_FOLDER = "/usr/local/cuda/compat"  # where NVIDIA's toolkit looks for an image's forward-compatibility driver
# A process keeps the first libcuda that it opens, so each of these gets its own. Their argument names the library.
PRINT_PATH = """
import ctypes, sys
RTLD_DI_LINKMAP = 2
link_map = ctypes.POINTER(ctypes.c_char_p)()  # its second field is the path
handle = ctypes.c_void_p(ctypes.CDLL(sys.argv[1])._handle)
ctypes.CDLL("libdl.so.2").dlinfo(handle, RTLD_DI_LINKMAP, ctypes.byref(link_map))
print(link_map[1].decode())
"""
PRINT_INIT_CODE = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).cuInit(0))"


class DriverError(Exception):
    pass


def read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def mounted_drivers(root: str) -> list[str]:
    """Return the copies of libcuda that are mounted into the container, by the toolkit or in GKE's folder."""
    found: list[str] = []
    for line in read(root + "/proc/self/mountinfo").splitlines():
        point = line.split()[4]
        if os.path.basename(point).startswith("libcuda.so"):
            found.append(root + point)
        elif point != "/":
            for folder in ("", "/lib64", "/lib"):
                found += glob.glob(glob.escape(root + point + folder) + "/libcuda.so.*")
    # The toolkit may also mount the image's forward-compatibility driver. The kernel's version comes first.
    return sorted(found, key=lambda path: not matches_kernel(path, root))


def matches_kernel(path: str, root: str) -> bool:
    """Return whether this libcuda is named for the version of the kernel module that is loaded."""
    return path.rpartition("libcuda.so.")[2] in read(root + "/proc/driver/nvidia/version").split()


def installed_driver(root: str) -> list[str]:
    """Return the libcuda that the loader takes, if it belongs to the kernel module, as it does on bare metal."""
    path = os.path.realpath(try_library(PRINT_PATH, "libcuda.so.1"))
    return [path] if matches_kernel(path, root) else []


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


def try_library(program: str, library: str) -> str:
    """Run the program on the library, and return what it prints. That is empty if the library does not load."""
    command = [sys.executable, "-c", program, library]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def is_from_host(path: str, root: str) -> bool:
    """Return whether the file was written for this container. An engine writes /etc/hostname before any hook runs."""
    try:
        return os.path.getmtime(path) >= os.path.getmtime(root + "/etc/hostname")
    except OSError:
        return False


def image_library_folders(root: str) -> list[str]:
    """Return the folders that the image itself puts on the loader's path."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").replace(";", ":").split(":")
    for path in [root + "/etc/ld.so.conf", *glob.glob(root + "/etc/ld.so.conf.d/*.conf")]:
        if not is_from_host(path, root):
            folders += [root + line.partition("#")[0].strip() for line in read(path).splitlines()]
    return [os.path.realpath(folder) for folder in folders if folder]


def is_compat_from_toolkit(path: str, mounted: list[str], root: str) -> bool:
    """Return whether this is a forward-compatibility driver that the host, not the image, put before its own."""
    # Older toolkits mount it beside the host's.
    copies = [os.path.realpath(each) for each in mounted]
    if os.path.realpath(path) in copies:
        return os.path.realpath(path) != copies[0]
    # Newer ones add its folder to the loader's cache, as the enable-cuda-compat hook does.
    folder = os.path.realpath(os.path.dirname(path))
    if folder != os.path.realpath(root + COMPAT_FOLDER) or folder in image_library_folders(root):
        return False
    return is_from_host(root + "/etc/ld.so.cache", root)


def ask_loader(mounted: list[str], root: str) -> dict[str, Any]:
    """Return the faults of the host that a program meets when it opens the driver by name, as torch does."""
    path = try_library(PRINT_PATH, "libcuda.so.1")
    if not path:
        return {}
    if is_compat_from_toolkit(path, mounted, root):
        code = try_library(PRINT_INIT_CODE, path)
        if code.isdecimal() and int(code):
            return {"compat_error": int(code)}
    elif mounted and os.path.realpath(path) not in map(os.path.realpath, mounted):
        return {}  # the image hides the host's driver
    # A linker looks for libcuda.so beside the driver, and cuDNN 8 asks the loader for it.
    link = os.path.join(os.path.dirname(path), "libcuda.so")
    return {"lacks_link": not (os.path.exists(link) and try_library(PRINT_PATH, "libcuda.so"))}


def tell(evidence: dict[str, Any]) -> None:
    print("\nGPU_EVIDENCE " + json.dumps(evidence), flush=True)


def main(root: str = "") -> None:
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if "TORCHKILN_CARDS" in os.environ:  # the engine could not keep the other cards out
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["TORCHKILN_CARDS"]
    evidence: dict[str, Any] = {"device_files": glob.glob(root + "/dev/nvidia[0-9]*") + glob.glob(root + "/dev/dxg")}
    mounted = mounted_drivers(root)
    from_host = mounted or installed_driver(root)
    # Any other libcuda may be the image's own, so it counts as the host's driver only if it works.
    for path in from_host or ["libcuda.so.1"]:
        arrived = {"driver": path} if from_host else {}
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
    if evidence.get("cards"):
        tell({**evidence, **ask_loader(mounted, root)})


if __name__ == "__main__":
    if sys.argv[1:]:
        subprocess.call([sys.executable, __file__], env={**os.environ, "LD_PRELOAD": ""})
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    main()
