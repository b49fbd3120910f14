"""Tries the programs that the users of an image need: pip, the compilers, and the commands of its packages."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from typing import Any, Iterable, Sequence

from .distributions import Distribution
from .isolation import brief

_PATIENCE = 120
_COMPILERS = {"c++": ("CXX", ("g++", "c++", "clang++")), "c": ("CC", ("gcc", "cc", "clang"))}
_LOOPBACK = re.compile(r"[/@](localhost|127\.[\d.]+|\[::1\])([:/]|$)")
# The commands that users type most, with the package that each needs.
_ESSENTIAL = {"torchrun": "torch", "pip": "pip", "pip3": "pip"}
_HAS_PACKAGE = "import importlib.util, sys; sys.exit(importlib.util.find_spec(sys.argv[1]) is None)"


def _run(command: Sequence[str], source: str = "") -> tuple[str, str | None]:
    """Run a command, and return its output and its error, if it failed."""
    try:
        done = subprocess.run(command, input=source, capture_output=True, errors="replace", timeout=_PATIENCE)
    except (OSError, subprocess.TimeoutExpired) as error:
        return "", brief(str(error))
    complaints = [line for line in done.stderr.splitlines() if "error" in line.lower()] or [done.stderr or done.stdout]
    return done.stdout, (brief(complaints[-1], last_lines=1) or "it failed") if done.returncode else None


def pip() -> dict[str, Any]:
    installers = [name for name in ("uv", "conda", "mamba", "micromamba", "pixi", "poetry") if shutil.which(name)]
    in_venv = sys.prefix != sys.base_prefix or hasattr(sys, "real_prefix")
    if importlib.util.find_spec("pip") is None:
        is_debians = sys.base_prefix == "/usr" and os.path.exists("/etc/debian_version")
        return {"present": False, "other_installers": installers, "is_debians": is_debians, "in_venv": in_venv}
    output, error = _run([sys.executable, "-m", "pip", "config", "list"])
    # The environment's settings are listed first, but they win.
    listed = re.findall(r"(?m)(:env:|global|install)\.([\w-]+)='(.*)'$", output)
    settings = {name: value for _, name, value in sorted(listed, key=lambda each: each[0] == ":env:")}

    def is_on(name: str) -> bool:
        return settings.get(name, "").lower() in ("1", "true", "yes", "on", "y", "t")

    files = {
        f"{name} = {brief(path)}": re.sub("^file://", "", path)
        for name in ("constraint", "requirement", "cert", "client-cert", "index-url")
        for path in settings.get(name, "").replace("\\n", " ").split()
        if path.startswith(("/", "file:///"))
    }
    dangling = [setting for setting, path in files.items() if not os.path.exists(path)]
    dangling += [
        f"{name} is on localhost" for name in ("index-url", "proxy") if _LOOPBACK.search(settings.get(name, ""))
    ]
    marked = os.path.isfile(os.path.join(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED"))
    return {
        "present": True,
        "other_installers": installers,
        "error": error,
        "externally_managed": marked and not in_venv and not is_on("break-system-packages"),
        "wants_venv": is_on("require-virtualenv") and not in_venv,
        "dangling_settings": dangling,
    }


def compiler_error(languages: Sequence[str] = ("c++", "c")) -> str | None:
    """Return why a file that includes Python.h does not compile, if it does not.

    torch.compile builds C++ for the CPU, and C for Triton's launchers.
    """
    # A Python that has been moved still names its old folder, which may now be closed to this user.
    includes = [sysconfig.get_config_var("INCLUDEPY") or "", sysconfig.get_path("include")]
    folders = [f"-I{folder}" for folder in includes if os.path.isdir(folder)]
    for language in languages:
        variable, names = _COMPILERS[language]
        command = shlex.split(os.environ.get(variable, "")) or [name for name in names if shutil.which(name)][:1]
        if not command:
            return f"there is no {names[0]} on PATH, and {variable} is not set"
        source = "#include <Python.h>\n" + ("#include <vector>\n" if language == "c++" else "")
        error = _run([*command, *folders, "-fsyntax-only", "-x", language, "-"], source)[1]
        if error:
            return f"{command[0]} says: {error}"
    return None


def has_c_compiler() -> bool:
    variable, names = _COMPILERS["c"]
    return bool(os.environ.get(variable)) or any(map(shutil.which, names))


def nvcc_version() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    path = os.pathsep.join([os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes if home)])
    nvcc = shutil.which("nvcc", path=path)
    match = re.search(r"release (\d+\.\d+)", _run([nvcc, "--version"])[0]) if nvcc else None
    return match.group(1) if match else None


def dead_scripts(installed: Iterable[Distribution]) -> dict[str, str]:
    """Return why each broken command of a Python package cannot start, by its path.

    Other scripts are left out, because Debian ships some for a Python that is not installed.
    """
    names = {*_ESSENTIAL, *(name for each in installed for name in each.commands())}
    found = {}
    for name in sorted(names):
        path = shutil.which(name) or shutil.which(name, mode=os.F_OK)
        obstacle = path and (why_not_runnable(path) or _lacks_its_package(path, _ESSENTIAL.get(name)))
        if path and obstacle:
            found[path] = obstacle
    return found


def why_not_runnable(command: str) -> str | None:
    path = shutil.which(command)
    if path is None:
        return "is not executable" if shutil.which(command, mode=os.F_OK) else "is not there"
    interpreter = interpreter_of(path)
    if interpreter and not shutil.which(interpreter):
        return f"names {interpreter!r}, which is not there"
    return None


def interpreter_of(script: str) -> str | None:
    """Return the program that a script's first lines name."""
    try:
        with open(script, "rb") as file:
            start = os.fsdecode(file.read(1024))
    except OSError:
        return None
    # pip and uv go through a shell where the path is long or has a space.
    through_shell = re.match(r"#!/bin/sh\n'''exec' (?:'(/[^']+)'|\"(/[^\"$]+)\"|(/\S+)) ", start)
    direct = re.match(r"#! *(?:\S*/env +(?:-S +)?)?([^ \t\n]+)", start)
    match = through_shell or direct
    return next(filter(None, match.groups())) if match else None


def _lacks_its_package(script: str, package: str | None) -> str | None:
    python = shutil.which(interpreter_of(script) or "")
    if not package or not python or python == sys.executable or not os.path.basename(python).startswith("python"):
        return None
    try:
        done = subprocess.run([python, "-c", _HAS_PACKAGE, package], cwd="/", capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return f"names {python}, which does not start"
    return f"names {python}, which has no {package}" if done.returncode else None
