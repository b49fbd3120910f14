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

from . import (
    MARK,
    credentials,
    distributions,
    driver,
    elf,
    imports,
    interpreter,
    libraries,
    listing,
    loader,
    packages,
    scripts,
    tools,
    user,
    variables,
    with_torch,
)
from .isolation import Child, brief

_VARIABLES = ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "GLIBC_TUNABLES", "TORCH_DISABLE_NATIVE_JIT")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=float, default=480, help="how long to wait for torch")
    parser.add_argument("--compiler", action="store_true", help="try the C++ compiler too")
    parser.add_argument("--package", action="append", default=[], help="one that the row names")
    parser.add_argument("--dependencies", action="store_true", help="list every package's requirements")
    parser.add_argument("--with-extras", action="append", default=[], help="a requirement of the row's that has some")
    parser.add_argument("--command", help="the program of the image's CMD")
    parser.add_argument("--only-credentials", action="store_true")
    parser.add_argument("--in-place", action="store_true", help="the driver and the logins here are a machine's")
    options = parser.parse_args()

    facts: dict[str, Any] = {"python": platform.python_version(), "uid": os.getuid()}
    if not options.only_credentials:
        facts.update(_collect(options))
    if not options.in_place:
        facts["credential_files"] = credentials.in_files(credentials.settings_files(os.environ))

    # A noisy start-up may have left a line open, replaced sys.stdout, or started a thread that never ends.
    with os.fdopen(1, "w") as out:
        out.write(f"\n{MARK} {json.dumps(facts)}\n")
    os._exit(0)


def _collect(options: argparse.Namespace) -> dict[str, Any]:
    deadline = time.monotonic() + options.seconds
    installed = distributions.installed()
    folder = _torch_folder()
    extensions = packages.extension_files(installed) if folder else {}
    asked_for = imports.asked_for(installed, options.package)
    chosen = imports.chosen(installed, asked_for)
    modules = {module: each.name for each in chosen for module in each.modules()}
    if "tensorboard" in installed:
        modules["torch.utils.tensorboard"] = "tensorboard"
    child = Child(lambda: with_torch.run(extensions, modules, options.seconds / 4)) if folder else None
    family = [installed[name] for name in ("torch", "torchvision", "torchaudio") if name in installed]

    facts = {
        "executable": sys.executable,
        "executable_closed": libraries.closed_part(sys.executable),
        "machine": elf.MACHINE,
        "glibc": _glibc(),
        "env": {name: credentials.scrub(os.environ[name], {}) for name in _VARIABLES if name in os.environ},
        "packages": {name: brief(each.version) for name, each in installed.items()},
        "listing": [] if options.in_place else listing.entries(installed.values()),
        "extensions": [packages.describe_extension(path, package) for path, package in extensions.items()],
        "compiled": packages.describe_compiled(installed, extensions),
        "pip": tools.pip(),
        "nvcc": tools.nvcc_version(),
        "compiler_error": tools.compiler_error() if options.compiler else None,
        "c_compiler_error": tools.compiler_error(["c"]),
        "asked_for": asked_for,
        "requirements": {each.name: imports.requirements_of(each) for each in [*family, *chosen]},
        "dependencies": distributions.dependencies(installed, options.with_extras) if options.dependencies else {},
        "lost_libraries": {each.name: packages.lost_libraries(each) for each in family if each.name != "torch"},
        "clashes": distributions.clashes(),
        "dead_scripts": scripts.dead_scripts(installed.values()),
        "command_error": _command_error(options.command),
        "module_errors": interpreter.module_errors(),
        "certificates": interpreter.certificates(),
        "user": user.describe(installed),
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
    if torch.pop("variables_error", None) or not torch.get("imported"):
        facts["refused_variables"] = variables.refused(deadline)
    return {
        **facts,
        "torch": torch,
        "libraries": libraries.Trail(search, loaded, installed.values()).of(folder, inherited),
        "driver_files": driver.files(search, kernels[0], inherited, driver.mount_points(), options.in_place),
    }


def _command_error(command: str | None) -> str | None:
    why = scripts.why_not_runnable(command) if command else None
    return why and f"{command} {why}"


def _torch_folder() -> str | None:
    spec = importlib.util.find_spec("torch")
    return os.path.dirname(spec.origin) if spec and spec.origin and spec.origin != "namespace" else None


def _declared_versions(folder: str) -> dict[str, str]:
    """What torch would say of itself, in case it cannot be imported."""
    source = distributions.text_of(f"{folder}/version.py")
    return dict(re.findall(r"(?m)^_*(version|cuda|hip|xpu)_*(?::[^=]*)? *= *['\"](.+?)['\"]", source))


def _glibc() -> str | None:
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
    except (OSError, ValueError):  # musl
        return None
