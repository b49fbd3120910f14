"""Gathers every fact, and prints them as one marked line of JSON."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import platform
import re
import sys
import time
from typing import Any

from . import MARK, credentials, driver, elf, libraries, loader, packages, tools, trials
from .isolation import Child, brief

_VARIABLES = ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "GLIBC_TUNABLES")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=float, default=480, help="how long to wait for torch")
    parser.add_argument("--compiler", action="store_true", help="try the C++ compiler too")
    parser.add_argument("--only-credentials", action="store_true")
    options = parser.parse_args()

    facts: dict[str, Any] = {"python": platform.python_version(), "uid": os.getuid()}
    if not options.only_credentials:
        facts.update(_collect(time.monotonic() + options.seconds, options.compiler))
    facts["credential_files"] = credentials.in_files(credentials.settings_files(os.environ))

    # A noisy start-up may have left a line open, replaced sys.stdout, or started a thread that never ends.
    with os.fdopen(1, "w") as out:
        out.write(f"\n{MARK} {json.dumps(facts)}\n")
    os._exit(0)


def _collect(deadline: float, try_compiler: bool) -> dict[str, Any]:
    installed = packages.distributions()
    folder = _torch_folder()
    extensions = packages.extension_files(installed) if folder else {}
    child = Child(lambda: trials.run(extensions)) if folder else None

    facts = {
        "executable": sys.executable,
        "executable_closed": libraries.closed_part(sys.executable),
        "glibc": _glibc(),
        "env": {name: credentials.scrub(os.environ[name], {}) for name in _VARIABLES if name in os.environ},
        "packages": {name: brief(each.version) for name, each in installed.items()},
        "extensions": [packages.describe_extension(path, package) for path, package in extensions.items()],
        "pip": tools.pip(),
        "nvcc": tools.nvcc_version(),
        "compiler_error": tools.compiler_error() if try_compiler else None,
    }
    if not folder or not child:
        return facts

    result = child.wait(deadline)
    loaded = result.facts.pop("loaded", [])
    search = loader.of_image(os.environ)
    inherited = elf.read(os.path.realpath(sys.executable)).rpath
    torch = {**_declared_versions(folder), **result.facts, "folder": folder, "error": result.error}
    kernels = [elf.read(f"{folder}/lib/{name}.so") for name in ("libtorch_cuda", "libtorch_cuda_cu")]
    torch["archs"] = torch.get("archs") or sorted({arch for each in kernels for arch in elf.gpu_archs(each)})
    return {
        **facts,
        "torch": torch,
        "libraries": libraries.Trail(search, loaded, installed.values()).of(folder, inherited),
        "driver_files": driver.files(search, kernels[0], inherited, driver.mount_points()),
    }


def _torch_folder() -> str | None:
    spec = importlib.util.find_spec("torch")
    return os.path.dirname(spec.origin) if spec and spec.origin and spec.origin != "namespace" else None


def _declared_versions(folder: str) -> dict[str, str]:
    """What torch would say of itself, in case it cannot be imported."""
    source = packages.text_of(f"{folder}/version.py")
    return dict(re.findall(r"(?m)^_*(version|cuda|hip)_*(?::[^=]*)? *= *['\"](.+?)['\"]", source))


def _glibc() -> str | None:
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
    except (OSError, ValueError):  # musl
        return None
