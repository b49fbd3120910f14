"""Gathers every fact, and prints them as one marked line of JSON."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import platform
import re
import shutil
import sys
import time
from typing import Any

from . import (
    MARK,
    credentials,
    distributions,
    driver,
    elf,
    files,
    gpu_code,
    imports,
    libraries,
    listing,
    loader,
    packages,
    sessions,
    system,
    tools,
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
    parser.add_argument("--command", action="append", default=[], help="a word of the image's ENTRYPOINT and CMD")
    parser.add_argument("--volume", action="append", default=[], help="one that the image declares")
    parser.add_argument("--program", action="append", default=[], help="one to look for on PATH")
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
    requested = {module: name for module, name in modules.items() if name in asked_for and "." not in module}
    alone = Child(lambda: imports.try_each_alone(requested, options.seconds / 4))
    editable = distributions.editable_folders(installed)
    family = [installed[name] for name in ("torch", "torchvision", "torchaudio") if name in installed]

    facts: dict[str, Any] = {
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
        "has_c_compiler": tools.has_c_compiler(),
        "programs": [name for name in options.program if shutil.which(name)],
        "asked_for": asked_for,
        "modules": distributions.module_owners(installed),
        "editable_folders": editable,
        "lost_sources": {name: path for name, path in editable.items() if _is_absent_or_empty(path)},
        "requirements": {each.name: imports.requirements_of(each) for each in installed.values()},
        "dependencies": distributions.dependencies(installed, options.with_extras) if options.dependencies else {},
        "lost_libraries": {each.name: packages.lost_libraries(each) for each in family if each.name != "torch"},
        "clashes": distributions.clashes(),
        "dead_scripts": tools.dead_scripts(installed.values()),
        "command_error": _command_error(options.command[0]) if options.command else None,
        "module_errors": system.module_errors(),
        "certificates": system.certificates(),
        "user": system.describe_user(installed),
    }
    if not options.in_place:  # the files and the shell's profiles are a whole machine's
        mounts = set(driver.mount_points()).difference(["/", *map(os.path.normpath, options.volume)])
        facts["files"] = files.walk("/", mounts, time.monotonic() + options.seconds / 8)
        facts["complaints"] = sessions.complaints()
        facts["sessions"] = sessions.describe(folder, options.command) if folder else []
    imports_alone = alone.wait(deadline).facts.get("imports", [])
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
    errors = [result.error, torch.get("torchvision_error"), *torch.get("load_errors", {}).values()]
    errors += [each["error"] for each in (*torch.get("imports", ()), *imports_alone)]
    owners = [gpu_code.symbol_owner(error, search, installed.values()) for error in set(errors) if error]
    return {
        **facts,
        "torch": torch,
        "imports_alone": imports_alone,
        "symbol_owners": list(filter(None, owners)),
        "gpu_libraries": gpu_code.describe(installed.values(), search, loaded),
        "libraries": libraries.DependencyWalk(search, loaded, installed.values()).of(folder, inherited),
        "driver_files": driver.files(search, kernels[0], inherited, driver.mount_points(), options.in_place),
    }


def _is_absent_or_empty(folder: str) -> bool:
    try:
        return not os.listdir(folder)
    except PermissionError:
        return False
    except OSError:
        return True


def _command_error(command: str) -> str | None:
    why = tools.why_not_runnable(command)
    return why and f"{command} {why}"


def _torch_folder() -> str | None:
    spec = importlib.util.find_spec("torch")
    return os.path.dirname(spec.origin) if spec and spec.origin and spec.origin != "namespace" else None


def _declared_versions(folder: str) -> dict[str, str]:
    """Return the versions in torch/version.py, which are used if torch cannot be imported."""
    source = distributions.text_of(f"{folder}/version.py")
    return dict(re.findall(r"(?m)^_*(version|cuda|hip|xpu)_*(?::[^=]*)? *= *['\"](.+?)['\"]", source))


def _glibc() -> str | None:
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
    except (OSError, ValueError):  # musl
        return None
