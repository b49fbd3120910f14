"""The programs that users of an image reach for: pip, a C++ compiler and nvcc."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from typing import Any, Sequence

from .isolation import brief

_PATIENCE = 120
_COMPILERS = {"c++": ("CXX", ("g++", "c++", "clang++")), "c": ("CC", ("gcc", "cc", "clang"))}
_LOOPBACK = re.compile(r"[/@](localhost|127\.[\d.]+|\[::1\])([:/]|$)")


def _run(command: Sequence[str], source: str = "") -> tuple[str, str | None]:
    """Its output, and what went wrong."""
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
    """torch.compile builds C++ for the CPU, and C for Triton's launchers. Both include Python.h."""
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
